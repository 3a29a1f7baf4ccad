"""Keeping users' text as text in figures and spreadsheets, and numbers readable in sentences."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

MEASURE_COLUMNS = ["metric", "value", "low", "high"]


def figure_text(value: object) -> str:
    """Plotly reads some HTML tags in every label, and LaTeX between dollar signs."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def label(coordinates: Mapping[str, Any]) -> str:
    """A short name for a combination of coordinates, such as "L0H2" or "order 1"."""
    present = {name: value for name, value in coordinates.items() if not pd.isna(value)}
    words = []
    if "layer" in present:
        words.append(f"L{present.pop('layer')}" + (f"H{present.pop('head')}" if "head" in present else ""))
    for name, value in present.items():
        if isinstance(value, str) and name != "seed":
            words.append(re.sub(r"^blocks\.(\d+)\.(?:attn\.)?hook_(?:resid_)?", r"L\1 ", value))
        else:
            words.append(f"{name} {value}")
    return ", ".join(words)


def place_of(row: Mapping[Any, Any]) -> str:
    """The label of a row of a result's table, or of its `data["doubtful"]`."""
    return label({name: value for name, value in row.items() if name not in (*MEASURE_COLUMNS, "doubt")})


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def to_csv(table: pd.DataFrame, float_format: str | None = None) -> str:
    def defuse(cell: object) -> object:
        # A spreadsheet runs a cell that begins like a formula.
        risky = isinstance(cell, str) and (cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in tuple("=+-@"))
        return f"'{cell}" if risky else cell

    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.copy()
    for name in text_columns:
        safe[name] = safe[name].map(defuse)
    return safe.rename(columns=defuse).to_csv(index=False, lineterminator="\n", float_format=float_format)


def with_interval(value: float, low: float, high: float, percent: bool = False) -> str:
    """As many digits as the interval's width supports."""
    if math.isnan(value):
        return "undefined"
    scale, unit = (100, "%") if percent else (1, "")
    width = scale * (high - low)
    if not (math.isfinite(width) and width > 1e-6):
        return f"{scale * value:.3g}{unit}"
    # A heavy tail can put one end far out, which mustn't round the value itself away.
    nearer = 4 * scale * min(value - low, high - value)
    digits = max(0, 1 - math.floor(math.log10(min(width, nearer) if nearer > 1e-2 * width else width)))
    value_text, low_text, high_text = (f"{scale * x:z.{digits}f}" for x in (value, low, high))
    return f"{value_text}{unit} [{low_text}, {high_text}]"


def first_value(rows: pd.DataFrame, percent: bool = False) -> str:
    """The first row's, with its interval."""
    row = rows.iloc[0]
    return with_interval(row["value"], row["low"], row["high"], percent)
