"""What one run asks of one block: its edits there, and what the block may leave out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from jaxtyping import Float, Int
from torch import Tensor, nn

from mechstat.subject.edits import Constant, Edit
from mechstat.subject.layout import ALL_ROWS, Rows
from mechstat.subject.sites import KINDS

Projections = Float[Tensor, "episode position 3 head d_head"]

# A block needs these at every position, whichever rows it puts out.
_ALWAYS_WHOLE = ("resid_pre", "q_input", "k_input", "v_input", "q", "k", "v")


@dataclass(frozen=True)
class Taps:
    #: By the kind of site.
    edits: Mapping[str, Edit] = field(default_factory=dict)
    #: Nobody watches the block, so it may skip its hook points and fuse whatever no edit needs. Only then
    #: may the fields below be set.
    fused: bool = False
    #: The positions to put out, and how many there are in all.
    rows: Rows | Int[Tensor, " row"] = field(default_factory=lambda: ALL_ROWS)
    n_positions: int = 0
    #: The heads' queries, keys and values, where the caller has a cheaper way to them than the block has.
    projections: Projections | None = None
    #: What to add to the attention scores of `rows`, in the place of the block's own mask and bias.
    bias: Float[Tensor, "#head row source"] | None = None

    def __call__(self, kind: str, point: nn.Module, activation: Tensor) -> Tensor:
        """Pass an activation through the user's hooks, and then through the run's edit."""
        if not self.fused:
            activation = point(activation)
        if kind not in self.edits:
            return activation
        if kind in _ALWAYS_WHOLE or (isinstance(self.rows, slice) and self.rows == ALL_ROWS):
            return self.edits[kind](activation)
        axis = KINDS[kind].position_axis
        edited = self.edits[kind](padded(activation, self.rows, self.n_positions, axis))
        return self.pick(edited, axis)

    def pick(self, values: Tensor, axis: int = 1) -> Tensor:
        """The rows to put out."""
        if isinstance(self.rows, Tensor):
            return values.index_select(axis, self.rows)  # several times faster than indexing
        return values[_along(axis, self.rows)]

    def edit_any(self, kinds: Iterable[str]) -> bool:
        return any(kind in self.edits for kind in kinds)

    def constant_at(self, kind: str, n_episodes: int) -> Tensor | None:
        """The activation, where an edit sets it whatever the block would compute and nobody else looks."""
        edit = self.edits.get(kind)
        if not (self.fused and isinstance(edit, Constant) and edit.value.shape[1:2] == (self.n_positions,)):
            return None
        return self.pick(edit.value).expand(n_episodes, *[-1] * (edit.value.ndim - 1))


def padded(values: Tensor, rows: Rows | Tensor, n_positions: int, axis: int = 1) -> Tensor:
    """The values at their rows, and zeros at the other positions."""
    whole = values.new_zeros(*values.shape[:axis], n_positions, *values.shape[axis + 1 :])
    whole[_along(axis, rows)] = values
    return whole


def _along(axis: int, rows: Rows | Tensor) -> tuple[Rows | Tensor, ...]:
    return (*[ALL_ROWS] * axis, rows)


# A user's own module has no argument for taps, yet may call one of ours. This takes them round it, and
# unlike a hook it is private to the thread.
_CARRIED: ContextVar[Mapping[nn.Module, Taps]] = ContextVar("taps")


@contextmanager
def carrying(taps: Mapping[nn.Module, Taps]) -> Iterator[None]:
    """Let every part of these blocks find its block's taps."""
    token = _CARRIED.set({part: own for block, own in taps.items() for part in block.modules()})
    try:
        yield
    finally:
        _CARRIED.reset(token)


def carried(module: nn.Module) -> Taps:
    return _CARRIED.get({}).get(module, Taps())
