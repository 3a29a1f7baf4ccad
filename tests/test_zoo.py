"""The bundled weights are what their recipes say, and do what the docs claim."""

import pytest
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


def test_only_the_full_size_recipes_lack_weights():
    assert {name for name in zoo.names() if not zoo.seeds(name)} == {n for n in zoo.names() if n.endswith("-full")}
    assert zoo.seeds("mean-shift") == zoo.seeds("variance") == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "limit"), [("mean-shift", 0.04), ("variance", 0.015), ("mean-shift-fast", 0.003), ("variance-fast", 0.003)]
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


def test_only_mixed_training_teaches_a_model_to_choose_the_dimension():
    task, ratios = mechstat.load("regression-5-10").task, {}
    for name in ("regression-5-10", "regression-10"):
        estimators = ["least_squares_5", "least_squares_10"]
        result = mechstat.compare(mechstat.load(name), task, estimators, n=512, queries=slice(6, 10), by="active_dim")
        for dim in (5, 10):
            small, large = values(result, "distance", active_dim=dim)
            ratios[name, dim] = small / large
    assert ratios["regression-5-10", 5] <= 0.5
    assert min(ratios["regression-10", 5], ratios["regression-10", 10], ratios["regression-5-10", 10]) >= 2
