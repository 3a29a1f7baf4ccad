"""A model's heads and MLPs one at a time, each on a stream that the caller has built."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from mechstat.subject.layout import Rows
from mechstat.subject.sites import Site, Stream

PerHead = Float[Tensor, "episode position head d_head"]


class Parts(ABC):
    @abstractmethod
    def projected(self, site: Site, heads: Sequence[int], stream: Stream) -> PerHead:
        """The queries, keys or values of some heads that all have this stream at `q_input`, `k_input` or `v_input`."""

    @abstractmethod
    def z(self, layer: int, heads: Sequence[int], q: PerHead, k: PerHead, v: PerHead, rows: Rows) -> PerHead:
        """Those heads' results at some rows, which are all that `q` holds."""

    @abstractmethod
    def mlp_out(self, layer: int, stream: Stream) -> Stream:
        """With this stream at `mlp_in`."""
