"""A circuit in words."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from mechstat.analysis.circuits import route
from mechstat.results.text import with_interval

# A circuit with more than this share of all edges is dense.
_DENSE = 1 / 3
_MOST_TARGETS_LISTED = 60


def verdict(pooled: pd.DataFrame, size: int, n_edges: int, counterfactual: str, unit: str) -> str:
    figures = {row["metric"]: with_interval(row["value"], row["low"], row["high"]) for row in pooled.to_dict("records")}
    if math.isnan(_faithfulness(pooled)):
        return f"Against {counterfactual}, the model's output hardly changes, so faithfulness is undefined."
    sentences = [
        f"Against {counterfactual}, {size:,} of {n_edges:,} edges have faithfulness {figures['faithfulness']}.",
        f"As many random edges have {figures['faithfulness_random']}.",
        f"Cutting just these removes {figures['completeness']} of the effect (completeness).",
    ]
    if "distance_from_bayes" in figures:
        sentences.append(
            f"The circuit is {figures['distance_from_bayes']} from Bayes, and the model "
            f"{figures['model_distance_from_bayes']} ({unit})."
        )
    return " ".join(sentences)


def warnings(pooled: pd.DataFrame, size: int, n_edges: int, wanted: float | None) -> Iterator[str]:
    if math.isnan(found := _faithfulness(pooled)):
        yield "The counterfactual changes the output too little to divide by, so faithfulness is NaN. Choose another."
        return
    if wanted is not None and found < wanted - 1e-6:
        yield f"The circuit misses the faithfulness of {wanted:g} that was asked for: held out, it has {found:.4f}."
    if size > _DENSE * n_edges:
        yield (
            f"The circuit is dense: it has {size / n_edges:.0%} of all edges. "
            "A counterfactual that changes less may need fewer."
        )


def scope(counterfactual: str) -> str:
    return (
        f"A circuit shows only what {counterfactual} changes. It leaves out any part that carries little of that "
        "change, however much the model needs the part for something else."
    )


def summary(
    verdict: str, circuit: pd.DataFrame, counterfactual: str, readers: Sequence[str], descriptions: Mapping[str, str]
) -> str:
    paragraphs = [verdict, " ".join([*route.sentences(circuit), scope(counterfactual)])]
    lines = [textwrap.fill(paragraph, 120) for paragraph in paragraphs]
    return "\n".join([*lines, "", *_listing(circuit, readers, descriptions)]).rstrip()


def _listing(circuit: pd.DataFrame, readers: Sequence[str], descriptions: Mapping[str, str]) -> Iterator[str]:
    """A line for each target, in forward order, with its sources from the strongest."""
    for index, target in enumerate(target for target in readers if target in set(circuit["target"])):
        rows = circuit[circuit["target"] == target]
        if index == _MOST_TARGETS_LISTED:
            yield "... and more, in data['circuit']."
            return
        sources = ", ".join(route.strongest_first(rows)["source"])
        yield textwrap.fill(f"{target:<9} <- {sources}", 120, subsequent_indent=" " * 13)
    for head in circuit["source"].unique():
        if head in descriptions:
            yield f"{head} {descriptions[head]}"


def _faithfulness(pooled: pd.DataFrame) -> float:
    return float(pooled.loc[pooled["metric"] == "faithfulness", "value"].item())
