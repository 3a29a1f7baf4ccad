"""mechstat.wrap: a stock TransformerLens model as the subject of any analysis."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechstat.adapters.transformer_lens import vocabulary
from mechstat.adapters.transformer_lens.readout import Readout
from mechstat.adapters.transformer_lens.runner import Guest, TokenIds
from mechstat.adapters.transformer_lens.temporary import all_modules, roots, without_hooks
from mechstat.adapters.transformer_lens.vocabulary import SymbolTokens, Token
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, Unavailable, require
from mechstat.core.forms import Tokens
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task, check_declared
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.transformer.embeddings import Layout
from mechstat.transformer.lean import is_hooked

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
        self.model, self.task, self.output = model, task, task.output
        self.symbols, self.prefix = symbols, prefix
        self.meta = {"name": _name(model), "tokens": symbols, "prefix": prefix}
        self.check_fits(task)
        self._readout = Readout(model, vocabulary.output_ids(model, symbols, task.output))
        length = min(_SPECIMEN_LENGTH, task.form.n_queries)
        self._guest = Guest(model, self._ids((torch.arange(length) + torch.arange(2)[:, None]) % len(symbols)))
        # Analyses hook these stand-ins, which are wired to the model only for the length of a pass.
        self._relays: dict[Site, nn.Module] = defaultdict(nn.Identity)
        self._readout_matches = self._test_readout()

    def __repr__(self) -> str:
        return f"<{self.meta['name']}, wrapped with tokens={self.symbols} and prefix={self.prefix}>"

    @property
    def cfg(self) -> Any:
        """A copy of the model's config, with its present device and the number of logits that we compute."""
        cfg = copy.copy(self.model.cfg)
        cfg.device = str(self._guest.device)
        if self._can_read_out and not is_hooked(self.model.unembed):
            cfg.d_vocab_out = self.output.width
        return cfg

    def check_fits(self, task: Task) -> None:
        check_declared(task)
        form, dtype = task.form, self.model.W_E.dtype
        require(
            dtype == torch.float32,
            f"The analyses work in float32, and this model is in {dtype}. Load it with dtype=torch.float32.",
        )
        require(
            isinstance(form, Tokens) and form.vocab == len(self.symbols) and task.output == self.output,
            f"This model was wrapped for {len(self.symbols)} symbols and {self.output}, but {task} has {form} "
            f"and {task.output}. Wrap it again for that task.",
        )
        self._check_length(form.n_queries)

    def to_tokens(self, episodes: Episodes) -> TokenIds:
        """The episodes as the model's own token ids, prefix included."""
        self._form_of(episodes).check(episodes.inputs)
        return self._ids(episodes.inputs["tokens"]).to(self._guest.device)

    def layout(self, episodes: Episodes) -> Layout:
        start, bos = len(self.prefix), vocabulary.bos_id(self.model)
        labels = ["BOS"] if self.prefix == [bos] else [f"prefix{i}" for i in range(start)]
        labels += [f"t{t}" for t in range(self._form_of(episodes).length)]
        return Layout.of(labels, slice(start, None), prefix=range(start))

    def run(self, episodes: Episodes) -> Prediction:
        tokens, queries = self.to_tokens(episodes), slice(len(self.prefix), None)
        edited: list[Site] = []

        def relay(site: Site, activation: Tensor) -> Tensor:
            result = self._relays[site](activation)
            if result is not activation:
                edited.append(site)
            return result

        edits = {site: partial(relay, site) for site, point in self._relays.items() if is_hooked(point)}
        if self._can_read_out:
            prediction = self.read_out(self._guest.final_stream(tokens, edits)[:, queries])
        else:
            prediction = self._guest.logits(tokens, edits)[:, queries, self._readout.ids]
        for site in edited:
            self._guest.require_live(site)
        return prediction

    def read_out(self, resid: Float[Tensor, "episode query d_model"]) -> Prediction:
        self._require_readout()
        # Padding keeps each query at its own position, for hooks on the final norm or the unembedding.
        start = len(self.prefix)
        return self._readout(F.pad(resid, (0, 0, start, 0)))[:, start:]

    def site_kinds(self) -> list[str]:
        parallel = self.model.cfg.parallel_attn_mlp
        return [kind for kind in super().site_kinds() if not (parallel and kind == "resid_mid")]

    def hook_point(self, site: Site) -> nn.Module:
        return self._relays[site]

    def has_hooks(self) -> bool:
        # A bridge has torch hooks of its own, but none on its hook points.
        points = (module for module in all_modules(self.model) if isinstance(module, HookPoint))
        return any(map(is_hooked, (*points, *self._relays.values())))

    def head_weights(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        cfg = self.model.cfg
        if name in ("W_Q", "W_K"):
            self._require_plain_scores()
        weights = getattr(self.model, name, None)
        if weights is None or weights.ndim != 4 or len(weights) != cfg.n_layers:
            raise Unavailable(f"TransformerLens doesn't give this model's {name} for every layer and head.")
        # Neighbouring heads may share their keys and values.
        return weights.detach().repeat_interleave(cfg.n_heads // weights.shape[1], dim=1)

    def label_circuit(self) -> tuple[Float[Tensor, "out d_model"], Float[Tensor, "out d_model"]]:
        self._require_readout()
        labels, readouts = self.input_directions()[1], self.output.centre(self._readout.W_U.detach()).T
        if labels.shape != readouts.shape:
            raise Unavailable("This model's outputs are not its input tokens, so no token is copied.")
        return labels, readouts

    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        directions = self.model.W_E[self.symbols].detach()
        if directions.shape[1] != self.model.cfg.d_model:
            raise Unavailable("This model's embedding doesn't write straight into the residual stream.")
        return [f"token {symbol}" for symbol in range(len(self.symbols))], directions

    def contributions(self, episodes: Episodes) -> dict[str, Prediction]:
        self._require_readout()
        layers, queries = range(self.model.cfg.n_layers), self.layout(episodes).queries
        kinds = [kind for kind in ("z", "mlp_out") if kind in self.site_kinds()]
        _, captured = self.capture(episodes, [Site("resid_pre", 0), *(Site(k, i) for i in layers for k in kinds)])
        written = {site: activation[:, queries] for site, activation in captured.items()}
        embedding = written[Site("resid_pre", 0)]
        parts = {"embedding": embedding, "biases": torch.zeros_like(embedding)}
        for layer, W_O in zip(layers, self.head_weights("W_O"), strict=True):
            heads = einsum(written[Site("z", layer)], W_O, "e query head d, head d model -> head e query model")
            parts |= {f"L{layer}H{head}": result for head, result in enumerate(heads)}
            if (b_O := self.model.blocks[layer].attn.b_O) is not None:
                parts["biases"] = parts["biases"] + b_O
            if "mlp_out" in kinds:
                parts[f"L{layer} MLP"] = written[Site("mlp_out", layer)]
        return self._readout.of_parts(parts)

    @property
    def _can_read_out(self) -> bool:
        # A torch hook on the model as a whole needs the whole output, and may change it.
        return self._readout_matches and not any(root._forward_hooks for root in roots(self.model))

    def _require_readout(self) -> None:
        if not self._can_read_out:
            raise Unavailable(
                "This model's output is not just its final norm and unembedding applied to the last residual "
                "stream, so a stream can't be read as a prediction. Patching and ablation still work."
            )

    def _require_plain_scores(self) -> None:
        cfg, problem = self.model.cfg, "this model's attention scores are not W_Q W_K^T / sqrt(d_head)."
        if reason := _unusual_scores(cfg):
            raise Unavailable(f"With {reason}, {problem}")
        # A bridge's config may not tell: GPT-Neo's claims a scale that the model doesn't apply.
        for layer in range(cfg.n_layers):
            if not self._guest.scores_are_plain(layer):
                raise Unavailable(f"In layer {layer}, {problem}")

    @torch.no_grad()
    def _test_readout(self) -> bool:
        guest = self._guest
        with without_hooks(self.model):
            logits = guest.logits(guest.specimens, {})[..., self._readout.ids]
            require(logits.isfinite().all(), "The model's output holds NaN or infinite values.")
            if len(self.model.W_U) != self.model.cfg.d_model:
                return False
            reading = self._readout(guest.final_stream(guest.specimens, {}))
        return bool((reading - logits).abs().max() <= 1e-5 * logits.abs().max())

    def _ids(self, symbols: Tensor) -> TokenIds:
        prefix = torch.tensor(self.prefix, dtype=torch.long).expand(len(symbols), -1)
        return torch.cat([prefix, torch.tensor(self.symbols)[symbols.long().cpu()]], 1)

    def _form_of(self, episodes: Episodes) -> Tokens:
        tokens = episodes.inputs.get("tokens")
        if tokens is None or tokens.ndim != 2:
            raise MechstatError("This model needs episodes whose input 'tokens' is [episode, position].")
        self._check_length(tokens.shape[1])
        return Tokens(len(self.symbols), tokens.shape[1])

    def _check_length(self, length: int) -> None:
        n_ctx, start = self.model.cfg.n_ctx, len(self.prefix)
        require(
            start + length <= n_ctx,
            f"This model has {n_ctx} positions but length={length} needs {start + length}. "
            f"Use length<={n_ctx - start}.",
        )


def _name(model: Any) -> str:
    name = model.cfg.model_name
    return type(model).__name__ if name in (None, "", "custom", "native") else name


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
