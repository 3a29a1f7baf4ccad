"""Giving each constant as few digits as the loss can bear."""

import numpy as np
import torch

from mechstat.analysis.decompile.search.descent import n_probes_for, slope_of
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch
from mechstat.analysis.decompile.search.loss import Loss

# The share of the loss that all the rounding together may add.
_TOLERANCE = 0.01
_MOST_DIGITS = 5


def rounded(draft: Draft, loss: Loss, batch: Batch, rng: np.random.Generator) -> Draft:
    """Curvature says how many digits each needs. Where that proves too few, all get more."""
    if not draft.n_constants:
        return draft
    slope = slope_of(draft, loss, batch, n_probes_for(draft, batch, 1), rng)
    allowed = _TOLERANCE * (slope.loss + loss.floor)
    leeways = torch.sqrt(2 * allowed / draft.n_constants / slope.curvature.diagonal()).tolist()
    for fewest in range(1, _MOST_DIGITS + 1):
        constants = zip(draft.constants, leeways, strict=True)
        short = draft.with_constants([_shortest(constant, leeway, fewest) for constant, leeway in constants])
        if slope.taming.mean(loss.of_pairs(short, batch)) < slope.loss + allowed:
            break
    return short


def _shortest(constant: float, leeway: float, fewest: int) -> float:
    for digits in range(fewest, _MOST_DIGITS + 1):
        short = float(f"{constant:.{digits}g}")
        if abs(short - constant) <= leeway:
            break
    return short
