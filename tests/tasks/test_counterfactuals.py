"""Each counterfactual changes what it says, and nothing else."""

import numpy as np
import pytest
import torch

from mechstat import tasks
from mechstat.tasks._labelled import all_points

# For each labelled task, the means and standard deviations of the classes, in order.
CLASSES = {
    tasks.MeanShift: lambda mu, shift: (torch.stack([shift - mu, shift + mu], 1), torch.ones(len(mu), 2)),
    tasks.Variance: lambda sigma: (torch.zeros(len(sigma), 2, 1), sigma),
    tasks.Threshold: lambda mu, rate: (torch.stack([-mu, mu], 1), torch.ones(len(mu), 2)),
    tasks.MultiClass: lambda means: (means, torch.ones(means.shape[:2])),
    tasks.Composite: lambda means, sigma: (means, sigma),
}

CHANGES = {
    tasks.MeanShift(): {
        "flip_labels": "context_y query_y mu",
        "resample_mu": "context_x query_x mu",
        "resample_shift": "context_x query_x shift",
        "shift_context": "context_x shift query_noise",
        "flip_query": "query_x query_y",
        "resample_query": "query_x query_y query_noise",
    },
    tasks.Variance(): {
        "flip_labels": "context_y query_y sigma",
        "swap_sigmas": "context_x query_x sigma",
        "resample_sigmas": "context_x query_x sigma",
        "flip_query": "query_x query_y",
        "resample_query": "query_x query_y query_noise",
    },
    tasks.Threshold(): {
        "resample_rate": "context_x context_y rate",
        "negate_mu": "context_x query_x mu",
        "flip_query": "query_x query_y",
    },
    tasks.MultiClass(): {
        "rotate_labels": "context_y query_y means",
        "resample_means": "context_x query_x means",
        "move_query": "query_x query_y",
    },
    tasks.Composite(): {"flip_labels": "context_y query_y means sigma", "flip_query": "query_x query_y"},
    tasks.Regression(noise_std=0.3): {"resample_w": "y w", "negate_w": "y w", "resample_dim": "y w active_dim"},
    tasks.Sequential(): {"flip_hypothesis": "x targets", "resample_first": "x first_noise"},
}


def parts(task, episodes):
    """The inputs and latents, and the noise that they imply."""
    found = {**episodes.inputs, **episodes.latents}
    if isinstance(task, tasks.Regression):
        assert torch.equal(found["y"], episodes.targets)
        return {**found, "noise": found["y"] - (found["x"] * found["w"][:, None]).sum(-1)}
    if isinstance(task, tasks.Sequential):
        noise = found["x"] - 0.25 * (2 * episodes.targets[..., None] - 1)
        return {**found, "targets": episodes.targets, "first_noise": noise[:, 0], "noise": noise[:, 1:]}
    (x, y), (means, sigma) = all_points(episodes), CLASSES[type(task)](**episodes.latents)
    episode = torch.arange(len(x))[:, None]
    noise = (x - means[episode, y]) / sigma[episode, y, None]
    return {**found, "query_y": y[:, -1], "query_noise": noise[:, -1], "noise": noise[:, :-1]}


def apply(task, name, episodes):
    return task.counterfactuals()[name](episodes, np.random.default_rng(0))


@pytest.mark.parametrize("task", CHANGES, ids=lambda task: type(task).__name__)
def test_what_changes(task):
    episodes = task.sample(32)
    before = parts(task, episodes)
    assert list(task.counterfactuals()) == list(CHANGES[task])
    for name, expected in CHANGES[task].items():
        after = parts(task, apply(task, name, episodes))
        changed = {key for key in before if not torch.allclose(before[key], after[key], atol=1e-4)}
        assert changed == set(expected.split()), name


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (tasks.MeanShift(), "flip_labels"),
        (tasks.Variance(), "flip_labels"),
        (tasks.Composite(), "flip_labels"),
        (tasks.Regression(n_points=12), "negate_w"),
    ],
)
def test_symmetries_negate_the_answer(task, name):
    episodes = task.sample(16)
    for rule in (task.oracle, task.bayes):
        torch.testing.assert_close(rule(apply(task, name, episodes)), -rule(episodes))


def test_rotating_the_labels_rotates_the_answer():
    task = tasks.MultiClass()
    episodes = task.sample(16)
    rotated = apply(task, "rotate_labels", episodes)
    torch.testing.assert_close(task.bayes(rotated), task.bayes(episodes).roll(1, -1))


def test_a_resampled_rate_still_explains_the_querys_label():
    task = tasks.Threshold()
    changed = apply(task, "resample_rate", task.sample(4000))
    rate = changed.latents["rate"]
    for y in (changed.targets, changed.inputs["context_y"]):
        assert y[rate > 0.5].double().mean() == pytest.approx(0.75, abs=0.03)


def test_resample_dim_keeps_the_shared_weights():
    task = tasks.Regression(dim=6, active_dims=(2, 4, 6))
    episodes = task.sample(64)
    changed = apply(task, "resample_dim", episodes)
    before, after = episodes.latents["active_dim"], changed.latents["active_dim"]
    assert len(set(zip(before.tolist(), after.tolist(), strict=True))) == 6
    assert (before != after).all()
    assert torch.equal(changed.latents["w"] != 0, torch.arange(6) < after[:, None])
    shared = torch.arange(6) < before.minimum(after)[:, None]
    assert torch.equal(changed.latents["w"][shared], episodes.latents["w"][shared])


@pytest.mark.parametrize("pin", [{}, {"order": 1}, {"order": 4}])
@pytest.mark.parametrize("name", ["resample_chain", "resample_order"])
def test_a_new_chain_holds_the_last_tokens_and_explains_the_rest(name, pin):
    task = tasks.Markov(length=60)
    episodes = task.sample(128, **pin)
    changed = apply(task, name, episodes)
    held, tokens = max(3, pin.get("order", 0)), changed.inputs["tokens"]
    same = tokens == episodes.inputs["tokens"]
    assert same[:, -held:].all()
    assert not same[:, -held - 1].all()
    assert torch.equal(changed.targets[:, :-1], tokens[:, 1:])
    assert ((changed.latents["order"] == episodes.latents["order"]) == (name == "resample_chain")).all()
    # Tokens from a Dirichlet(1) row of three have probability 1/2 on average, and other tokens 1/3.
    chance = (-task.output.loss(task.oracle(changed), changed.targets)).exp()
    assert chance[:, 4 : -held - 1].mean() == pytest.approx(0.5, abs=0.03)
    assert chance[:, -1].mean() == pytest.approx(0.5, abs=0.07)


def test_a_new_chain_reuses_the_noise():
    # Every row is all but uniform, so the same noise gives all but the same tokens.
    task = tasks.Markov(length=40, concentration=1e6)
    episodes = task.sample(32)
    changed = apply(task, "resample_order", episodes)
    assert (changed.targets == episodes.targets).double().mean() > 0.99


@pytest.mark.parametrize("length", [1, 6])
def test_a_new_history_holds_the_last_token(length):
    task = tasks.mess3(length)
    episodes = task.sample(64)
    changed = apply(task, "resample_history", episodes)
    same = (changed.inputs["tokens"] == episodes.inputs["tokens"]).all(0)
    assert same.tolist() == [False] * (length - 1) + [True]
    assert changed.latents["states"].shape == (64, length)


def test_a_single_complexity_offers_no_change_of_it():
    assert list(tasks.Markov((2,)).counterfactuals()) == ["resample_chain"]
    assert list(tasks.Regression(active_dims=(10,)).counterfactuals()) == ["resample_w", "negate_w"]
