"""The first screen's three numbers."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from mechstat.core.task import Task
from mechstat.reporting.sections.program import has_program
from mechstat.reporting.sections.section import Results, rows_of
from mechstat.results.doubts import marked
from mechstat.results.result import Result
from mechstat.results.text import first_value

_OF_THE_OUTPUT = "Of the model's output. 0% is the best constant answer, and 100% is the model's own."


class Number(NamedTuple):
    title: str
    value: str
    interval: str
    meaning: str
    #: The section that has its evidence.
    anchor: str


def numbers(results: Results, task: Task) -> list[Number]:
    others = _of_the_program(results["decompile"]) if has_program(results) else _of_other_accounts(results)
    return [*_from_bayes(results, task), *others]


def _from_bayes(results: Results, task: Task) -> Iterator[Number]:
    if "compare" not in results or (rows := rows_of(results["compare"], "distance", estimator="bayes")).empty:
        return
    meaning = f"Its distance from Bayes, in {task.output.unit}."
    if "evaluate" in results:
        is_classifier = not rows_of(results["evaluate"], "accuracy").empty
        metric, style = ("accuracy", ".1%") if is_classifier else ("loss", ".3g")
        own, best = (results["evaluate"].value(metric, predictor=name) for name in ("model", "bayes"))
        meaning += f" Its {metric} is {own:{style}}, and Bayes's {best:{style}}."
    yield Number("How near Bayes is the model?", *_split(results["compare"], rows, False), meaning, "estimators")


def _of_the_program(result: Result) -> Iterator[Number]:
    shown = _split(result, rows_of(result, "explained"), True)
    yield Number("How much does the program explain?", *shown, _OF_THE_OUTPUT, "program")
    meaning = (
        "We replace heads' outputs with those from another episode. The program predicts this share of the change."
    )
    shown = _split(result, rows_of(result, "interchange"), True)
    yield Number("How much of the insides does it match?", *shown, meaning, "program")


def _of_other_accounts(results: Results) -> Iterator[Number]:
    if "identify" in results and (best := results["identify"].meta["best"]):
        shown = _split(results["identify"], rows_of(results["identify"], "explained", family=best), True)
        yield Number("How much does a known algorithm explain?", *shown, _OF_THE_OUTPUT, "algorithm")
    if "explain" in results and results["explain"].meta["has_program"]:
        result = results["explain"]
        rows = rows_of(result, "faithfulness_without_sinks")
        rows = rows_of(result, "faithfulness") if rows.empty else rows
        if not math.isnan(rows["value"].iloc[0]):
            meaning = "Of what attention does for the output. 0% is even attention. The MLPs stay real."
            yield Number("How much do the heads' formulas explain?", *_split(result, rows, True), meaning, "formulas")


def _split(result: Result, rows: pd.DataFrame, percent: bool) -> tuple[str, str]:
    value, _, interval = marked(first_value(rows, percent), result.data.get("doubtful")).partition(" ")
    return value, interval
