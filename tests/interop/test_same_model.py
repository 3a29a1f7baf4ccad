"""What is analysed is the user's model: at the length in use, and with each site what its name says."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from interop.guests import bridge, hugging_face
from interop.kit import close, values
from others import MARKOV, MEAN_SHIFT, REGRESSION, NanoGpt, built, gpt2, own_output
from torch import nn
from transformers import AutoModelForCausalLM

import mechstat
from mechstat import MechstatError
from mechstat.core.errors import Unavailable
from mechstat.subject.sites import Site

LONG = MARKOV.replace(length=20)
GROUPED = {"intermediate_size": 16, "num_key_value_heads": 1}


def windowed_gpt2(width):
    module = gpt2(n_positions=20)

    def restrict(attention):
        forward = attention.forward

        def windowed(hidden, *args, attention_mask=None, **kwargs):
            allowed = torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool).tril().triu(1 - width)
            return forward(hidden, *args, attention_mask=torch.where(allowed, 0.0, -1e9)[None, None], **kwargs)

        attention.forward = windowed

    restrict(module.transformer.h[1].attn)
    return module


def test_a_window_longer_than_the_first_probe_is_kept():
    module, episodes = windowed_gpt2(8), LONG.sample(4)
    assert not torch.allclose(own_output(module, episodes), own_output(gpt2(n_positions=20), episodes), atol=0.01)
    model = mechstat.wrap(module, LONG)
    assert "pattern" in model.shape.hidden
    close(model.predict(episodes), own_output(module, episodes), 1e-5)


def test_a_window_that_only_a_later_task_reaches_is_kept():
    module, short = built(NanoGpt), MARKOV.replace(length=4)
    module.transformer.h[0].attn.bias.triu_(-4)
    model, episodes = mechstat.wrap(module, short), MARKOV.replace(length=8).sample(4)
    assert not model.shape.hidden
    close(model.predict(episodes), own_output(module, episodes), 1e-5)
    close(model.predict(short.sample(4)), own_output(module, short.sample(4)), 1e-5)


@pytest.mark.compat
@pytest.mark.parametrize("behind", [lambda module: module, bridge], ids=["itself", "bridge"])
@pytest.mark.parametrize(
    ("family", "fields", "attn_out", "mlp_out"),
    [
        ("bloom", {}, "transformer.h.0.self_attention.dense", "transformer.h.0.mlp.dense_4h_to_h"),
        ("mpt", {}, "transformer.blocks.0.attn.out_proj", "transformer.blocks.0.ffn.down_proj"),
        ("olmo2", GROUPED, "model.layers.0.post_attention_layernorm", "model.layers.0.post_feedforward_layernorm"),
    ],
)
@torch.no_grad()
def test_a_layers_output_is_what_it_adds_to_the_stream(family, fields, attn_out, mlp_out, behind):
    module, episodes = hugging_face(family, **fields).eval(), MARKOV.sample(8)
    model = mechstat.wrap(behind(hugging_face(family, **fields)), MARKOV)
    sites = [Site(kind, 1) for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
    *terms, total = map(model.capture(episodes, sites).activations.get, sites)
    close(sum(terms), total)

    def loss():
        return F.cross_entropy(own_output(module, episodes).mT, episodes.targets)

    for site, name in {"attn_out": attn_out, "mlp_out": mlp_out}.items():
        with module.get_submodule(name).register_forward_hook(lambda *call: 0 * call[-1]):
            silenced = loss()
        ablated = mechstat.ablate(model, MARKOV, "zero", site, by_position=False, episodes=episodes)
        close(ablated.value("loss_change", layer=0), silenced - loss())


@pytest.mark.parametrize(
    ("kind", "outer", "inner"), [("attn_out", "self_attention", "dense"), ("mlp_out", "mlp", "dense_4h_to_h")]
)
def test_a_named_write_that_holds_the_stream_is_refused_and_the_advice_works(kind, outer, inner):
    module, stream = hugging_face("bloom"), {"resid_post": "transformer.h.*"}
    with pytest.raises(MechstatError, match=f"'{kind}' is not what a layer adds.*last linear layer"):
        mechstat.wrap(module, MARKOV, sites=stream | {kind: f"transformer.h.*.{outer}"})
    mapped = mechstat.wrap(module, MARKOV, sites=stream | {kind: f"transformer.h.*.{outer}.{inner}"})
    results = [mechstat.patch(model, MARKOV, site=kind, n=4) for model in (mapped, mechstat.wrap(module, MARKOV))]
    close(*(values(result, "recovered") for result in results))


def test_a_named_write_that_is_normalised_before_it_is_added_is_refused():
    sites = {"resid_post": "model.layers.*", "mlp_out": "model.layers.*.mlp"}
    with pytest.raises(MechstatError, match="'mlp_out' is not what a layer adds"):
        mechstat.wrap(hugging_face("olmo2", **GROUPED), MARKOV, sites=sites)


@pytest.mark.compat
def test_a_bridges_hook_that_is_not_the_write_is_refused():
    stock = bridge(hugging_face("llama", **GROUPED))

    def squash(module, inputs, output):
        return output.tanh()

    squash.__module__ = "transformers.a_family"  # so that it is part of the model as built, and no hook of the user's
    for block in stock.blocks:
        block.mlp.register_forward_hook(squash)
    model = mechstat.wrap(stock, MARKOV)
    with pytest.raises(Unavailable, match="hook_mlp_out is not what a layer adds"):
        mechstat.patch(model, MARKOV, site="mlp_out", n=4)
    assert values(mechstat.patch(model, MARKOV, site="attn_out", n=4), "recovered")


@pytest.mark.parametrize("analysis", [mechstat.direct_attribution, mechstat.find_circuit])
def test_a_torch_hook_that_changes_a_bridges_write_stops_what_adds_the_writes_up(analysis):
    stock = bridge(hugging_face("llama"))
    for block in stock.blocks:
        block.mlp.register_forward_hook(lambda *call: call[-1].tanh() + 1)
    with pytest.raises(Unavailable):
        analysis(mechstat.wrap(stock, MARKOV), MARKOV, n=8)


class Padded(nn.Module):
    """Ignores the last two examples, or those of class 1."""

    def __init__(self, by_class):
        super().__init__()
        self.read, self.head, self.by_class = nn.Linear(3, 8), nn.Linear(8, 1), by_class
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)

    def forward(self, context_x, context_y, query_x):
        ignored = context_y.bool() if self.by_class else (torch.arange(5) >= 3).expand_as(context_y)
        stream = self.read(torch.cat([query_x[:, None], context_x], 1))
        return self.head(self.encoder(stream, src_key_padding_mask=F.pad(ignored, (1, 0)))[:, 0])


@pytest.mark.parametrize("by_class", [False, True])
def test_an_encoder_keeps_its_padding_mask(by_class):
    module, episodes = built(Padded, by_class).eval(), MEAN_SHIFT.sample(8)
    model = mechstat.wrap(module, MEAN_SHIFT, answers=0)
    floats = {name: value.float() for name, value in episodes.inputs.items()}
    close(model.predict(episodes)[:, 0], module(**floats), 1e-5)
    close(values(mechstat.logit_lens(model, MEAN_SHIFT, "model", n=4), "distance")[-1], 0)
    assert module.encoder.use_nested_tensor


@pytest.mark.parametrize("cap", [30.0, 0.5])
@torch.no_grad()
def test_a_soft_capped_model_gets_its_lens(cap):
    module, episodes = (
        hugging_face("gemma2", head_dim=4, final_logit_softcapping=cap, **GROUPED).eval(),
        MARKOV.sample(4),
    )
    model = mechstat.wrap(module, MARKOV)
    streams = module(episodes.inputs["tokens"], output_hidden_states=True).hidden_states
    early = cap * (module.lm_head(module.model.norm(streams[1])) / cap).tanh()
    close(model.read_out(streams[1]), early)
    close(model.predict(episodes), own_output(module, episodes))
    close(values(mechstat.logit_lens(model, MARKOV, "model", n=4), "distance")[-1], 0)


def test_a_clamp_is_named_as_what_stops_the_lens_and_the_advice_works():
    module = built(NanoGpt)
    forward = module.forward
    module.forward = lambda idx: forward(idx, idx)[0].clamp(-1, 1)
    with pytest.raises(Unavailable, match=r"clamps or bends.*nn\.Hardtanh"):
        mechstat.logit_lens(mechstat.wrap(module, MARKOV), MARKOV, n=4)
    module.clamp = nn.Hardtanh()
    module.forward = lambda idx: module.clamp(forward(idx, idx)[0])
    close(values(mechstat.logit_lens(mechstat.wrap(module, MARKOV), MARKOV, "model", n=4), "distance")[-1], 0)


@pytest.mark.compat
def test_the_advice_for_a_llamas_patterns_works_without_a_tokenizer(tmp_path):
    """Its activation is one that our own blocks lack."""
    module, episodes = hugging_face("llama", hidden_act="mish", **GROUPED).eval(), MARKOV.sample(4)
    module.save_pretrained(tmp_path)
    with pytest.raises(Unavailable, match="attn_implementation='eager'") as refusal:
        mechstat.head_scores(mechstat.wrap(module, MARKOV), MARKOV, n=4)
    names = {"model": AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")}
    exec(str(refusal.value).partition(" and run: ")[2], names)
    scores = mechstat.head_scores(mechstat.wrap(names["bridge"], MARKOV), MARKOV, episodes=episodes)
    pattern = module(episodes.inputs["tokens"], output_attentions=True).attentions[1][:, 0]
    close(scores.value("previous_token", layer=1, head=0), pattern.diagonal(-1, 1, 2).mean())


class Plain(nn.Module):
    """A causal layer with a submodule at every site."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.attn_out, self.mlp_out = (nn.Linear(8, 8) for _ in range(5))
        self.pattern, self.z, self.resid_mid = nn.Softmax(-1), nn.Identity(), nn.Identity()

    def forward(self, x):
        q, k, v = (part(x).unflatten(2, (2, 4)).transpose(1, 2) for part in (self.q, self.k, self.v))
        pattern = self.pattern(q @ k.mT / 2 + torch.full((x.shape[1],) * 2, -1e9).triu(1))
        x = self.resid_mid(x + self.attn_out(self.z((pattern @ v).transpose(1, 2).flatten(2))))
        return x + self.mlp_out(x.tanh())


def plain(first, n_outputs):
    return built(lambda: nn.Sequential(first(), nn.Sequential(Plain(), Plain()), nn.Linear(8, n_outputs)))


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize(
    ("analysis", "arguments"),
    [
        ("patch", {"site": ["q", "k", "head"]}),
        ("patch", {"together": [mechstat.Component("v", 0), mechstat.Component("mlp_out", 1)]}),
        ("path_patch", {"receiver": "k"}),
        ("probe", {"statistic": "counts_0", "site": ["z", "blocks.0.hook_mlp_out"]}),
        pytest.param("explain", {"max_terms": 1}, marks=pytest.mark.slow),
    ],
)
def test_one_refusal_names_all_the_sites_that_are_missing(analysis, arguments):
    module, sites = plain(lambda: nn.Embedding(3, 8), 3), {"resid_post": "1.*"}
    analyse = partial(getattr(mechstat, analysis), task=MARKOV, n=32, **arguments)
    with pytest.raises(Unavailable, match="n_heads=") as refusal:
        analyse(mechstat.wrap(module, MARKOV, sites=sites))
    sites |= {kind: f"1.*.{kind}" for kind in re.findall(r"'(\w+)'", str(refusal.value))}
    assert len(analyse(mechstat.wrap(module, MARKOV, sites=sites, n_heads=2)).table)


def beside_the_points(column):
    return lambda episodes: torch.cat([episodes.inputs["x"], column(episodes)[..., None].to(episodes.inputs["x"])], -1)


def shifted(values):
    return F.pad(values, (1, -1))


@pytest.mark.parametrize(
    ("column", "queries", "leak"),
    [
        (lambda episodes: episodes.inputs["y"], None, "query 0 changes"),
        (lambda episodes: episodes.targets, -1, "query 3 changes"),
        (lambda episodes: episodes.latents["w"][:, :1].expand(-1, 4), None, "reads the latents"),
        (lambda episodes: shifted(episodes.inputs["y"]), None, None),
        (lambda episodes: shifted(episodes.targets), None, None),
        (lambda episodes: F.pad(episodes.inputs["y"][:, :-1], (0, 1)), None, "query 0 changes"),
        (lambda episodes: F.pad(episodes.inputs["y"][:, :-1], (0, 1)), -1, None),
    ],
)
def test_a_query_that_is_shown_its_answer_is_noted(column, queries, leak):
    module, sites = plain(lambda: nn.Linear(4, 8), 1), {"resid_post": "1.*"}
    model = mechstat.wrap(module, REGRESSION, inputs=beside_the_points(column), answers=slice(None), sites=sites)
    notes = [
        note for note in mechstat.evaluate(model, REGRESSION, n=1, queries=queries).meta["notes"] if "sees" in note
    ]
    assert [leak in note for note in notes] == [True] * (leak is not None)


def test_a_label_that_leaks_into_the_query_is_noted():
    def with_every_label(episodes):
        points = torch.cat([episodes.inputs["context_x"], episodes.inputs["query_x"][:, None]], 1)
        return torch.cat([points, torch.cat([episodes.inputs["context_y"], episodes.targets], 1)[..., None]], -1)

    module = plain(lambda: nn.Linear(4, 8), 1)
    model = mechstat.wrap(module, MEAN_SHIFT, inputs=with_every_label, answers=-1, sites={"resid_post": "1.*"})
    assert "sees what its queries must not" in mechstat.logit_lens(model, MEAN_SHIFT, n=8).meta["notes"][0]


class Averaged(nn.Module):
    """Its write is divided by the count of positions so far, as linear attention's often is."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, stream):
        return stream + self.mix(stream) / torch.arange(1, stream.shape[1] + 1)[:, None]


@torch.no_grad()
def test_a_write_that_is_scaled_by_its_position_is_still_a_write():
    task = mechstat.tasks.Sequential(dim=4, length=5)
    module, episodes = nn.Sequential(Averaged(), nn.Linear(4, 1)), task.sample(3)
    model = mechstat.wrap(module, task, sites={"resid_post": "0", "attn_out": "0.mix"})
    close(model.run(episodes, {Site("attn_out", 0): torch.zeros_like}), module[1](episodes.inputs["x"]))
