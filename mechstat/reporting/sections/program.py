"""Which program does the model run?"""

from collections.abc import Iterator
from functools import partial

from mechstat.analysis.behaviour.adequacy import FITS
from mechstat.analysis.decompile.decompile import decompile, decompiled
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.verify import proof_study
from mechstat.analysis.engine.study import Request
from mechstat.core.progress import working
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named
from mechstat.results.result import Result
from mechstat.subject.subject import Subject

#: Fewer rounds, episodes and sizes than `decompile` has, so that a page takes about half a minute more.
SMALL_SEARCH = SearchSettings(
    episodes_per_step=448, n_batches=4, n_checking=3, rates=(0.55, 0.47, 0.4), n_sizes=1, episodes_per_size=256
)
IS_SMALL = "It comes from a smaller search than mechstat.decompile runs, which may find a better one."


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "decompile",
        "A search writes the model as a program, which is then scored on episodes that the search never saw. A unit "
        "is the heads of one gather, or a head that is in none. To swap it is to give it the output that it has on "
        "another episode, in the model and in the program alike.",
        case.call(decompile if "decompile" in case.named else partial(_with_a_small_search, SMALL_SEARCH), cost=2),
        named("units"),
        slow=True,
    )


def _with_a_small_search(
    settings: SearchSettings, model: Subject, task: Task, n: int, seed: int, queries: Queries
) -> Result:
    study = proof_study("decompile", model, task, Request(n, seed, queries=queries))
    with working("decompile"):
        result = decompiled(study, settings, None)
    result.meta["verdicts"].append(IS_SMALL)
    return result


def has_program(results: Results) -> bool:
    """Whether one was found that may stand for the model."""
    if "decompile" not in results:
        return False
    return results["decompile"].meta["has_learned"] and results["decompile"].value("explained") >= FITS


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "decompile" in results:
        yield from (verdict.replace("`", "") for verdict in results["decompile"].meta["verdicts"])


SECTION = Section("program", "How far is the program the model's own?", ("decompile",), _steps, _answer)
