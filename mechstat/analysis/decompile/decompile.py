"""Write a model as a short program."""

from itertools import count

from mechstat.analysis.behaviour.adequacy import FITS
from mechstat.analysis.decompile import curve, proof, wording
from mechstat.analysis.decompile.author import Author
from mechstat.analysis.decompile.limits import searchable_signature
from mechstat.analysis.decompile.search.search import Search
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.search.teams import Survey
from mechstat.analysis.decompile.tracking import Tracker
from mechstat.analysis.decompile.verify import Proved, proof_study, ready_for
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.heads.formulas.prerequisites import skill
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require, whole_number
from mechstat.core.processor import flushing_denormals, keep_freed_memory
from mechstat.core.progress import patient_bar
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.programs.program import listing_of
from mechstat.results.result import Result
from mechstat.subject.subject import Subject

#: Each round ranks its moves against a curvature of this size, squared.
MOST_CONSTANTS = 1000


@entry_point
def decompile(
    model: Subject,
    task: Task | None = None,
    max_constants: int | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Write the model as a short program that needs no weights, and test that its gathers are the model's heads.

    The result is `verify`'s, of the program in `fitted`, on episodes that the search never saw. `data["curve"]` has
    the scores of each size of program that was found, and `data["candidates"]` their texts.
    `seed` also seeds the search.

    Args:
        max_constants: Return the best program found with at most so many. By default it is the one at the curve's
            knee, past which one more term removes under about 1% of what the scores miss.
    """
    task = task_of(model, task)
    study = proof_study("decompile", model, task, Request(n, seed, episodes, queries, by))
    if max_constants is not None:
        max_constants = whole_number("max_constants", max_constants)
        require(max_constants <= MOST_CONSTANTS, f"max_constants={max_constants:,} is past {MOST_CONSTANTS:,}.")
    return decompiled(study, SearchSettings(), max_constants)


def decompiled(study: Study, settings: SearchSettings, max_constants: int | None) -> Result:
    signature = searchable_signature(study)
    study.note_fresh_draws("The donors, and the episodes that the search saw,")
    has_learned = skill(study, study.sample).beats_a_constant
    # A statistic that fails should do so before the search, and not after it.
    tracker = Tracker(study, signature, with_statistics=has_learned)
    keep_freed_memory()

    with flushing_denormals():
        search, steps = Search(Survey(study, signature, settings), settings, max_constants), count(1)
        with patient_bar("searching for a program", search.n_steps) as show:
            found = search.found(lambda: show(next(steps)))
    points = [curve.scored(study, Author(each, signature, tracker), each.trial.draft.size, settings) for each in found]
    chosen = (curve.knee if max_constants is None else curve.best)(points, settings)

    listing = listing_of(chosen.program)
    proved = Proved(study, listing, ready_for(study, listing))
    scores, units, warnings = proved.scores, proved.units, []
    finding = wording.finding(scores, units, chosen.author.kinds())
    if scores.value(proof.EXPLAINED.name) < FITS:
        is_elsewhere = chosen.fits and study.sample.given is not None
        warnings.append(wording.FITS_ELSEWHERE if is_elsewhere else wording.no_fit(scores, units, max_constants))
        finding = "no short program"
    if not has_learned:
        warnings, finding = [wording.UNLEARNED, *warnings], "hasn't learned the task"
    return proved.result(
        chosen.program,
        opening=" ".join(warnings),
        views={"curve": curve.CURVE},
        data=curve.tables(points, chosen),
        finding=finding,
        has_learned=has_learned,
        max_constants=max_constants,
        search=settings.model_dump(mode="json"),
    )
