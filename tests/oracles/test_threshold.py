import numpy as np
import pytest
from scipy import integrate, special, stats

from mechstat.tasks import Threshold


@pytest.mark.parametrize("strength", [None, 5.0])
def test_every_predictor_against_integration_over_mu_and_the_rate(strength):
    task = Threshold(dim=2, n_context=4, prior=0.3, prior_strength=strength, miss_cost=2.0)
    episodes = task.sample(4)
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)

    def chance_of_labels(y):
        def at(rate):
            return np.where(y, rate, 1 - rate).prod()

        if strength is None:
            return at(0.3)
        return integrate.quad(lambda rate: at(rate) * rate**0.5 * (1 - rate) ** 2.5, 0, 1, epsabs=1e-13)[0]

    for i in range(4):
        x = np.vstack([episodes.inputs["context_x"][i], episodes.inputs["query_x"][i]]).astype(float)
        labels = [np.append(episodes.inputs["context_y"][i], label) for label in (0, 1)]
        fits = [stats.norm.pdf(x, circle[:, None] * (2 * y[:, None] - 1)).prod((1, 2)).sum() for y in labels]
        evidence, cost = np.log(fits[1] / fits[0]), np.log(2)
        odds = np.log(chance_of_labels(labels[1]) / chance_of_labels(labels[0]))
        mu, rate = episodes.latents["mu"][i].numpy(), episodes.latents["rate"][i].item()
        llr = (stats.norm.logpdf(x[-1], mu) - stats.norm.logpdf(x[-1], -mu)).sum()
        expected = {
            "oracle": llr + special.logit(rate) + cost,
            "bayes": evidence + odds + cost,
            "ignore_prior": evidence + cost,
            "ignore_cost": evidence + odds,
            "ignore_both": evidence,
            **({"ignore_counts": evidence + special.logit(0.3) + cost} if strength else {}),
        }
        rules = {"oracle": task.oracle, "bayes": task.bayes, **task.estimators()}
        assert {name: rule(episodes)[i].item() for name, rule in rules.items()} == pytest.approx(expected)


def test_bayes_makes_the_cheapest_decisions():
    task = Threshold()
    episodes = task.sample(4000)

    def cost(rule):
        return task.output.metrics(rule(episodes), episodes.targets)["cost"].mean()

    assert all(cost(task.bayes) < cost(rule) - 0.02 for rule in task.estimators().values())


def test_no_estimator_is_offered_that_would_only_repeat_bayes():
    assert list(Threshold(miss_cost=1).estimators()) == ["ignore_prior"]
    assert list(Threshold(prior_strength=None).estimators()) == ["ignore_cost"]
