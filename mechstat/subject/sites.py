"""Sites: the activations that analyses read and edit."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

#: The residual stream, or what a layer writes to it.
Stream = Float[Tensor, "episode position d_model"]


class _Kind(NamedTuple):
    hook: str
    head_axis: int | None = None
    position_axis: int = 1


#: TransformerLens's short names, in the order in which a block computes them.
KINDS = {
    "resid_pre": _Kind("hook_resid_pre"),
    "q_input": _Kind("hook_q_input", head_axis=2),
    "k_input": _Kind("hook_k_input", head_axis=2),
    "v_input": _Kind("hook_v_input", head_axis=2),
    "q": _Kind("attn.hook_q", head_axis=2),
    "k": _Kind("attn.hook_k", head_axis=2),
    "v": _Kind("attn.hook_v", head_axis=2),
    "pattern": _Kind("attn.hook_pattern", head_axis=1, position_axis=2),
    "z": _Kind("attn.hook_z", head_axis=2),
    "attn_out": _Kind("hook_attn_out"),
    "resid_mid": _Kind("hook_resid_mid"),
    "mlp_in": _Kind("hook_mlp_in"),
    "mlp_out": _Kind("hook_mlp_out"),
    "resid_post": _Kind("hook_resid_post"),
}
_ORDER = {kind: index for index, kind in enumerate(KINDS)}
#: Each head's own copy of the residual stream, for its query, its key and its value.
HEAD_INPUTS = ("q_input", "k_input", "v_input")
#: What a head computes on the way to its output z.
INSIDE_HEADS = ("q", "k", "v", "pattern")


@dataclass(frozen=True)
class Site:
    kind: str
    layer: int

    def __str__(self) -> str:
        """The HookedTransformer hook name."""
        return f"blocks.{self.layer}.{KINDS[self.kind].hook}"

    def __lt__(self, other: "Site") -> bool:
        """Sites sort in the order in which a model computes them."""
        return (self.layer, _ORDER[self.kind]) < (other.layer, _ORDER[other.kind])

    @property
    def position_axis(self) -> int:
        """For patterns, the axis of the position that attends."""
        return KINDS[self.kind].position_axis

    @property
    def head_axis(self) -> int | None:
        return KINDS[self.kind].head_axis


def projected(site: Site) -> Site:
    """From `q_input` to `q`, and so on. Any other site stays as it is."""
    return Site(site.kind.removesuffix("_input"), site.layer)


#: The residual stream as the embedding leaves it.
EMBEDDING = Site("resid_pre", 0)
