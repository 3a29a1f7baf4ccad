"""One analysis over seeds, training snapshots and the grid of a sweep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from mechstat.analysis.engine.records import doubtful_rows, fitted_key
from mechstat.analysis.grid import tables, views, wording
from mechstat.analysis.grid.nearest import change_notes, phase_tables
from mechstat.analysis.grid.points import Outcome, left_out, placed, stages, wanted_steps
from mechstat.analysis.runs import Runs
from mechstat.checkpoints.series import gathered
from mechstat.core.errors import require
from mechstat.core.progress import working
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.training.sweeps.cluster import call_on_cluster


def across(
    analysis: Callable[..., Result],
    runs: Runs | pd.DataFrame,
    task: Task | type[Task] | None = None,
    *args: Any,
    snapshots: bool | Iterable[int] = False,
    unseen: bool = False,
    scheduler: str | None = None,
    **kwargs: Any,
) -> Result:
    """Call `analysis(model, task, *args, **kwargs)` on each run, and return one table with a `seed` column.

    Each seed keeps its own rows, with intervals over episodes. With several seeds, rows whose `seed` is "mean"
    hold their mean, with Student's t interval over seeds. `fitted` holds each run's, by its grid values, `seed` and
    `step`. Besides the analysis's own, there is a view along each key of the grid, and one along "step".

    For `compare` and `identify`, the view "phases" draws `data["nearest"]` or `data["phases"]`, the nearest algorithm
    on each seed or on most, and `data["changes"]` has the steps at which it changes. For `explain`, printing the
    result says which seeds found the same formulas, and `data["first_seen"]` has the step at which each term appears.
    For `find_circuit`, `data["circuit"]` has every run's edges, and for `verify` and `decompile`, `data["programs"]`
    has its text.

    Args:
        runs: The table that `sweep` returns, whose grid keys become columns. Or a bundled name (all its seeds),
            models or folders that differ only in seed, or a dict of them under labels of your own.
        task: One for all runs. By default each has its own: if that isn't built in, pass its class.
        snapshots: Analyse every snapshot of each run's folder, adding the columns `step` and `episodes_seen`. A
            list of steps picks some.
        unseen: Draw the episodes from outside each task's pool.
        scheduler: The address of a Dask scheduler to run on. What was fitted stays behind.
    """
    steps, places = wanted_steps(snapshots), []
    runs = gathered(runs) if steps else runs

    def calls() -> Iterator[Callable[[], Result]]:
        """A snapshot is opened only when its turn comes."""
        for run in placed(runs, task, unseen):
            for moment, model in stages(run.model, steps):
                places.append((run, moment))
                yield partial(analysis, model, run.task, *args, **kwargs)

    with working("across"):
        results = [call() for call in calls()] if scheduler is None else list(call_on_cluster(calls(), scheduler))
    outcomes = [Outcome(*place, result) for place, result in zip(places, results, strict=True)]
    return _joined(outcomes, list(left_out(runs)))


def _joined(outcomes: Sequence[Outcome], notes: Sequence[str]) -> Result:
    first, grid = outcomes[0].result, list(outcomes[0].run.point)
    used = list(dict.fromkeys(str(each.result.meta.get("counterfactual")) for each in outcomes))
    require(
        len(used) == 1,
        f"These runs' tasks offer different counterfactuals first ({', '.join(used)}), so their results can't be "
        "joined. Name one that all offer.",
    )
    sparse = first.meta.get("zero_if_absent", [])
    table = tables.joined_table(outcomes, sparse)

    data = phase_tables(outcomes)
    if "program" in first.meta:
        data["programs"] = pd.DataFrame([each.place | {"program": each.result.meta["program"]} for each in outcomes])
    if all("circuit" in each.result.data for each in outcomes):
        data["circuit"] = pd.concat(
            [each.result.data["circuit"].assign(**each.place) for each in outcomes], ignore_index=True
        )
    if doubtful := [o.result.data["doubtful"].assign(**o.place) for o in outcomes if "doubtful" in o.result.data]:
        data["doubtful"] = doubtful_rows(doubtful)
    if outcomes[0].moment and sparse:
        data["first_seen"] = tables.first_seen(table, sparse)
    if outcomes[0].moment and grid:
        data["final"] = tables.at_the_end(table, grid)

    meta = wording.shared_meta(outcomes) | wording.compared_findings(outcomes)
    changes = change_notes(data["changes"]) if "changes" in data else ()
    meta["notes"] = [*notes, *wording.notes(outcomes), *changes]
    fitted = {_key(each): each.result.fitted for each in outcomes if each.result.fitted is not None}
    return Result(table, meta, views.charts(first.views, table, grid, data), data, fitted or None)


def _key(outcome: Outcome) -> Any:
    step = {"step": outcome.moment["step"]} if outcome.moment else {}
    return fitted_key(outcome.run.point | {"seed": outcome.run.seed} | step)
