"""`across` over a sweep's table: its coordinates, its figures, and the steps at which things happen."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from training.tiny_runs import coin_recipe, run_sweeps_inline, tiny

import mechstat
from mechstat import MechstatError, across, compare, crossing
from mechstat.checkpoints.stored_tasks import task_maker

RECIPE = tiny(task={"name": "markov", "orders": [1], "length": 5}, training={"snapshot_steps": [0]})
RIVALS = ["memorising", "generalising"]
POOL = "task.pool_size"


def sweep(recipe, out, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        run_sweeps_inline(monkeypatch)
        return mechstat.sweep(recipe, out, device="cpu", progress=False, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(RECIPE, tmp_path_factory.mktemp("pools"), grid={POOL: [64, 2]}, seeds=[0, 1])


@pytest.fixture(scope="module")
def result(runs):
    return across(compare, runs, estimators=RIVALS, snapshots=True, unseen=True, n=16)


def test_each_run_is_on_its_own_task_and_means_stay_within_a_point(runs, result):
    assert result.coordinates == ["estimator", POOL, "step", "episodes_seen", "seed"]
    assert result.table[POOL].unique().tolist() == [2, 64]
    for size, folders in runs.groupby(POOL)["folder"]:
        models = [mechstat.load(folder) for folder in folders]
        alone = [compare(m, m.task, "memorising", episodes=m.task.sample(16, unseen=True)) for m in models]
        expected = [each.value("distance") for each in alone]
        found = [
            result.value("distance", estimator="memorising", step=6, seed=seed, **{POOL: size})
            for seed in (0, 1, "mean")
        ]
        assert found == pytest.approx([*expected, np.mean(expected)])
    assert not any("differ" in note for note in result.meta["notes"])
    assert mechstat.load(runs["folder"][3]).meta["name"].endswith("0/task.pool_size=2/seed-1")


def test_a_list_of_steps_picks_snapshots(runs, result):
    found = across(compare, runs[:1], estimators=RIVALS, snapshots=np.array([4, 0]), unseen=True, n=16)
    expected = result.table.query("`task.pool_size` == 64 and seed == '0' and step in (0, 4)")
    pd.testing.assert_frame_equal(found.table, expected.reset_index(drop=True))
    for steps, message in [([3], r"no snapshot at step 3, only at \[0, 2, 4, 6\]"), ([], "no steps"), (4, "list")]:
        with pytest.raises(MechstatError, match=message):
            across(compare, runs, snapshots=steps)


def test_all_runs_may_share_one_task_and_keep_their_fits(runs):
    task = mechstat.tasks.Markov(orders=(0, 1), length=5)
    found = across(mechstat.identify, runs, task, "blend", n=32)
    assert found.meta["task"] == repr(task)
    assert list(found.fitted) == [(2, "0"), (2, "1"), (64, "0"), (64, "1")]
    assert "All seeds at task.pool_size 64: " in repr(found)
    assert found.data["nearest"]["nearest"].tolist() == ["blend"] * 4


def test_there_are_figures_over_the_grid_over_steps_and_over_both(result, tmp_path):
    assert list(result.views)[:3] == ["phases", POOL, "step"]
    mean = result.plot(POOL).data[2]
    assert list(mean.x) == [2, 64]
    at = {"estimator": "memorising", "seed": "mean"}
    assert list(mean.y) == [result.value("distance", step=6, **at, **{POOL: size}) for size in (2, 64)]
    assert list(result.plot("step").data[0].x) == [0, 2, 4, 6]
    again = mechstat.Result.load(result.save(tmp_path / "result.json"))
    assert all(again.plot(view).to_json() == result.plot(view).to_json() for view in result.views)


def test_lists_and_none_are_coordinates_and_failed_runs_are_named(tmp_path):
    grid = {POOL: [2, None], "task.orders": [[0, 1]], "training.lr": [1e-3, 1e30]}
    runs = sweep(RECIPE, tmp_path, grid=grid)
    found = across(compare, runs, estimators=["uniform", "bayes"], by="order", n=16)
    assert found.table[POOL].unique().tolist() == ["2", "None"]
    assert found.value("distance", estimator="bayes", order=1, **{POOL: 2, "task.orders": [0, 1]}) > 0
    assert runs["folder"][1] in found.meta["notes"][0]
    assert all(found.plot(view).data for view in found.views)
    with pytest.raises(MechstatError, match="None of the table's runs has finished"):
        across(compare, runs[runs["status"] == "failed"])


def test_runs_that_differ_are_never_averaged_as_seeds(runs):
    with pytest.raises(MechstatError, match=r"more than their seed: task\.pool_size"):
        across(compare, runs.iloc[[0, 3]].drop(columns=POOL))
    with pytest.raises(MechstatError, match="column `folder`"):
        across(compare, runs.drop(columns="folder"))
    with pytest.raises(MechstatError, match="no parameter `unseen`"):
        across(compare, "induction", mechstat.tasks.mess3(), unseen=True)


def test_a_users_class_gives_each_run_its_own_parameters(tmp_path):
    runs = sweep(coin_recipe(tmp_path), tmp_path / "runs", grid={"task.length": [2, 3]})
    with pytest.raises(MechstatError, match="your task's class"):
        across(mechstat.evaluate, runs)
    found = across(mechstat.evaluate, runs, task_maker(f"{tmp_path}/coin.py:Coin"), by="query", n=4)
    assert found.table.groupby("task.length")["query"].max().to_dict() == {2: 1, 3: 2}


def planted(model, task, position):
    """Rivals predict 0, 1 and 2, and the model a number that depends on its seed and step."""
    task = mechstat.tasks.Regression(dim=1, n_points=1)

    def constant(number):
        return lambda episodes: np.full((len(episodes), 1, 1), number)

    rivals = {name: constant(number) for number, name in enumerate("abc")}
    return compare(constant(position(model.meta["seed"], model.meta["step"])), task, rivals, n=4)


def test_the_nearest_changes_where_the_distances_cross(runs):
    speeds = [0.3, 0.22]
    found = across(planted, runs, position=lambda seed, step: speeds[seed] * step, snapshots=True)
    changes = found.data["changes"].query("`task.pool_size` == 2").set_index(["before", "after", "seed"])
    own = [0.5 / speed for speed in speeds]
    assert changes["value"].tolist() == pytest.approx([*own, np.mean(own), 5, math.nan], nan_ok=True)
    assert changes.loc[("a", "b", "1"), ["low", "high"]].tolist() == [2, 4]
    _, high = stats.t.interval(0.95, 1, np.mean(own), stats.sem(own))
    assert changes.loc[("a", "b", "mean"), ["low", "high"]].tolist() == pytest.approx([0, high])
    assert sum("changes from" in note for note in found.meta["notes"]) == 2

    phases = found.data["phases"].query("`task.pool_size` == 2")
    assert phases["nearest"].tolist() == ["a", "b", "b", "c"]
    assert phases["agreement"].tolist() == [1, 0.5, 1, 0.5]
    # Each algorithm has a pale shade and then a full one.
    assert [list(row) for row in found.plot().data[0].z] == [[1, 2, 3, 4]] * 2


def test_seeds_that_agree_are_timed_no_better_than_their_snapshots(runs):
    found = across(planted, runs[:2], position=lambda seed, step: step / 6, snapshots=True)
    assert found.data["changes"].iloc[-1][["seed", "value", "low", "high"]].tolist() == ["mean", pytest.approx(3), 2, 4]
    unchanging = across(planted, runs[:2], position=lambda seed, step: 0, snapshots=True)
    assert unchanging.data["changes"].empty


def curves(**by_seed):
    rows = [
        {"step": 10 * index, "seed": seed, "metric": "loss", "value": value, "low": math.nan, "high": math.nan}
        for seed, values in by_seed.items()
        for index, value in enumerate(values)
    ]
    return mechstat.Result(pd.DataFrame(rows), {"notes": []})


def test_a_crossing_is_the_last_one_and_a_mean_needs_every_seed():
    found = crossing(curves(a=[4, 0, 3, -1, 0], b=[math.inf, 0, 0, 0, 0], c=[2, math.nan, 0, 0, 0]), "loss", 1)
    assert found.table["value"].tolist() == pytest.approx([25, 5, 10, 40 / 3])
    assert set(found.table["ends"]) == {"below"}
    assert found.plot().data
    mixed = crossing(curves(a=[2, 0], b=[0, 2], c=[0, 0]), "loss", 1)
    assert mixed.table.query("seed != 'mean'")["value"].tolist() == pytest.approx([5, math.nan, 5], nan_ok=True)
    assert mixed.table.query("seed == 'mean'")["value"].isna().all()
    assert "doesn't cross" in repr(mixed)


def test_a_crossing_keeps_the_warnings_of_its_curves(runs):
    failed = pd.concat([runs[:2], pd.DataFrame({"folder": ["lost"], "status": ["failed"]})])
    unlike = {"small": runs["folder"][0], "large": runs["folder"][2]}
    for given, warning in [(failed, "are left out: lost."), (unlike, "their mean is not one over seeds")]:
        assert warning in repr(crossing(across(mechstat.evaluate, given, snapshots=[0, 6], n=4), "loss", 1))


def test_doubts_at_an_earlier_snapshot_reach_the_curves_and_their_crossing(runs):
    def doubted_at_first(model, task):
        result = mechstat.evaluate(model, task, n=64)
        doubts = {"doubtful": result.table[:1].assign(doubt="few episodes")} if model.meta["step"] == 0 else {}
        return dataclasses.replace(result, data=doubts)

    found = across(doubted_at_first, runs["folder"][0], snapshots=[0, 6])
    assert found.meta["model"] == mechstat.load(runs["folder"][0]).meta["name"]
    assert repr(found).count("]*") == 1
    assert "rests on are in doubt" in repr(crossing(found, "loss", 1))
    for result in (found, crossing(found, "loss", 1)):
        assert any("At earlier snapshots, some intervals are in doubt" in note for note in result.meta["notes"])
        assert result.data["doubtful"][["step", "seed"]].to_numpy().tolist() == [[0, "0"]]


def test_a_crossing_follows_steps_or_a_key_of_the_grid(result):
    ends = [result.value("distance", estimator="memorising", step=6, seed=0, **{POOL: size}) for size in (2, 64)]
    found = crossing(result, "distance", np.mean(ends), along=POOL)
    assert found.value(POOL, estimator="memorising", step=6, seed=0) == pytest.approx(33)
    assert crossing(result, "distance", 0.1).coordinates == ["estimator", POOL, "ends", "seed"]
    for arguments, along, message in [
        ((result, "distanse", 1), "step", "Did you mean"),
        ((result, "distance", math.nan), "step", "finite"),
        ((result, "distance", 1), "estimator", "not all numbers"),
        ((found, POOL, 1), "stp", "Unknown coordinate"),
    ]:
        with pytest.raises(MechstatError, match=message):
            crossing(*arguments, along=along)


def test_uniform_is_offered_by_name_and_only_so(runs):
    model = mechstat.load(runs["folder"][0])
    log_q = model.predict(model.task.sample(8)).log_softmax(-1)
    expected = -math.log(3) - log_q.mean().item()
    assert compare(model, model.task, "uniform", n=8).value("distance") == pytest.approx(expected, abs=1e-6)
    assert "uniform" not in set(compare(model, model.task, n=8).table["estimator"])


def test_a_lead_within_the_noise_is_no_change_and_widens_the_next(runs):
    task = mechstat.tasks.Regression(dim=1, n_points=1)
    rivals = {name: lambda episodes, sign=sign: sign * episodes.inputs["x"] for name, sign in (("a", 1), ("b", -1))}

    def leaning(model, _, leans):
        def predict(episodes):
            x = episodes.inputs["x"]
            alternating = 1 - 2 * (np.arange(len(x)) % 2)
            return (leans[model.meta["step"]] + alternating[:, None, None]) / (x + (x == 0)).numpy()

        return compare(predict, task, rivals, n=64)

    wavering = across(leaning, runs[:1], leans={0: 0.01, 2: -0.01, 4: 0.01, 6: -0.01}, snapshots=True)
    assert wavering.data["nearest"]["nearest"].tolist() == ["a", "b", "a", "b"]
    assert wavering.data["changes"].empty
    settling = across(leaning, runs[:1], leans={0: 2, 2: 0.01, 4: -0.01, 6: -2}, snapshots=True)
    assert settling.data["changes"].iloc[0, -3:].tolist() == pytest.approx([3, 0, 6], abs=0.01)


def test_families_that_identify_ties_are_not_drawn_as_a_clear_win():
    task = mechstat.tasks.Regression(dim=2, active_dims=(2,), n_points=4, noise_std=0.5)

    def of_bayes(model, _):
        return mechstat.identify(task.bayes, task, ["ridge", "bayes_refitted"], n=32)

    assert across(of_bayes, "induction").data["nearest"][["nearest", "clear"]].to_numpy().tolist() == [["ridge", False]]


def test_unlike_default_counterfactuals_are_not_joined(tmp_path):
    recipe = tiny(task={"name": "markov", "orders": [0, 1], "length": 5})
    runs = sweep(recipe, tmp_path, grid={POOL: [3, 64]})
    with pytest.raises(MechstatError, match="different counterfactuals"):
        across(mechstat.patch, runs, n=4)


def test_a_monitor_cannot_redraw_the_pool_unawares(tmp_path):
    recipe = tiny(task={"name": "markov", "orders": [0, 1], "length": 5, "pool_size": 6})
    with pytest.raises(MechstatError, match="draws other members"):
        mechstat.train(recipe | {"monitors": {"first": {"orders": [1]}}}, tmp_path, progress=False)
