"""Attribution patching: a first-order estimate of every patch from one backward pass."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.causal.figures import sweep_views
from mechstat.analysis.engine.contrast import RECOVERED, Contrast, Direction, Pair, Partners
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.interventions import Interventions, PositionSets, Sites, interventions
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.core.episodes import Episodes
from mechstat.core.errors import whole_number
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.stats.metrics import Metric
from mechstat.subject.edits import Region
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

_EXACT, _ERROR = Metric("exact"), Metric("error")


@torch.no_grad()
@entry_point
def attribution_patch(
    model: Subject,
    task: Task | None = None,
    counterfactual: Partners = None,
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
    task = task_of(model, task)
    study = Study("attribution_patch", model, task, Request(n, seed, episodes, queries, by), default_n=1024)
    n_exact = min(whole_number("n_exact", n_exact), study.sample.n)
    swept = interventions(study, site, by_position, positions)
    contrast = Contrast(study, swept.cells, counterfactual, direction)
    for pair in contrast.pairs(swept.sites, base_sites=swept.sites):
        chunk, size = pair.chunk, pair.change.square().sum(-1)
        estimates = _estimates(study, pair, swept)
        contrast.tally.ratio(chunk, RECOVERED, estimates, size)
        exactly = (chunk.numbers < n_exact)[:, None]
        if exactly.any():
            for cells, predictions in pair.base.patched(swept.patches, pair.replacements):
                exact = (contrast.moved(pair, predictions) * pair.change).sum(-1)
                contrast.tally.ratio(chunk, _EXACT, exact * exactly, size * exactly, cells)
                contrast.tally.ratio(chunk, _ERROR, (estimates[cells] - exact) * exactly, size * exactly, cells)
    views = sweep_views(
        swept.cells,
        ("recovered", "exact") if n_exact else ("recovered",),
        f"Attribution patching by {swept.name}: {contrast.name}",
        "share recovered (estimate)",
        "A linear estimate. It can be far off where a softmax or a norm saturates: see the metric `error`.",
    )
    return contrast.result(views, site=swept.name, n_exact=n_exact)


@torch.enable_grad()
def _estimates(study: Study, pair: Pair, swept: Interventions) -> Float[Tensor, "cell episode query"]:
    """Of (p - b) · (s - b). One backward pass serves a whole group of queries, whose first gets the group's sum."""
    nudges = {site: torch.zeros_like(pair.donated[site], requires_grad=True) for site in swept.sites}
    prediction = pair.base.edited({site: nudge.add for site, nudge in nudges.items()})
    projected = (prediction.cpu().double() * pair.change).sum(-1)
    estimates = torch.zeros(len(swept.cells), *projected.shape, dtype=torch.float64)
    for group in study.grouping.query_groups():
        # Episodes don't interact, so the gradient of the total is each episode's own.
        gradients = torch.autograd.grad(projected[:, group.queries].sum(), list(nudges.values()), retain_graph=True)
        effects = {site: _effects(site, pair, gradient) for site, gradient in zip(nudges, gradients, strict=True)}
        sums = [_sum_over(region, effects[region.site]) for (region,) in swept.patches]
        first_query = group.queries.start or 0
        estimates[:, :, first_query] = torch.from_numpy(np.stack(sums))
    return estimates


def _effects(site: Site, pair: Pair, gradient: Tensor) -> Float[np.ndarray, "position head episode"]:
    """The gradient times the change in activation. A site without heads counts as having one."""
    effects = (gradient * (pair.donated[site] - pair.base.activations[site])).sum(-1)
    effects = effects.movedim(site.position_axis, 0).movedim(1, -1)
    return effects.reshape(len(effects), -1, effects.shape[-1]).cpu().double().numpy()


def _sum_over(region: Region, effects: Float[np.ndarray, "position head episode"]) -> Float[np.ndarray, " episode"]:
    if region.positions is not None:
        effects = effects[sorted(set(region.positions))]
    if region.heads is not None:
        effects = effects[:, region.heads]
    return effects.sum((0, 1))
