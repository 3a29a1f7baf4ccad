"""A slow call shows that it is alive, where someone is watching, and leaves nothing behind."""

import sys
import threading
from types import SimpleNamespace

import pytest
from small import TASKS

import mechstat

TASK = TASKS["markov"]


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr("mechstat.core.progress._SECONDS_BEFORE_BAR", 0)


def waiting_until(is_shown):
    """A model that answers only once the display has appeared, as a slow one would."""

    def predict(episodes):
        for _ in range(3000):
            if is_shown():
                break
            threading.Event().wait(0.01)
        print("the user's own words")
        return TASK.bayes(episodes)

    return predict


def test_a_terminal_shows_the_analysis_before_its_first_step_ends(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    errors = []

    def is_shown():
        errors.append(capsys.readouterr().err)
        return "evaluate" in "".join(errors)

    before = threading.active_count()
    mechstat.evaluate(waiting_until(is_shown), TASK, n=4)
    assert "evaluate" in "".join(errors)
    assert capsys.readouterr().out == "the user's own words\n"
    for thread in threading.enumerate():
        if "Refresh" in type(thread).__name__:
            thread.join()
    assert threading.active_count() == before


def test_a_notebook_gets_one_output_that_ends_empty(monkeypatch):
    shown = []

    def display(drawing, display_id):
        shown.append(drawing._repr_mimebundle_((), ())["text/plain"])
        return SimpleNamespace(update=lambda later: shown.append(later._repr_mimebundle_((), ())["text/plain"]))

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    mechstat.evaluate(waiting_until(lambda: "evaluate" in "".join(shown)), TASK, n=4)
    assert "evaluate" in "".join(shown)
    assert not shown[-1].strip()


def test_a_log_file_gets_nothing(capsys):
    mechstat.evaluate(TASK.bayes, TASK, n=4)
    assert capsys.readouterr() == ("", "")
