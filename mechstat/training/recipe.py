"""The recipe: everything that decides a run. docs/training.md describes each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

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
    optimizer: Literal["adamw", "muon"] = "adamw"
    #: The peak learning rate.
    lr: PositiveFloat = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    #: Muon's. A short run does better with less.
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
    #: Both apply on a GPU only.
    precision: Literal["float32", "bf16"] = "float32"
    compile: bool = False
    #: Steps between evaluations, each of which also saves a snapshot and the state to resume from.
    eval_every: PositiveInt = 250
    eval_episodes: Annotated[int, Field(gt=0, le=2**17)] = 2048
    #: Which weights become the checkpoint: the last, or those with the lowest validation loss.
    keep: Literal["last", "best"] = "last"

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.schedule == "trapezoid" and self.warmup + self.cooldown > 1:
            raise ValueError("warmup and cooldown are shares of the run, and must not add up to more than 1")
        return self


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
