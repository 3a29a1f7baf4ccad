"""What a sweep runs, skips and reports. The runs happen in this process; test_workers.py has the real ones."""

import threading

import numpy as np
import pytest
from training.tiny_runs import contents, run_sweeps_inline, same_weights, tiny, train

import mechstat
from mechstat import MechstatError
from mechstat.training.plan import read_plan
from mechstat.training.sweeps import worker


@pytest.fixture(autouse=True)
def inline_pool(monkeypatch):
    return run_sweeps_inline(monkeypatch)


def sweep(out, recipe=None, **options):
    return mechstat.sweep(recipe or tiny(), out, **{"device": "cpu", "progress": False} | options)


def test_each_row_is_the_run_that_train_would_make(tmp_path):
    grid = {"training.optimizer": ["adamw", "muon"], "task.shift_std": [1.5]}
    runs = sweep(tmp_path / "sweep", grid=grid, seeds=np.arange(2), overrides={"training.keep": "best"})
    assert runs[["training.optimizer", "seed"]].to_numpy().tolist() == [
        [o, s] for o in ("adamw", "muon") for s in (0, 1)
    ]
    assert set(runs["status"]) == {"trained"}
    for index, row in runs.iterrows():
        overrides = {key: row[key] for key in grid} | {"training.seed": row["seed"], "training.keep": "best"}
        alone = train(tiny(), tmp_path / str(index), overrides=overrides)
        assert same_weights(mechstat.load(row["folder"]), alone)
        assert row["loss"] == alone.history["loss"].min()
    assert runs["folder"][3] == str(tmp_path / "sweep/training.optimizer=muon/task.shift_std=1.5/seed-1")


def test_a_rerun_trains_only_what_is_new(tmp_path, inline_pool):
    first = sweep(tmp_path, grid={"model.n_layers": [1]}, seeds=[0, 1])
    inline_pool.clear()
    second = sweep(tmp_path, grid={"model.n_layers": list(np.arange(1, 2))}, seeds=[0, 1, 2])
    assert second["status"].tolist() == ["skipped", "skipped", "trained"]
    assert [folder.name for folder in inline_pool] == ["seed-2"]
    assert second["loss"][:2].tolist() == first["loss"].tolist()


def test_a_failed_run_has_its_reason_and_no_metrics(tmp_path):
    runs = sweep(tmp_path, grid={"training.lr": [1e30, 1e-3]})
    assert runs["status"].tolist() == ["failed", "trained"]
    assert "Lower training.lr" in runs["error"][0]
    assert runs["loss"].isna().tolist() == [True, False]


def test_a_damaged_finished_run_is_reported(tmp_path):
    sweep(tmp_path, seeds=[0, 1])
    (tmp_path / "seed-0" / "weights.safetensors").write_bytes(b"")
    runs = sweep(tmp_path, seeds=[0, 1])
    assert runs["status"].tolist() == ["failed", "skipped"]
    assert "truncated" in runs["error"][0]


def test_a_dry_run_writes_nothing_and_gives_each_value_a_folder(tmp_path):
    frozen = [[], ["W_Q", "W_K"], ["attn"]]
    grid = {"training.frozen": frozen, "monitors": [{"a/b": {}}, {"a:b": {}}]}
    runs = sweep(tmp_path / "sweep", grid=grid, dry_run=True)
    assert runs["status"].tolist() == ["planned"] * 6
    assert runs["folder"].nunique() == 6
    assert {folder.removeprefix(str(tmp_path)).count("/") for folder in runs["folder"]} == {4}
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"training.lr": [1e-3, -1]}}, "greater than 0"),
        ({"grid": {"training.frozen": [[], ["nothing"]]}}, "weight to freeze"),
        ({"grid": {"training.lrr": [1e-3]}}, "Did you mean 'training.lr'"),
        ({"grid": {"training.lr": 1e-3}}, "list of values"),
        ({"grid": {"training.lr": []}}, "list of values"),
        ({"grid": {"training.optimizer": "muon"}}, "list of values"),
        ({"grid": {"training.seed": [0, 1]}}, "List the seeds in seeds"),
        ({"grid": {"training.lr": [1e-3]}, "overrides": {"training.lr": 1}}, "both fixed and swept"),
        ({"seeds": [0, 0]}, "twice"),
        ({"seeds": 3}, "must list them"),
        ({"seeds": "12"}, "must list them"),
        ({"seeds": []}, "empty"),
        ({"workers": 0}, "workers must be"),
        ({"device": "abacus", "dry_run": True}, "can't be used"),
        ({"scheduler": "tcp://127.0.0.1:1", "workers": 2, "dry_run": True}, "its own workers"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_run_starts(tmp_path, options, message):
    with pytest.raises(MechstatError, match=message):
        sweep(tmp_path / "sweep", **options)
    assert not contents(tmp_path)


def test_a_changed_recipe_is_refused_and_not_taken_for_finished(tmp_path):
    sweep(tmp_path, seeds=[1])
    before = contents(tmp_path)
    with pytest.raises(MechstatError, match="holds a different run"):
        sweep(tmp_path, seeds=[0, 1], overrides={"training.lr": 0.5})
    assert contents(tmp_path) == before


def test_an_unwritable_folder_is_found_before_any_run_starts(tmp_path, inline_pool):
    (tmp_path / "file").touch()
    with pytest.raises(MechstatError, match="is a file, not a folder"):
        sweep(tmp_path / "file" / "sweep")
    assert not inline_pool


def test_a_task_that_cannot_travel_is_named():
    class Locked(mechstat.tasks.MeanShift):
        lock = threading.Lock()

    with pytest.raises(MechstatError, match="Locked can't be sent to another process"):
        worker.pack(worker.Job(read_plan(tiny(), task=Locked()), 1, "cpu"))
