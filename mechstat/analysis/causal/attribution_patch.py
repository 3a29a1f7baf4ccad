"""Attribution patching: a first-order estimate of every patch from one backward pass."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mechstat.analysis.engine.contrast import Contrast, Direction, Pair
from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.interventions import PositionSets, Sites, select, sites_of, sweep_views, swept
from mechstat.analysis.engine.study import Source, Study
from mechstat.core.episodes import Episodes
from mechstat.core.errors import whole_number
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject


def attribution_patch(
    model: Subject,
    task: Task,
    counterfactual: Source,
    site: Sites = "head",
    *,
    by_position: bool | None = None,
    positions: PositionSets = None,
    direction: Direction = "noising",
    n_exact: int = 64,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Estimate what `patch` would find, as gradient times change in activation.

    Args:
        n_exact: The first this many episodes are also patched exactly. They give `exact`, and `error`: the
            estimate less the exact value on the same episodes. 0 skips the check.
    """
    study = Study("attribution_patch", model, task, n, seed, episodes, queries, by, default_n=1024)
    n_exact = min(whole_number("n_exact", n_exact), study.n)
    interventions = select(study, site, by_position, positions)
    sites, contrast = sites_of(interventions), Contrast(study, counterfactual, direction)
    for chunk in contrast.chunks:
        pair = contrast.run(chunk, sites, sites)
        estimates = torch.zeros(len(interventions), *pair.change.shape[:2], dtype=torch.float64)
        for _, chosen in study.query_groups():
            effects = _first_order_effects(study, pair, sites, chosen)
            for index, (_, (unit,)) in enumerate(interventions):
                effect = effects[unit.site]
                estimates[index, :, chosen.start or 0] = (effect * unit.mask(effect)).flatten(1).sum(1).cpu()
        checked = (torch.arange(chunk.rows.start, chunk.rows.stop) < n_exact)[:, None]
        on_checked = pair._replace(change=pair.change * checked[..., None])
        for (at, units), estimate in zip(interventions, estimates, strict=True):
            contrast.recovered(pair, at, "recovered", estimate)
            if checked.any():
                with torch.no_grad():
                    moved = contrast.centred(pair.base.patched(units, pair.replacements) - pair.base.prediction)
                exact = (moved * on_checked.change).sum(-1)
                contrast.recovered(on_checked, at, "exact", exact)
                contrast.recovered(on_checked, at, "error", estimate * checked - exact)
    views = sweep_views(
        interventions,
        ("recovered", "exact") if n_exact else ("recovered",),
        f"Attribution patching by {swept(site)}: {contrast.name}",
        "share recovered (estimate)",
        "A linear estimate. It can be far off where a softmax or a norm saturates: see the metric `error`.",
    )
    return contrast.result(views, site=swept(site), n_exact=n_exact)


@torch.enable_grad()
def _first_order_effects(study: Study, pair: Pair, sites: Iterable[Site], queries: slice) -> dict[Site, Tensor]:
    """Per site, the gradient of p · (s - b) times the change in activation, summed over its last axis."""
    nudges = {site: torch.zeros_like(pair.replacements[site], requires_grad=True) for site in sites}
    prediction = pair.base.edited({site: nudge.add for site, nudge in nudges.items()})
    # Episodes don't interact, so the gradient of the total is each episode's own.
    total = (study.select(prediction) * pair.change)[:, queries].sum()
    gradients = torch.autograd.grad(total, list(nudges.values()))
    return {
        site: (gradient * (pair.replacements[site] - pair.base.activations[site])).sum(-1, keepdim=True)
        for site, gradient in zip(nudges, gradients, strict=True)
    }
