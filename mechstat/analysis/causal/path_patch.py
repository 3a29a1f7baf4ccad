"""Path patching: how much of a component's effect travels straight to one receiver?"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mechstat.analysis.engine.contrast import Contrast, Direction, Pair
from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.interventions import PositionSets, select, sites_of, sweep_views
from mechstat.analysis.engine.study import Source, Study
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose, require
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.components import Component, Unit, resolve, splice
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject


@torch.no_grad()
def path_patch(
    model: Subject,
    task: Task,
    counterfactual: Source,
    sender: str | Sequence[Component] = "head",
    receiver: Component | Sequence[Component] | None = None,
    *,
    through_mlps: bool = False,
    positions: PositionSets = None,
    direction: Direction = "noising",
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Patch a sender's output as the receiver alone sees it, and report `recovered` as `patch` does.

    Every head and MLP in between keeps its base output. Norms are recomputed, not linearised, so the result
    is exact under post-LayerNorm too.

    Args:
        sender: "head", "attn_out" or "mlp_out" sweeps all that precede the receiver. Components send together.
        receiver: One or more components with the site "head", "q", "k", "v", "pattern" or "mlp_out".
            By default, the model's output.
        through_mlps: Let the MLPs in between respond, so that only paths through other heads are cut.
        positions: Send from each of these in turn, as in `patch`. By default, from all at once.
    """
    study = Study("path_patch", model, task, n, seed, episodes, queries, by, default_n=512)
    named = [receiver] if isinstance(receiver, Component | str) else list(receiver or [])
    receivers = [resolve(component, study.model, study.layout) for component in named]
    for unit in receivers:
        choose("receiver's site", unit.site.kind, ("z", "q", "k", "v", "pattern", "mlp_out"))
    if isinstance(sender, str):
        sender = choose("sender", sender, ("head", "attn_out", "mlp_out"))
        senders = select(study, sender, positions is not None, positions)
    else:
        senders = select(study, "head", None, positions, sender)
        require(
            all(unit.site.kind not in ("q", "k", "v", "pattern") for unit in senders[0].units),
            'A sender must write to the residual stream. For a head, name its output: Component("head", ...).',
        )
    if receivers:
        # A head's own q, k and v come before its output, so this also keeps a layer from sending to itself.
        last = max(unit.site.order for unit in receivers)
        senders = [s for s in senders if all(unit.site.order < last for unit in s.units)]
        require(senders, "No such sender comes before the receiver. Choose a receiver in a later layer.")

    kinds = [kind for kind in ("z", "mlp_out") if kind in model.site_kinds() and (kind == "z" or not through_mlps)]
    frozen = [Site(kind, layer) for layer in range(model.cfg.n_layers) for kind in kinds]
    contrast = Contrast(study, counterfactual, direction)
    for chunk in contrast.chunks:
        pair = contrast.run(chunk, sites_of(senders), frozen)
        for at, units in senders:
            contrast.record(pair, at, _along_path(pair, units, receivers, frozen))
    origin = sender if isinstance(sender, str) else senders[0].coordinates["components"]
    target = " + ".join(map(str, named)) or "the output"
    views = sweep_views(
        senders,
        ("recovered",),
        f"Paths from {origin} to {target}: {contrast.name}",
        "share recovered",
        "The share of the change that goes from this sender to the receiver with no head in between.",
    )
    return contrast.result(views, sender=origin, receiver=target, through_mlps=through_mlps)


def _along_path(pair: Pair, senders: Sequence[Unit], receivers: Sequence[Unit], frozen: Sequence[Site]) -> Prediction:
    received: dict[Site, Tensor] = {}
    held: Mapping[Site, Tensor] = {site: pair.base.activations[site] for site in frozen}

    def edit(site: Site, activation: Tensor) -> Tensor:
        received[site] = activation
        sending = [unit for unit in senders if unit.site == site]
        activation = held.get(site, activation)
        return splice(activation, pair.replacements[site], sending) if sending else activation

    first = min(unit.site.order for unit in senders)
    sites = {*(site for site in frozen if site.order > first), *(unit.site for unit in (*senders, *receivers))}
    direct = pair.base.edited({site: partial(edit, site) for site in sites})
    return pair.base.patched(receivers, received) if receivers else direct
