import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special

from mechstat.core.episodes import Episodes
from mechstat.tasks import Markov


def marginal_likelihood(tokens, order, concentration):
    """Of a binary sequence, by a quadrature over all rows at once that is exact for its polynomial."""
    nodes, weights = special.roots_sh_jacobi(5, 2 * concentration - 1, concentration)
    contexts = list(itertools.product((0, 1), repeat=order))
    chance_of_1 = dict(zip(contexts, np.meshgrid(*[nodes] * len(contexts)), strict=True))
    integrand = np.prod(np.meshgrid(*[weights / weights.sum()] * len(contexts)), axis=0)
    for t, token in enumerate(tokens):
        chance = 0.5 if t < order else chance_of_1[tuple(tokens[t - order : t])]
        integrand = integrand * (chance if token else 1 - chance)
    return integrand.sum()


@pytest.mark.parametrize("concentration", [1.0, 0.4])
def test_the_mixture_against_integration_over_all_chains(concentration):
    task = Markov((0, 1, 2), vocab=2, length=7, concentration=concentration)
    episodes = task.sample(4)
    mixture, bayes, posterior = task.mixture(episodes), task.bayes(episodes), task.posterior(episodes)
    assert mixture.names == ("order_0", "order_1", "order_2")
    np.testing.assert_allclose(mixture.prior, 1 / 3)
    for i, t in itertools.product(range(4), range(7)):
        seen = episodes.inputs["tokens"][i, : t + 1].tolist()
        joint = np.array([[marginal_likelihood([*seen, v], k, concentration) for v in (0, 1)] for k in range(3)])
        np.testing.assert_allclose(mixture.log_evidence[i, t].exp(), joint.sum(1))
        np.testing.assert_allclose(mixture.predictions[i, t].exp(), joint / joint.sum(1, keepdims=True))
        np.testing.assert_allclose(posterior[i, t], joint.sum(1) / joint.sum())
        np.testing.assert_allclose(bayes[i, t].exp(), joint.sum(0) / joint.sum())


@pytest.mark.parametrize("length", [2, 40])
@pytest.mark.parametrize("order", range(5))
def test_ngrams_against_plain_counting(order, length):
    task = Markov((1, 4), length=length)
    episodes = task.sample(3)
    counts = np.zeros((3, length, 3))
    for i, tokens in enumerate(episodes.inputs["tokens"].tolist()):
        for seen in range(1, length + 1):
            for s in range(order, seen):
                counts[i, seen - 1, tokens[s]] += tokens[s - order : s] == tokens[seen - order : seen]
    totals = counts.sum(-1, keepdims=True)
    np.testing.assert_array_equal(task.statistics()[f"counts_{order}"](episodes), counts)
    np.testing.assert_allclose(task.estimators()[f"order_{order}"](episodes).exp(), (counts + 1) / (totals + 3))
    with np.errstate(invalid="ignore", divide="ignore"):
        np.testing.assert_allclose(task.estimators()[f"order_{order}_raw"](episodes), np.log(counts / totals))


def test_raw_counts_tell_an_unseen_context_from_an_unseen_outcome():
    episodes = Episodes({"tokens": [[0, 1, 0]]}, [[1, 0, 0]])
    raw = Markov((1,), vocab=2, length=3).estimators()["order_1_raw"](episodes)[0]
    assert raw[:2].isnan().all()
    assert raw[2].tolist() == [-math.inf, 0]


def test_the_oracle_reads_the_row_of_the_last_tokens_oldest_first():
    task = Markov((0, 1, 3), length=8)
    episodes = task.sample(12)
    oracle = task.oracle(episodes).exp()
    for i, t in itertools.product(range(12), range(8)):
        order, seen = int(episodes.latents["order"][i]), episodes.inputs["tokens"][i, : t + 1].tolist()
        row = int("0" + "".join(map(str, seen[len(seen) - order :])), base=3)
        expected = episodes.latents["transitions"][i, row] if len(seen) >= order else torch.tensor(1 / 3)
        np.testing.assert_allclose(oracle[i, t], expected, rtol=1e-6)
