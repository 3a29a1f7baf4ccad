"""Running one batch of episodes again and again under different edits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Edits, Region, Run, capture, confined
from mechstat.subject.sites import Site

#: The regions that one run replaces.
Patch = Sequence[Region]


class Patched(NamedTuple):
    """The outcome of a few patches."""

    #: Their places in the list of patches.
    indices: list[int]
    predictions: Float[Tensor, "patch episode query out"]


class Reruns:
    """The plain way, with a full pass for each rerun. A backend that knows short cuts subclasses it."""

    def __init__(self, run: Run, sites: Iterable[Site], copy: bool = True) -> None:
        self._run = run
        #: Those of the run with no edits.
        self.prediction, self.activations = capture(run, sites, copy)

    def edited(self, edits: Edits) -> Prediction:
        return self._run(edits)

    def patched(self, patches: Sequence[Patch], replacements: Edits) -> Iterator[Patched]:
        """Apply each patch alone, in any order. A replacement that is no `Constant` needs its site captured."""
        for index, regions in enumerate(patches):
            yield Patched([index], self.edited(confined(replacements, regions))[None])
