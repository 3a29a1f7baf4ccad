import numpy as np
import pytest
import torch
from scipy import special, stats

from mechstat.tasks import Composite, MultiClass


def each_episode(episodes):
    inputs = (episodes.inputs[name].double().numpy() for name in ("context_x", "context_y", "query_x"))
    return enumerate(zip(*inputs, strict=True))


def test_multi_class_against_integration_over_the_means():
    task = MultiClass(dim=2, n_context=3, n_classes=4, mean_std=1.5)  # So one class is always missing.
    episodes = task.sample(4)
    axis = np.linspace(-14, 14, 225)
    for i, (x, y, query) in each_episode(episodes):
        predictive, centres = np.zeros(4), np.zeros((4, 2))
        for c in range(4):
            # One posterior per coordinate, over the grid.
            weight = stats.norm.pdf(axis, 0, 1.5) * stats.norm.pdf(x[y == c][..., None], axis).prod(0)
            weight /= weight.sum(1, keepdims=True)
            predictive[c] = (weight * stats.norm.pdf(query[:, None], axis)).sum(1).prod()
            centres[c] = weight @ axis
        np.testing.assert_allclose(task.bayes(episodes)[i, 0].exp(), predictive / predictive.sum())
        expected = special.log_softmax(stats.norm.logpdf(query, centres).sum(1))
        np.testing.assert_allclose(task.estimators()["plug_in_posterior"](episodes)[i, 0], expected)
        np.testing.assert_allclose(task.estimators()["dot_product"](episodes)[i, 0], centres @ query, atol=1e-9)
    assert task.estimators()["plug_in"](episodes).isnan().all()


def test_multi_class_plug_in_and_oracle():
    task = MultiClass(n_context=30)
    episodes = task.sample(4)
    for i, (x, y, query) in each_episode(episodes):
        fitted = [x[y == c].mean(0) for c in range(3)]
        for rule, means in ((task.estimators()["plug_in"], fitted), (task.oracle, episodes.latents["means"][i])):
            expected = special.log_softmax(stats.norm.logpdf(query, means).sum(1))
            np.testing.assert_allclose(rule(episodes)[i, 0], expected, atol=1e-12)


def test_composite_against_integration_over_means_and_precision():
    task = Composite(dim=2, n_context=4, mean_std=0.8, precision_shape=2.5)
    episodes = task.sample(3)
    precision = np.exp(np.linspace(-7, 4, 90))
    sigma = precision[:, None] ** -0.5
    mean = sigma * np.linspace(-8, 8, 101)

    def evidence_by_precision(points):
        likelihood = stats.norm.pdf(points[..., None, None], mean, sigma).prod(0)
        over_means = (likelihood * stats.norm.pdf(mean, 0, 0.8 * sigma) * sigma).sum(-1).prod(0)
        return over_means * stats.gamma.pdf(precision, 2.5, scale=1 / 2.5) * precision

    for i, (x, y, query) in each_episode(episodes):
        averaged, plugged = [], []
        for points in (x[y == 0], x[y == 1]):
            weight = evidence_by_precision(points)
            averaged.append(np.log(evidence_by_precision(np.vstack([points, query])).sum() / weight.sum()))
            centre, spread = points.sum(0) / (2 + 0.8**-2), np.average(precision, weights=weight) ** -0.5
            plugged.append(stats.norm.logpdf(query, centre, spread).sum())
        assert task.bayes(episodes)[i].item() == pytest.approx(averaged[1] - averaged[0], abs=1e-6)
        found = task.estimators()["plug_in_posterior"](episodes)[i].item()
        assert found == pytest.approx(plugged[1] - plugged[0], abs=1e-6)


def test_composite_plug_in_and_oracle():
    task = Composite()
    episodes = task.sample(4)
    for i, (x, y, query) in each_episode(episodes):
        fitted = [(x[y == c].mean(0), x[y == c].var(0).mean() ** 0.5) for c in (0, 1)]
        true = zip(episodes.latents["means"][i], episodes.latents["sigma"][i], strict=True)
        for rule, classes in (task.estimators()["plug_in"], fitted), (task.oracle, true):
            zero, one = (stats.norm.logpdf(query, *parameters).sum() for parameters in classes)
            assert rule(episodes)[i].item() == pytest.approx(one - zero)


def test_composite_with_one_point_of_a_class_has_a_bayes_answer_but_no_plug_in():
    task = Composite(n_context=4)
    episodes = task.sample(2).replace(context_y=torch.tensor([[0, 0, 0, 1], [1, 1, 1, 1]]))
    assert task.bayes(episodes).isfinite().all()
    assert task.estimators()["plug_in"](episodes).isnan().all()


def test_plug_in_and_averaging_part_in_small_contexts_and_meet_in_large_ones():
    def gap(task):
        episodes = task.sample(256)
        return task.output.distance(task.bayes(episodes), task.estimators()["plug_in"](episodes)).mean()

    assert gap(Composite()) > 0.1
    assert gap(Composite(n_context=400)) < 0.001
