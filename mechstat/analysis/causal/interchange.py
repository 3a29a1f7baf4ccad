"""Interchange interventions: is there a subspace that the model uses as a variable of the exact algorithm?

The subspace is learned by gradient descent, as in distributed alignment search (Geiger et al., 2024).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.contrast import without_rounding
from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.records import name_of
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose, require, whole_number
from mechstat.core.outputs import Prediction
from mechstat.core.randomness import rng_for
from mechstat.core.task import Counterfactual, Interchange, Task, draw_checked, shape_checked
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats import intervals
from mechstat.subject.components import Positions, Unit, resolve_positions, splice
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.transformer.reruns import Reruns, reruns

Basis = Float[Tensor, "d_model rank"]

_TRAINING_BATCHES, _RANDOM_SUBSPACES, _LEARNING_RATE = 32, 4, 0.03


class _Batch(NamedTuple):
    base: Reruns
    source: dict[Site, Tensor]
    #: The exact algorithm's answer with the variable swapped.
    swapped: Prediction


def interchange(
    model: Subject,
    task: Task,
    variable: str | Interchange,
    site: str | Sequence[str] | None = None,
    *,
    rank: int = 4,
    positions: Positions | None = None,
    counterfactual: str | Counterfactual | None = None,
    steps: int = 200,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Swap a subspace of the stream between episodes, and score the output against the exact algorithm's.

    With d the change in the model's output and e that in the exact answer, `recovered` is sum(d e) / sum(e²)
    and `explained` is 1 - sum((d - e)²) / sum(e²). `distance` is from the exact swapped answer to the output.
    The `subspace` is "learned" (on other episodes), "random" (the same rank) or "whole" (the entire stream).

    Args:
        variable: A name from `task.interchanges()`, or such a function of (base, source).
        site: Residual sites as the lens names them. By default, all.
        rank: The subspace's dimension.
        positions: Where to swap: a position, several, or a group. By default, at every query.
        counterfactual: How to make the source episodes. By default they are independent of the base.
        steps: Gradient steps for each of a site's two searches.
    """
    study = Study("interchange", model, task, n, seed, episodes, queries, by, default_n=1024)
    name, function = (name_of(variable), variable) if callable(variable) else study.offered("interchanges", variable)
    exact = shape_checked(task, f"the interchange {name}", function)
    rank, steps = whole_number("rank", rank, 1), whole_number("steps", steps, 1)
    units = _units(study, site, positions)
    require(rank <= model.cfg.d_model, f"rank={rank} exceeds the stream's {model.cfg.d_model} dimensions.")
    change = study.counterfactual(counterfactual or (lambda base, rng: draw_checked(task, len(base), rng)))

    @torch.no_grad()
    def prepare(base: Episodes, source: Episodes) -> _Batch:
        sites = [unit.site for unit in units]
        return _Batch(reruns(model, base, sites), model.capture(source, sites)[1], study.select(exact(base, source)))

    study.note_fresh_draws("The episodes that the subspace is learned on, and any independent sources,")
    size = min(model.chunk_size(study.example), 64 if task.form.n_queries == 1 else 8)
    rngs = [rng_for(seed, "interchange", index) for index in range(min(steps, _TRAINING_BATCHES))]
    training = [prepare(base := draw_checked(task, size, rng), change(base.copy(), rng)) for rng in rngs]
    random = [_random_basis(study, rank, index) for index in range(_RANDOM_SUBSPACES)]
    learned = {unit: _learn(study, training, unit, random[0], steps) for unit in units}

    tally, centre, moves = Tally(study), task.output.centre, False
    with torch.no_grad():
        for chunk in study.pairs(change):
            batch = prepare(chunk.episodes, chunk.source)
            wanted = centre(batch.swapped - study.select(exact(chunk.episodes, chunk.episodes)))
            wanted = without_rounding(wanted.where(wanted.isfinite(), math.nan), batch.swapped)
            moves |= bool(wanted.nan_to_num().any())
            size_wanted = wanted.square().sum(-1)
            for unit in units:
                subspaces: dict[str, Sequence[Basis | None]]
                subspaces = {"learned": [learned[unit]], "random": random, "whole": [None]}
                for subspace, bases in subspaces.items():
                    outputs = torch.stack([study.finite(_swap(study, batch, unit, basis)) for basis in bases])
                    moved = centre(outputs - study.select(batch.base.prediction))
                    at = {"site": str(unit.site), "subspace": subspace}
                    tally.projection(chunk, at, "recovered", moved.mean(0), wanted)
                    missed = (moved - wanted).square().sum(-1).mean(0)
                    tally.ratio(chunk, at, "explained", missed, size_wanted, intervals.one_minus_ratio)
                    distances = [task.output.distance(batch.swapped, output) for output in outputs]
                    tally.mean(chunk, at, "distance", torch.stack(distances).mean(0))

    table = tally.table()
    if not moves:
        table.loc[table["metric"] != "distance", ["value", "low", "high"]] = math.nan
        study.notes.append(f"Swapping {name} leaves the exact answer unmoved, so only `distance` is defined.")
    chart = Chart(
        kind="dots",
        title=f"Interchanging {name}",
        caption="1 means that swapping the subspace changes the output just as swapping the variable would.",
        metrics=("explained",),
        value_title="share of the exact change explained",
        axes=("site",),
        series="subspace",
        baseline=(0, 0),
    )
    source = "independent" if counterfactual is None else name_of(counterfactual)
    meta: dict[str, Any] = {"variable": name, "rank": rank, "steps": steps, "counterfactual": source}
    return study.result(table, {"dots": chart}, positions=list(units[0].positions or ()), **meta)


def _units(study: Study, wanted: str | Sequence[str] | None, positions: Positions | None) -> list[Unit]:
    sites = {str(site): site for site in study.model.residual_sites()}
    names = list(sites) if wanted is None else [wanted] if isinstance(wanted, str) else wanted
    require(names, "site= is empty. Name at least one.")
    layout = study.layout
    where = range(layout.n_positions)[layout.queries] if positions is None else positions
    return [Unit(sites[choose("site", name, sites)], None, resolve_positions(where, layout)) for name in names]


def _random_basis(study: Study, rank: int, index: int) -> Basis:
    gaussian = rng_for(study.seed, "subspace", index).standard_normal((study.model.cfg.d_model, rank))
    return torch.linalg.qr(torch.from_numpy(gaussian)).Q.to(study.model.cfg.device, torch.float32)


def _swap(study: Study, batch: _Batch, unit: Unit, basis: Basis | None) -> Prediction:
    def edit(resid: Tensor) -> Tensor:
        source = batch.source[unit.site]
        if basis is not None:
            source = resid + (source - resid) @ basis.to(resid) @ basis.to(resid).T
        return splice(resid, source, [unit])

    return study.select(batch.base.edited({unit.site: edit}))


def _loss(study: Study, batch: _Batch, unit: Unit, basis: Basis) -> Tensor:
    answered, output = ~batch.swapped.isnan().any(-1), _swap(study, batch, unit, basis)
    return study.output.distance(batch.swapped[answered][None], output[answered][None]).mean()


@torch.no_grad()
def _learn(study: Study, training: Sequence[_Batch], unit: Unit, start: Basis, steps: int) -> Basis:
    """The better of two searches. Plain descent misses a quiet variable beside loud ones, and whitened the reverse."""
    site, positions = unit.site, list(unit.positions or ())
    changes = ((batch.source[site] - batch.base.activations[site])[:, positions].flatten(0, 1) for batch in training)
    variances, directions = torch.linalg.eigh(torch.stack([rows.T @ rows for rows in changes]).sum(0).double())
    whitening = directions * (variances.clamp_min(0) + 0.01 * variances.mean() + 1e-20).rsqrt() @ directions.T
    metrics = (torch.eye(len(start)), whitening / whitening.norm(dim=0).mean())
    found = [_descend(study, training, unit, start, metric.to(start), steps) for metric in metrics]
    return min(found, key=lambda basis: sum(float(_loss(study, batch, unit, basis)) for batch in training))


@torch.enable_grad()
def _descend(study: Study, training: Sequence[_Batch], unit: Unit, start: Basis, metric: Tensor, steps: int) -> Basis:
    span = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([span], lr=_LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for step in range(steps):
        loss = _loss(study, training[step % len(training)], unit, torch.linalg.qr(metric @ span).Q)
        # Not backward(), which would leave gradients on the model's weights.
        (span.grad,) = torch.autograd.grad(loss, span)
        optimiser.step()
        schedule.step()
    return torch.linalg.qr(metric @ span.detach()).Q
