"""Ablation: how much worse is the model without a component?"""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.interventions import PositionSets, Sites, select, sites_of, sweep_views, swept
from mechstat.analysis.engine.study import Chunk, Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose
from mechstat.core.task import Task, draw_checked
from mechstat.results.result import Result
from mechstat.subject.components import Component
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.transformer.reruns import reruns

Method = Literal["zero", "mean", "resample"]
METHODS = ("zero", "mean", "resample")

_EPISODES_FOR_MEANS = 512


@torch.no_grad()
def ablate(
    model: Subject,
    task: Task,
    method: Method = "mean",
    site: Sites = "head",
    *,
    by_position: bool | None = None,
    positions: PositionSets = None,
    together: Sequence[Component] | None = None,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Replace one activation at a time, and report the paired `loss_change` and `accuracy_change`.

    Args:
        method: "zero"; "mean", per position over other episodes from the task; or "resample", from one other
            episode each. The remaining arguments are those of `patch`.
    """
    study = Study("ablate", model, task, n, seed, episodes, queries, by, default_n=1024)
    interventions, tally = select(study, site, by_position, positions, together), Tally(study)
    name = choose("method", method, METHODS)
    for chunk, replacements in with_replacements(study, name, sites_of(interventions)):
        base, targets = reruns(model, chunk.episodes), study.select(chunk.episodes.targets)
        before = task.output.metrics(study.finite(study.select(base.prediction)), targets)
        for at, units in interventions:
            after = task.output.metrics(study.finite(study.select(base.patched(units, replacements))), targets)
            for metric, values in after.items():
                tally.mean(chunk, at, f"{metric}_change", values - before[metric])
    views = sweep_views(
        interventions,
        ("loss_change",),
        f"{name.capitalize()} ablation by {swept(site, together)}",
        f"rise in loss ({task.output.unit})",
        "A large rise means that the model needs this part. A small one may only mean that others back it up.",
    )
    return study.result(tally.table(), views, method=name, site=swept(site, together))


def with_replacements(study: Study, method: str, sites: Collection[Site]) -> Iterator[tuple[Chunk, dict[Site, Tensor]]]:
    """Each chunk, with what its ablated activations become."""
    model = study.model
    if method != "zero":
        study.note_fresh_draws("The replacements")
    if method == "resample":
        for chunk in study.pairs(lambda episodes, rng: draw_checked(study.task, len(episodes), rng)):
            yield chunk, model.capture(chunk.source, sites)[1]
        return
    fixed = {site: torch.zeros_like(like) for site, like in model.capture(study.example, sites)[1].items()}
    if method == "mean":
        for episodes in study.other_episodes(_EPISODES_FOR_MEANS, "ablation means"):
            for site, activation in model.capture(episodes, sites)[1].items():
                fixed[site] += activation.sum(0) / _EPISODES_FOR_MEANS
    for chunk in study.chunks():
        yield chunk, fixed
