"""A HookedTransformer or a TransformerBridge, as `wrap` needs to know it."""

from functools import partial
from typing import Any

from mechstat.adapters.hooked.live import LiveBackend
from mechstat.adapters.token_model import TokenModel, shortened
from mechstat.adapters.transformer_lens.view import view_of_lens_model
from mechstat.adapters.vocabulary import TokenIds, Vocabulary
from mechstat.core.errors import require


def is_lens_model(model: Any) -> bool:
    return hasattr(model, "cfg") and hasattr(model, "hook_dict")


class LensModel(TokenModel):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        require(
            all(hasattr(model, part) for part in ("blocks", "embed", "unembed")),
            "wrap takes a HookedTransformer, or a TransformerBridge with one stack of blocks and an unembedding, "
            f"not this {type(model).__name__}.",
        )
        self._model, cfg = model, model.cfg
        self.name = type(model).__name__ if cfg.model_name in (None, "", "custom", "native") else cfg.model_name
        tokenizer = model.tokenizer if tokenizer is None else tokenizer
        self.vocabulary = Vocabulary(len(model.W_E), cfg.n_ctx, tokenizer, bool(cfg.default_prepend_bos))

    def n_outputs(self, probe: TokenIds) -> int:
        W_U = self._model.W_U
        require(
            W_U.shape[1] > 1 or W_U.any(),
            "This model's one output has zero weights, as enable_compatibility_mode() leaves it by centring the "
            "unembedding. Wrap the model as it was before that call.",
        )
        return W_U.shape[1]

    def backend(self, symbols: list[int], outputs: list[int], probe: TokenIds) -> LiveBackend:
        look = partial(view_of_lens_model, self._model, symbols, outputs)
        return LiveBackend(self._model, look, lambda weight: shortened(probe))
