"""Whole runs: what they record, and that every task and bundled recipe trains."""

from pathlib import Path

import numpy as np
import pytest
import torch
from training.tiny_runs import before_step, coin_recipe, same_weights, tiny, train, trainer_for

import mechstat
from mechstat import MechstatError
from mechstat.checkpoints.folder import snapshots
from mechstat.tasks._names import BUILT_IN
from mechstat.training.batches import validation_batch
from mechstat.training.plan import read_plan
from mechstat.training.train import run_plan

#: For each task, small parameters and one of them to ramp.
SMALL = {
    "mean-shift": ({"n_context": 4}, "shift_std", 0),
    "variance": ({"n_context": 4}, "n_context", 1),
    "markov": ({"length": 6}, "length", 2),
    "regression": ({"n_points": 4, "live_dims": 10}, "live_dims", 1),
    "sparse-regression": ({"dim": 4, "n_points": 4}, "sparsity", 1),
    "hidden-markov": ({"transitions": [[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]]}, "length", 2),  # "11" is impossible
    "mess3": ({}, "length", 2),
    "hidden-lag": ({"length": 6}, "length", 2),
    "threshold": ({}, "prior", 0.1),
    "multi-class": ({}, "mean_std", 3),
    "sequential": ({}, "separation", 3),
    "composite": ({}, "mean_std", 3),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_exact_targets_muon_and_a_curriculum_run_on_every_task(tmp_path, name):
    parameters, ramped, start = SMALL[name]
    recipe = tiny(
        task={"name": name, **parameters},
        training={"targets": "exact", "optimizer": "muon", "steps": 4, "eval_every": 4},
        curriculum={ramped: {"start": start, "steps": 3}},
    )
    model = train(recipe, tmp_path)
    assert np.isfinite(model.history.to_numpy()).all()
    assert not same_weights(model, model.untrained())
    assert mechstat.load(tmp_path).task == BUILT_IN[name](**parameters)
    assert model.meta["targets"] == "exact"


def bundled_recipes():
    for path in sorted((Path(__file__).parents[2] / "models").glob("*/recipe.toml")):
        model = read_plan(path).recipe.model
        size = model.n_layers * model.d_model * (4 * model.n_heads * model.head_width + 2 * model.mlp_width)
        yield pytest.param(path.parent.name, marks=[pytest.mark.slow] if size > 1e6 else [])


@pytest.mark.parametrize("name", list(bundled_recipes()))
def test_every_bundled_recipe_trains(tmp_path, name):
    short = {"training.steps": 2, "training.batch_size": 1, "training.eval_episodes": 2}
    model = train(name, tmp_path, overrides=short)
    assert model.history["step"].tolist()[-1] == 2
    assert np.isfinite(model.history.to_numpy()).all()
    assert not same_weights(model, model.untrained())


@pytest.mark.parametrize(("optimizer", "targets"), [("adamw", "sampled"), ("muon", "exact")])
def test_training_approaches_bayes(tmp_path, optimizer, targets):
    training = {"optimizer": optimizer, "targets": targets, "lr": 0.02, "steps": 80, "batch_size": 64}
    recipe = tiny(
        task={"name": "sequential", "dim": 1, "length": 2, "separation": 2},
        model={"n_layers": 1},
        training=training | {"eval_every": 80, "eval_episodes": 512},
    )
    assert trainer_for(recipe).evaluate(0)["distance"] > 0.2
    assert train(recipe, tmp_path).history["distance"].item() < 0.02


def test_the_history_holds_each_snapshots_own_numbers(tmp_path):
    recipe = tiny(training={"steps": 5}, monitors={"far": {"shift_std": 9}})
    history, plan = train(recipe, tmp_path).history, read_plan(recipe)
    assert history["step"].tolist() == [2, 4, 5]
    assert history["episodes"].tolist() == [8, 16, 20]
    for row, path in zip(history.to_dict("records"), snapshots(tmp_path), strict=True):
        for prefix, task in (("", plan.task), ("far_", plan.task.replace(shift_std=9))):
            episodes = validation_batch(plan, task).episodes
            y, bayes = episodes.targets.double(), task.bayes(episodes)[..., 0]
            logit = mechstat.load(path).predict(episodes)[..., 0].double()
            loss = torch.nn.functional.binary_cross_entropy_with_logits
            expected = {
                "loss": loss(logit, y),
                "bayes_loss": loss(bayes, y),
                "distance": loss(logit, bayes.sigmoid()) - loss(bayes, bayes.sigmoid()),
                "accuracy": ((logit > 0) == y).double().mean(),
            }
            for name, value in expected.items():
                assert row[prefix + name] == pytest.approx(value.item())
        assert row["far_loss"] != row["loss"]


def test_watching_a_run_does_not_change_it(tmp_path):
    watched = tiny(training={"eval_every": 1}, monitors={"far": {"shift_std": 9}})
    assert same_weights(train(watched, tmp_path / "watched"), train(tiny(), tmp_path / "plain"))


@pytest.mark.parametrize(("keep", "step"), [("best", 4), ("last", 6)])
def test_keep_picks_the_checkpoint(tmp_path, monkeypatch, keep, step):
    for when, bias in ((0, 50), (2, 0), (4, 50)):
        before_step(monkeypatch, when, lambda trainer, bias=bias: trainer.model.unembed.b_U.data.fill_(bias))
    model = train(tiny(training={"keep": keep}), tmp_path)
    assert model.meta["step"] == step
    assert same_weights(model, mechstat.load(tmp_path / "snapshots" / f"step-{step:07d}"))
    assert model.history["step"].tolist() == [2, 4, 6]


def test_without_the_hardware_float32_runs_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("mechstat.training.trainer.has_bf16", lambda device: False)
    with pytest.warns(UserWarning, match="no bf16 arithmetic, so float32 runs"):
        fast = train(tiny(training={"precision": "bf16", "compile": True}), tmp_path / "fast")
    assert fast.meta["precision"] == "float32"
    assert same_weights(fast, train(tiny(), tmp_path / "plain"))


@pytest.mark.filterwarnings("ignore:.*no bf16")
def test_bf16_rounds_only_the_steps_and_a_run_resumes_on_other_hardware(tmp_path, monkeypatch):
    recipe, plain = tiny(training={"precision": "bf16"}), train(tiny(), tmp_path / "plain")
    monkeypatch.setattr("mechstat.training.trainer.has_bf16", lambda device: True)
    rounded = train(recipe, tmp_path / "rounded")
    assert rounded.meta["precision"] == "bf16"
    assert {weight.dtype for weight in rounded.parameters()} == {torch.float32}
    assert not same_weights(rounded, plain)
    assert rounded.history["loss"].tolist() == pytest.approx(plain.history["loss"].tolist(), rel=0.02)
    validation = validation_batch(read_plan(recipe), rounded.task).episodes
    loss = rounded.task.output.loss(rounded.predict(validation), validation.targets).mean().item()
    assert rounded.history["loss"].iloc[-1] == pytest.approx(loss, rel=1e-5)

    stops = iter([False] * 3 + [True])

    def before_step():
        if next(stops):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_plan(read_plan(recipe), tmp_path / "moved", "cpu", False, before_step)
    monkeypatch.setattr("mechstat.training.trainer.has_bf16", lambda device: False)
    moved = train(recipe, tmp_path / "moved")
    assert moved.history["loss"].iloc[0] == rounded.history["loss"].iloc[0]
    assert moved.history["loss"].iloc[-1] == pytest.approx(loss, rel=0.02)


class Sign(mechstat.Task):
    length: int = 3

    output = mechstat.Binary()

    @property
    def form(self):
        return mechstat.Vectors(1, self.length)

    def draw(self, n, rng):
        x = rng.standard_normal((n, self.length, 1))
        return mechstat.Episodes({"x": x}, (x[..., 0] > 0).astype(int))


def test_a_users_task_trains_from_python(tmp_path):
    model = train(tiny(), tmp_path, task=Sign(), overrides={"task.length": 5})
    assert model.task == Sign(5)
    assert "bayes_loss" not in model.history
    assert mechstat.load(tmp_path).task is None
    assert same_weights(mechstat.load(tmp_path, task=Sign(5)), model)
    with pytest.raises(MechstatError, match=r"task\.length is 5 there and 3 here"):
        train(tiny(), tmp_path, task=Sign())


def test_a_users_task_trains_from_a_file_beside_its_recipe(tmp_path):
    model = train(coin_recipe(tmp_path / "project"), tmp_path / "run", overrides={"task.length": 6})
    assert model.predict(model.task.sample(3)).shape == (3, 6, 2)


def test_exact_targets_need_a_bayes_predictor(tmp_path):
    with pytest.raises(MechstatError, match="which Sign lacks"):
        train(tiny(training={"targets": "exact"}), tmp_path, task=Sign())


@pytest.mark.parametrize(
    ("answer", "message"), [(lambda x: x[..., 0], "returned shape"), (lambda x: x * np.nan, "returned NaN")]
)
def test_a_broken_bayes_predictor_is_found_before_training(tmp_path, answer, message):
    class Broken(Sign):
        def bayes(self, episodes):
            return answer(episodes.inputs["x"])

    with pytest.raises(MechstatError, match=message):
        train(tiny(), tmp_path / "run", task=Broken())
    assert not (tmp_path / "run").exists()
