"""Editing one reader's own copy of the stream, which a stock model doesn't keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from einops import einsum, repeat
from torch import Tensor

from mechstat.core.errors import Unavailable
from mechstat.subject.edits import Edit
from mechstat.subject.sites import Site, projected


class HeadInput:
    """Turns an edit of what each head reads into one of its q, k or v. Not every bridge has `hook_q_input`."""

    def __init__(self, model: Any, site: Site, edit: Edit) -> None:
        self._model, self._edit, self._stream = model, edit, Tensor()
        #: Where the edit acts.
        self.site = projected(site)

    def record(self, resid_pre: Tensor) -> Tensor:
        self._stream = resid_pre
        return resid_pre

    def apply(self, projection: Tensor) -> Tensor:
        block, n_heads = self._model.blocks[self.site.layer], projection.shape[2]
        edited = self._edit(repeat(self._stream, "e p model -> e p head model", head=n_heads)).movedim(2, 0)
        weight = getattr(block.attn, f"W_{self.site.kind.upper()}")
        change = block.ln1(edited.flatten(0, 1)).view(edited.shape) - block.ln1(self._stream)
        return projection + einsum(change, weight, "head e p model, head model d -> e p head d")


@contextmanager
def with_mlp_inputs(model: Any) -> Iterator[None]:
    """`hook_mlp_in` fires only under a flag."""
    before = model.cfg.use_hook_mlp_in
    try:
        model.set_use_hook_mlp_in(True)
    except NotImplementedError as error:
        raise Unavailable("TransformerLens has no hook on what this model's MLPs read. Use path_patch.") from error
    try:
        yield
    finally:
        model.set_use_hook_mlp_in(before)
