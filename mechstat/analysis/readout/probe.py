"""Linear probes: where can a statistic of the episode be read from the residual stream?"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.records import name_of
from mechstat.analysis.engine.scatter import thinned
from mechstat.analysis.engine.study import Chunk, Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes, as_numbers
from mechstat.core.errors import MechstatError, require
from mechstat.core.task import Statistic, Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats import intervals
from mechstat.stats.ridge import Linear, Ridge
from mechstat.subject.subject import Subject

Features = Float[Tensor, "episode query feature"]

_CORNERS = ("p0", "p1", "p2")
_SIMPLEX_POINTS = 4000
# The most numbers that all the probes' running sums may hold.
_MAX_SUMS = 2**28


class _Probe(NamedTuple):
    statistic: str
    site: str
    metric: str


@torch.no_grad()
def probe(
    model: Subject,
    task: Task,
    statistic: str | Statistic | Sequence[str | Statistic],
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The held-out `r2` of a ridge regression from the stream at each query to a statistic.

    The episodes are split in two, and each half is scored by the probe fitted on the other. The controls are
    `r2_untrained`, on the same architecture with fresh weights, and `r2_shuffled`, on other episodes' targets.
    With `by`, each group has probes of its own.

    Args:
        statistic: A name from `task.statistics()` or such a function. A list adds a `statistic` column.
    """
    study = Study("probe", model, task, n, seed, episodes, queries, by, default_n=4096)
    several = isinstance(statistic, list | tuple)
    wanted: Sequence[Any] = statistic if isinstance(statistic, list | tuple) else [statistic]
    statistics = dict((name_of(s), s) if callable(s) else study.offered("statistics", s) for s in wanted)
    require(wanted and len(statistics) == len(wanted), "Give at least one statistic, each with a name of its own.")
    require(study.n >= 8, f"A probe needs at least 8 episodes to fit on some and score on others, not {study.n}.")
    untrained = study.model.untrained()
    if untrained is None:
        study.notes.append("There is no untrained control: mechstat can't build a fresh copy of this model.")

    n_probes = 6 * len(statistics) * len(study.model.residual_sites()) * len(study.query_groups())
    require(
        n_probes * model.cfg.d_model**2 <= _MAX_SUMS,
        "That is too many probes to fit at once. Choose fewer queries or statistics.",
    )

    sums: dict[tuple[_Probe, Hashable], tuple[Ridge, Ridge]] = defaultdict(lambda: (Ridge(), Ridge()))
    for chunk in _paired_chunks(study):
        folds, cells = _folds(chunk), study.cells(chunk)
        for key, x, y in _examples(study, chunk, statistics, untrained):
            usable = y.isfinite().all(-1)
            for group, (rows, queries) in cells.items():
                for fold, ridge in enumerate(sums[key, group]):
                    chosen = (rows & (folds == fold))[:, None] & usable[:, queries]
                    ridge.add(x[:, queries][chosen], y[:, queries][chosen])
    probes = {key: [r.fit() for r in ridges] for key, ridges in sums.items() if all(r.can_fit for r in ridges)}
    if len(probes) < len(sums):
        study.notes.append("Where r2 is NaN, the statistic doesn't vary, or too few episodes have a value.")

    tally, decoded = Tally(study), defaultdict(list)
    for chunk in _paired_chunks(study):
        folds, cells = _folds(chunk), study.cells(chunk)
        for key, x, y in _examples(study, chunk, statistics, untrained):
            guess, baseline = torch.full_like(y, math.nan), torch.full_like(y, math.nan)
            for group, (rows, queries) in cells.items():
                if (key, group) in probes:
                    held_out = _held_out(probes[key, group], folds[rows], x[rows, queries])
                    guess[rows, queries], baseline[rows, queries] = held_out
            at = {"statistic": key.statistic, "site": key.site} if several else {"site": key.site}
            errors = ((y - guess).square().sum(-1), (y - baseline).square().sum(-1))
            tally.ratio(chunk, at, key.metric, *errors, intervals.one_minus_ratio)
            if key.metric == "r2":
                tally.count(chunk, at, "left_out", ~y.isfinite().all(-1))
                if key.statistic == next(iter(statistics)) and _is_three_way_distribution(y):
                    decoded[key.site].append(
                        thinned(study, chunk, torch.cat([guess, y], -1).flatten(0, 1), _SIMPLEX_POINTS)
                    )
    return _result(study, tally.table(), list(statistics), several, decoded)


def _folds(chunk: Chunk) -> Tensor:
    """A fixed scramble of the row number, so that sorted or alternating episodes fall into both halves."""
    return torch.arange(chunk.rows.start, chunk.rows.stop) * 2654435761 % 2**32 // 2**31


def _paired_chunks(study: Study) -> Iterator[Chunk]:
    """Rolling a whole block pairs each episode with another's targets, even where a chunk holds just one."""
    return study.pairs(lambda block, rng: block[np.roll(np.arange(len(block)), rng.integers(1, max(2, len(block))))])


def _examples(
    study: Study, chunk: Chunk, statistics: Mapping[str, Statistic], untrained: Subject | None
) -> Iterator[tuple[_Probe, Features, Features]]:
    sites = study.model.residual_sites()
    models = {"r2": study.model} | ({} if untrained is None else {"r2_untrained": untrained})
    streams = {
        (str(site), metric): stream[:, study.query_positions].double().cpu()
        for metric, model in models.items()
        for site, stream in model.capture(chunk.episodes, sites)[1].items()
    }
    for name, function in statistics.items():
        y, shuffled = (per_query(study, name, function, e) for e in (chunk.episodes, chunk.source))
        for site in map(str, sites):
            yield from ((_Probe(name, site, metric), streams[site, metric], y) for metric in models)
            yield _Probe(name, site, "r2_shuffled"), streams[site, "r2"], shuffled


def per_query(study: Study, name: str, function: Statistic, episodes: Episodes) -> Features:
    values = as_numbers(f"The statistic {name}", function(episodes.copy()))
    values = values.where(values.isfinite(), math.nan)
    n, n_queries = episodes.targets.shape
    ambiguous = values.ndim == 2 and values.shape[1] == n_queries > 1
    if values.shape[:1] != (n,) or ambiguous or values.ndim > 3 or (values.ndim == 3 and values.shape[1] != n_queries):
        raise MechstatError(
            f"The statistic {name} has shape {list(values.shape)} for {n} episodes of {n_queries} queries. "
            "Return [episode, query, feature], or [episode, feature] with features that can't be taken for queries."
        )
    return study.select(values if values.ndim == 3 else values.reshape(n, 1, -1).expand(n, n_queries, -1))


def _held_out(probes: Sequence[Linear], folds: Tensor, x: Features) -> tuple[Features, Features]:
    """The other half's probe, and its plain mean as the baseline to beat."""
    in_first = (folds == 0)[:, None, None]
    return probes[1](x).where(in_first, probes[0](x)), torch.where(in_first, probes[1].y_mean, probes[0].y_mean)


def _is_three_way_distribution(y: Features) -> bool:
    return y.shape[-1] == 3 and bool((y >= 0).all() and ((y.sum(-1) - 1).abs() < 1e-5).all())


def _result(
    study: Study, table: pd.DataFrame, names: list[str], several: bool, decoded: Mapping[str, list[np.ndarray]]
) -> Result:
    views = {
        "r2": Chart(
            kind="lines",
            title="Linear probes" if several else f"Probing for {names[0]}",
            caption="Only what exceeds the untrained control was learned, and readable doesn't mean used.",
            metrics=("r2", "r2_untrained", "r2_shuffled"),
            value_title="held-out R²",
            axes=("site",),
            axis_titles=("residual stream, in forward order",),
        )
    }
    data = {}
    first = table[table["statistic"] == names[0]] if several else table
    scores = first[first["metric"] == "r2"].groupby("site")["value"].mean().dropna()
    if len(scores) and str(scores.idxmax()) in decoded:
        best = str(scores.idxmax())
        columns = [*_CORNERS, *(f"true_{corner}" for corner in _CORNERS)]
        data["simplex"] = pd.DataFrame(np.concatenate(decoded[best]), columns=columns).dropna()
        views["simplex"] = Chart(
            kind="simplex",
            title=f"The simplex of {names[0]}, decoded",
            caption=f"Placed by the probe's held-out reading of {best}, and coloured by the true value.",
            source="simplex",
            axes=_CORNERS,
            axis_titles=("0", "1", "2"),
        )
    return study.result(table, views, data, statistic=names if several else names[0])
