"""What a circuit keeps of the model, on held-out pairs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.circuits.pruning import Order, first
from mechstat.analysis.circuits.trials import Kept, Trial
from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.outputs import PerQuery, Prediction
from mechstat.core.randomness import rng_for
from mechstat.core.task import predictors
from mechstat.stats.metrics import FAITHFULNESS, NON_NEGATIVE, Metric, ratio_to_baseline, share_of_baseline
from mechstat.subject.wiring import Wiring

_RANDOM, _CPR = share_of_baseline("faithfulness_random"), share_of_baseline("cpr")
_COMPLETENESS, _CMD = ratio_to_baseline("completeness"), ratio_to_baseline("cmd")
_FROM_BAYES, _MODEL_FROM_BAYES = (
    Metric(name, bounds=NON_NEGATIVE) for name in ("distance_from_bayes", "model_distance_from_bayes")
)
#: The shares of all edges that the MIB benchmark takes its areas over.
_MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
# A small model's curve bends where those are far apart, so it is drawn through more.
_CURVE_SHARES = sorted({*_MIB_SHARES, 0, 0.15, 0.3, 0.75})


class Judged(NamedTuple):
    table: pd.DataFrame
    pooled: pd.DataFrame
    curve: pd.DataFrame
    pooled_curve: pd.DataFrame


class _Measured(NamedTuple):
    """On one chunk."""

    chunk: Chunk
    baseline: PerQuery
    #: The model's prediction, and the circuit's.
    whole: Prediction
    own: Prediction
    #: The distance from the model: of each circuit on the curve by its size, of the circuit's complement, and of
    #: random ones.
    by_size: dict[int, PerQuery]
    of_complement: PerQuery
    at_random: PerQuery


@torch.no_grad()
def judge(study: Study, wiring: Wiring, kept: Kept, order: Order | None, negligible: float) -> Judged:
    """A circuit that the user drew has no order, and so no areas."""
    by_share: dict[float, Kept] = {0: torch.zeros_like(kept), 1: torch.ones_like(kept)}
    if order is not None:
        by_share = {share: first(wiring.graph, order, int(share * len(kept))) for share in _CURVE_SHARES}
    on_grid = {int(circuit.sum()): circuit for circuit in by_share.values()}
    points = sorted({*on_grid, int(kept.sum())})
    tally, curve = Tally(study, [{}]), Tally(study, [{"edges": size} for size in points])
    bayes = predictors(study.task).get("bayes")
    for each in study.workers.stream(partial(_measure, study, wiring, kept, on_grid), study.sample):
        chunk, baseline, own = each.chunk, each.baseline, study.output.distance(each.whole, each.own)
        measures = {FAITHFULNESS: own, _COMPLETENESS: each.of_complement, _RANDOM: each.at_random}
        if order is not None:
            area = _area_missed([each.by_size[int(by_share[share].sum())] for share in _MIB_SHARES])
            # The axis begins above zero, and the strip before it is no part of the area under the curve.
            measures |= {_CPR: area + _MIB_SHARES[0] * baseline, _CMD: area}
        for metric, values in measures.items():
            tally.against(chunk, metric, values[None], baseline, negligible)
        along = each.by_size | {int(kept.sum()): own}
        curve.against(chunk, FAITHFULNESS, torch.stack([along[size] for size in points]), baseline, negligible)
        if bayes is not None:
            exact = study.at_queries(bayes(chunk.episodes))
            tally.mean(chunk, _FROM_BAYES, study.output.distance(exact, each.own)[None])
            tally.mean(chunk, _MODEL_FROM_BAYES, study.output.distance(exact, each.whole)[None])
    return Judged(tally.table(), tally.pooled_table(), curve.table(), curve.pooled_table())


def _measure(study: Study, wiring: Wiring, kept: Kept, on_grid: Mapping[int, Kept], chunk: Chunk) -> _Measured:
    trial = Trial(study, wiring, chunk)
    by_size = {size: _missed(trial, circuit) for size, circuit in on_grid.items()}
    own, of_complement, at_random = trial.predict(kept), trial.missed(~kept), _at_random(study, trial, kept)
    return _Measured(chunk, trial.baseline, trial.whole, own, by_size, of_complement, at_random)


def _missed(trial: Trial, circuit: Kept) -> Float[Tensor, "episode query"]:
    return torch.zeros_like(trial.baseline) if circuit.all() else trial.missed(circuit)


def _at_random(study: Study, trial: Trial, kept: Kept) -> Float[Tensor, "episode query"]:
    """Each pair gets a random circuit of its own, so the interval covers the choice of circuit too."""
    rngs = (rng_for(study.sample.seed, "random circuit", int(number)) for number in trial.chunk.numbers)
    return trial.missed(torch.from_numpy(np.stack([rng.permutation(kept.numpy()) for rng in rngs])))


def _area_missed(missed: Sequence[Tensor]) -> Float[Tensor, "episode query"]:
    """As in MIB, a circuit stands at the share that was asked for, however many of its edges led nowhere."""
    return torch.trapezoid(torch.stack(list(missed)), torch.tensor(_MIB_SHARES, dtype=torch.float64), dim=0)
