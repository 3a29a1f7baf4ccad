"""Cutting terms. Curvature says which look cheap and how the others should make up for them, and trials check it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.descent import Slope, is_tuned
from mechstat.analysis.decompile.search.draft import SIZE_OF_A_CONSTANT, Draft, size_of, size_of_term
from mechstat.analysis.decompile.search.drills import Batch, Drill, thinned
from mechstat.analysis.decompile.search.expressions import Expr
from mechstat.analysis.decompile.search.loss import Loss
from mechstat.analysis.decompile.search.rewriting import Use, substituted
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.tidying import simplified

# Making up for a cut is damped, since a straight line is no guide far along a curved valley.
_DAMPING, _STIFFNESS = 1e-3, 5e-3
# A pinned constant is so many times stiffer than its curvature, and so makes up for nothing.
_PINNED = 1e4
# So many more cuts are tried than are wanted.
_SPARE = 1.5
# A rise of this share of the loss may be chance.
_NOISE = 0.02


class Cut(NamedTuple):
    slot: int
    #: 0 drops the term, and ±1 pins it.
    to: float
    #: Of size, and of constants.
    saving: float
    n_constants: int


class Quota(NamedTuple):
    """What pruning must take away, whatever that costs."""

    n_constants: float = 0
    size: float = 0

    def is_met(self, cuts: Sequence[Cut]) -> bool:
        has_constants = sum(cut.n_constants for cut in cuts) >= self.n_constants
        return has_constants and sum(cut.saving for cut in cuts) >= self.size

    def is_overshot(self, cut: Cut) -> bool:
        """Such a cut looks cheap for its size, and would take away far more than is asked."""
        return cut.n_constants > 2 * self.n_constants + 2 and cut.saving > 1.5 * self.size

    def saving(self, cut: Cut) -> float:
        """While constants must go, a cut that saves none is of little help."""
        return cut.n_constants + cut.saving / 4 if self.n_constants else cut.saving


class Pruner:
    def __init__(self, draft: Draft, loss: Loss, batch: Batch, slope: Slope, quota: Quota) -> None:
        self._quota = quota
        self._draft, self._loss, self._batch, self._taming = draft, loss, batch, slope.taming
        self._tuned, self._constants = is_tuned(draft), torch.tensor(draft.constants, dtype=torch.float64)
        self._scale = loss.scale(slope.loss)
        room = self._constants.abs().maximum(Scales(draft, batch[0]).reaches())
        damping = torch.where(self._tuned, _DAMPING, _PINNED)
        self._stiffness = damping * (slope.curvature.diagonal() + _STIFFNESS / _DAMPING * self._scale / room.square())
        self._inverse = torch.linalg.inv(slope.curvature + self._stiffness.diag())
        self._is_guarded = torch.tensor([owner in draft.guarded for owner, _ in draft.slots])
        self._cuts = [_dropping(draft, slot) for slot in range(len(draft.slots))]
        if quota.n_constants:
            # A pinned constant is never tuned again, so none is pinned unless constants are short.
            near_one = [slot for slot, constant in enumerate(draft.constants) if 0.5 < abs(constant) < 2]
            tuned = [slot for slot in near_one if self._tuned[slot]]
            self._cuts += [Cut(slot, math.copysign(1, draft.constants[slot]), SIZE_OF_A_CONSTANT, 1) for slot in tuned]
        self._before: dict[tuple[tuple[Expr, ...], tuple[Drill, ...]], float] = {}

    def pruned(self, price: float) -> Draft:
        """With the cheapest cuts that meet the quota, and any others that cost less than `price` for a unit of size.

        The price is a share of the loss. If the cuts are far worse together than apart, only some are made.
        """
        quota, allowed, predicted = self._quota, price * self._scale, self._predicted([])
        cuts, n_needed = list[Cut](), _SPARE * max(quota) + 3 * any(quota)
        for cut in sorted(self._cuts, key=lambda cut: predicted[cut] / quota.saving(cut)):
            is_needed = len(cuts) < n_needed and not quota.is_overshot(cut)
            if (is_needed or predicted[cut] / cut.saving < allowed) and self._after([cut]).is_sound:
                cuts.append(cut)

        # One drill shows the cuts that curvature is blind to, such as that of a saturated score. It is much cheaper.
        batch = thinned(self._batch, len(cuts))
        rises = {cut: self._rise(self._after([cut]), batch[:1]) for cut in cuts}
        surprises = {cut: max(0, rise - self._excused(predicted[cut])) for cut, rise in rises.items()}
        chosen, costs = self._chosen(surprises, quota, allowed)
        if chosen and not self._is_as_foreseen(chosen, costs):
            rises = {cut: self._rise(self._after([cut]), batch) for cut in cuts}
            # Chance alone must not make a cut look free.
            surprises = {cut: max(rise - predicted[cut], -predicted[cut] / 2) for cut, rise in rises.items()}
            chosen, costs = self._chosen(surprises, quota, allowed)
            while len(chosen) > 1 and not self._is_as_foreseen(chosen, costs):
                chosen = chosen[: len(chosen) * 2 // 3]
        return simplified(self._after(chosen))

    def _excused(self, predicted: float) -> float:
        return 1.5 * predicted + _NOISE * self._scale

    def _is_as_foreseen(self, cuts: Sequence[Cut], costs: Sequence[float]) -> bool:
        return self._rise(self._after(cuts), self._batch) < self._excused(sum(costs[: len(cuts)]))

    def _chosen(self, surprises: dict[Cut, float], quota: Quota, allowed: float) -> tuple[list[Cut], list[float]]:
        chosen, costs = list[Cut](), list[float]()
        while surprises:
            predicted, is_met = self._predicted(chosen), quota.is_met(chosen)
            wanted = Quota() if is_met else quota
            best = min(surprises, key=lambda cut: (predicted[cut] + surprises[cut]) / wanted.saving(cut))
            cost = predicted[best] + surprises.pop(best)
            if is_met and not cost / best.saving < allowed:
                break
            if (after := self._after([*chosen, best])).is_sound:
                chosen.append(best)
                costs.append(max(cost, 0))
                left = set(after.slots)
                surprises = {cut: each for cut, each in surprises.items() if self._draft.slots[cut.slot] in left}
                surprises = {cut: each for cut, each in surprises.items() if cut.slot != best.slot}
        return chosen, costs

    def _adjusted(self, cuts: Sequence[Cut]) -> tuple[Float[Tensor, " slot"], Float[Tensor, " slot"]]:
        """The best constants under the cuts, and the diagonal of the inverse curvature of those that are left."""
        slots, targets = [cut.slot for cut in cuts], torch.tensor([cut.to for cut in cuts], dtype=torch.float64)
        coupling = torch.linalg.solve(self._inverse[slots][:, slots], self._inverse[slots])
        constants = self._constants + (targets - self._constants[slots]) @ coupling
        constants = constants.maximum(self._constants / 10).where(self._is_guarded, constants)
        constants = constants.where(self._tuned, self._constants)
        constants[slots] = targets
        return constants, self._inverse.diagonal() - (coupling * self._inverse[slots]).sum(0)

    def _predicted(self, made: Sequence[Cut]) -> dict[Cut, float]:
        adjusted, slack = self._adjusted(made)
        constants, curvatures = adjusted.tolist(), (1 / slack - self._stiffness).tolist()
        return {cut: (constants[cut.slot] - cut.to) ** 2 * curvatures[cut.slot] / 2 for cut in self._cuts}

    def _after(self, cuts: Sequence[Cut]) -> Draft:
        return self._draft.with_constants(self._adjusted(cuts)[0].tolist())

    def _rise(self, draft: Draft, batch: Batch) -> float:
        """Losing a gather is no gain for having lost its pattern's error too."""
        scores = sorted(draft.live_scores, key=str)
        if (key := (tuple(scores), tuple(batch))) not in self._before:
            self._before[key] = self._taming.mean(self._loss.of_pairs(self._draft, batch, scores))
        return self._taming.mean(self._loss.of_pairs(draft, batch, scores)) - self._before[key]


def straightened(draft: Draft, loss: Loss, batch: Batch, price: float) -> Draft:
    """Without each tanh that is used only where it is straight. The price is a share of the loss."""
    losses = loss.of_pairs(draft, batch)
    taming = loss.taming(losses)
    allowed = (1 + price) * (taming.mean(losses) + loss.floor) - loss.floor
    for expr in reversed(draft.live):
        if expr.operation == "tanh" and expr in draft.live:
            straight = substituted(draft, Use(expr, 0), expr.arguments[0])
            if straight.is_sound and taming.mean(loss.of_pairs(straight, batch)) < allowed:
                draft = straight
    return simplified(draft)


def _dropping(draft: Draft, slot: int) -> Cut:
    """With a term goes all that only this use of it keeps alive."""
    owner, term = draft.slots[slot]
    lost, waiting, size, constants = Counter[Expr](), [term], 0.0, [draft.constants[slot]]
    while waiting:
        expr = waiting.pop()
        lost[expr] += 1
        if lost[expr] == draft.n_readers[expr] and expr not in draft.watched:
            size += draft.charge(expr)
            constants += draft.sums.get(expr, {}).values()
            waiting += draft.parts_of(expr)
    if owner.operation == "sum" and len(draft.sums[owner]) == 2:
        # The one term that is left needs no sum.
        size += size_of(owner) + size_of_term(1)
    return Cut(slot, 0.0, size + sum(map(size_of_term, constants)), sum(abs(each) != 1 for each in constants))
