"""Running a live model under edits. A subclass knows where among its parts each site is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from torch import Tensor, nn

from mechstat.adapters.hooked.calling import Inputs
from mechstat.core.errors import Unavailable
from mechstat.subject.edits import Edits
from mechstat.subject.sites import Site, Stream


class _Finished(Exception):
    """Ends a forward pass early."""


class Runner(ABC):
    """Between passes the model carries nothing of ours. Use it only during a `turn`."""

    module: nn.Module
    n_layers: int

    @abstractmethod
    def _call(self, inputs: Inputs, edits: Edits) -> Tensor:
        """The model's own output, with hooks that make the edits."""

    @abstractmethod
    def has_hooks(self) -> bool:
        """Whether hooks of the user's are attached."""

    def must_finish(self) -> bool:
        """Whether a hook of the user's would be passed over if a run ended with the last layer."""
        return self.has_hooks()

    def as_built(self) -> AbstractContextManager[object]:
        """Sets aside those of the user's hooks that may fit only the user's own batch."""
        return nullcontext()

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The submodules whose outputs end the layers, if a rerun may take those from an earlier run."""
        return ()

    @property
    def last(self) -> Site:
        return Site("resid_post", self.n_layers - 1)

    def output(self, inputs: Inputs, edits: Edits) -> Tensor:
        noted, waiting = _noting_arrivals(edits)
        output = self._call(inputs, noted)
        _require_reached(waiting)
        return output

    def stream(self, inputs: Inputs, site: Site, edits: Edits) -> Stream:
        """The stream at a site. Nothing after it is computed."""
        streams: list[Tensor] = []

        def finish(stream: Tensor) -> Tensor:
            streams.append(edits[site](stream) if site in edits else stream)
            raise _Finished

        noted, waiting = _noting_arrivals({**edits, site: finish})
        with suppress(_Finished):
            self._call(inputs, noted)
        _require_reached(waiting)
        return streams[0]


def _noting_arrivals(edits: Edits) -> tuple[Edits, set[Site]]:
    """The same edits, and a set of their sites that empties as they run."""
    waiting = set(edits)

    def apply(site: Site, activation: Tensor) -> Tensor:
        waiting.discard(site)
        return edits[site](activation)

    return {site: partial(apply, site) for site in edits}, waiting


def _require_reached(waiting: set[Site]) -> None:
    if waiting:
        raise Unavailable(f"The hook {min(waiting)} never fires in this model, so it can't be read or patched.")
