"""decompile as a user meets it: on models whose programs are known, on those that have none, and on bad input."""

import re
from functools import cache
from typing import ClassVar

import numpy as np
import pytest
import torch
from programs.kit import KINDS, program, scores
from programs.mechanisms import mechanism
from small import TASKS, small_model

import mechstat
from mechstat.analysis.decompile.limits import searchable_signature
from mechstat.analysis.decompile.tracking import r_squared
from mechstat.analysis.decompile.verify import proof_study
from mechstat.analysis.engine.study import Request

MARKOV = TASKS["markov"]


class Copying(mechstat.Task):
    """The answer is the token one or two back. The statistics' names differ only in a number."""

    form: ClassVar = mechstat.Tokens(3, 10)
    output: ClassVar = mechstat.Categorical(3)

    def draw(self, n, rng):
        tokens = rng.integers(3, size=(n, 10))
        targets = np.where(rng.random((n, 10)) < 0.5, np.roll(tokens, 1, 1), np.roll(tokens, 2, 1))
        return mechstat.Episodes({"tokens": tokens}, targets=targets)

    def statistics(self):
        return {f"lag_{k}": lambda episodes, k=k: torch.eye(3)[episodes.inputs["tokens"].roll(k, 1)] for k in (1, 2)}


@cache
def of_induction():
    model = mechstat.load("induction")
    task = model.task.replace(length=12)
    return model, task, mechstat.decompile(model, task, n=128)


def test_the_hand_built_circuit_is_found_and_its_decoys_are_left_out():
    *_, result = of_induction()
    assert result.fitted.heads == [["L0H1"], ["L1H2"]]
    assert result.fitted.n_constants <= 8
    assert min(scores(result)) > 0.99
    assert result.meta["summary"].startswith(str(result.fitted).rstrip())


def test_the_result_is_that_of_verify_on_the_printed_text():
    model, task, result = of_induction()
    assert result.table.equals(mechstat.verify(model, task, str(result.fitted), n=128).table)


def test_the_curve_holds_the_chosen_program_among_smaller_ones():
    *_, result = of_induction()
    curve, candidates = result.data["curve"].query("metric == 'explained'"), result.data["candidates"]
    assert curve["n_constants"].tolist() == [mechstat.Program(text).n_constants for text in candidates["program"]]
    assert curve["n_constants"].is_unique
    assert candidates.loc[candidates["chosen"], "program"].tolist() == [str(result.fitted)]
    [line] = [trace for trace in result.plot("curve").data if trace.name == "explained"]
    assert list(line.x) == curve["n_constants"].tolist()
    assert len(curve) > 1


def test_its_comments_are_true():
    _, task, result = of_induction()
    text, episodes = str(result.fitted), task.sample(256, seed=9)
    variables, tokens = result.fitted.variables(episodes), episodes.inputs["tokens"]
    assert "100% of the weight is on the previous position" in text
    assert torch.equal(variables["previous_token"][:, 1:].argmax(-1), tokens[:, :-1])

    name, claimed = re.search(r"(\w+) tracks the shares of counts_1.*?R²[\s#]+([\d.]+)", text, re.DOTALL).groups()
    counts = task.statistics()["counts_1"](episodes).double()
    shares = counts / counts.sum(-1, keepdim=True).clamp_min(1)
    x, y = ((each - each.mean(0)).flatten(0, 1).numpy() for each in (shares, variables[name]))
    missed = y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]
    assert float(claimed) == pytest.approx(1 - (missed**2).sum() / (y**2).sum(), abs=0.06)


def test_a_variable_tracks_nothing_by_chance_or_through_the_position():
    rng = np.random.default_rng(0)
    known, noise = torch.from_numpy(rng.normal(size=(2, 128, 6, 20)))
    drift = 10 * torch.arange(6.0)[:, None]
    assert r_squared(known + drift, noise + drift) < 0
    assert r_squared(known, drift.expand(128, 6, 1).double()) == 0
    assert r_squared(known, known[..., :2] + noise[..., :2]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.usefixtures("quick_fits")
def test_an_untrained_model_gets_no_story():
    result = mechstat.decompile(small_model(MARKOV), MARKOV, n=32)
    assert result.meta["summary"].startswith("The model does no better than a constant")
    assert "tracks" not in result.meta["program"]
    assert result.meta["finding"] == "hasn't learned the task"


@pytest.mark.usefixtures("quick_fits")
def test_where_nothing_fits_that_comes_first_with_the_heads():
    model = mechstat.load("induction")
    result = mechstat.decompile(model, model.task.replace(length=8), 0, n=32)
    opening = result.meta["summary"].splitlines()[0]
    assert opening.startswith("No short program fits: the search found none within 0 constants.")
    assert "couldn't write L0H1 and L1H2" in opening
    assert result.fitted.n_constants == 0


@pytest.mark.slow
def test_episodes_that_the_program_misses_are_not_blamed_on_the_search():
    task = KINDS["vectors"].task
    source = program('mean = gather(x, heads="L0H0")', "output = mean[0] + 0.001 * x[1]", signature="Vectors(dim=3)")
    model, far = mechstat.compile(source, task), task.sample(64)
    far.inputs["x"][..., 1] *= 10_000
    result = mechstat.decompile(model, task, episodes=far)
    assert result.value("explained") < 0.8
    assert "fits the model on the task's own episodes, but not on these." in result.meta["summary"].splitlines()[0]


@pytest.mark.usefixtures("quick_fits")
def test_a_model_whose_heads_do_nothing_gets_no_gathers():
    model = small_model(MARKOV)
    with torch.no_grad():
        for block in model.blocks:
            block.attn.W_O.zero_()
    assert mechstat.decompile(model, MARKOV, n=32).fitted.heads == []


@pytest.mark.usefixtures("quick_fits")
def test_a_model_whose_output_is_constant_is_said_to_be_so():
    model = small_model(MARKOV)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert "hardly varies" in mechstat.decompile(model, MARKOV, n=32).meta["summary"]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_the_search_is_seeded_and_never_sees_the_episodes_that_score_it():
    model = small_model(MARKOV)
    first, second = (mechstat.decompile(model, MARKOV, episodes=MARKOV.sample(16, seed)) for seed in (1, 2))
    assert first.fitted == second.fitted
    assert scores(first) != scores(second)


@pytest.mark.parametrize(
    ("most", "cause"), [(-1, "max_constants"), (2.5, "max_constants"), (True, "max_constants"), (5000, "past 1,000")]
)
def test_a_bad_budget_is_refused(most, cause):
    with pytest.raises(mechstat.MechstatError, match=cause):
        mechstat.decompile(small_model(MARKOV), MARKOV, most)


def test_a_model_too_large_is_refused_with_what_would_fit():
    model = mechstat.Model.from_config({"n_layers": 13, "d_model": 4, "n_heads": 1, "d_head": 4}, MARKOV)
    with pytest.raises(mechstat.MechstatError, match=r"it has 13 layers\. What fits: 12 layers"):
        mechstat.decompile(model, MARKOV)


def test_four_wide_layers_on_two_hundred_tokens_are_not_too_large():
    task = mechstat.tasks.Markov(vocab=200, orders=(1,), length=8)
    model = mechstat.Model.from_config({"n_layers": 4, "d_model": 256, "n_heads": 32, "d_head": 8}, task)
    assert searchable_signature(proof_study("decompile", model, task, Request(4))).form.vocab == 200


def test_a_function_is_refused():
    with pytest.raises(mechstat.MechstatError, match="no inside"):
        mechstat.decompile(MARKOV.bayes, MARKOV)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 9])
def test_a_compiled_program_is_found_again(seed):
    source, task = mechanism(seed)
    result = mechstat.decompile(mechstat.compile(source, task), task, 2 * source.n_constants, n=256)
    explained, interchange, _ = scores(result)
    assert explained > 0.98
    assert interchange > 0.9
    assert result.fitted.n_constants <= 2 * source.n_constants


@pytest.mark.slow
def test_heads_that_share_a_job_are_merged_and_others_are_not():
    task = KINDS["tokens"].task
    source = program(
        'near = gather(token, score=5 * back(1), heads=["L0H0", "L0H2"])',
        'far = gather(token, score=5 * back(2), heads="L0H1")',
        "output = 2 * near - 1.5 * far",
    )
    result = mechstat.decompile(mechstat.compile(source, task), task, n=128)
    assert sorted(result.fitted.heads) == [["L0H0", "L0H2"], ["L0H1"]]
    assert result.value("pattern_explained", unit="L0H0+L0H2") > 0.8


@pytest.mark.slow
def test_gathers_whose_sign_the_query_decides_are_found():
    task = mechstat.tasks.Variance(dim=8, n_context=6, sigma_range=(0.99, 1.01))
    source = program(
        'ones = gather(dot(x, x), score=3 * source(y), heads="L1H0")',
        'zeros = gather(dot(x, x), score=-3 * source(y), heads="L1H1")',
        "output = 0.05 * (dot(x, x) - 8) * (ones - zeros)",
        signature='Labelled(dim=8, n_classes=2, attention="bidirectional")',
    )
    assert min(scores(mechstat.decompile(mechstat.compile(source, task), task, n=256))) > 0.9


@pytest.mark.slow
def test_across_says_which_models_have_the_same_program():
    task = Copying()
    lines = [("back(1)", "L0H0"), ("back(1)", "L0H1"), ("back(2)", "L0H1")]
    sources = [
        program(f'a = gather(token, score=6 * {term}, heads="{head}")', "output = 1.2 * a") for term, head in lines
    ]
    models = {str(index): mechstat.compile(source, task) for index, source in enumerate(sources)}
    result = mechstat.across(mechstat.decompile, models, task, n=64)
    first, second, third = result.meta["findings"].values()
    assert first == second == "layer 0 gathers previous_token"
    assert third == "layer 0 gathers token_2_back"
    assert len(result.data["programs"]) == 3
    assert all(result.plot(view).data for view in result.views)
