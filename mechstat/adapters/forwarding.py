"""A backend that stands in front of another."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from mechstat.core.outputs import Prediction
from mechstat.subject.backend import Backend
from mechstat.subject.edits import Edits
from mechstat.subject.layout import Rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import Site, Stream
from mechstat.subject.weights import Weights


class Forwarding(Backend):
    """It does all that `inner` does, but for running its parts, which would bypass what a subclass changes."""

    inner: Backend

    @property
    def route(self) -> str:  # type: ignore[override]
        return self.inner.route

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    @property
    def parameter(self) -> Tensor:
        return self.inner.parameter

    @property
    def weights(self) -> Weights:
        return self.inner.weights

    def run(self, inputs: Any, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        return self.inner.run(inputs, rows, edits, trim)

    def reruns(self, inputs: Any, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        return self.inner.reruns(inputs, rows, sites, trim)

    def read_out(self, resid: Stream) -> Prediction:
        return self.inner.read_out(resid)

    def refresh(self) -> None:
        self.inner.refresh()

    def has_hooks(self) -> bool:
        return self.inner.has_hooks()

    def may_overwrite_activations(self) -> bool:
        return self.inner.may_overwrite_activations()
