"""`identify` recovers planted algorithms, which are written here in the plainest way, and knows when none fits."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from small import TASKS, small_model

import mechstat
from mechstat import Family, MechstatError, tasks

PAIRS = tasks.Regression(dim=3, active_dims=(1, 3), n_points=7, noise_std=0.5)
TOKENS = tasks.Markov(orders=(1, 2), length=16)
LABELLED = tasks.MeanShift(dim=2, n_context=20, shift_std=1.0)


def over_prefixes(rule):
    """From a rule for one query, given the points before it."""

    def predict(episodes, **parameters):
        x, y = (episodes.inputs[name].double().numpy() for name in "xy")
        later = [[rule(x[e, :t], y[e, :t], x[e, t], **parameters) for t in range(1, x.shape[1])] for e in range(len(x))]
        return np.pad(later, ((0, 0), (1, 0)))[..., None]

    return predict


@over_prefixes
def ridge(x, y, query, penalty):
    return query @ np.linalg.solve(x.T @ x + penalty * np.eye(len(query)), x.T @ y)


@over_prefixes
def gradient_descent(x, y, query, steps, rate):
    w = np.zeros_like(query)
    for _ in range(steps):
        w += rate * x.T @ (y - x @ w) / len(x)
    return query @ w


@over_prefixes
def newton(x, y, query, steps):
    S = x.T @ x
    M = S / np.linalg.norm(S, 2) ** 2
    for _ in range(steps):
        M = 2 * M - M @ S @ M
    return query @ M @ x.T @ y


@over_prefixes
def smoother(x, y, query, bandwidth):
    return np.average(y, weights=np.exp(x @ query / bandwidth))


@over_prefixes
def neighbours(x, y, query, k):
    return y[np.argsort(np.linalg.norm(x - query, axis=1))[:k]].mean()


def counts(episodes, order, decay=1.0):
    found = np.zeros((*episodes.targets.shape, 3))
    for e, tokens in enumerate(episodes.inputs["tokens"].tolist()):
        for t in range(len(tokens)):
            for j in range(order, t + 1):
                found[e, t, tokens[j]] += decay ** (t - j) * (tokens[j - order : j] == tokens[t + 1 - order : t + 1])
    return found


def ngram(episodes, order, pseudocount, decay):
    return np.log(counts(episodes, order, decay) + pseudocount)


def backoff(episodes, order, strength):
    below = 1 / 3 if order == 0 else np.exp(backoff(episodes, order - 1, strength))
    own = counts(episodes, order)
    return np.log((own + strength * below) / (own.sum(-1, keepdims=True) + strength))


def classifying(rule):
    def predict(episodes, scale, bias, **parameters):
        data = (episodes.inputs[name].double().numpy() for name in ("context_x", "context_y", "query_x"))
        return np.array([scale * rule(*each, **parameters) + bias for each in zip(*data, strict=True)])[:, None, None]

    return predict


@classifying
def kernel(x, y, query, bandwidth, centring, log_odds):
    centre = centring * x.mean(0)
    share = np.average(y, weights=np.exp((x - centre) @ (query - centre) / bandwidth))
    return np.log(share / (1 - share)) if log_odds else 2 * share - 1


@classifying
def lda(x, y, query, shrinkage):
    means = np.stack([x[y == c].mean(0) for c in (0, 1)])
    covariance = (1 - shrinkage) * np.cov((x - means[y.astype(int)]).T, bias=True) + shrinkage * np.eye(2)
    return (means[1] - means[0]) @ np.linalg.solve(covariance, query - means.mean(0))


@classifying
def qda(x, y, query, shrinkage, centring):
    def log_density(points):
        mean = centring * points.mean(0)
        own = (points - mean).T @ (points - mean) / len(points)
        return multivariate_normal.logpdf(query, mean, (1 - shrinkage) * own + shrinkage * own.trace() / 2 * np.eye(2))

    return log_density(x[y == 1]) - log_density(x[y == 0])


@classifying
def vote(x, y, query, k):
    return 2 * y[np.argsort(np.linalg.norm(x - query, axis=1))[:k]].mean() - 1


def blend(task, episodes, **weights):
    parts = (weight * task.output.expectation(task.estimators()[name](episodes)) for name, weight in weights.items())
    return sum(parts).log() if task.output.has_logits else sum(parts)


def refitted(task, episodes, temperature=1.0, **parameters):
    return task.replace(**parameters).bayes(episodes) / temperature


ON_LOGIT = {"scale": 1.5, "bias": 0.4}
PLANTED = [
    (PAIRS, "ridge", ridge, {"penalty": 0.8}),
    (PAIRS, "gradient_descent", gradient_descent, {"steps": 7, "rate": 0.1}),
    (PAIRS, "newton", newton, {"steps": 4}),
    (PAIRS, "kernel", smoother, {"bandwidth": 2.0}),
    (PAIRS, "nearest_neighbours", neighbours, {"k": 3}),
    (PAIRS, "bayes_refitted", partial(refitted, PAIRS), {"noise_std": 0.8}),
    (PAIRS, "blend", partial(blend, PAIRS), {"least_squares_1": 0.4, "ridge": 0.6}),
    (TOKENS, "ngram", ngram, {"order": 2, "pseudocount": 0.4, "decay": 0.85}),
    (TOKENS, "backoff", backoff, {"order": 2, "strength": 2.0}),
    (TOKENS, "bayes_refitted", partial(refitted, TOKENS), {"concentration": 0.4, "temperature": 1.3}),
    (TOKENS, "blend", partial(blend, TOKENS), {"order_0": 0.3, "order_2": 0.7}),
    (LABELLED, "kernel", kernel, {"bandwidth": 3.0, "centring": 1, "log_odds": 1} | ON_LOGIT),
    (LABELLED, "kernel", kernel, {"bandwidth": 1.0, "centring": 0, "log_odds": 0} | ON_LOGIT),
    (LABELLED, "lda", lda, {"shrinkage": 0.3} | ON_LOGIT),
    (LABELLED, "qda", qda, {"shrinkage": 0.5, "centring": 1} | ON_LOGIT),
    (LABELLED, "nearest_neighbours", vote, {"k": 7} | ON_LOGIT),
]


def noisy(function, size, seed=0):
    rng = np.random.default_rng(seed)

    def predict(episodes):
        clean = np.asarray(function(episodes))
        return clean + size * rng.standard_normal(clean.shape)

    return predict


@pytest.mark.parametrize("noise", [0, pytest.param(0.05, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("task", "name", "function", "parameters"), PLANTED, ids=[case[1] for case in PLANTED])
def test_a_planted_member_is_recovered(task, name, function, parameters, noise):
    planted = partial(function, **parameters)
    # More steps at a lower rate give nearly the same answers, so under noise it takes more episodes to count them.
    n = 32 if not noise else 4096 if name == "gradient_descent" else 1024
    result = mechstat.identify(noisy(planted, noise), task, n=n)
    assert result.meta["best"] == name, result
    for parameter, value in parameters.items():
        tolerance = 0 if isinstance(value, int) else 0.05 if noise else 1e-3
        assert result.value("estimate", family=name, parameter=parameter) == pytest.approx(value, rel=tolerance)
    if not noise:
        others = task.sample(8, seed=3)
        assert task.output.distance(result.fitted[name](others), torch.as_tensor(planted(others))).max() < 1e-6


def test_the_table_is_what_the_fitted_predictors_give_on_the_given_episodes():
    task = TASKS["multi-class"]
    model, episodes, distance = small_model(task), task.sample(40, seed=2), task.output.distance
    result, prediction = mechstat.identify(model, task, episodes=episodes), model.predict(episodes).double()
    distances = {name: float(distance(fit(episodes), prediction).mean()) for name, fit in result.fitted.items()}
    constant = float(distance(prediction.mean((0, 1), keepdim=True), prediction).mean())
    for name, expected in distances.items():
        measured = [result.value(metric, family=name) for metric in ("distance", "gap", "explained")]
        assert measured == pytest.approx([expected, expected - min(distances.values()), 1 - expected / constant])
    assert result.meta["best"] is None


@pytest.mark.parametrize("name", ["markov", "regression", "mean-shift"])
def test_an_untrained_model_fits_nothing(name):
    result = mechstat.identify(small_model(TASKS[name]), TASKS[name], n=64)
    assert result.meta["best"] is None
    assert result.meta["verdicts"][0].startswith("None fits")


@pytest.mark.parametrize(
    "rule", [lambda episodes: episodes.inputs["x"][..., :1].sin(), lambda e: 0 * e.targets[..., None]]
)
def test_a_rule_outside_every_family_fits_nothing(rule):
    assert mechstat.identify(rule, PAIRS, n=32).meta["best"] is None


def test_among_equals_the_fewest_parameters_win_and_the_verdict_names_the_ties():
    task = TOKENS.replace(orders=(1,))
    result = mechstat.identify(task.bayes, task, n=32)
    assert result.meta["best"] == "bayes_refitted"
    assert "tied with ngram and blend" in result.meta["verdicts"][0]
    assert "decay 1 (at its bound)" in repr(result)


def shrunk(episodes, share, idle=0.0):
    return share * PAIRS.bayes(episodes)


def test_a_users_family_and_a_parameter_that_does_nothing():
    family = Family("shrunk", shrunk, share=(0, 1), idle=(1, 100))
    result = mechstat.identify(partial(shrunk, share=0.7), PAIRS, ["ridge", family], n=32)
    assert result.meta["best"] == "shrunk"
    assert result.value("estimate", parameter="share") == pytest.approx(0.7, rel=1e-3)
    assert result.data["caveats"].to_numpy().tolist() == [["shrunk", "idle", "not pinned down"]]
    assert result.plot("shrunk share").data


def test_where_the_leaders_disagree_most_the_verdict_can_fail():
    def rare(episodes, size):
        return PAIRS.bayes(episodes) + size * (episodes.inputs["x"][:, :1, :1] > 2)

    families = [Family("plain", PAIRS.bayes), Family("rare", rare, size=(0, 1))]
    result = mechstat.identify(partial(rare, size=0.4), PAIRS, families, n=512)
    assert result.meta["best"] == "plain"
    assert "rare is nearer than plain" in result.meta["verdicts"][0]
    assert result.plot("disagreement").data[0].x[0] < 0
    assert result.data["disagreement"]["high"].item() < 0


def test_the_algorithm_may_change_with_the_query_or_a_latent():
    def switching(episodes):
        return np.where(np.arange(7)[:, None] < 4, neighbours(episodes, k=1), ridge(episodes, penalty=2.0))

    result = mechstat.identify(switching, PAIRS, ["ridge", "nearest_neighbours"], n=32, queries=[3, 4], by="query")
    assert result.meta["best"] == {"query 3": "nearest_neighbours", "query 4": "ridge"}
    assert result.fitted["ridge", 4].parameters == {"penalty": pytest.approx(2, rel=1e-3)}
    by_order = mechstat.identify(
        TOKENS.replace(length=200).bayes, TOKENS.replace(length=200), "ngram", n=32, queries=-1, by="order"
    )
    assert [by_order.value("estimate", parameter="order", order=order) for order in (1, 2)] == [1, 2]


def test_your_own_episodes_can_be_fitted_on():
    task = TOKENS.replace(length=100)
    own = task.sample(32, order=1)
    result = mechstat.identify(task.bayes, task, "ngram", fit_on=own[:16], episodes=own[16:], queries=-1)
    assert result.value("estimate", parameter="order") == 1
    with pytest.raises(MechstatError, match="also scored"):
        mechstat.identify(task.bayes, task, "ngram", fit_on=task.sample(16), n=16)
    assert "task's own distribution" in repr(mechstat.identify(task.bayes, task, "blend", episodes=own))


@pytest.mark.usefixtures("quick_fits")
def test_a_site_is_read_through_the_tuned_lens():
    model = mechstat.load("kernel-smoother")
    result = mechstat.identify(model, model.task, "kernel", site="all", n=64)
    assert result.meta["best"] == {"L0 pre": None, "L0 post": "kernel"}
    last = result.value("estimate", parameter="bandwidth", site="blocks.0.hook_resid_post")
    assert last == pytest.approx(32**0.5, rel=1e-3)
    assert all(result.plot(view).data for view in result.views)


def test_a_function_may_leave_queries_out_and_rule_outcomes_out():
    result = mechstat.identify(TOKENS.estimators()["order_1_raw"], TOKENS, "ngram", n=32)
    assert result.value("estimate", parameter="order") == 1
    assert result.value("estimate", parameter="pseudocount") < 0.01
    assert "left out" in repr(result)


def test_a_tuple_of_reals_is_refitted_within_what_the_task_allows():
    task = TASKS["variance"]
    result = mechstat.identify(task.replace(sigma_range=(1.0, 2.0)).bayes, task, "bayes_refitted", n=64)
    expected = {"sigma_range[0]": 1, "sigma_range[1]": 2, "temperature": 1}
    assert result.fitted["bayes_refitted"].parameters == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda episodes, a: a * episodes.inputs["y"][..., None], "looks ahead"),
        (lambda episodes, a: a * PAIRS.oracle(episodes), "reads the latents"),
        (lambda episodes, a: episodes.inputs["x"], "returned shape"),
        (lambda episodes, a: PAIRS.bayes(episodes).log(), "gives NaN"),
    ],
)
def test_a_bad_family_is_refused_here_and_by_check_task(function, message):
    class Extended(tasks.Regression):
        def families(self):
            return [Family("mine", function, a=(0, 1))]

    task = Extended(dim=3, n_points=7, noise_std=0.5)
    for call in (partial(mechstat.identify, task.bayes), mechstat.check_task):
        with pytest.raises(MechstatError, match=message):
            call(task, n=32)


@pytest.mark.parametrize("given", [(1, 0), (0, 1, 2), (0, np.inf), [0.5, 1.0], range(0), 3], ids=str)
def test_a_bad_range_is_refused(given):
    with pytest.raises(MechstatError, match="must be"):
        Family("mine", shrunk, share=given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "name", "parameters"),
    [
        (PAIRS, "ridge", {"penalty": 0.8}),
        (LABELLED, "lda", {"shrinkage": 0.3} | ON_LOGIT),
        (PAIRS, "blend", {"least_squares_1": 0.4, "ridge": 0.6}),
        (TOKENS, "bayes_refitted", {"concentration": 0.4, "temperature": 1.3}),
    ],
    ids=["ridge", "lda", "blend", "bayes_refitted"],
)
def test_the_parameters_intervals_cover_the_planted_values(task, name, parameters):
    function = next(case[2] for case in PLANTED if case[:2] == (task, name))
    covered = []
    for seed in range(200):
        result = mechstat.identify(noisy(partial(function, **parameters), 0.1, seed), task, name, n=64, seed=seed)
        rows = result.table.query("metric == 'estimate'").set_index("parameter")
        covered.append([rows.loc[key, "low"] <= value <= rows.loc[key, "high"] for key, value in parameters.items()])
    assert all(0.9 <= share <= 0.99 for share in np.mean(covered, 0)), np.mean(covered, 0)


@pytest.mark.slow
def test_bundled_models_are_named():
    smoother, chains = mechstat.load("kernel-smoother"), mechstat.load("markov-3")
    assert mechstat.identify(smoother, smoother.task).meta["best"] == "kernel"
    result = mechstat.identify(chains, chains.task)
    assert result.meta["best"] in ("ngram", "bayes_refitted")
    assert result.fitted["ngram"].parameters == pytest.approx({"order": 3, "pseudocount": 1, "decay": 1}, rel=0.05)


def test_a_users_whole_number_may_have_many_minima_and_either_bound_is_flagged():
    def copy(episodes, lag):
        return 3.0 * torch.nn.functional.one_hot(episodes.inputs["tokens"][:, (torch.arange(16) - lag).clamp_min(0)], 3)

    for lag, choices, caveats in ((11, range(1, 15), 0), (11, range(11, 15), 1)):
        result = mechstat.identify(partial(copy, lag=lag), TOKENS, Family("copy", copy, lag=choices), n=16)
        assert (result.value("estimate"), len(result.data["caveats"])) == (lag, caveats)


def test_two_parameters_that_only_act_together_are_not_pinned_down():
    task = TASKS["sequential"]
    result = mechstat.identify(noisy(task.bayes, 0.01), task, "bayes_refitted", n=32)
    assert list(result.data["caveats"]["caveat"]) == ["not pinned down"] * 2


def test_a_blend_is_doubted_where_a_small_weight_hides_a_heavy_tail():
    task = mechstat.tasks.Regression(dim=4, active_dims=(4,), n_points=6, noise_std=0.5)
    rivals = task.estimators()

    def planted(episodes):
        wobble = 0.3 * (1000 * episodes.inputs["x"][..., :1]).sin()
        return 0.9 * rivals["ridge"](episodes) + 0.1 * rivals["least_squares_2"](episodes).clamp(-3, 3) + wobble

    result = mechstat.identify(planted, task, "blend", n=512)
    assert set(result.data["doubtful"]["metric"]) >= {"distance", "explained"}
