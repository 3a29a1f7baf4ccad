"""One embedding per input form. The embedding owns the token layout: what sits at which position."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechstat.core.errors import MechstatError, Unavailable, require
from mechstat.core.forms import Form, Labelled, Pairs, Tokens, Vectors
from mechstat.transformer.config import Architecture

F_ = TypeVar("F_", bound=Form)


@dataclass(frozen=True)
class Layout:
    """Where things sit in the sequence."""

    n_positions: int
    #: The positions at which predictions are read, one per query.
    queries: slice
    #: Named sets of positions. "query" is the last query and "context" all that precedes it.
    groups: Mapping[str, range]
    #: A short name for what each position holds.
    labels: tuple[str, ...]

    @classmethod
    def of(cls, labels: list[str], queries: slice, **more_groups: range) -> "Layout":
        last = range(len(labels))[queries][-1]
        groups = {"context": range(last), "query": range(last, last + 1), **more_groups}
        return cls(len(labels), queries, {name: g for name, g in groups.items() if g}, tuple(labels))


def sequence_layout(length: int, symbol: str) -> Layout:
    return Layout.of([f"{symbol}{t}" for t in range(length)], slice(None))


@dataclass(frozen=True)
class Prompt:
    """Continuous inputs in the place of tokens.

    TransformerLens's tools take an input's last axis for its length, so `shape` leaves out the features.
    """

    features: Float[Tensor, "episode position feature"]

    @property
    def shape(self) -> torch.Size:
        return self.features.shape[:2]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, episodes: slice) -> "Prompt":
        require(isinstance(episodes, slice), "A prompt can only be sliced along its episodes.")
        return Prompt(self.features[episodes])

    def to(self, device: torch.device | str) -> "Prompt":
        return Prompt(self.features.to(device))


class Embed(nn.Module, ABC, Generic[F_]):
    #: The parameter of the form that may vary from one task to another under the same weights.
    length_field: str
    #: The input, and its axis, that gives that length.
    length_input: str

    def __init__(self, form: F_) -> None:
        super().__init__()
        self.form = form

    @abstractmethod
    def layout(self, form: F_) -> Layout: ...

    @abstractmethod
    def encode(self, form: F_, inputs: Mapping[str, Tensor]) -> Int[Tensor, "episode position"] | Prompt: ...

    @abstractmethod
    def table(self) -> Float[Tensor, "feature d_model"]:
        """The direction in which each token or input feature is embedded."""

    @abstractmethod
    def feature_names(self) -> list[str]: ...

    def label_directions(self) -> Float[Tensor, "out d_model"]:
        """For each output, the direction by which the embedding tells of it in the context."""
        raise Unavailable("This model's inputs hold no labels, so there is no label direction to follow.")


class TokenEmbed(Embed[Tokens]):
    length_field, length_input = "length", "tokens"

    def __init__(self, form: Tokens, d_model: int) -> None:
        super().__init__(form)
        self.W_E = nn.Parameter(torch.empty(form.vocab, d_model))

    def layout(self, form: Tokens) -> Layout:
        return sequence_layout(form.length, "t")

    def encode(self, form: Tokens, inputs: Mapping[str, Tensor]) -> Int[Tensor, "episode position"]:
        return inputs["tokens"].to(self.W_E.device, torch.long)

    def forward(self, tokens: Int[Tensor, "episode position"]) -> Float[Tensor, "episode position d_model"]:
        return F.embedding(tokens, self.W_E)

    def table(self) -> Float[Tensor, "feature d_model"]:
        return self.W_E

    def feature_names(self) -> list[str]:
        return [f"token {token}" for token in range(self.form.vocab)]

    def label_directions(self) -> Float[Tensor, "out d_model"]:
        return self.W_E


class LinearEmbed(Embed[F_]):
    """Each position holds a few features, and every parameter is the rows that some of them multiply."""

    def __init__(self, form: F_, d_model: int, **n_rows: int) -> None:
        super().__init__(form)
        self.n_rows = n_rows
        for name, rows in n_rows.items():
            shape = (d_model,) if name.startswith("b_") else (rows, d_model)
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def table(self) -> Float[Tensor, "feature d_model"]:
        return torch.vstack([self.get_parameter(name) for name in self.n_rows])

    def feature_names(self) -> list[str]:
        return [
            f"{name[2:]} bias" if name.startswith("b_") else f"{name[2:]}[{row}]" if rows > 1 else name[2:]
            for name, rows in self.n_rows.items()
            for row in range(rows)
        ]

    def forward(self, prompt: Prompt) -> Float[Tensor, "episode position d_model"]:
        return prompt.features @ self.table()

    def _prompt(self, form: F_, n_episodes: int, **placed: tuple[slice, Any]) -> Prompt:
        """Put each parameter's features at their positions, and zeros elsewhere."""
        widths = list(self.n_rows.values())
        features = next(self.parameters()).new_zeros(n_episodes, self.layout(form).n_positions, sum(widths))
        start = 0
        for name, width in self.n_rows.items():
            positions, values = placed[name]
            features[:, positions, start : start + width] = values
            start += width
        return Prompt(features)


_CONTEXT, _QUERY, _EVEN, _ODD = slice(-1), slice(-1, None), slice(0, None, 2), slice(1, None, 2)


class SummedEmbed(LinearEmbed[Labelled]):
    """x1 + y1, ..., xn + yn, then the query through a projection of its own."""

    length_field, length_input = "n_context", "context_y"

    def __init__(self, form: Labelled, d_model: int, with_labels: bool) -> None:
        labels = {"W_y": form.n_classes - 1, "b_y": 1} if with_labels else {}
        super().__init__(form, d_model, W_x=form.dim, b_x=1, **labels, W_query=form.dim, b_query=1)

    def layout(self, form: Labelled) -> Layout:
        return Layout.of([*(f"x{i}" for i in range(form.n_context)), "query"], _QUERY)

    def encode(self, form: Labelled, inputs: Mapping[str, Tensor]) -> Prompt:
        return self._prompt(
            form,
            len(inputs["query_x"]),
            W_x=(_CONTEXT, inputs["context_x"]),
            b_x=(_CONTEXT, 1),
            # Class 0 is the baseline, so a binary label enters as the number 0 or 1.
            W_y=(_CONTEXT, F.one_hot(inputs["context_y"].long(), form.n_classes)[..., 1:]),
            b_y=(_CONTEXT, 1),
            W_query=(_QUERY, inputs["query_x"][:, None]),
            b_query=(_QUERY, 1),
        )

    def label_directions(self) -> Float[Tensor, "out d_model"]:
        if "W_y" not in self.n_rows:
            return super().label_directions()
        return _contrasts(F.pad(self.get_parameter("W_y"), (0, 0, 1, 0)))


class InterleavedEmbed(LinearEmbed[Labelled]):
    """x1, y1, ..., xn, yn, then the query through the same projection as the other points."""

    length_field, length_input = "n_context", "context_y"

    def __init__(self, form: Labelled, d_model: int) -> None:
        super().__init__(form, d_model, W_x=form.dim, b_x=1, W_label=form.n_classes)

    def layout(self, form: Labelled) -> Layout:
        end = 2 * form.n_context
        labels = [f"{symbol}{i}" for i in range(form.n_context) for symbol in "xy"]
        return Layout.of([*labels, "query"], _QUERY, x=range(0, end, 2), y=range(1, end, 2))

    def encode(self, form: Labelled, inputs: Mapping[str, Tensor]) -> Prompt:
        points = torch.cat([inputs["context_x"], inputs["query_x"][:, None]], 1)
        labels = F.one_hot(inputs["context_y"].long(), form.n_classes)
        return self._prompt(form, len(points), W_x=(_EVEN, points), b_x=(_EVEN, 1), W_label=(_ODD, labels))

    def label_directions(self) -> Float[Tensor, "out d_model"]:
        return _contrasts(self.get_parameter("W_label"))


class PairsEmbed(LinearEmbed[Pairs]):
    """x1, y1, ..., xn, yn. Each y is predicted at its x."""

    length_field, length_input = "n_points", "y"

    def __init__(self, form: Pairs, d_model: int) -> None:
        super().__init__(form, d_model, W_x=form.dim, b_x=1, W_y=1, b_y=1)

    def layout(self, form: Pairs) -> Layout:
        end = 2 * form.n_points
        labels = [f"{symbol}{i}" for i in range(form.n_points) for symbol in "xy"]
        return Layout.of(labels, _EVEN, x=range(0, end, 2), y=range(1, end, 2))

    def encode(self, form: Pairs, inputs: Mapping[str, Tensor]) -> Prompt:
        x, y = inputs["x"], inputs["y"][..., None]
        return self._prompt(form, len(x), W_x=(_EVEN, x), b_x=(_EVEN, 1), W_y=(_ODD, y), b_y=(_ODD, 1))

    def label_directions(self) -> Float[Tensor, "out d_model"]:
        return self.get_parameter("W_y")


class VectorsEmbed(LinearEmbed[Vectors]):
    length_field, length_input = "length", "x"

    def __init__(self, form: Vectors, d_model: int) -> None:
        super().__init__(form, d_model, W_x=form.dim, b_x=1)

    def layout(self, form: Vectors) -> Layout:
        return sequence_layout(form.length, "x")

    def encode(self, form: Vectors, inputs: Mapping[str, Tensor]) -> Prompt:
        return self._prompt(form, len(inputs["x"]), W_x=(slice(None), inputs["x"]), b_x=(slice(None), 1))


def _contrasts(labels: Float[Tensor, "n_classes d_model"]) -> Float[Tensor, "out d_model"]:
    """Class 1 against class 0 if there are two, or else each class against the mean of all."""
    return labels[1:] - labels[:1] if len(labels) == 2 else labels - labels.mean(0)


def make_embed(form: Form, architecture: Architecture) -> Embed[Any]:
    d_model, binding = architecture.d_model, architecture.label_binding
    require(
        isinstance(form, Labelled) or binding == "summed" or (isinstance(form, Pairs) and binding != "none"),
        f"label_binding={binding!r} applies to labelled examples, and the task's inputs are {form}.",
    )
    match form:
        case Labelled() if binding == "interleaved":
            return InterleavedEmbed(form, d_model)
        case Labelled():
            return SummedEmbed(form, d_model, with_labels=binding == "summed")
        case Tokens():
            return TokenEmbed(form, d_model)
        case Pairs():
            return PairsEmbed(form, d_model)
        case Vectors():
            return VectorsEmbed(form, d_model)
    raise MechstatError(f"There is no embedding for {form}.")
