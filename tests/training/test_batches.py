"""What a run is trained on: random streams, exact targets, curricula and corruptions."""

import itertools
import random

import numpy as np
import pytest
import torch
from training.tiny_runs import same_weights, tiny, train, trainer_for

import mechstat
from mechstat import MechstatError
from mechstat.training.batches import task_at, training_batch, validation_batch
from mechstat.training.plan import read_plan


def test_no_two_batches_share_a_number():
    plans = [read_plan(tiny(training={"seed": seed})) for seed in (0, 1)]
    task = plans[0].task
    batches = [training_batch(plan, step).episodes for plan in plans for step in range(3)]
    batches += [validation_batch(plans[0], task).episodes, task.sample(4, seed=0), task.sample(4, seed=1)]
    numbers = [set(batch.inputs["query_x"].flatten().tolist()) for batch in batches]
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(numbers, 2))


def test_every_seed_is_validated_on_the_same_episodes():
    plans = [read_plan(tiny(training={"seed": seed})) for seed in (0, 1)]
    assert torch.equal(*(validation_batch(plan, plan.task).episodes.inputs["context_x"] for plan in plans))


def global_state():
    flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    numpy = np.random.get_state()  # noqa: NPY002
    generators = torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2], random.getstate()
    return generators, torch.get_num_threads(), torch.is_grad_enabled(), flushing


def test_training_neither_reads_nor_changes_the_global_state(tmp_path):
    recipe, models = tiny(corruption={"label_noise": 0.2, "shuffle": "labels"}), []
    for seed in (1, 2):
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(seed == 1):
            torch.manual_seed(seed)
            before = global_state()
            models.append(train(recipe, tmp_path / str(seed)))
            assert global_state() == before
    assert same_weights(*models)
    assert not same_weights(models[0], train(recipe, tmp_path / "other", overrides={"training.seed": 1}))


def gradients(recipe, targets, steps):
    """Each batch's gradient as the training step computes it, all at the same weights."""
    trainer, found = trainer_for(recipe, {"training.targets": targets}), []
    # A strong readout, so that the prediction depends on the episode and a biased target shows.
    trainer.model.unembed.W_U.data *= 4

    def record(step):
        found.append(torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()]))
        trainer.model.zero_grad()

    trainer.optimisers.step = record
    for _ in range(steps):
        trainer.train_step()
    return torch.stack(found).double()


@pytest.mark.parametrize(
    ("task", "corruption"),
    [
        ({"name": "mean-shift", "dim": 1, "n_context": 3, "shift_std": 0.5}, {}),
        ({"name": "threshold", "dim": 1, "n_context": 3, "prior": 0.3, "miss_cost": 5}, {}),
        ({"name": "threshold", "dim": 1, "n_context": 3, "prior": 0.3, "miss_cost": 5}, {"label_noise": 0.4}),
        ({"name": "markov", "orders": [0, 1], "length": 4}, {}),
        ({"name": "regression", "dim": 2, "n_points": 3, "noise_std": 0.5}, {}),
    ],
)
def test_exact_targets_have_the_expected_gradient_of_sampled_ones(task, corruption):
    recipe = tiny(task=task, corruption=corruption, model={"n_layers": 1}, training={"batch_size": 512})
    sampled, exact = gradients(recipe, "sampled", 32), gradients(recipe, "exact", 32)
    # Both see the same episodes, so their difference is the labels' noise alone, whose mean must be zero.
    difference = sampled - exact
    noise = (difference.var(0).sum() / len(difference)).sqrt()
    assert difference.mean(0).norm() < 3 * noise
    assert exact.mean(0).norm() > 10 * noise
    assert exact.var(0).sum() < sampled.var(0).sum()


def batches(corruption):
    task = {"name": "multi-class", "dim": 2, "n_context": 16}
    recipes = (
        tiny(task=task, corruption=c, training={"batch_size": 512, "targets": "exact"}) for c in ({}, corruption)
    )
    plans = [read_plan(recipe) for recipe in recipes]
    return [training_batch(plan, 0) for plan in plans], [validation_batch(plan, plan.task) for plan in plans]


@pytest.mark.parametrize("corruption", [{"shuffle": "examples"}, {"shuffle": "labels"}, {"label_noise": 0.3}])
def test_a_corruption_leaves_the_query_the_target_and_bayes_clean(corruption):
    for clean, corrupted in batches(corruption):
        assert torch.equal(clean.episodes.inputs["query_x"], corrupted.episodes.inputs["query_x"])
        assert torch.equal(clean.episodes.targets, corrupted.episodes.targets)
        assert torch.equal(clean.bayes, corrupted.bayes)


def context(batch):
    return batch.episodes.inputs["context_x"], batch.episodes.inputs["context_y"]


def test_shuffled_examples_keep_their_labels():
    for pair in batches({"shuffle": "examples"}):
        (x, y), (new_x, new_y) = map(context, pair)
        assert not torch.equal(x, new_x)
        order, new_order = x[..., 0].argsort(1), new_x[..., 0].argsort(1)
        assert torch.equal(x.take_along_dim(order[..., None], 1), new_x.take_along_dim(new_order[..., None], 1))
        assert torch.equal(y.gather(1, order), new_y.gather(1, new_order))


def test_shuffled_labels_leave_their_examples_but_not_their_episode():
    for pair in batches({"shuffle": "labels"}):
        (x, y), (new_x, new_y) = map(context, pair)
        assert torch.equal(x, new_x)
        assert torch.equal(y.sort(1).values, new_y.sort(1).values)
        assert (y != new_y).double().mean() > 0.5


def test_label_noise_changes_its_share_of_labels_and_in_training_only():
    training, validation = batches({"label_noise": 0.3})
    offsets = (context(training[1])[1] - context(training[0])[1]) % 3
    assert (offsets.flatten().bincount() / offsets.numel()).tolist() == pytest.approx([0.7, 0.15, 0.15], abs=0.02)
    assert torch.equal(context(validation[0])[1], context(validation[1])[1])


def test_a_curriculum_follows_its_ramp_and_bayes_follows_the_curriculum():
    ramps = {"shift_std": {"start": 1, "steps": 4, "power": 2}, "n_context": {"start": 1, "steps": 6}}
    plan = read_plan(tiny(curriculum=ramps, training={"targets": "exact"}))
    tasks = [task_at(plan, step) for step in range(8)]
    assert [task.shift_std for task in tasks] == [1, 1.125, 1.5, 2.125, 3, 3, 3, 3]
    assert [task.n_context for task in tasks] == [1, 1, 2, 2, 3, 3, 4, 4]
    episodes, bayes, _ = training_batch(plan, 2)
    assert episodes.inputs["context_y"].shape[1] == 2
    assert torch.equal(bayes, mechstat.tasks.MeanShift(2, 2, 1.5).bayes(episodes))


THRESHOLD, MARKOV = {"name": "threshold"}, {"name": "markov", "length": 4}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"curriculum": {"shift_sd": {"start": 0, "steps": 4}}}, "Did you mean 'shift_std'"),
        ({"curriculum": {"dim": {"start": 1, "steps": 4}}}, "Only n_context may differ"),
        ({"task": {"name": "composite"}, "curriculum": {"n_context": {"start": 4, "steps": 900}}}, "must be even"),
        ({"task": THRESHOLD, "curriculum": {"miss_cost": {"start": 1, "steps": 4}}}, "can't change the loss"),
        ({"task": THRESHOLD, "monitors": {"fair": {"miss_cost": 1}}}, "can't change the loss"),
        ({"monitors": {"long": {"n_context": 9}}}, "has 5 positions"),
        ({"monitors": {"train": {}}}, "overwrite the history's train_loss"),
        ({"monitors": {"bayes": {}}}, "overwrite the history's bayes_loss"),
        ({"task": MARKOV, "corruption": {"label_noise": 0.1}}, "labelled context"),
        ({"task": MARKOV, "model": {"attention_dir": "bidirectional"}}, "read its targets"),
        ({"task": {"name": "regression", "n_points": 1}, "model": {"attention_dir": "bidirectional"}}, "its targets"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_anything_is_written(tmp_path, tables, message):
    with pytest.raises(MechstatError, match=message):
        train(tiny(**tables), tmp_path / "run")
    assert not (tmp_path / "run").exists()
