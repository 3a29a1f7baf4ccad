"""Activation patching: which activations carry the effect of a counterfactual?"""

from collections.abc import Sequence

import torch

from mechstat.analysis.causal.figures import sweep_views
from mechstat.analysis.engine.contrast import Contrast, Direction, Partners
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.interventions import PositionSets, Sites, interventions
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.core.episodes import Episodes
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.components import Component
from mechstat.subject.subject import Subject


@torch.no_grad()
@entry_point
def patch(
    model: Subject,
    task: Task | None = None,
    counterfactual: Partners = None,
    site: Sites = "head",
    *,
    by_position: bool | None = None,
    positions: PositionSets = None,
    together: Sequence[Component] | None = None,
    direction: Direction = "noising",
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Run the base episodes with one activation at a time taken from their counterfactual.

    With outputs b (base), s (source) and p (patched), `recovered` is sum((p - b)(s - b)) / sum((s - b)²).
    `rms_change` is the size of p - b. `data["effect"]` sets the model's s - b beside that of Bayes.

    Args:
        counterfactual: A name from the task, a function of (episodes, rng), or Episodes to pair with `episodes`.
            By default, the task's first.
        site: "head" (its `hook_z`), "q", "k", "v", "pattern", "resid_pre", "resid_mid", "resid_post",
            "attn_out" or "mlp_out". A list sweeps each in turn.
        by_position: Patch one position at a time. The default is no for heads' sites, and yes for the rest.
        positions: Patch each of these in turn: positions, lists of them, or groups ("context", "query").
        together: Patch these components at once, in the place of a sweep.
        direction: "denoising" swaps the roles, and runs the counterfactual with an activation from the base.
    """
    task = task_of(model, task)
    study = Study("patch", model, task, Request(n, seed, episodes, queries, by), default_n=512)
    swept = interventions(study, site, by_position, positions, together)
    contrast = Contrast(study, swept.cells, counterfactual, direction)
    for pair in contrast.pairs(swept.sites):
        for cells, predictions in pair.base.patched(swept.patches, pair.replacements):
            contrast.record(pair, cells, predictions)
    views = sweep_views(
        swept.cells,
        ("recovered",),
        f"Patching by {swept.name}: {contrast.name}",
        "share recovered",
        "1 means that this activation alone carries the whole change in output, and 0 that it carries none.",
    )
    return contrast.result(views, site=swept.name)
