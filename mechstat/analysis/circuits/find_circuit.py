"""Which connections carry the answer?"""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

import pandas as pd
import torch

from mechstat.analysis.circuits import figures, scores, wording
from mechstat.analysis.circuits.budget import Budget
from mechstat.analysis.circuits.circuit import Circuit, Drawn, kept_by
from mechstat.analysis.circuits.judging import judge
from mechstat.analysis.circuits.search import METHODS, Search
from mechstat.analysis.circuits.trials import PerEdge, Pool
from mechstat.analysis.engine.contrast import Partners
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import fingerprint, joined
from mechstat.analysis.engine.sample import Sample, independent
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.task_functions import offered
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose, require
from mechstat.core.processor import keep_freed_memory
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.stats.metrics import Metric
from mechstat.subject.graph import Graph
from mechstat.subject.subject import Subject
from mechstat.subject.wiring import Wiring

SCORE = Metric("score")

# However many queries they have: a few episodes hold much of the distance, so it takes many to judge it.
_PAIRS = 512
_FEWEST_OWN_PAIRS = 8
# Scores by gradient take so many of the held-out pairs, or more where those are cheap.
_PAIRS_SCORED = 64


@entry_point
def find_circuit(
    model: Subject,
    task: Task | None = None,
    counterfactual: Partners = None,
    faithfulness: float = 0.95,
    method: str = "auto",
    *,
    edges: Drawn | None = None,
    explanation: Result | None = None,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Find few edges that keep the model's output when all the others carry a counterfactual episode.

    An edge joins a writer ("embedding", "L0H1", "L0 MLP") to a later reader ("L1H2.q", ".k", ".v", an MLP, "output").
    `faithfulness` is 1 - d(model, circuit) / d(model, no edges), on `n` pairs that the search didn't see. Each edge
    has a `score`. `data["circuit"]` lists the kept edges, each with a `sign`: 1 if it carries the change in output, -1
    if it works against it, and 0 if that is open. `data["curve"]` is faithfulness by size.

    Args:
        counterfactual: As in `patch`, except that the default is an independent episode.
        faithfulness: What the circuit must reach.
        method: "exact" cuts each edge alone, "greedy" prunes (ACDC), "attribution" and "integrated" use gradients, and
            "mask" learns a gate for each edge. "auto" refines the order of "integrated" by real cuts, and tries "mask"
            too where the circuit is large.
        edges: Judge these in the place of a search: (source, target) pairs, or a table with those columns.
        explanation: The result of `explain` for this model. The heads then carry its descriptions.
    """
    task = task_of(model, task)
    by_default = n is None and episodes is None
    n = _PAIRS if by_default else n
    study = Study("find_circuit", model, task, Request(n, seed, episodes, queries, by), default_n=_PAIRS)
    method = choose("method", method, METHODS)
    require(isinstance(faithfulness, Real) and 0 < faithfulness <= 1, f"faithfulness={faithfulness!r} isn't in (0, 1].")
    clash = {"source", "target"} & set(study.grouping.by)
    require(not clash, f"by={clash} would clash with a column of find_circuit's own.")
    wiring, descriptions = Wiring(study.model, study.queries), _descriptions(study, explanation)
    graph, budget = wiring.graph, Budget.of(study, wiring.graph)
    if by_default:
        study.sample = replace(study.sample, n=min(_PAIRS, budget.judging))
    drawn = None if edges is None else kept_by(graph, edges)
    name, to_search = _pairs(study, counterfactual, budget, searching=drawn is None)
    keep_freed_memory()

    scorer = _scorer(method, budget)
    scored = Pool(study, wiring, study.sample.part(budget.exact if scorer == "exact" else _scored(budget)))
    next(iter(scored)).run.check()
    order, kept, own_scores = None, drawn, None
    if kept is None and scored.baseline <= scored.negligible:
        kept = torch.zeros(len(graph.listed), dtype=torch.bool)
    elif kept is None:
        order, kept, own_scores = Search(study, wiring, budget, to_search, 1 - faithfulness).run(method)
    # A search's own scores have no sign, so the cheapest scorer supplies that.
    parts = scores.parts_over(scored, scores.SCORERS[scorer if own_scores is None else "attribution"])
    of_edges = _score_table(study, scored, parts, own_scores)
    judged = judge(study, wiring, kept, order, scored.negligible)

    size, in_circuit = int(kept.sum()), of_edges[kept.numpy()]
    circuit = in_circuit.rename(columns={"value": "score"})[["source", "target", "score"]].reset_index(drop=True)
    circuit["sign"] = scores.signs(parts)[kept].numpy()
    for warning in wording.warnings(judged.pooled, size, len(kept), faithfulness if drawn is None else None):
        study.note(warning)
    verdict = wording.verdict(judged.pooled, size, len(kept), name, task.output.unit)
    drawing = figures.drawing(in_circuit, judged.pooled_curve, descriptions)
    return study.result(
        joined([of_edges, judged.table], ["source", "target"]),
        figures.charts(name, size, len(kept)),
        {"circuit": circuit, "curve": judged.curve, "drawing": drawing},
        fitted=Circuit(study.model, list(zip(circuit["source"], circuit["target"], strict=True))),
        summary=wording.summary(verdict, circuit, name, _readers_by_head(graph), descriptions),
        verdicts=[verdict],
        finding=f"{size} edges",
        counterfactual=name,
        method=method if drawn is None else "drawn",
        score=scorer if own_scores is None else method,
        n_scored=scored.sample.n,
        faithfulness=float(faithfulness),
        size=size,
        n_edges=len(kept),
    )


def _readers_by_head(graph: Graph) -> list[str]:
    """A head's three inputs together."""
    by_head = sorted(graph.readers, key=lambda node: (node.site.layer, node.head is None, node.head))
    return [reader.name for reader in by_head]


def _scored(budget: Budget) -> int:
    return max(_PAIRS_SCORED, budget.gradients)


def _pairs(study: Study, counterfactual: Partners, budget: Budget, searching: bool) -> tuple[str, Sample]:
    """The counterfactual's name, and the pairs to search on. The study's sample becomes the pairs to judge on."""
    name, partners = "an independent episode", independent(study.task)
    if counterfactual is not None:
        name, partners = offered(study.task, "counterfactuals", counterfactual)
    sample = replace(study.sample, chunk_size=budget.chunk)
    study.sample = sample.paired(partners)
    if not searching:
        return name, study.sample
    if not isinstance(partners, Episodes):
        study.note_fresh_draws("The pairs that the circuit is found on")
        return name, sample.for_fitting(sample.n, "circuit").paired(partners)
    require(sample.n >= _FEWEST_OWN_PAIRS, f"Finding a circuit takes at least {_FEWEST_OWN_PAIRS} pairs.")
    study.note("The circuit is found on half of the given pairs, and judged on the other half.")
    to_search, study.sample = study.sample.halves()
    return name, to_search


def _scorer(method: str, budget: Budget) -> str:
    if method in scores.SCORERS:
        return method
    return "exact" if budget.can_cut_every_edge else "integrated"


def _score_table(study: Study, pool: Pool, parts: scores.Parts, own: PerEdge | None) -> pd.DataFrame:
    """A row for each edge. Scores that came out of a search have no interval."""
    table = pd.DataFrame(pool.graph.names, columns=["source", "target"]).assign(metric=SCORE.name)
    if own is not None:
        return table.assign(value=own.numpy(), low=float("nan"), high=float("nan"))
    top, bottom = parts.top, parts.bottom * (pool.baseline > pool.negligible)
    terms = torch.stack([top * bottom.any(), bottom[:, None].expand_as(top)], -1)
    table[["value", "low", "high"]] = SCORE.estimate(terms).numpy()
    study.doubt(table, SCORE.doubts(terms))
    return table


def _descriptions(study: Study, explanation: Result | None) -> Mapping[str, str]:
    if explanation is None:
        return {}
    require(
        isinstance(explanation, Result) and "heads" in explanation.data,
        "explanation= takes the result of mechstat.explain.",
    )
    heads, model = explanation.data["heads"], study.model
    own = {f"model_{key}": model.meta.get(key) for key in ("seed", "step")} | {
        "model": model.meta.get("name", "a model")
    }
    own["fingerprint"] = fingerprint(model)
    same = all(explanation.meta.get(key) == value for key, value in own.items())
    require(same and len(heads) == model.shape.n_layers * model.shape.n_heads, "That explanation is of another model.")
    return {
        f"L{row['layer']}H{row['head']}": row["role" if row["role"] == "unexplained" else "description"]
        for row in heads.to_dict("records")
    }
