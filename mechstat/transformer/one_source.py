"""Attention's output once a single source has changed, as a correction to the base run's and with no new softmax.

Say that the source had the share `old` of a row's attention and would now have `new`, both of the base run's
total. Then that row's z becomes (z - old v + new v') / (1 - old + new).
"""

from dataclasses import replace

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from mechstat.subject.sites import Stream
from mechstat.transformer.attention import Attention, PerHead
from mechstat.transformer.reach import Sources
from mechstat.transformer.taps import Projections, Taps

# Below this total, the subtraction would lose more than two of float32's digits.
_LEAST_TOTAL = 0.01


class OneSource:
    """For one layer of one base run."""

    def __init__(self, attn: Attention, projections: Projections) -> None:
        q, k, v = projections.unbind(2)
        self._attn, self._q, self._v, self._n_positions = attn, q / attn.attn_scale, v, q.shape[1]
        bias = attn.score_bias(self._n_positions)
        self._bias = q.new_zeros(1, 1, self._n_positions) if bias is None else bias
        scores = einsum(self._q, k, "e dest head d, e source head d -> e head dest source") + self._bias
        self._log_total = scores.logsumexp(-1, keepdim=True)
        self._pattern = (scores - self._log_total).exp()
        self._results = self._written(einsum(self._pattern, v, "e head dest source, e source head d -> e dest head d"))

    def attn_out(self, episodes: slice, sources: Sources, x: Stream, taps: Taps) -> Stream | None:
        """What attention gives on x, the extended sequence as it reads it, or None if that would be imprecise."""
        assert taps.projections is not None and taps.bias is not None
        _, k, v = taps.projections[:, self._n_positions :].unbind(2)
        scores = einsum(self._q[episodes], k, "e dest head d, e patch head d -> e head dest patch")
        new = (scores + self._bias[..., sources.positions] - self._log_total[episodes]).exp()
        old = self._pattern[episodes].index_select(-1, sources.positions)
        total = 1 - old + new
        if not (total.min() > _LEAST_TOTAL and total.max().isfinite()):
            return None
        rescaled = rearrange(1 / total, "e head dest patch -> e dest patch head") @ self._results[episodes]
        shares = rearrange([new / total, -old / total], "which e head dest patch -> e patch dest (which head)")
        values = torch.cat([self._written(v), self._written(self._v[episodes, sources.positions])], 2)
        everywhere = shares @ values
        everywhere += rescaled.transpose(1, 2)
        everywhere += self._attn.b_O
        attn_out = everywhere.flatten(1, 2)[:, sources.reached]

        # A source's own row has a new query too, so it attends afresh.
        if len(afresh := sources.changed_rows):
            taps = replace(taps, rows=torch.as_tensor(taps.rows)[afresh], bias=taps.bias[:, afresh])
            attn_out[:, afresh] = self._attn(x, x, x, per_head=False, taps=taps)
        return attn_out

    def _written(self, z: PerHead) -> Float[Tensor, "episode position head d_model"]:
        return einsum(z, self._attn.W_O, "e p head d, head d model -> e p head model").contiguous()
