"""A result in a terminal or a notebook: its answer, a compact table, and what a reader should know."""

import html
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from mechstat.results import doubts
from mechstat.results.text import MEASURE_COLUMNS, with_interval

_MOST_ROWS, _WIDTH = 24, 120


class Display(NamedTuple):
    heading: str
    answer: str
    #: An analysis's own layout of its findings, or else a row for each place and a column for each metric.
    body: str | pd.DataFrame
    n_coordinates: int
    notes: list[str]

    def as_text(self) -> str:
        body = self.body if isinstance(self.body, str) else _aligned(self.body, self.n_coordinates)
        lines = [self.heading, textwrap.fill(self.answer, _WIDTH, break_on_hyphens=False), body, *self.notes]
        return "\n".join(filter(None, lines))

    def as_html(self) -> str:
        body = f"<pre>{html.escape(self.body)}</pre>" if isinstance(self.body, str) else self.body.to_html(index=False)
        answer = f"<p>{html.escape(self.answer)}</p>" if self.answer else ""
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.heading)}</b></p>{answer}{body}{notes}"


def display(table: pd.DataFrame, meta: Mapping[str, Any], doubtful: pd.DataFrame | None) -> Display:
    body: str | pd.DataFrame
    if summary := meta.get("summary", ""):
        answer, body, left_out = "", doubts.marked(summary, doubtful), []
        is_marked = body != summary
    else:
        plain = meta.get("answer") or " ".join(meta.get("verdicts", []))
        answer, wide = doubts.marked(plain, doubtful), _wide(table, doubtful)
        body = wide.head(_MOST_ROWS)
        left_out = [f"… and {len(wide) - len(body):,} more rows. See .table or .plot()."] * (len(wide) > len(body))
        is_marked = answer != plain or bool(body.map(lambda cell: cell.endswith(doubts.MARK)).any(axis=None))
    said = summary + answer
    notes = [note for note in meta.get("notes", []) if note not in said and not doubts.is_about_doubts(note)]
    n_coordinates = len(table.columns.difference(MEASURE_COLUMNS))
    return Display(_heading(meta), answer, body, n_coordinates, [*left_out, *[doubts.FOOTNOTE] * is_marked, *notes])


def _heading(meta: Mapping[str, Any]) -> str:
    sample = f", {meta['n']:,} episodes" if meta.get("n") else ""
    subject = f" of {meta['model']}" if "model" in meta else ""
    return f"{meta.get('analysis', 'Result')}{subject}" + (f" on {meta['task']}" if "task" in meta else "") + sample


def _wide(table: pd.DataFrame, doubtful: pd.DataFrame | None) -> pd.DataFrame:
    """Every cell is text."""
    if not set(MEASURE_COLUMNS) <= set(table.columns):
        return table.map(_coordinate)
    coordinates = [name for name in table.columns if name not in MEASURE_COLUMNS]
    # Matched by their numbers, since the two tables need not have the same coordinates.
    doubted = set() if doubtful is None else {repr(row) for row in doubtful[MEASURE_COLUMNS].to_numpy().tolist()}
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in table.to_dict("records"):
        cell = with_interval(row["value"], row["low"], row["high"])
        mark = doubts.MARK if repr([row[name] for name in MEASURE_COLUMNS]) in doubted else ""
        rows.setdefault(tuple(_coordinate(row[name]) for name in coordinates), {})[row["metric"]] = cell + mark
    records = [dict(zip(coordinates, place, strict=True)) | cells for place, cells in rows.items()]
    return pd.DataFrame(records, columns=[*coordinates, *table["metric"].unique()]).fillna("")


def _coordinate(value: Any) -> str:
    """With enough digits that two rows can't be taken for one."""
    return "" if pd.isna(value) else f"{value:.15g}" if isinstance(value, float) else str(value)


def _aligned(wide: pd.DataFrame, n_keys: int) -> str:
    """Metrics that don't fit go in another block below, beside the coordinates again."""
    columns = [[str(name), *wide[name]] for name in wide]
    padded = [[cell.ljust(max(map(len, column)) + 2) for cell in column] for column in columns]
    blocks = [padded[:n_keys]]
    for column in padded[n_keys:]:
        if len(blocks[-1]) > n_keys and sum(len(each[0]) for each in (*blocks[-1], column)) > _WIDTH + 2:
            blocks.append(padded[:n_keys])
        blocks[-1].append(column)
    return "\n\n".join("\n".join("".join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks)
