"""One analysis over several seeds and training snapshots, on the same episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechstat.checkpoints import zoo
from mechstat.checkpoints.folder import snapshots as snapshot_paths
from mechstat.checkpoints.loading import load
from mechstat.core.errors import require
from mechstat.core.files import StrPath
from mechstat.core.task import Task
from mechstat.results.chart import MEAN_OVER_SEEDS
from mechstat.results.result import MEASURE_COLUMNS, Result
from mechstat.stats.intervals import t_quantile
from mechstat.subject.subject import Subject
from mechstat.training.recipe import Recipe

Run = Subject | StrPath


def across(
    analysis: Callable[..., Result],
    runs: Run | Sequence[Run] | Mapping[Any, Run],
    task: Task,
    *args: Any,
    snapshots: bool = False,
    **kwargs: Any,
) -> Result:
    """Call `analysis(model, task, *args, **kwargs)` on each run, and return one table with a `seed` column.

    Each seed keeps its own rows, with intervals over episodes. With several seeds, rows whose `seed` is "mean"
    hold their mean, with Student's t interval over seeds. `fitted` holds each run's, by its `seed` or by
    `(seed, step)`.

    Args:
        runs: A bundled name (all its seeds), models or folders that differ only in seed, or a dict of them
            under labels of your own.
        snapshots: Analyse every snapshot of each run's folder, adding the columns `step` and `episodes_seen`.
    """
    results, tables, last_notes, fitted = [], [], {}, {}
    for label, model in _labelled(runs).items():
        for place, snapshot in _over_training(model) if snapshots else [({}, model)]:
            results.append(analysis(snapshot, task, *args, **kwargs))
            table, last_notes[label] = results[-1].table, results[-1].meta["notes"]
            if results[-1].fitted is not None:
                fitted[(label, place["step"]) if snapshots else label] = results[-1].fitted
            tables.append(table[results[-1].coordinates].assign(**place, seed=label).join(table[MEASURE_COLUMNS]))
    table = pd.concat(tables, ignore_index=True)
    seeds = list(table["seed"].unique())
    if len(seeds) > 1:
        table = pd.concat([table, _mean_over_seeds(table)], ignore_index=True)

    first = results[0]
    shared = {key: value for key, value in first.meta.items() if all(r.meta.get(key) == value for r in results)}
    names = ", ".join(dict.fromkeys(str(result.meta["model"]) for result in results if not snapshots)) or "snapshots"
    notes = [note for note in first.meta["notes"] if all(note in result.meta["notes"] for result in results)]
    notes += [f"Seed {label}: {note}" for label, own in last_notes.items() for note in own if note not in notes]
    if len(seeds) > 1 and "head" in table:
        notes.append("Heads have no identity across seeds, so read each seed's rows and not their mean.")
    meta = shared | {"model": shared.get("model", names), "seeds": seeds, "notes": notes}
    views = {name: chart for name, chart in first.views.items() if not chart.source}
    return Result(table, meta, views, fitted=fitted or None)


def _labelled(runs: Run | Sequence[Run] | Mapping[Any, Run]) -> dict[str, Subject]:
    if isinstance(runs, str) and runs in zoo.names():
        runs = [load(runs, seed=seed) for seed in zoo.seeds(runs) or [0]]
    if isinstance(runs, Mapping):
        models = {str(label): _opened(run) for label, run in runs.items()}
        require(MEAN_OVER_SEEDS not in models, f"The label {MEAN_OVER_SEEDS!r} is kept for the mean over seeds.")
    else:
        opened = [_opened(run) for run in ([runs] if isinstance(runs, Subject | str | Path) else runs)]  # type: ignore[union-attr]
        models = {str(model.meta.get("seed", index)): model for index, model in enumerate(opened)}
        require(len(models) == len(opened), "Two runs have the same seed. To label them yourself, pass a dict.")
        require(
            all(_unseeded(model) == _unseeded(opened[0]) for model in opened),
            "These runs differ in more than their seed. To average them all the same, pass a dict.",
        )
    require(models, "There are no runs to analyse.")
    return models


def _opened(run: Run) -> Subject:
    return run if isinstance(run, Subject) else load(run)


def _unseeded(model: Subject) -> dict[str, Any]:
    if "recipe" not in model.meta:
        return {}
    # Parsing fills in any key that was added since the run was made.
    return Recipe.parse(model.meta["recipe"], "The stored recipe").model_dump(exclude={"training": {"seed"}})


def _over_training(model: Subject) -> Iterator[tuple[dict[str, int], Subject]]:
    paths = snapshot_paths(Path(model.meta["source"])) if "source" in model.meta else []
    require(paths, f"{model.meta.get('name', 'This model')} has no snapshots. Pass the folder that training wrote.")
    for path in paths:
        snapshot = load(path).to(model.device)
        yield {"step": snapshot.meta["step"], "episodes_seen": snapshot.meta["episodes"]}, snapshot


def _mean_over_seeds(table: pd.DataFrame) -> pd.DataFrame:
    keys = [name for name in table if name not in ("seed", "value", "low", "high")]
    rows = table.groupby(keys, sort=False, dropna=False)["value"]
    # A seed's NaN makes the mean NaN: dropping it quietly would change what the mean is of.
    with np.errstate(invalid="ignore"):  # infinite values have no spread
        value, spread = rows.agg(lambda v: v.mean(skipna=False)), rows.agg(lambda v: v.std(skipna=False))
    summary = pd.DataFrame({"value": value, "spread": spread, "n": rows.size()}).reset_index()
    half_width = summary["n"].map(t_quantile) * summary["spread"] / np.sqrt(summary["n"])
    means = summary.assign(seed=MEAN_OVER_SEEDS, low=summary["value"] - half_width, high=summary["value"] + half_width)
    return means[list(table.columns)]
