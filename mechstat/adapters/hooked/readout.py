"""What a live model does after its last layer, as a function of one position's stream."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from mechstat.adapters.temporary import evaluating, turn
from mechstat.core.outputs import Prediction
from mechstat.subject.sites import Stream
from mechstat.transformer.layers import soft_capped


class NoReadout(NamedTuple):
    reason: str


@dataclass(frozen=True)
class Readout:
    """Some of the module's own layers, such as a final norm, and then an affine map to the outputs that are needed."""

    module: nn.Module
    layers: list[nn.Module]
    W_U: Float[Tensor, "feature out"]
    b_U: Float[Tensor, " out"]
    #: A soft cap on the outputs, as Gemma 2 has.
    cap: float | None = None

    def __call__(self, resid: Stream) -> Prediction:
        return soft_capped(self.features(resid) @ self.W_U + self.b_U, self.cap)

    def features(self, resid: Stream) -> Float[Tensor, "episode position feature"]:
        with turn(self.module), evaluating(self.module):
            for layer in self.layers:
                resid = layer(resid.clone())
        return resid
