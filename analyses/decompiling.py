"""decompile on the bundled models, on compiled random programs and on small GPT-2s.

Name some of `budgets`, `printed`, `random`, `gpt2s` and `defaults` to run only those. Each search is kept among the
runs, so the script can be stopped and started again. Delete `runs/decompiled` to search afresh.
"""

import sys
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import small_gpt2s
import torch
from common import HERE, RUNS, fill, keep, markdown

import mechstat
from mechstat.checkpoints import zoo
from mechstat.results.text import with_interval

# The random programs are the tests' own.
sys.path.append(str(HERE.parent / "tests"))
from programs.mechanisms import mechanism

SCORES = ("explained", "interchange", "interchange_by_layer")
#: For a model and its seed: `max_constants`, and the least that we ask of each score.
BUDGETS = {
    ("induction", 0): (8, 0.995, 0.99, 0.99),
    ("kernel-smoother", 0): (8, 0.995, 0.99, 0.99),
    ("mean-shift", 0): (30, 0.96, 0.65, 0.80),
    ("mean-shift", 2): (30, 0.975, 0.93, 0.94),
    ("mean-shift-fast", 0): (30, 0.99, 0.89, 0.86),
    ("variance", 0): (80, 0.985, 0.78, 0.88),
    ("markov-3", 0): (40, 0.97, 0.78, 0.85),
    ("markov-1-3", 0): (40, 0.95, 0.70, 0.82),
    ("hidden-lag", 0): (70, 0.87, 0.45, 0.60),
    ("regression-10", 0): (160, 0.98, 0.55, 0.88),
    ("regression-5-10", 0): (300, 0.93, 0.50, 0.80),
}
PRINTED = [("mean-shift", 0), ("mean-shift", 2), ("variance", 0), ("markov-1-3", 0), ("hidden-lag", 0)]
PRINTED += [("markov-llama", 0), ("linear-attention", 0)]


class Job(NamedTuple):
    kind: str
    name: str
    model_seed: int = 0
    max_constants: int | None = None
    search_seed: int = 0

    @property
    def path(self) -> Path:
        return RUNS / "decompiled" / f"{'_'.join(map(str, self))}.json"

    @property
    def label(self) -> str:
        return f"`{self.name}`" + (f", seed {self.model_seed}" if self.model_seed else "")


JOBS = {
    "printed": [Job("bundled", *which) for which in PRINTED],
    "budgets": [
        Job("bundled", *which, most, seed) for which, (most, *_) in reversed(BUDGETS.items()) for seed in (0, 1)
    ],
    "random": [Job("random", "program", seed) for seed in range(20)],
    "gpt2s": [Job("gpt2", name, max_constants=30) for name in small_gpt2s.PUZZLES],
    "defaults": [Job("bundled", name) for name in zoo.names() if zoo.seeds(name)],
}


def search(job: Job) -> None:
    torch.set_num_threads(1)
    most, queries = job.max_constants, None
    if job.kind == "random":
        program, task = mechanism(job.model_seed)
        model, most = mechstat.compile(program, task), 2 * program.n_constants
    elif job.kind == "gpt2":
        module, task = small_gpt2s.trained(job.name)
        model, queries = mechstat.wrap(module, task), task.queries
    else:
        model = mechstat.load(job.name, seed=job.model_seed or None)
        task = model.task
    began = time.process_time()
    result = mechstat.decompile(model, task, most, seed=job.search_seed, queries=queries)
    result.meta["cpu_seconds"] = round(time.process_time() - began)
    job.path.parent.mkdir(parents=True, exist_ok=True)
    result.save(job.path)
    print(job.path.stem, *cells(result).values(), sep="   ", flush=True)


def finished(group: str) -> Iterator[tuple[Job, mechstat.Result]]:
    return ((job, mechstat.Result.load(job.path)) for job in JOBS[group] if job.path.exists())


def cells(result: mechstat.Result, floors: tuple[float, ...] = (-torch.inf,) * 3) -> dict[str, object]:
    """A score below its floor is in bold."""
    rows, shown = result.table.set_index("metric"), {}
    for score, floor in zip(SCORES, floors, strict=True):
        text = with_interval(*rows.loc[score, ["value", "low", "high"]])
        shown[f"`{score}`"] = f"**{text}**" if result.value(score) < floor else text
    return {"Constants": result.meta["n_constants"], **shown, "CPU seconds": result.meta["cpu_seconds"]}


def budgets() -> Iterator[dict[str, object]]:
    order = list(BUDGETS)
    for job, result in sorted(finished("budgets"), key=lambda pair: order.index(pair[0][1:3])):
        most, *floors = BUDGETS[job.name, job.model_seed]
        asked = f"{most}; {', '.join(map(str, floors))}"
        yield {"Model": job.label, "Asked": asked, "Search seed": job.search_seed, **cells(result, tuple(floors))}


def random_programs() -> Iterator[dict[str, object]]:
    for job, result in finished("random"):
        sizes = {"true_constants": result.meta["max_constants"] // 2, "constants": result.meta["n_constants"]}
        yield {"seed": job.model_seed, **sizes, **{score: result.value(score) for score in SCORES}}


def write_pages() -> None:
    for job, result in finished("printed"):
        verdict = textwrap.fill(" ".join(result.meta["verdicts"]), 120)
        fill(f"program {job.name} {job.model_seed}", f"```text\n{result.meta['program']}\n{verdict}\n```")
    by_default = {job.label: cells(result) for group in ("printed", "defaults") for job, result in finished(group)}
    tables = {
        "decompiled within budgets": list(budgets()),
        "decompiled by default": [{"Model": label, **row} for label, row in sorted(by_default.items())],
        "decompiled GPT-2s": [
            {"Task": job.name, "Seen in design": "no" if job.name in small_gpt2s.UNSEEN else "yes", **cells(result)}
            for job, result in finished("gpt2s")
        ],
    }
    for name, rows in tables.items():
        if rows:
            fill(name, markdown(pd.DataFrame(rows)))
    if len(table := pd.DataFrame(random_programs())):
        keep("decompiled_random", table)
        n_found = len(table.query("explained > 0.98 and interchange > 0.9"))
        fill(
            "decompiled random programs",
            f"{n_found} of {len(table)} come back with `explained` above 0.98 and `interchange` above 0.9. "
            f"The lowest of each are {table['explained'].min():.3f} and {table['interchange'].min():.3f},\n"
            f"and the median program has {(table['constants'] / table['true_constants']).median():.1f} times "
            "the constants of its source.",
        )


if __name__ == "__main__":
    wanted = dict.fromkeys(job for group in sys.argv[1:] or JOBS for job in JOBS[group])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(search, [job for job in wanted if not job.path.exists()]))
    write_pages()
