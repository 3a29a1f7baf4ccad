"""mechstat.wrap: someone else's live model as the subject of the analyses."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mechstat.adapters.function import FunctionBackend, QueryEncoding
from mechstat.adapters.hooked.calling import InputsFunction
from mechstat.adapters.modules.encoding import Answers
from mechstat.adapters.modules.opening import HuggingFaceModel, TokenModule, is_hugging_face, open_module
from mechstat.adapters.modules.site_map import SiteMap
from mechstat.adapters.symbols import SymbolEncoding
from mechstat.adapters.text.backend import TextBackend
from mechstat.adapters.text.encoding import TextEncoding
from mechstat.adapters.token_model import TokenModel
from mechstat.adapters.transformer_lens.export import to_transformer_lens
from mechstat.adapters.transformer_lens.model import LensModel, is_lens_model
from mechstat.adapters.vocabulary import SymbolTokens, Token, TokenIds
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.forms import Tokens
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, check_declared
from mechstat.subject.backend import Backend, Encoding
from mechstat.subject.subject import Subject
from mechstat.transformer.model import Model


def wrap(
    model: Any,
    task: Task,
    tokens: SymbolTokens | None = None,
    *,
    prefix: Sequence[Token] | None = None,
    template: str | None = None,
    tokenizer: Any = None,
    inputs: InputsFunction | None = None,
    answers: Answers = None,
    sites: Mapping[str, str] | None = None,
    n_heads: int | None = None,
) -> "Wrapped":
    """Prepare a live model for the analyses. It is not changed, and what mechstat sees is checked against its output.

    Args:
        model: A HookedTransformer or TransformerBridge, a Hugging Face causal language model, or any torch module.
            A plain function from episodes to predictions gets the analyses of behaviour alone.
        tokens: The model's token, as an id or a string, for each of the task's symbols. Predictions are the
            logits of these tokens. By default symbol i is token i if the vocabularies have one size, and
            otherwise the tokenizer's " A", " B", and so on. With a template, it is the text of each label, by
            default "A", "B", and so on. For a real response, it is a dict from values to their text.
        prefix: Tokens that go before every episode. By default, BOS if the tokenizer has one and a TransformerLens
            config doesn't turn it off. With a template it may be a string, which follows BOS unless it begins with
            one, as a chat template does.
        template: The text of one example for a language model, as in "Input: {x:.1f} Label: {y}\\n".
        tokenizer: By default the model's own, or the one stored under its name.
        inputs: A function from episodes to what a module is called with: a tensor, a tuple or a dict of keywords.
            By default the episodes' tokens, or their inputs by name if `forward` takes those names.
        answers: The positions of the sequence at which a module answers, one per query: an index, a slice or a list.
            If it answers only some queries, such as the last, name only theirs. `predict` has NaN at the others.
        sites: The submodule at each kind of site, as in `{"resid_post": "layers.*", "z": "layers.*.out:input"}`.
            Hugging Face's, nanoGPT's and `nn.TransformerEncoder`'s blocks are found without it.
        n_heads: For the sites `q`, `k`, `v` and `z` in `sites`.
    """
    of_tokens: dict[str, Any] = {"tokens": tokens, "prefix": prefix, "template": template, "tokenizer": tokenizer}
    of_modules: dict[str, Any] = {"inputs": inputs, "answers": answers, "sites": sites, "n_heads": n_heads}
    if isinstance(model, Model) and isinstance(model.encoding.form, Tokens) and tokens is not None:
        wrapped = wrap(to_transformer_lens(model), task, **of_tokens, **of_modules)
        wrapped.meta["notes"] = [*model.meta.get("notes", []), *wrapped.meta.get("notes", [])]
        return wrapped
    require(not isinstance(model, Subject), "The analyses take this model as it is. Leave out wrap.")
    require(callable(model), f"wrap takes a live model, not a {type(model).__name__}. A file opens with mechstat.load.")
    check_declared(task)
    if not isinstance(model, nn.Module):
        _refuse(of_tokens | of_modules, "a plain function")
        name = getattr(model, "__name__", type(model).__name__)
        return Wrapped(model, task, QueryEncoding(task), FunctionBackend(model, task), {"name": name})

    model = _unwrapped(model)
    site_map = SiteMap(sites, n_heads)
    token_model: TokenModel | None = None
    if is_lens_model(model):
        _refuse(of_modules, "a TransformerLens model")
        token_model = LensModel(model, tokenizer)
    elif inputs is None and answers is None:
        if is_hugging_face(model):
            token_model = HuggingFaceModel(model, site_map, tokenizer)
        elif template is not None or (isinstance(task.form, Tokens) and TokenModule.takes(model)):
            token_model = TokenModule(model, site_map, tokenizer)
    if token_model is None:
        _refuse(of_tokens, "a module that is given inputs of your own")
        return Wrapped(
            model, task, *open_module(model, task, site_map, inputs, answers), {"name": type(model).__name__}
        )
    if template is None:
        return _on_symbols(model, token_model, task, tokens, prefix)
    return _on_text(model, token_model, task, TextEncoding(token_model.vocabulary, task, template, tokens, prefix))


class Wrapped(Subject):
    """What `mechstat.wrap` returns."""

    def __init__(self, model: Any, task: Task, encoding: Encoding, backend: Backend, meta: dict[str, Any]) -> None:
        self.model, self.task, self.encoding, self._backend, self.meta = model, task, encoding, backend, meta
        #: For a model that reads tokens: those of the task's symbols or labels, and those before each episode.
        self.symbols, self.prefix = meta.get("tokens"), meta.get("prefix")

    def __repr__(self) -> str:
        how = " and ".join(f"{key}={self.meta[key]!r}" for key in ("template", "tokens", "prefix") if key in self.meta)
        return f"<{self.meta['name']}, wrapped{' with ' * bool(how)}{how}>"

    @property
    def backend(self) -> Backend:
        return self._backend

    def predict(self, episodes: Episodes) -> Prediction:
        prediction, answered = super().predict(episodes), self.layout(episodes).answered
        if answered is not None:
            prediction[:, [query for query in range(prediction.shape[1]) if query not in answered]] = math.nan
        return prediction

    @property
    def cfg(self) -> Any:
        return self.model.cfg

    def to_text(self, episodes: Episodes) -> list[str]:
        """What a language model reads of each episode, after a BOS that stands alone in `prefix`."""
        if not isinstance(self.encoding, TextEncoding):
            raise MechstatError("This model was wrapped without a template, so it reads no text.")
        return self.encoding.texts(episodes)


def _unwrapped(module: nn.Module) -> Any:
    """From inside `torch.compile` and the data-parallel wrappers, which hide its signature and its hooks."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _on_symbols(
    model: Any, token_model: TokenModel, task: Task, tokens: SymbolTokens | None, prefix: Sequence[Token] | None
) -> Wrapped:
    vocabulary = token_model.vocabulary
    if not isinstance(task.form, Tokens):
        remedy = (
            'Write its episodes as text, as in template="Input: {x:.1f} Label: {y}\\n".'
            if vocabulary.tokenizer is not None
            else "To write its episodes as text, give template= and tokenizer=."
        )
        raise MechstatError(f"This model reads tokens, and {type(task).__name__} gives {task.form}. {remedy}")
    symbols = vocabulary.symbol_ids(task.form.vocab, tokens)
    encoding = SymbolEncoding(vocabulary, task, symbols, vocabulary.prefix_ids(prefix))
    encoding.check_fits(task)
    probe = encoding.ids(_varied(len(symbols), task.form.length))
    outputs = vocabulary.output_ids(token_model.n_outputs(probe), symbols, task.output)
    meta = {"name": token_model.name, "tokens": symbols, "prefix": encoding.prefix}
    return Wrapped(model, task, encoding, token_model.backend(symbols, outputs, probe), meta)


def _on_text(model: Any, token_model: TokenModel, task: Task, encoding: TextEncoding) -> Wrapped:
    labels = encoding.label_ids
    probe = torch.tensor(labels)[_varied(len(labels), encoding.n_tokens)]
    require(token_model.n_outputs(probe) > max(labels), "A template needs a model that predicts its own tokens.")
    backend = TextBackend(token_model.backend(labels, labels, probe), encoding.labels)
    require(backend.shape.causal, "A template needs a causal model, and this one's attention is bidirectional.")
    meta = {"name": token_model.name, "template": encoding.template.text, "tokens": labels, "prefix": encoding.prefix}
    return Wrapped(model, task, encoding, backend, meta | {"notes": encoding.notes()})


def _varied(n_symbols: int, length: int) -> TokenIds:
    """Two sequences that differ at every position. Three, where two would make the axes look alike."""
    return (torch.arange(length) + torch.arange(2 + (length == 2))[:, None]) % n_symbols


def _refuse(arguments: Mapping[str, Any], what: str) -> None:
    given = [f"{name}=" for name, value in arguments.items() if value is not None]
    require(not given, f"{', '.join(given)} can't apply to {what}. Leave {'them' if len(given) > 1 else 'it'} out.")
