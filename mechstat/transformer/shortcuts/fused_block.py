"""What a block computes, from its weights and with no hook points. It puts out only some rows."""

from dataclasses import dataclass, field

from einops import repeat
from torch import Tensor, nn

from mechstat.core.products import affine
from mechstat.subject.sites import HEAD_INPUTS, Stream
from mechstat.transformer.attention import HeadInput, PerHead
from mechstat.transformer.block import Block
from mechstat.transformer.shortcuts import kernels
from mechstat.transformer.shortcuts.fused_attention import FusedAttention, Prepared, Projections, jointly_projected
from mechstat.transformer.shortcuts.taps import Taps


@dataclass(frozen=True)
class FusedBlock:
    """Each `from_` method finishes the block from one site on, so that a rerun can enter halfway."""

    block: Block
    taps: Taps = field(default_factory=Taps)
    prepared: Prepared = field(default_factory=Prepared)

    def from_resid_pre(self, resid: Stream) -> Stream:
        resid = self.taps("resid_pre", resid)
        return self.from_attn_out(self.taps.pick(resid), self.attn_out(resid))

    def from_attn_out(self, resid_pre: Stream, attn_out: Stream) -> Stream:
        resid = self._if_post_norm(self.block.ln1, resid_pre + self.taps("attn_out", attn_out))
        if self.block.attn_only:
            return self.from_resid_post(resid)
        if self.block.parallel:
            return self.from_mlp_out(resid, self.mlp_out(resid_pre))
        return self.from_resid_mid(resid)

    def from_resid_mid(self, resid: Stream) -> Stream:
        resid = self.taps("resid_mid", resid)
        return self.from_mlp_out(resid, self.mlp_out(resid))

    def from_mlp_out(self, resid_mid: Stream, mlp_out: Stream) -> Stream:
        return self.from_resid_post(self._if_post_norm(self.block.ln2, resid_mid + self.taps("mlp_out", mlp_out)))

    def from_resid_post(self, resid: Stream) -> Stream:
        return self.taps("resid_post", resid)

    def attn_out(self, resid: Stream) -> Stream:
        attn, z = self.block.attn, self.taps("z", self.z(resid))
        return affine(z.flatten(2), attn.W_O.flatten(0, 1), attn.b_O)

    def z(self, resid: Stream) -> PerHead:
        inputs = {kind: self._own_copies(kind, resid) for kind in HEAD_INPUTS if self.taps.edits.touch(kind)}
        shared = resid if len(inputs) == len(HEAD_INPUTS) else self.if_pre_norm(self.block.ln1, resid)
        q_input, k_input, v_input = (inputs.get(kind, shared) for kind in HEAD_INPUTS)
        return FusedAttention(self.block.attn, q_input, k_input, v_input, self.taps, self.prepared).z()

    def projections(self, resid: Stream) -> Projections:
        """The queries, keys and values, with no edit."""
        return jointly_projected(self.block.attn, self.if_pre_norm(self.block.ln1, resid))

    def mlp_out(self, resid: Stream) -> Stream:
        block, taps = self.block, self.taps
        mlp_in = taps("mlp_in", resid.clone()) if taps.edits.touch("mlp_in") else resid
        if (given := taps.constant_at("mlp_out", len(resid))) is not None:
            return given
        return kernels.feed_forward(block.mlp, self.if_pre_norm(block.ln2, mlp_in))

    def _own_copies(self, kind: str, resid: Stream) -> HeadInput:
        copies = self.taps(kind, repeat(resid, "e p model -> e p head model", head=len(self.block.attn.b_Q)))
        # With the heads outermost in memory, their projections need no copy.
        return self.if_pre_norm(self.block.ln1, copies.movedim(2, 0)).movedim(0, 2)

    def if_pre_norm(self, norm: nn.Module, resid: Tensor) -> Tensor:
        return resid if self.block.post_norm else kernels.normalise(norm, resid)

    def _if_post_norm(self, norm: nn.Module, resid: Stream) -> Stream:
        return kernels.normalise(norm, resid) if self.block.post_norm else resid
