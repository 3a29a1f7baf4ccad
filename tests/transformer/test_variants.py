"""Each variant of the block: its short cuts against plain hooks, its graph, its files and its training."""

import numpy as np
import pytest
import torch
from analysis.calls import ANALYSES
from small import small_model, values
from torch.testing import assert_close
from transformer.test_reruns import TASKS, check_every_patch
from variants import LLAMA, ROTARY, VARIANTS

import mechstat
from mechstat import MechstatError
from mechstat.analysis.engine.study import Request, Study
from mechstat.subject.graph import Graph
from mechstat.subject.masked import MaskedRun
from mechstat.subject.sites import Site
from mechstat.subject.wiring import Wiring
from mechstat.transformer.rotary import Rotary

MARKOV = TASKS["every position"]
each_variant = pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)
#: Between them they have every variant.
COMBINED = {
    "llama with a window": LLAMA | {"window_size": 4, "attn_scale": 1.5},
    "neox, capped and looped": ROTARY
    | {"rotary_dim": 2, "parallel_attn_mlp": True, "n_distinct_layers": 1}
    | {"attn_scores_soft_cap": 2.0, "output_logits_soft_cap": 3.0},
}
SPARSELY_RUN = COMBINED | {
    "post-norm": {"norm_placement": "post"},
    "linear": VARIANTS["linear rotary"],
    "relative bias": {"relative_positions": 3},
    "no MLPs": {"attn_only": True},
}
REFUSED = {"direct_attribution": ("output_logits_soft_cap", "caps its outputs")}


@each_variant
@pytest.mark.parametrize("name", ["one query", "every position"])
def test_the_fused_path_has_the_plain_ones_outputs_and_gradients(name, fields):
    task = TASKS[name]
    model, episodes = small_model(task, **{"attention_dir": "causal"} | fields).double(), task.sample(3)
    fused, plain = model.run(episodes), model(episodes)[:, model.layout(episodes).queries]
    assert_close(fused, plain)
    weights = list(model.parameters())
    assert_close(*(torch.autograd.grad(task.output.loss(p, episodes.targets).sum(), weights) for p in (fused, plain)))


@torch.no_grad()
@each_variant
def test_each_route_of_a_patch_equals_plain_hooks(fields):
    """A patch of the embedding takes each route through both layers. One of an MLP enters a block halfway."""
    model = small_model(MARKOV, **fields).double()
    check_every_patch(model, MARKOV, [Site("resid_pre", 0), Site("mlp_out", 0)])


@torch.no_grad()
@pytest.mark.parametrize("fields", COMBINED.values(), ids=COMBINED)
def test_every_site_equals_plain_hooks(fields):
    model = small_model(MARKOV, **fields | {"n_heads": 3}).double()
    check_every_patch(model, MARKOV, model.shape.sites(*model.shape.site_kinds()))


@pytest.mark.parametrize("fields", COMBINED.values(), ids=COMBINED)
def test_a_run_that_stops_at_its_last_site_has_the_whole_runs_activations(fields, monkeypatch):
    study = Study("test", small_model(MARKOV, **fields), MARKOV, Request(3, 0), default_n=3)
    sites = [Site("v", 1), Site("pattern", 0)]
    expected = study.capture(study.example, sites).activations
    monkeypatch.setattr("mechstat.transformer.shortcuts.passes.fused_read_out", None)
    assert_close(study.activations(study.example, sites), expected, atol=0, rtol=0)


@each_variant
def test_all_edges_give_the_model_and_none_the_counterfactual(fields):
    model, episodes, others = small_model(MARKOV, **fields).double(), MARKOV.sample(3), MARKOV.sample(3, seed=1)
    run, edges = MaskedRun(Wiring(model), episodes, others), Graph(model.shape).edges.double()
    assert_close(run(edges, in_full=True), model(episodes))
    assert_close(run(0 * edges), model(others))
    # Every reader must then be given the counterfactual's stream, norms and all.
    assert_close(run(torch.cat([0 * edges[:1], edges[1:]])), model(others))


@each_variant
def test_a_masked_runs_short_cuts_equal_building_every_stream(fields):
    model, episodes, others = small_model(MARKOV, **fields).double(), MARKOV.sample(3), MARKOV.sample(3, seed=1)
    whole, some = (MaskedRun(Wiring(model, queries), episodes, others) for queries in (slice(None), [7, 2]))
    rng, shape = np.random.default_rng(0), Graph(model.shape).edges.shape
    for mask in (rng.random(shape) < 0.95, rng.random((3, *shape)) < 0.6, rng.random(shape).clip(0, 0.5) * 2):
        mask = torch.from_numpy(mask).double()
        assert_close(some(mask), whole(mask, in_full=True)[:, [7, 2]])


@pytest.mark.parametrize("name", ["one query", "every position"])
@pytest.mark.parametrize("fields", SPARSELY_RUN.values(), ids=SPARSELY_RUN)
def test_a_circuit_that_reuses_the_nodes_of_earlier_ones_equals_building_every_stream(name, fields):
    task, rng = TASKS[name], np.random.default_rng(0)
    model = small_model(task, **{"attention_dir": "causal", "n_layers": 3} | fields).double()
    run, edges = MaskedRun(Wiring(model), task.sample(2), task.sample(2, seed=1)), Graph(model.shape).edges
    for density in (0.3, 0.8):
        kept = torch.from_numpy(rng.random(edges.shape) < density)
        for writer, reader in rng.permutation(edges.nonzero().numpy())[:6]:
            kept[writer, reader] ^= True
            assert_close(run(kept.double()), run(kept.double(), in_full=True))


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("fields", [*COMBINED.values(), VARIANTS["linear rotary"]], ids=[*COMBINED, "linear"])
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_runs_or_gives_the_true_reason(name, fields):
    analysis, _, metric = ANALYSES[name]
    model = small_model(MARKOV.replace(orders=(1, 2)), **fields)
    obstacle, reason = REFUSED.get(name, (None, ""))
    if obstacle in fields:
        with pytest.raises(MechstatError, match=reason):
            analysis(model, model.task, n=24)
        return
    assert np.isfinite(values(analysis(model, model.task, n=24), metric)).any()


@torch.no_grad()
def test_the_qk_circuit_is_the_score_at_distance_0():
    fields = LLAMA | {"normalization_type": None, "attn_scale": 0.7, "scale_attn_by_inverse_layer_idx": True}
    model = small_model(MARKOV, **fields)
    for weight in (model.blocks[1].attn.b_Q, model.blocks[1].attn._b_K):
        weight.zero_()
    tokens = torch.tensor([[0, 1, 2]])
    with model.hooks([("blocks.1.hook_resid_pre", lambda resid, hook: model.W_E[tokens])]):
        scores = model.run_with_cache(tokens)[1]["attn_scores", 1][0]
    result = mechstat.qk_circuit(model)
    found = values(result, "score", layer=1).reshape(2, 3, 3)
    assert found.diagonal(0, 1, 2) == pytest.approx(scores.diagonal(0, 1, 2).numpy(), abs=1e-5)
    assert "at distance 0 only" in str(result)


@pytest.mark.parametrize("adjacent", [False, True])
def test_a_rotary_pair_turns_as_a_complex_number_does(adjacent):
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 5, 1, 7)))
    real, imaginary = ([0, 2], [1, 3]) if adjacent else ([0, 1], [2, 3])
    turned = Rotary(4, 9.0, adjacent)(x)[0, :, 0].numpy()
    given = x[0, :, 0].numpy()
    expected = (given[:, real] + 1j * given[:, imaginary]) * np.exp(1j * np.arange(5)[:, None] * [1, 1 / 3])
    np.testing.assert_allclose(turned[:, real] + 1j * turned[:, imaginary], expected)
    np.testing.assert_array_equal(turned[:, 4:], given[:, 4:])


def test_a_rotary_model_reads_longer_episodes_than_it_was_made_for():
    model, episodes = small_model(MARKOV, **ROTARY), MARKOV.replace(length=30).sample(2)
    assert_close(model.predict(episodes)[:, :10], model(episodes.inputs["tokens"][:, :10]))


def test_a_window_in_a_dict_is_never_dropped_in_silence(tmp_path):
    model, episodes = small_model(MARKOV, window_size=2), MARKOV.sample(2)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    loaded = mechstat.load(tmp_path / "model.pt", config=model.architecture.model_dump())
    assert torch.equal(loaded.predict(episodes), model.predict(episodes))
    with pytest.raises(MechstatError, match="Give use_local_attn"):
        mechstat.load(tmp_path / "model.pt", config={"act_fn": "gelu", "window_size": 2})
    with pytest.raises(MechstatError, match="Give use_local_attn"):
        mechstat.Model.from_config({"n_layers": 1, "d_model": 8, "n_heads": 2, "window_size": 2}, MARKOV)
    assert "use_local_attn=False" in mechstat.load(tmp_path / "model.pt", config={"act_fn": "gelu"}).meta["notes"][0]


def test_looped_layers_share_their_weights_and_not_their_hooks():
    model, episodes = small_model(MARKOV, n_layers=4, n_distinct_layers=2).double(), MARKOV.sample(2)
    unrolled = small_model(MARKOV, n_layers=4).double()
    unrolled.load_state_dict(model.state_dict())
    assert torch.equal(model.W_Q[:2], model.W_Q[2:])
    assert not torch.equal(model.W_Q[0], model.W_Q[1])
    looped, plain = (mechstat.ablate(each, MARKOV, "zero", episodes=episodes) for each in (model, unrolled))
    assert values(looped, "loss_change") == pytest.approx(values(plain, "loss_change"))

    own, *apart = (
        torch.autograd.grad(each(episodes).sum(), each.blocks[layer].mlp.W_in)[0]
        for each, layer in ((model, 0), (unrolled, 0), (unrolled, 2))
    )
    assert_close(own, sum(apart))
    with pytest.raises(MechstatError, match="are one weight in this model"):
        model.load_state_dict(small_model(MARKOV, n_layers=4).state_dict())


@each_variant
def test_a_saved_model_and_its_own_cfg_rebuild_it(fields, tmp_path):
    model, episodes = small_model(MARKOV, **fields), MARKOV.sample(2)
    rebuilt = mechstat.Model.from_config(model.cfg, MARKOV)
    rebuilt.load_state_dict(model.state_dict())
    for other in (rebuilt, mechstat.load(mechstat.save(model, tmp_path / "model"))):
        assert torch.equal(other.predict(episodes), model.predict(episodes))
        assert len(list(other.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("fields", COMBINED.values(), ids=COMBINED)
def test_it_trains_under_muon_and_can_be_a_parent(fields, tmp_path):
    training = {"steps": 30, "lr": 0.02, "optimizer": "muon", "targets": "exact", "eval_episodes": 64, "eval_every": 5}
    task = {"name": "markov", "orders": [0], "length": 10}
    recipe = {"task": task, "model": {"d_model": 8, "n_heads": 2, **fields}, "training": training}
    model = mechstat.train(recipe, tmp_path / "run", progress=False)
    assert model.history["distance"].iloc[-1] < 0.5 * model.history["distance"].iloc[0]

    training |= {"steps": 2, "frozen": ["W_K", "blocks.1.mlp"]}
    child = mechstat.train({"task": task, "training": training}, tmp_path / "child", parent=model, progress=False)
    assert torch.equal(child.W_K, model.W_K)
    assert torch.equal(child.W_in[1], model.W_in[1])
    assert not torch.equal(child.W_V, model.W_V)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_key_value_heads": 3}, "n_key_value_heads=3 must divide n_heads=4"),
        ({"n_distinct_layers": 3}, "must divide n_layers=2"),
        ({"rotary_base": 100}, "rotary_base needs positional_embedding_type"),
        (ROTARY | {"rotary_dim": 3}, "must be even"),
        (ROTARY | {"rotary_dim": 18}, "at most d_head=16"),
        ({"parallel_attn_mlp": True, "norm_placement": "post"}, "needs norm_placement"),
        ({"attn_types": ["local", "global"]}, "needs a window_size"),
        ({"window_size": 2, "attn_types": ["local"]}, "each of the 2 layers"),
    ],
)
def test_a_recipe_whose_parts_do_not_fit_is_refused(fields, message, tmp_path):
    with pytest.raises(MechstatError, match=message):
        mechstat.train({"task": {"name": "markov"}, "model": fields, "training": {"steps": 1}}, tmp_path / "run")
