"""Every layout that a program can state, each with a small task, and the programs that the project keeps."""

from pathlib import Path
from typing import NamedTuple

import mechstat
from mechstat import tasks

ROOT = Path(__file__).parents[2]


class Kind(NamedTuple):
    signature: str
    task: mechstat.Task
    #: Of each input.
    widths: dict[str, int]


_POINTS = {"position": 1, "x": 3}
KINDS = {
    "tokens": Kind("Tokens(vocab=3)", tasks.Markov(orders=(1, 2), length=10), {"position": 1, "token": 3}),
    "vectors": Kind("Vectors(dim=3)", tasks.Sequential(dim=3, length=7), _POINTS),
    "pairs": Kind("Pairs(dim=3)", tasks.Regression(dim=3, active_dims=(3,), n_points=5), _POINTS | {"y": 1, "is_y": 1}),
    "summed": Kind(
        'Labelled(dim=3, n_classes=2, attention="bidirectional")',
        tasks.MeanShift(dim=3, n_context=6, shift_std=1.0),
        _POINTS | {"label": 2, "y": 1, "is_query": 1},
    ),
    "interleaved": Kind(
        'Labelled(dim=3, n_classes=3, layout="interleaved")',
        tasks.MultiClass(dim=3, n_classes=3, n_context=4),
        _POINTS | {"label": 3, "is_query": 1, "is_y": 1},
    ),
}
#: It stands apart, since the random programs of the published tables go through `KINDS` in turn.
JOINED = Kind(
    'Pairs(dim=3, layout="joined", attention="bidirectional")',
    tasks.Regression(dim=3, active_dims=(3,), n_points=5, last_query_only=True),
    _POINTS | {"y": 1, "is_query": 1},
)
#: No model of ours reads a prefix, so that one can't be compiled.
EVERY_KIND = KINDS | {"joined": JOINED, "prefix": KINDS["tokens"]._replace(signature="Tokens(vocab=3, prefix=2)")}


def text(*lines, signature="Tokens(vocab=3)"):
    """The first of the lines is line 3."""
    return "\n".join(["# mechstat program 1", f"inputs = {signature}", *lines]) + "\n"


def program(*lines, signature="Tokens(vocab=3)"):
    return mechstat.Program(text(*lines, signature=signature))


def bundled(name):
    return mechstat.Program.load(ROOT / "models" / name / "program.txt")


def hand_written(name):
    return mechstat.Program.load(ROOT / "analyses" / "hand_written" / f"{name}.txt")


def scores(result):
    return [result.value(metric) for metric in ("explained", "interchange", "interchange_by_layer")]
