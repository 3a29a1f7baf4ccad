"""The heads' outputs z at some rows, by the cheapest way that the run's edits allow."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechstat.core.products import affine
from mechstat.subject.edits import Constant
from mechstat.subject.sites import HEAD_INPUTS, INSIDE_HEADS, Stream
from mechstat.transformer.attention import Attention, Bias, HeadInput, PerHead, weighted_values
from mechstat.transformer.shortcuts import kernels
from mechstat.transformer.shortcuts.taps import Taps

Projections = Float[Tensor, "episode position 3 head d_head"]


class Prepared(NamedTuple):
    """What the caller supplies, and attention would otherwise work out for itself."""

    #: The heads' queries, keys and values, where the caller has a cheaper way to them.
    projections: Projections | None = None
    #: For the rows that are put out, in the place of the block's own mask and bias.
    bias: Bias | None = None
    #: The position that each row of the sequence stands for, if not its own.
    positions: Int[Tensor, " position"] | None = None


@dataclass(frozen=True)
class FusedAttention:
    attn: Attention
    q_input: HeadInput
    k_input: HeadInput
    v_input: HeadInput
    taps: Taps
    prepared: Prepared

    def z(self) -> PerHead:
        """Before z's own edit. A short cut that doesn't apply gives None."""
        for short_cut in (self._from_given_z, self._from_given_pattern, self._for_one_row, self._by_kernel):
            if (z := short_cut()) is not None:
                return z
        q, k, v = self._queries_keys_values()
        scores = self.attn.scores(self.taps.pick(q), k, self._bias())
        return weighted_values(self.taps("pattern", self.attn.pattern(scores)), v)

    def _from_given_z(self) -> PerHead | None:
        if self.taps.edits.touch(*HEAD_INPUTS, *INSIDE_HEADS):
            return None
        return self.taps.constant_at("z", len(self.k_input))

    def _from_given_pattern(self) -> PerHead | None:
        attn, taps = self.attn, self.taps
        given = taps.edits.by_kind.get("pattern")
        if not isinstance(given, Constant) or taps.edits.touch("q", "k"):
            return None
        n_episodes, n_positions = self.k_input.shape[:2]
        pattern = given.value.expand(n_episodes, len(attn.W_V), n_positions, -1)
        return weighted_values(
            taps.pick(pattern, axis=2), taps("v", kernels.projected(self.v_input, attn.W_V, attn.b_V))
        )

    def _for_one_row(self) -> PerHead | None:
        """With one query it is cheaper to pull it back through W_K, and to apply W_V after averaging."""
        attn, x = self.attn, self.k_input
        if not is_plain_softmax(attn) or attn.rotary:
            return None
        if self.taps.edits.touch(*HEAD_INPUTS, *INSIDE_HEADS) or len(self._rows()) != 1:
            return None
        q = (self.taps.pick(x)[:, 0] @ attn.W_Q + attn.b_Q[:, None]) / attn.attn_scale  # [head, episode, d_head]
        # b_K adds the same to every score. It stays in so that it has a gradient, as in the plain block.
        key_bias = (q @ attn.b_K[..., None]).transpose(0, 1)
        scores = torch.baddbmm(key_bias, (q @ attn.W_K.mT).transpose(0, 1), x.mT)  # [episode, head, source]
        if (bias := self._bias()) is not None:
            scores = scores + bias[:, 0]
        z = (scores.softmax(-1) @ x).transpose(0, 1) @ attn.W_V + attn.b_V[:, None]
        return rearrange(z, "head episode d -> episode 1 head d")

    def _by_kernel(self) -> PerHead | None:
        attn = self.attn
        if not is_plain_softmax(attn) or self.taps.edits.touch("pattern"):
            return None
        q, k, v = self._queries_keys_values()
        last_visible = self._rows() if attn.causal and self.prepared.bias is None else None
        return kernels.attend(self.taps.pick(q / attn.attn_scale), k, v, self._bias(), last_visible)

    def _queries_keys_values(self) -> tuple[PerHead, PerHead, PerHead]:
        attn, taps = self.attn, self.taps
        if taps.edits.touch(*HEAD_INPUTS):
            q = kernels.projected(self.q_input, attn.W_Q, attn.b_Q)
            k = kernels.projected(self.k_input, attn.W_K, attn.b_K)
            v = kernels.projected(self.v_input, attn.W_V, attn.b_V)
        elif self.prepared.projections is None:
            q, k, v = jointly_projected(attn, self.k_input).unbind(2)
        else:
            q, k, v = self.prepared.projections.unbind(2)
        q, k, v = taps("q", q), taps("k", k), taps("v", v)
        if attn.rotary:
            q, k = attn.rotary(q, self.prepared.positions), attn.rotary(k, self.prepared.positions)
        return q, k, v

    def _rows(self) -> Int[Tensor, " row"]:
        return self.taps.pick(torch.arange(self.k_input.shape[1], device=self.k_input.device), axis=0)

    def _bias(self) -> Bias | None:
        if self.prepared.bias is not None:
            return self.prepared.bias
        whole = self.attn.score_bias(self.k_input.shape[1])
        return None if whole is None else self.taps.pick(whole)


def is_plain_softmax(attn: Attention) -> bool:
    """Whether its pattern is softmax(q · k / scale + bias), which some short cuts have built in."""
    return not attn.linear and attn.cap is None


def joint_weights(attn: Attention) -> tuple[Float[Tensor, "d_model joint"], Float[Tensor, " joint"]]:
    """One matrix and bias for all queries, keys and values. `taken_apart` splits their product."""
    W = rearrange([attn.W_Q, attn.W_K, attn.W_V], "qkv head model d -> model (qkv head d)")
    return W, torch.cat([attn.b_Q, attn.b_K, attn.b_V]).flatten()


def taken_apart(attn: Attention, joint: Float[Tensor, "episode position joint"]) -> Projections:
    return joint.unflatten(-1, (3, *attn.b_Q.shape))


def jointly_projected(attn: Attention, x: Stream) -> Projections:
    W, b = joint_weights(attn)
    return taken_apart(attn, affine(x, W, b))
