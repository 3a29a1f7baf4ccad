"""One run's model and optimisers: a step, an evaluation, and the state to resume from."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.checkpoints.folder import Row
from mechstat.core.devices import has_bf16, on_device
from mechstat.core.errors import MechstatError, require
from mechstat.core.memory import PIECE
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, counted
from mechstat.subject.layout import hides_later_positions
from mechstat.tasks._pools import PooledTask
from mechstat.training.batches import Batch, check_batches, curriculum_stages, task_at, training_batch, validation_batch
from mechstat.training.optim.optimisers import Optimisers
from mechstat.training.pieces import episodes_per_piece
from mechstat.training.plan import Plan
from mechstat.transformer.initialise import initialise
from mechstat.transformer.model import Model
from mechstat.transformer.shortcuts.passes import compile_blocks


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
        for variant in self.validation_tasks.values():
            self.model.chunk_size(variant.sample(1))  # refuses an episode that won't fit in memory
        if plan.parent:
            plan.parent.hand_down(self.model)
        else:
            initialise(self.model, recipe.init, recipe.training.seed)
        self.bf16 = recipe.training.precision == "bf16" and has_bf16(device)
        self.optimisers = Optimisers(self.model.to(device), recipe.training, self.bf16)
        self.compiled = False
        if device.type == "cuda" and recipe.training.compile:
            self.compile()
        self.piece_size = episodes_per_piece(self.model, [task, task_at(plan, 0)])
        self.step = 0
        self.history: list[Row] = []
        self.best: dict[str, Tensor] = {}
        self._recent: dict[str, list[float]] = defaultdict(list)

    def compile(self, **options: Any) -> None:
        compile_blocks(self.model, **options)
        self.compiled = True

    def _length_is_ramping(self) -> bool:
        return self.compiled and task_at(self.plan, self.step).form != self.plan.task.form

    def _uncompiled(self) -> AbstractContextManager[Any]:
        """Each new shape would be compiled anew, and after a few torch gives up, even on the shape that lasts."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    def _check_variant(self, variant: Task) -> None:
        self.model.check_fits(variant)
        if isinstance(self.plan.task, PooledTask) and isinstance(variant, PooledTask):
            self.plan.task.check_keeps_pool(variant)
        layout, queries = self.model.encoding.layout_of(variant.form), counted(variant)
        require(
            layout.answered is None or set(queries) <= set(layout.answered),
            f'Under label_binding = "joined" a position holds its own response, so only the last query is answered, '
            f"and {type(variant).__name__} counts others. Set last_query_only = true under [task], or give a task of "
            "your own a method counted_queries that returns -1.",
        )
        require(
            self.model.shape.causal or not hides_later_positions(variant.form, layout, queries),
            "With a query before the last position, bidirectional attention would let the model read its targets. "
            'Use attention_dir = "causal".',
        )
        # Under another loss, the variant's Bayes predictor would be neither the right target nor the floor.
        require(
            variant.output == self.plan.task.output,
            f"A curriculum or a monitor can't change the loss, and one turns {self.plan.task.output} into "
            f"{variant.output}. Train a separate run for each.",
        )

    def train_step(self) -> None:
        batch = training_batch(self.plan, self.step)
        with self._uncompiled() if self._length_is_ramping() else nullcontext():
            pieces = [self._add_gradient(piece, len(batch.episodes)) for piece in batch.split(self.piece_size)]
        self.optimisers.step(self.step)
        self.step += 1
        prediction = torch.cat(pieces)
        for name, values in self.plan.task.output.metrics(prediction, batch.targets).items():
            self._recent[f"train_{name}"].append(values.mean().item())

    def _add_gradient(self, piece: Batch, batch_size: int) -> Prediction:
        """Of this piece's share of the batch's loss."""
        episodes, bayes, queries = piece
        output = self.plan.task.output
        with torch.autocast(self.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            prediction = self.model.run(episodes, queries=queries).float()
        if bayes is None:
            loss = output.loss(prediction, on_device(piece.targets, prediction)).mean()
        else:
            loss = output.excess_loss(bayes.to(prediction), prediction).mean()
        if not loss.isfinite():
            raise Diverged(f"The loss became {loss.item()} at step {self.step}.")
        (loss * (len(episodes) / batch_size)).backward()
        return prediction.detach().cpu()

    def evaluate(self, seconds: float) -> Row:
        """Add a row to the history, and remember the weights if they are the best so far."""
        training, output = self.plan.recipe.training, self.plan.task.output
        row: Row = {"step": self.step, "episodes": self.step * training.batch_size, "seconds": round(seconds, 1)}
        row |= {name: sum(values) / len(values) for name, values in self._recent.items()}
        self._recent.clear()
        for prefix, batch in self._validation.items():
            at_once = max(1, PIECE // (batch.episodes.targets.shape[1] * output.width))
            pieces = [self._scores(piece) for piece in batch.split(at_once)]
            row |= {prefix + name: torch.cat([piece[name] for piece in pieces]).mean().item() for name in pieces[0]}
        self.history.append(row)
        if training.keep == "best" and self.best_row() is row:
            self.best = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        return row

    def _scores(self, piece: Batch) -> dict[str, Float[Tensor, " episode"]]:
        (episodes, bayes, queries), output = piece, self.plan.task.output
        with self._uncompiled():
            prediction = self.model.predict(episodes)[:, queries].double()
        if not prediction.isfinite().all():
            raise Diverged(f"The model's outputs stopped being finite by step {self.step}.")
        scores = output.metrics(prediction, piece.targets)
        if bayes is not None:
            scores["bayes_loss"] = output.loss(bayes, piece.targets)
            scores["distance"] = output.distance(bayes, prediction)
        return {name: values.mean(1) for name, values in scores.items()}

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
