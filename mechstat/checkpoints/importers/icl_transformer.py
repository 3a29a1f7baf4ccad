"""The checkpoints of Chaudhry and Gadkari: a `torch.nn.TransformerEncoder` between linear layers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from einops import rearrange
from torch import Tensor

from mechstat.checkpoints.folder import set_weights
from mechstat.core.errors import MechstatError, choose, require
from mechstat.core.forms import Labelled
from mechstat.core.outputs import Binary
from mechstat.transformer.config import Architecture
from mechstat.transformer.model import Model

# What each of their classes changes in the forward pass. The rest differ in training or data alone.
_CLASSES: dict[str, dict[str, str]] = {
    "ICLTransformer": {},
    "ICLTransformerFrozenAttention": {},
    "ICLTransformerFrozenPos": {},
    "ICLTransformerFrozenQK": {},
    "ICLTransformerInterleavedEmbeddings": {"label_binding": "interleaved"},
    "ICLTransformerNoLabels": {"label_binding": "none"},
    "ICLTransformerNoPos": {"positions": "none"},
    "ICLTransformerNoisyLabels": {},
    "ICLTransformerShuffledContext": {},
    "ICLTransformerShuffledLabels": {},
}
_KWARGS = ("d_in", "n_ctx", "d_model", "n_layers", "n_heads", "noise_p")

_LINEAR_LAYERS = {"x_proj": "x", "x_embed": "x", "y_proj": "y", "query_proj": "query"}


def recognises(contents: Mapping[str, Any]) -> bool:
    return {"model_class", "model_kwargs", "best_state_dict"} <= contents.keys()


def convert(contents: Mapping[str, Any], path: Path) -> Model:
    variant = _CLASSES[choose(f"model class in {path}", contents["model_class"], _CLASSES)]
    try:
        kwargs, theirs = contents["model_kwargs"], dict(contents["best_state_dict"])
        for name in kwargs:
            choose(f"model argument in {path}", name, _KWARGS)
        positions = theirs.pop("pos_emb" if "pos_emb" in theirs else "pos_embed")[0]
        fields = {name: kwargs[name] for name in ("d_model", "n_layers", "n_heads")} | {
            "d_mlp": len(theirs["transformer.layers.0.linear1.bias"]),
            "n_ctx": len(positions),
            "attention_dir": "bidirectional",
            "norm_placement": "post",
        }
        architecture = Architecture.parse(fields | variant, f"The model in {path}")
        model = Model(architecture, Labelled(kwargs["d_in"], kwargs["n_ctx"]), Binary())
        ours = _take_ends(theirs) | ({} if model.pos_embed is None else {"pos_embed.W_pos": positions})
        for layer in range(architecture.n_layers):
            ours |= _take_block(theirs, layer, architecture.n_heads)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise MechstatError(f"{path} is not laid out like the authors' checkpoints: {error!r}.") from error
    require(not theirs, f"{path} has weights that mechstat doesn't know: {', '.join(list(theirs)[:4])}.")
    set_weights(model, ours, path)
    # Their training script has no other kind of targets.
    model.meta = {"variant": contents["model_class"], "targets": "sampled"}
    model.meta |= {"seed": contents["seed"]} if isinstance(contents.get("seed"), int) else {}
    return model


def _take_ends(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {"unembed.W_U": theirs.pop("head.weight").T, "unembed.b_U": theirs.pop("head.bias")}
    for layer, name in _LINEAR_LAYERS.items():
        if f"{layer}.weight" in theirs:
            ours[f"embed.W_{name}"] = theirs.pop(f"{layer}.weight").T
            ours[f"embed.b_{name}"] = theirs.pop(f"{layer}.bias")
    if "y_embed.weight" in theirs:
        ours["embed.W_label"] = theirs.pop("y_embed.weight")
    return ours


def _take_block(theirs: dict[str, Tensor], layer: int, n_heads: int) -> dict[str, Tensor]:
    def take(name: str) -> Tensor:
        return theirs.pop(f"transformer.layers.{layer}.{name}")

    weights = rearrange(take("self_attn.in_proj_weight"), "(qkv head d) model -> qkv head model d", qkv=3, head=n_heads)
    biases = rearrange(take("self_attn.in_proj_bias"), "(qkv head d) -> qkv head d", qkv=3, head=n_heads)
    ours = {
        **{f"attn.W_{name}": weight for name, weight in zip("QKV", weights, strict=True)},
        **{f"attn.b_{name}": bias for name, bias in zip("QKV", biases, strict=True)},
        "attn.W_O": rearrange(take("self_attn.out_proj.weight"), "model (head d) -> head d model", head=n_heads),
        "attn.b_O": take("self_attn.out_proj.bias"),
        "mlp.W_in": take("linear1.weight").T,
        "mlp.b_in": take("linear1.bias"),
        "mlp.W_out": take("linear2.weight").T,
        "mlp.b_out": take("linear2.bias"),
        **{f"ln{i}.w": take(f"norm{i}.weight") for i in (1, 2)},
        **{f"ln{i}.b": take(f"norm{i}.bias") for i in (1, 2)},
    }
    return {f"blocks.{layer}.{name}": weight for name, weight in ours.items()}
