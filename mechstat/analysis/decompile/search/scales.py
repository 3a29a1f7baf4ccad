"""How large a draft's variables are. A step is measured against these, since a saturated score has no curvature."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.draft import Draft, Slot
from mechstat.analysis.decompile.search.drills import Drill
from mechstat.analysis.decompile.search.expressions import ONE, Expr, depth_of
from mechstat.analysis.decompile.search.trial import Trial

# A change is large, and not yet wild, if it moves a sum by this share of itself or a score by this much.
REACH_IN_A_SUM, REACH_IN_A_SCORE = 0.5, 2.0
_TINY = 1e-12


class Scales:
    def __init__(self, draft: Draft, drill: Drill) -> None:
        self._draft, self._trial = draft, Trial(draft, drill.clean())
        self._of_variables: dict[tuple[Expr, int], float] = {}
        self._of_factors: dict[tuple[Expr, Expr], float] = {}

    def of_variable(self, expr: Expr, stage: int) -> float:
        if (expr, stage) not in self._of_variables:
            is_empty = self._draft.sums.get(expr) == {}
            values = self._trial.drill.outputs if is_empty else self._trial.value(expr, stage)
            self._of_variables[expr, stage] = _root_mean_square(values)
        return self._of_variables[expr, stage]

    def of_pair(self, score: Expr, dest: Expr, source: Expr, related: Expr) -> float:
        return math.prod(self._of_factor(each, score) for each in (dest, source, related) if each != ONE)

    def of_terms(self) -> dict[Slot, float]:
        """Before their constants."""
        return {slot: self._of_term(*slot) for slot in self._draft.slots}

    def reaches(self) -> Float[Tensor, " slot"]:
        """For each constant, a large change that doesn't depend on the constant's own size."""
        draft, sizes = self._draft, self.of_terms()
        largest = {draft.output: _root_mean_square(self._trial.drill.outputs)}
        for slot, constant in zip(draft.slots, draft.constants, strict=True):
            largest[slot.owner] = max(largest.get(slot.owner, 0), abs(constant) * sizes[slot])
        room = [REACH_IN_A_SUM * largest[owner] if owner.operation == "sum" else REACH_IN_A_SCORE for owner, _ in sizes]
        return torch.tensor(room, dtype=torch.float64) / torch.tensor(list(sizes.values()))

    def _of_term(self, owner: Expr, term: Expr) -> float:
        if owner.operation == "sum":
            return self.of_variable(term, self._draft.stages[owner])
        return self.of_pair(owner, *term.arguments)

    def _of_factor(self, expr: Expr, score: Expr) -> float:
        """Of a one-hot vector or an indicator this is about 1, however seldom it is on."""
        if (expr, score) not in self._of_factors:
            if expr.operation == "relation":
                lengths = self._trial.related(expr, score)
            else:
                lengths = self._trial.value(expr, depth_of(score)).square().sum(2).sqrt()
            typical = _root_mean_square(lengths.square()) / _root_mean_square(lengths)
            self._of_factors[expr, score] = typical / expr.width**0.125
        return self._of_factors[expr, score]


def _root_mean_square(values: Tensor) -> float:
    size = float(values.square().mean()) ** 0.5
    return size + _TINY if math.isfinite(size) else 1.0
