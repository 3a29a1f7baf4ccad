"""What a result prints: its answer first, a compact table, and doubts about only the numbers that are shown."""

import re

import numpy as np
import pandas as pd
import pytest
from small import TASKS, small_model

import mechstat
from mechstat.results.doubts import FOOTNOTE, doubt_notes, marked

TASK = TASKS["markov"]


def with_one_doubt(n_rows, doubted, **meta):
    values = np.arange(n_rows) + 0.5
    table = pd.DataFrame({"position": range(n_rows), "metric": "share", "value": values})
    table = table.assign(low=values - 0.25, high=values + 0.25)
    doubtful = table.iloc[[doubted]].assign(doubt="heavy tail")
    notes = ["Another note.", *doubt_notes(doubtful)]
    return mechstat.Result(table, {"notes": notes, **meta}, data={"doubtful": doubtful})


def test_evaluate_opens_with_its_answer_and_has_a_row_for_each_predictor():
    result = mechstat.evaluate(TASK.bayes, TASK, n=64)
    heading, answer, *_ = lines = repr(result).splitlines()
    accuracy = result.value("accuracy", predictor="bayes")
    assert heading.startswith("evaluate of bayes")
    assert answer.startswith("The model's accuracy is")
    assert f"against {accuracy:.1%} for Bayes" in answer
    row = next(line for line in lines if line.startswith("oracle"))
    assert float(row.split()[1]) == pytest.approx(result.value("loss", predictor="oracle"), abs=0.01)
    assert len(lines) < len(result.table)
    assert max(map(len, lines[1:-1])) <= 120


@pytest.mark.parametrize(("analysis", "metric"), [(mechstat.patch, "recovered"), (mechstat.ablate, "loss_change")])
def test_a_sweep_opens_with_its_largest_effect(analysis, metric):
    result = analysis(small_model(TASK), n=32)
    rows = result.table.query("metric == @metric")
    leader = rows.loc[rows["value"].abs().idxmax()]
    value, place = re.search(r"furthest from 0 are (\S+) .*?\((\w+)\)", repr(result)).groups()
    assert place == f"L{leader['layer']}H{leader['head']}"
    assert float(value) == pytest.approx(leader["value"], abs=leader["high"] - leader["low"])


@pytest.mark.parametrize("show", [repr, lambda result: result._repr_html_()])
def test_a_doubt_is_a_mark_on_its_number_and_is_not_told_if_that_is_out_of_sight(show):
    shown, hidden = show(with_one_doubt(100, 2)), show(with_one_doubt(100, 70))
    assert re.findall(r"\d[^<>\n]*\]\*", shown)[0].endswith("2.50 [2.25, 2.75]*")
    assert shown.count("]*") == 1
    assert FOOTNOTE in shown
    assert "*" not in hidden
    for text in (shown, hidden):
        assert "76 more rows" in text
        assert "Another note." in text
        assert "heavy tail" not in text


def test_a_summary_has_marks_only_on_the_intervals_that_it_quotes():
    summary = "One is 1.50 [1.25,\n1.75], and another 11.50 [11.25, 11.75]."
    assert "1.75]*, and another 11.50 [11.25, 11.75].\n*" in repr(with_one_doubt(20, 1, summary=summary))
    assert "*" not in repr(with_one_doubt(20, 5, summary=summary))
    assert marked("50% [25, 75]   next", with_one_doubt(2, 0).data["doubtful"]) == "50% [25, 75]*  next"


def test_rows_whose_coordinates_nearly_agree_stay_apart():
    table = pd.DataFrame(
        {"tokens": [100000.0, 100040.0], "metric": "loss", "value": [0.9, 0.1], "low": 0.0, "high": 1.0}
    )
    assert [line.split()[0] for line in repr(mechstat.Result(table, {})).splitlines()[2:]] == ["100000", "100040"]


def test_the_task_may_be_left_out_where_the_model_carries_one():
    model = small_model(TASK)
    for analysis, arguments in (
        (mechstat.evaluate, {}),
        (mechstat.probe, {"statistic": next(iter(TASK.statistics()))}),
    ):
        pd.testing.assert_frame_equal(
            analysis(model, n=16, **arguments).table, analysis(model, TASK, n=16, **arguments).table
        )
    for message, call in {
        "later arguments by keyword": lambda: mechstat.patch(model, "resample_chain"),
        "This model names none": lambda: mechstat.evaluate(TASK.bayes),
        "probe needs statistic=": lambda: mechstat.probe(model),
        "verify needs program=": lambda: mechstat.verify(model),
        "interchange needs variable=": lambda: mechstat.interchange(model),
    }.items():
        with pytest.raises(mechstat.MechstatError, match=message):
            call()
