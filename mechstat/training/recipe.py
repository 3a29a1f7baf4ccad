"""The recipe: everything that decides a run. docs/guides/training.md describes each key."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mechstat.core.settings import Settings
from mechstat.transformer.config import Architecture, Initialisation

FORMAT = 1

Fraction = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class TaskSettings(Settings):
    """A task's name. The other keys are its parameters, which the task checks."""

    model_config = ConfigDict(extra="allow")

    name: str


class Training(Settings):
    steps: PositiveInt = 1000
    batch_size: Annotated[int, Field(gt=0, le=2**16)] = 64
    seed: NonNegativeInt = 0
    #: "exact" trains against the Bayes predictive: the same expected gradient, with less noise.
    targets: Literal["sampled", "exact"] = "sampled"
    #: "muon" orthogonalises the updates of the blocks' matrices, and leaves the rest to AdamW.
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    #: The peak learning rate.
    lr: PositiveFloat = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    #: Muon's, where a short run does better with less, or SGD's, where the default is 0.
    momentum: Beta = 0.95
    weight_decay: NonNegativeFloat = 0.0
    #: The largest gradient norm. 0 turns clipping off.
    clip: NonNegativeFloat = 1.0
    #: "trapezoid" rises, holds and falls linearly. "one-cycle" is torch's OneCycleLR, which cycles beta1 too.
    schedule: Literal["trapezoid", "one-cycle"] = "trapezoid"
    #: The share of the steps over which the rate rises.
    warmup: Fraction = 0.02
    #: The share of the steps over which a trapezoid falls to zero.
    cooldown: Fraction = 0.5
    #: Weights that keep their initial values, by any part of their name: "W_Q", "attn", "pos_embed".
    frozen: tuple[str, ...] = ()
    #: "bf16" applies to a step's passes and to Muon, where the hardware has it. Weights and validation stay float32.
    precision: Literal["float32", "bf16"] = "float32"
    #: On a GPU only.
    compile: bool = False
    #: Steps between evaluations, each of which also saves a snapshot and the state to resume from.
    eval_every: PositiveInt = 250
    eval_episodes: Annotated[int, Field(gt=0, le=2**17)] = 2048
    #: Further steps to evaluate and save at. Step 0 is the model before training.
    snapshot_steps: tuple[NonNegativeInt, ...] = ()
    #: Adds step 0, and this many steps in equal ratios from 1 to the last.
    log_snapshots: Annotated[int, Field(ge=0, le=10_000)] = 0
    #: Which weights become the checkpoint: the last, or those with the lowest validation loss.
    keep: Literal["last", "best"] = "last"

    @model_validator(mode="before")
    @classmethod
    def _sgd_is_plain(cls, values: Any) -> Any:
        is_sgd = isinstance(values, Mapping) and str(values.get("optimizer")).lower() == "sgd"
        return {"momentum": 0.0, **values} if is_sgd else values

    @field_validator("snapshot_steps", mode="before")
    @classmethod
    def _one_or_several(cls, steps: Any) -> Any:
        return (steps,) if type(steps) is int else steps

    @model_validator(mode="after")
    def _snapshots_fit(self) -> Self:
        if (latest := max(self.snapshot_steps, default=0)) > self.steps:
            raise ValueError(f"snapshot_steps has step {latest}, and the run ends at step {self.steps}")
        return self

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.schedule == "trapezoid" and self.warmup + self.cooldown > 1:
            raise ValueError("warmup and cooldown are shares of the run, and must not add up to more than 1")
        return self

    def evaluation_steps(self) -> set[int]:
        """Those besides the multiples of `eval_every`."""
        spaced = np.geomspace(1, self.steps, self.log_snapshots).round().astype(int).tolist()
        return {*self.snapshot_steps, *([0, *spaced] if spaced else []), self.steps}


class ParentSettings(Settings):
    """The checkpoint to start from. The first three are the arguments of `mechstat.load`."""

    source: str
    seed: NonNegativeInt | None = None
    config: dict[str, Any] | str | None = None
    #: Filled in when the run begins. If it is given, a parent with other weights is refused.
    weights_sha256: str | None = None

    @field_validator("source", "config", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class Ramp(Settings):
    """A task parameter that moves from `start` to its final value over the first `steps` steps."""

    start: float
    steps: PositiveInt
    #: The value follows (step / steps) ** power.
    power: PositiveFloat = 1.0


class Corruption(Settings):
    """Damage done to a labelled context before the model sees it."""

    #: Permutes the examples, or their labels alone, in training and validation.
    shuffle: Literal["none", "examples", "labels"] = "none"
    #: The chance that a label is replaced by another, in training only.
    label_noise: Fraction = 0.0


class Recipe(Settings):
    format: int = FORMAT
    task: TaskSettings
    parent: ParentSettings | None = None
    model: Architecture = Architecture()
    init: Initialisation = Initialisation()
    training: Training = Training()
    curriculum: dict[str, Ramp] = Field(default_factory=dict)
    corruption: Corruption = Corruption()
    #: Further validation sets: a name, and the task parameters that differ.
    monitors: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _monitors_have_their_own_columns(self) -> Self:
        taken = {"train", "bayes", *(f"{name}_bayes" for name in self.monitors)}
        for name in taken.intersection(self.monitors):
            raise ValueError(f"A monitor named {name!r} would overwrite the history's {name}_loss. Rename it")
        return self
