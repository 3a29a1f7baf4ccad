"""One run's model and optimisers: a step, an evaluation, and the state to resume from."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mechstat.core.errors import MechstatError, require
from mechstat.core.task import Task
from mechstat.training.batches import Batch, check_batches, curriculum_stages, training_batch, validation_batch
from mechstat.training.optim.optimisers import Optimisers
from mechstat.training.plan import Plan
from mechstat.transformer.initialise import initialise
from mechstat.transformer.model import Model

Row = dict[str, float]


class Diverged(MechstatError):
    """The loss or the weights stopped being finite."""


class Trainer:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        """Checks everything about the plan that can be checked without training."""
        recipe, task = plan.recipe, plan.task
        check_batches(plan)
        self.plan, self.device = plan, device
        self.model = Model(recipe.model, task.form, task.output, task)
        self.validation_tasks = {"": task} | {
            f"{name}_": task.replace(**changes) for name, changes in recipe.monitors.items()
        }
        for variant in (*self.validation_tasks.values(), *curriculum_stages(plan)):
            self._check_variant(variant)
        initialise(self.model, recipe.init, recipe.training.seed)
        self.optimisers = Optimisers(self.model.to(device), recipe.training)
        on_gpu = device.type == "cuda"
        self.bf16 = on_gpu and recipe.training.precision == "bf16"
        if on_gpu and recipe.training.compile:
            for block in self.model.blocks:
                block.compile()
        self.step = 0
        self.history: list[Row] = []
        self.best: dict[str, Tensor] = {}
        self._recent: dict[str, list[float]] = defaultdict(list)

    def _check_variant(self, variant: Task) -> None:
        self.model.check_fits(variant)
        require(
            self.model.architecture.attention_dir == "causal" or not variant.form.unseen(0),
            "With a query at every position, bidirectional attention would let the model read its targets. "
            'Use attention_dir = "causal".',
        )
        # Under another loss, the variant's Bayes predictor would be neither the right target nor the floor.
        require(
            variant.output == self.plan.task.output,
            f"A curriculum or a monitor can't change the loss, and one turns {self.plan.task.output} into "
            f"{variant.output}. Train a separate run for each.",
        )

    def train_step(self) -> None:
        episodes, bayes = training_batch(self.plan, self.step)
        output, targets = self.plan.task.output, episodes.targets.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            prediction = self.model.run(episodes).float()
        if bayes is None:
            loss = output.loss(prediction, targets).mean()
        else:
            loss = output.excess_loss(bayes.to(prediction), prediction).mean()
        if not loss.isfinite():
            raise Diverged(f"The loss became {loss.item()} at step {self.step}.")
        loss.backward()
        self.optimisers.step(self.step)
        self.step += 1
        for name, values in output.metrics(prediction.detach(), targets).items():
            self._recent[f"train_{name}"].append(values.mean().item())

    def evaluate(self, seconds: float) -> Row:
        """Add a row to the history, and remember the weights if they are the best so far."""
        training, output = self.plan.recipe.training, self.plan.task.output
        row: Row = {"step": self.step, "episodes": self.step * training.batch_size, "seconds": round(seconds, 1)}
        row |= {name: sum(values) / len(values) for name, values in self._recent.items()}
        self._recent.clear()
        for prefix, (episodes, bayes) in self._validation.items():
            prediction = self.model.predict(episodes).double()
            if not prediction.isfinite().all():
                raise Diverged(f"The model's outputs stopped being finite by step {self.step}.")
            metrics = output.metrics(prediction, episodes.targets)
            if bayes is not None:
                metrics["bayes_loss"] = output.loss(bayes, episodes.targets)
                metrics["distance"] = output.distance(bayes, prediction)
            row |= {prefix + name: values.mean().item() for name, values in metrics.items()}
        self.history.append(row)
        if training.keep == "best" and self.best_row() is row:
            self.best = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        return row

    def best_row(self) -> Row:
        return min(self.history, key=lambda row: row["loss"])

    @cached_property
    def _validation(self) -> dict[str, Batch]:
        return {prefix: validation_batch(self.plan, task) for prefix, task in self.validation_tasks.items()}

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        parts = {"weights": self.model.state_dict(), "best": self.best, "optimiser": self.optimisers.state()}
        tensors = {f"{part}:{name}": value for part, values in parts.items() for name, value in values.items()}
        return tensors, {"step": self.step, "history": self.history}

    def load_state(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            part, _, name = key.partition(":")
            parts[part][name] = value
        self.model.load_state_dict(parts["weights"])
        self.optimisers.load_state(parts["optimiser"])
        self.best, self.step, self.history = parts["best"], progress["step"], progress["history"]
