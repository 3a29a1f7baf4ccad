"""Keeping up with a model that its owner may change at any time."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mechstat.adapters.forwarding import Forwarding
from mechstat.adapters.hooked.calling import Inputs
from mechstat.adapters.hooked.trials import Trials, agree, same_stream
from mechstat.adapters.temporary import all_modules, roots, turn, users_hooks
from mechstat.core.hooks import has_global_hooks
from mechstat.core.outputs import Prediction
from mechstat.subject.backend import Backend
from mechstat.subject.edits import Edits, capture
from mechstat.subject.layout import ALL_ROWS, Rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site
from mechstat.subject.weights import Weights


class View(NamedTuple):
    """A way to run a model as it now is, and the trials that it has passed."""

    backend: Backend
    trials: Trials


class LiveBackend(Forwarding):
    """Its view of the model is made afresh whenever the model has changed, and checked as the inputs grow.

    Args:
        look: Makes a view, by trying the model on a probe.
        probe: Makes a few inputs that differ, on the device and in the precision of a given weight.
    """

    def __init__(self, module: nn.Module, look: Callable[[Any], View], probe: Callable[[Tensor], Any]) -> None:
        self._module, self._make_view, self._probe = module, look, probe
        with turn(module):
            self._look()

    def refresh(self) -> None:
        with turn(self._module), torch.no_grad():
            is_as_it_was = self._structure() == self._seen
            if not (is_as_it_was and agree(self._trials.predict({}), self._trials.prediction, tolerance=1e-5)):
                self._look()

    @property
    def weights(self) -> Weights:
        self.refresh()
        return self.inner.weights

    def run(self, inputs: Inputs, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        self.check_on(inputs)
        return self.inner.run(inputs, rows, edits, trim)

    def reruns(self, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        self.check_on(inputs)
        return self.inner.reruns(inputs, rows, sites, trim)

    def has_hooks(self) -> bool:
        with turn(self._module):
            return self._trials.runner.has_hooks()

    @torch.no_grad()
    def check_on(self, inputs: Inputs) -> None:
        """A view that is right on a short probe may be wrong on longer inputs, as under a sliding window."""
        with turn(self._module):
            length, checked = inputs.shape[1], self._lengths_checked
            # Only token ids can have another length than the probe. A user's hooks may fit their own batch alone.
            if not isinstance(inputs, Tensor) or min(checked) <= length <= max(checked) or self.has_hooks():
                return
            if not self._view_is_right_on(inputs[:2]):
                short = self._probe(self.parameter)
                longer = torch.cat([inputs[:2].cpu(), short[:, torch.arange(length) % short.shape[1]]])
                # The axes are told apart by their sizes.
                probe = longer[:-1] if len(longer) == length else longer
                self._probe = lambda weight: probe
                self._look()
            self._lengths_checked.add(length)

    def _view_is_right_on(self, ids: Tensor) -> bool:
        runner = self._trials.runner
        ours = capture(partial(self.inner.run, ids, ALL_ROWS, trim=False), [runner.last], copy=True)
        theirs = capture(partial(runner.output, ids), [runner.last], copy=True)
        streams = (each.activations[runner.last] for each in (ours, theirs))
        prediction = self._trials.reading(theirs.prediction, ids.shape, ALL_ROWS)
        return agree(ours.prediction, prediction) and same_stream(*streams)

    def _look(self) -> None:
        probe = self._probe(next(self._module.parameters()))
        self.inner, self._trials = self._make_view(probe)
        self._seen, self._lengths_checked = self._structure(), {probe.shape[1]}

    def _structure(self) -> list[Any]:
        """What can change without showing in the probe's predictions."""
        modules = all_modules(self._module)
        configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
        return [
            {module: vars(module).get("forward") for module in modules},
            [(weight.data_ptr(), weight._version) for weight in self._module.parameters()],
            {key: repr(config) for key, config in configs.items()},
            [users_hooks(root) for root in roots(self._module)],
            has_global_hooks(),
        ]
