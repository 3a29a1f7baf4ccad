"""`explain` finds what was planted and nothing else, and its proof can be repeated with plain hooks."""

from functools import cache

import numpy as np
import pytest
import torch
from interop.guests import bridge, hugging_face
from small import TASKS, small_model
from training.tiny_runs import tiny

import mechstat
from mechstat import MechstatError
from mechstat.analysis.heads.formulas.relations import relations_of
from mechstat.checkpoints import zoo


class Loudest(mechstat.Task):
    """The answer is the mean second coordinate of the points so far, weighted by exp(2 x the first)."""

    output = mechstat.Real()
    form = mechstat.Vectors(dim=2, length=8)

    def draw(self, n, rng):
        x = torch.from_numpy(rng.standard_normal((n, 8, 2)))
        weights = (2 * x[..., 0]).exp()
        return mechstat.Episodes({"x": x}, (weights * x[..., 1]).cumsum(1) / weights.cumsum(1), {"hidden": x[:, 0, 0]})


def with_relation(function, name="loudness"):
    class Extended(Loudest):
        def relations(self):
            return {name: ("loud points", function)}

    return Extended()


def loudness(episodes):
    return episodes.inputs["x"][:, None, :, 0]


@torch.no_grad()
def loudest_model():
    config = {"n_layers": 1, "d_model": 2, "n_heads": 1, "d_head": 1, "attn_only": True, "normalization_type": None}
    model = mechstat.Model.from_config(config, Loudest())
    for weight in model.parameters():
        weight.zero_()
    attention = model.blocks[0].attn
    model.embed.W_x[:] = torch.eye(2)
    attention.b_Q[:], attention.W_K[0, 0, 0], attention.W_V[0, 1, 0] = 2, 1, 1
    # The head drowns what the stream already holds.
    attention.W_O[0, 0, 0], model.W_U[0, 0] = 1e3, 1e-3
    return model


@cache
def explained(name, seed=None):
    model = mechstat.load(name, seed=seed)
    return model, mechstat.explain(model, model.task)


def roles(result):
    return {(row.layer, row.head): row.role for row in result.data["heads"].itertuples()}


def formulas(result):
    rows = result.table.query("metric == 'coefficient'")
    return {head: dict(zip(part["term"], part["value"], strict=True)) for head, part in rows.groupby(["layer", "head"])}


def distance_under(model, episodes, patterns):
    hooks = [(f"blocks.{layer}.attn.hook_pattern", lambda _, hook, p=p: p) for layer, p in enumerate(patterns)]
    with model.hooks(hooks):
        changed = model.predict(episodes).double()
    return model.task.output.distance(model.predict(episodes).double(), changed).mean().item(), changed


def even_patterns(model, like):
    allowed = torch.ones_like(like).tril() if model.cfg.attention_dir == "causal" else torch.ones_like(like)
    return allowed / allowed.sum(-1, keepdim=True)


def test_the_induction_circuit_gets_its_planted_terms_and_no_others():
    _, result = explained("induction")
    found = formulas(result)
    assert {head: set(terms) for head, terms in found.items()} == {(0, 1): {"back_1"}, (1, 2): {"match_0_1", "first"}}
    assert found[1, 2]["first"] < 0 < min(found[1, 2]["match_0_1"], found[0, 1]["back_1"])
    assert {head for head, role in roles(result).items() if role != "idle"} == set(found)
    assert min(result.value("faithfulness"), result.value("faithfulness_with_values")) > 0.99
    assert "attends to what followed this token" in repr(result)
    assert "saturated" in repr(result)


def test_the_kernel_smoother_gets_its_bandwidth():
    _, result = explained("kernel-smoother")
    terms = formulas(result)[0, 1]
    assert set(terms) == {"dot", "query"}
    assert terms["dot"] == pytest.approx(32**-0.5, rel=0.02)
    assert terms["query"] < -5
    assert roles(result)[0, 0] == roles(result)[0, 3] == "idle"
    assert min(result.value("faithfulness"), result.value("faithfulness_with_values")) > 0.99


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize(("task_name", "norm"), [("markov", "pre"), ("mean-shift", "post"), ("regression", "pre")])
def test_plain_hooks_give_the_same_proof(task_name, norm):
    model = small_model(task := TASKS[task_name], norm, relative_positions=2)
    # Random queries and keys follow no formula, so one head of each layer gets a liking for its own position.
    for block in model.blocks:
        block.attn.relative_bias.data[1, 0] += 3
    model.task, episodes = task, task.sample(32, seed=5)
    result = mechstat.explain(model, task, 3, episodes=episodes)
    patterns = result.fitted.patterns(episodes)
    even, real = even_patterns(model, patterns), model.run_with_cache(episodes)[1]
    (missed, prediction), (baseline, _) = (distance_under(model, episodes, each) for each in (patterns, even))
    torch.testing.assert_close(result.fitted.predict(episodes).double(), prediction, atol=1e-4, rtol=0)
    assert max(map(len, formulas(result).values())) <= 3
    assert result.value("faithfulness") == pytest.approx(1 - missed / baseline, abs=1e-4)
    for metric, source in {"distance": patterns, "distance_uniform": even}.items():
        alone = real["pattern", 0].clone()
        alone[:, 1] = source[0, :, 1]
        expected, _ = distance_under(model, episodes, [alone])
        assert result.value(metric, layer=0, head=1) == pytest.approx(expected, rel=1e-2, abs=1e-7)


def test_the_formulas_never_run_the_model_or_read_the_answer():
    model, result = explained("kernel-smoother")
    episodes = model.task.sample(4, seed=9)
    with model.hooks([("hook_embed", lambda *_, hook: pytest.fail("The model ran."))]):
        blind = result.fitted.patterns(mechstat.Episodes(episodes.inputs, 1 - episodes.targets))
    assert torch.equal(blind, result.fitted.patterns(episodes))


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("task_name", ["markov", "sequential", "regression"])
def test_no_relation_sees_further_than_its_query(task_name):
    task = TASKS[task_name]
    fitted, episodes = mechstat.explain(small_model(task), task, 1, n=2).fitted, task.sample(4)
    inputs = dict(episodes.inputs)
    for name, start in task.form.unseen(2).items():
        inputs[name] = torch.cat([inputs[name][:, :start], inputs[name].roll(1, 0)[:, start:]], 1)
    scenes = [fitted.scene(each) for each in (episodes, mechstat.Episodes(inputs, episodes.targets))]
    end = scenes[0].layout.query_positions([2])[0] + 1
    for relation in relations_of(scenes[0]):
        seen = [relation.values(s, []).expand(4, *s.distance.shape)[:, :end, :end].float().tril() for s in scenes]
        torch.testing.assert_close(*seen, atol=1e-5, rtol=0, msg=relation.name)


def test_a_head_outside_the_library_is_unexplained_until_the_task_supplies_its_relation():
    model = loudest_model()
    without = mechstat.explain(model, Loudest())
    assert roles(without) == {(0, 0): "unexplained"}
    assert without.value("faithfulness") < 0.5
    assert "unexplained, at a cost of" in repr(without)
    supplied = mechstat.explain(model, with_relation(loudness))
    assert formulas(supplied) == {(0, 0): {"loudness": pytest.approx(2, rel=1e-2)}}
    assert "attends to loud points" in repr(supplied)
    assert supplied.value("faithfulness_with_values") > 0.99


def test_a_head_that_needs_no_pattern_averages():
    model = loudest_model()
    model.blocks[0].attn.b_Q.data.zero_()
    result = mechstat.explain(model, Loudest(), n=16)
    assert roles(result) == {(0, 0): "averages"}
    assert np.isnan(result.value("faithfulness"))
    assert "too little to divide by" in repr(result)


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (lambda episodes: episodes.latents["hidden"][:, None, None], "a", "gets no latents"),
        (lambda episodes: loudness(episodes).roll(-1, 2), "a", "looks ahead"),
        (lambda episodes: episodes.inputs["x"], "a", "has shape"),
        (lambda episodes: loudness(episodes).log(), "a", "NaN"),
        (loudness, "dot", "already a relation's name"),
        (loudness, "a * b", "one word"),
    ],
)
def test_a_bad_relation_is_refused(function, name, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.explain(loudest_model(), with_relation(function, name), n=4)


def test_check_task_checks_relations():
    with pytest.raises(MechstatError, match="loudness looks ahead"):
        mechstat.check_task(with_relation(lambda episodes: loudness(episodes).roll(-1, 2)), n=64)


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("name", ["markov-1-3", "mean-shift", "regression-5-10"])
def test_an_untrained_model_gets_no_story(name):
    model = mechstat.load(name)
    task = model.task.replace(length=24) if name.startswith("markov") else model.task
    result = mechstat.explain(model.untrained(), task, n=16)
    assert "no algorithm to explain" in result.meta["summary"]
    assert result.meta["finding"] == "no formulas"
    assert "explained" not in roles(result).values()


@pytest.mark.usefixtures("quick_fits")
def test_a_prefix_shifts_no_relation():
    task = TASKS["markov"].replace(length=4)
    model = mechstat.wrap(bridge(hugging_face("gpt2")), task, prefix=[0, 1])
    episodes = task.sample(3)
    fitted = mechstat.explain(model, task, n=4).fitted
    assert fitted.patterns(episodes).shape == (2, 3, 2, 6, 6)
    scene, tokens = fitted.scene(episodes), episodes.inputs["tokens"]
    match = next(each for each in relations_of(scene) if each.name == "match_0_1").values(scene, [])
    assert torch.equal(match[:, 2:, 3:], tokens[:, :, None] == tokens[:, None, :-1])
    assert not match[:, :, :3].any()


@pytest.mark.usefixtures("quick_fits")
def test_interleaved_labels_are_known_only_where_they_stand():
    task = TASKS["mean-shift"]
    model, episodes = small_model(task, label_binding="interleaved"), task.sample(3)
    scene = mechstat.explain(model, task, n=4).fitted.scene(episodes)
    assert torch.equal(scene.sign[:, 1::2], 2 * episodes.inputs["context_y"].float() - 1)
    assert not scene.sign[:, ::2].any()


def test_across_says_whether_seeds_agree():
    models = {label: loudest_model() for label in "abc"}
    models["c"].blocks[0].attn.b_Q.data.zero_()
    result = mechstat.across(mechstat.explain, models, with_relation(loudness), n=16)
    assert "Seeds a, b: loudness in layer 0.\nSeed c: no formulas." in repr(result)
    assert result.value("coefficient", seed="mean", term="loudness") == pytest.approx(4 / 3, rel=1e-2)


@pytest.mark.slow
def test_across_says_when_a_term_appears(tmp_path):
    recipe = tiny(
        model={"attn_only": True, "n_layers": 1, "normalization_type": "none", "attention_dir": "causal"},
        training={"steps": 300, "lr": 2e-2, "batch_size": 64, "eval_every": 100, "snapshot_steps": [0]},
    )
    task = with_relation(loudness)
    model = mechstat.train({**recipe, "task": {}}, tmp_path / "run", task=task, progress=False)
    result = mechstat.across(mechstat.explain, model, task, snapshots=True, n=32)
    seen = result.data["first_seen"].query("metric == 'importance' and term == 'loudness'")
    assert seen["step"].item() in (100, 200, 300)
    assert result.value("importance", term="loudness", step=0) == 0
    assert result.plot("terms").data


@pytest.mark.slow
def test_the_intervals_of_coefficients_cover_their_mean_over_samples():
    """The relation is half noise, so the formula can't be exact."""
    task = with_relation(lambda episodes: loudness(episodes) + 0.3 * (9 * loudness(episodes)).sin())
    tables = [mechstat.explain(loudest_model(), task, 1, n=2, seed=seed).table for seed in range(40)]
    value, low, high = np.array([table.loc[0, ["value", "low", "high"]] for table in tables], dtype=float).T
    assert np.mean((low < value.mean()) & (value.mean() < high)) >= 0.85
    assert np.mean(high - low) < 6 * value.std()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed", "floor", "floor_with_values"),
    [
        ("markov-1-3", 0, 0.95, 0.85),
        ("mean-shift-fast", 0, 0.95, 0.85),
        ("variance", 0, 0.95, 0.85),
        *(("mean-shift", seed, 0.93, 0.85) for seed in zoo.seeds("mean-shift")),
        ("regression-5-10", 0, 0.6, 0),
    ],
)
def test_trained_models_are_explained(name, seed, floor, floor_with_values):
    model, result = explained(name, seed)
    episodes = model.task.sample(result.meta["n"], result.meta["seed"])
    patterns = result.fitted.patterns(episodes)
    missed, baseline = (distance_under(model, episodes, p)[0] for p in (patterns, even_patterns(model, patterns)))
    assert result.value("faithfulness") == pytest.approx(1 - missed / baseline, abs=1e-4)
    assert result.value("faithfulness") >= floor
    assert result.value("faithfulness_with_values") >= floor_with_values
    assert max(map(len, formulas(result).values())) <= 8
    check_every_claim(model, result)


def check_every_claim(model, result):
    episodes, fitted = model.task.sample(256 if model.task.form.n_queries == 1 else 32, seed=1), result.fitted
    rows = result.data["heads"].set_index(["layer", "head"])

    def alone(some, head):
        pattern = some.patterns(episodes)[head.layer, :, head.head]
        hook = f"blocks.{head.layer}.attn.hook_pattern"
        with model.hooks([(hook, lambda real, hook: real.select_scatter(pattern, 1, head.head))]):
            return model.predict(episodes)

    for head, formula in fitted.by_head.items():
        assert result.value("distance", **head._asdict()) < result.value("distance_uniform", **head._asdict())
        # The last term is the one that is worth least.
        shorter = fitted.changed({head: formula.only(range(len(formula.terms) - 1))})
        change = model.task.output.distance(alone(fitted, head), alone(shorter, head)).mean()
        if change < result.meta["threshold"] / 40:
            change = model.task.output.distance(fitted.predict(episodes), shorter.predict(episodes)).mean()
        assert change > result.meta["threshold"] / 40, head
    for (layer, head), reads in rows["reads"].items():
        if reads and "no feature" not in reads:
            assert result.value("value_explained", layer=layer, head=head) >= 0.5
    coefficients = result.table.query("metric == 'coefficient'")
    assert "".join(rows["formula"]).count("?") == (coefficients["low"] * coefficients["high"] <= 0).sum()
    assert ("No layer computes" in repr(result)) == coefficients["term"].str.contains("whitened_dot|residual").any()


@pytest.mark.slow
def test_the_late_voter_is_worded_by_its_centring():
    _, result = explained("mean-shift", 0)
    rows = result.data["heads"].set_index(["layer", "head"])
    assert "after centring" in rows.loc[(1, 2), "description"]
    assert "unexplained" not in set(rows.loc[0, "role"])
    widths = result.table.query("metric == 'coefficient'").eval("high - low")
    assert widths[widths < np.inf].max() < 100


@pytest.mark.usefixtures("quick_fits")
def test_skill_is_seen_at_a_single_early_query():
    model = mechstat.load("markov-1-3")
    assert mechstat.explain(model, model.task.replace(length=11), 1, n=2, queries=10).meta["has_program"]


@pytest.mark.usefixtures("quick_fits")
def test_labels_that_the_model_never_sees_reach_no_formula():
    task = TASKS["mean-shift"]
    scene = mechstat.explain(small_model(task, label_binding="none"), task, 1, n=2).fitted.scene(task.sample(4))
    assert not scene.episodes.inputs["context_y"].any()


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("task_name", ["markov", "mean-shift", "regression"])
def test_the_default_precision_may_be_double(task_name):
    torch.set_default_dtype(torch.float64)
    try:
        result = mechstat.explain(small_model(TASKS[task_name]), TASKS[task_name], 2, n=8)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.isfinite(result.value("faithfulness"))
