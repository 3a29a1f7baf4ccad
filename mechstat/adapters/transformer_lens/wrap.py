"""mechstat.wrap: a stock TransformerLens model as the subject of any analysis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mechstat.adapters.transformer_lens import vocabulary
from mechstat.adapters.transformer_lens.backend import HookedBackend
from mechstat.adapters.transformer_lens.encoding import SymbolEncoding
from mechstat.adapters.transformer_lens.vocabulary import SymbolTokens, Token
from mechstat.core.errors import MechstatError, require
from mechstat.core.forms import Tokens
from mechstat.core.task import Task, check_declared
from mechstat.subject.subject import Subject

_SPECIMEN_LENGTH = 4


def wrap(
    model: Any, task: Task, tokens: SymbolTokens | None = None, *, prefix: Sequence[Token] | None = None
) -> "Wrapped":
    """Prepare a HookedTransformer or a TransformerBridge for the analyses. The model is not changed.

    Args:
        task: A task whose inputs are tokens.
        tokens: The model's token, as an id or a string, for each of the task's symbols. Predictions are the
            logits of these tokens. By default symbol i is token i if the vocabularies have one size, and
            otherwise the tokenizer's " A", " B", and so on.
        prefix: Tokens that go before every episode. By default, BOS if the model's tokenizer would add it.
    """
    require(not isinstance(model, Subject), "The analyses take this model as it is. Leave out wrap.")
    parts = ("cfg", "hook_dict", "blocks", "embed", "unembed")
    require(
        isinstance(model, nn.Module) and all(hasattr(model, part) for part in parts),
        "wrap takes a HookedTransformer, or a TransformerBridge with one stack of blocks and an unembedding, "
        f"not this {type(model).__name__}.",
    )
    check_declared(task)
    if not isinstance(task.form, Tokens):
        raise MechstatError(
            f"A TransformerLens model reads tokens, and {type(task).__name__} gives {task.form}. "
            "Use mechstat.Model.from_config for such a task."
        )
    symbols = vocabulary.symbol_ids(model, task.form.vocab, tokens)
    return Wrapped(model, task, symbols, vocabulary.prefix_ids(model, prefix))


class Wrapped(Subject):
    """What `mechstat.wrap` returns."""

    def __init__(self, model: Any, task: Task, symbols: list[int], prefix: list[int]) -> None:
        self.model, self.task, self.symbols, self.prefix = model, task, symbols, prefix
        self.meta = {"name": _name(model), "tokens": symbols, "prefix": prefix}
        self.encoding = encoding = SymbolEncoding(model, task, symbols, prefix)
        self.check_fits(task)
        length = min(_SPECIMEN_LENGTH, task.form.n_queries)
        specimens = encoding.ids((torch.arange(length) + torch.arange(2)[:, None]) % len(symbols))
        self._backend = HookedBackend(model, symbols, vocabulary.output_ids(model, symbols, task.output), specimens)

    def __repr__(self) -> str:
        return f"<{self.meta['name']}, wrapped with tokens={self.symbols} and prefix={self.prefix}>"

    @property
    def backend(self) -> HookedBackend:
        return self._backend

    @property
    def cfg(self) -> Any:
        return self.model.cfg

    def check_fits(self, task: Task) -> None:
        check_declared(task)
        dtype = self.model.W_E.dtype
        require(
            dtype == torch.float32,
            f"The analyses work in float32, and this model is in {dtype}. Load it with dtype=torch.float32.",
        )
        self.encoding.check_fits(task)


def _name(model: Any) -> str:
    name = model.cfg.model_name
    return type(model).__name__ if name in (None, "", "custom", "native") else name
