"""One transformer block, plainly: attention and then an MLP, each of which adds to the residual stream.

Each activation passes through its hook point, which is the user's, and then through the run's edit, if there is one.
"""

from typing import Any

from einops import repeat
from torch import nn
from transformer_lens.hook_points import HookPoint

from mechstat.subject.sites import HEAD_INPUTS, Stream
from mechstat.transformer.attention import HeadInput, make_attention
from mechstat.transformer.config import Architecture
from mechstat.transformer.edits import edits_of
from mechstat.transformer.layers import make_mlp, make_norm
from mechstat.transformer.watched import stock


@stock
class Block(nn.Module):
    """By where its norms stand, it computes one of these:

    pre-LayerNorm     mid = pre + attn(ln1(pre))       post = mid + mlp(ln2(mid))
    post-LayerNorm    mid = ln1(pre + attn(pre))       post = ln2(mid + mlp(mid))
    parallel          post = pre + attn(ln1(pre)) + mlp(ln2(pre))
    """

    # Asked by TransformerLens's cache before it treats `hook_resid_post` as one stream.
    hook_out_is_single_residual_stream = True

    def __init__(self, architecture: Architecture, layer: int, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg  # shared with the model, whose `set_use_*` methods switch hooks on
        self.post_norm = architecture.post_norm
        self.attn_only, self.parallel = architecture.attn_only, architecture.parallel
        self.hook_resid_pre = HookPoint()
        self.hook_attn_in = HookPoint()
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()
        self.ln1 = make_norm(architecture)
        self.attn = make_attention(architecture, layer)
        self.hook_attn_out = HookPoint()
        if not self.attn_only:
            if not self.parallel:
                self.hook_resid_mid = HookPoint()
            self.hook_mlp_in = HookPoint()
            self.ln2 = make_norm(architecture)
            self.mlp = make_mlp(architecture)
            self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(self, resid: Stream) -> Stream:
        edit = edits_of(self)
        resid_pre = edit("resid_pre", self.hook_resid_pre(resid))

        attn_out = self.attn(*self._attention_inputs(resid_pre), per_head=self.cfg.use_attn_result)
        attn_out = edit("attn_out", self.hook_attn_out(attn_out))
        resid = self._if_post_norm(self.ln1, resid_pre + attn_out)

        if not self.attn_only:
            if not self.parallel:
                resid = edit("resid_mid", self.hook_resid_mid(resid))
            mlp_out = self.mlp(self._mlp_input(resid_pre if self.parallel else resid))
            mlp_out = edit("mlp_out", self.hook_mlp_out(mlp_out))
            resid = self._if_post_norm(self.ln2, resid + mlp_out)

        return edit("resid_post", self.hook_resid_post(resid))

    def _if_pre_norm(self, norm: nn.Module, resid: HeadInput) -> HeadInput:
        return resid if self.post_norm else norm(resid)

    def _if_post_norm(self, norm: nn.Module, resid: Stream) -> Stream:
        return norm(resid) if self.post_norm else resid

    def _attention_inputs(self, resid: Stream) -> tuple[HeadInput, HeadInput, HeadInput]:
        """For the queries, the keys and the values. They are one tensor, unless someone would change them apart."""
        edit = edits_of(self)
        are_apart = self.cfg.use_split_qkv_input or edit.touch(*HEAD_INPUTS)
        if are_apart or self.cfg.use_attn_in:
            resid = repeat(resid, "e p model -> e p head model", head=self.cfg.n_heads)
        if self.cfg.use_attn_in:
            resid = self.hook_attn_in(resid.clone())
        if not are_apart:
            x = self._if_pre_norm(self.ln1, resid)
            return x, x, x
        return (
            self._if_pre_norm(self.ln1, edit("q_input", self.hook_q_input(resid.clone()))),
            self._if_pre_norm(self.ln1, edit("k_input", self.hook_k_input(resid.clone()))),
            self._if_pre_norm(self.ln1, edit("v_input", self.hook_v_input(resid.clone()))),
        )

    def _mlp_input(self, resid: Stream) -> Stream:
        """A change to it must not reach the stream, so it is then a copy."""
        edit = edits_of(self)
        if self.cfg.use_hook_mlp_in or edit.touch("mlp_in"):
            resid = edit("mlp_in", self.hook_mlp_in(resid.clone()))
        return self._if_pre_norm(self.ln2, resid)
