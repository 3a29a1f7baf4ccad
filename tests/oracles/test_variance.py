import numpy as np
import pytest
import torch
from scipy import integrate, stats

from mechstat.core.episodes import Episodes
from mechstat.tasks import Variance


def log_evidence(points):
    """By adaptive quadrature, told where the peak is."""
    size, energy = points.size, np.square(points).sum()
    peak = np.clip(np.sqrt(energy / max(size, 1)), 0.5, 3.0)

    def log_likelihood(sigma):
        return -size * np.log(sigma) - energy / (2 * sigma**2)

    hints = np.clip(peak + np.outer([-1, 1], [0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]).flatten(), 0.5, 3.0)
    area, _ = integrate.quad(
        lambda sigma: np.exp(log_likelihood(sigma) - log_likelihood(peak)), 0.5, 3.0, points=hints, epsabs=0
    )
    return np.log(area) + log_likelihood(peak)


def logits_by_quadrature(episodes):
    inputs = (episodes.inputs[name].double().numpy() for name in ("context_x", "context_y", "query_x"))
    for x, y, query in zip(*inputs, strict=True):
        predictive = [log_evidence(np.vstack([x[y == c], query])) - log_evidence(x[y == c]) for c in (0, 1)]
        yield predictive[1] - predictive[0]


@pytest.mark.parametrize("one_class", [False, True])
@pytest.mark.parametrize("dim", [1, 2, 16, 256])
@pytest.mark.parametrize("n_context", [1, 2, 32, 1000])
def test_bayes_at_every_size(n_context, dim, one_class):
    task = Variance(dim, n_context)
    episodes = task.sample(3)
    if one_class:
        episodes = episodes.replace(context_y=torch.zeros(3, n_context, dtype=torch.long))
    found = task.bayes(episodes).flatten()
    assert found.isfinite().all()
    np.testing.assert_allclose(found, list(logits_by_quadrature(episodes)), atol=1e-6)


def test_bayes_keeps_its_prior_when_sigma_lies_outside_it():
    episodes = Variance().sample(4, sigma=(0.2, 5.0))
    expected = list(logits_by_quadrature(episodes))
    np.testing.assert_allclose(Variance().bayes(episodes).flatten(), expected, atol=1e-6)


def test_oracle_is_the_ratio_of_densities():
    episodes = Variance().sample(8)
    x, sigma = episodes.inputs["query_x"].double(), episodes.latents["sigma"]
    expected = stats.norm.logpdf(x, scale=sigma[:, 1:]) - stats.norm.logpdf(x, scale=sigma[:, :1])
    np.testing.assert_allclose(Variance().oracle(episodes).flatten(), expected.sum(1))


def test_reference_values(reference):
    data = np.load(reference / "lrt" / "variance.npz")
    inputs = {name: data[name] for name in ("context_x", "context_y", "query_x")}
    episodes = Episodes(inputs, data["query_y"], {"sigma": data["sigma"]})
    np.testing.assert_allclose(Variance().oracle(episodes).flatten(), data["oracle"].flatten(), atol=1e-9)
    np.testing.assert_allclose(Variance().bayes(episodes).flatten(), data["bayes"].flatten(), atol=1e-8)
