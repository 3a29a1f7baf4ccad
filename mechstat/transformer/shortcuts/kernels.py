"""A norm, an MLP and attention in few kernels, for a run that needn't see their steps."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechstat.core.products import affine
from mechstat.transformer.attention import Bias, HeadInput, PerHead
from mechstat.transformer.layers import MLP, GatedMLP, LayerNorm

# With fewer sources than this, or in a backward pass, the CPU's fused kernel is slower than the formula.
_FUSE_FROM = 64
_ROWS_AT_ONCE = 64
# CUDA's fused kernels fail past 65,535 episodes.
_EPISODES_AT_ONCE = 2**15
_TILE_ELEMENTS = 2**19


def normalise(norm: nn.Module, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    if not isinstance(norm, LayerNorm):
        return norm(x)
    if norm.centres:
        return F.layer_norm(x, x.shape[-1:], norm.w, norm.b, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.w, norm.eps)


def feed_forward(mlp: MLP, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    """On a CPU it takes a few rows at a time, so that the hidden layer stays in cache."""
    n_rows = max(1, _TILE_ELEMENTS // len(mlp.b_in))
    if x.is_cpu and not torch.is_grad_enabled() and x.shape[:-1].numel() > n_rows:
        return torch.cat([feed_forward(mlp, tile) for tile in x.flatten(0, -2).split(n_rows)]).view(x.shape)
    if isinstance(mlp, GatedMLP):
        hidden = torch.addcmul(mlp.b_in, mlp.act_fn(affine(x, mlp.W_gate)), affine(x, mlp.W_in))
    else:
        hidden = mlp.act_fn(affine(x, mlp.W_in, mlp.b_in))
    return affine(hidden, mlp.W_out, mlp.b_out)


def projected(x: HeadInput, W: Float[Tensor, "head d_model d_head"], b: Float[Tensor, "head d_head"]) -> PerHead:
    """Of one stream for all heads, or of each head's own."""
    if x.ndim == 4:
        return torch.stack([affine(*of_head) for of_head in zip(x.unbind(2), W, b, strict=True)], 2)
    return affine(x, W.transpose(0, 1).flatten(1), b.flatten()).unflatten(-1, b.shape)


def attend(
    q: Float[Tensor, "episode dest head d_head"],
    k: Float[Tensor, "episode source head d_head"],
    v: Float[Tensor, "episode source head d_head"],
    bias: Bias | None,
    last_visible: Int[Tensor, " dest"] | None,
) -> Float[Tensor, "episode dest head d_head"]:
    """softmax(q k + bias) v. Under a causal bias, `last_visible` is the last source that each row can see."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    needs_gradient = any(x is not None and x.requires_grad for x in (q, k, v, bias))
    # CUDA's fused kernels can't differentiate the bias alone.
    bias_alone = needs_gradient and not any(x.requires_grad for x in (q, k, v))
    if q.device.type != "cpu" and not bias_alone:
        pieces = zip(*(x.split(_EPISODES_AT_ONCE) for x in (q, k, v)), strict=True)
        parts = [
            F.scaled_dot_product_attention(some_q, some_k, some_v, bias, scale=1.0) for some_q, some_k, some_v in pieces
        ]
        z = parts[0] if len(parts) == 1 else torch.cat(parts)
    elif needs_gradient or k.shape[2] < _FUSE_FROM:
        scores = q @ k.mT
        z = (scores if bias is None else scores.add_(bias.to(scores.dtype))).softmax(-1) @ v
    else:
        z = torch.cat([_stripe(q, k, v, bias, last_visible, start) for start in range(0, q.shape[2], _ROWS_AT_ONCE)], 2)
    return z.transpose(1, 2)


def _stripe(q: Tensor, k: Tensor, v: Tensor, bias: Bias | None, last_visible: Tensor | None, start: int) -> Tensor:
    """A few rows, against only the sources that they can see."""
    rows = slice(start, start + _ROWS_AT_ONCE)
    sources = slice(None if last_visible is None else int(last_visible[rows].max()) + 1)
    mask = None if bias is None else bias[None, :, rows, sources]
    return F.scaled_dot_product_attention(q[:, :, rows], k[:, :, sources], v[:, :, sources], mask, scale=1.0)
