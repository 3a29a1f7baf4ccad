"""Swaps that throw a model's output far out of its range, as in deep linear attention, where errors are cubed in each
layer. A few such episodes would decide a whole fit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from jaxtyping import Float
from torch import Tensor

from mechstat.core.outputs import PerQuery

# As a multiple of how the output itself varies. Swapping the whole episode gives about 2.
_FAR_OUT = 100.0


def runs_away(effect: float, spread: float) -> bool:
    """`spread` is d(model, best constant)."""
    return effect > _FAR_OUT * spread


@dataclass(frozen=True)
class Damping:
    """In a model where some swap runs away, no episode's change counts for more than the output's own variation."""

    ceiling: float

    @classmethod
    def of(cls, swaps: Iterable[PerQuery], spread: float) -> Self:
        return cls(spread if any(runs_away(float(distances.mean()), spread) for distances in swaps) else math.inf)

    def weights(self, distances: PerQuery) -> Float[Tensor, " episode"]:
        """How much each episode counts, given how far some change has moved its output."""
        return 1 / (1 + distances.mean(1) / self.ceiling)

    def effect(self, distances: PerQuery) -> float:
        return max(0.0, float((distances * self.weights(distances)[:, None]).mean()))
