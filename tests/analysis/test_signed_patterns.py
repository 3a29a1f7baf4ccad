"""Analyses and the report on patterns that are not rows of probabilities."""

import base64
import math

import pandas as pd
import pytest
import torch
from programs.kit import program
from small import TASKS, small_model, values
from torch import nn

import mechstat
from mechstat.analysis.engine.mixing import are_probabilities
from mechstat.core.errors import Unavailable
from mechstat.reporting.attention import attention_data
from mechstat.results.chart import MEAN_OVER_SEEDS

TASK = TASKS["markov"]


class LinearLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.pattern, self.out = nn.Identity(), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.out(self.pattern((x @ x.mT).tril()) @ x)


class Noise(mechstat.Task):
    form, output = mechstat.Vectors(4, 6), mechstat.Real()

    def draw(self, n, rng):
        return mechstat.Episodes({"x": rng.normal(size=(n, 6, 4))}, rng.normal(size=(n, 6)), {})


@pytest.fixture
def ours():
    return small_model(TASK, attention_type="linear")


@pytest.fixture
def wrapped():
    sites = {"resid_post": "1", "z": "1.out:input", "pattern": "1.pattern"}
    return mechstat.wrap(nn.Sequential(nn.Identity(), LinearLayer(), nn.Linear(4, 1)), Noise(), sites=sites, n_heads=1)


@pytest.mark.parametrize(
    ("row", "expected"),
    [([0.25, 0.75], True), ([0.0, 0.0], True), ([1.5, -0.5], False), ([0.5, -0.5], False), ([0.25, 0.5], False)],
)
def test_what_counts_as_probabilities(row, expected):
    assert are_probabilities(torch.tensor([[1.0, 0.0], row])) == expected


@pytest.mark.usefixtures("quick_fits")
def test_explain_finds_a_wrapped_modules_weights_as_they_are(wrapped):
    result = mechstat.explain(wrapped, Noise(), n=16)
    assert result.data["heads"]["formula"].tolist() == ["1.0 dot"]
    assert result.data["heads"]["description"].tolist() == ["adds weight to points like this one"]
    assert result.value("faithfulness") == pytest.approx(1, abs=1e-4)
    assert any("no softmax" in note for note in result.meta["notes"])


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("size", [1e-3, 30])
def test_explain_finds_terms_that_a_softmax_would_ignore_at_any_scale(size):
    score = f"score={size} * (0.5 - 2 * back(1))"
    planted = program(f"own = gather(token, {score}, linear=True)", f"output = {1 / size} * own")
    model, episodes = mechstat.compile(planted, TASK), TASK.sample(4, seed=1)
    result = mechstat.explain(model, TASK, n=16)
    found = {term: result.value("coefficient", layer=0, head=0, term=term) for term in ("constant", "back_1")}
    assert found == pytest.approx({"constant": 0.5 * size, "back_1": -2 * size}, rel=1e-2)
    real = model.run_with_cache(episodes)[1]["pattern", 0]
    torch.testing.assert_close(result.fitted.patterns(episodes)[0], real, atol=0.02 * size, rtol=0)

    # Even attention is no attention, which leaves this model's logits at 0.
    even = TASK.output.distance(model.predict(episodes).double(), torch.zeros(4, 8, 3).double()).mean()
    on_those = mechstat.explain(model, TASK, episodes=episodes)
    assert on_those.value("distance_uniform", layer=0, head=0) == pytest.approx(float(even), rel=1e-3)


def test_one_rescaled_pattern_does_not_make_a_whole_model_linear():
    model = small_model(TASK)
    model.add_hook("blocks.0.attn.hook_pattern", lambda pattern, hook: 0.99 * pattern)
    for analysis in (mechstat.explain, mechstat.decompile):
        with pytest.raises(Unavailable, match="rows of probabilities and others are not"):
            analysis(model, TASK, n=8)


def test_a_head_score_is_the_mean_signed_weight(ours):
    episodes = TASK.sample(16)
    result = mechstat.head_scores(ours, TASK, episodes=episodes)
    expected = ours.run_with_cache(episodes)[1]["pattern", 1].diagonal(-1, 2, 3).mean((0, 2))
    assert values(result, "previous_token", layer=1) == pytest.approx(expected.tolist(), abs=1e-5)
    assert any("not a share" in note for note in result.meta["notes"])


def test_an_interval_is_not_cut_at_zero(wrapped):
    # The true mean is 0, so about half of these values are positive, with intervals that reach below 0.
    results = [mechstat.head_scores(wrapped, Noise(), n=64, seed=seed) for seed in range(6)]
    rows = [result.table.set_index("metric").loc["previous_token"] for result in results]
    assert any(row["low"] < 0 < row["value"] for row in rows)
    assert [float(end) for end in results[0].meta["bounds"]["previous_token"]] == [-math.inf, math.inf]


def test_a_mean_over_seeds_is_not_cut_by_the_bounds_of_softmax_runs(tmp_path):
    runs = []
    for attention_type in ("linear", "softmax"):
        for seed in range(2):
            model = small_model(TASK, seed=seed, attention_type=attention_type)
            folder = mechstat.save(model, tmp_path / f"{attention_type}-{seed}")
            runs.append({"model.attention_type": attention_type, "folder": str(folder)})
    table = mechstat.across(mechstat.head_scores, pd.DataFrame(runs), TASK, n=8).table
    means = table[(table["seed"] == MEAN_OVER_SEEDS) & (table["model.attention_type"] == "linear")]
    assert means["value"].between(0, 1).any()
    assert (means["high"] - means["value"]).tolist() == pytest.approx((means["value"] - means["low"]).tolist())


@torch.no_grad()
def test_the_viewer_keeps_sign_and_size(ours):
    ours.blocks[0].attn.W_Q[0] = ours.blocks[0].attn.b_Q[0] = 0
    data, cache = attention_data(ours, TASK, 0, 10**6), ours.run_with_cache(TASK.sample(4))[1]
    levels = torch.tensor(list(base64.b64decode(data["levels"]))).view(data["shape"])
    step = torch.tensor(data["scales"])[..., None, None] / 127
    expected = torch.stack([cache["pattern", layer] for layer in range(2)], 1)
    assert (((levels - 127) * step - expected).abs() <= 0.501 * step).all()
    assert (levels[expected == 0] == 127).all()


@pytest.mark.usefixtures("quick_fits")
def test_the_report_calls_no_weight_a_probability(ours, tmp_path):
    path = mechstat.report(ours, TASK, tmp_path / "report.html", n=8, sections=["program", "attention"])
    page = path.read_text("utf-8")
    assert "A formula then gives the weights themselves" in page
    assert "They are not probabilities" in page
    assert "and sums to 1" not in page
