"""Whole training runs of the mean-shift task against the stock baseline's 15,620 steps. Run it on a quiet machine.

Each run is `mechstat.train` from start to finish, with its checks, validation and files. The stock loop takes the
same time at every step, so a stretch of it is timed before and after each run. `--whole-stock` runs all of it once.
"""

import sys
import tempfile
import time
from collections.abc import Callable

import torch
from stock import STEPS, stock_step

import mechstat

STRETCH = 100
#: Each recipe, and the distance from Bayes in nats that it is to reach.
TARGETS = {"mean-shift-quickest": 0.02, "mean-shift-quick": 0.02, "mean-shift-close": 0.003}


def seconds_for_all_steps(step: Callable[[], None], timed: int) -> float:
    began = time.perf_counter()
    for _ in range(timed):
        step()
    return (time.perf_counter() - began) * STEPS / timed


print(f"{torch.get_num_threads()} threads")
if "--whole-stock" in sys.argv:
    print(f"stock, whole: {seconds_for_all_steps(stock_step(), STEPS):.0f} s")
with tempfile.TemporaryDirectory() as folder:  # pays for imports, which the stock run's time leaves out too
    mechstat.train("mean-shift-quick", folder, overrides={"training.steps": 2}, device="cpu", progress=False)
step = stock_step()
seconds_for_all_steps(step, 10)
before = seconds_for_all_steps(step, STRETCH)
for name, target in TARGETS.items():
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            model = mechstat.train(name, folder, overrides={"training.seed": seed}, device="cpu", progress=False)
            seconds = time.perf_counter() - began
        after = seconds_for_all_steps(step, STRETCH)
        stock, before = (before + after) / 2, after
        distance, low, high = mechstat.compare(model, model.task, "bayes", n=20_000).table.loc[
            0, ["value", "low", "high"]
        ]
        print(
            f"{name} seed {seed}: {distance:.4f} [{low:.4f}, {high:.4f}] nats (target {target}) in {seconds:.1f} s, "
            f"stock {stock:.0f} s: {stock / seconds:.1f}x sooner",
            flush=True,
        )
