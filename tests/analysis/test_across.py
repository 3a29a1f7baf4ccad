"""`across` averages only what it may, and reads only the snapshots of the run that it was given."""

import pytest
from small import TASKS, small_model
from training.tiny_runs import tiny, train

import mechstat
from mechstat import MechstatError

TASK = TASKS["markov"]


@pytest.mark.parametrize("change", [{"d_model": 16}, {"n_layers": 1}, {"act_fn": "relu"}], ids=str)
def test_unlike_models_are_refused_in_a_list_and_noted_in_a_dict(change):
    models, (field,) = [small_model(TASK), small_model(TASK, **change)], change
    with pytest.raises(MechstatError, match=f"more than their seed: {field}\\."):
        mechstat.across(mechstat.evaluate, models, TASK, n=4)
    result = mechstat.across(mechstat.evaluate, dict(zip("ab", models, strict=True)), TASK, n=4)
    assert f"These runs differ in {field}," in repr(result)
    assert "mean" in set(result.table["seed"])


def test_seeds_may_differ_in_their_best_step_but_not_in_how_long_they_trained(tmp_path):
    first, second = (train(tiny(training={"seed": seed}), tmp_path / str(seed)) for seed in range(2))
    second.meta["step"] = 4
    del second.meta["recipe"]["training"]["momentum"]  # as a run of the first release has it
    assert mechstat.across(mechstat.evaluate, [first, second], first.task, n=4).meta["seeds"] == ["0", "1"]
    with pytest.raises(MechstatError, match="steps trained"):
        mechstat.across(mechstat.evaluate, [tmp_path / "0/snapshots/step-0000002", second], first.task, n=4)


def test_snapshots_of_another_run_and_hooks_that_would_be_dropped_are_refused(tmp_path):
    model = train(tiny(), tmp_path / "run")
    with model.hooks([("hook_embed", lambda x, hook: 0 * x)]), pytest.raises(MechstatError, match="can't follow"):
        mechstat.across(mechstat.evaluate, model, model.task, snapshots=True, n=4)
    (tmp_path / "run").rename(tmp_path / "old")
    train(tiny(training={"lr": 0.1}), tmp_path / "run")
    with pytest.raises(MechstatError, match="is not from the run that made"):
        mechstat.across(mechstat.evaluate, model, model.task, snapshots=True, n=4)


@pytest.mark.parametrize(
    ("analysis", "metric", "low", "high"),
    [
        (mechstat.compare, "distance", 0, float("inf")),
        (mechstat.compare, "pearson", -1, 1),
        (mechstat.head_scores, "self", 0, 1),
        (mechstat.ov_alignment, "cosine", -1, 1),
    ],
)
def test_the_interval_of_a_mean_stays_in_the_metrics_range(analysis, metric, low, high):
    models = [small_model(TASK, seed=seed) for seed in range(2)]
    means = mechstat.across(analysis, models, TASK, n=8).table.query("seed == 'mean' and metric == @metric")
    assert means["low"].min() == low
    assert means["high"].max() <= high
