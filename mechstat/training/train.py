"""mechstat.train: run a recipe into a folder, or carry on where it stopped."""

import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mechstat.checkpoints.folder import (
    Row,
    read_checkpoint,
    save,
    snapshot_path,
    snapshots,
    write_checkpoint,
    write_history,
)
from mechstat.checkpoints.names import run_name
from mechstat.core.devices import pick_device
from mechstat.core.errors import MechstatError
from mechstat.core.files import StrPath
from mechstat.core.processor import flushing_denormals, keep_freed_memory
from mechstat.core.progress import progress_bar
from mechstat.core.task import Task
from mechstat.training.plan import Plan, RecipeSource, read_plan
from mechstat.training.run_folder import RunFolder
from mechstat.training.trainer import Diverged, Trainer
from mechstat.transformer.model import Model


def train(
    recipe: RecipeSource,
    out: StrPath,
    *,
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
    parent: Model | StrPath | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Model:
    """Train a model and return it. The same call resumes an interrupted run, or loads a finished one.

    Args:
        recipe: A TOML file, the name of a bundled recipe, or a dict of the same tables.
        out: The run's folder. One that holds a different run is refused.
        overrides: Values by dotted key, as in `{"training.steps": 200}`.
        task: Takes the place of the recipe's `[task]`.
        parent: A model, or what `load` opens, to start from. It takes the place of the recipe's `[parent]`.
        device: CUDA by default, when present.
        progress: Whether to show a progress bar.
    """
    return run_plan(read_plan(recipe, overrides, task, parent), Path(out).expanduser(), device, progress)


def rehearse(
    recipe: RecipeSource, out: StrPath | None, overrides: Mapping[str, Any], device: str | None
) -> dict[str, Any]:
    """Check all that `train` would, write nothing, and return the recipe with its defaults filled in."""
    plan = read_plan(recipe, overrides)
    Trainer(plan, pick_device(device))
    if out is not None:
        RunFolder(Path(out).expanduser(), plan.describe()).check()
    return plan.describe()


def run_plan(
    plan: Plan, out: Path, device: str | None, progress: bool, before_step: Callable[[], None] = lambda: None
) -> Model:
    """`before_step` may stop the run by raising."""
    trainer = Trainer(plan, pick_device(device))
    folder = RunFolder(out, plan.describe())
    with folder.claimed():
        if not folder.finished:
            if plan.recipe.training.precision == "bf16" and not trainer.bf16:
                warnings.warn(f"This {trainer.device.type} has no bf16 arithmetic, so float32 runs.", stacklevel=3)
            if state := folder.load_state():
                trainer.load_state(*state)
            with _saying_how_to_go_on(out):
                with flushing_denormals(), torch.enable_grad():
                    _loop(trainer, folder, progress, before_step)
                _finish(trainer, folder)
        folder.drop_state()
    model = read_checkpoint(out)
    model.task = plan.task
    model.meta |= {"name": run_name(out), "source": str(out)}
    return model.to(trainer.device)


def _loop(trainer: Trainer, folder: RunFolder, progress: bool, before_step: Callable[[], None]) -> None:
    training = trainer.plan.recipe.training
    chosen_steps = training.evaluation_steps()
    began = time.monotonic() - (trainer.history[-1]["seconds"] if trainer.history else 0)
    keep_freed_memory()
    with progress_bar(progress) as bar:
        line = bar.add_task("training", total=training.steps, completed=trainer.step)

        def evaluate() -> None:
            bar.update(line, description=status(trainer.evaluate(time.monotonic() - began)))
            _snapshot(trainer, folder)

        if 0 in chosen_steps and not trainer.history:
            evaluate()
        while trainer.step < training.steps:
            before_step()
            trainer.train_step()
            bar.advance(line)
            if trainer.step % training.eval_every == 0 or trainer.step in chosen_steps:
                evaluate()


@contextmanager
def _saying_how_to_go_on(out: Path) -> Iterator[None]:
    resume = f"Train into {out} again to resume from the last snapshot."
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(resume)
        raise
    except Diverged as error:
        survivors = snapshots(out)
        kept = f" The last good snapshot is {survivors[-1]}." if survivors else ""
        raise MechstatError(f"{error}{kept} Lower training.lr, and train into another folder.") from None
    except MechstatError as error:
        if isinstance(error.__cause__, OSError):
            raise MechstatError(f"{error} {resume}") from error.__cause__
        raise


def kept_row(model: Model) -> Row:
    """The history's row for the step whose weights the model has."""
    return next(row for row in model.meta["history"] if row["step"] == model.meta["step"])


def status(row: Row) -> str:
    floor = f" (Bayes {row['bayes_loss']:.4f})" if "bayes_loss" in row else ""
    return f"loss {row['loss']:.4f}{floor}"


def _snapshot(trainer: Trainer, folder: RunFolder) -> None:
    folder.check_unmoved()
    path = snapshot_path(folder.path, trainer.step)
    # One left by an earlier attempt belongs to another trajectory, if the device or the thread count differed.
    shutil.rmtree(path, ignore_errors=True)
    write_history(trainer.history, folder.path)
    save(_described(trainer, trainer.step, trainer.history[-1:]), path)
    folder.save_state(*trainer.state())


def _finish(trainer: Trainer, folder: RunFolder) -> None:
    step = trainer.step
    if trainer.best:
        step = int(trainer.best_row()["step"])
        trainer.model.load_state_dict(trainer.best)
    write_checkpoint(_described(trainer, step, trainer.history), folder.path)


def _described(trainer: Trainer, step: int, history: list[Row]) -> Model:
    training = trainer.plan.recipe.training
    trainer.model.meta = {
        "seed": training.seed,
        "step": step,
        "episodes": step * training.batch_size,
        "targets": training.targets,
        "device": trainer.device.type,
        "precision": "bf16" if trainer.bf16 else "float32",
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "recipe": trainer.plan.describe(),
        "history": history,
    }
    if trainer.plan.parent:
        trainer.model.meta["parent"] = trainer.plan.parent.record
        if notes := trainer.plan.parent.record.get("notes"):
            trainer.model.meta["notes"] = [f"Of this model's parent: {note}" for note in notes]
    return trainer.model
