"""Multi-head attention, with HookedTransformer's hooks and weight layout."""

import math

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from mechstat.transformer.config import Architecture
from mechstat.transformer.layers import Stream, weight

# Adam moves every weight at about one pace, and scores must move much further than other weights do.
RELATIVE_BIAS_GAIN = 10.0

#: One stream for all heads, or a copy for each.
HeadInput = Float[Tensor, "episode position d_model"] | Float[Tensor, "episode position head d_model"]


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        n_heads, d_model, d_head = architecture.n_heads, architecture.d_model, architecture.head_width
        self.causal = architecture.attention_dir == "causal"
        self.attn_scale = math.sqrt(d_head)
        self.W_Q, self.W_K, self.W_V = (weight(n_heads, d_model, d_head) for _ in "QKV")
        self.b_Q, self.b_K, self.b_V = (weight(n_heads, d_head) for _ in "QKV")
        self.W_O, self.b_O = weight(n_heads, d_head, d_model), weight(d_model)
        self.reach = architecture.relative_positions
        n_distances = self.reach + 1 if self.causal else 2 * self.reach + 1
        self.relative_bias = weight(n_heads, n_distances) if self.reach else None
        self.hook_q, self.hook_k, self.hook_v = HookPoint(), HookPoint(), HookPoint()
        self.hook_attn_scores, self.hook_pattern = HookPoint(), HookPoint()
        self.hook_z, self.hook_result = HookPoint(), HookPoint()

    def forward(self, q_input: HeadInput, k_input: HeadInput, v_input: HeadInput, per_head: bool) -> Stream:
        q = self.hook_q(_project(q_input, self.W_Q) + self.b_Q)
        k = self.hook_k(_project(k_input, self.W_K) + self.b_K)
        v = self.hook_v(_project(v_input, self.W_V) + self.b_V)
        scores = einsum(q, k, "e dest head d, e source head d -> e head dest source") / self.attn_scale
        bias = self.score_bias(k.shape[1])
        scores = self.hook_attn_scores(scores if bias is None else scores + bias)
        pattern = self.hook_pattern(scores.softmax(-1))
        z = self.hook_z(einsum(pattern, v, "e head dest source, e source head d -> e dest head d"))
        if per_head:
            result = self.hook_result(einsum(z, self.W_O, "e p head d, head d model -> e p head model"))
            return result.sum(2) + self.b_O
        return z.flatten(2) @ self.W_O.flatten(0, 1) + self.b_O

    def score_bias(self, n_positions: int) -> Float[Tensor, "#head dest source"] | None:
        """The causal mask plus the learned bias per distance, if there is either."""
        if not self.causal and self.relative_bias is None:
            return None
        positions = torch.arange(n_positions, device=self.W_Q.device)
        distance = positions[:, None] - positions
        if self.relative_bias is None:
            bias = self.W_Q.new_zeros(1, n_positions, n_positions)
        else:
            # Negative distances take the table's last entries. Gathering per distance and unfolding has
            # a far cheaper backward pass than gathering per pair of positions.
            distances = torch.arange(1 - n_positions, n_positions, device=positions.device)
            per_distance = self.relative_bias[:, distances.clamp(-self.reach, self.reach)]
            bias = (RELATIVE_BIAS_GAIN * per_distance).unfold(1, n_positions, 1).flip(2)
        return bias.masked_fill(distance < 0, -math.inf) if self.causal else bias

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)


def _project(x: HeadInput, W: Float[Tensor, "head d_model d_head"]) -> Float[Tensor, "episode position head d_head"]:
    inputs = "e p head model" if x.ndim == 4 else "e p model"
    return einsum(x, W, f"{inputs}, head model d -> e p head d")
