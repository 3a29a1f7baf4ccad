"""Sites: the places where analyses read and edit activations."""

from dataclasses import dataclass
from typing import NamedTuple

from mechstat.core.errors import MechstatError


class _Kind(NamedTuple):
    hook: str
    position_axis: int = 1
    head_axis: int | None = None


#: TransformerLens's short names, in the order in which a block computes them.
KINDS = {
    "resid_pre": _Kind("hook_resid_pre"),
    "q": _Kind("attn.hook_q", head_axis=2),
    "k": _Kind("attn.hook_k", head_axis=2),
    "v": _Kind("attn.hook_v", head_axis=2),
    "pattern": _Kind("attn.hook_pattern", position_axis=2, head_axis=1),
    "z": _Kind("attn.hook_z", head_axis=2),
    "attn_out": _Kind("hook_attn_out"),
    "resid_mid": _Kind("hook_resid_mid"),
    "mlp_out": _Kind("hook_mlp_out"),
    "resid_post": _Kind("hook_resid_post"),
}
#: The kinds that an attention-only model lacks.
MLP_KINDS = ("resid_mid", "mlp_out")


@dataclass(frozen=True)
class Site:
    kind: str
    layer: int

    def __str__(self) -> str:
        """The HookedTransformer hook name."""
        return f"blocks.{self.layer}.{KINDS[self.kind].hook}"

    @property
    def position_axis(self) -> int:
        """For patterns, the axis of the position that attends."""
        return KINDS[self.kind].position_axis

    @property
    def head_axis(self) -> int | None:
        return KINDS[self.kind].head_axis

    @property
    def order(self) -> tuple[int, int]:
        """Sorts sites in forward order."""
        return self.layer, list(KINDS).index(self.kind)


def never_fired(site: Site) -> MechstatError:
    return MechstatError(f"The hook {site} never fired in this model, so it can't be read or patched.")
