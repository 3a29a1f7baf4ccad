"""What a run trains and validates on. Each batch depends on the seed and its step alone, so runs resume."""

from typing import NamedTuple

import numpy as np
import torch

from mechstat.core.episodes import Episodes, concatenate
from mechstat.core.errors import require, unknown
from mechstat.core.forms import Labelled
from mechstat.core.memory import PIECE, drawn_at_once, require_memory
from mechstat.core.outputs import Prediction, Targets
from mechstat.core.randomness import rng_for
from mechstat.core.task import Task, counted, draw_checked, episode_size, has, predictors
from mechstat.subject.layout import Rows, as_rows
from mechstat.training.plan import Plan
from mechstat.training.recipe import Corruption

_STAGES_CHECKED = 32


class Batch(NamedTuple):
    episodes: Episodes
    #: The Bayes predictive of the clean episodes. From the corrupted ones it would be a biased target.
    bayes: Prediction | None
    #: Those that count. `bayes` and `targets` have no others.
    queries: Rows

    @property
    def targets(self) -> Targets:
        return self.episodes.targets[:, self.queries]

    def split(self, size: int) -> list["Batch"]:
        parts = (slice(start, start + size) for start in range(0, len(self.episodes), size))
        return [
            Batch(self.episodes[part], None if self.bayes is None else self.bayes[part], self.queries) for part in parts
        ]


def check_batches(plan: Plan) -> None:
    recipe, task = plan.recipe, plan.task
    require(
        recipe.training.targets == "sampled" or has(task, "bayes"),
        f'Exact targets need a Bayes predictor, which {type(task).__name__} lacks. Use targets = "sampled".',
    )
    require(
        recipe.corruption == Corruption() or isinstance(task.form, Labelled),
        f"[corruption] applies to a labelled context, and the task's inputs are {task.form}.",
    )
    numeric = [name for name, value in vars(task).items() if type(value) in (int, float)]
    for name in recipe.curriculum:
        if name not in numeric:
            raise unknown("numeric task parameter for a curriculum", name, numeric)
    # A sampler or a Bayes predictor of the wrong shape fails here, not at the first evaluation.
    two = _draw(task, 2, plan.episode_size, rng_for(0, "check"), recipe.corruption, has(task, "bayes"))
    kept = [*two.episodes.inputs.values(), two.episodes.targets, *([] if two.bayes is None else [two.bayes])]
    # Each is held twice while its pieces are joined.
    per_episode = sum(tensor.nbytes for tensor in kept)
    require_memory(per_episode * recipe.training.batch_size, "A batch", "Lower training.batch_size.")
    n_validated = recipe.training.eval_episodes * (1 + len(recipe.monitors))
    require_memory(per_episode * n_validated, "Validation", "Lower training.eval_episodes.")


def curriculum_stages(plan: Plan) -> list[Task]:
    """Tasks from all along each ramp, so that one that can't be built or doesn't fit is found before training."""
    ramps = plan.recipe.curriculum.values()
    steps = {ramp.steps * index // _STAGES_CHECKED for ramp in ramps for index in range(_STAGES_CHECKED)}
    return [task_at(plan, step) for step in sorted(steps)]


def task_at(plan: Plan, step: int) -> Task:
    """The task as the curriculum has it at a step."""
    changes = {}
    for name, ramp in plan.recipe.curriculum.items():
        if step < ramp.steps:
            final = getattr(plan.task, name)
            value = ramp.start + (final - ramp.start) * (step / ramp.steps) ** ramp.power
            changes[name] = int(value) if isinstance(final, int) else value
    return plan.task.replace(**changes) if changes else plan.task


def training_batch(plan: Plan, step: int) -> Batch:
    training = plan.recipe.training
    # With its parent's seed, a run would otherwise train on its parent's batches again.
    purpose = f"train after {plan.parent.record['weights_sha256']}" if plan.parent else "train"
    rng, exact = rng_for(training.seed, purpose, step), training.targets == "exact"
    return _draw(task_at(plan, step), training.batch_size, plan.episode_size, rng, plan.recipe.corruption, exact)


def validation_batch(plan: Plan, task: Task) -> Batch:
    """The same episodes for every seed, so that their histories compare."""
    corruption = Corruption(shuffle=plan.recipe.corruption.shuffle)
    n = plan.recipe.training.eval_episodes
    return _draw(task, n, episode_size(task), rng_for(0, "validate"), corruption, has(task, "bayes"))


def _draw(task: Task, n: int, size: int, rng: np.random.Generator, corruption: Corruption, with_bayes: bool) -> Batch:
    """`size` is that of one episode. Latents, which may be most of it, are let go piece by piece."""
    at_once, bayes_at_once = drawn_at_once(n, size), max(1, PIECE // (size + task.form.n_queries * task.output.width))
    pieces, answers = [], []
    for start in range(0, n, at_once):
        drawn = draw_checked(task, min(at_once, n - start), rng)
        if with_bayes:
            predict = predictors(task)["bayes"]
            answers += [predict(drawn[first : first + bayes_at_once]) for first in range(0, len(drawn), bayes_at_once)]
        pieces.append(Episodes(drawn.inputs, drawn.targets))
    episodes, queries = concatenate(pieces), as_rows(counted(task))
    bayes = torch.cat(answers)[:, queries] if with_bayes else None
    require(
        bayes is None or not bayes.isnan().any(),
        f"{type(task).__name__}.bayes returned NaN. A Bayes predictor has an answer for every query.",
    )
    if isinstance(task.form, Labelled):
        episodes = corrupt(episodes, task.form, corruption, rng)
    return Batch(episodes, bayes, queries)


def corrupt(episodes: Episodes, form: Labelled, corruption: Corruption, rng: np.random.Generator) -> Episodes:
    x, y = episodes.inputs["context_x"], episodes.inputs["context_y"]
    if corruption.shuffle != "none":
        order = torch.from_numpy(rng.random(y.shape).argsort(1))
        y = y.gather(1, order)
        if corruption.shuffle == "examples":
            x = x.take_along_dim(order[..., None], 1)
    if corruption.label_noise:
        offset = (rng.random(y.shape) < corruption.label_noise) * rng.integers(1, form.n_classes, y.shape)
        y = (y + torch.from_numpy(offset)) % form.n_classes
    return episodes.replace(context_x=x, context_y=y)
