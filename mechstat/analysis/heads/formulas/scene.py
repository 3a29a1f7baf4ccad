"""Some episodes' inputs, laid out along a model's positions. Formulas are computed from this alone."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechstat.analysis.engine.mixing import Mixing, Visible
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.forms import Form, Labelled, Pairs, Tokens
from mechstat.stats.ridge import whitened_dots
from mechstat.subject.layout import Layout

PerPosition = Float[Tensor, "episode position"]
Points = Float[Tensor, "episode position dim"]


class Scene:
    """An *example* is a token, a point with its label or response, or the query. It may take two positions.

    A position knows its example's point, and the label or response only if it is the position that holds it. In a
    *bare* scene, as before any attention, the same goes for the point.
    """

    def __init__(self, form: Form, layout: Layout, mixing: Mixing, episodes: Episodes, bare: bool = False) -> None:
        if layout.ragged:
            raise Unavailable(f"Formulas need each position to hold a token in every episode. {layout.remedy()}")
        if layout.examples is None:
            raise Unavailable(
                "Formulas need to know which example each position holds. mechstat can tell where each has one "
                "position, or one for its point and then one for its label, with no others."
            )
        self.form, self.layout, self.mixing = form, layout, mixing
        #: Without the latents and the targets, which no formula may use.
        self.episodes = Episodes(episodes.inputs, torch.zeros_like(episodes.targets)).to("cpu")
        self.position = torch.arange(layout.n_positions)
        self.n_prefix = len(layout.groups.get("prefix", ()))
        self.interleaved = "y" in layout.groups
        #: Whether the last position is a query of another kind than the examples before it.
        self.ends_in_query = isinstance(form, Labelled) or (isinstance(form, Pairs) and not self.interleaved)
        #: Negative at a position that tells of none, as in a prefix.
        self.example = torch.tensor(layout.examples)
        self.has_point = (self.example >= 0) & ~(self.among("y") & bare)
        self._even_scores: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.episodes)

    @cached_property
    def bare(self) -> "Scene":
        return Scene(self.form, self.layout, self.mixing, self.episodes, bare=True)

    def among(self, group: str) -> Bool[Tensor, " position"]:
        return torch.isin(self.position, torch.tensor(self.layout.groups.get(group, ()), dtype=torch.long))

    @cached_property
    def distance(self) -> Int[Tensor, "dest source"]:
        return self.position[:, None] - self.position

    def visible(self, layer: int) -> Visible:
        return self.mixing.visible(layer, len(self.position))

    def even_scores(self, layer: int) -> Float[Tensor, "1 dest source"]:
        """Those of a formula with no terms."""
        if layer not in self._even_scores:
            visible, hidden = self.visible(layer), 0 if self.mixing.linear else -math.inf
            self._even_scores[layer] = torch.zeros(1, *visible.shape, dtype=torch.float32).masked_fill(~visible, hidden)
        return self._even_scores[layer]

    def tokens_back(self, steps: int) -> Int[Tensor, "episode position"]:
        """The token that many examples before each position's, or -1 where there is none."""
        assert isinstance(self.form, Tokens)
        tokens = F.pad(self.episodes.inputs["tokens"].long(), (steps, 0), value=-1)
        return tokens[:, self.example.clamp_min(0)].masked_fill(self.example < 0, -1)

    @cached_property
    def points(self) -> Float[Tensor, "episode example dim"]:
        inputs = self.episodes.inputs
        if isinstance(self.form, Labelled):
            return torch.cat([inputs["context_x"], inputs["query_x"][:, None]], 1).float()
        return inputs["x"].float()

    @cached_property
    def x(self) -> Points:
        return self.at_positions(self.points) * self.has_point[:, None]

    @cached_property
    def log_norm(self) -> PerPosition:
        """Zero where there is no point."""
        return self.x.norm(dim=-1).clamp_min(1e-6).log() * self.has_point

    @cached_property
    def labels(self) -> Float[Tensor, "episode position cls"]:
        """One-hot, and zero at a position that holds no label."""
        assert isinstance(self.form, Labelled)
        one_hot = F.one_hot(self.episodes.inputs["context_y"].long(), self.form.n_classes).float()
        return self._where_held(self.at_positions(F.pad(one_hot, (0, 0, 0, 1))))

    @cached_property
    def sign(self) -> PerPosition:
        """Of two classes, -1 for class 0 and 1 for class 1."""
        return self.labels[..., 1] - self.labels[..., 0]

    @cached_property
    def y(self) -> PerPosition:
        return self._where_held(self.at_positions(self.episodes.inputs["y"].float()[..., None]))[..., 0]

    @cached_property
    def residual(self) -> PerPosition:
        """The part of each response that ridge regression on the earlier points didn't predict."""
        y, dots = self.episodes.inputs["y"].float(), self.whitened_dots
        # A point's own leverage undoes its presence in the fit.
        predicted = (dots.tril(-1) @ y[..., None])[..., 0] / (1 - dots.diagonal(dim1=1, dim2=2))
        return self._where_held(self.at_positions((y - predicted)[..., None]))[..., 0]

    @cached_property
    def whitened_dots(self) -> Float[Tensor, "episode example example"]:
        return whitened_dots(self.points)

    @cached_property
    def context_mean(self) -> Points:
        """Of the context points that each position may see."""
        index = torch.arange(self.points.shape[1])
        seen = index <= self.example[:, None]
        if self.ends_in_query:
            seen = (seen | (not self.mixing.causal)) & (index < index[-1])
        return seen.float() @ self.points / seen.sum(1, keepdim=True).clamp_min(1)

    @cached_property
    def centred(self) -> Points:
        return self.x - self.context_mean

    def at_positions(
        self, per_example: Float[Tensor, "episode example feature"]
    ) -> Float[Tensor, "episode position f"]:
        return per_example[:, self.example.clamp_min(0)] * (self.example >= 0)[:, None]

    def between_positions(self, values: Float[Tensor, "#episode #example #example"]) -> Float[Tensor, "#e dest source"]:
        n_examples, present = int(self.example[-1]) + 1, self.has_point
        example = self.example.clamp_min(0)
        pairs = example[:, None] * n_examples + example
        picked = values.expand(-1, n_examples, n_examples).flatten(1).index_select(1, pairs.flatten())
        return picked.unflatten(1, pairs.shape) * (present[:, None] & present).float()

    def _where_held(
        self, values: Float[Tensor, "episode position feature"]
    ) -> Float[Tensor, "episode position feature"]:
        return values * self.among("y" if self.interleaved else "context")[:, None]
