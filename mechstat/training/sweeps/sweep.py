"""mechstat.sweep: one recipe over a grid of values and seeds."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mechstat.checkpoints.folder import read_checkpoint
from mechstat.core.devices import pick_device
from mechstat.core.errors import MechstatError, require, whole_number
from mechstat.core.files import StrPath
from mechstat.core.progress import progress_bar
from mechstat.core.task import Task
from mechstat.training.plan import Plan, RecipeSource, read_plan
from mechstat.training.run_folder import RunFolder
from mechstat.training.sweeps.cluster import run_on_cluster
from mechstat.training.sweeps.pool import run_in_pool
from mechstat.training.train import kept_row
from mechstat.training.trainer import Trainer


def sweep(
    recipe: RecipeSource,
    out: StrPath,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
    workers: int | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Train every combination, each in a folder of its own under `out`. Finished runs are skipped.

    Every run is checked before any starts. One that fails later costs no other.

    Args:
        grid: Values to try by dotted key, as in `{"training.lr": [1e-3, 3e-3]}`.
        seeds: By default, the recipe's own.
        overrides: Values that hold for every run. These, `task` and `device` are as in `train`.
        workers: Local processes. By default one per core, or one per GPU.
        threads: Threads per run. By default the cores are shared out among the runs on a machine.
        scheduler: The address of a Dask scheduler to run on instead. It needs no shared disk.
        dry_run: Check and list the runs, and train none.

    Returns:
        A row per run: its grid values, `seed`, `status` ("trained", "skipped", "failed" or "planned"), the
        validation metrics of its checkpoint, its `folder`, and the `error` of one that failed.
    """
    root, rows, plans = Path(out).expanduser(), {}, {}
    workers = None if workers is None else whole_number("workers", workers, 1)
    threads = None if threads is None else whole_number("threads", threads, 1)
    require(scheduler is None or workers is None, "A Dask scheduler has its own workers. Leave out workers.")
    if scheduler is None:
        pick_device(device)
    for values, plan in _combinations(recipe, grid or {}, seeds, overrides or {}, task):
        folder = root.joinpath(*(_folder_name(*item) for item in values.items()), f"seed-{plan.recipe.training.seed}")
        require(folder not in rows, f"The grid or the seeds name {folder} twice.")
        Trainer(plan, torch.device("cpu"))
        run = RunFolder(folder, plan.describe())
        run.check()
        rows[folder] = {**values, "seed": plan.recipe.training.seed, "status": "skipped" if run.finished else "planned"}
        if not run.finished:
            plans[folder] = plan

    errors: dict[Path, str] = {}
    if plans and not dry_run:
        outcomes = (
            run_in_pool(plans, workers, threads, device)
            if scheduler is None
            else run_on_cluster(plans, scheduler, threads, device)
        )
        # Closing stops the runs at once on Ctrl-C, which a traceback kept by a notebook would put off.
        with closing(outcomes), progress_bar(progress) as bar:
            for folder, error in bar.track(outcomes, len(plans), description="runs"):
                rows[folder]["status"] = "failed" if error else "trained"
                errors |= {folder: error} if error else {}
    for folder, row in rows.items():
        if row["status"] in ("trained", "skipped"):
            try:
                row |= _metrics(folder)
            except MechstatError as error:
                row["status"], errors[folder] = "failed", str(error)
    table = pd.DataFrame(list(rows.values()))
    return table.assign(folder=[str(folder) for folder in rows], error=[errors.get(folder, "") for folder in rows])


def _combinations(
    recipe: RecipeSource,
    grid: Mapping[str, Sequence[Any]],
    seeds: Iterable[int] | None,
    overrides: Mapping[str, Any],
    task: Task | None,
) -> list[tuple[dict[str, Any], Plan]]:
    require(
        seeds is None or (isinstance(seeds, Iterable) and not isinstance(seeds, str)),
        "seeds must list them, as in range(3).",
    )
    seeded: list[dict[str, Any]] = [{}] if seeds is None else [{"training.seed": seed} for seed in seeds]
    require(seeded, "seeds is empty.")
    require("training.seed" not in grid, "List the seeds in seeds, not in the grid.")
    for key, values in grid.items():
        require(
            hasattr(values, "__len__") and not isinstance(values, str | Mapping) and len(values),
            f"The grid needs a list of values for {key}.",
        )
    twice = [key for key, count in Counter([*grid, *overrides, *seeded[0]]).items() if count > 1]
    require(not twice, f"{', '.join(twice)} is both fixed and swept.")
    # NumPy's numbers must name the same folders as Python's.
    lists = [[value.tolist() if hasattr(value, "tolist") else value for value in values] for values in grid.values()]
    points = [dict(zip(grid, values, strict=True)) for values in product(*lists)]
    return [(point, read_plan(recipe, {**overrides, **point, **seed}, task)) for point in points for seed in seeded]


def _folder_name(key: str, value: Any) -> str:
    """Readable, legal on every system, and different for different values."""
    name = f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'), default=repr)}"
    safe = re.sub(r"[^\w.,=+\[\]-]+", "_", name.replace('"', ""))[:80]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _metrics(folder: Path) -> dict[str, float]:
    model = read_checkpoint(folder)
    metrics = {name: value for name, value in kept_row(model).items() if name != "episodes"}
    return metrics | {"seconds": model.meta["history"][-1]["seconds"]}
