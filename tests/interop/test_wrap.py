"""mechstat.wrap: the same answers as for our own model, or a refusal, and the model is left as it was."""

import inspect
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from analysis.calls import guess
from interop.guests import bridge, gpt2_as_ours, hugging_face
from interop.kit import MARKOV, close, hooked_transformer, only_version_3, only_version_4, tiny, tokens, values

import mechstat
from mechstat import Component, MechstatError
from mechstat.adapters.temporary import all_modules
from mechstat.core.errors import Unavailable
from mechstat.subject.decomposition import decompose
from mechstat.subject.sites import Site

pytestmark = [pytest.mark.compat, pytest.mark.usefixtures("quick_fits")]

EPISODES, SOURCE = MARKOV.sample(8, seed=0), "resample_chain"
HEAD_SITES = ["q", "k", "v", "pattern", "head"]
STREAM_SITES = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]

ANALYSES = {
    "ablate": {},
    "attribution_patch": {"counterfactual": SOURCE, "site": STREAM_SITES, "n_exact": 0},
    "compare": {"estimators": ["bayes"]},
    "decompile": {"max_constants": 0},
    "direct_attribution": {},
    "evaluate": {},
    "explain": {"max_terms": 1},
    "find_circuit": {"method": "attribution"},
    "head_scores": {},
    "identify": {"families": "backoff"},
    "interchange": {"variable": "order_posterior", "site": "blocks.0.hook_resid_mid", "steps": 2},
    "logit_lens": {},
    "occam": {},
    "ov_alignment": {},
    "patch": {"counterfactual": SOURCE, "site": HEAD_SITES, "positions": [[2, 3]]},
    "path_patch": {"counterfactual": SOURCE, "receiver": Component("v", 1)},
    "probe": {"statistic": "counts_0", "n": 32},
    "qk_circuit": {},
    "shapley": {},
    "tuned_lens": {},
    "verify": {"program": guess(MARKOV)},
}


def analyse(name, model, **changes):
    return getattr(mechstat, name)(model, MARKOV, **{"n": 8} | ANALYSES[name] | changes)


def same(table, expected, tolerance=2e-4):
    pd.testing.assert_frame_equal(table, expected, atol=tolerance, rtol=tolerance)


@cache
def twins(kind):
    """A stock model, and a mechstat.Model with the same weights."""
    if kind == "gpt2":
        module = hugging_face("gpt2")
        ours = gpt2_as_ours(module)
        return bridge(module), ours
    ours = tiny(attn_only=kind == "attn_only")
    return mechstat.to_transformer_lens(ours), ours


def stock(**fields):
    return mechstat.to_transformer_lens(tiny(**fields))


def snapshot(model):
    modules = {
        module: (module.training, list(module._forward_hooks), list(getattr(module, "fwd_hooks", ())))
        for module in all_modules(model)
    }
    weights = [(weight.tolist(), weight.requires_grad, weight.grad) for weight in model.parameters()]
    return modules, weights, dict(vars(model.cfg)), torch.get_rng_state().tolist()


def test_the_table_holds_every_analysis():
    functions = {name: getattr(mechstat, name) for name in mechstat.__all__}
    signatures = {name: inspect.signature(f).parameters for name, f in functions.items() if inspect.isfunction(f)}
    assert {name for name, parameters in signatures.items() if {"model", "by"} <= set(parameters)} == set(ANALYSES)


@pytest.mark.parametrize("kind", ["stock", "gpt2"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "decompile" else name for name in ANALYSES]
)
def test_every_analysis_agrees_with_our_model_and_changes_nothing(name, kind):
    guest, ours = twins(kind)
    before = snapshot(guest)
    table, expected = analyse(name, mechstat.wrap(guest, MARKOV)).table, analyse(name, ours).table
    assert snapshot(guest) == before
    # A wrapped model has no untrained twin to serve as the probe's control.
    expected = expected[expected.metric != "r2_untrained"].reset_index(drop=True)
    assert np.isfinite(table.value).any()
    # The tuned lens's optimiser magnifies rounding errors.
    same(table, expected, 2e-2 if name == "tuned_lens" else 2e-4)


@pytest.mark.parametrize("kind", ["stock", "gpt2"])
@pytest.mark.parametrize(("name", "site"), [("patch", STREAM_SITES), ("attribution_patch", HEAD_SITES)])
def test_the_remaining_sites_agree_with_our_model(name, site, kind):
    guest, ours = twins(kind)
    same(*(analyse(name, model, site=site).table for model in (mechstat.wrap(guest, MARKOV), ours)))


@pytest.mark.parametrize("name", ["direct_attribution", "logit_lens", "path_patch"])
def test_an_attention_only_model_agrees_too(name):
    guest, ours = twins("attn_only")
    tables = (analyse(name, model).table for model in (mechstat.wrap(guest, MARKOV), ours))
    same(*tables)


@pytest.mark.parametrize("name", ["direct_attribution", "logit_lens", "patch"])
def test_compatibility_mode_keeps_what_does_not_depend_on_the_weights_form(name):
    guest = bridge(hugging_face("gpt2").eval())
    guest.enable_compatibility_mode(disable_warnings=True)
    tables = [analyse(name, model).table for model in (mechstat.wrap(guest, MARKOV), twins("gpt2")[1])]
    if name == "direct_attribution":  # folding moves each head's value bias into "biases"
        tables = [table[table.component.str.contains("MLP|embedding")] for table in tables]
    same(*tables)


@only_version_4
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"intermediate_size": 16, "num_key_value_heads": 1}),
        ("gpt_neox", {"intermediate_size": 16, "rotary_pct": 0.5}),
    ],
)
def test_other_families_give_their_own_output_and_refuse_what_they_lack(family, fields):
    module = hugging_face(family, **fields).eval()
    expected = module(EPISODES.inputs["tokens"]).logits
    model = mechstat.wrap(bridge(module), MARKOV)
    close(model.predict(EPISODES), expected)
    close(sum(decompose(model, EPISODES)[1].values()), expected)
    for site in model.shape.residual_sites():
        whole = [Component(site.kind, site.layer)]
        close(values(mechstat.patch(model, MARKOV, SOURCE, together=whole, n=8), "recovered"), [1])
    with pytest.raises(Unavailable, match="rotary"):
        mechstat.qk_circuit(model, MARKOV)
    with pytest.raises(MechstatError, match="share keys" if family == "llama" else "Unknown site 'resid_mid'"):
        mechstat.patch(model, MARKOV, SOURCE, "k" if family == "llama" else "resid_mid", n=8)


@only_version_4
def test_scores_that_the_config_misdescribes_are_refused_and_a_bias_per_position_is_not():
    unscaled = hugging_face("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=2)
    model = mechstat.wrap(bridge(unscaled), MARKOV)
    with pytest.raises(Unavailable, match="attention scores are not"):
        analyse("qk_circuit", model)
    # This family computes its pattern out of the hook's reach.
    with pytest.raises(Unavailable, match="ignores edits"):
        analyse("patch", model, site="pattern")
    alibi = mechstat.wrap(bridge(hugging_face("bloom")), MARKOV)
    assert np.isfinite(values(analyse("qk_circuit", alibi), "score")).all()


@only_version_3
@pytest.mark.parametrize(
    "fields",
    [
        {"normalization_type": "RMS", "gated_mlp": True, "positional_embedding_type": "rotary", "n_key_value_heads": 1},
        {"parallel_attn_mlp": True, "final_rms": True},
    ],
    ids=["llama-like", "parallel"],
)
def test_hooked_transformers_that_our_model_cannot_express_are_decomposed_exactly(fields):
    guest = hooked_transformer(**fields)
    model, expected = mechstat.wrap(guest, MARKOV), guest(EPISODES.inputs["tokens"])
    close(model.predict(EPISODES), expected)
    close(sum(decompose(model, EPISODES)[1].values()), expected)


@only_version_3
def test_a_soft_capped_output_is_read_but_not_split_into_a_sum():
    guest = hooked_transformer(output_logits_soft_cap=1.0)
    model = mechstat.wrap(guest, MARKOV)
    close(model.predict(EPISODES), guest(EPISODES.inputs["tokens"]))
    with pytest.raises(Unavailable, match="caps its outputs"):
        analyse("direct_attribution", model)


def test_the_users_hooks_stay_and_take_effect():
    guest, ours = stock(), tiny()
    model = mechstat.wrap(guest, MARKOV)
    for hooked in (guest, ours):
        hooked.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * torch.tensor([0, 2])[:, None])
    before = snapshot(guest)
    same(analyse("patch", model).table, analyse("patch", ours).table)
    with pytest.raises(ZeroDivisionError):
        model.run(EPISODES, {Site("z", 0): lambda z: 1 / 0})
    assert snapshot(guest) == before


@pytest.mark.slow
def test_the_report_takes_a_wrapped_model_and_changes_nothing(tmp_path):
    guest, _ = twins("gpt2")
    before = snapshot(guest)
    page = mechstat.report(mechstat.wrap(guest, MARKOV), MARKOV, tmp_path / "report.html", n=8).read_text()
    assert "resample_chain" in page
    assert snapshot(guest) == before


def rewire(guest, name, call):
    """Make one hook point misbehave: `call` gets the real call and the activation."""
    point = guest.hook_dict[name]
    point._call_impl = partial(call, point._call_impl)


def discard_edits(real, activation):
    real(activation)
    return activation


@pytest.mark.parametrize("kind", ["z", "pattern", "k"])
def test_a_patch_on_a_hook_that_is_dead_to_edits_is_an_error_but_it_can_be_read(kind):
    guest, site = stock(), Site(kind, 1)
    rewire(guest, str(site), discard_edits)
    model = mechstat.wrap(guest, MARKOV)
    close(model.capture(EPISODES, [site])[1][site], tiny().capture(EPISODES, [site])[1][site])
    for analysis in (partial(mechstat.patch, counterfactual=SOURCE), mechstat.ablate):
        with pytest.raises(Unavailable, match=f"ignores edits to {site}"):
            analysis(model, MARKOV, site=kind, n=8)


def test_a_stream_that_partly_goes_round_its_hook_is_an_error():
    guest = stock()
    rewire(guest, "blocks.1.hook_resid_pre", lambda real, stream: (real(stream) + stream) / 2)
    with pytest.raises(Unavailable, match="wholly or in part"):
        mechstat.patch(mechstat.wrap(guest, MARKOV), MARKOV, SOURCE, together=[Component("resid_pre", 1)], n=8)


def test_a_hook_that_never_fires_is_an_error():
    guest = stock()
    rewire(guest, "blocks.0.attn.hook_pattern", lambda real, pattern: pattern)
    with pytest.raises(Unavailable, match="never fires"):
        analyse("head_scores", mechstat.wrap(guest, MARKOV))


def test_a_head_with_no_effect_is_a_zero_and_not_an_error():
    ours = tiny()
    ours.blocks[1].attn.W_O.data.zero_()
    result = mechstat.patch(mechstat.wrap(mechstat.to_transformer_lens(ours), MARKOV), MARKOV, SOURCE, n=8)
    assert [value == 0 for value in values(result, "recovered")] == [False, False, True, True]


def test_an_output_that_is_not_the_plain_readout_is_followed_and_the_lens_refuses():
    guest = stock()
    guest.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    model = mechstat.wrap(guest, MARKOV)
    close(model.predict(EPISODES), tiny().predict(EPISODES).tanh())
    with pytest.raises(Unavailable, match="can't be read as a prediction"):
        analyse("logit_lens", model)


class RunningMean(mechstat.Task):
    form, output = mechstat.Tokens(3, 6), mechstat.Real()

    def draw(self, n, rng):
        drawn = rng.integers(3, size=(n, 6))
        return mechstat.Episodes({"tokens": drawn}, drawn.cumsum(1) / np.arange(1, 7))


def test_a_scalar_head_is_read_whole_and_refused_once_centring_has_zeroed_it():
    task = RunningMean()
    ours, episodes = tiny(task), task.sample(4)
    guest = mechstat.to_transformer_lens(ours)
    close(mechstat.wrap(guest, task).predict(episodes), ours.predict(episodes))
    with pytest.raises(MechstatError, match="with 3 outputs"):
        mechstat.wrap(guest, MARKOV)
    guest.W_U.data.zero_()
    with pytest.raises(MechstatError, match="enable_compatibility_mode"):
        mechstat.wrap(guest, task)


@pytest.fixture(scope="module")
def wide():
    """Seven tokens and eight positions."""
    return mechstat.to_transformer_lens(tiny(mechstat.tasks.Markov(orders=(1,), vocab=7, length=8)))


@pytest.mark.parametrize("chosen", [[5, 0, 2], {2: 2, 0: 5, 1: 0}, torch.tensor([5, 0, 2])])
def test_symbols_go_in_and_come_out_as_their_tokens_after_the_prefix(wide, chosen):
    model, ids = mechstat.wrap(wide, MARKOV, chosen, prefix=[6, 1]), torch.tensor([5, 0, 2])
    inputs = torch.cat([torch.tensor([[6, 1]] * 8), ids[EPISODES.inputs["tokens"]]], 1)
    assert torch.equal(model.to_tokens(EPISODES), inputs)
    expected = wide(inputs)[:, 2:, ids]
    close(model.predict(EPISODES), expected)
    close(sum(decompose(model, EPISODES)[1].values()), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Say which token"),
        ({"tokens": [0, 1]}, "names 2"),
        ({"tokens": [0, 1, 1]}, "token of its own"),
        ({"tokens": [0, 1, 7]}, "no token 7"),
        ({"tokens": [0, 1, -1]}, "no token -1"),
        ({"tokens": {1: 0, 2: 1, 3: 2}}, "keys 0 to 2"),
        ({"tokens": "abc"}, "takes a list"),
        ({"tokens": ["a", "b", "c"]}, "no tokenizer"),
        ({"tokens": [0, 1, 2], "prefix": [3, 3, 3]}, "length<=5"),
    ],
)
def test_a_bad_choice_of_tokens_is_refused(wide, arguments, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.wrap(wide, MARKOV, **arguments)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: mechstat.wrap(tiny(), MARKOV), "Leave out wrap"),
        (lambda: mechstat.wrap(torch.nn.Identity(), MARKOV), "has no Hugging Face"),
        (lambda: mechstat.wrap(stock(), mechstat.tasks.MeanShift()), "reads tokens"),
        (lambda: mechstat.wrap(stock().to(torch.float64), MARKOV), "float32"),
        (lambda: mechstat.evaluate(stock(), MARKOV, n=8), "wrap"),
        (lambda: mechstat.evaluate(mechstat.wrap(stock(), MARKOV), mechstat.tasks.Markov(vocab=2)), "Wrap it again"),
    ],
)
def test_a_model_or_task_that_does_not_fit_is_refused(use, message):
    with pytest.raises(MechstatError, match=message):
        use()


def test_a_wrapped_model_follows_later_changes_to_the_weights():
    guest = stock()
    model = mechstat.wrap(guest, MARKOV)
    with torch.no_grad():
        for weight in guest.parameters():
            weight.mul_(1.5)
    close(model.predict(MARKOV.sample(4)), guest(tokens()))


def test_gemmas_offset_gains_are_understood():
    module = hugging_face("gemma", intermediate_size=16, num_key_value_heads=1, head_dim=4)
    result = mechstat.direct_attribution(mechstat.wrap(bridge(module), MARKOV), MARKOV, n=8)
    assert result.table.query("metric == 'share'")["value"].sum() == pytest.approx(1, abs=1e-4)


def test_a_torch_hook_on_a_bridge_sees_only_the_users_batch_and_all_of_its_positions():
    guest, episodes, shapes = bridge(hugging_face("gpt2")), MARKOV.sample(5), []
    model = mechstat.wrap(guest, MARKOV)
    assert not model.has_hooks()
    unhooked = model.predict(episodes)

    def without_the_first(module, inputs, output):
        shapes.append(output.shape[:2])
        return output * (torch.arange(output.shape[1]) > 0)[:, None]

    with guest.ln_final.register_forward_hook(without_the_first):
        result = mechstat.compare(model, MARKOV, {"before": lambda _: unhooked}, episodes=episodes, queries=-1)
        last = model.run(episodes, queries=[-1])
        assert not torch.allclose(model.predict(episodes)[:, 0], unhooked[:, 0])
    assert set(shapes) == {episodes.targets.shape}
    assert result.value("distance") == pytest.approx(0, abs=1e-8)
    assert "The model ran with hooks attached." in result.meta["notes"]
    close(last, unhooked[:, -1:])
