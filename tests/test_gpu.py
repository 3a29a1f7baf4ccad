"""A GPU gives the CPU's answers. These tests are skipped where there is none."""

import copy

import pandas as pd
import pytest
import torch
from analysis.calls import ANALYSES, REFUSED
from interop.guests import bridge, hugging_face
from interop.kit import MARKOV, close, tiny
from small import TASKS, small_model
from training import tiny_runs

import mechstat
from mechstat.training.plan import read_plan
from mechstat.training.trainer import Trainer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("quick_tuned_lens"),
]

TASK_RECIPES = {
    "labelled": {},
    "tokens": {"task": {"name": "markov", "orders": [1, 2], "length": 7}, "model": {"relative_positions": 3}},
    "pairs": {"task": {"name": "regression", "dim": 2, "n_points": 4}},
}


def same(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table, atol=1e-3, rtol=1e-3)


def train(recipe, out, device="cuda"):
    return mechstat.train(recipe, out, device=device, progress=False)


@pytest.mark.parametrize("norm_placement", ["pre", "post"])
@pytest.mark.parametrize(
    ("name", "task_name"), [(a, t) for a in ANALYSES for t in TASKS if t not in REFUSED.get(a, ())]
)
def test_analysis(name, task_name, norm_placement):
    task, analysis = TASKS[task_name], ANALYSES[name][0]
    model = small_model(task, norm_placement, relative_positions=2 * (task_name == "markov"))
    same(analysis(copy.deepcopy(model).to("cuda"), task, n=24), analysis(model, task, n=24))


@pytest.mark.parametrize("name", ANALYSES)
def test_a_wrapped_model(name):
    models = (mechstat.wrap(bridge(hugging_face("gpt2").to(device)), MARKOV) for device in ("cuda", "cpu"))
    same(*(ANALYSES[name][0](model, MARKOV, n=24) for model in models))


@pytest.mark.parametrize("move", [lambda m: m.to("cuda"), lambda m: m.cuda()], ids=["to", "cuda"])
@pytest.mark.parametrize("task_name", ["mean-shift", "markov", "regression"])
def test_episodes_may_be_on_either_device(task_name, move):
    task = TASKS[task_name]
    model, episodes = small_model(task), task.sample(8)
    prediction, cache = model.predict(episodes), model.run_with_cache(episodes)[1]
    patched = ANALYSES["patch"][0](model, task, episodes=episodes, site="resid_pre")
    assert move(model).cfg.device.startswith("cuda")
    for given in (episodes, episodes.to("cuda")):
        close(model.predict(given), prediction.to(given.targets.device))
        close(model.run_with_cache(given)[1]["pattern", 1].cpu(), cache["pattern", 1])
        same(ANALYSES["patch"][0](model, task, episodes=given, site="resid_pre"), patched)


@pytest.mark.parametrize("task_name", TASKS)
def test_a_tasks_predictors_take_episodes_from_a_gpu(task_name):
    task = TASKS[task_name]
    episodes = task.sample(4)
    for predictor in (task.bayes, task.oracle, *task.estimators().values(), *task.statistics().values()):
        torch.testing.assert_close(predictor(episodes.to("cuda")).cpu(), predictor(episodes), equal_nan=True)


@pytest.mark.parametrize("task_name", ["mean-shift", "markov", "regression", "mess3"])
def test_a_report_is_written(task_name, tmp_path):
    model = small_model(TASKS[task_name]).to("cuda")
    assert "Logit lens" in mechstat.report(model, out=tmp_path / "page.html", n=32).read_text()


def test_tf32_is_refused():
    model = tiny().to("cuda")
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(mechstat.MechstatError, match="turn TF32 off"):
            mechstat.evaluate(model, MARKOV, n=4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_export_stays_on_the_gpu():
    model, tokens = tiny().to("cuda"), MARKOV.sample(4).inputs["tokens"].cuda()
    close(mechstat.to_transformer_lens(model)(tokens), model(tokens))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("kind", TASK_RECIPES)
def test_training_follows_the_cpu_and_its_checkpoint_opens_there(kind, optimizer, tmp_path):
    recipe = tiny_runs.tiny(**TASK_RECIPES[kind], training={"optimizer": optimizer, "targets": "exact", "keep": "best"})
    on_gpu, on_cpu = (train(recipe, tmp_path / device, device) for device in ("cuda", "cpu"))
    assert on_gpu.W_U.is_cuda
    assert on_gpu.meta["device"] == "cuda"
    episodes = on_cpu.task.sample(8)
    close(mechstat.load(tmp_path / "cuda").predict(episodes), on_cpu.predict(episodes), 1e-3)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids=" then ".join)
def test_a_run_resumes_on_either_device(devices, tmp_path, monkeypatch):
    def interrupt(trainer):
        raise KeyboardInterrupt

    recipe = tiny_runs.tiny(training={"optimizer": "muon", "keep": "best"})
    with monkeypatch.context() as patch:
        tiny_runs.before_step(patch, 3, interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path / "broken", devices[0])
    resumed, whole = train(recipe, tmp_path / "broken", devices[1]), train(recipe, tmp_path / "whole")
    episodes = whole.task.sample(8)
    close(resumed.predict(episodes), whole.predict(episodes), 1e-3)


def test_frozen_weights_keep_every_bit(tmp_path):
    model = train(tiny_runs.tiny(training={"frozen": ["W_Q"], "precision": "bf16", "weight_decay": 0.1}), tmp_path)
    assert torch.equal(model.W_Q, model.untrained().W_Q)
    assert not torch.equal(model.W_K, model.untrained().W_K)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"precision": "bf16"}, 0.1), ({"compile": True}, 1e-4), ({"precision": "bf16", "compile": True}, 0.1)],
    ids=str,
)
@pytest.mark.parametrize("kind", TASK_RECIPES)
def test_fast_options_give_the_cpus_gradients(kind, options, tolerance, monkeypatch):
    recipe, gradients = tiny_runs.tiny(**TASK_RECIPES[kind], training=options), []
    for device in ("cuda", "cpu"):
        trainer = Trainer(read_plan(recipe), torch.device(device))
        monkeypatch.setattr(trainer.optimisers, "step", lambda step: None)
        trainer.train_step()
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in trainer.model.parameters()]))
    error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    assert error < tolerance
    assert (error > 1e-4) == ("precision" in options)


def test_a_sweep_shares_the_gpu(tmp_path):
    runs = mechstat.sweep(tiny_runs.tiny(), tmp_path, seeds=[0, 1], workers=2, progress=False)
    assert [mechstat.load(folder).meta["device"] for folder in runs["folder"]] == ["cuda", "cuda"]
