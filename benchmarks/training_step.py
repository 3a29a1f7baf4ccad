"""A training step, sampling included, against the stock baseline. Run it on a quiet machine."""

import torch
from stock import STEPS, stock_step
from timing import seconds_per_call

from mechstat.training.plan import read_plan
from mechstat.training.trainer import Trainer

names = ("mean-shift", "mean-shift-fast", "variance-fast")
trainers = {name: Trainer(read_plan(name), torch.device("cpu")) for name in names}
seconds = seconds_per_call({"stock": stock_step()} | {k: t.train_step for k, t in trainers.items()}, rounds=7, calls=15)

print(f"{torch.get_num_threads()} threads")
print(f"{'stock':<16}{1e3 * seconds['stock']:6.1f} ms a step, {STEPS * seconds['stock']:5.0f} s a run")
for name, trainer in trainers.items():
    run = trainer.plan.recipe.training.steps * seconds[name]
    print(
        f"{name:<16}{1e3 * seconds[name]:6.1f} ms a step, {run:5.0f} s a run: "
        f"{seconds['stock'] / seconds[name]:.2f}x a step, {STEPS * seconds['stock'] / run:.1f}x a run"
    )
