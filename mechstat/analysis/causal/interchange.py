"""Interchange interventions: is there a subspace that the model uses as a variable of the exact algorithm?"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mechstat.analysis.causal.subspaces import Batch, Subspace, learn, random_basis
from mechstat.analysis.engine.answers import highest
from mechstat.analysis.engine.contrast import RECOVERED, without_rounding
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import fitted_key
from mechstat.analysis.engine.sample import independent
from mechstat.analysis.engine.spaces import SpaceNames, spaces
from mechstat.analysis.engine.study import Request, Study, checked, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.engine.task_functions import offered
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require, whole_number
from mechstat.core.queries import Queries
from mechstat.core.randomness import rng_for
from mechstat.core.task import Counterfactual, Interchange, Task, draw_checked, shape_checked
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import DISTANCE, share_explained
from mechstat.subject.components import Positions, resolve_positions
from mechstat.subject.subject import Subject

_TRAINING_BATCHES, _RANDOM_SUBSPACES = 32, 4
_EXPLAINED = share_explained("explained")


@torch.no_grad()
@entry_point
def interchange(
    model: Subject,
    task: Task | None = None,
    variable: str | Interchange | None = None,
    site: SpaceNames = None,
    *,
    rank: int = 4,
    positions: Positions | None = None,
    counterfactual: str | Counterfactual | None = None,
    steps: int = 200,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Swap a subspace of an activation between episodes, and score the output against the exact algorithm's.

    With d the change in the model's output and e that in the exact answer, `recovered` is sum(d e) / sum(e²)
    and `explained` is 1 - sum((d - e)²) / sum(e²). `distance` is from the exact swapped answer to the output.
    The `subspace` is "learned" (on other episodes), "random" (the same rank) or "whole" (the entire space).
    `fitted` holds the learned ones by site, or by site and head, each with a `basis` and `predict(base, source)`.

    Args:
        variable: A name from `task.interchanges()`, or such a function of (base, source).
        site: Where to look, as in `probe`. By default, the stream after each write.
        rank: The subspace's dimension.
        positions: Where to swap: a position, several, or a group. By default, at every query.
        counterfactual: How to make the source episodes. By default they are independent of the base.
        steps: Gradient steps for each of a site's two searches.
    """
    task = task_of(model, task)
    if variable is None:
        raise MechstatError(f"interchange needs variable=: an Interchange, or one of {list(task.interchanges())}.")
    study = Study("interchange", model, task, Request(n, seed, episodes, queries, by), default_n=1024)
    name, function = offered(task, "interchanges", variable)
    exact = shape_checked(task, f"the interchange {name}", function)
    rank, steps = whole_number("rank", rank, 1), whole_number("steps", steps, 1)
    require(
        not isinstance(counterfactual, Episodes),
        "The subspace is learned on fresh pairs, so give a name or a function.",
    )
    source, make_source = "independent", independent(task)
    if counterfactual is not None:
        source, make_source = offered(task, "counterfactuals", counterfactual)
    layout = study.layout
    where = resolve_positions(layout.query_positions() if positions is None else positions, layout)
    wholes = [
        Subspace(study.model, space, where, layout.n_positions, None)
        for space in spaces(site, study.model.shape, layout)
    ]
    sites = {whole.space.site for whole in wholes}
    randoms = [_random_subspaces(whole, rank, study.sample.seed) for whole in wholes]

    # The search is scaled by the activations at every swapped position, read by a query or not.
    trim = set(where) <= set(study.query_positions)

    def prepare(base: Episodes, donor: Episodes) -> Batch:
        swapped = study.at_queries(exact(base, donor))
        return Batch(study.reruns(base, sites, trim), study.capture(donor, sites, trim).activations, swapped)

    study.note_fresh_draws("The episodes that the subspace is learned on, and any independent sources,")
    training = [prepare(*pair) for pair in _training_pairs(study, make_source, min(steps, _TRAINING_BATCHES))]
    cells: list[dict[str, Any]] = []
    contenders: list[list[Subspace]] = []
    fitted = {}
    for whole, random in zip(wholes, randoms, strict=True):
        learned = fitted[fitted_key(whole.space.coordinates)] = learn(task.output, training, random[0], steps)
        cells += [whole.space.coordinates | {"subspace": kind} for kind in ("learned", "random", "whole")]
        contenders += [[learned], random, [whole]]

    tally, moves = Tally(study, cells), False
    for chunk in study.sample.paired(make_source):
        batch = prepare(chunk.episodes, chunk.partners)
        wanted = task.output.centre(batch.swapped - study.at_queries(exact(chunk.episodes, chunk.episodes)))
        wanted = without_rounding(wanted, batch.swapped)
        moves |= bool(wanted.nan_to_num().any())
        for cell, subspaces in enumerate(contenders):
            # A cell with several subspaces, the random one, gets their mean.
            outputs = checked(torch.stack([batch.output(subspace) for subspace in subspaces]))
            moved = task.output.centre(outputs - checked(batch.base.prediction))
            missed = (moved - wanted).square().sum(-1)
            tally.slope(chunk, RECOVERED, moved.mean(0, keepdim=True), wanted, [cell])
            tally.ratio(chunk, _EXPLAINED, missed.mean(0, keepdim=True), wanted.square().sum(-1), [cell])
            tally.mean(chunk, DISTANCE, task.output.distance(batch.swapped, outputs).mean(0, keepdim=True), [cell])

    table = tally.table()
    if not moves:
        table.loc[table["metric"] != "distance", ["value", "low", "high"]] = math.nan
        study.note(f"Swapping {name} leaves the exact answer unmoved, so only `distance` is defined.")
    chart = Chart(
        kind="dots",
        title=f"Interchanging {name}",
        caption="1 means that swapping the subspace changes the output just as swapping the variable would.",
        metrics=("explained",),
        value_title="share of the exact change explained",
        axes=("site", "head") if "head" in table else ("site",),
        series="subspace",
        baseline=(0, 0),
    )
    meta: dict[str, Any] = {"variable": name, "rank": rank, "steps": steps, "counterfactual": source}
    return study.result(
        table, {"dots": chart}, fitted=fitted, positions=list(where), answer=highest(table, chart.metrics[0]), **meta
    )


def _random_subspaces(whole: Subspace, rank: int, seed: int) -> list[Subspace]:
    width = whole.space.width(whole.model.shape)
    require(rank <= width, f"rank={rank} exceeds the {width} dimensions of {whole.space.site}.")
    return [replace(whole, basis=random_basis(seed, index, width, rank)) for index in range(_RANDOM_SUBSPACES)]


def _training_pairs(study: Study, make_source: Counterfactual, n_batches: int) -> Iterator[tuple[Episodes, Episodes]]:
    size = min(study.sample.chunk_size, 64 if study.task.form.n_queries == 1 else 8)
    for index in range(n_batches):
        rng = rng_for(study.sample.seed, "interchange", index)
        base = draw_checked(study.task, size, rng)
        yield base, make_source(base.copy(), rng)
