"""An ActivationCache that gives the right answer or refuses."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import get_act_name

from mechstat.core.errors import MechstatError
from mechstat.transformer.hooked_config import HAS_HOOKED_TRANSFORMER


def canonical_name(name: str) -> str:
    """TransformerLens 4 moved the hooks on attention's inputs from the block to `attn`. Both names work.

    Returns:
        The installed version's name, which is the one that its tools look for.
    """
    owner = "" if HAS_HOOKED_TRANSFORMER else "attn."
    return re.sub(r"^(blocks\.\d+\.)(?:attn\.)?(hook_[qkv]_input|hook_attn_in)", rf"\1{owner}\2", name)


def _needs_a_plain_sum(method: str, instead: str) -> Callable[..., Any]:
    def guarded(self: "Cache", *args: Any, **kwargs: Any) -> Any:
        if self.post_norm:
            raise MechstatError(
                f"{method} takes the residual stream for a plain sum that is normalised when read, which "
                f"under post-LayerNorm it is not. Use {instead}."
            )
        return getattr(ActivationCache, method)(self, *args, **kwargs)

    guarded.__doc__ = getattr(ActivationCache, method, None).__doc__
    return guarded


class Cache(ActivationCache):
    def __init__(self, cache_dict: dict[str, Tensor], model: Any, has_batch_dim: bool = True) -> None:
        super().__init__(cache_dict, model, has_batch_dim)
        self.post_norm: bool = model.architecture.post_norm

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple) and len(key) > 1 and key[1] is not None:
            layer = key[1] + self.model.cfg.n_layers if key[1] < 0 else key[1]
            key = get_act_name(key[0], layer, *key[2:])
        elif isinstance(key, str) and key not in self.cache_dict:
            key = get_act_name(key)
        return super().__getitem__(canonical_name(key) if isinstance(key, str) else key)

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        return Cache(sliced.cache_dict, self.model, sliced.has_batch_dim)

    decompose_resid = _needs_a_plain_sum("decompose_resid", "mechstat.direct_attribution")
    get_full_resid_decomposition = _needs_a_plain_sum("get_full_resid_decomposition", "mechstat.direct_attribution")
    stack_head_results = _needs_a_plain_sum("stack_head_results", "mechstat.direct_attribution")
    stack_neuron_results = _needs_a_plain_sum("stack_neuron_results", "mechstat.direct_attribution")
    logit_attrs = _needs_a_plain_sum("logit_attrs", "mechstat.direct_attribution")
    apply_ln_to_stack = _needs_a_plain_sum("apply_ln_to_stack", "mechstat.logit_lens")
    logit_lens = _needs_a_plain_sum("logit_lens", "mechstat.logit_lens")
