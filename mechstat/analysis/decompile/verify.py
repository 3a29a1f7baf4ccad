"""Is this program the model's algorithm?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE
from mechstat.analysis.decompile import proof, wording
from mechstat.analysis.decompile.binding import check_program
from mechstat.analysis.decompile.patterns import HeadPatterns
from mechstat.analysis.decompile.runaway import runs_away
from mechstat.analysis.decompile.settings import TuningSettings
from mechstat.analysis.decompile.tuning import tuned
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import joined
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.processor import keep_freed_memory
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.programs.figures import FLOW, flow_table
from mechstat.programs.listing import Listing
from mechstat.programs.printing import text_of
from mechstat.programs.program import Program, listing_of
from mechstat.programs.running import chunk_size
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.subject.subject import Subject


@entry_point
def verify(
    model: Subject,
    task: Task | None = None,
    program: Program | str | None = None,
    fit: bool = False,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Test a program against a model: does it give the model's output, and are its gathers the model's heads?

    `explained` is 1 - d(model, program) / d(model, best constant), which alone shows nothing of mechanism. So each unit
    (the heads of one gather, or a head in none) has its output swapped in from an independent episode, and the program
    has that gather swapped likewise. `interchange` is 1 - Σ d(swapped model, model + the program's change) /
    Σ d(swapped model, model), and `interchange_by_layer` is the same for whole layers. Each unit has its `effect`, what
    the program has `missed` of it, the `share` that it has, and `pattern_explained`. `meta["program"]` is the text.

    Args:
        program: A `mechstat.Program`, or its text.
        fit: First tune the constants, on other episodes, against the model's outputs, its swapped outputs and its
            patterns. `fitted` is then the tuned program, which is the one that is scored.
    """
    task = task_of(model, task)
    if program is None:
        raise MechstatError("verify needs program=: a mechstat.Program, or its text.")
    study = proof_study("verify", model, task, Request(n, seed, episodes, queries, by))
    require(isinstance(fit, bool), f"fit is True or False, not {fit!r}.")
    listing = listing_of(program)
    patterns = ready_for(study, listing)
    study.note_fresh_draws("The donors, and the episodes that constants are tuned on," if fit else "The donors")
    keep_freed_memory()
    if not fit:
        return Proved(study, listing, patterns).result(None)
    fitted, record = tuned(study, listing, patterns, TuningSettings())
    return Proved(study, listing_of(fitted), patterns).result(fitted, tuning=record.model_dump(mode="json"))


def proof_study(analysis: str, model: Subject, task: Task, request: Request) -> Study:
    study = Study(analysis, model, task, request, default_n=2048)
    clash = {"unit", "layer"} & set(study.grouping.by)
    require(not clash, f"by={clash} would clash with a column of {analysis}'s own.")
    return study


def ready_for(study: Study, listing: Listing) -> HeadPatterns | None:
    """Check the program against the model, and make the study's chunks small enough for both."""
    check_program(study, listing)
    patterns = HeadPatterns.of(study, listing)
    size = min(study.sample.chunk_size, chunk_size(listing, study.example, keep_scores=True))
    study.sample = replace(study.sample, chunk_size=size)
    return patterns


class Proved:
    """A proof that has been run."""

    def __init__(self, study: Study, listing: Listing, patterns: HeadPatterns | None) -> None:
        self._study, self._listing = study, listing
        self._proof = scoring = proof.Proof(study, listing, patterns)
        scoring.run()
        self.units, self._table = scoring.units, joined([scoring.tally.table()], ["unit"])
        # Of two rows for `explained`, the later is the one that is kept.
        self.scores = wording.Scores(joined([scoring.tally.pooled_table(), scoring.overall.pooled_table()], ["unit"]))

    def result(
        self,
        fitted: Program | None,
        opening: str = "",
        views: Mapping[str, Chart] | None = None,
        data: Mapping[str, pd.DataFrame] | None = None,
        **meta: Any,
    ) -> Result:
        """`opening` is said before the program. `views` and `data` are beside the proof's own."""
        study, listing, scores = self._study, self._listing, self.scores
        _add_notes(study, self._table)
        for unit in self.units:
            if runs_away(scores.value(proof.EFFECT.name, unit.name), self._proof.spread + NEGLIGIBLE):
                study.note(wording.runaway(unit.name))
        verdict = " ".join([wording.verdict(scores, bool(listing.bound)), *wording.blame(scores, self.units)])
        paragraphs = [
            [text_of(listing).rstrip()],
            [verdict],
            [*wording.headline(scores, study.output.unit)],
            [*wording.by_unit(scores, self.units)],
        ]
        if opening:
            paragraphs.insert(0, [opening])
        if study.grouping.by:
            paragraphs.append([*wording.by_group(self._table, study.grouping.by)])
        return study.result(
            self._table,
            {**_charts(study.output.unit), **(views or {})},
            {"layers": self._proof.by_layer.table(), FLOW.source: flow_table(listing), **(data or {})},
            fitted=fitted,
            summary="\n\n".join("\n".join(lines) for lines in paragraphs),
            verdicts=[opening, verdict] if opening else [verdict],
            program=text_of(listing),
            n_constants=len(listing.constants),
            **meta,
        )


def _add_notes(study: Study, table: pd.DataFrame) -> None:
    undefined = set(table.loc[table["value"].isna(), "metric"])
    if undefined - {proof.PATTERN.name, proof.SHARE.name}:
        study.note("Where a score is NaN, the model's output varies too little, or moves too little, to divide by.")
    if study.grouping.by_query and (table["metric"] == proof.PATTERN.name).any():
        study.note("pattern_explained is of whole episodes, and so is the same at each query.")


def _charts(unit: str) -> dict[str, Chart]:
    return {
        "units": Chart(
            kind="dots",
            title="What each unit does, and what the program misses of it",
            caption="Where the two marks meet, the program has nothing of that unit. It has all if missed is 0.",
            metrics=(proof.EFFECT.name, proof.MISSED.name),
            value_title=f"distance under a swap ({unit})",
            axes=("unit",),
        ),
        "scores": Chart(
            kind="dots",
            title="The program against the model",
            caption="1 is the model itself. 0 is the best constant for explained, and no change for the others.",
            metrics=(proof.EXPLAINED.name, proof.INTERCHANGE.name, proof.BY_LAYER.name),
            value_title="share",
            axes=("metric",),
            baseline=(1, 1),
        ),
        "flow": FLOW,
    }
