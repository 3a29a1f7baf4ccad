"""The formulas in words: a line for each head, most important first."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import pandas as pd

from mechstat.analysis.heads.formulas.estimation import Estimate
from mechstat.analysis.heads.formulas.formula import Formula, Formulas, heads_of, term_name
from mechstat.analysis.heads.formulas.sentences import leading_term
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.analysis.heads.formulas.values import ValueMap
from mechstat.core.heads import Head
from mechstat.results.text import listed, with_interval

EXPLAINED, UNEXPLAINED, AVERAGES, IDLE = "explained", "unexplained", "averages", "idle"
UNWORDED = "follows its formula, which no short sentence sums up"

# A formula fits if it explains this much of the pattern, or the lesser share of both the pattern and its worth.
_MOST_OF_A_PATTERN, _PART_OF_BOTH = 0.8, 0.5
# An MLP makes a statistic readable if the interval of its gain in R² lies above this.
_READABLE_GAIN = 0.05
# The words name a feature of the values only if it has this share. The table has them all.
_WORTH_NAMING = 0.08
# A head nearly averages if even attention keeps this much of what removing the head would lose.
_NEARLY_AVERAGES = 0.8
# A head is said to read its features only if they explain this much of its values.
_MOST_OF_THE_VALUES = 0.5
# Sinks are worth a word if they lift faithfulness by this much.
_VISIBLE = 0.001
_UNDETERMINED, _STAND_IN = "?", "\N{DAGGER}"
_WIDTHS = {"name": 6, "description": 42, "formula": 48, "reads": 34}
# Keeps a term on one line.
_GLUE = "\N{NO-BREAK SPACE}"


def describe_heads(
    pooled: pd.DataFrame,
    surveyed: Survey,
    fit: Estimate,
    sentences: Mapping[Head, str],
    maps: Mapping[Head, ValueMap] | None,
    unit: str,
) -> pd.DataFrame:
    """For each head: its `role`, `description`, `formula`, `leading_term`, what it `reads`, and those `features`."""
    measured = pooled.dropna(subset="head").groupby(["layer", "head"])
    rows = []
    for head in heads_of(fit.formulas.model):
        own = measured.get_group(head).set_index("metric")["value"].to_dict()
        formula = fit.formulas.by_head.get(head, Formula())
        role = _role(head, surveyed, formula, own)
        worth = own["distance_mean"] if head in surveyed.sinks else max(own["distance_uniform"], own["distance_mean"])
        rows.append(
            head._asdict()
            | {"role": role, "description": _description(head, role, surveyed, sentences.get(head), own, unit)}
            | {"formula": _written(head, formula, fit)}
            | {"leading_term": term_name(formula.terms[leading_term(formula)]) if formula.terms else ""}
            | {"reads": _reads(maps[head], own) if maps else "", "features": _names(maps[head]) if maps else ""}
            | {"worth": 0.0 if role == IDLE else worth}
        )
    return pd.DataFrame(rows).sort_values("worth", ascending=False, kind="stable", ignore_index=True)


def summary(
    heads: pd.DataFrame, pooled: pd.DataFrame, mlps: pd.DataFrame | None, surveyed: Survey, formulas: Formulas
) -> str:
    lines = [] if surveyed.skill.beats_a_constant else [NO_ALGORITHM]
    for row in heads.to_dict("records"):
        lines += _head_lines(row)
    if heads["formula"].str.contains(_UNDETERMINED, regex=False).any():
        lines.append(UNDETERMINED)
    if heads["role"].isin([AVERAGES, IDLE]).any():
        lines.append(
            f"Even attention serves as well if it costs under {surveyed.threshold:.2g}, "
            "and a head is idle if removing it does too."
        )
    if mlps is not None:
        for line in mlp_lines(mlps):
            lines += textwrap.wrap(line, sum(_WIDTHS.values()), subsequent_indent=" " * 7)
    for sentence in proof(pooled, surveyed, formulas):
        lines += textwrap.wrap(sentence, sum(_WIDTHS.values()))
    return "\n".join(lines)


NO_ALGORITHM = (
    "On this task the model predicts no better than a constant, so it has no algorithm to explain. "
    "Any formulas only describe where it happens to look."
)


UNDETERMINED = f"A coefficient marked {_UNDETERMINED} is undetermined: its interval holds zero."


LINEAR = (
    "This model's patterns are not rows of probabilities. A formula then gives the weights themselves, with no "
    "softmax, and even attention, which is the formula with no terms, gives every source the weight 0."
)


def overconfident(scale: float) -> str:
    return (
        "The model is overconfident. As it is, it predicts no better than a constant, but it does once the variation "
        f"of its output is scaled by 1/{1 / scale:.0f}."
    )


def is_flattered(pooled: pd.DataFrame) -> bool:
    """Whether sinks lift faithfulness, or are all that its baseline consists of."""
    values = pooled[pooled["layer"].isna()].set_index("metric")["value"].to_dict()
    plain = values["faithfulness"]
    return not (math.isnan(plain) or values.get("faithfulness_without_sinks", plain) > plain - _VISIBLE)


def proof(pooled: pd.DataFrame, surveyed: Survey, formulas: Formulas) -> Iterator[str]:
    of_model = {row["metric"]: row for row in pooled[pooled["layer"].isna()].to_dict("records")}
    if math.isnan(of_model["faithfulness"]["value"]):
        yield "Even attention in every head hardly changes the output, so faithfulness is undefined."
        return
    figures = {name: with_interval(row["value"], row["low"], row["high"]) for name, row in of_model.items()}
    yield f"With every pattern replaced by its formula, faithfulness is {figures['faithfulness']}."
    if is_flattered(pooled):
        undefined = math.isnan(of_model["faithfulness_without_sinks"]["value"])
        yield (
            f"That is flattered by {listed([str(head) for head in surveyed.sinks])}, in which even attention does far "
            "more harm than removal, as in a sink. That inflates the baseline, and with removal in its place "
            + (
                "nothing is left to explain."
                if undefined
                else f"faithfulness is {figures['faithfulness_without_sinks']}."
            )
        )
    if "faithfulness_with_values" in figures:
        yield (
            f"With the values replaced too, it is {figures['faithfulness_with_values']}"
            f"{', against the inflated baseline' if is_flattered(pooled) else ''}."
        )
        yield "That is no stricter test, since fitted values can make up for wrong patterns."
    if names := sorted({r.name for formula in formulas.by_head.values() for r in formula.relations if r.stand_in}):
        yield (
            f"{_STAND_IN} No layer computes {listed(names)} as written: {'it is' if len(names) == 1 else 'they are'} "
            "ridge regression itself, standing in for whatever earlier layers have worked out."
        )


def definitions(formulas: Formulas) -> dict[str, str]:
    """Of the relations that the formulas use."""
    used = {relation.name: relation for formula in formulas.by_head.values() for relation in formula.relations}
    return {
        name: (f"Favours {relation.description}." if relation.description else f"As a factor: {relation.qualifier}.")
        + (" It comes from ridge regression, and no layer computes it as written." if relation.stand_in else "")
        for name, relation in used.items()
    }


def _role(head: Head, surveyed: Survey, formula: Formula, measured: Mapping[Any, float]) -> str:
    if head not in surveyed.costs:
        return AVERAGES if head in surveyed.useful else IDLE
    of_pattern = measured["pattern_explained"]
    keeps_its_worth = measured["distance"] <= max(
        (1 - _PART_OF_BOTH) * measured["distance_uniform"], surveyed.threshold
    )
    fits = of_pattern >= _MOST_OF_A_PATTERN or (of_pattern >= _PART_OF_BOTH and keeps_its_worth)
    if fits and formula.terms and not _does_harm(measured, surveyed):
        return EXPLAINED
    return AVERAGES if _kept_by_even_attention(measured) >= _NEARLY_AVERAGES else UNEXPLAINED


def _does_harm(measured: Mapping[Any, float], surveyed: Survey) -> bool:
    return measured["distance"] > max(measured["distance_uniform"], surveyed.negligible)


def _kept_by_even_attention(measured: Mapping[Any, float]) -> float:
    return 1 - measured["distance_uniform"] / measured["distance_mean"] if measured["distance_mean"] > 0 else 0.0


def _description(
    head: Head, role: str, surveyed: Survey, sentence: str | None, measured: Mapping[Any, float], unit: str
) -> str:
    if head not in surveyed.costs:
        return "even attention serves as well" if role == AVERAGES else "idle"
    if role == EXPLAINED:
        words = sentence or UNWORDED
    elif role == AVERAGES:
        kept = math.floor(100 * _kept_by_even_attention(measured))
        words = f"nearly averages: even attention keeps {kept}% of its effect"
    else:
        words = f"unexplained, at a cost of {measured['distance']:.2g} ({unit})"
    if _does_harm(measured, surveyed):
        words += "; on these episodes its formula is worse than even attention"
    return words


def _reads(values: ValueMap, measured: Mapping[Any, float]) -> str:
    features = list(zip(values.features[1:], values.shares, strict=True))
    if features and not min(measured["value_explained"], sum(values.shares)) >= _MOST_OF_THE_VALUES:
        return "what no feature explains well"
    main = [feature.description for feature, share in features if share >= _WORTH_NAMING]
    return "; ".join(main) + ("; minor features" if len(main) < len(features) else "")


def _names(values: ValueMap) -> str:
    return ", ".join(feature.name for feature in values.features[1:])


def _written(head: Head, formula: Formula, fit: Estimate) -> str:
    parts = []
    for coefficient, term in zip(formula.coefficients.tolist(), formula.terms, strict=True):
        low, high = fit.intervals[head, term]
        size = _two_digits(abs(coefficient)) + _UNDETERMINED * (low <= 0 <= high)
        factors = " * ".join(relation.name + _STAND_IN * relation.stand_in for relation in term)
        parts.append(f"{'+' if coefficient > 0 else '-'} {size} {factors}")
    text = " ".join(parts)
    return text[2:] if text.startswith("+") else text.replace("- ", "-", 1)


def _two_digits(size: float) -> str:
    return f"{size:.0f}" if size >= 10 else f"{size:#.2g}".rstrip(".")


def _head_lines(row: Mapping[Any, Any]) -> Iterator[str]:
    formula = row["formula"].replace(" ", _GLUE).replace(f"{_GLUE}+", " +").replace(f"{_GLUE}-", " -")
    cells = {
        "name": str(Head(row["layer"], row["head"])),
        "description": row["description"],
        "formula": f"(in{_GLUE}part{_GLUE}{formula})" if formula and row["role"] != EXPLAINED else formula,
        "reads": f"reads {row['reads']}" if row["reads"] else "",
    }
    columns = [
        textwrap.wrap(cells[name], width, break_long_words=False, break_on_hyphens=False)
        for name, width in _WIDTHS.items()
    ]
    for parts in zip_longest(*columns, fillvalue=""):
        yield (
            " ".join(part.ljust(width) for part, width in zip(parts, _WIDTHS.values(), strict=True))
            .rstrip()
            .replace(_GLUE, " ")
        )


def mlp_lines(mlps: pd.DataFrame) -> Iterator[str]:
    for layer, rows in mlps.groupby("layer"):
        linear = rows.loc[rows["metric"] == "linear_explained", "value"]
        parts = [f"is {max(0.0, share):.0%} linear" for share in linear] or ["writes a constant"]
        for name in rows.loc[(rows["metric"] == "r2_gain") & (rows["low"] > _READABLE_GAIN), "statistic"]:
            r2 = rows[rows["statistic"] == name].set_index("metric")["value"]
            parts.append(f"makes {name} more readable (R² {r2['r2_before']:z.2f} to {r2['r2_after']:.2f})")
        yield f"L{layer} MLP {'; '.join(parts)}"
