import numpy as np
import pytest
import torch
from scipy import special, stats

from mechstat.tasks import MeanShift


def smoothed(x, y, query, scale=1.0):
    return special.logit(special.softmax(scale * x @ query) @ y)


def likelihood_ratio(query, density):
    return (density(1).logpdf(query) - density(0).logpdf(query)).sum()


RULES = {
    "kernel": smoothed,
    "kernel_scaled": lambda x, y, query: smoothed(x, y, query, 32**-0.5),
    "kernel_centred": lambda x, y, query: smoothed(x - x.mean(0), y, query - x.mean(0)),
    "lda": lambda x, y, query: likelihood_ratio(query, lambda c: stats.norm(x[y == c].mean(0))),
    "qda": lambda x, y, query: likelihood_ratio(query, lambda c: stats.norm(0, np.mean(x[y == c] ** 2) ** 0.5)),
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_against_its_textbook_form(name):
    task = MeanShift(dim=3, n_context=12, shift_std=0.5)
    episodes = task.sample(4)
    inputs = (episodes.inputs[key].double().numpy() for key in ("context_x", "context_y", "query_x"))
    expected = [RULES[name](*episode) for episode in zip(*inputs, strict=True)]
    np.testing.assert_allclose(task.estimators()[name](episodes).flatten(), expected, atol=1e-8)


def test_a_missing_class_makes_the_kernel_certain_and_leaves_the_fits_without_an_answer():
    task = MeanShift(dim=3, n_context=4)
    episodes = task.sample(3).replace(context_y=torch.zeros(3, 4, dtype=torch.long))
    rules = task.estimators()
    assert rules["kernel"](episodes).isneginf().all()
    assert rules["lda"](episodes).isnan().all()
    assert rules["qda"](episodes).isnan().all()
