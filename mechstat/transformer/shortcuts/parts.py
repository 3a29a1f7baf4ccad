"""The heads and MLPs of a network that nobody watches, one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mechstat.subject.layout import Rows, as_rows
from mechstat.subject.parts import Parts, PerHead
from mechstat.subject.sites import Site, Stream
from mechstat.transformer.attention import weighted_values
from mechstat.transformer.network import Network
from mechstat.transformer.shortcuts import kernels
from mechstat.transformer.shortcuts.fused_attention import is_plain_softmax
from mechstat.transformer.shortcuts.fused_block import FusedBlock

_WEIGHTS = {"q_input": ("W_Q", "b_Q"), "k_input": ("W_K", "b_K"), "v_input": ("W_V", "b_V")}


@dataclass(frozen=True)
class NetworkParts(Parts):
    network: Network

    def projected(self, site: Site, heads: Sequence[int], stream: Stream) -> PerHead:
        block = self.network.blocks[site.layer]
        W, b = (getattr(block.attn, name)[as_rows(heads)] for name in _WEIGHTS[site.kind])
        return kernels.projected(FusedBlock(block).if_pre_norm(block.ln1, stream), W, b)

    def z(self, layer: int, heads: Sequence[int], q: PerHead, k: PerHead, v: PerHead, rows: Rows) -> PerHead:
        attn, n_positions = self.network.blocks[layer].attn, k.shape[1]
        positions = torch.arange(n_positions, device=k.device)[rows]
        if attn.rotary:
            q, k = attn.rotary(q, positions), attn.rotary(k)
        bias = attn.score_bias(n_positions)
        if bias is not None:
            bias = (bias if len(bias) == 1 else bias[as_rows(heads)])[:, rows]
        if is_plain_softmax(attn):
            return kernels.attend(q / attn.attn_scale, k, v, bias, positions if attn.causal else None)
        return weighted_values(attn.pattern(attn.scores(q, k, bias)), v)

    def mlp_out(self, layer: int, stream: Stream) -> Stream:
        return FusedBlock(self.network.blocks[layer]).mlp_out(stream)
