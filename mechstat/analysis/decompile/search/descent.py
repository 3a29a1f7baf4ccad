"""Tuning a draft's constants, by damped Gauss-Newton steps that each see a fresh batch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch, Drill
from mechstat.analysis.decompile.search.loss import Loss, PairLosses, Taming, by_pair
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.trial import Trial

Constants = Float[Tensor, " slot"]
Curvature = Float[Tensor, "slot slot"]

# Rows of curvature for each constant.
_ROWS_AT_FIRST, _ROWS_LATER, _MOST_PROBES = 2.5, 1.2, 6
_FIRST_DAMPING, _LEAST_DAMPING, _TRIES = 3e-3, 1e-5, 4
_MEMORY = 0.65
# A step may move a constant by this share of itself, or by its reach.
_LARGEST_MOVE = 0.75


class Rows(NamedTuple):
    """A loss to second order: the gradient is the sum of `gradients`, and the curvature is probes.T @ probes."""

    gradients: Float[Tensor, "pair column"]
    probes: Float[Tensor, "row column"]

    @classmethod
    def of(cls, columns: Float[Tensor, "pair sweep column"], weights: PairLosses) -> Self:
        """From the passes of `Loss.passes`, in which a pair is the mean of its episodes."""
        columns = columns.nan_to_num_(0, 0, 0)
        scale = (4 * weights / (columns.shape[1] - 1)).sqrt()
        return cls(columns[:, 0] * weights[:, None], (columns[:, 1:] * scale[:, None, None]).flatten(0, 1))

    def folded(self, fold: int) -> Self:
        """With about so many rows added into each."""
        return self if fold == 1 else type(self)(*(_folded(each, fold) for each in self))


def _folded(rows: Float[Tensor, "row column"], fold: int) -> Float[Tensor, "fewer column"]:
    return torch.stack([part.sum(0) for part in rows.split(fold)])


class Slope(NamedTuple):
    loss: float
    taming: Taming
    gradient: Constants
    curvature: Curvature
    n_rows: float

    def after(self, earlier: "Slope") -> "Slope":
        """One step's curvature is noisy, so it is averaged with those before."""
        n_rows = _MEMORY * earlier.n_rows + self.n_rows
        return self._replace(curvature=earlier.curvature.lerp(self.curvature, self.n_rows / n_rows), n_rows=n_rows)


def n_probes_for(draft: Draft, batch: Batch, rows_per_constant: float) -> int:
    n_pairs = sum(map(len, batch)) // 2
    return min(_MOST_PROBES, math.ceil(rows_per_constant * (draft.n_constants + 10) / n_pairs))


def copies_of_constants(draft: Draft, drill: Drill) -> Float[Tensor, "episode slot"]:
    return torch.tensor([draft.constants]).repeat(len(drill), 1).requires_grad_()


@torch.enable_grad()
def slope_of(draft: Draft, loss: Loss, batch: Batch, n_probes: int, rng: np.random.Generator) -> Slope:
    losses, columns = [], []
    for drill in batch:
        copies = copies_of_constants(draft, drill)
        of_pairs, passes = loss.passes(Trial(draft, drill, copies), [copies], n_probes, rng)
        losses.append(of_pairs)
        columns.append(by_pair(torch.stack([gradient for (gradient,) in passes], 1)))
    every = torch.cat(losses)
    taming = loss.taming(every)
    rows = Rows.of(torch.cat(columns).double(), taming.weights(every))
    return Slope(taming.mean(every), taming, rows.gradients.sum(0), rows.probes.T @ rows.probes, len(rows.probes))


def is_tuned(draft: Draft) -> Bool[Tensor, " slot"]:
    return torch.tensor(draft.constants, dtype=torch.float64).abs() != 1


def descended(
    draft: Draft, loss: Loss, batches: Iterator[Batch], strides: Sequence[float], rng: np.random.Generator
) -> tuple[Draft, Slope]:
    """Each step goes its stride's share of the way, so that short ones average out the batches' noise.

    The slope is that of the last.
    """
    damping, here = _FIRST_DAMPING, None
    for stride, batch in zip(strides, batches, strict=False):
        if here is None:
            reach = Scales(draft, batch[0]).reaches()
            here = slope_of(draft, loss, batch, n_probes_for(draft, batch, _ROWS_AT_FIRST), rng)
        else:
            here = slope_of(draft, loss, batch, n_probes_for(draft, batch, _ROWS_LATER), rng).after(here)
        if not draft.n_constants:
            break
        for _ in range(_TRIES):
            moved = draft.with_constants(_stepped(draft, here, reach, damping, stride))
            # A constant that lands on 0 would take its slot away.
            if moved.slots == draft.slots and here.taming.mean(loss.of_pairs(moved, batch)) < here.loss:
                draft, damping = moved, max(damping / 4, _LEAST_DAMPING)
                break
            damping *= 8
    assert here is not None
    return draft, here


def _stepped(draft: Draft, here: Slope, reach: Constants, damping: float, stride: float) -> Sequence[float]:
    """A constant that would go too far is held back alone, so that the others still make up for one another."""
    constants, tuned = torch.tensor(draft.constants, dtype=torch.float64), is_tuned(draft)
    room = (_LARGEST_MOVE * constants.abs()).maximum(reach)
    is_guarded = torch.tensor([owner in draft.guarded for owner, _ in draft.slots])
    lowest = (-_LARGEST_MOVE * constants).where(is_guarded, -room)[tuned]
    room, curvature, gradient = room[tuned], here.curvature[tuned][:, tuned], here.gradient[tuned]
    stiffness = damping * curvature.diagonal() + (damping + 1e-3) * (here.loss + 1e-9) / room.square()
    for _ in range(12):
        move = -torch.linalg.solve(curvature + stiffness.diag(), gradient)
        excess = (move / room).maximum(move / lowest)
        if (excess <= 1).all():
            break
        stiffness = stiffness * (2 * excess).where(excess > 1, 1)
    constants[tuned] += stride * move.clamp(lowest, room)
    return constants.tolist()
