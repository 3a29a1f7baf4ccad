"""Progress bars. They draw on standard error, and only where someone is watching."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BEFORE_BAR = 1.0


def progress_bar(enabled: bool = True, transient: bool = False) -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=transient,
        disable=not (enabled and (console.is_terminal or console.is_jupyter)),
    )


@contextmanager
def patient_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done. The bar appears only if the job turns out slow."""
    bar, began = progress_bar(transient=True), time.monotonic()
    line = bar.add_task(title, total=total)

    def show(completed: int) -> None:
        bar.update(line, completed=completed)
        if time.monotonic() - began > _SECONDS_BEFORE_BAR:
            bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
