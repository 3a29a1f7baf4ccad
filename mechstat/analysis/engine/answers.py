"""The sentence that a printed result opens with, for analyses that measure many places."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mechstat.results.text import first_value, listed, place_of, with_interval

_MOST_NAMED = 3


def largest(table: pd.DataFrame, metric: str) -> str:
    """Where a metric is furthest from 0, in either direction."""
    rows = table[(table["metric"] == metric) & table["value"].notna()]
    if rows.empty:
        return ""
    if len(rows) == 1:
        return f"Its {metric} is {first_value(rows)}."
    leaders = rows.loc[rows["value"].abs().nlargest(_MOST_NAMED).index].to_dict("records")
    return (
        f"Of {len(rows):,} values of {metric}, those furthest from 0 are {listed([_placed(row) for row in leaders])}."
    )


def highest(table: pd.DataFrame, metric: str) -> str:
    """For a share, which may be far below 0 where it means nothing."""
    rows = table[(table["metric"] == metric) & table["value"].notna()]
    if rows.empty:
        return ""
    return f"The highest {metric} is {_placed(rows.nlargest(1, 'value').to_dict('records')[0])}."


def _placed(row: Mapping[Any, Any]) -> str:
    return f"{with_interval(row['value'], row['low'], row['high'])} ({place_of(row)})"
