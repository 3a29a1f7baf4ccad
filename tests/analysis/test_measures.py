"""evaluate, compare, the lenses and the weight analyses, against SciPy and plain formulas."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from small import TASKS, small_model, values

import mechstat
from mechstat import MechstatError, tasks


def test_evaluate_and_compare_on_a_binary_task():
    task = TASKS["mean-shift"]
    model, episodes = small_model(task), task.sample(700, seed=3)
    ours, bayes = (p[:, 0, 0].double().numpy() for p in (model.predict(episodes), task.bayes(episodes)))
    y, p, q = episodes.targets[:, 0].numpy(), special.expit(bayes), special.expit(ours)

    scores = mechstat.evaluate(model, task, n=700, seed=3)
    assert scores.value("accuracy", predictor="model") == pytest.approx(((ours > 0) == y).mean())
    assert scores.value("loss", predictor="bayes") == pytest.approx(-stats.bernoulli.logpmf(y, p).mean())
    compared = mechstat.compare(model, task, n=700, seed=3)
    kl = special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)
    assert compared.value("distance", estimator="bayes") == pytest.approx(kl.mean())
    assert compared.value("pearson", estimator="bayes") == pytest.approx(stats.pearsonr(ours, bayes)[0])
    assert compared.value("spearman", estimator="bayes") == pytest.approx(stats.spearmanr(ours, bayes)[0], abs=1e-5)
    points = compared.data["scatter_bayes"]
    assert points["fitted"].to_numpy() == pytest.approx(np.polyval(np.polyfit(bayes, ours, 1), points["x"]))


def test_chosen_queries_groups_and_centred_logits():
    task = TASKS["markov"]
    model, episodes = small_model(task), task.sample(100)
    chosen = episodes[episodes.latents["order"] == 2]
    ours, bayes = (p[:, -3:].double().numpy() for p in (model.predict(chosen), task.bayes(chosen)))
    result = mechstat.compare(model, task, "bayes", episodes=episodes, queries=slice(-3, None), by="order")
    kl = special.rel_entr(special.softmax(bayes, -1), special.softmax(ours, -1)).sum(-1)
    assert result.value("distance", order=2) == pytest.approx(kl.mean())
    centred = ((p - p.mean(-1, keepdims=True)).ravel() for p in (ours, bayes))
    assert result.value("pearson", order=2) == pytest.approx(stats.pearsonr(*centred)[0])


def test_unanswered_queries_are_left_out_and_counted():
    task = TASKS["markov"]
    model, episodes = small_model(task), task.sample(50)
    raw = task.estimators()["order_2_raw"](episodes)
    assert raw.isneginf().any()
    kl = special.rel_entr(raw.exp().numpy(), model.predict(episodes).double().softmax(-1).numpy()).sum(-1)
    result = mechstat.compare(model, task, "order_2_raw", episodes=episodes)
    assert result.value("left_out") == np.isnan(kl).sum() > 0
    assert result.value("distance") == pytest.approx(np.nanmean(kl))
    assert "left out, and counted as left_out, for order_2_raw" in repr(result)
    assert mechstat.evaluate(model, task, episodes=episodes).value("loss", predictor="order_1_raw") == math.inf


def test_the_ranking_tells_real_gaps_from_noise():
    task = TASKS["mean-shift"]

    def tilted(by):
        return lambda episodes: task.bayes(episodes) + by * episodes.inputs["query_x"][:, None, :1].sign()

    result = mechstat.compare(task.bayes, task, {"far": tilted(2), "up": tilted(0.3), "down": tilted(-0.3)}, n=512)
    verdicts = result.data["ranking"].set_index("estimator")["verdict"]
    assert verdicts["far"] == "further"
    assert {verdicts["up"], verdicts["down"]} == {"nearest", "indistinguishable"}
    assert "indistinguishable" in result.meta["notes"][0]


@pytest.mark.parametrize("lens", [mechstat.logit_lens, mechstat.tuned_lens])
@pytest.mark.parametrize("norm_placement", ["pre", "post"])
def test_the_last_lens_entry_is_the_output(lens, norm_placement):
    task = TASKS["multi-class"]
    result = lens(small_model(task, norm_placement), task, "model", n=64)
    sites = ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_{s}" for i in (0, 1) for s in ("mid", "post"))]
    assert list(result.table["site"].unique()) == sites
    assert values(result, "distance")[-1] == pytest.approx(0, abs=1e-9)
    assert values(result, "distance")[0] > 1e-4


@torch.no_grad()
def test_the_lens_normalises_each_stream_by_its_own_scale():
    task = TASKS["regression"]
    model, episodes = small_model(task), task.sample(32)
    resid = model.run_with_cache(episodes)[1]["resid_mid", 0][:, ::2]
    reading = torch.nn.functional.layer_norm(resid, (8,), model.ln_final.w, model.ln_final.b) @ model.W_U + model.b_U
    expected = float((reading - task.oracle(episodes)).square().mean())
    result = mechstat.logit_lens(model, task, episodes=episodes)
    assert result.value("distance", site="blocks.0.hook_resid_mid") == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_the_tuned_lens_undoes_a_linear_last_step():
    """With a linear last layer the output is an affine map of the stream before it, which only tuning reads."""
    task = TASKS["mean-shift"]
    model = small_model(task, normalization_type=None, act_fn="relu")
    model.blocks[1].mlp.b_in += 30
    model.blocks[1].mlp.b_out -= 30 * model.blocks[1].mlp.W_out.sum(0)
    plain, tuned = (
        lens(model, task, "model", n=256).value("distance", site="blocks.1.hook_resid_mid")
        for lens in (mechstat.logit_lens, mechstat.tuned_lens)
    )
    assert tuned < 1e-3 < 0.02 < plain


@torch.no_grad()
def test_ov_alignment_of_a_token_model_and_its_random_band():
    task = TASKS["markov"]
    model = small_model(task)
    written, readouts = model.W_E @ model.OV[1, 0].AB, (model.W_U - model.W_U.mean(1, keepdim=True)).T
    expected = float(torch.cosine_similarity(written, readouts).mean())
    assert mechstat.ov_alignment(model, task).value("cosine", layer=1, head=0) == pytest.approx(expected, abs=1e-6)
    # The squared cosine of two random directions in 8 dimensions is Beta(1/2, 7/2).
    band = mechstat.ov_alignment(small_model(TASKS["mean-shift"])).meta["random_band"]
    assert band[1] == pytest.approx(stats.beta.ppf(0.95, 0.5, 3.5) ** 0.5, abs=0.02)
    with pytest.raises(MechstatError, match="no labels"):
        mechstat.ov_alignment(small_model(TASKS["mean-shift"], label_binding="none"))


def test_a_probe_finds_what_is_there_and_nothing_in_noise():
    model = mechstat.load("kernel-smoother")

    def smoothed(episodes):
        return model.task.estimators()["kernel_scaled"](episodes).sigmoid()

    def first_point(episodes):
        return episodes.inputs["context_x"][:, 0]

    result = mechstat.probe(model, model.task, [smoothed, first_point], n=512)
    before, after = values(result, "r2", statistic="smoothed")
    assert before < 0.05 < 0.999 < after
    assert values(result, "r2", statistic="first_point").max() < 0.02
    assert values(result, "r2_shuffled").max() < 0.05
    assert values(result, "r2_untrained", statistic="smoothed").max() < 0.9


def test_a_probe_is_scored_on_held_out_episodes():
    """With more dimensions than episodes, a probe scored on what it was fitted to would reach 1."""
    task = tasks.MeanShift(dim=64, n_context=2, shift_std=0)
    model = small_model(task, d_model=64)
    result = mechstat.probe(model, task, lambda episodes: episodes.latents["mu"][:, :1], n=48)
    assert values(result, "r2").max() < 0.2


def test_interchange_finds_the_planted_direction():
    model = mechstat.load("kernel-smoother")

    def vote(base, source):
        return 4 * model.task.estimators()["kernel_scaled"](source).sigmoid() - 2

    result = mechstat.interchange(model, model.task, vote, "blocks.0.hook_resid_post", rank=1, n=128)
    assert result.value("explained", subspace="whole") == pytest.approx(1, abs=1e-4)
    assert result.value("explained", subspace="learned") > 0.9
    assert result.value("explained", subspace="random") < 0.3


@pytest.mark.parametrize("prior", [0.5, 0.9, 0.1])
@pytest.mark.parametrize("task", [tasks.Markov(orders=(1, 3), length=32), tasks.Regression(n_points=12)], ids=repr)
def test_occam_recovers_a_planted_prior(task, prior):
    def planted(episodes):
        mixture = task.mixture(episodes)
        posterior = (torch.tensor([prior, 1 - prior]).log() + mixture.log_evidence).softmax(-1)
        mean = (posterior[..., None] * task.output.expectation(mixture.predictions)).sum(2)
        return mean if isinstance(task.output, mechstat.Real) else mean.log()

    result = mechstat.occam(planted, task, n=128)
    assert values(result, "prior") == pytest.approx([prior, 1 - prior], abs=1e-3)
    lean = values(result, "weight")[0] - values(result, "bayes_weight")[0]
    assert np.sign(round(lean, 6)) == np.sign(prior - 0.5)


def test_occam_weighs_three_hypotheses():
    task, weights = tasks.Markov(orders=(1, 2, 3), length=24), torch.tensor([0.2, 0.5, 0.3])

    def blend(episodes):
        return (weights[:, None] * task.mixture(episodes).predictions.exp()).sum(2).log()

    assert values(mechstat.occam(blend, task, n=64), "weight") == pytest.approx(weights.tolist(), abs=1e-5)


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    task = TASKS["markov"]
    model = small_model(task)
    calls = [
        lambda: mechstat.patch(model, task, "resample_chain", n=20),
        lambda: mechstat.ablate(model, task, "resample", n=20),
        lambda: mechstat.probe(model, task, "counts_1", n=20),
        lambda: mechstat.logit_lens(model, task, n=20),
    ]
    whole = [call().table for call in calls]
    monkeypatch.setattr(mechstat.Model, "chunk_size", lambda self, episodes: 7)
    for call, table in zip(calls, whole, strict=True):
        np.testing.assert_allclose(call().table.iloc[:, -3:], table.iloc[:, -3:], atol=2e-4)


def test_an_analysis_never_holds_more_than_a_chunk(monkeypatch):
    task, sizes = TASKS["mean-shift"], []
    model = small_model(task)
    monkeypatch.setattr("mechstat.subject.subject._CHUNK_ELEMENTS", {"cpu": 7 * 16 * 50})
    model.add_hook("blocks.0.hook_resid_pre", lambda activation, hook: sizes.append(len(activation)))
    mechstat.logit_lens(model, task, n=600)
    assert (max(sizes), sum(sizes)) == (50, 600)


def test_across_gives_each_seed_and_a_t_interval():
    task = TASKS["variance"]
    models = {seed: small_model(task, seed=seed) for seed in range(3)}
    result = mechstat.across(mechstat.compare, models, task, "bayes", n=64)
    own = [mechstat.compare(model, task, "bayes", n=64).value("distance") for model in models.values()]
    rows = result.table.query("metric == 'distance'").set_index("seed")
    assert rows["value"].tolist() == pytest.approx([*own, np.mean(own)])
    assert tuple(rows.loc["mean", ["low", "high"]]) == pytest.approx(
        stats.t.interval(0.95, 2, np.mean(own), stats.sem(own))
    )
    assert len(result.plot().data) == 4


def test_across_snapshots_in_order_of_training(tmp_path):
    task = TASKS["variance"]
    recipe = {"model": {"d_model": 8, "n_layers": 1}, "training": {"steps": 10, "eval_every": 3, "eval_episodes": 8}}
    model = mechstat.train(recipe, tmp_path, task=task)
    result = mechstat.across(mechstat.compare, tmp_path, task, "bayes", snapshots=True, n=32)
    assert result.table["step"].unique().tolist() == [3, 6, 9, 10]
    assert result.value("distance", step=10) == pytest.approx(
        mechstat.compare(model, task, "bayes", n=32).value("distance")
    )
    assert result.plot().layout.xaxis.title.text == "episodes seen"
