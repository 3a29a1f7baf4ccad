"""A wrapped model's final norm and unembedding, computed for a few of its outputs only."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.transformer.layers import Stream
from mechstat.transformer.lean import is_hooked


class Readout:
    """Reads the weights afresh on each call, so it follows a model that is still being trained."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self.model, self.ids = model, ids
        self.norm = getattr(model, "ln_final", None)

    @property
    def W_U(self) -> Float[Tensor, "d_model out"]:
        return self.model.W_U[:, self.ids]

    def __call__(self, resid: Stream) -> Float[Tensor, "episode position out"]:
        normalised = resid if self.norm is None else self.norm(resid)
        if is_hooked(self.model.unembed):
            logits = self.model.unembed(normalised)[..., self.ids]
        else:
            logits = normalised @ self.W_U + self.model.b_U[self.ids]
        cap = self.model.cfg.output_logits_soft_cap
        return cap * (logits / cap).tanh() if cap and cap > 0 else logits

    def of_parts(self, parts: dict[str, Stream]) -> dict[str, Float[Tensor, "episode position out"]]:
        """Each part's term of the output, with the norm held at the scale of their sum."""
        cfg, shift = self.model.cfg, None
        if cfg.normalization_type is not None and self.norm is not None:
            if not (cfg.final_rms or cfg.normalization_type.startswith("RMS")):
                parts = {name: part - part.mean(-1, keepdim=True) for name, part in parts.items()}
            total = torch.stack(list(parts.values())).sum(0)
            factor = (total.square().mean(-1, keepdim=True) + cfg.eps).rsqrt()
            gain, shift = self._norm_weight("w", "weight"), self._norm_weight("b", "bias")
            if gain is not None:
                factor = factor * (gain + 1 if getattr(self.norm, "uses_weight_offset", False) else gain)
            parts = {name: part * factor for name, part in parts.items()}
        terms = {name: part @ self.W_U for name, part in parts.items()}
        constant = self.model.b_U[self.ids] + (0 if shift is None else shift @ self.W_U)
        terms["biases"] = terms.pop("biases") + constant
        return terms

    def _norm_weight(self, *names: str) -> Float[Tensor, " d_model"] | None:
        """By its name in a HookedTransformer or in a bridge."""
        found = (getattr(self.norm, name, None) for name in names)
        return next((weight for weight in found if isinstance(weight, Tensor)), None)
