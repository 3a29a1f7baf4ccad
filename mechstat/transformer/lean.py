"""A block's computation with no hooks, by fused kernels, and only for the rows that are needed."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from mechstat.transformer.attention import Attention
from mechstat.transformer.block import Block
from mechstat.transformer.layers import LayerNorm, Stream

ALL_ROWS = slice(None)


class Factors(NamedTuple):
    """The first block's input as `features @ table + offset`, with far fewer features than d_model."""

    features: Float[Tensor, "episode position feature"]
    table: Float[Tensor, "feature d_model"]
    offset: Float[Tensor, "#position d_model"]


def is_hooked(module: nn.Module) -> bool:
    """Whether anyone watches the module or a part of it, through TransformerLens or torch."""
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
        for part in module.modules()
    )


def run_block(block: Block, resid: Stream, rows: slice = ALL_ROWS, factors: Factors | None = None) -> Stream:
    """`block(resid)[:, rows]`."""
    if block.post_norm:
        resid = norm(block.ln1, resid[:, rows] + attend(block.attn, resid, rows, factors))
    else:
        resid = resid[:, rows] + attend(block.attn, norm(block.ln1, resid), rows)
    if block.attn_only:
        return resid
    return norm(block.ln2, resid + mlp(block, resid)) if block.post_norm else resid + mlp(block, norm(block.ln2, resid))


def norm(layer: nn.Module, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
    return F.layer_norm(x, x.shape[-1:], layer.w, layer.b, layer.eps) if isinstance(layer, LayerNorm) else x


def mlp(block: Block, x: Stream) -> Stream:
    layer = block.mlp
    return F.linear(layer.act_fn(F.linear(x, layer.W_in.T, layer.b_in)), layer.W_out.T, layer.b_out)


def attend(attn: Attention, x: Stream, rows: slice, factors: Factors | None = None) -> Stream:
    bias = attn.score_bias(x.shape[1])
    bias = None if bias is None else bias[:, rows]
    one_row = len(range(x.shape[1])[rows]) == 1
    z = _one_row(attn, x, rows, bias) if one_row else _many_rows(attn, x, rows, bias, factors)
    return F.linear(z, attn.W_O.flatten(0, 1).T, attn.b_O)


def _many_rows(
    attn: Attention, x: Stream, rows: slice, bias: Tensor | None, factors: Factors | None
) -> Float[Tensor, "episode row head_by_d_head"]:
    W = rearrange([attn.W_Q / attn.attn_scale, attn.W_K, attn.W_V], "qkv head model d -> model (qkv head d)")
    b = torch.cat([attn.b_Q / attn.attn_scale, attn.b_K, attn.b_V]).flatten()
    if factors is None:
        qkv = F.linear(x, W.T, b)
    else:
        qkv = (factors.features @ (factors.table @ W)).add_(factors.offset @ W + b)
    q, k, v = rearrange(qkv, "e p (qkv head d) -> qkv e head p d", qkv=3, head=len(attn.W_Q)).contiguous()
    q = q if rows == ALL_ROWS else q[:, :, rows]
    if x.is_cuda:
        z = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=1.0)
    else:
        # At these sizes the CPU's fused kernel is slower than the formula.
        scores = q @ k.mT
        z = (scores if bias is None else scores.add_(bias)).softmax(-1) @ v
    return z.transpose(1, 2).flatten(2)


def _one_row(attn: Attention, x: Stream, rows: slice, bias: Tensor | None) -> Float[Tensor, "episode 1 head_by_d_head"]:
    """With one query it is cheaper to pull it back through W_K, and to apply W_V after averaging."""
    q = (x[:, rows][:, 0] @ attn.W_Q + attn.b_Q[:, None]) / attn.attn_scale  # [head, episode, d_head]
    # b_K adds the same to every score. It stays in so that it has a gradient, as on the hooked path.
    key_bias = (q @ attn.b_K[..., None]).transpose(0, 1)
    scores = torch.baddbmm(key_bias, (q @ attn.W_K.mT).transpose(0, 1), x.mT)  # [episode, head, source]
    pattern = (scores if bias is None else scores + bias[:, 0]).softmax(-1)
    z = (pattern @ x).transpose(0, 1) @ attn.W_V + attn.b_V[:, None]
    return rearrange(z, "head episode d -> episode 1 (head d)")
