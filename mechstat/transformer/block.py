"""One transformer block under either norm placement, with every activation behind a hook."""

from typing import Any

from einops import repeat
from torch import nn
from transformer_lens.hook_points import HookPoint

from mechstat.transformer.attention import Attention, HeadInput
from mechstat.transformer.config import Architecture
from mechstat.transformer.layers import MLP, Stream, make_norm


class Block(nn.Module):
    """Under post-LayerNorm, `hook_resid_mid` and `hook_resid_post` are the outputs of `ln1` and `ln2`."""

    # Asked by TransformerLens's cache before it treats `hook_resid_post` as one stream.
    hook_out_is_single_residual_stream = True

    def __init__(self, architecture: Architecture, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg  # shared with the model, whose `set_use_*` methods switch hooks on
        self.post_norm = architecture.post_norm
        self.attn_only = architecture.attn_only
        self.hook_resid_pre = HookPoint()
        self.hook_attn_in = HookPoint()
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()
        self.ln1 = make_norm(architecture)
        self.attn = Attention(architecture)
        self.hook_attn_out = HookPoint()
        if not self.attn_only:
            self.hook_resid_mid = HookPoint()
            self.hook_mlp_in = HookPoint()
            self.ln2 = make_norm(architecture)
            self.mlp = MLP(architecture)
            self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(self, resid: Stream) -> Stream:
        resid = self.hook_resid_pre(resid)
        attn_out = self.attn(*self._attention_inputs(resid), per_head=self.cfg.use_attn_result)
        resid = resid + self.hook_attn_out(attn_out)
        resid = self.ln1(resid) if self.post_norm else resid
        if not self.attn_only:
            resid = self.hook_resid_mid(resid)
            mlp_in = self.hook_mlp_in(resid.clone()) if self.cfg.use_hook_mlp_in else resid
            resid = resid + self.hook_mlp_out(self.mlp(mlp_in if self.post_norm else self.ln2(mlp_in)))
            resid = self.ln2(resid) if self.post_norm else resid
        return self.hook_resid_post(resid)

    def _attention_inputs(self, resid: Stream) -> list[HeadInput]:
        read = (lambda x: x) if self.post_norm else self.ln1
        if self.cfg.use_attn_in or self.cfg.use_split_qkv_input:
            resid = repeat(resid, "e p model -> e p head model", head=self.cfg.n_heads)
        if self.cfg.use_attn_in:
            resid = self.hook_attn_in(resid.clone())
        if self.cfg.use_split_qkv_input:
            hooks = (self.hook_q_input, self.hook_k_input, self.hook_v_input)
            return [read(hook(resid.clone())) for hook in hooks]
        return [read(resid)] * 3
