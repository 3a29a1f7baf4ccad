"""Tasks that count only some of their queries, and models that answer only the last."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from analysis.calls import ANALYSES
from programs.kit import EVERY_KIND, program
from small import small_model, values
from torch import nn
from torch.testing import assert_close

import mechstat
from mechstat import MechstatError

EVERY = mechstat.tasks.Regression(dim=3, n_points=6)
LAST = EVERY.replace(last_query_only=True)
JOINED = {"label_binding": "joined", "attention_dir": "bidirectional"}
ONE_STEP = program(
    'step = gather(y, score=dot(x, source(x)), linear=True, heads="L0H0")',
    "output = 0.1 * step",
    signature=EVERY_KIND["joined"].signature,
)


class Spoilt(mechstat.tasks.Regression):
    """Its targets are absurd wherever they don't count."""

    def counted_queries(self):
        return [2, 5]

    def draw(self, n, rng):
        episodes = super().draw(n, rng)
        return episodes.replace(targets=episodes.targets + torch.tensor([1e3, 1e3, 0, 1e3, 1e3, 0]))


class Sound(mechstat.tasks.Regression):
    def counted_queries(self):
        return [2, 5]


def trained(task, folder, model=None, **training):
    recipe = {
        "model": {"n_layers": 1, "d_model": 8, "n_heads": 1} | (model or {}),
        "training": {"steps": 3, "batch_size": 8, "eval_episodes": 16} | training,
    }
    return mechstat.train(recipe, folder, task=task, progress=False)


@pytest.mark.parametrize("targets", ["sampled", "exact"])
def test_training_scores_only_the_queries_that_count(targets, tmp_path):
    spoilt, sound, every = (
        trained(kind(dim=3, n_points=6), tmp_path / kind.__name__, targets=targets)
        for kind in (Spoilt, Sound, mechstat.tasks.Regression)
    )
    assert_close(spoilt.state_dict(), sound.state_dict(), atol=0, rtol=0)
    assert spoilt.history.drop(columns="seconds").equals(sound.history.drop(columns="seconds"))
    assert not torch.equal(sound.W_U, every.W_U)
    assert sound.predict(EVERY.sample(2)).shape == (2, 6, 1)
    assert "Training never scored 4 of these queries" in str(mechstat.evaluate(sound, EVERY, n=4).meta["notes"])
    assert "never scored" not in str(mechstat.evaluate(sound, sound.task, n=4).meta["notes"])


def test_they_are_the_default_of_an_analysis_and_others_can_still_be_chosen():
    model = small_model(EVERY)
    by_default, chosen = mechstat.evaluate(model, LAST, n=8), mechstat.evaluate(model, EVERY, n=8, queries=-1)
    assert by_default.meta["queries"] == [5]
    assert by_default.table.equals(chosen.table)
    assert mechstat.evaluate(model, LAST, n=8, queries=slice(None)).meta["queries"] == "all"


def test_a_task_that_counts_a_query_it_lacks_is_told_so():
    with pytest.raises(MechstatError, match=r"Sound.counted_queries\(\)=\[2, 5\] doesn't pick"):
        mechstat.check_task(Sound(n_points=4))


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        (EVERY, JOINED, "Set last_query_only = true"),
        (LAST, {"attention_dir": "bidirectional"}, "would let the model read its targets"),
        (mechstat.tasks.MeanShift(), JOINED, "applies to points with real responses"),
    ],
)
def test_a_recipe_that_would_show_a_query_its_answer_is_refused(task, fields, message, tmp_path):
    with pytest.raises(MechstatError, match=message):
        trained(task, tmp_path, fields)


def test_a_joined_model_sees_every_response_but_the_last(tmp_path):
    trained(LAST, tmp_path, JOINED)
    model, episodes = mechstat.load(tmp_path), LAST.sample(2)
    assert model.task == LAST
    moves = []
    for index in range(6):
        changed = episodes.replace(y=episodes.inputs["y"] + torch.eye(6)[index])
        moves.append(not torch.equal(model.predict(changed)[:, -1], model.predict(episodes)[:, -1]))
    assert moves == [True] * 5 + [False]
    assert "bidirectional" not in str(mechstat.evaluate(model, LAST, n=4).meta["notes"])


@pytest.mark.parametrize("joined", [small_model(LAST, **JOINED), ONE_STEP], ids=["model", "program"])
def test_no_analysis_scores_a_position_that_holds_its_own_response(joined):
    result = mechstat.evaluate(joined, EVERY, n=4)
    assert result.meta["queries"] == [5]
    assert "this is for queries=[5] alone" in result.meta["notes"][0]
    with pytest.raises(MechstatError, match="This model answers only query 5"):
        mechstat.evaluate(joined, EVERY, n=4, queries=slice(None))
    with pytest.raises(MechstatError, match="The estimator mine answers only query 5"):
        mechstat.compare(EVERY.bayes, EVERY, {"mine": joined.predict}, n=4)


@pytest.mark.usefixtures("quick_fits")
def test_nor_does_any_score_what_was_fitted_to_such_a_model_or_a_program_that_reads_its_target():
    lenses = mechstat.tuned_lens(small_model(LAST, **JOINED), LAST, n=4).fitted
    assert mechstat.evaluate(lenses["blocks.0.hook_resid_post"].predict, EVERY, n=4).meta["queries"] == [5]
    with pytest.raises(MechstatError, match="line 2: In this layout a program answers only the last query"):
        mechstat.verify(small_model(EVERY), EVERY, program("output = y", signature='Pairs(dim=3, layout="joined")'))


def test_head_scores_are_of_the_queries_that_count():
    model = small_model(EVERY)
    assert mechstat.head_scores(model, LAST, n=4).table.equals(
        mechstat.head_scores(model, EVERY, n=4, queries=-1).table
    )


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_takes_a_joined_model(name):
    analysis, _, metric = ANALYSES[name]
    assert np.isfinite(values(analysis(small_model(LAST, **JOINED), LAST, n=64), metric)).any()


def test_a_compiled_gradient_step_is_that_step():
    task = EVERY_KIND["joined"].task
    episodes = task.sample(4)
    x, y = episodes.inputs["x"], episodes.inputs["y"]
    expected = 0.1 * torch.einsum("ed,epd,ep->e", x[:, -1], x[:, :-1], y[:, :-1])
    assert_close(mechstat.compile(ONE_STEP, task).predict(episodes)[:, -1, 0], expected, atol=1e-4, rtol=1e-4)


class Theorists(nn.Module):
    def __init__(self, returned):
        super().__init__()
        self.embed, self.read, self.returned = nn.Linear(4, 8), nn.Linear(8, 1), returned
        self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1)

    def forward(self, tokens):
        return self.read(self.blocks(self.embed(tokens)))[:, self.returned]


def tokens(episodes):
    return torch.cat([episodes.inputs["x"], F.pad(episodes.inputs["y"][:, :-1], (0, 1))[..., None]], -1)


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("returned", [slice(None), -1], ids=["every position", "the last alone"])
@pytest.mark.parametrize("sites", [None, {"resid_post": "blocks.layers.*"}], ids=["twin", "hooks"])
def test_a_module_with_a_token_for_each_example_is_wrapped(returned, sites):
    module, episodes = Theorists(returned), EVERY.sample(3)
    model = mechstat.wrap(module, EVERY, inputs=tokens, answers=-1, sites=sites)
    prediction = model.predict(episodes)
    assert_close(prediction[:, -1, 0], module(tokens(episodes)).view(3, -1)[:, -1], atol=1e-5, rtol=0)
    assert prediction[:, :-1].isnan().all()
    result = mechstat.logit_lens(model, EVERY, n=8) if sites else mechstat.explain(model, EVERY, 1, n=8)
    assert (result.meta["queries"], result.meta["route"]) == ([5], "hooks" if sites else "twin")
    assert "sees what" not in str(result.meta["notes"])


def test_a_module_in_a_layout_of_its_own_may_answer_only_the_last_query():
    module, episodes = Theorists(-1), EVERY.sample(3)

    def reordered(episodes):
        return F.pad(tokens(episodes), (0, 0, 1, 0))

    model = mechstat.wrap(module, EVERY, inputs=reordered, answers=-1)
    loss = (module(reordered(episodes))[:, 0] - episodes.targets[:, -1]).square().mean().item()
    assert mechstat.evaluate(model, EVERY, episodes=episodes).value("loss", predictor="model") == pytest.approx(
        loss, 1e-4
    )
    with pytest.raises(MechstatError, match="or for the last alone, and it names 2"):
        mechstat.wrap(module, EVERY, inputs=reordered, answers=[0, 1])
