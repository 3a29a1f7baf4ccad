"""An accelerator gives the CPU's answers.

Where there is none these tests are skipped, unless MECHSTAT_PRETEND_DEVICE names the rules of a pretend one.
"""

import copy
import os

import pandas as pd
import pretend_device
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
from mechstat.transformer.shortcuts import kernels

RULES = os.environ.get("MECHSTAT_PRETEND_DEVICE")
if RULES:
    DEVICE = pretend_device.install(RULES)
else:
    DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else None

pytestmark = [pytest.mark.skipif(DEVICE is None, reason="needs a GPU"), pytest.mark.usefixtures("quick_fits")]
real_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs real CUDA")

#: A pretend device is slow, so it gets one task of each form. CUDA's rules add only the limits of fused attention to
#: Apple's, so they get the one model whose attention has a bias.
CASES = [(task, norm) for task in TASKS for norm in ("pre", "post")]
if RULES:
    CASES = [("mean-shift", "post"), ("markov", "pre"), ("regression", "pre"), ("sequential", "post")]
REPORTED = ["mean-shift", "markov", "regression", "mess3"]
if RULES == "cuda":
    CASES, REPORTED = [("markov", "pre")], ["mean-shift"]

TASK_RECIPES = {
    "labelled": {},
    "tokens": {"task": {"name": "markov", "orders": [1, 2], "length": 7}, "model": {"relative_positions": 3}},
    "pairs": {"task": {"name": "regression", "dim": 2, "n_points": 4}},
}


def same(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table, atol=1e-3, rtol=1e-3)


def agrees_with_the_cpu(name, on_device, on_cpu, task):
    analysis = ANALYSES[name][0]
    result = analysis(on_device, task, n=24)
    # Rounding can send a search another way, so it is the proof of what it found that must agree.
    is_search = name == "decompile"
    same(result, mechstat.verify(on_cpu, task, result.fitted, n=24) if is_search else analysis(on_cpu, task, n=24))


def train(recipe, out, device=DEVICE):
    return mechstat.train(recipe, out, device=device, progress=False)


@pytest.mark.parametrize(
    ("name", "task_name", "norm_placement"),
    [(name, task, norm) for name in ANALYSES for task, norm in CASES if task not in REFUSED.get(name, ())],
)
def test_analysis(name, task_name, norm_placement):
    task = TASKS[task_name]
    model = small_model(task, norm_placement, relative_positions=2 * (task_name == "markov"))
    agrees_with_the_cpu(name, copy.deepcopy(model).to(DEVICE), model, task)


@pytest.mark.parametrize("name", ANALYSES)
def test_a_wrapped_model(name):
    models = (mechstat.wrap(bridge(hugging_face("gpt2").to(device)), MARKOV) for device in (DEVICE, "cpu"))
    agrees_with_the_cpu(name, *models, MARKOV)


@pytest.mark.parametrize(
    "move",
    [pytest.param(lambda m: m.to(DEVICE), id="to"), pytest.param(lambda m: m.cuda(), id="cuda", marks=real_cuda)],
)
@pytest.mark.parametrize("task_name", ["mean-shift", "markov", "regression"])
def test_episodes_may_be_on_either_device(task_name, move):
    task = TASKS[task_name]
    model, episodes = small_model(task), task.sample(8)
    prediction, cache = model.predict(episodes), model.run_with_cache(episodes)[1]
    patched = ANALYSES["patch"][0](model, task, episodes=episodes, site="resid_pre")
    assert move(model).cfg.device.startswith(DEVICE)
    in_float32 = episodes.replace(**{name: x.float() for name, x in episodes.latents.items() if x.is_floating_point()})
    for given in (episodes, in_float32.to(DEVICE)):
        close(model.predict(given), prediction.to(given.targets.device))
        close(model.run_with_cache(given)[1]["pattern", 1].cpu(), cache["pattern", 1])
        same(ANALYSES["patch"][0](model, task, episodes=given, site="resid_pre"), patched)


@pytest.mark.skipif(DEVICE == "mps" or RULES == "apple", reason="episodes hold float64, so they stay on the CPU")
@pytest.mark.parametrize("task_name", TASKS)
def test_a_tasks_predictors_take_episodes_from_a_gpu(task_name):
    task = TASKS[task_name]
    episodes = task.sample(4)
    for predictor in (task.bayes, task.oracle, *task.estimators().values(), *task.statistics().values()):
        torch.testing.assert_close(predictor(episodes.to(DEVICE)).cpu(), predictor(episodes), equal_nan=True)


@pytest.mark.parametrize("task_name", REPORTED)
def test_a_report_is_written(task_name, tmp_path):
    model = small_model(TASKS[task_name]).to(DEVICE)
    assert "Logit lens" in mechstat.report(model, out=tmp_path / "page.html", n=32).read_text()


@real_cuda
def test_tf32_is_refused():
    model = tiny().to(DEVICE)
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(mechstat.MechstatError, match="turn TF32 off"):
            mechstat.evaluate(model, MARKOV, n=4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_an_export_stays_on_the_gpu():
    model, tokens = tiny().to(DEVICE), MARKOV.sample(4).inputs["tokens"].to(DEVICE)
    close(mechstat.to_transformer_lens(model)(tokens), model(tokens))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("kind", TASK_RECIPES)
def test_training_follows_the_cpu_and_its_checkpoint_opens_there(kind, optimizer, tmp_path):
    recipe = tiny_runs.tiny(**TASK_RECIPES[kind], training={"optimizer": optimizer, "targets": "exact", "keep": "best"})
    on_gpu, on_cpu = (train(recipe, tmp_path / device, device) for device in (DEVICE, "cpu"))
    assert on_gpu.W_U.device.type == DEVICE
    assert on_gpu.meta["device"] == DEVICE
    episodes = on_cpu.task.sample(8)
    close(mechstat.load(tmp_path / DEVICE).predict(episodes), on_cpu.predict(episodes), 1e-3)


@pytest.mark.parametrize("devices", [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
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


@real_cuda
def test_frozen_weights_keep_every_bit(tmp_path):
    model = train(tiny_runs.tiny(training={"frozen": ["W_Q"], "precision": "bf16", "weight_decay": 0.1}), tmp_path)
    assert torch.equal(model.W_Q, model.untrained().W_Q)
    assert not torch.equal(model.W_K, model.untrained().W_K)


@real_cuda
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"precision": "bf16"}, 0.1), ({"compile": True}, 1e-4), ({"precision": "bf16", "compile": True}, 0.1)],
    ids=str,
)
@pytest.mark.parametrize("kind", TASK_RECIPES)
def test_fast_options_give_the_cpus_gradients(kind, options, tolerance, monkeypatch):
    recipe, gradients = tiny_runs.tiny(**TASK_RECIPES[kind], training=options), []
    for device in (DEVICE, "cpu"):
        trainer = Trainer(read_plan(recipe), torch.device(device))
        monkeypatch.setattr(trainer.optimisers, "step", lambda step: None)
        trainer.train_step()
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in trainer.model.parameters()]))
    error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    assert error < tolerance
    assert (error > 1e-4) == ("precision" in options)


@real_cuda
def test_a_sweep_shares_the_gpu(tmp_path):
    runs = mechstat.sweep(tiny_runs.tiny(), tmp_path, seeds=[0, 1], workers=2, progress=False)
    assert [mechstat.load(folder).meta["device"] for folder in runs["folder"]] == [DEVICE, DEVICE]


def test_more_episodes_than_fused_attention_takes():
    q, k, v = torch.randn(3, 70_000, 2, 1, 2, generator=torch.Generator().manual_seed(0))
    on_device = kernels.attend(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), None, None)
    close(on_device.cpu(), kernels.attend(q, k, v, None, None))


def test_only_the_relative_bias_trains(tmp_path):
    frozen = ["embed", "pos_embed", "ln1", "W_Q", "W_K", "W_V", "b_Q", "b_K", "b_V"]
    recipe = tiny_runs.tiny(**TASK_RECIPES["tokens"], training={"frozen": frozen})
    on_gpu, on_cpu = (train(recipe, tmp_path / device, device) for device in (DEVICE, "cpu"))
    close(on_gpu.blocks[0].attn.relative_bias.cpu(), on_cpu.blocks[0].attn.relative_bias, 1e-3)
