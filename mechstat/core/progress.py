"""Progress, on standard error and only where someone is watching: in a terminal or a notebook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.progress import BarColumn, Progress, Task, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

_SECONDS_BEFORE_BAR, _REFRESHES_PER_SECOND = 1.0, 4
#: The display of the outermost job. Those inside it add their lines there.
_DISPLAY: ContextVar[Progress | None] = ContextVar("display", default=None)


class _Amount(TimeRemainingColumn):
    """How much is done and how long the rest will take or, for a job of unknown size, how long it has run."""

    def render(self, task: Task) -> Text:
        if task.total is None:
            return TimeElapsedColumn().render(task)
        return Text(f"{task.completed:.0f}/{task.total:.0f} ") + super().render(task)


class _InNotebook(Live):
    """One output that is drawn again and again. Rich's own way needs ipywidgets, which many kernels lack."""

    _handle: Any = None

    def refresh(self) -> None:
        drawing = Padding(self.get_renderable(), 0)  # which, unlike a group, a notebook can show
        if self._handle is None:
            self._handle = import_module("IPython.display").display(drawing, display_id=True)
        else:
            self._handle.update(drawing)

    def stop(self) -> None:
        self.console.quiet = True  # or Rich would add an empty output
        super().stop()
        if self._handle is not None:
            self._handle.update(Text() if self.transient else Padding(self.get_renderable(), 0))


def progress_bar(enabled: bool = True, transient: bool = False) -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(bar_width=24), _Amount()
    is_watched = enabled and (console.is_terminal or console.is_jupyter)
    bar = Progress(*columns, console=console, disable=not is_watched)
    # A user's own prints must stay where they are, and several threads may each have a display.
    bar.live = (_InNotebook if console.is_jupyter else Live)(
        console=console,
        transient=transient,
        refresh_per_second=_REFRESHES_PER_SECOND,
        redirect_stdout=False,
        redirect_stderr=False,
        get_renderable=bar.get_renderable,
    )
    return bar


@contextmanager
def patient_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done. The bar appears only if the job turns out slow."""
    with _display() as display:
        line = display.add_task(title, total=total)
        try:
            yield lambda completed: display.update(line, completed=completed)
        finally:
            display.remove_task(line)


@contextmanager
def working(title: str) -> Iterator[None]:
    """A line that lasts as long as a job of unknown size, with the bars of its steps below it."""
    with _display() as display:
        token = _DISPLAY.set(display)
        try:
            with patient_bar(title, None):
                yield
        finally:
            _DISPLAY.reset(token)


@contextmanager
def _display() -> Iterator[Progress]:
    if (outer := _DISPLAY.get()) is not None:
        yield outer
        return
    display = progress_bar(transient=True)
    if display.disable:
        yield display
        return
    # By a timer, since a job may be slow before it has anything to report.
    timer = threading.Timer(_SECONDS_BEFORE_BAR, display.start)
    timer.daemon = True
    timer.start()
    try:
        yield display
    finally:
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()
