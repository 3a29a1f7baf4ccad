"""Whether what a model calls a layer's output is what that layer adds to the stream.

BLOOM's attention returns the whole stream, and Gemma 2's is normalised before it is added. A patch at either would
report something else than its name says. The sum itself is seldom a submodule, so every tensor is looked at.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechstat.core.randomness import rng_for
from mechstat.subject.edits import Edit, Edits
from mechstat.subject.sites import Site

WRITES = ("attn_out", "mlp_out")


@torch.no_grad()
def is_added(
    run: Callable[[Edits], object], kind: str, streams: Sequence[Tensor], episode_axis: int, has_mlp_out: bool
) -> bool:
    """Whether every layer makes a tensor that is the stream plus this site, or plus a fixed multiple of it.

    No patch, ablation or probe can tell a write from such a multiple. The sum may be normalised afterwards.

    Args:
        run: Runs the model under edits, on a few episodes that differ.
        streams: What each layer puts out on those episodes, with its axes in the model's own order.
    """
    noise = torch.from_numpy(rng_for(0, "writes").standard_normal(tuple(streams[0].shape))).to(streams[0])
    writes = [noise * stream.square().mean().sqrt() for stream in streams]
    silenced = [Site("mlp_out", layer) for layer in range(len(streams)) if has_mlp_out and kind != "mlp_out"]
    without, with_it = (
        _made_after(run, kind, values, streams, silenced) for values in ([0 * write for write in writes], writes)
    )
    return all(
        any(_is_sum(rest, total, write, episode_axis) for rest, total in zip(rests, totals, strict=False))
        for rests, totals, write in zip(without, with_it, writes, strict=True)
    )


def _made_after(
    run: Callable[[Edits], object], kind: str, writes: list[Tensor], streams: Sequence[Tensor], silenced: list[Site]
) -> list[list[Tensor]]:
    """For each layer, the tensors of the stream's size that it makes once the site has been given these values."""
    recorder, made = _Recorder(streams[0].shape), [list[Tensor]() for _ in streams]

    def switch(value: Tensor, kept: list[Tensor] | None, _: Tensor) -> Tensor:
        recorder.kept = None
        value = value.clone()
        recorder.kept = kept
        return value

    edits: dict[Site, Edit] = dict.fromkeys(silenced, torch.zeros_like)
    for layer, stream in enumerate(streams):
        edits[Site(kind, layer)] = partial(switch, writes[layer], made[layer])
        # Each layer hands on its usual output, so one pass tries them all.
        edits[Site("resid_post", layer)] = partial(switch, stream, None)
    with recorder:
        run(edits)
    return made


def _is_sum(rest: Tensor, total: Tensor, write: Tensor, episode_axis: int) -> bool:
    change, size = total - rest, total.norm()

    def left_over(shared_by: tuple[int, int]) -> float:
        gains = (change * write).sum(shared_by, keepdim=True) / write.square().sum(shared_by, keepdim=True)
        return float((change - gains * write).norm())

    # The multiple may differ by coordinate, or by position, as where linear attention is divided by its length.
    least = min(left_over((0, 1)), left_over((episode_axis, 2)))
    adds_it = change.norm() > 1e-5 * size and least <= 1e-3 * change.norm() + 1e-6 * size
    # Where the site holds the stream, nothing of the episode is left without it.
    return bool(adds_it and rest.diff(dim=episode_axis).norm() > 1e-5 * size)


class _Recorder(TorchFunctionMode):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self._shape = shape
        #: Where tensors go, while any are wanted.
        self.kept: list[Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        wanted = self.kept is not None and isinstance(made, Tensor) and made.is_floating_point()
        if wanted and made.numel() == self._shape.numel() and made.shape[-1:] == self._shape[-1:]:
            assert self.kept is not None
            self.kept.append(made.reshape(self._shape).clone())
        return made
