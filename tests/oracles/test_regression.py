import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from mechstat.oracles.regression import least_squares_weights
from mechstat.tasks import Regression


def arrays(episodes):
    return episodes.inputs["x"].double().numpy(), episodes.inputs["y"].double().numpy()


def test_the_mixture_against_integration_over_all_weights():
    task = Regression(dim=2, n_points=4, noise_std=0.7)
    episodes = task.sample(3)
    x, y = arrays(episodes)
    mixture, bayes, posterior = task.mixture(episodes), task.bayes(episodes), task.posterior(episodes)
    assert mixture.names == ("dim_1", "dim_2")
    axis = np.linspace(-8, 8, 129)
    for i, t in itertools.product(range(3), range(4)):
        evidence, means = np.zeros(2), np.zeros(2)
        for h, d in enumerate((1, 2)):
            w = np.stack(np.meshgrid(*[axis] * d), -1).reshape(-1, d)
            prior = stats.norm.pdf(w).prod(1) * (axis[1] - axis[0]) ** d
            joint = prior * stats.norm.pdf(y[i, :t], w @ x[i, :t, :d].T, 0.7).prod(1)
            evidence[h], means[h] = joint.sum(), joint @ w @ x[i, t, :d] / joint.sum()
        np.testing.assert_allclose(mixture.log_evidence[i, t].exp(), evidence)
        np.testing.assert_allclose(mixture.predictions[i, t, :, 0], means, atol=1e-9)
        np.testing.assert_allclose(posterior[i, t], evidence / evidence.sum())
        np.testing.assert_allclose(bayes[i, t], evidence @ means / evidence.sum(), atol=1e-9)


@pytest.mark.parametrize("live_dims", [None, 3, 7])
@pytest.mark.parametrize("d", [5, 10])
def test_least_squares_against_numpy_also_where_the_subspace_does_not_fit(d, live_dims):
    task = Regression(n_points=14, live_dims=live_dims)
    episodes = task.sample(6, active_dim=10)
    x, y = arrays(episodes)
    w = np.array([[np.linalg.lstsq(x[i, :t, :d], y[i, :t], rcond=None)[0] for t in range(14)] for i in range(6)])
    expected = (w * x[..., :d]).sum(-1)
    np.testing.assert_allclose(task.statistics()[f"least_squares_w_{d}"](episodes), w, atol=1e-9)
    np.testing.assert_allclose(task.estimators()[f"least_squares_{d}"](episodes)[..., 0], expected, atol=1e-9)
    within_subspace = task.mixture(episodes).predictions[:, :, task.active_dims.index(d), 0]
    np.testing.assert_allclose(within_subspace, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("noise_std", "penalty"), [(0.5, 0.25), (0.0, 0.1)])
def test_ridge_against_the_normal_equations(noise_std, penalty):
    task = Regression(dim=4, n_points=7, noise_std=noise_std)
    episodes = task.sample(1)
    (x,), (y,) = arrays(episodes)
    expected = [x[t] @ np.linalg.solve(x[:t].T @ x[:t] + penalty * np.eye(4), x[:t].T @ y[:t]) for t in range(7)]
    np.testing.assert_allclose(task.estimators()["ridge"](episodes).flatten(), expected, atol=1e-12)


def test_noiseless_evidence_is_the_gaussian_density_while_that_exists():
    task = Regression(n_points=6)
    episodes = task.sample(5)
    x, y = arrays(episodes)
    evidence = task.mixture(episodes).log_evidence[:, 5]
    for i, (h, d) in itertools.product(range(5), enumerate((5, 10))):
        density = stats.multivariate_normal(cov=x[i, :5, :d] @ x[i, :5, :d].T)
        assert evidence[i, h] == pytest.approx(density.logpdf(y[i, :5]), rel=1e-7)


@pytest.mark.parametrize(("dim", "n_points"), [(10, 40), (20, 200), (100, 120)])
def test_noiseless_bayes_finds_the_subspace_despite_float32_rounding(dim, n_points):
    task = Regression(dim, n_points=n_points)
    episodes = task.sample(16)
    is_simple = (episodes.latents["active_dim"] == dim // 2)[:, None].double()
    assert 0 < is_simple.mean() < 1
    assert (task.posterior(episodes)[:, dim // 2 + 1 :, 0] - is_simple).abs().max() < 1e-3
    assert (task.bayes(episodes) - task.oracle(episodes))[:, dim + 2 :].abs().max() < 1e-4


def test_subspaces_that_differ_only_in_dead_dimensions_stay_equally_likely():
    task = Regression(n_points=12, live_dims=4)
    episodes = task.sample(16)
    assert episodes.inputs["x"][..., :4].all()
    assert not episodes.inputs["x"][..., 4:].any()
    np.testing.assert_allclose(task.posterior(episodes), 0.5, atol=1e-6)
    np.testing.assert_allclose(task.bayes(episodes)[:, 6:], task.oracle(episodes)[:, 6:], atol=1e-4)


@pytest.mark.parametrize("flaw", ["none", "repeated point", "nearly repeated", "dead coordinate", "twin coordinates"])
def test_least_squares_on_every_prefix_of_awkward_designs(flaw):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((3, 9, 4)), rng.standard_normal((3, 9))
    if flaw in ("repeated point", "nearly repeated"):
        x[1, 2] = x[1, 0] + (flaw == "nearly repeated") * 1e-7 * rng.standard_normal(4)
    if flaw == "dead coordinate":
        x[..., 1] = 0
    if flaw == "twin coordinates":
        x[2, :, 3] = x[2, :, 0]
    found = least_squares_weights(torch.from_numpy(x), torch.from_numpy(y))
    expected = [[np.linalg.lstsq(a[:t], b[:t], rcond=None)[0] for t in range(9)] for a, b in zip(x, y, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
