"""The sentences at the top of the page, computed from the results."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.results.text import label, with_interval

# The lens is said to read the answer from the first site after which it keeps this share of its last value.
_READABLE = 0.9
# A head whose effect is less than this share of the largest goes unnamed.
_MINOR = 0.05


class Answer(NamedTuple):
    section: str
    question: str
    text: str


def answers(results: Mapping[str, Result], task: Task) -> list[Answer]:
    questions = [
        ("performance", "How far from Bayes?", _performance(results, task)),
        ("algorithm", "Which algorithm does it resemble?", _algorithm(results, task)),
        ("complexity", "Which prior does it act on?", _prior(results)),
        ("lens", "Where does the answer become readable?", _readable(results)),
        ("causes", "Which components cause it?", _causes(results, task)),
    ]
    found = [Answer(section, question, " ".join(sentences)) for section, question, sentences in questions]
    return [answer for answer in found if answer.text]


def _rows(result: Result, metric: str, **coordinates: Any) -> pd.DataFrame:
    rows = result.table[result.table["metric"] == metric]
    for name, value in coordinates.items():
        rows = rows[rows[name] == value]
    return rows


def _first(rows: pd.DataFrame, percent: bool = False) -> str:
    row = rows.iloc[0]
    return with_interval(row["value"], row["low"], row["high"], percent)


def _performance(results: Mapping[str, Result], task: Task) -> Iterator[str]:
    scores = results["evaluate"]
    has_bayes = len(_rows(scores, "loss", predictor="bayes"))
    if has_bayes:
        distance = _first(_rows(results["compare"], "distance", estimator="bayes"))
        yield f"Its distance from Bayes is {distance} ({task.output.unit})."
    metric = "accuracy" if len(_rows(scores, "accuracy")) else "loss"
    style = ".1%" if metric == "accuracy" else ".3g"
    names = {"bayes": "Bayes", "oracle": "the oracle"}
    others = [
        f"{round(rows['value'].iloc[0], 10):{style}} for {name}"
        for key, name in names.items()
        if len(rows := _rows(scores, metric, predictor=key))
    ]
    against = f", against {' and '.join(others)}" if others else ""
    yield f"Its {metric} is {_first(_rows(scores, metric, predictor='model'), metric == 'accuracy')}{against}."
    if has_bayes and metric == "accuracy":
        lead = _rows(scores, "accuracy_over_bayes", predictor="model")
        yield f"Episode by episode, the difference from Bayes is {_first(lead, percent=True)}."
    if not has_bayes:
        yield "The task has no Bayes predictor, so the ceiling is unknown."


def _algorithm(results: Mapping[str, Result], task: Task) -> Iterator[str]:
    if "compare" not in results:
        return
    comparison = results["compare"]
    yield from (note for note in comparison.meta["notes"] if "nearest" in note)
    ranked = list(comparison.data["ranking"]["estimator"])
    classical = next((name for name in ranked if name not in ("oracle", "bayes")), None)
    if classical is not None:
        distance, pearson = (_first(_rows(comparison, m, estimator=classical)) for m in ("distance", "pearson"))
        yield f"Of the task's own estimators {classical} comes first, at distance {distance} and correlation {pearson}."


def _prior(results: Mapping[str, Result]) -> Iterator[str]:
    if "occam" not in results:
        return
    fitted, true = (_rows(results["occam"], metric) for metric in ("prior", "task_prior"))
    if fitted["value"].isna().any():
        return
    if fitted["low"].isna().any():
        yield f"None in between: the fit puts all its prior on {fitted['hypothesis'].iloc[fitted['value'].argmax()]}."
    else:
        yield (
            f"It is nearest to Bayes with a prior of {_first(fitted)} on {fitted['hypothesis'].iloc[0]}, "
            f"where the task's is {true['value'].iloc[0]:.2g}."
        )


def _readable(results: Mapping[str, Result]) -> Iterator[str]:
    if "logit_lens" not in results:
        return
    lens = results["logit_lens"]
    rows, reference = _rows(lens, "pearson"), lens.meta["reference"]
    if math.isnan(rows["value"].iloc[-1]):
        yield f"Nowhere: the output, or {reference}, doesn't vary."
        return
    if not rows["low"].iloc[-1] > 0:
        yield f"Nowhere: even the output's correlation with {reference} is {_first(rows.tail(1))}."
        return
    short = (~(rows["value"] >= _READABLE * rows["value"].iloc[-1])).to_numpy().nonzero()[0]
    first = short[-1] + 1 if len(short) else 0
    before = rows["value"].iloc[first - 1]
    rise = f", from {before:z.2f} at the site before" if first and not math.isnan(before) else ""
    site, reached = rows["site"].iloc[first], _first(rows[first:])
    yield f"At {site}, where the lens's correlation with {reference} reaches {reached}{rise}."
    if first < len(rows) - 1:
        yield f"At the output it is {rows['value'].iloc[-1]:.2f}."


def _causes(results: Mapping[str, Result], task: Task) -> Iterator[str]:
    if "patch heads" in results:
        patched = results["patch heads"]
        change, leaders = patched.meta["counterfactual"], _leaders(_rows(patched, "recovered"), 3)
        if patched.meta["unmoved"]:
            yield f"{change} leaves the output unmoved, so patching has nothing to trace."
        elif leaders:
            yield f"Patched alone, the heads that recover the largest shares of the effect of {change} are {leaders}."
        else:
            yield f"No single head clearly carries the effect of {change}."
    if "ablate" in results:
        leader = _leaders(_rows(results["ablate"], "loss_change"), 1)
        yield (
            f"Mean ablation raises the loss most for {leader}."
            if leader
            else "No single head's ablation clearly raises the loss."
        )


def _leaders(rows: pd.DataFrame, count: int) -> str:
    top = rows[rows["low"] > 0].nlargest(count, "value")
    top = top[top["value"] >= _MINOR * top["value"].max()]
    names = [label({"layer": layer, "head": head}) for layer, head in zip(top["layer"], top["head"], strict=True)]
    return ", ".join(f"{name} at {_first(top[index:])}" for index, name in enumerate(names))
