"""The output as an exact sum of what each component wrote, under either norm placement."""

from typing import TYPE_CHECKING

import torch
from einops import einsum
from torch import Tensor, nn

from mechstat.core.episodes import Episodes
from mechstat.core.outputs import Prediction
from mechstat.subject.sites import Site
from mechstat.transformer.layers import LayerNorm

if TYPE_CHECKING:
    from mechstat.transformer.model import Model

Parts = dict[str, Tensor]


def decompose(model: "Model", episodes: Episodes) -> dict[str, Prediction]:
    """Given the scale that it divided by, a norm is affine, so each part passes through it on its own."""
    layers, queries = range(model.cfg.n_layers), model.layout(episodes).queries
    kinds = [kind for kind in ("z", "mlp_out") if kind in model.site_kinds()]
    _, written = model.capture(episodes, [Site("resid_pre", 0), *(Site(k, i) for i in layers for k in kinds)])
    embedding = written[Site("resid_pre", 0)][:, queries]
    parts = {"embedding": embedding, "biases": torch.zeros_like(embedding)}
    for layer, block in enumerate(model.blocks):
        z = written[Site("z", layer)][:, queries]
        heads = einsum(z, block.attn.W_O, "e query head d, head d model -> head e query model")
        parts |= {f"L{layer}H{head}": result for head, result in enumerate(heads)}
        parts["biases"] = parts["biases"] + block.attn.b_O
        if block.post_norm:
            parts = _through(block.ln1, parts)
        if not block.attn_only:
            parts[f"L{layer} MLP"] = written[Site("mlp_out", layer)][:, queries]
            if block.post_norm:
                parts = _through(block.ln2, parts)
    outputs = {name: part @ model.W_U for name, part in _through(model.ln_final, parts).items()}
    outputs["biases"] = outputs.pop("biases") + model.b_U
    return outputs


def _through(norm: nn.Module, parts: Parts) -> Parts:
    if not isinstance(norm, LayerNorm):
        return parts
    total = torch.stack(list(parts.values())).sum(0)
    gain = (total.var(-1, correction=0, keepdim=True) + norm.eps).rsqrt() * (1 if norm.w is None else norm.w)
    parts = {name: (part - part.mean(-1, keepdim=True)) * gain for name, part in parts.items()}
    return parts | {"biases": parts["biases"] + (0 if norm.b is None else norm.b)}
