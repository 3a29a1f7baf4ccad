"""The nearest algorithm at each place, and the steps at which it changes. It comes from `compare` or `identify`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from mechstat.analysis.engine.records import coordinate_table, tidy
from mechstat.analysis.grid.points import Outcome, at
from mechstat.analysis.grid.steps import When, between, rows_with_mean
from mechstat.results.result import Result
from mechstat.results.text import MEASURE_COLUMNS, with_interval


class Verdict(NamedTuple):
    #: The coordinates that `by` or `site` added.
    group: dict[str, Any]
    nearest: str
    #: Those that can't be told from the nearest, and itself.
    leaders: set[str]
    #: Whether it explains most of the model. None where the analysis doesn't say.
    fits: bool | None
    gaps: dict[str, float]

    @property
    def clear(self) -> bool:
        return len(self.leaders) == 1


Placed = tuple[Outcome, Verdict]


def phase_tables(outcomes: Sequence[Outcome]) -> dict[str, pd.DataFrame]:
    """There are none unless the analysis ranks algorithms."""
    placed = [(outcome, verdict) for outcome in outcomes for verdict in _verdicts(outcome.result)]
    if not placed:
        return {}
    tables = {
        "nearest": coordinate_table([verdict.group | outcome.place | _row(verdict) for outcome, verdict in placed]),
        "phases": coordinate_table(list(_phases(placed))),
    }
    if outcomes[0].moment:
        columns = [*placed[0][1].group, *outcomes[0].run.point, "before", "after", "seed", *MEASURE_COLUMNS]
        tables["changes"] = tidy(list(_changes(placed))).reindex(columns=columns)
    return tables


def change_notes(changes: pd.DataFrame) -> Iterator[str]:
    """Of the changes that every seed makes. A change's last row is its mean, or its only seed's."""
    cell = list(changes.loc[:, :"before"].columns[:-1])
    summaries = changes.drop_duplicates([*cell, "before", "after"], keep="last")
    for row in summaries.dropna(subset="value").to_dict("records"):
        place = {name: row[name] for name in cell}
        step = with_interval(row["value"], row["low"], row["high"])
        yield f"The nearest{at(place)} changes from {row['before']} to {row['after']} at step {step}."


def _verdicts(result: Result) -> Iterator[Verdict]:
    analysis = result.meta.get("analysis")
    if analysis == "compare" and "ranking" in result.data:
        yield from _of_estimators(result)
    elif analysis == "identify" and "verdicts" in result.data:
        yield from _of_families(result)


def _of_estimators(result: Result) -> Iterator[Verdict]:
    ranking = result.data["ranking"]
    columns = [name for name in ranking.columns if name not in ("rank", "estimator", "verdict", *MEASURE_COLUMNS)]
    # `compare` says only whether all its groups fit, and nothing of single queries.
    known = not columns or (result.meta.get("fits") and "query" not in columns)
    for group, rows in _grouped(ranking.to_dict("records"), lambda row: {name: row[name] for name in columns}):
        if len(rows) > 1:
            leaders = {row["estimator"] for row in rows if row["verdict"] not in ("further", "no answer")}
            gaps = {row["estimator"]: row["value"] for row in rows}
            yield Verdict(group, rows[0]["estimator"], leaders, result.meta.get("fits") if known else None, gaps)


def _of_families(result: Result) -> Iterator[Verdict]:
    gap_rows = result.table[result.table["metric"] == "gap"].to_dict("records")
    for row in result.data["verdicts"].to_dict("records"):
        group = {str(name): value for name, value in row.items() if name not in ("best", "tied", "verdict")}
        own = [each for each in gap_rows if group.items() <= each.items()]
        gaps, fits = {each["family"]: each["value"] for each in own}, not pd.isna(row["best"])
        if fits:
            yield Verdict(group, row["best"], {row["best"], *filter(None, row["tied"].split(", "))}, fits, gaps)
        else:
            leaders = {each["family"] for each in own if not each["low"] > 0}
            yield Verdict(group, min(gaps, key=gaps.__getitem__), leaders, fits, gaps)


def _row(verdict: Verdict) -> dict[str, Any]:
    return {"nearest": verdict.nearest, "clear": verdict.clear, "fits": verdict.fits}


def _phases(placed: Sequence[Placed]) -> Iterator[dict[str, Any]]:
    """The algorithm that is nearest on the most seeds. Among equals, it is the one with the smallest mean gap."""
    for cell, members in _grouped(placed, lambda each: each[1].group | each[0].run.point | each[0].moment):
        verdicts = [verdict for _, verdict in members]
        votes = Counter(verdict.nearest for verdict in verdicts)
        nearest = min(votes, key=lambda name: (-votes[name], sum(v.gaps.get(name, math.inf) for v in verdicts)))
        clear = all(verdict.clear and verdict.nearest == nearest for verdict in verdicts)
        judged = [verdict.fits for verdict in verdicts if verdict.fits is not None]
        fits = 2 * sum(judged) >= len(judged) if judged else None
        yield cell | {"nearest": nearest, "clear": clear, "fits": fits, "agreement": votes[nearest] / len(verdicts)}


def _changes(placed: Sequence[Placed]) -> Iterator[dict[str, Any]]:
    """Where a run makes the same change twice, the later one counts."""
    for cell, members in _grouped(placed, lambda each: each[1].group | each[0].run.point):
        runs = [run for _, run in _grouped(members, lambda each: {"seed": each[0].run.seed})]
        found: dict[tuple[str, str], dict[str, When]] = defaultdict(dict)
        for run in runs:
            for names, when in _handovers(run):
                found[names][run[0][0].run.seed] = when
        seeds = [run[0][0].run.seed for run in runs]
        for names, by_seed in sorted(found.items(), key=lambda item: min(item[1].values())):
            change = dict(zip(("before", "after"), names, strict=True))
            yield from (cell | change | row for row in rows_with_mean(by_seed, seeds, "step"))


def _handovers(run: Sequence[Placed]) -> Iterator[tuple[tuple[str, str], When]]:
    """One counts when its winner was clearly behind, and its loser now is. Ties alone then change nothing."""
    steps, verdicts = [outcome.moment["step"] for outcome, _ in run], [verdict for _, verdict in run]
    loser = verdicts[0].nearest
    for now, verdict in enumerate(verdicts):
        if loser in verdict.leaders:
            continue
        winner = verdict.nearest
        if behind := [index for index in range(now) if winner not in verdicts[index].leaders]:
            margins = [each.gaps[winner] - each.gaps[loser] for each in verdicts]
            last = max((index for index in range(behind[-1], now) if margins[index] > 0), default=behind[-1])
            step = between(steps[last], steps[last + 1], margins[last], margins[last + 1]).value
            yield (loser, winner), When(step, steps[behind[-1]], steps[now])
        loser = winner


def _grouped(items: Sequence[Any], key: Callable[[Any], Mapping[str, Any]]) -> list[tuple[dict[str, Any], list[Any]]]:
    groups = defaultdict(list)
    for item in items:
        groups[tuple(key(item).items())].append(item)
    return [(dict(coordinates), members) for coordinates, members in groups.items()]
