"""What the runs' results say in words, side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from mechstat.analysis.grid.points import Outcome, Point, Run, at
from mechstat.analysis.runs import differences
from mechstat.core.files import portable
from mechstat.results.doubts import AT_EARLIER_SNAPSHOTS
from mechstat.results.text import listed


def shared_meta(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    metas = [each.result.meta for each in outcomes]
    shared = {key: value for key, value in metas[0].items() if all(meta.get(key) == value for meta in metas)}
    if outcomes[0].run.point:
        names = f"{len(_latest(outcomes))} runs"
    else:
        names = ", ".join(dict.fromkeys(portable(str(each.run.model.meta.get("name", "a model"))) for each in outcomes))
    return shared | {"model": shared.get("model", names), "seeds": list(dict.fromkeys(o.run.seed for o in outcomes))}


def notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Those that hold throughout, and then each run's own at its end."""
    every = [each.result.meta["notes"] for each in outcomes]
    common = [note for note in every[0] if all(note in own for own in every)]
    yield from common
    for run, _, result in _latest(outcomes):
        yield from (f"{run.name}: {note}" for note in result.meta["notes"] if note not in common)
    at_the_end = {id(each) for each in _latest(outcomes)}
    if any("doubtful" in each.result.data for each in outcomes if id(each) not in at_the_end):
        yield AT_EARLIER_SNAPSHOTS
    for point, seeds in _by_point(outcomes):
        yield from _of_seeds([each.run for each in seeds], point)
    if len({each.run.seed for each in outcomes}) > 1 and {"head", "target"} & set(outcomes[0].result.table):
        yield "Heads have no identity across seeds, so read each seed's rows and not their mean."


def _of_seeds(runs: Sequence[Run], point: Point) -> Iterator[str]:
    """What a reader of their mean should know."""
    if len(runs) == 1:
        return
    if made_up := [run.seed for run in runs if run.is_made_up]:
        yield f"Runs with no known seed of their own are numbered as they were given: {listed(made_up)}."
    if unlike := differences([run.model for run in runs]):
        yield f"These runs differ in {', '.join(unlike)}, so their mean is not one over seeds."
        return
    parents = [run.model.meta["parent"]["weights_sha256"] for run in runs if run.model.meta.get("parent")]
    if len(set(parents)) < len(parents):
        yield (
            f"Some runs{at(point)} start from the same parent, so the interval of their mean "
            "understates how much the result varies between parents."
        )


def compared_findings(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """For an analysis that ends in words: each run's, and which seeds agree."""
    latest = _latest(outcomes)
    if not all("finding" in each.result.meta for each in latest):
        return {}
    lines = [f"{run.name}:\n{result.meta['summary']}\n" for run, _, result in latest]
    for point, seeds in _by_point(outcomes):
        agreeing = defaultdict(list)
        for run, _, result in seeds:
            agreeing[result.meta["finding"]].append(run.seed)
        for finding, labels in agreeing.items():
            some = f"Seed{'s' * (len(labels) > 1)} {', '.join(labels)}"
            lines.append(f"{'All seeds' if len(agreeing) == 1 < len(labels) else some}{at(point)}: {finding}.")
    findings = {run.seed + at(run.point): result.meta["finding"] for run, _, result in latest}
    return {"summary": "\n".join(lines), "findings": findings}


def _latest(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return list({each.run.name: each for each in outcomes}.values())


def _by_point(outcomes: Sequence[Outcome]) -> Iterator[tuple[Point, list[Outcome]]]:
    for point, seeds in groupby(_latest(outcomes), lambda each: each.run.point):
        yield point, list(seeds)
