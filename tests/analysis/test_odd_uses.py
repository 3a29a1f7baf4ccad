"""Legitimate but unusual calls, each of which could give a misleading number with no error."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from small import TASKS, small_model, values

import mechstat
from mechstat import Component, MechstatError, tasks

A, M = TASKS["mean-shift"], TASKS["markov"]


def test_a_probe_with_as_many_rows_as_dimensions_does_not_interpolate():
    model = mechstat.load("markov-1-3")
    result = mechstat.probe(model, model.task.replace(length=48), "order_posterior", queries=-1, n=128)
    assert values(result, "r2").min() > -1
    assert values(result, "r2")[-1] > 0.3


def test_a_probe_by_group_equals_a_probe_on_that_group():
    model = small_model(M)
    grouped, alone = (mechstat.probe(model, M, "counts_0", n=64, **k) for k in ({"by": "query"}, {"queries": 5}))
    assert values(grouped, "r2", query=5) == pytest.approx(values(alone, "r2"))
    constant = mechstat.probe(model, M, lambda episodes: episodes.latents["order"], by="order", n=64)
    assert np.isnan(values(constant, "r2")).all()
    assert "doesn't vary" in repr(constant)


def test_a_probe_leaves_out_infinite_values():
    def partly_infinite(episodes):
        x = episodes.inputs["query_x"]
        return x.masked_fill(x > 2, -math.inf)

    result = mechstat.probe(small_model(A), A, partly_infinite, n=128)
    assert values(result, "r2")[0] > 0.999
    assert values(result, "left_out")[0] == (A.sample(128).inputs["query_x"] > 2).any(1).sum()


def test_an_interchange_that_changes_nothing_is_not_divided_by():
    options = {"counterfactual": "resample_shift", "steps": 1, "n": 16}
    result = mechstat.interchange(small_model(A), A, "centred_query", "blocks.0.hook_resid_post", **options)
    assert np.isnan(values(result, "recovered")).all()
    assert "unmoved" in repr(result)


def test_a_function_that_edits_its_argument_harms_nothing():
    def vandal(episodes):
        episodes.inputs["query_x"].numpy()[:] = 0
        return A.bayes(episodes).numpy()[::-1]

    model, episodes = small_model(A), A.sample(16)
    result = mechstat.compare(model, A, {"vandal": vandal, "bayes": A.bayes}, episodes=episodes)
    mechstat.probe(model, A, vandal, episodes=episodes)
    assert torch.equal(episodes.inputs["query_x"], A.sample(16).inputs["query_x"])
    assert result.value("distance", estimator="bayes") == mechstat.compare(model, A, "bayes", n=16).value("distance")


@pytest.mark.slow
def test_results_and_pages_say_what_changes_their_meaning(tmp_path):
    model = small_model(A)
    assert "task's own distribution" not in repr(mechstat.ablate(model, A, n=4))
    assert "task's own distribution" in repr(mechstat.ablate(model, A, episodes=A.sample(4)))
    assert "bidirectional" in repr(mechstat.evaluate(small_model(M, attention_dir="bidirectional"), M, n=4))
    with model.hooks([("blocks.0.attn.hook_z", lambda z, hook: 0 * z)]):
        assert mechstat.evaluate(model, A, n=4).meta["hooked"]
        page = mechstat.report(model, out=tmp_path / "page.html", n=16).read_text("utf-8")
    assert "<strong>The model ran with hooks attached" in page


@pytest.mark.parametrize(
    ("positions", "same_as"),
    [(np.array_split(np.arange(6), 2), [[0, 1, 2], [3, 4, 5]]), (slice(-2, None), [5, 6]), (np.int64(2), [2])],
    ids=["arrays", "slice", "numpy int"],
)
def test_positions_in_other_spellings(positions, same_as):
    model = small_model(A)
    found, expected = (
        mechstat.patch(model, A, "flip_labels", "resid_pre", positions=p, n=4) for p in (positions, same_as)
    )
    assert found.table.equals(expected.table)


def test_across_keeps_every_seeds_notes():
    result = mechstat.across(mechstat.patch, {0: small_model(A), 1: small_model(A, seed=1)}, A, "flip_labels", n=8)
    assert [note[:7] for note in result.meta["notes"]] == ["Too few", "Seed 0:", "Seed 1:", "Heads h"]
    assert result.value("recovered", layer=0, head=0, seed=1) == values(result, "recovered", seed="1")[0]


def test_a_prior_at_its_limit_is_called_so():
    result = mechstat.occam(M.estimators()["order_2"], M, n=32)
    assert "ran to its limit" in repr(result)


def test_what_cannot_be_answered_is_refused():
    with pytest.raises(MechstatError, match="must write to the residual stream"):
        mechstat.path_patch(small_model(A), A, "flip_labels", [Component("v", 1)])
    with pytest.raises(MechstatError, match=r"model.float\(\)"):
        mechstat.patch(small_model(A).bfloat16(), A, "flip_labels")
    with pytest.raises(MechstatError, match="returned None"):
        mechstat.compare(small_model(A), A, {"forgetful": lambda episodes: None})
    with pytest.raises(MechstatError, match="inference_mode"), torch.inference_mode():
        mechstat.evaluate(A.bayes, A)


def test_two_classes_as_a_categorical_output_have_an_ov_alignment():
    model = small_model(tasks.MultiClass(n_classes=2))
    written = model.embed.W_y[0] @ model.OV[0, 1].AB
    expected = torch.cosine_similarity(written, model.W_U[:, 1] - model.W_U[:, 0], 0).item()
    assert mechstat.ov_alignment(model).value("cosine", layer=0, head=1) == pytest.approx(expected, abs=1e-6)


def test_default_active_dims_follow_a_new_dim():
    assert tasks.Regression().replace(dim=20) == tasks.Regression(dim=20)
    assert tasks.Regression(active_dims=(3, 10)).replace(dim=20).active_dims == (3, 10)


def test_unsigned_tokens():
    episodes, model = M.sample(3), small_model(M)
    unsigned = episodes.replace(tokens=episodes.inputs["tokens"].numpy().astype(np.uint16))
    assert torch.equal(model.predict(unsigned), model.predict(episodes))


def test_a_uniform_prediction_correlates_with_nothing():
    result = mechstat.compare(small_model(TASKS["mess3"]), TASKS["mess3"], "window_0", n=32)
    assert np.isnan([result.value("pearson"), result.value("spearman")]).all()


def test_a_wild_estimator_is_named_and_does_not_set_the_scale():
    task = TASKS["regression"]
    result = mechstat.evaluate(task.bayes, task, n=2048)
    assert "Off the scale: least_squares_2" in result.views["loss"].caption
    assert result.plot().layout.xaxis.range[1] < result.value("loss", predictor="least_squares_2")


def test_occam_says_when_a_wild_hypothesis_sets_the_pooled_weights():
    regression = TASKS["regression"]
    assert "disagree most" in repr(mechstat.occam(regression.bayes, regression, n=1024))
    assert "disagree most" not in repr(mechstat.occam(M.bayes, M, n=64))


def test_the_ranking_of_estimators_that_beat_each_other_in_a_circle_does_not_depend_on_their_order():
    task = tasks.Sequential(dim=1, length=2)
    offsets = {"a": (1, 1), "b": (0.9, math.nan), "c": (0.3, 2)}
    rivals = {name: lambda e, by=by: task.bayes(e) + torch.tensor(by)[:, None] for name, by in offsets.items()}
    results = [
        mechstat.compare(task.bayes, task, {k: rivals[k] for k in order}, n=64) for order in permutations(rivals)
    ]
    for result in results:
        assert result.data["ranking"]["estimator"].tolist() == ["a", "b", "c"]
        assert result.data["ranking"]["verdict"].tolist() == ["nearest", "nearer where it answers", "further"]
        assert "No estimator is nearest throughout" in repr(result)


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [("log_evidence", lambda x: x.flip(-1), "don't give bayes"), ("prior", lambda x: 2 * x, "sum to 1")],
)
def test_check_task_notices_a_mixture_that_is_not_the_tasks_bayes(field, spoil, message):
    class Spoilt(tasks.Markov):
        def bayes(self, episodes):
            return M.bayes(episodes)

        def mixture(self, episodes):
            right = super().mixture(episodes)
            return right._replace(**{field: spoil(getattr(right, field))})

    with pytest.raises(MechstatError, match=message):
        mechstat.check_task(Spoilt(M.orders, length=M.length), n=64)
