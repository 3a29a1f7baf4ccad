"""How a model's heads weigh their sources: which they may see, and whether by a softmax."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.subject.edits import Edit
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

Visible = Bool[Tensor, "dest source"]

# Far above float32's rounding in the sum of a long row.
_TOLERANCE = 1e-3
# Queries and keys of this size give a softmax nearly even weights, and linear attention none that is 0.
_FAINT = 0.01


@dataclass(frozen=True)
class Mixing:
    causal: bool
    #: Whether patterns are other than rows of probabilities. They are then taken to be the scores themselves.
    linear: bool
    #: For each layer, the distance from which on its sources are hidden, if there is one.
    windows: tuple[int | None, ...]
    #: Whether some heads are linear in that sense and others are not, as when a hook rescales one pattern.
    is_mixed: bool = False

    def require_one_kind(self) -> None:
        if self.is_mixed:
            raise Unavailable(
                "Some of this model's patterns are rows of probabilities and others are not, as when a hook rescales "
                "one. Formulas and programs take all heads to be of one kind. Scale that head's z in its place."
            )

    def visible(self, layer: int, n_positions: int) -> Visible:
        return visible(n_positions, self.causal, self.windows[layer])

    def even(self, layer: int, n_positions: int) -> Float[Tensor, "dest source"]:
        """The pattern of a head whose scores are all 0. Under linear attention, its weights are then 0 too."""
        seen = self.visible(layer, n_positions).float()
        return torch.zeros_like(seen) if self.linear else seen / seen.sum(-1, keepdim=True)


def visible(n_positions: int, causal: bool, window: int | None = None) -> Visible:
    distance = torch.arange(n_positions)[:, None] - torch.arange(n_positions)
    return ((distance >= 0) | (not causal)) & (distance.abs() < (window or n_positions))


def are_probabilities(patterns: Float[Tensor, "*batch dest source"]) -> bool:
    """A row of zeros passes, since a hook may hide all of a softmax's sources. So does NaN, which is another fault."""
    totals = patterns.sum(-1)
    unnormalised = ((totals - 1).abs() > _TOLERANCE) & (totals != 0)
    return not ((patterns < 0).any() or unnormalised.any())


@torch.no_grad()
def find_mixing(model: Subject, episodes: Episodes) -> Mixing:
    """Judged on some episodes and not by the config, so that it also holds of wrapped and hooked models."""
    shape = model.shape
    patterns = model.capture(episodes, shape.sites("pattern")).activations.values()
    kinds = {are_probabilities(of_head) for pattern in patterns for of_head in pattern.unbind(1) if of_head.any()}
    # Left alone, our own heads are all of one kind, though a linear one may happen to give probabilities.
    is_mixed = len(kinds) > 1 and (model.has_hooks() or model.backend.route == "hooks")
    return Mixing(shape.causal, False in kinds, shape.windows or _windows_seen(model, episodes), is_mixed)


def _windows_seen(model: Subject, episodes: Episodes) -> tuple[int | None, ...]:
    """With no queries or keys to speak of, a head attends to all that it may. A band of sources is then a window."""
    shape, windows = model.shape, dict[int, int]()

    def record(layer: int, pattern: Float[Tensor, "episode head dest source"]) -> Tensor:
        seen = pattern[0].cpu() != 0
        n_positions, width = seen.shape[-1], int(seen[0, -1].sum())
        if 1 < width < n_positions and (seen == visible(n_positions, shape.causal, width)).all():
            windows[layer] = width
        return pattern

    recording = {site: partial(record, site.layer) for site in shape.sites("pattern")}
    faint: Edit = partial(torch.full_like, fill_value=_FAINT)
    # Some wrapped models have no site for their keys, or for their queries either.
    for kinds in (("q", "k"), ("q",), ()):
        with suppress(Unavailable):
            edits: dict[Site, Edit] = dict.fromkeys(shape.sites(*kinds), faint)
            model.run(episodes, edits | recording)
            break
    return tuple(windows.get(layer) for layer in range(shape.n_layers))
