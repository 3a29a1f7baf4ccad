"""A plain function from episodes to predictions, as a subject with no inside."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, require
from mechstat.core.outputs import Prediction
from mechstat.core.task import Predictor, Task, shape_checked
from mechstat.subject.backend import Backend, Encoding
from mechstat.subject.edits import Edits
from mechstat.subject.layout import ALL_ROWS, Layout, Rows
from mechstat.subject.shape import Shape
from mechstat.subject.sites import KINDS, Stream
from mechstat.subject.weights import Weights

_REMEDY = "A function has no inside. If a torch module lies behind it, pass that to mechstat.wrap."


class _Whole(NamedTuple):
    episodes: Episodes
    shape: torch.Size


class QueryEncoding(Encoding):
    """The function takes the episodes as they are, and each query counts as a position."""

    def __init__(self, task: Task) -> None:
        self.form, self.output = task.form, task.output

    def check_fits(self, task: Task) -> None:
        fits = type(task.form) is type(self.form) and task.output == self.output
        require(fits, f"This function was wrapped for {self.form} and {self.output}. Wrap it again for {task}.")

    def layout(self, episodes: Episodes) -> Layout:
        return Layout.of([f"query{query}" for query in range(episodes.targets.shape[1])], ALL_ROWS, None)

    def encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Any:
        return _Whole(episodes, episodes.targets.shape)


class FunctionBackend(Backend):
    route = "function"

    def __init__(self, function: Predictor, task: Task) -> None:
        self._predict, self._width = shape_checked(task, "the model", function), task.output.width

    @property
    def shape(self) -> Shape:
        return Shape(0, 0, 0, 0, 0, self._width, causal=True, has_mlps=False, hidden=frozenset(KINDS), remedy=_REMEDY)

    @property
    def parameter(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64)

    @property
    def weights(self) -> Weights:
        raise Unavailable(f"This analysis reads a model's weights. {_REMEDY}")

    def run(self, inputs: _Whole, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        self.shape.check_sites(edits)
        return self._predict(inputs.episodes)[:, rows]

    def read_out(self, resid: Stream) -> Prediction:
        raise Unavailable(_REMEDY)

    def has_hooks(self) -> bool:
        return False
