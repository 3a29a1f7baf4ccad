"""A live model as a backend, edited by hooks at the sites that its runner knows."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mechstat.adapters.checks import noting_changes
from mechstat.adapters.hooked.calling import Inputs
from mechstat.adapters.hooked.readout import NoReadout, Readout
from mechstat.adapters.hooked.trials import Trials, agree
from mechstat.adapters.temporary import overridden, turn
from mechstat.core.errors import Unavailable
from mechstat.core.outputs import Prediction
from mechstat.subject.backend import Backend
from mechstat.subject.edits import Edits
from mechstat.subject.layout import Rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import Site, Stream
from mechstat.subject.weights import Weights


class HookedBackend(Backend):
    """Threads take turns on it, since its edits are hooks.

    Args:
        shape: With `d_out` as the width of the model's whole output.
        weights: Gives them, or raises `Unavailable` with the reason.
    """

    route = "hooks"

    def __init__(
        self, trials: Trials, shape: Shape, readout: Readout | NoReadout, weights: Callable[[], Weights]
    ) -> None:
        self._trials, self._shape, self._readout, self._weights = trials, shape, readout, weights
        self._runner, self._module = trials.runner, trials.runner.module
        self._can_resume = bool(self._runner.layers) and self._resuming_works()

    @property
    def shape(self) -> Shape:
        with turn(self._module):
            readout = self._short_cut()
        return self._shape if readout is None else replace(self._shape, d_out=max(readout.W_U.shape))

    @property
    def parameter(self) -> Tensor:
        return next(self._module.parameters())

    @property
    def weights(self) -> Weights:
        return self._weights()

    def run(self, inputs: Inputs, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        self._shape.check_sites(edits)
        noted, changed = noting_changes(edits)
        with turn(self._module):
            prediction = self._predict(inputs, rows, noted)
            for site in sorted(changed):
                self._trials.require_live(site)
            for kind in sorted({site.kind for site in edits}):
                self._trials.require_added(kind)
        return prediction

    def reruns(self, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        if not self._can_resume or self.has_hooks():
            return super().reruns(inputs, rows, sites, trim)
        outputs: list[Any] = []
        sites = list(sites)
        self._shape.check_sites(sites)

        def resumed(edits: Edits) -> Prediction:
            self._shape.check_sites(edits)
            with turn(self._module):
                if not outputs:
                    with self._recording(outputs):
                        return self._predict(inputs, rows, edits)
                for site in sorted(edits):
                    self._trials.require_live(site)
                with self._replaying(outputs[: min((site.layer for site in edits), default=0)]):
                    return self._predict(inputs, rows, edits)

        return Reruns(resumed, sites)

    def read_out(self, resid: Stream) -> Prediction:
        if isinstance(self._readout, NoReadout):
            raise Unavailable(f"{self._readout.reason} Probes, patching and ablation still work.")
        return self._readout(resid)

    def has_hooks(self) -> bool:
        with turn(self._module):
            return self._runner.has_hooks()

    def _short_cut(self) -> Readout | None:
        """With it, a run computes the output only where it is wanted, and none of a language model's other logits."""
        return None if isinstance(self._readout, NoReadout) or self._runner.must_finish() else self._readout

    def _predict(self, inputs: Inputs, rows: Rows, edits: Edits) -> Prediction:
        if (readout := self._short_cut()) is None:
            return self._trials.reading(self._runner.output(inputs, edits), inputs.shape, rows)
        stream = self._runner.stream(inputs, self._runner.last, edits)
        # A hook on the readout's own layers expects every position.
        return readout(stream)[:, rows] if self._runner.has_hooks() else readout(stream[:, rows])

    @torch.no_grad()
    def _resuming_works(self) -> bool:
        """It doesn't if a layer leaves something for later ones beside its output."""
        probe, rows, outputs = self._trials.probe, self._trials.rows, list[Any]()
        with self._recording(outputs):
            self._predict(probe, rows, {})
        self._predict(probe, rows, {Site("resid_pre", 0): torch.zeros_like})
        try:
            with self._replaying(outputs[:-1]):
                return agree(self._predict(probe, rows, {}), self._trials.prediction)
        except Exception:  # such as a later layer's search for what an earlier one should have stored
            return False

    def _recording(self, outputs: list[Any]) -> AbstractContextManager[object]:
        def record(forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            outputs.append(tree_map_only(Tensor, Tensor.clone, output))
            return output

        return self._with_layers(record)

    def _replaying(self, outputs: list[Any]) -> AbstractContextManager[object]:
        """The first layers return what they did before, and compute nothing."""
        waiting = outputs[::-1]

        def replay(forward: Any, *args: Any, **kwargs: Any) -> Any:
            return tree_map_only(Tensor, Tensor.clone, waiting.pop()) if waiting else forward(*args, **kwargs)

        return self._with_layers(replay)

    def _with_layers(self, around: Any) -> AbstractContextManager[object]:
        stack = ExitStack()
        for layer in self._runner.layers:
            stack.enter_context(overridden(layer, partial(around, layer.forward)))
        return stack
