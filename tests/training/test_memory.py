"""Work inside the stated limits is cut into pieces that fit, or is refused before it starts."""

import json
import shutil
import sys

import pytest
import torch
from small import TASKS, small_model
from training.tiny_runs import tiny, train, trainer_for

import mechstat
from mechstat import MechstatError, tasks
from mechstat.checkpoints.folder import snapshots
from mechstat.core import control_groups, memory
from mechstat.training.train import rehearse


@pytest.fixture
def two_gigabytes(monkeypatch):
    monkeypatch.setattr(memory, "memory_of", lambda device: 2 * 10**9)


@pytest.fixture
def draws(monkeypatch):
    """The sizes of Markov's draws, under budgets a thousand times smaller."""
    sizes, draw = [], tasks.Markov.draw
    monkeypatch.setattr(tasks.Markov, "draw", lambda task, n, rng: sizes.append(n) or draw(task, n, rng))
    monkeypatch.setattr(memory, "_DRAWN_WHOLE", 2**17)
    monkeypatch.setattr(memory, "PIECE", 2**12)
    return sizes


@pytest.mark.slow
def test_large_episodes_are_drawn_a_few_at_a_time(draws):
    task = tasks.Markov(vocab=5, length=8)
    model = small_model(task)
    result = mechstat.patch(model, task, n=600, by="order")
    assert max(draws) == 6
    expected = mechstat.evaluate(model, task, episodes=task.sample(600), by="order").table
    assert mechstat.evaluate(model, task, n=600, by="order").table["value"].tolist() == pytest.approx(
        expected["value"].tolist(), nan_ok=True
    )
    assert result.table["value"].notna().all()


def test_validation_draws_in_pieces_and_keeps_no_latents(draws):
    recipe = tiny(task={"name": "markov", "vocab": 5, "length": 8}, training={"eval_episodes": 600})
    trainer = trainer_for(recipe)
    row = trainer.evaluate(0)
    ((episodes, bayes, _),) = trainer._validation.values()
    assert (max(draws), len(episodes), episodes.latents) == (6, 600, {})
    torch.testing.assert_close(bayes, trainer.plan.task.bayes(episodes))
    assert row["bayes_loss"] == pytest.approx(trainer.plan.task.output.loss(bayes, episodes.targets).mean().item())


@pytest.mark.parametrize("targets", ["sampled", "exact"])
def test_a_batch_in_pieces_has_the_whole_batchs_gradient(targets, monkeypatch):
    gradients = []
    for piece_size in (7, 3):
        trainer = trainer_for(tiny(training={"batch_size": 7, "targets": targets}))
        trainer.piece_size = piece_size
        monkeypatch.setattr(trainer.optimisers, "step", lambda step: None)
        trainer.train_step()
        gradients.append([weight.grad for weight in trainer.model.parameters()])
    torch.testing.assert_close(*gradients)


def test_only_large_jobs_are_cut():
    assert trainer_for("markov-1-3").piece_size > 64
    assert trainer_for("markov-1-3", {"task.length": 3000}).piece_size == 1


@pytest.mark.usefixtures("two_gigabytes")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.length": 6000}, "one episode of 6,000 positions needs about"),
        ({"task.length": 1000, "training.batch_size": 65536}, "Lower training.batch_size"),
        ({"task.length": 1000, "training.eval_episodes": 131072}, "Lower training.eval_episodes"),
    ],
)
def test_a_dry_run_refuses_what_cannot_fit(overrides, message):
    with pytest.raises(MechstatError, match=message):
        rehearse("markov-1-3", None, overrides, "cpu")


@pytest.mark.usefixtures("two_gigabytes")
def test_an_analysis_and_a_sample_refuse_what_cannot_fit():
    with pytest.raises(MechstatError, match=r"One episode of 10,000 positions needs about 3\.2 GB"):
        mechstat.evaluate(mechstat.load("markov-1-3"), tasks.Markov(length=10_000), n=1)
    with pytest.raises(MechstatError, match="Holding 10,000,000 episodes"):
        TASKS["regression"].sample(10**7)


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/step", {"job/memory.max": 5000, "job/step/memory.max": "max", "other/memory.max": 10}),
        ("0::/job/step", {"job/memory.max": 9000, "job/step/memory.max": 5000}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job/memory.limit_in_bytes": 5000,
                "memory/other/memory.limit_in_bytes": 10,
            },
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 5000}),
        ("4:memory:/docker/abc/job", {"memory/memory.limit_in_bytes": 9000, "memory/job/memory.limit_in_bytes": 5000}),
    ],
)
def test_the_memory_is_the_least_that_a_control_group_allows(memberships, files, tmp_path, monkeypatch):
    for name, contents in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(control_groups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(control_groups, "_GROUPS", tmp_path)
    assert memory.memory_of(torch.device("cpu")) == 5000


def test_snapshots_share_one_history(tmp_path):
    history = train(tiny(), tmp_path / "run").meta["history"]
    paths = snapshots(tmp_path / "run")
    for count, path in enumerate(paths, 1):
        assert len(json.loads((path / "checkpoint.json").read_text())["meta"]["history"]) == 1
        assert mechstat.load(path).meta["history"] == history[:count]
    parted = shutil.copytree(paths[1], tmp_path / "parted")
    assert mechstat.load(parted).meta["history"] == history[1:2]


def test_a_length_curriculum_compiles_only_the_final_length():
    recipe = tiny(curriculum={"n_context": {"start": 1, "steps": 11}}, training={"steps": 13})
    recipe["task"]["n_context"] = 12
    trainer, compiled_at = trainer_for(recipe), set()
    trainer.compile(backend=lambda graph, inputs: compiled_at.add(trainer.step) or graph.forward)
    try:
        while trainer.step < 13:
            trainer.train_step()
            trainer.evaluate(0)
    finally:
        torch.compiler.reset()
    assert compiled_at == {11}
