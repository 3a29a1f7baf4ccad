"""A training step, sampling included, in both precisions and against the stock baseline. Run it on a quiet machine."""

from itertools import product

import torch
from stock import STEPS, stock_step
from timing import seconds_per_call

from mechstat.core.processor import keep_freed_memory
from mechstat.training.plan import read_plan
from mechstat.training.trainer import Trainer

NAMES = ("mean-shift", "mean-shift-quick", "mean-shift-fast", "variance-fast", "markov-1-3", "regression-5-10")
PRECISIONS = ("float32", "bf16")

keep_freed_memory()  # as `train` does. The stock loop gains from it too.
n_steps, rivals = {"stock": STEPS}, {f"stock {each}": stock_step(bf16=each == "bf16") for each in PRECISIONS}
for name, precision in product(NAMES, PRECISIONS):
    trainer = Trainer(read_plan(name, {"training.precision": precision}), torch.device("cpu"))
    n_steps[name] = trainer.plan.recipe.training.steps
    trainer.step = 3 * n_steps[name] // 4  # past any curriculum, which would shorten the episodes
    rivals[f"{name} {precision}"] = trainer.train_step
seconds = seconds_per_call(rivals, rounds=5, calls=10)

print(f"{torch.get_num_threads()} threads")
for name, steps in n_steps.items():
    plain, rounded = (seconds[f"{name} {precision}"] for precision in PRECISIONS)
    sooner = STEPS * seconds["stock float32"] / (steps * plain)
    print(
        f"| `{name}` | {1e3 * plain:.1f} ms | {1e3 * rounded:.1f} ms | {plain / rounded:.2f}x |",
        f"{steps:,} | {sooner:.1f}x |",
    )
