"""Ablation: how much worse is the model without a component?"""

from collections.abc import Sequence

import torch

from mechstat.analysis.causal.figures import sweep_views
from mechstat.analysis.engine.answers import largest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.interventions import PositionSets, Sites, interventions
from mechstat.analysis.engine.replacements import EPISODES_FOR_MEANS, Method, ablation
from mechstat.analysis.engine.study import Request, Study, checked, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.stats.metrics import difference, score
from mechstat.subject.components import Component
from mechstat.subject.subject import Subject


@torch.no_grad()
@entry_point
def ablate(
    model: Subject,
    task: Task | None = None,
    method: Method = "mean",
    site: Sites = "head",
    *,
    by_position: bool | None = None,
    positions: PositionSets = None,
    together: Sequence[Component] | None = None,
    n_mean: int = EPISODES_FOR_MEANS,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Replace one activation at a time, and report the paired `loss_change` and `accuracy_change`.

    Args:
        method: "zero"; "mean", per position over other episodes from the task; "resample", from one other
            episode each; or a function from a site's activation, for a chunk of episodes, to its replacement.
            Only the part being ablated is used. The function also gets `component` and `episodes` if it names them.
        n_mean: How many episodes the mean is over. The remaining arguments are those of `patch`.
    """
    task = task_of(model, task)
    study = Study("ablate", model, task, Request(n, seed, episodes, queries, by), default_n=1024)
    swept = interventions(study, site, by_position, positions, together)
    replacement, meta = ablation(study, swept.sites, method, n_mean)
    tally = Tally(study, swept.cells)
    for chunk, base, edits in replacement:
        before = study.scores(checked(base.prediction)[None], chunk.episodes)
        for cells, predictions in base.patched(swept.patches, edits):
            for name, after in study.scores(checked(predictions), chunk.episodes).items():
                tally.mean(chunk, difference(score(name), f"{name}_change"), after - before[name], cells)
    opening = f"Ablation with {meta['method']}," if callable(method) else f"{meta['method'].capitalize()} ablation"
    views = sweep_views(
        swept.cells,
        ("loss_change",),
        f"{opening} by {swept.name}",
        f"rise in loss ({task.output.unit})",
        "A large rise means that the model needs this part. A small one may only mean that others back it up.",
    )
    table = tally.table()
    return study.result(table, views, **meta, site=swept.name, answer=largest(table, "loss_change"))
