"""Does a head attend like one of the well-known kinds?"""

from itertools import product

import torch

from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.heads.targets import attention_targets
from mechstat.core.episodes import Episodes
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject


@torch.no_grad()
def head_scores(
    model: Subject,
    task: Task,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The share of each head's attention that goes where a head of some kind would send it.

    The metrics are `self` and `previous_token`; for tokens, `duplicate_token` and `induction`; and for a
    labelled context, `same_label`. `meta["uniform"]` holds what even attention would score. All positions
    that have such a target count, or with `queries` or `by="query"` only the queries'.
    """
    study = Study("head_scores", model, task, n, seed, episodes, queries, by, default_n=512)
    layout, tally, uniform = study.layout, Tally(study), Tally(study)
    rows = slice(None) if queries is None and not study.by_query else study.query_positions
    visible = torch.ones(layout.n_positions, layout.n_positions)
    visible = (visible.tril() if model.cfg.attention_dir == "causal" else visible)[rows]
    sites = [Site("pattern", layer) for layer in range(model.cfg.n_layers)]
    for chunk in study.chunks():
        patterns = model.capture(chunk.episodes, sites)[1]
        for name, mask in attention_targets(task.form, layout, chunk.episodes).items():
            targets = (mask[:, rows] * visible).expand(len(chunk.episodes), -1, -1)
            counted = targets.any(-1).double()
            uniform.ratio(chunk, {}, name, (targets.sum(-1) / visible.sum(-1)).double(), counted)
            for site, head in product(sites, range(model.cfg.n_heads)):
                mass = (patterns[site][:, head, rows].cpu() * targets).sum(-1).double()
                tally.ratio(chunk, {"layer": site.layer, "head": head}, name, mass, counted)

    even = uniform.table()
    scores = {str(name): float(value) for name, value in even.groupby("metric", sort=False)["value"].mean().items()}
    views = {
        "dots": Chart(
            kind="dots",
            title="Kinds of head",
            caption="Even attention would score " + ", ".join(f"{v:.2f} for {k}" for k, v in scores.items()) + ".",
            metrics=tuple(scores),
            value_title="share of attention",
            axes=("layer", "head"),
        )
    }
    return study.result(tally.table(), views, {"uniform": even}, uniform=scores)
