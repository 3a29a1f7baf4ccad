"""Each foreign layout, saved as its own library saves it, computes the same once loaded."""

import re

import pytest
import safetensors.torch
import torch
import yaml
from interop.kit import only_version_4, tiny
from others import MARKOV, REGRESSION, Garg, NanoGpt, built, gpt2, min_gpt, own_output
from transformers import AutoConfig, AutoModelForCausalLM

import mechstat
from mechstat import MechstatError

HEADS = {"n_heads": 2}


def hugging_face(folder, **fields):
    module = gpt2(**fields)
    module.save_pretrained(folder)
    return module, MARKOV, mechstat.load(folder)


def garg(folder):
    module = built(Garg)
    torch.save({"model_state_dict": module.state_dict(), "train_step": 7}, folder / "state.pt")
    sizes = {"family": "gpt2", "n_dims": 3, "n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 4}
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": sizes, "training": {"learning_rate": 1e-4}}))
    return module, REGRESSION, mechstat.load(folder / "state.pt")


def nano_gpt(folder, **options):
    module, sizes = built(NanoGpt, **options), {"n_layer": 2, "n_head": 2, "n_embd": 8, "block_size": 8, "dropout": 0.1}
    weights = {f"_orig_mod.{name}": weight for name, weight in module.state_dict().items()}
    # After resuming, `config` has the script's default sizes.
    contents = {"model": weights, "model_args": sizes, "iter_num": 7, "config": sizes | {"n_head": 4}}
    torch.save(contents, folder / "ckpt.pt")
    return module, MARKOV, mechstat.load(folder)


def bare(module, folder, config=HEADS):
    torch.save(module.state_dict(), folder / "model.pt")
    return module, MARKOV, mechstat.load(folder / "model.pt", config=config)


def bridge(folder, **fields):
    ours = tiny(**fields)
    module = mechstat.to_transformer_lens(ours)
    return bare(module, folder, HEADS | {"act_fn": "gelu"} | fields)


LAYOUTS = {
    "hugging face": hugging_face,
    "garg": garg,
    "nanoGPT": nano_gpt,
    "minGPT": lambda folder: bare(min_gpt(), folder),
    "bridge": bridge,
}
VARIANTS = {
    "hugging face, relu": lambda folder: hugging_face(folder, activation_function="relu", n_inner=5),
    "hugging face, untied": lambda folder: hugging_face(folder, tie_word_embeddings=False, layer_norm_epsilon=0.1),
    "hugging face, state dict": lambda folder: bare(gpt2(), folder),
    "hugging face, config object": lambda folder: bare(m := gpt2(activation_function="gelu"), folder, m.config),
    "nanoGPT, no biases": lambda folder: nano_gpt(folder, bias=False),
    "nanoGPT, untied with masks": lambda folder: nano_gpt(folder, tied=False, keeps_mask=True),
    "nanoGPT, state dict": lambda folder: bare(built(NanoGpt, bias=False), folder),
    "bridge, attention only": lambda folder: bridge(folder, attn_only=True),
    "bridge, folded": lambda folder: bridge(folder, normalization_type="LNPre"),
}


def assert_same(module, task, model):
    episodes = task.sample(16)
    with torch.no_grad():
        expected = module(episodes.inputs["tokens"]) if hasattr(module, "cfg") else own_output(module, episodes)
    torch.testing.assert_close(model.predict(episodes), expected, atol=1e-5, rtol=0)


@pytest.mark.compat
@pytest.mark.parametrize("name", LAYOUTS | VARIANTS)
def test_a_layout_computes_the_same_once_loaded(name, tmp_path):
    assert_same(*(LAYOUTS | VARIANTS)[name](tmp_path))


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_loaded_model_goes_through_the_analyses_and_can_be_saved(name, tmp_path):
    module, task, model = LAYOUTS[name](tmp_path)
    assert mechstat.logit_lens(model, task, "model", n=8).table.query("metric == 'distance'").value.iloc[-1] < 1e-9
    whole = [mechstat.Component("resid_pre", 1)]
    assert mechstat.patch(model, task, together=whole, n=8).value("recovered") == pytest.approx(1, abs=1e-4)
    assert len(mechstat.explain(model, task, max_terms=1, n=8).data["heads"]) == 4
    assert len(mechstat.find_circuit(model, task, method="attribution", n=8).data["circuit"])
    assert "logit_lens" in mechstat.report(model, task, tmp_path / "report.html", n=8).read_text()
    assert_same(module, task, mechstat.load(mechstat.save(model, tmp_path / "ours")))


def test_what_the_layout_implies_and_what_was_ignored_are_recorded(tmp_path):
    assert nano_gpt(tmp_path)[2].meta["assumed"] == {"act_fn": "gelu", "eps": 1e-5}
    assert bare(min_gpt(), tmp_path)[2].meta["assumed"]["act_fn"] == "gelu_new"
    meta = garg(tmp_path)[2].meta
    assert meta["step"] == 7
    assert "training.learning_rate" in meta["ignored_config"]


def test_the_reference_file_of_garg_et_al_opens(reference):
    model = mechstat.load(reference / "garg")
    stored = torch.load(reference / "garg/state.pt", weights_only=True, map_location="cpu")["model_state_dict"]
    # At width 1 the final norm leaves only its bias.
    expected = stored["_backbone.ln_f.bias"] * stored["_read_out.weight"][0] + stored["_read_out.bias"]
    assert model.encoding.form == mechstat.Pairs(1, 256)
    prediction = model.predict(mechstat.tasks.Regression(dim=1, n_points=4).sample(2))
    torch.testing.assert_close(prediction, expected.expand(2, 4, 1))


def test_an_early_min_gpt_opens(tmp_path):
    module, weights = built(NanoGpt, tied=False, keeps_mask=True), {}
    names = {"transformer.": "", "wte": "tok_emb", "lm_head": "head", "ln_1": "ln1", "ln_2": "ln2", "h.": "blocks."}
    names |= {"attn.c_proj": "attn.proj", "c_fc": "0", "c_proj": "2", ".attn.bias": ".attn.mask"}
    for name, weight in module.state_dict().items():
        for new, old in names.items():
            name = name.replace(new, old)
        parts = zip(("query", "key", "value"), weight.chunk(3), strict=False)
        weights |= {name.replace("c_attn", part): w for part, w in parts} if "c_attn" in name else {name: weight}
    weights["pos_emb"] = weights.pop("wpe.weight")[None]
    torch.save(weights, tmp_path / "model.pt")
    assert_same(module, MARKOV, mechstat.load(tmp_path / "model.pt", config=HEADS))


@pytest.mark.parametrize("dropped", ["lm_head.weight", "transformer.wte.weight"])
def test_either_of_two_tied_weights_may_be_missing(tmp_path, dropped):
    module = built(NanoGpt)
    safetensors.torch.save_file(
        {k: v for k, v in module.state_dict().items() if k != dropped}, tmp_path / "m.safetensors"
    )
    assert_same(module, MARKOV, mechstat.load(tmp_path / "m.safetensors", config=HEADS))


def test_a_sharded_folder_opens(tmp_path):
    module = gpt2()
    module.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same(module, MARKOV, mechstat.load(tmp_path))


def test_a_partial_config_lies_over_the_stored_one(tmp_path):
    module, task, _ = hugging_face(tmp_path, activation_function="relu")
    assert_same(module, task, mechstat.load(tmp_path, config=HEADS))


@pytest.mark.parametrize(
    ("module", "config", "message"),
    [
        (gpt2, None, "can't tell n_heads"),
        (min_gpt, {"n_heads": 3}, "must divide"),
        (min_gpt, HEADS | {"n_layer": 3}, "n_layers=3. They have 2"),
        (lambda: built(NanoGpt, keeps_mask=True), HEADS, "can't tell act_fn"),
        (gpt2, HEADS | {"attn_scale": 0.25}, "can't honour attn_scale=0.25 in this layout"),
        (min_gpt, HEADS | {"parallel_attn_mlp": True}, "can't honour parallel_attn_mlp=True in this layout"),
        (min_gpt, HEADS | {"window_size": 2}, "can't honour window_size=2 in this layout"),
        (gpt2, HEADS | {"activation_function": "mish"}, "act_fn.*mechstat.wrap"),
        (lambda: gpt2(add_cross_attention=True), HEADS, "doesn't know: h.0.crossattention"),
        pytest.param(lambda: mechstat.to_transformer_lens(tiny()), {"act_fn": "gelu"}, "n_heads", marks=only_version_4),
    ],
)
def test_what_the_shapes_cannot_tell_is_asked_for_and_what_does_not_fit_is_refused(tmp_path, module, config, message):
    with pytest.raises(MechstatError, match=re.compile(message, re.S)):
        bare(module(), tmp_path, config)


def test_a_mask_that_is_not_the_causal_one_is_refused_and_wrap_takes_that_model(tmp_path):
    module = min_gpt()
    module.transformer.h[1].attn.bias.triu_(-1)
    with pytest.raises(MechstatError, match=r"not the plain causal mask.*mechstat\.wrap"):
        bare(module, tmp_path)
    assert_same(module, MARKOV, mechstat.wrap(module, MARKOV))


def test_another_family_is_sent_to_wrap_which_takes_it(tmp_path):
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": 8,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "vocab_size": 3,
    }
    module = built(
        AutoModelForCausalLM.from_config, AutoConfig.for_model("olmo", **sizes, num_key_value_heads=2, pad_token_id=0)
    )
    module.save_pretrained(tmp_path)
    with pytest.raises(MechstatError, match=r"olmo.*mechstat\.wrap"):
        mechstat.load(tmp_path)
    assert_same(module, MARKOV, mechstat.wrap(AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), MARKOV))


@pytest.mark.compat
def test_a_larger_vocabulary_is_sent_to_wrap_which_takes_it(tmp_path):
    module, _, model = nano_gpt(tmp_path, vocab=7)
    with pytest.raises(MechstatError, match=r"mechstat\.wrap\(model, task, tokens"):
        mechstat.evaluate(model, MARKOV)
    episodes = MARKOV.sample(4)
    wrapped = mechstat.wrap(model, MARKOV, tokens=[0, 1, 2])
    torch.testing.assert_close(wrapped.predict(episodes), own_output(module, episodes)[..., :3], atol=1e-5, rtol=0)


SIZES = {"n_layer": 2, "n_head": 2, "n_embd": 8}


@pytest.mark.parametrize(
    ("others", "beside", "field"),
    [
        ({}, {"n_head": 2, "lr": 1e-3, "eps": 1e-8}, "eps"),
        ({}, {"model": {"n_head": 2, "mlp": {"nonlinearity": "relu"}}}, "act_fn"),
        ({"model_args": SIZES, "config": {"activation_function": "relu"}}, {}, "act_fn"),
        ({"model_args": SIZES}, {"act_fn": "relu"}, "act_fn"),
    ],
)
def test_a_default_is_not_assumed_against_what_any_table_says(tmp_path, others, beside, field):
    module = built(NanoGpt)
    torch.save({"model": module.state_dict(), **others}, tmp_path / "model.pt")
    (tmp_path / "model.yaml").write_text(yaml.dump(beside))
    with pytest.raises(MechstatError, match=f"may or may not be the model's {field}"):
        mechstat.load(tmp_path / "model.pt")
    assert_same(module, MARKOV, mechstat.load(tmp_path / "model.pt", config={"eps": 1e-5, "act_fn": "gelu"}))


def test_a_config_beside_the_file_completes_it_whatever_else_it_holds(tmp_path):
    module = built(NanoGpt)
    torch.save({"model": module.state_dict(), "n_layer": 2}, tmp_path / "model.pt")
    fields = {"n_head": 2, "model": "gpt", "num_layers": 2, "devices": 1, "max_norm": 1.0, "betas": (0.9, 0.95)}
    (tmp_path / "config.yaml").write_text(yaml.dump(fields))
    assert_same(module, MARKOV, mechstat.load(tmp_path / "model.pt"))
    with pytest.raises(MechstatError, match="holds no weights"):
        mechstat.load(tmp_path / "config.yaml")
