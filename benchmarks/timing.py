"""Timing rivals in turns, so that a change in the machine's speed touches them alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def seconds_per_call(rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, float]:
    """The median over the rounds, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, call in rivals.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: median(values[1:]) for name, values in times.items()}
