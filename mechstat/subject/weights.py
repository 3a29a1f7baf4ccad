"""The weights that analyses read, in one layout whatever the model's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from mechstat.subject.sites import Site

Vector = Float[Tensor, " d_model"]


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or an RMSNorm: the module, and what it computes."""

    apply: Callable[[Tensor], Tensor]
    eps: float
    gain: Vector | None
    shift: Vector | None
    centres: bool = True


class Weights(ABC):
    @abstractmethod
    def of_heads(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        """W_Q, W_K, W_V or W_O."""

    @abstractmethod
    def attention_bias(self, layer: int) -> Vector | None:
        """What a layer's attention writes beside its heads' outputs."""

    def norm_after(self, site: Site) -> Norm | None:
        """Under post-LayerNorm, the norm that rescales the stream once this site has been added to it."""
        return None

    @abstractmethod
    def final_norm(self) -> Norm | None: ...

    @abstractmethod
    def unembedding(self) -> tuple[Float[Tensor, "d_model out"], Float[Tensor, " out"]]: ...

    @abstractmethod
    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        """The name of each token or input feature, and the direction in which it is embedded."""

    @abstractmethod
    def label_directions(self) -> Float[Tensor, "label d_model"]:
        """The direction by which the embedding tells of each label or token in the context."""
