"""What a model computes and how its weights start. Fields shared with TransformerLens keep its names."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mechstat.core.settings import Settings


class Architecture(Settings):
    n_layers: PositiveInt = 2
    d_model: PositiveInt = 64
    n_heads: PositiveInt = 4
    #: Defaults to d_model / n_heads.
    d_head: PositiveInt | None = None
    #: Defaults to 4 d_model.
    d_mlp: PositiveInt | None = None
    #: The number of learned positions. Defaults to what the task needs.
    n_ctx: PositiveInt | None = None
    act_fn: Literal["relu", "gelu", "gelu_new", "silu"] = "gelu"
    #: "RMS" is RMSNorm, which neither centres nor has a bias. "LNPre" and "RMSPre" have no weights.
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre", "none"] = "LN"
    eps: PositiveFloat = 1e-5
    attention_dir: Literal["causal", "bidirectional"] = "causal"
    #: "linear" takes a head's scores themselves as its pattern, with no softmax and no other normalisation.
    attention_type: Literal["softmax", "linear"] = "softmax"
    attn_only: bool = False
    #: "pre" normalises what each layer reads, and the final stream. "post" normalises the stream after each
    #: layer, and has no final norm.
    norm_placement: Literal["pre", "post"] = "pre"
    #: How a labelled example enters: one token holding x plus its label, two tokens, or without the label.
    #: A point and its real response take two tokens, unless they are "joined" in one. The last point then stands
    #: alone, and only its query is answered.
    label_binding: Literal["summed", "interleaved", "joined", "none"] = "summed"
    #: Whether a learned vector per absolute position is added to the embedding.
    positions: Literal["learned", "none"] = "learned"
    #: If positive, each head learns a score bias per distance, and longer distances share the last one. It is added
    #: after any cap, and is `RELATIVE_BIAS_GAIN` times the stored weight.
    relative_positions: NonNegativeInt = 0
    #: "rotary" turns queries and keys by their positions, and makes "none" the default of `positions`.
    positional_embedding_type: Literal["standard", "rotary"] = "standard"
    #: How many of a head's coordinates are turned. Defaults to all.
    rotary_dim: PositiveInt | None = None
    rotary_base: PositiveFloat = 10_000.0
    rotary_adjacent_pairs: bool = False
    #: If set, a position sees only this many sources, itself included.
    window_size: PositiveInt | None = None
    #: Which layers have that window. Defaults to all.
    attn_types: tuple[Literal["global", "local"], ...] | None = None
    #: If set, neighbouring heads share their keys and values, in this many groups.
    n_key_value_heads: PositiveInt | None = None
    #: What q · k is divided by. Defaults to √d_head.
    attn_scale: PositiveFloat | None = None
    #: Whether layer L divides it by L + 1 as well.
    scale_attn_by_inverse_layer_idx: bool = False
    #: With a cap c, a score or an output x becomes c tanh(x / c).
    attn_scores_soft_cap: PositiveFloat | None = None
    output_logits_soft_cap: PositiveFloat | None = None
    #: Whether the MLP multiplies its activations by a second linear map of its input.
    gated_mlp: bool = False
    #: Whether a layer's MLP reads the stream beside its attention, and not after it.
    parallel_attn_mlp: bool = False
    #: If set, only this many layers have weights of their own, and they repeat in turn.
    n_distinct_layers: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _rotary_takes_the_place_of_learned_positions(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and str(values.get("positional_embedding_type")).lower() == "rotary":
            return {"positions": "none", **values}
        return values

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if problems := list(self._problems()):
            raise ValueError("; ".join(problems))
        return self

    def _problems(self) -> Iterator[str]:
        if self.d_head is None and self.d_model % self.n_heads:
            yield f"n_heads={self.n_heads} must divide d_model={self.d_model}, or set d_head"
        if self.n_heads % (self.n_key_value_heads or 1):
            yield f"n_key_value_heads={self.n_key_value_heads} must divide n_heads={self.n_heads}"
        if self.n_layers % (self.n_distinct_layers or 1):
            yield f"n_distinct_layers={self.n_distinct_layers} must divide n_layers={self.n_layers}"
        if self.parallel_attn_mlp and self.post_norm:
            yield 'parallel_attn_mlp needs norm_placement="pre"'

        if self.positional_embedding_type != "rotary":
            details = ("rotary_dim", "rotary_base", "rotary_adjacent_pairs")
            for name in (name for name in details if getattr(self, name) != Architecture.model_fields[name].default):
                yield f'{name} needs positional_embedding_type="rotary"'
        elif self.rotary_width % 2 or self.rotary_width > self.head_width:
            yield f"rotary_dim={self.rotary_width} must be even, and at most d_head={self.head_width}"

        if self.window_size and self.attention_dir != "causal":
            yield 'window_size needs attention_dir="causal"'
        if self.attn_types is not None and not (self.window_size and len(self.attn_types) == self.n_layers):
            yield f"attn_types needs a window_size, and an entry for each of the {self.n_layers} layers"

    def window_of(self, layer: int) -> int | None:
        return self.window_size if self.attn_types is None or self.attn_types[layer] == "local" else None

    def attn_scale_of(self, layer: int) -> float:
        scale = self.attn_scale or math.sqrt(self.head_width)
        return scale * (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    @property
    def rotary_width(self) -> int:
        return self.rotary_dim or self.head_width

    @property
    def parallel(self) -> bool:
        return self.parallel_attn_mlp and not self.attn_only

    @property
    def head_width(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    @property
    def mlp_width(self) -> int:
        return 0 if self.attn_only else self.d_mlp or 4 * self.d_model

    @property
    def post_norm(self) -> bool:
        """Whether norms rescale the stream itself, so that it is no plain sum of the layers' outputs."""
        return self.norm_placement == "post" and self.normalization_type != "none"


class Initialisation(Settings):
    """Changes to torch's defaults for a transformer encoder and its linear layers."""

    #: Multiplies the input projections or the token embedding.
    input_scale: PositiveFloat = 1.0
    position_std: NonNegativeFloat = 0.02
    #: Start the query's projection as a copy of the context's.
    copy_query: bool = False
    #: Start all blocks as copies of one, as `torch.nn.TransformerEncoder` does.
    copy_blocks: bool = False
