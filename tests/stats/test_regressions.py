"""The regressions behind `explain`, against SciPy and brute force."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch

from mechstat.stats.ridge import whitened_dots
from mechstat.stats.row_regression import LinearRegression, SoftmaxRegression

RNG = np.random.default_rng(0)
TERMS, NOISE = RNG.standard_normal((3, 40, 6)), RNG.standard_normal((40, 6))
ALLOWED, WEIGHTS = np.arange(6) <= RNG.integers(1, 6, (40, 1)), RNG.uniform(size=40)


def softmax(scores):
    return scipy.special.softmax(np.where(ALLOWED, scores, -np.inf), -1)


def regression(target):
    return SoftmaxRegression(torch.tensor(target).float(), torch.tensor(ALLOWED), torch.tensor(WEIGHTS).float())


def test_the_fit_is_scipys_minimum_and_the_score_predicts_a_terms_gain():
    target, terms = softmax(TERMS[0] - 2 * TERMS[1] + 0.2 * TERMS[2] + 0.2 * NOISE), torch.tensor(TERMS).float()

    def divergence(coefficients):
        by_row = scipy.special.rel_entr(target, softmax(np.tensordot(coefficients, TERMS, 1))).sum(-1)
        return np.average(by_row, weights=WEIGHTS)

    best = scipy.optimize.minimize(divergence, np.zeros(3), tol=1e-10)
    whole, part = (regression(target).fit(some, tolerance=1e-7) for some in (terms, terms[:2]))
    assert whole.coefficients.numpy() == pytest.approx(best.x, abs=3e-3)
    assert whole.divergence == pytest.approx(best.fun, rel=1e-3)
    gains = regression(target).score_gains(part, terms[:2], terms[1:]).tolist()
    assert gains == pytest.approx([0, part.divergence - whole.divergence], rel=0.1)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_the_linear_fit_is_weighted_least_squares_and_the_score_is_a_terms_exact_gain(scale):
    target, terms = scale * (TERMS[0] - 2 * TERMS[1] + 0.2 * TERMS[2] + 0.2 * NOISE), torch.tensor(TERMS).float()
    roots = np.sqrt(WEIGHTS)[:, None] * ALLOWED
    best, squares, *_ = np.linalg.lstsq((TERMS * roots).reshape(3, -1).T, (target * roots).ravel())
    linear = LinearRegression(torch.tensor(target).float(), torch.tensor(ALLOWED), torch.tensor(WEIGHTS).float())
    whole, part = (linear.fit(some, tolerance=1e-7) for some in (terms, terms[:2]))
    assert whole.coefficients.numpy() == pytest.approx(best, rel=1e-3)
    assert whole.divergence == pytest.approx(squares[0] / np.square(target * roots).sum() / 2, rel=1e-3)
    gains = linear.score_gains(part, terms[:2], terms[1:]).tolist()
    assert gains == pytest.approx([0, part.divergence - whole.divergence], rel=1e-2)


def test_a_saturated_target_gets_a_large_coefficient_of_the_right_sign():
    first = np.zeros((1, 40, 6))
    first[..., 0] = 1
    fit = regression(first[0]).fit(torch.tensor(first).float())
    assert 10 < fit.coefficients.item() < 40


def test_whitened_dots_use_the_points_up_to_the_destination():
    x = RNG.standard_normal((7, 3))
    expected = np.zeros((7, 7))
    for dest in range(7):
        seen = x[: dest + 1]
        expected[dest, : dest + 1] = x[dest] @ np.linalg.solve(seen.T @ seen + np.eye(3), seen.T)
    assert whitened_dots(torch.tensor(x)[None])[0].numpy() == pytest.approx(expected)


@pytest.mark.parametrize("kind", [SoftmaxRegression, LinearRegression])
def test_screening_products_equals_forming_each(kind, monkeypatch):
    monkeypatch.setattr("mechstat.stats.row_regression._TILE_ELEMENTS", 7 * 6 * 3)
    terms = torch.tensor(TERMS).float()
    target = torch.tensor(softmax(TERMS[0] + TERMS[1] * TERMS[2] + NOISE)).float()
    rows = kind(target, torch.tensor(ALLOWED), torch.tensor(WEIGHTS).float())
    fit = rows.fit(terms[:0])
    products = (terms[1:, None] * terms).flatten(0, 1)
    screened = rows.gains_of_products(fit, terms[1:].movedim(0, -1), terms.movedim(0, -1))
    # A score statistic is twice the gain.
    assert screened.flatten().tolist() == pytest.approx((2 * rows.score_gains(fit, terms[:0], products)).tolist(), 1e-3)
