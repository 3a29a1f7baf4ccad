"""Learning-rate schedules, as pure functions of the step so that there is no state to resume."""

import math

from mechstat.training.recipe import Training


def schedule(training: Training, step: int) -> tuple[float, float]:
    """The learning rate and Adam's beta1 for a step, counted from 0."""
    if training.schedule == "one-cycle":
        return _one_cycle(training, step)
    rising = (step + 1) / max(1.0, training.warmup * training.steps)
    falling = (training.steps - step) / max(1.0, training.cooldown * training.steps)
    return training.lr * min(1.0, rising, falling), training.betas[0]


def _one_cycle(training: Training, step: int) -> tuple[float, float]:
    """torch's OneCycleLR with its default divisors and momenta."""
    peak = training.warmup * training.steps - 1
    if step < peak:
        floor, height = training.lr / 25, (1 - math.cos(math.pi * step / peak)) / 2
    else:
        done = (step - peak) / max(training.steps - 1 - peak, 1e-9)
        floor, height = training.lr / 25 / 1e4, (1 + math.cos(math.pi * done)) / 2
    return floor + (training.lr - floor) * height, 0.95 - 0.1 * height
