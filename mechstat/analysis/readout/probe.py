"""Linear probes: where can a statistic of the episode be read from the activations?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.answers import highest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import fitted_key
from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.spaces import Features, Space, SpaceNames, spaces
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.engine.task_functions import offered, per_query
from mechstat.analysis.readout.cross_fit import R2, R2_SHUFFLED, R2_UNTRAINED, CrossFit, Examples, HeldOut, ProbeKey
from mechstat.analysis.readout.simplex import Simplex
from mechstat.core.arguments import as_list, is_several
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.queries import Queries
from mechstat.core.task import Statistic, Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import LEFT_OUT, Metric
from mechstat.subject.subject import Subject

# The most numbers that all the probes' running sums may hold.
_MAX_SUMS = 2**28
# Up to this many features are kept from fitting for scoring. Past it, the models run again.
_MAX_KEPT = 2**26


@dataclass(frozen=True, eq=False)
class Probe:
    """The map x `weight` + `bias` from one space to a statistic: the mean of the two halves' probes."""

    model: Subject = field(repr=False)
    space: Space
    weight: Float[Tensor, "feature target"] = field(repr=False)
    bias: Float[Tensor, " target"] = field(repr=False)

    def predict(self, episodes: Episodes) -> Float[Tensor, "episode query target"]:
        return self.model.in_chunks(self._read, episodes)

    def _read(self, episodes: Episodes) -> Float[Tensor, "episode query target"]:
        activation = self.model.capture(episodes, [self.space.site], trim=True).activations[self.space.site]
        features = self.space.vectors(activation[:, self.model.layout(episodes).queries])
        return features.cpu().double() @ self.weight + self.bias


@torch.no_grad()
@entry_point
def probe(
    model: Subject,
    task: Task | None = None,
    statistic: str | Statistic | Sequence[str | Statistic] | None = None,
    site: SpaceNames = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The held-out `r2` of a ridge regression from the activations at each query to a statistic.

    The episodes are split in two, and each half is scored by the probe fitted on the other. The controls are
    `r2_untrained`, on the same architecture with fresh weights, and `r2_shuffled`, on other episodes' targets.
    An interval is for the mean R² of probes fitted on this many episodes, and so allows for the fit.
    With `by`, each group has probes of its own. `fitted` holds them under their rows' coordinates, as in
    `fitted["blocks.0.hook_resid_post"].predict(episodes)`.

    Args:
        statistic: A name from `task.statistics()` or such a function. A list adds a `statistic` column.
        site: Where to read: a hook's name, a Component, or a kind of site ("q", "k", "v", "z", "mlp_out", ...)
            for each layer and head in turn. Or a list of these. By default, the stream after each write.
    """
    task = task_of(model, task)
    if statistic is None:
        raise MechstatError(f"probe needs statistic=: a function of episodes, or one of {list(task.statistics())}.")
    study = Study("probe", model, task, Request(n, seed, episodes, queries, by), default_n=4096)
    several, wanted = is_several(statistic), as_list(statistic)
    statistics = dict(offered(task, "statistics", each) for each in wanted)
    require(0 < len(statistics) == len(wanted), "Give at least one statistic, each with a name of its own.")
    walk = _ProbeData(study, statistics, spaces(site, study.model.shape, study.layout))
    cells = {
        (name, space): ({"statistic": name} if several else {}) | space.coordinates
        for name, space in product(statistics, walk.spaces)
    }

    fitter, kept = CrossFit(study), []
    for chunk, examples in walk:
        fitter.add(chunk, examples)
        if walk.fits_in_memory:
            kept.append((chunk, examples))
    if not fitter.fit():
        study.note("Where r2 is NaN, the statistic doesn't vary, or too few episodes have a value.")

    tally, simplex = Tally(study, list(cells.values())), Simplex(study, next(iter(statistics)))
    for chunk, examples in kept or walk:
        _score(chunk, fitter.held_out(chunk, examples), list(cells), tally, simplex)

    fitted = {}
    for (probe_key, group), halves in fitter.fits.items():
        if probe_key.metric is R2:
            first, second = (half.linear for half in halves)
            weight, bias = (first.weight + second.weight) / 2, (first.bias + second.bias) / 2
            key = fitted_key(cells[probe_key.statistic, probe_key.space] | dict(group))
            fitted[key] = Probe(study.model, probe_key.space, weight, bias)
    table, names = tally.table(), list(statistics)
    views, data = simplex.figure(table)
    answer = " ".join(filter(None, (highest(table, metric) for metric in ("r2", "r2_untrained"))))
    chart = _chart("Linear probes" if several else f"Probing for {names[0]}", walk.spaces)
    return study.result(
        table,
        {"r2": chart} | views,
        data,
        fitted=fitted,
        statistic=names if several else names[0],
        answer=answer,
    )


class _ProbeData:
    """Walks through the sample, giving each chunk's features and targets."""

    def __init__(self, study: Study, statistics: Mapping[str, Statistic], where: list[Space]) -> None:
        n = study.sample.n
        require(n >= 8, f"A probe needs at least 8 episodes to fit on some and score on others, not {n}.")
        self.study, self.statistics, self.spaces = study, statistics, where
        widths = [space.width(study.model.shape) for space in where]
        n_sums = 6 * len(statistics) * len(study.grouping.query_groups()) * sum(width**2 for width in widths)
        require(n_sums <= _MAX_SUMS, "That is too many probes to fit at once. Choose fewer queries or statistics.")
        self.untrained = study.model.untrained()
        if self.untrained is None:
            study.note("There is no untrained control: mechstat can't build a fresh copy of this model.")
        self.fits_in_memory = 2 * n * len(study.query_positions) * sum(widths) <= _MAX_KEPT

    def __iter__(self) -> Iterator[tuple[Chunk, list[Examples]]]:
        for chunk in self.study.sample.paired(_rolled):
            own, shuffled = self._targets(chunk.episodes), self._targets(chunk.partners)
            examples = self._examples(self.study.model, chunk, {R2: own, R2_SHUFFLED: shuffled})
            if self.untrained is not None:
                examples += self._examples(self.untrained, chunk, {R2_UNTRAINED: own})
            yield chunk, examples

    def _targets(self, episodes: Episodes) -> dict[str, Features]:
        return {name: self.study.at_queries(per_query(name, f, episodes)) for name, f in self.statistics.items()}

    def _examples(
        self, model: Subject, chunk: Chunk, targets: Mapping[Metric, Mapping[str, Features]]
    ) -> list[Examples]:
        sites = {space.site for space in self.spaces}
        activations = model.capture(chunk.episodes, sites, queries=self.study.queries, trim=True).activations
        at_queries = {site: activation[:, self.study.query_positions].cpu() for site, activation in activations.items()}
        return [
            Examples(
                space.vectors(at_queries[space.site]),
                {ProbeKey(name, space, metric): y for metric in targets for name, y in targets[metric].items()},
            )
            for space in self.spaces
        ]


def _rolled(block: Episodes, rng: np.random.Generator) -> Episodes:
    """Rolling a whole block pairs each episode with another's targets, even where a chunk holds just one."""
    return block[np.roll(np.arange(len(block)), rng.integers(1, max(2, len(block))))]


def _score(
    chunk: Chunk, held_out: Iterable[HeldOut], cells: list[tuple[str, Space]], tally: Tally, simplex: Simplex
) -> None:
    terms, unusable = {}, {}
    for scored in held_out:
        terms[scored.key] = scored.terms()
        if scored.key.metric is R2:
            unusable[scored.key] = scored.targets.isnan().any(-1)
            simplex.add(chunk, scored.key.statistic, scored.key.space, scored.guess, scored.targets)
    for metric in (R2, R2_UNTRAINED, R2_SHUFFLED):
        keys = [ProbeKey(name, space, metric) for name, space in cells]
        if keys[0] in terms:
            tally.add(chunk, metric, torch.stack([terms[key] for key in keys]))
        if metric is R2:
            tally.count(chunk, LEFT_OUT, torch.stack([unusable[key] for key in keys]))


def _chart(title: str, where: Sequence[Space]) -> Chart:
    in_stream = all(space.site.kind.startswith("resid") for space in where)
    with_heads = any(space.head is not None for space in where)
    return Chart(
        kind="lines" if in_stream else "dots",
        title=title,
        caption="Only what exceeds the untrained control was learned, and readable doesn't mean used.",
        metrics=("r2", "r2_untrained", "r2_shuffled"),
        value_title="held-out R²",
        axes=("site", "head") if with_heads else ("site",),
        axis_titles=("residual stream, in forward order",) if in_stream else (),
    )
