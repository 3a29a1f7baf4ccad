import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from mechstat.core.episodes import Episodes
from mechstat.oracles.mean_shift import log_sphere_average
from mechstat.tasks import MeanShift


def test_bayes_is_the_integral_over_the_circle_with_the_shift_as_covariance():
    task = MeanShift(dim=2, n_context=4, shift_std=1.5)
    episodes = task.sample(6)
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    noise = stats.multivariate_normal(cov=np.eye(5) + 1.5**2)
    for i, logit in enumerate(task.bayes(episodes).flatten()):
        x = np.vstack([episodes.inputs["context_x"][i], episodes.inputs["query_x"][i]])
        evidence = []
        for label in (0, 1):
            signs = 2 * np.append(episodes.inputs["context_y"][i], label) - 1
            first, second = (x[:, 0] - np.outer(np.cos(angles), signs), x[:, 1] - np.outer(np.sin(angles), signs))
            evidence.append(special.logsumexp(noise.logpdf(first) + noise.logpdf(second)))
        assert logit == pytest.approx(evidence[1] - evidence[0], abs=1e-9)


def sphere_average_on_a_grid(length, dim):
    angle = (np.arange(20_000) + 0.5) * np.pi / 20_000
    log_area = (dim - 2) * np.log(np.sin(angle))
    return special.logsumexp(log_area + length * np.cos(angle)) - special.logsumexp(log_area)


@pytest.mark.parametrize("dim", [2, 3, 16, 256, 2000])
def test_sphere_average_on_both_sides_of_the_bessel_underflow(dim):
    lengths = [0.0, 1e-5, 0.01, 0.5, 1.0, 5.0, 40.0, 300.0, 1500.0]
    expected = [sphere_average_on_a_grid(length, dim) for length in lengths]
    found = log_sphere_average(torch.tensor(lengths, dtype=torch.float64), dim)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-7)


def test_the_sphere_in_one_dimension_is_two_points():
    lengths = torch.tensor([0.0, 1e-4, 0.7, 30.0], dtype=torch.float64)
    np.testing.assert_allclose(log_sphere_average(lengths, 1), lengths.cosh().log(), atol=1e-12)


@pytest.mark.parametrize("one_class", [False, True])
@pytest.mark.parametrize("dim", [2, 16, 256])
@pytest.mark.parametrize("n_context", [1, 2, 32, 1000])
def test_bayes_at_every_size(n_context, dim, one_class):
    task = MeanShift(dim, n_context)
    episodes = task.sample(2)
    if one_class:
        episodes = episodes.replace(context_y=torch.ones(2, n_context, dtype=torch.long))
    for i, logit in enumerate(task.bayes(episodes).flatten()):
        x = np.vstack([episodes.inputs["context_x"][i], episodes.inputs["query_x"][i]]).astype(float)
        evidence = []
        for label in (0, 1):
            signs = 2 * np.append(episodes.inputs["context_y"][i], label) - 1.0
            # The covariance I + 9 · 11ᵀ scales the constant direction by 1 + 9n and leaves the rest alone.
            whitened = signs - signs.mean() + signs.mean() / (1 + 9 * len(signs))
            pull = np.linalg.norm(whitened @ x)
            evidence.append(sphere_average_on_a_grid(pull, dim) - whitened @ signs / 2)
        assert math.isfinite(logit)
        assert logit == pytest.approx(evidence[1] - evidence[0], abs=1e-7)


def test_reference_values(reference):
    data = np.load(reference / "lrt" / "mean_shift.npz")
    inputs = {name: data[name] for name in ("context_x", "context_y", "query_x")}
    episodes = Episodes(inputs, data["query_y"], {name: data[name] for name in ("mu", "shift")})
    np.testing.assert_allclose(MeanShift().oracle(episodes).flatten(), data["oracle"].flatten(), atol=1e-9)
    np.testing.assert_allclose(MeanShift().bayes(episodes).flatten(), data["bayes"].flatten(), atol=1e-9)
