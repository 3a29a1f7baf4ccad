"""The proof in words."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from mechstat.analysis.behaviour.adequacy import FITS, NEGLIGIBLE, how_little
from mechstat.analysis.decompile import proof
from mechstat.analysis.decompile.units import Unit
from mechstat.core.heads import Head
from mechstat.results.text import label, listed, with_interval

UNLEARNED = "The model does no better than a constant on this task, so read no algorithm into this program."
FITS_ELSEWHERE = "The program fits the model on the task's own episodes, but not on these."
_MEANINGS = {
    proof.EXPLAINED.name: "of how the model's output varies",
    proof.INTERCHANGE.name: "of what swapping one unit does",
    proof.BY_LAYER.name: "of what swapping one layer does",
}
# Heads in no gather that together have less than this share of all effects get one line between them.
_MINOR = 0.005
# A unit with more than this share of all effects is part of the story.
_MAJOR = 0.05
# With `interchange` above this, no unit is worth blaming.
_NEARLY_ALL = 0.99
WORSE_THAN_EVEN = -0.05
_MOST_GROUPS_SHOWN = 8


class Scores:
    """A table with no `by`, and quick ways into it."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._rows = {
            (row["metric"], "" if pd.isna(row["unit"]) else row["unit"]): row for row in table.to_dict("records")
        }

    def value(self, metric: str, unit: str = "") -> float:
        return float(self._rows[metric, unit]["value"]) if (metric, unit) in self._rows else math.nan

    def text(self, metric: str) -> str:
        row = self._rows[metric, ""]
        return with_interval(row["value"], row["low"], row["high"])


def verdict(scores: Scores, is_bound: bool) -> str:
    explained, interchange = scores.value(proof.EXPLAINED.name), scores.value(proof.INTERCHANGE.name)
    if math.isnan(explained):
        return "The model's output hardly varies, so there is nothing to explain."
    if explained < FITS:
        return f"The program doesn't fit: it {how_little(explained)}."
    opening = f"The program gives {_percent(explained)} of the model's output"
    if not is_bound:
        return f"{opening}, but binds no gather to a head, and so shows nothing of its mechanism."
    if math.isnan(interchange):
        return f"{opening}, but no head of the model affects that output."
    if interchange <= 0:
        return f"{opening}, but its gathers are not those heads: swapping them predicts no better than no change."
    joint = "and" if interchange >= FITS else "but only"
    return f"{opening}, {joint} {_percent(interchange)} of what its heads do to it."


def blame(scores: Scores, units: Sequence[Unit]) -> Iterator[str]:
    """Where the most of `interchange` is lost, and what else is amiss."""
    missed = {unit: scores.value(proof.MISSED.name, unit.name) for unit in units}
    worst = max(missed, key=missed.__getitem__)
    if scores.value(proof.INTERCHANGE.name) < _NEARLY_ALL:
        place = f"gathers `{worst.gathers[0].names[0]}`" if worst.gathers else "is in no gather"
        share = missed[worst] / sum(missed.values())
        yield f"Of its error under swaps, {share:.0%} comes with swapping {worst.name}, which {place}."
    if scores.value(proof.EXPLAINED.name) >= FITS and any(unit.gathers for unit in units):
        yield from _flaws(scores, units, worst)


def _flaws(scores: Scores, units: Sequence[Unit], blamed: Unit) -> Iterator[str]:
    """What a program that fits would otherwise be taken to say of the heads."""
    if left_out := [unit.name for unit in _major(scores, units) if not unit.gathers and unit is not blamed]:
        yield f"It leaves out {listed(left_out)}, with over {_MAJOR:.0%} of all effects{' each' * (len(left_out) > 1)}."
    if astray := [unit.name for unit in units if scores.value(proof.PATTERN.name, unit.name) < WORSE_THAN_EVEN]:
        yield f"Read nothing into where it has {listed(astray)} look: even attention is nearer to the real pattern."


def runaway(unit: str) -> str:
    return (
        f"Swapping {unit} throws the output far outside its usual range, so a few extreme episodes decide both "
        "interchange scores. See each unit's own share."
    )


def no_fit(scores: Scores, units: Sequence[Unit], max_constants: int | None) -> str:
    if max_constants is None:
        opening = "No short program fits. This is the nearest, and max_constants= searches among longer ones."
    else:
        opening = f"No short program fits: the search found none within {max_constants} constants. This is the nearest."
    unwritten = [unit.name for unit in _major(scores, units) if not _is_written(scores, unit)]
    return f"{opening} It couldn't write {listed(unwritten)}." if unwritten else opening


def finding(scores: Scores, units: Sequence[Unit], kinds: Mapping[tuple[Head, ...], set[str]]) -> str:
    """What the main gathers fetch, in words that two seeds may share."""
    by_layer: dict[int, set[str]] = {}
    for unit in _major(scores, units):
        if unit.gathers:
            by_layer.setdefault(unit.heads[0].layer, set()).update(kinds[unit.heads])
    layers = [f"layer {layer} gathers {listed(sorted(names))}" for layer, names in sorted(by_layer.items())]
    return "; ".join(layers) or "no gathers"


def _major(scores: Scores, units: Sequence[Unit]) -> list[Unit]:
    effects = {unit: scores.value(proof.EFFECT.name, unit.name) for unit in units}
    return [unit for unit in units if effects[unit] > _MAJOR * sum(effects.values()) + NEGLIGIBLE]


def _is_written(scores: Scores, unit: Unit) -> bool:
    return scores.value(proof.SHARE.name, unit.name) >= FITS


def headline(scores: Scores, unit_of_distance: str) -> Iterator[str]:
    meanings = dict(_MEANINGS)
    if not math.isnan(own := scores.value(proof.MODEL_FROM_BAYES.name)):
        meanings[proof.FROM_BAYES.name] = f"{unit_of_distance}; the model's is {own:.2g}"
    width = max(25, *(len(scores.text(metric)) for metric in meanings))
    for metric, meaning in meanings.items():
        yield f"{metric:<22}{scores.text(metric):<{width}} {meaning}"


def by_unit(scores: Scores, units: Sequence[Unit]) -> Iterator[str]:
    effects = {unit: scores.value(proof.EFFECT.name, unit.name) for unit in units}
    minor = _minor_heads(effects)
    metrics = (proof.EFFECT.name, proof.MISSED.name, proof.SHARE.name, proof.PATTERN.name)
    rows = [
        [
            unit.name,
            ", ".join(unit.gathers[0].names) if unit.gathers else "(none)",
            *(_figure(scores.value(metric, unit.name), is_share=metric in metrics[2:]) for metric in metrics),
        ]
        for unit in units
        if unit not in minor
    ]
    if rows:
        rows.insert(0, ["unit", "gather", *metrics])
        widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
        yield from ("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if minor:
        names = listed([unit.name for unit in minor]) if len(minor) <= 12 else f"{len(minor)} other heads"
        total = sum(effects[unit] for unit in minor)
        share = f"{total / sum(effects.values()):.2%} of all effects" if total > NEGLIGIBLE else "no effect"
        yield f"In no gather, and with {share}: {names}."


def by_group(table: pd.DataFrame, by: Sequence[str]) -> Iterator[str]:
    """The three scores of each group or, where there are many, of those with the least explained."""
    rows = table[table["metric"].isin(list(_MEANINGS))]
    wide = rows.pivot(index=list(by), columns="metric", values="value")
    if len(wide) > _MOST_GROUPS_SHOWN:
        yield f"The {_MOST_GROUPS_SHOWN} least explained of {len(wide)} groups:"
        wide = wide.sort_values(proof.EXPLAINED.name).head(_MOST_GROUPS_SHOWN)
    for row in wide.reset_index().to_dict("records"):
        figures = ", ".join(f"{metric} {_figure(row[metric], is_share=True)}" for metric in _MEANINGS)
        yield f"{label({name: row[name] for name in by})}: {figures}"


def _minor_heads(effects: dict[Unit, float]) -> list[Unit]:
    allowance, minor = _MINOR * sum(effects.values()) + NEGLIGIBLE, set()
    for unit in sorted((unit for unit in effects if not unit.gathers), key=effects.__getitem__):
        allowance -= effects[unit]
        if allowance >= 0:
            minor.add(unit)
    return [unit for unit in effects if unit in minor]


def _figure(value: float, is_share: bool) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:z.3f}" if is_share else f"{value if value > NEGLIGIBLE else 0:.3g}"


def _percent(share: float) -> str:
    """What falls short is never rounded up to all."""
    return "over 99.9%" if share > 0.999 else f"{share:.1%}"
