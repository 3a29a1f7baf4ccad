"""A wrapped model's weights, where they mean what ours do."""

import math
from typing import Any

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.adapters.hooked.readout import NoReadout, Readout
from mechstat.adapters.hooked.trials import Trials
from mechstat.adapters.temporary import turn
from mechstat.core.errors import Unavailable
from mechstat.subject.sites import Site
from mechstat.subject.weights import Norm, Vector, Weights


class HookedWeights(Weights):
    def __init__(
        self, model: Any, symbols: list[int], outputs: list[int], trials: Trials, readout: Readout | NoReadout
    ) -> None:
        self.model, self._symbols, self._outputs = model, symbols, outputs
        self._trials, self._readout = trials, readout

    def of_heads(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        cfg = self.model.cfg
        if name in ("W_Q", "W_K"):
            self._require_plain_scores()
        weights = getattr(self.model, name, None)
        if weights is None or weights.ndim != 4 or len(weights) != cfg.n_layers:
            raise Unavailable(f"TransformerLens doesn't give this model's {name} for every layer and head.")
        # Neighbouring heads may share their keys and values.
        return weights.detach().repeat_interleave(cfg.n_heads // weights.shape[1], dim=1)

    def attention_bias(self, layer: int) -> Vector | None:
        bias = self.model.blocks[layer].attn.b_O
        return None if bias is None else bias.detach()

    def final_norm(self) -> Norm | None:
        self._require_readout()
        cfg, norm = self.model.cfg, getattr(self.model, "ln_final", None)
        if cfg.normalization_type is None or norm is None:
            return None
        gain, shift = _first_weight(norm, "w", "weight"), _first_weight(norm, "b", "bias")
        # Gemma stores its gains less 1. TransformerLens 3 says so in the config, and 4 in each norm.
        if gain is not None and getattr(norm, "uses_weight_offset", getattr(cfg, "rmsnorm_uses_offset", False)):
            gain = gain + 1
        is_rms = cfg.final_rms or cfg.normalization_type.startswith("RMS")
        return Norm(norm, cfg.eps, gain, shift, centres=not is_rms)

    def unembedding(self) -> tuple[Float[Tensor, "d_model out"], Float[Tensor, " out"]]:
        self._require_readout()
        return self.model.W_U[:, self._outputs].detach(), self.model.b_U[self._outputs].detach()

    def output_cap(self) -> float | None:
        return output_cap_of(self.model)

    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        directions = self.model.W_E[self._symbols].detach()
        if directions.shape[1] != self.model.cfg.d_model:
            raise Unavailable("This model's embedding doesn't write straight into the residual stream.")
        return [f"token {symbol}" for symbol in range(len(self._symbols))], directions

    def label_directions(self) -> Float[Tensor, "label d_model"]:
        return self.input_directions()[1]

    def _require_readout(self) -> None:
        if isinstance(self._readout, NoReadout):
            raise Unavailable(f"{self._readout.reason} Patching and ablation still work.")

    def _require_plain_scores(self) -> None:
        cfg, problem = self.model.cfg, "this model's attention scores are not W_Q W_K^T / sqrt(d_head)."
        if reason := _unusual_scores(cfg):
            raise Unavailable(f"With {reason}, {problem}")
        # A bridge's config may not tell: GPT-Neo's claims a scale that the model doesn't apply.
        with turn(self.model):
            for layer in range(cfg.n_layers):
                if not _scores_are_plain(self._trials, layer):
                    raise Unavailable(f"In layer {layer}, {problem}")


def output_cap_of(model: Any) -> float | None:
    cap = model.cfg.output_logits_soft_cap
    return cap if cap and cap > 0 else None


def _scores_are_plain(trials: Trials, layer: int) -> bool:
    """Whether attention is the softmax of q k / sqrt(d_head), plus at most a bias that depends on position."""
    # One pass each, since models differ in the order in which they compute these.
    q, k, pattern = (trials.read(Site(kind, layer), {})[:2] for kind in ("q", "k", "pattern"))
    scores = einsum(q, k, "e dest head d, e source head d -> e head dest source") / math.sqrt(q.shape[-1])
    # The bias cancels between the two episodes, and the softmax's normaliser along each row.
    unexplained = (pattern.log() - scores).diff(dim=0)[0].where((pattern > 1e-20).all(0), math.nan)
    error = (unexplained - unexplained.nanmean(-1, keepdim=True)).nan_to_num().abs().max()
    return bool(error <= 1e-5 + 1e-4 * scores.abs().max())


def _first_weight(norm: Any, *names: str) -> Vector | None:
    """By its name in a HookedTransformer or in a bridge."""
    found = (getattr(norm, name, None) for name in names)
    return next((weight.detach() for weight in found if isinstance(weight, Tensor)), None)


def _unusual_scores(cfg: Any) -> str | None:
    """The config field, if any, by which attention scores depend on more than the two projections."""
    usual: dict[str, tuple[Any, ...]] = {
        "positional_embedding_type": ("standard", "shortformer", "alibi"),
        "use_attn_scale": (True,),
        "attn_scale": (-1.0, math.sqrt(cfg.d_head)),
        "scale_attn_by_inverse_layer_idx": (False,),
        "use_qk_norm": (False,),
    }
    found = {name: getattr(cfg, name, values[0]) for name, values in usual.items()}
    return next((f"{name}={value!r}" for name, value in found.items() if value not in usual[name]), None)
