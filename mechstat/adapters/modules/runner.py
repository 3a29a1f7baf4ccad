"""Running a torch module under edits, which temporary hooks on its submodules make."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from mechstat.adapters.hooked.calling import Inputs, call, first_tensor
from mechstat.adapters.hooked.runner import Runner
from mechstat.adapters.modules.site_map import Point
from mechstat.adapters.temporary import users_hooks
from mechstat.core.errors import Unavailable
from mechstat.core.hooks import has_global_hooks
from mechstat.subject.edits import Edits
from mechstat.subject.sites import KINDS, Site

#: Is given a kind of site, the submodule there and its activation, and returns what goes on in its place.
Visit = Callable[[str, nn.Module, Tensor], Tensor]


@dataclass(frozen=True)
class SubmoduleRunner(Runner):
    module: nn.Module
    points: Mapping[str, Point]
    n_layers: int
    n_heads: int
    #: Whether the module's streams are `[position, episode, d_model]`.
    positions_first: bool
    #: Whether the embedding is hooked at a layer's input, which the skip connection goes round.
    skip_avoids_embedding: bool = False

    @cached_property
    def closing(self) -> str:
        return closing_kind(self.points)

    @cached_property
    def sums(self) -> dict[str, str]:
        """The streams that no submodule puts out, each under the write that completes it as a sum."""
        after = {"attn_out": "resid_mid", "mlp_out": "resid_post"}
        if "mlp_out" not in self.points:
            after = {"attn_out": "resid_post"}
        return {write: total for write, total in after.items() if write in self.points and total not in self.points}

    @property
    def layers(self) -> Sequence[nn.Module]:
        closing = self.points[self.closing]
        return () if closing.at_input else closing.modules

    def has_hooks(self) -> bool:
        return has_global_hooks() or bool(users_hooks(self.module))

    def _call(self, inputs: Inputs, edits: Edits) -> Tensor:
        with visiting(self.points, _Pass(self, edits).visit):
            return call(self.module, inputs)


class _Pass:
    """Follows one forward pass: which layer it is in, and what its stream holds."""

    def __init__(self, runner: SubmoduleRunner, edits: Edits) -> None:
        self._runner, self._edits = runner, edits
        self._layer = 0
        self._stream: Tensor | None = None
        # A change to the embedding that the skip connection has yet to receive.
        self._owed: Tensor | None = None

    def visit(self, kind: str, module: nn.Module, theirs: Tensor) -> Tensor:
        if kind == "resid_pre" and self._stream is not None:
            return theirs  # past the first layer, that site is met at the end of the layer before
        activation = self._to_ours(kind, theirs)
        edited = self._at(kind, activation)
        if kind == "resid_pre" and self._runner.skip_avoids_embedding and edited is not activation:
            self._owed = edited - activation
        elif kind in ("attn_out", "mlp_out"):
            edited = self._written(kind, edited)
        if kind == self._runner.closing:
            self._layer += 1
        # A copy, since the module may write on what it is given.
        return theirs if edited is activation else self._to_theirs(kind, edited, theirs).clone().contiguous()

    def _at(self, kind: str, activation: Tensor) -> Tensor:
        sites = [Site(kind, self._layer), *([Site("resid_pre", self._layer + 1)] if kind == "resid_post" else [])]
        for site in sites:
            if site in self._edits:
                activation = self._edits[site](activation)
        if kind.startswith("resid"):
            self._stream = activation.clone() if self._runner.sums else activation
        return activation

    def _written(self, kind: str, write: Tensor) -> Tensor:
        """An edit of a stream that is only a sum goes on as a change to its last term."""
        if kind in self._runner.sums and self._stream is not None:
            total = self._stream + write
            edited = self._at(self._runner.sums[kind], total)
            write = write if edited is total else write + (edited - total)
        if self._owed is not None:
            write, self._owed = write + self._owed, None
        return write

    def _to_ours(self, kind: str, activation: Tensor) -> Tensor:
        if kind == "pattern":
            return activation if activation.ndim == 4 else activation[:, None]
        activation = activation.transpose(0, 1) if self._runner.positions_first else activation
        return activation.unflatten(2, (self._runner.n_heads, -1)) if KINDS[kind].head_axis else activation

    def _to_theirs(self, kind: str, activation: Tensor, like: Tensor) -> Tensor:
        transposed = self._runner.positions_first and kind != "pattern"
        return (activation.transpose(0, 1) if transposed else activation).reshape(like.shape)


def closing_kind(points: Mapping[str, Point]) -> str:
    """The kind of site at which a layer ends."""
    return next(kind for kind in ("resid_post", "mlp_out", "attn_out") if kind in points)


@contextmanager
def visiting(points: Mapping[str, Point], visit: Visit) -> Iterator[None]:
    """After the user's own hooks, and in the order of the sites where one submodule is at several."""
    with ExitStack() as stack:
        for kind in filter(points.__contains__, KINDS):
            for module in points[kind].modules:
                if points[kind].at_input:
                    handle = module.register_forward_pre_hook(partial(_at_input, kind, visit), with_kwargs=True)
                else:
                    handle = module.register_forward_hook(partial(_at_output, kind, visit))
                stack.callback(handle.remove)
        yield


def _at_input(kind: str, visit: Visit, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    activation = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    edited = _visited(kind, visit, module, activation)

    def swapped(value: Any) -> Any:
        return edited if value is activation else value

    return tuple(map(swapped, args)), {name: swapped(value) for name, value in kwargs.items()}


def _at_output(kind: str, visit: Visit, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    activation = first_tensor(output)
    edited = _visited(kind, visit, module, activation)
    if edited is activation:
        return None
    return edited if isinstance(output, Tensor) else (edited, *output[1:])


def _visited(kind: str, visit: Visit, module: nn.Module, activation: Tensor | None) -> Tensor:
    if activation is None:
        raise Unavailable(f"The {type(module).__name__} at the site {kind!r} has no tensor there.")
    return visit(kind, module, activation)
