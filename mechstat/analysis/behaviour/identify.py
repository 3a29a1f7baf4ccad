"""Which algorithm does the model run, and with which parameters?"""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from mechstat.analysis.behaviour.families import figures, wording
from mechstat.analysis.behaviour.families.batch import Batch
from mechstat.analysis.behaviour.families.case import Case, Evidence
from mechstat.analysis.behaviour.families.catalogue import Wanted, chosen_families
from mechstat.analysis.behaviour.families.context import CONTEXT, Swaps
from mechstat.analysis.behaviour.families.judging import METRICS
from mechstat.analysis.behaviour.families.observations import FEWEST, Observations, Observer
from mechstat.analysis.behaviour.families.scaling import SCALE
from mechstat.analysis.behaviour.families.search import is_searched_in_part
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import fitted_key, joined, tidy
from mechstat.analysis.engine.spaces import SpaceNames
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.core.descriptions import description_of
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.family import Family
from mechstat.core.progress import patient_bar
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, counted
from mechstat.results.result import Result
from mechstat.results.text import MEASURE_COLUMNS, label
from mechstat.subject.layout import as_rows
from mechstat.subject.subject import Subject

# By default there are as many episodes as hold this many queries, within limits.
_QUERIES, _FEWEST_EPISODES, _MOST_EPISODES = 2**14, 128, 4096


@entry_point
def identify(
    model: Subject | Predictor,
    task: Task | None = None,
    families: Wanted = None,
    *,
    site: SpaceNames = None,
    fit_on: Episodes | None = None,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Fit each family of algorithms to the model on `n` episodes, and score it on `n` others.

    Print the result for the verdict. A family has a `distance` to the model, a `gap` to the nearest family, and the
    share `explained` of the model's distance from the best constant. Each parameter has an `estimate`. `meta["best"]`
    names the winner, or is None if nothing explains 0.8. `fitted[name]` is a function from episodes to predictions.

    `context` is 0 if the output ignores the context, and about 1 if all of it depends on that. A family that depends on
    it quite otherwise can't win. `output_scale` is a factor on a built-in family's output, and is 1 unless needed.

    With `by` or `site`, each group and site has its own fits and verdict, and `meta["best"]` is a dict.

    Args:
        families: Names and `Family` objects. The default, "all", is those of the task's form and the task's own.
        site: Identify what the tuned lens reads there, in the place of the output: a site of the residual stream,
            a kind such as "resid_post", a list of these, or "all".
        fit_on: Your own episodes to fit on. They must be of the same kind as `episodes`, and not the same ones.
    """
    task = task_of(model, task)
    if n is None and episodes is None:
        n = min(_MOST_EPISODES, max(_FEWEST_EPISODES, _QUERIES // len(counted(task))))
    study = Study("identify", model, task, Request(n, seed, episodes, queries, by), default_n=_MOST_EPISODES)
    clash = {"family", "parameter", "site"} & set(study.grouping.by)
    require(not clash, f"by={clash} would clash with a column of identify's own.")
    observer = Observer(study, site)
    fitting, scoring = observer.to_fit_and_score(fit_on)
    chosen = chosen_families(task, families, fitting.episodes)
    for family in filter(is_searched_in_part, chosen):
        study.note(f"{family.name} has too many whole numbers to try them all, so its search assumes a single minimum.")
    study.terms |= {family.name: description_of(family.predict) for family in chosen}
    # SciPy's idle threads would otherwise spin against torch's, and double the time.
    with threadpool_limits(1, "blas"):
        cases = list(_cases(study, observer, chosen, fitting, scoring))
    require(cases, f"identify needs at least {FEWEST} answered episodes to fit on, and as many to score.")

    table, groups = _table(study, cases), list(cases[0].place)
    data = {
        "verdicts": pd.DataFrame(
            case.place | {"best": case.judgement.best, "tied": ", ".join(case.judgement.ties), "verdict": case.verdict}
            for case in cases
        ),
        "disagreement": tidy([row for case in cases for row in case.contests()]),
        "context": pd.DataFrame(
            [row for case in cases for row in case.context_rows()], columns=["family", *groups, *MEASURE_COLUMNS]
        ),
        "caveats": pd.DataFrame(
            [row for case in cases for row in case.caveats()], columns=["family", "parameter", *groups, "caveat"]
        ),
    }
    views = figures.charts(task.output.unit, by_site=site is not None)
    for name, chart, points in (
        figures.estimates_by_group(chosen, table, groups) if groups else _profiles(study, *cases)
    ):
        views[name], data[name] = chart, points
    if not groups and (best := cases[0].judgement.best) and cases[0].judgement.contests:
        views["disagreement"] = figures.disagreement(best, task.output.unit)
    fitted = {fitted_key({"family": name} | case.place): m for case in cases for name, m in case.members.items()}
    return study.result(table, views, data, fitted=fitted, **_in_words(study, cases))


def _cases(
    study: Study, observer: Observer, families: Sequence[Family], fitting: Observations, scoring: Observations
) -> Iterator[Case]:
    grouping, done = study.grouping, 0
    to_fit, to_score = (
        grouping.groups(grouping.labels(each.episodes), len(each.episodes)) for each in (fitting, scoring)
    )
    with patient_bar("families", len(to_score) * len(scoring.predictions)) as show:
        for group in to_score:
            rows = next((other.episodes for other in to_fit if other.coordinates == group.coordinates), torch.arange(0))
            parts = [fitting.of(rows), scoring.of(group.episodes)]
            batches = [Batch(study.task, part.episodes, as_rows(grouping.queries[group.queries])) for part in parts]
            swaps = Swaps.of(study, observer, parts[1], fitting, group.queries)
            for site in scoring.predictions:
                place = ({} if site is None else {"site": str(site)}) | group.coordinates
                predictions = [part.predictions[site][:, group.queries] for part in parts]
                if min((~each.isnan()).flatten(1).any(1).sum() for each in predictions) < FEWEST:
                    study.note(f"There are too few answered episodes to identify {label(place)}.")
                else:
                    to_fit_on, to_score_on = map(Evidence, batches, predictions)
                    yield Case(study.task, families, place, (to_fit_on, to_score_on), swaps, site)
                show(done := done + 1)


def _table(study: Study, cases: Sequence[Case]) -> pd.DataFrame:
    rows = [row for case in cases for row in case.rows()]
    doubts = [row.pop("doubt") for row in rows]
    table = joined([tidy(rows)], ["family", "parameter"])
    study.metrics += [*METRICS, SCALE, CONTEXT]
    study.doubt(table, doubts)
    return table


def _profiles(study: Study, case: Case) -> Iterator[figures.Figure]:
    for name in case.judgement.measures:
        yield from figures.profiles(case.objectives[name], case.fits[name], study.output.unit)


def _in_words(study: Study, cases: Sequence[Case]) -> dict[str, Any]:
    first = cases[0]
    if not first.place:
        lines = [first.verdict, "", *wording.ranking(first.judgement, first.descriptions, study.output.unit)]
        best, finding = first.judgement.best, first.judgement.best or "none fits"
        return {"best": best, "verdicts": [first.verdict], "summary": "\n".join(lines), "finding": finding}
    winners = {label(case.place): case.judgement.best for case in cases}
    verdicts = [f"{label(case.place)}: {case.verdict}" for case in cases]
    finding = ", then ".join(dict.fromkeys(best or "none fits" for best in winners.values()))
    return {"best": winners, "verdicts": verdicts, "summary": "\n".join(verdicts), "finding": finding}
