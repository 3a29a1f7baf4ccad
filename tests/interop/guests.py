"""Tiny Hugging Face models with random weights, behind a TransformerBridge."""

import torch
from einops import rearrange
from interop.kit import MARKOV, SIZES, scrambled
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM

import mechstat

_SIZES = {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "max_position_embeddings": 6}


def hugging_face(family, **fields):
    """In training mode, as a newly built model is, so GPT-2's dropout is on."""
    fields = _SIZES | {"vocab_size": 3, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | fields
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **fields)
        return scrambled(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def bridge(module):
    return build_bridge_from_module(module, type(module).__name__, hf_config=module.config)


def gpt2_as_ours(gpt2):
    """The same weights in a mechstat.Model, moved without TransformerLens's help."""
    theirs = {name.removeprefix("transformer."): weight.clone() for name, weight in gpt2.state_dict().items()}
    ours = {"embed.W_E": theirs["wte.weight"], "pos_embed.W_pos": theirs["wpe.weight"]}
    ours |= {"ln_final.w": theirs["ln_f.weight"], "ln_final.b": theirs["ln_f.bias"]}
    ours |= {"unembed.W_U": theirs["lm_head.weight"].T, "unembed.b_U": torch.zeros(3)}
    layers = {"ln_1": "ln1.{w}", "ln_2": "ln2.{w}", "mlp.c_fc": "mlp.{W}_in", "mlp.c_proj": "mlp.{W}_out"}
    for layer in range(2):
        old, new = f"h.{layer}.", f"blocks.{layer}."
        for name, pattern in layers.items():
            ours[new + pattern.format(w="w", W="W")] = theirs[f"{old}{name}.weight"]
            ours[new + pattern.format(w="b", W="b")] = theirs[f"{old}{name}.bias"]
        weights = rearrange(theirs[old + "attn.c_attn.weight"], "model (qkv head d) -> qkv head model d", qkv=3, head=2)
        biases = theirs[old + "attn.c_attn.bias"].view(3, 2, 4)
        for name, weight, bias in zip("QKV", weights, biases, strict=True):
            ours |= {f"{new}attn.W_{name}": weight, f"{new}attn.b_{name}": bias}
        ours[new + "attn.W_O"] = theirs[old + "attn.c_proj.weight"].view(2, 4, 8)
        ours[new + "attn.b_O"] = theirs[old + "attn.c_proj.bias"]
    model = mechstat.Model.from_config(SIZES, MARKOV, act_fn="gelu_new")
    model.load_state_dict(ours)
    return model
