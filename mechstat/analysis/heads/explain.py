"""What does each head do? A formula for each, proved by putting it in the head's place."""

from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import fingerprint, joined, tidy
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.heads.formulas import figures, wording
from mechstat.analysis.heads.formulas.estimation import Estimate, estimate
from mechstat.analysis.heads.formulas.formula import Formulas, term_name
from mechstat.analysis.heads.formulas.mlps import Mlps
from mechstat.analysis.heads.formulas.pruning import no_better_than_even, pruned
from mechstat.analysis.heads.formulas.relations import relations_of
from mechstat.analysis.heads.formulas.scoring import IMPORTANCE, Scoring
from mechstat.analysis.heads.formulas.selection import select_formulas, term_by_term
from mechstat.analysis.heads.formulas.sentences import sentences
from mechstat.analysis.heads.formulas.substitution import Substitution
from mechstat.analysis.heads.formulas.survey import Survey, survey
from mechstat.analysis.heads.formulas.task_relations import task_relations, with_reach
from mechstat.analysis.heads.formulas.values import ValueMap, fit_values
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, whole_number
from mechstat.core.heads import Head
from mechstat.core.processor import flushing_denormals, keep_freed_memory
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.subject import Subject

# Each fit takes as many episodes as cost this many multiplications in one pass, within limits.
_WORK, _FEWEST_EPISODES, _MOST_EPISODES = 1.1e10, 32, 1024
# Each head takes passes of its own, so with more than this many the passes shrink.
_HEADS_AFFORDED = 12
# Computing one entry of a pattern from its formula costs about as much as this many multiplications.
_COST_OF_AN_ENTRY = 250
_ROWS_PER_DIMENSION = 16
_FEWEST_FOR_TRIALS = 32
# On a CPU, the most numbers in a chunk's stream. The fits' backward passes then stay in cache.
_LARGEST_STREAM = 2**18


@entry_point
@flushing_denormals()
def explain(
    model: Subject,
    task: Task | None = None,
    max_terms: int = 8,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Write each head's pattern as softmax(Σ coefficient · term), and its values as a linear map of a few features.

    Print the result to read the formulas. A term is a relation between two positions, such as `back_1`, or a product of
    a few. `faithfulness` is 1 - d(model, every pattern replaced by its formula) / d(model, every pattern even), and
    `faithfulness_with_values` has the values replaced too. It can be the higher, since fitted values make up for wrong
    patterns. Where a sink inflates the baseline, `faithfulness_without_sinks` is the figure that isn't flattered.
    `data["heads"]` has each head's role and words.
    `fitted.patterns(episodes)` gives the formulas' patterns, and `fitted.predict(episodes)` the output with them.

    Under linear attention there is no softmax: a formula gives the weights themselves, and even attention is all zeros.

    The formulas are fitted once, on fresh episodes from the task and for the chosen `queries`. `n`, `episodes` and `by`
    say how they are scored.

    Args:
        max_terms: The most terms in a head's formula.
    """
    task = task_of(model, task)
    study = Study("explain", model, task, Request(n, seed, episodes, queries, by), default_n=1024)
    study.model.shape.require_reachable("pattern", "z")
    study.mixing.require_one_kind()
    max_terms = whole_number("max_terms", max_terms, 1)
    study.note_fresh_draws("The episodes that the formulas are fitted on")
    scene = Formulas.even(study).scene(task.sample(16, seed))
    library = relations_of(scene)
    own = task_relations(task, task.sample(8, seed), taken=[relation.name for relation in library])
    library += [with_reach(relation, scene) for relation in own]
    study.sample = replace(study.sample, chunk_size=_chunk_size(study))
    size, fresh = _fitting_size(study), study.sample.for_fitting

    keep_freed_memory()
    surveyed = survey(study, fresh(size // 4, "survey"))
    chosen = select_formulas(study, fresh(size, "terms"), surveyed, library, max_terms)
    n_tuning = size * (2 if len(study.grouping.queries) == 1 else 1)
    trials = Substitution(study, surveyed, fresh(max(n_tuning // 8, _FEWEST_FOR_TRIALS), "trials"))
    tuning, validation = fresh(n_tuning, "coefficients"), fresh(size // 2, "validation")
    fit = estimate(study, chosen, surveyed, tuning, validation, partial(no_better_than_even, trials))
    fit = fit._replace(formulas=pruned(trials, fit.formulas))
    selections = term_by_term(study, fresh(size // 2, "terms"), surveyed, fit.formulas)
    worded = sentences(trials, fit.formulas)
    maps = _value_maps(study, fit.formulas, surveyed, size)

    n_for_mlps = min(_MOST_EPISODES, _ROWS_PER_DIMENSION * study.model.shape.d_model // len(study.grouping.queries))
    scoring, mlps = (
        Scoring(study, surveyed, selections, fit.formulas, maps),
        Mlps(study, fresh(max(size, n_for_mlps), "MLPs")),
    )
    scoring.run(mlps)
    table = joined([_coefficients(fit), scoring.tally.table()], ["layer", "head", "term"])
    pooled = joined([scoring.tally.pooled_table()], ["layer", "head", "term"])
    heads = wording.describe_heads(pooled, surveyed, fit, worded, maps, task.output.unit)
    shown = [Head(*place) for place in heads.loc[heads["formula"] != "", ["layer", "head"]].to_numpy().tolist()]
    views, data = figures.pattern_figures(study, surveyed, fit.formulas, shown)
    data = {"heads": heads, "curve": scoring.curve.table(), **data}
    of_mlps = mlps.tables()
    if of_mlps:
        data["mlps"] = of_mlps[0]
    _add_notes(study, table, pooled, surveyed)
    study.terms |= wording.definitions(fit.formulas)
    skilled = surveyed.skill.beats_a_constant
    return study.result(
        table,
        figures.charts(task.output.unit) | views,
        data,
        fitted=fit.formulas,
        summary=wording.summary(heads, pooled, of_mlps[1] if of_mlps else None, surveyed, fit.formulas),
        mlps=list(wording.mlp_lines(of_mlps[1])) if of_mlps else [],
        finding=_finding(heads, surveyed),
        verdicts=[" ".join(wording.proof(pooled, surveyed, fit.formulas)) if skilled else wording.NO_ALGORITHM],
        has_program=skilled,
        zero_if_absent=["coefficient", IMPORTANCE.name],
        fingerprint=fingerprint(study.model),
        max_terms=max_terms,
        threshold=surveyed.threshold,
        tuned=fit.tuned,
    )


def _chunk_size(study: Study) -> int:
    if study.model.device.type != "cpu":
        return study.sample.chunk_size
    per_episode = study.layout.n_positions * study.model.shape.d_model
    return min(study.sample.chunk_size, max(1, _LARGEST_STREAM // per_episode))


def _fitting_size(study: Study) -> int:
    shape, n_positions = study.model.shape, study.layout.n_positions
    per_position = (
        shape.d_model * (4 * shape.d_model + 2 * shape.d_mlp) + _COST_OF_AN_ENTRY * shape.n_heads * n_positions
    )
    work = _WORK * min(1, _HEADS_AFFORDED / (shape.n_layers * shape.n_heads)) ** 0.5
    return min(_MOST_EPISODES, max(_FEWEST_EPISODES, int(work / (shape.n_layers * n_positions * per_position))))


def _value_maps(study: Study, formulas: Formulas, surveyed: Survey, size: int) -> dict[Head, ValueMap] | None:
    try:
        with torch.no_grad():
            study.capture(study.example, study.model.shape.sites("v"))
    except Unavailable as reason:
        study.note(f"The values are not explained. {reason}")
        return None
    fresh = study.sample.for_fitting
    tuning = replace(fresh(4 * size, "tuning values"), chunk_size=max(2, size // 12))
    samples = {"fit": fresh(size // 2, "values"), "tune": tuning, "check": fresh(size // 2, "validation")}
    return fit_values(study, formulas, surveyed, samples)


def _coefficients(fit: Estimate) -> pd.DataFrame:
    return tidy(
        [
            head._asdict()
            | {"term": term_name(term), "metric": "coefficient", "value": value}
            | dict(zip(("low", "high"), fit.intervals[head, term], strict=True))
            for head, formula in fit.formulas.by_head.items()
            for term, value in zip(formula.terms, formula.coefficients.tolist(), strict=True)
        ]
    )


def _finding(heads: pd.DataFrame, surveyed: Survey) -> str:
    """What `across` compares between seeds. Heads have no identity there, but layers do."""
    explained = heads[(heads["role"] == wording.EXPLAINED) & (heads["worth"] >= 0.1 * heads["worth"].max())]
    terms = sorted(
        {f"{row.leading_term} in layer {row.layer}" for row in explained.itertuples()}, key=lambda t: t.split()[::-1]
    )
    return ", ".join(terms) if terms and surveyed.skill.beats_a_constant else "no formulas"


def _add_notes(study: Study, table: pd.DataFrame, pooled: pd.DataFrame, surveyed: Survey) -> None:
    if not surveyed.skill.beats_a_constant:
        study.note(wording.NO_ALGORITHM)
    if study.mixing.linear:
        study.note(wording.LINEAR)
    if surveyed.skill.scale < 1:
        study.note(wording.overconfident(surveyed.skill.scale))
    if wording.is_flattered(pooled):
        study.note(
            "Some heads inflate the baseline of faithfulness, as a sink does. Report faithfulness_without_sinks too."
        )
    if table.loc[table["metric"] == "faithfulness", "value"].isna().any():
        study.note("Where faithfulness is NaN, even attention changes the output too little to divide by.")
    if study.grouping.by_query:
        study.note("pattern_explained and value_explained are of whole episodes, and so are the same at each query.")
    if (table["high"] - table["low"] == float("inf")).any():
        study.note("A coefficient whose interval has no end is saturated: any larger one fits as well.")
