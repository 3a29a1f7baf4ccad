"""Timing rivals in turns, so that a change in the machine's speed touches them alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def times(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1, warm_up: bool = True
) -> dict[str, list[float]]:
    """Each rival's seconds per call in each round, by default after one round to warm up."""
    found: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + warm_up):
        for name, call in rivals.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            found[name].append((time.perf_counter() - began) / calls)
    return {name: values[-rounds:] for name, values in found.items()}


def seconds_per_call(rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, float]:
    return {name: median(values) for name, values in times(rivals, rounds, calls).items()}


def ratio(top: list[float], bottom: list[float]) -> str:
    """The median over the rounds, and the range."""
    ratios = [a / b for a, b in zip(top, bottom, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
