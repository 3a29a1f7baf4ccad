"""Heads that see only a sliding window: their formulas, their programs and their baselines."""

import pytest
import torch
from interop.guests import bridge, hugging_face
from programs.kit import program, scores
from small import TASKS, small_model

import mechstat

TASK = TASKS["markov"]
RECENT = program('recent = gather(token, score=2 * back(0), window=3, heads="L0H0")', "output = 3 * recent")

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.fixture(scope="module")
def planted():
    return mechstat.compile(RECENT, TASK)


def test_a_formula_keeps_to_the_window_at_any_length(planted):
    result, episodes = mechstat.explain(planted, TASK, n=16), TASK.replace(length=5).sample(2)
    assert result.data["heads"]["formula"].tolist() == ["2.0 back_0"]
    real = planted.run_with_cache(episodes)[1]["pattern", 0]
    torch.testing.assert_close(result.fitted.patterns(episodes)[0], real, atol=0.01, rtol=0)


def test_a_window_that_no_config_tells_of_is_found_by_trying():
    task = TASK.replace(length=6)
    guest = bridge(hugging_face("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=2))
    of_global, of_local = sum(1 / seen for seen in range(1, 7)) / 6, (1 + 5 / 2) / 6
    uniform = mechstat.head_scores(mechstat.wrap(guest, task), task, n=2).meta["uniform"]
    assert uniform["self"] == pytest.approx((of_global + of_local) / 2)


def test_a_program_needs_the_window_and_decompile_writes_it(planted):
    assert scores(mechstat.verify(planted, TASK, RECENT, n=32)) == pytest.approx([1, 1, 1], abs=1e-4)
    without = mechstat.verify(planted, TASK, str(RECENT).replace(" window=3,", ""), n=32)
    assert without.value("interchange") < 0.99
    assert without.value("pattern_explained", unit="L0H0") < 0.8

    found = mechstat.decompile(planted, TASK, n=64)
    assert "window=3" in str(found.fitted)
    assert min(scores(found)) > 0.99


def test_gathers_with_different_windows_are_not_compiled():
    mixed = program("near = gather(token, window=2)", "far = gather(token)", "output = near + far")
    with pytest.raises(mechstat.MechstatError, match="line 4: Its window is not that of line 3"):
        mechstat.compile(mixed, TASK)


@torch.no_grad()
def test_the_baseline_of_head_scores_is_what_even_heads_score():
    model = small_model(TASK, window_size=2, attn_types=["local", "global"])
    for block in model.blocks:
        block.attn.W_Q.zero_()
        block.attn.b_Q.zero_()
    result = mechstat.head_scores(model, TASK, n=16)
    assert result.table.groupby("metric")["value"].mean().to_dict() == pytest.approx(result.meta["uniform"], abs=1e-6)
