"""Telling a reader which intervals are in doubt. `data["doubtful"]` has their rows, and the reason for each."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from mechstat.results.text import place_of, with_interval
from mechstat.stats.doubts import FEW_EPISODES, HEAVY_TAIL

MARK = "*"
FOOTNOTE = f"{MARK} This interval may be too narrow, since one or a few episodes decide it."
AT_EARLIER_SNAPSHOTS = "At earlier snapshots, some intervals are in doubt. They are listed in data['doubtful']."

_CAUSES = {
    HEAVY_TAIL: "One episode dominates, as under a heavy tail, so the interval may be too narrow for",
    FEW_EPISODES: "Too few episodes contribute to trust the interval of",
}
_ROWS_NAMED = 3


def doubt_notes(doubtful: pd.DataFrame) -> Iterator[str]:
    """For `meta["notes"]`, which speaks of the whole result. What is printed has marks in their place."""
    for doubt, rows in doubtful.groupby("doubt", sort=False):
        named = [row_name(row) for row in rows.head(_ROWS_NAMED).to_dict("records")]
        more = f"; and {len(rows) - len(named)} more, listed in data['doubtful']" if len(rows) > len(named) else ""
        yield f"{_CAUSES[str(doubt)]} {'; '.join(named)}{more}."


def is_about_doubts(note: str) -> bool:
    return note == AT_EARLIER_SNAPSHOTS or any(cause in note for cause in _CAUSES.values())


def row_name(row: Mapping[Any, Any]) -> str:
    place = place_of(row)
    return f"{row['metric']} at {place}" if place else str(row["metric"])


def marked(text: str, doubtful: pd.DataFrame | None) -> str:
    """With a mark after each doubted interval that the text quotes."""
    if doubtful is None:
        return text
    measures = doubtful[["value", "low", "high"]].to_numpy().tolist()
    doubted = {with_interval(value, low, high, percent) for value, low, high in measures for percent in (False, True)}

    def with_mark(match: re.Match[str]) -> str:
        if " ".join(match["measure"].split()) not in doubted:
            return match[0]
        # In a column, the mark takes the place of a space.
        return match["measure"] + MARK + (match["padding"] or "")[1:]

    return re.sub(r"(?P<measure>-?[\d.]+%?\s+\[[^\]]+\])(?P<padding> {2,})?", with_mark, text)
