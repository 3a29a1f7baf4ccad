"""mechstat.Model: one hooked transformer for every input form, output kind and norm placement."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any, Self

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, Unavailable, require
from mechstat.core.forms import Form, Labelled, Tokens
from mechstat.core.limits import MAX_PARAMETERS
from mechstat.core.outputs import Output, Prediction
from mechstat.core.task import Task, check_declared
from mechstat.subject.decomposition import decompose
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.transformer import lean
from mechstat.transformer.block import Block
from mechstat.transformer.config import Architecture, Initialisation
from mechstat.transformer.embeddings import Layout, LinearEmbed, Prompt, make_embed
from mechstat.transformer.hooked_api import HookedApi
from mechstat.transformer.hooked_config import HOOK_FLAGS, config_fields, to_architecture, to_hooked_config
from mechstat.transformer.initialise import initialise
from mechstat.transformer.layers import PosEmbed, Stream, Unembed, make_norm

Input = Episodes | Prompt | Int[Tensor, "episode position"]


class Model(HookedApi, Subject):
    """A transformer with HookedTransformer's hook names, weight layout and state-dict keys.

    Get one from `mechstat.load`, `mechstat.train` or `Model.from_config`.
    """

    def __init__(self, architecture: Architecture, form: Form, output: Output, task: Task | None = None) -> None:
        super().__init__()
        _check_size(architecture)
        self.task, self.output, self.meta = task, output, {}
        self.embed = make_embed(form, architecture)
        n_ctx = architecture.n_ctx or self.embed.layout(form).n_positions
        self.architecture = architecture = architecture.model_copy(update={"n_ctx": n_ctx})
        self.cfg = to_hooked_config(architecture, form, output)
        self.hook_embed = HookPoint()
        self.pos_embed = PosEmbed(n_ctx, architecture.d_model) if architecture.positions == "learned" else None
        if self.pos_embed is not None:
            self.hook_pos_embed = HookPoint()
        self.blocks = nn.ModuleList(Block(architecture, self.cfg) for _ in range(architecture.n_layers))
        self.ln_final = nn.Identity() if architecture.post_norm else make_norm(architecture)
        self.unembed = Unembed(architecture.d_model, output.width)
        self.run_lean_block = lean.run_block  # a trainer may swap in a compiled version
        self.setup()
        # Nothing here depends on the mode, and TransformerLens 4's tools refuse a model in training mode.
        self.eval()
        if task is not None:
            self.check_fits(task)

    @classmethod
    def from_config(cls, cfg: Any, task: Task, **fields: Any) -> Self:
        """An untrained model for a task.

        Args:
            cfg: A HookedTransformerConfig, a TransformerBridgeConfig or a dict of their fields. Any field
                that would change the computation and that this class can't honour is refused by name.
            fields: Override the config, or say what it can't: `norm_placement`, `label_binding`,
                `positions` and `relative_positions`.
        """
        check_declared(task)
        fields = config_fields(cfg) | fields
        model = cls(to_architecture(fields, task.form, task.output), task.form, task.output, task)
        initialise(model, Initialisation(), fields.get("seed") or 0)
        for flag in HOOK_FLAGS:
            getattr(model, f"set_{flag}")(bool(fields.get(flag)))
        return model.to(fields.get("device") or "cpu")

    @property
    def history(self) -> pd.DataFrame:
        """One row per evaluation during training. Empty for a model that mechstat didn't train."""
        return pd.DataFrame(self.meta.get("history", []))

    def forward(self, inputs: Input, return_type: str | None = "logits") -> Float[Tensor, "episode position out"]:
        """The output at every position, with every hook live. `predict` gives it at the queries."""
        require(return_type in ("logits", None), "This model returns logits. For losses, use mechstat.evaluate.")
        resid = self._embed(self.to_tokens(inputs))
        for block in self.blocks:
            resid = block(resid)
        return self.read_out(resid)

    def to_tokens(self, inputs: Input) -> Prompt | Int[Tensor, "episode position"]:
        """An input for TransformerLens's own tools, whose `.shape` is `(episodes, positions)`."""
        if isinstance(inputs, Prompt) and isinstance(self.embed, LinearEmbed):
            return inputs
        if isinstance(inputs, Tensor) and isinstance(self.embed.form, Tokens):
            tokens = torch.atleast_2d(inputs)
            inputs = Episodes({"tokens": tokens}, tokens)
        if not isinstance(inputs, Episodes):
            raise MechstatError(f"Pass Episodes, as task.sample(n) gives, not {type(inputs).__name__}.")
        form = self._form_of(inputs)
        form.check(inputs.inputs)
        self._check_length(form, "the episodes' ")
        return self.embed.encode(form, inputs.inputs)

    def run(self, episodes: Episodes) -> Prediction:
        tokens = self.to_tokens(episodes)
        return self.resume(self._embed(tokens), 0, self.layout(episodes).queries, self._factors(tokens))

    def resume(self, resid: Stream, layer: int, queries: slice, factors: lean.Factors | None = None) -> Prediction:
        """Run on from the stream entering a layer. A block that nobody watches takes the lean path."""
        if lean.is_hooked(self.ln_final) or lean.is_hooked(self.unembed):
            for block in self.blocks[layer:]:
                resid = block(resid)
            return self.read_out(resid)[:, queries]
        if layer == len(self.blocks):
            resid = resid[:, queries]
        for index in range(layer, len(self.blocks)):
            block = self.blocks[index]
            rows = queries if index == len(self.blocks) - 1 else lean.ALL_ROWS
            if lean.is_hooked(block):
                resid = block(resid)[:, rows]
            else:
                resid = self.run_lean_block(block, resid, rows, factors if index == 0 else None)
        return self.unembed(lean.norm(self.ln_final, resid))

    def read_out(self, resid: Float[Tensor, "episode query d_model"]) -> Prediction:
        return self.unembed(self.ln_final(resid))

    def layout(self, episodes: Episodes) -> Layout:
        return self.embed.layout(self._form_of(episodes))

    def hook_point(self, site: Site) -> nn.Module:
        return self.hook_dict[str(site)]

    def has_hooks(self) -> bool:
        return lean.is_hooked(self)

    def head_weights(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        return getattr(self, name).detach()

    def label_circuit(self) -> tuple[Float[Tensor, "out d_model"], Float[Tensor, "out d_model"]]:
        labels, readouts = self.embed.label_directions().detach(), self.output.centre(self.W_U.detach()).T
        if (len(labels), len(readouts)) == (1, 2) and isinstance(self.embed.form, Labelled):
            readouts = readouts[1:] - readouts[:1]
        if labels.shape != readouts.shape:
            raise Unavailable("This model's outputs are not its input labels or tokens, so no label is copied.")
        return labels, readouts

    def input_directions(self) -> tuple[list[str], Float[Tensor, "feature d_model"]]:
        return self.embed.feature_names(), self.embed.table().detach()

    def contributions(self, episodes: Episodes) -> dict[str, Prediction]:
        return decompose(self, episodes)

    def untrained(self) -> "Model":
        twin = Model(self.architecture, self.embed.form, self.output, self.task)
        settings = Initialisation.parse(self.meta.get("recipe", {}).get("init", {}), "The stored recipe")
        initialise(twin, settings, self.meta.get("seed") or 0)
        return twin.to(self.W_U)

    def check_fits(self, task: Task) -> None:
        check_declared(task)
        dtype = self.W_U.dtype
        require(dtype.itemsize >= 4, f"Rounding in {dtype} would pass for an effect. Call model.float() first.")
        form, ours = task.form, self.embed.form
        if type(task.output) is not type(self.output) or task.output.width != self.output.width:
            raise MechstatError(f"This model's output is {self.output} but {task} needs {task.output}.")
        length = self.embed.length_field
        if type(form) is not type(ours) or replace(form, **{length: getattr(ours, length)}) != ours:
            raise MechstatError(f"This model takes {ours} but {task} gives {form}. Only {length} may differ.")
        self._check_length(form, f"{type(task).__name__} with ")

    def _form_of(self, episodes: Episodes) -> Form:
        sized = episodes.inputs.get(self.embed.length_input)
        if sized is None or sized.ndim < 2:
            return self.embed.form  # whose check says what is wrong
        return replace(self.embed.form, **{self.embed.length_field: sized.shape[1]})

    def _check_length(self, form: Form, whose: str) -> None:
        needed, length = self.embed.layout(form).n_positions, self.embed.length_field
        if self.pos_embed is not None and needed > self.cfg.n_ctx:
            longest = bisect_right(
                range(1, needed),
                self.cfg.n_ctx,
                key=lambda n: self.embed.layout(replace(form, **{length: n})).n_positions,
            )
            raise MechstatError(
                f"This model has {self.cfg.n_ctx} positions but {whose}{length}={getattr(form, length)} needs "
                f"{needed}. Use {length}<={longest}, or train with the longer context."
            )

    def _embed(self, tokens: Prompt | Int[Tensor, "episode position"]) -> Stream:
        resid = self.hook_embed(self.embed(tokens))
        if self.pos_embed is None:
            return resid
        if lean.is_hooked(self.hook_pos_embed) or lean.is_hooked(self.pos_embed):
            return resid + self.hook_pos_embed(self.pos_embed(*tokens.shape))
        return resid + self.W_pos[: tokens.shape[1]]

    def _factors(self, tokens: Prompt | Int[Tensor, "episode position"]) -> lean.Factors | None:
        if not (isinstance(tokens, Prompt) and isinstance(self.embed, LinearEmbed)) or self.has_hooks():
            return None
        table = self.embed.table()
        offset = torch.zeros_like(table[:1]) if self.pos_embed is None else self.W_pos[: tokens.shape[1]]
        return lean.Factors(tokens.features, table, offset)


def _check_size(architecture: Architecture) -> None:
    per_block = 4 * architecture.n_heads * architecture.head_width + 2 * architecture.mlp_width
    size = architecture.d_model * (architecture.n_layers * per_block + (architecture.n_ctx or 0))
    require(
        size <= MAX_PARAMETERS,
        f"This model would have {size:,} parameters, and the limit is {MAX_PARAMETERS:,}. Make it smaller.",
    )
