"""The task in words, and the definitions of the terms that a page uses."""

from collections.abc import Iterator, Mapping
from typing import Any

from mechstat.core.descriptions import description_of
from mechstat.core.forms import Form, Labelled, Pairs, Tokens, Vectors
from mechstat.core.task import Task, has
from mechstat.results.result import Result

_REFERENCES = {
    "bayes": "Bayes is the best prediction that can be made from what the model sees.",
    "oracle": "The oracle also knows each episode's hidden parameters, so no model can beat it.",
}
_UNITS = {
    "nats": "Distances between predictions are KL divergences, in nats, and 0 means the same.",
    "squared error": "Distances between predictions are mean squared differences.",
}


def task_in_words(task: Task) -> str:
    return " ".join(filter(None, [description_of(type(task)), _episode(task.form)]))


def queries_in_words(queries: list[int], task: Task) -> str:
    if len(queries) == task.form.n_queries:
        return ""
    if queries == [task.form.n_queries - 1]:
        return "Only the last query counts here."
    is_stretch = len(queries) > 2 and queries == list(range(queries[0], queries[-1] + 1))
    listed = f"{queries[0]} to {queries[-1]}" if is_stretch else ", ".join(map(str, queries))
    return f"Only these queries count here, numbered from 0: {listed}."


def yardsticks(task: Task) -> str:
    """What every answer is measured against."""
    references = [text for name, text in _REFERENCES.items() if has(task, name)]
    return " ".join([*references, _UNITS.get(task.output.unit, "")])


class Glossary:
    """Defines each term once, where it first appears."""

    def __init__(self, task: Task) -> None:
        functions: dict[str, Any] = {**task.statistics(), **task.counterfactuals(), **task.estimators()}
        self._of_task = {name: description_of(function) for name, function in functions.items()}
        self._defined: set[tuple[str, str]] = set()

    def new_terms(self, result: Result, views: list[str]) -> Mapping[str, str]:
        known = self._of_task | result.meta.get("terms", {})
        found = {name: known[name] for name in _names_shown(result, views) if known.get(name)}
        new = {name: text for name, text in found.items() if (name, text) not in self._defined}
        self._defined |= set(new.items())
        return new


def _names_shown(result: Result, views: list[str]) -> Iterator[str]:
    yield from (result.meta[key] for key in ("counterfactual", "statistic") if isinstance(result.meta.get(key), str))
    for column in ("family", "predictor", "estimator", "statistic", "term"):
        if column in result.table:
            for name in result.table[column].dropna().unique():
                yield from name.split(" * ")
    for view in views:
        yield from result.views[view].metrics


def _episode(form: Form) -> str:
    match form:
        case Labelled(dim, n_context):
            return (
                f"An episode is {n_context} labelled points in {_dimensions(dim)}, and then a query point to classify."
            )
        case Tokens(vocab, length):
            return f"An episode is {length} tokens, each one of {vocab}, and the model answers a query after each."
        case Vectors(dim, length):
            return f"An episode is {length} points in {_dimensions(dim)}, and the model answers a query after each."
        case Pairs(dim, n_points):
            return (
                f"An episode is {n_points} points in {_dimensions(dim)}. "
                "A query asks for one point's response, given the earlier points and theirs."
            )
    return ""


def _dimensions(dim: int) -> str:
    return "one dimension" if dim == 1 else f"{dim} dimensions"
