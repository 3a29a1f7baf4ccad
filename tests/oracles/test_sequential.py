import numpy as np
import pytest
import torch
from scipy import special, stats

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError
from mechstat.tasks import Sequential


def test_every_predictor_against_the_two_densities():
    task = Sequential(dim=3, length=5, separation=1.4)
    episodes = task.sample(4)
    x, mu = episodes.inputs["x"].double().numpy(), np.full(3, 0.7 / np.sqrt(3))
    steps = (stats.norm.logpdf(x, mu) - stats.norm.logpdf(x, -mu)).sum(-1)
    age = np.arange(5) - np.arange(5)[:, None]
    expected = {
        "oracle": steps.cumsum(1),
        "bayes": steps.cumsum(1),
        "last_only": steps,
        "leaky": steps @ np.triu(0.8**age),
        "sign_count": np.sign(steps).cumsum(1) * special.logit(stats.norm.cdf(0.7)),
    }
    for name, rule in {"oracle": task.oracle, "bayes": task.bayes, **task.estimators()}.items():
        np.testing.assert_allclose(rule(episodes)[..., 0], expected[name], atol=1e-12, err_msg=name)


def test_stopping_on_worked_cases():
    # These levels put the boundaries at log(0.2 / 0.99) = -1.6 and log(0.8 / 0.01) = 4.4.
    logits = torch.tensor([[5, -9, -9], [4, -1.7, 9], [4, -1.5, 0.1], [0, 0, 4.5]])[..., None]
    episodes = Episodes({}, torch.tensor([[1] * 3, [1] * 3, [0] * 3, [1] * 3]))
    assert Sequential(length=3).stopping(logits, episodes, false_alarm=0.01, miss=0.2).to_dict("list") == {
        "hypothesis": [1, 1, 0, 1],
        "time": [1, 2, 3, 3],
        "stopped": [True, True, False, True],
        "decision": [1, 0, 1, 1],
        "error": [False, True, True, False],
    }


def test_bayes_meets_walds_bounds_and_an_overconfident_predictor_does_not():
    task = Sequential(dim=1, length=80)
    episodes = task.sample(4000)
    wald, hasty = (task.stopping(scale * task.bayes(episodes), episodes) for scale in (1, 3))
    assert wald.stopped.all()
    assert (wald.groupby("hypothesis").error.mean() < 0.05 / 0.95).all()
    # The mean time left from each point between the boundaries is one step more than from where it leads.
    grid, spacing = np.linspace(-np.log(19), np.log(19), 401, retstep=True)
    step = stats.norm.pdf(grid - grid[:, None], loc=0.5) * spacing
    time_left = np.linalg.solve(np.eye(401) - step, np.ones(401))
    assert wald.time.mean() == pytest.approx(time_left[200], rel=0.03)
    assert hasty.time.mean() < wald.time.mean() / 2
    assert hasty.error.mean() > 0.1


def test_stopping_refuses_bad_input():
    task = Sequential()
    episodes = task.sample(3)
    logits = task.bayes(episodes)
    with pytest.raises(MechstatError, match=r"must be \[3, 16, 1\]"):
        task.stopping(logits[..., 0], episodes)
    with pytest.raises(MechstatError, match="NaN"):
        task.stopping(logits * np.nan, episodes)
    with pytest.raises(MechstatError, match="sum to less than 1"):
        task.stopping(logits, episodes, false_alarm=0.5, miss=0.5)
