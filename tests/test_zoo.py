"""The bundled weights are what their recipes say, and do what the docs claim."""

import pytest
import torch
from small import values

import mechstat
from mechstat.checkpoints import zoo
from mechstat.training.plan import read_plan

TRAINED = [(name, seed) for name in zoo.recipe_names() for seed in zoo.seeds(name)]
LAST_32 = slice(-32, None)


@pytest.mark.parametrize(("name", "seed"), TRAINED)
def test_a_model_was_trained_by_its_recipe(name, seed):
    stored = read_plan(mechstat.load(name, seed=seed).meta["recipe"])
    assert stored.describe() == read_plan(name, {"training.seed": seed}).describe()


def test_only_the_full_size_and_the_timed_recipes_lack_weights():
    expected = {name for name in zoo.names() if "-full" in name} | {
        f"mean-shift-{end}" for end in ("quick", "quickest", "close")
    }
    assert {name for name in zoo.names() if not zoo.seeds(name)} == expected
    for name in ("mean-shift", "variance", "markov-1-2", "markov-1-3", "regression-5-10"):
        assert zoo.seeds(name) == [0, 1, 2]


@pytest.mark.slow
def test_the_quick_recipe_reaches_the_authors_level(tmp_path):
    model = mechstat.train("mean-shift-quick", tmp_path, device="cpu", progress=False)
    assert mechstat.compare(model, model.task, "bayes", n=8192).value("distance") < 0.02


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("mean-shift", 0.04),
        ("variance", 0.015),
        ("mean-shift-fast", 0.003),
        ("variance-fast", 0.003),
        ("hidden-lag", 0.015),
    ],
)
def test_distance_from_bayes(name, limit):
    model = mechstat.load(name)
    assert mechstat.compare(model, model.task, "bayes", n=2048).value("distance") < limit


@pytest.mark.parametrize(
    ("mixed", "control"),
    [("markov-1-2", "markov-2"), ("markov-1-3", "markov-3"), ("markov-1-2-sampled", "markov-2-sampled")],
)
def test_only_mixed_training_teaches_a_model_to_choose_the_order(mixed, control):
    task = mechstat.load(mixed).task
    names = [f"order_{order}" for order in task.orders]
    chooser, fixed = (
        mechstat.compare(mechstat.load(name), task, [*names, "bayes"], n=256, queries=LAST_32, by="order")
        for name in (mixed, control)
    )
    for index, order in enumerate(task.orders):
        assert values(chooser, "distance", order=order)[:2].argmin() == index
        assert chooser.value("distance", order=order, estimator="bayes") < 0.01
        assert values(fixed, "distance", order=order)[:2].argmin() == 1


@pytest.mark.parametrize(
    ("mixed", "control"), [("regression-5-10", "regression-10"), ("regression-10-20-long", "regression-20-long")]
)
def test_only_mixed_training_teaches_a_model_to_choose_the_dimension(mixed, control):
    task, ratios = mechstat.load(mixed).task, {}
    low, high = task.active_dims
    for name in (mixed, control):
        estimators, queries = [f"least_squares_{low}", f"least_squares_{high}"], slice(low + 1, high)
        result = mechstat.compare(mechstat.load(name), task, estimators, n=512, queries=queries, by="active_dim")
        for dim in (low, high):
            small, large = values(result, "distance", active_dim=dim)
            ratios[name, dim] = small / large
    assert ratios[mixed, low] <= 0.5
    assert min(ratios[control, low], ratios[control, high], ratios[mixed, high]) >= 2


def test_llamas_block_comes_near_to_bayes_too():
    model = mechstat.load("markov-llama")
    assert mechstat.compare(model, model.task, "bayes", n=256).value("distance") < 0.01


def test_one_layer_of_linear_attention_takes_the_best_gradient_step():
    model = mechstat.load("linear-attention")
    episodes = model.task.sample(2048)
    x, y, n, dim = episodes.inputs["x"], episodes.inputs["y"], 20, 5
    step = torch.einsum("ed,epd,ep->e", x[:, -1], x[:, :-1], y[:, :-1]) / (n + dim + 1)
    prediction = model.predict(episodes)[:, -1, 0]
    assert (prediction - step).square().mean() < 0.01 * prediction.var()

    named = mechstat.identify(model, model.task, ["ridge", "gradient_descent"], n=256)
    assert named.meta["best"] == "gradient_descent"
    assert named.fitted["gradient_descent"].parameters == pytest.approx({"steps": 1, "rate": n / (n + dim + 1)}, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("linear-attention", 4), ("linear-attention-deep", None)])
def test_linear_attention_decompiles(name, most):
    model = mechstat.load(name)
    result = mechstat.decompile(model, model.task, most)
    assert result.value("explained") > (0.99 if most else 0.98)
    assert most is None or result.value("interchange") > 0.99
    assert ("far outside its usual range" in str(result.meta["notes"])) == (most is None)
