"""Which of a wrapped model's tokens stand for a task's symbols, and which of its outputs are read."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from string import ascii_uppercase, digits
from typing import Any

from mechstat.core.errors import MechstatError, require
from mechstat.core.outputs import Categorical, Output

Token = int | str
#: One token per symbol: in the symbols' order, or keyed by symbol.
SymbolTokens = Sequence[Token] | Mapping[int, Token]

# Spaced letters come first, since a run of them is text that a tokenizer would itself split this way.
_ALPHABETS = ([f" {letter}" for letter in ascii_uppercase], list(ascii_uppercase), list(digits))


def symbol_ids(model: Any, vocab: int, tokens: SymbolTokens | None) -> list[int]:
    if tokens is None:
        return _default_ids(model, vocab)
    if isinstance(tokens, Mapping):
        require(
            set(tokens) == set(range(vocab)),
            f"tokens= must have the keys 0 to {vocab - 1}, the task's symbols, not {list(tokens)}.",
        )
        tokens = [tokens[symbol] for symbol in range(vocab)]
    ids = _ids(model, tokens, "tokens")
    require(len(ids) == vocab, f"The task has {vocab} symbols but tokens= names {len(ids)}.")
    require(len(set(ids)) == vocab, f"Each symbol needs a token of its own, and tokens= gives the ids {ids}.")
    return ids


def prefix_ids(model: Any, prefix: Sequence[Token] | None) -> list[int]:
    if prefix is not None:
        return _ids(model, prefix, "prefix")
    bos = bos_id(model)
    return [bos] if bos is not None and model.cfg.default_prepend_bos else []


def bos_id(model: Any) -> int | None:
    return getattr(model.tokenizer, "bos_token_id", None)


def output_ids(model: Any, symbols: list[int], output: Output) -> list[int]:
    """The symbols' own logits if the model predicts tokens, or else all of a head made for the task."""
    d_vocab, width = len(model.W_E), model.W_U.shape[1]
    if width == d_vocab and isinstance(output, Categorical) and output.width == len(symbols):
        return symbols
    require(
        width == output.width,
        f"The task's {output} needs a model with {output.width} outputs, and this one has {width}.",
    )
    require(
        width > 1 or model.W_U.any(),
        "This model's one output has zero weights, as enable_compatibility_mode() leaves it by centring the "
        "unembedding. Wrap the model as it was before that call.",
    )
    return list(range(width))


def _default_ids(model: Any, vocab: int) -> list[int]:
    if len(model.W_E) == vocab:
        return list(range(vocab))
    for alphabet in _ALPHABETS if model.tokenizer is not None else ():
        pieces = [_encode(model, text) for text in alphabet[:vocab]]
        ids = [piece[0] for piece in pieces if len(piece) == 1 and piece[0] != model.tokenizer.unk_token_id]
        if len(set(ids)) == vocab:
            return ids
    raise MechstatError(
        f"This model has {len(model.W_E)} tokens and the task has {vocab} symbols. "
        "Say which token stands for each symbol with tokens=[...]."
    )


def _ids(model: Any, tokens: Any, argument: str) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    require(
        isinstance(tokens, Iterable) and not isinstance(tokens, str | set | frozenset),
        f"{argument}= takes a list of token ids or strings, not {tokens!r}.",
    )
    return [_id(model, token) for token in tokens]


def _id(model: Any, token: Token) -> int:
    if isinstance(token, str):
        require(model.tokenizer is not None, f"This model has no tokenizer to read {token!r}. Give token ids.")
        ids, tokenizer = _encode(model, token), model.tokenizer
        require(len(ids) == 1, f"{token!r} is {len(ids)} of this model's tokens. It must be exactly one.")
        known = ids[0] != tokenizer.unk_token_id or token == tokenizer.unk_token
        require(known, f"{token!r} is not in this model's vocabulary.")
        token = ids[0]
    valid = isinstance(token, Integral) and not isinstance(token, bool) and 0 <= token < len(model.W_E)
    require(valid, f"There is no token {token!r}: this model's ids run from 0 to {len(model.W_E) - 1}.")
    return int(token)


def _encode(model: Any, text: str) -> list[int]:
    return model.tokenizer.encode(text, add_special_tokens=False)
