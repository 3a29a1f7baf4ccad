"""Path patching: how much of a component's effect travels straight to one receiver?"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from mechstat.analysis.causal.figures import sweep_views
from mechstat.analysis.causal.paths import Receiver, Sender, receivers_of, senders_of
from mechstat.analysis.engine.contrast import Contrast, Direction, Pair, Partners
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.interventions import PositionSets
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.core.arguments import as_list
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.components import require_sites
from mechstat.subject.edits import Constant, Edit, confined, constants
from mechstat.subject.graph import Graph
from mechstat.subject.reruns import Patch, Patched
from mechstat.subject.sites import EMBEDDING, Site
from mechstat.subject.subject import Subject


@torch.no_grad()
@entry_point
def path_patch(
    model: Subject,
    task: Task | None = None,
    counterfactual: Partners = None,
    sender: Sender = "head",
    receiver: Receiver = None,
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
        sender: "head", "attn_out", "mlp_out" or "embedding", or a list of these, sweeps all that precede the
            receiver. Components send together.
        receiver: "q", "k", "v", "pattern", "head" or "mlp_out", or a list of these, sweeps all of that kind and
            adds a `receiver` column. Components at such sites receive together. By default, the model's output.
        through_mlps: Let the MLPs in between respond, so that only paths through other heads are cut.
        positions: Send from each of these in turn, as in `patch`. By default, from all at once.
    """
    task = task_of(model, task)
    study = Study("path_patch", model, task, Request(n, seed, episodes, queries, by), default_n=512)
    require_sites(study.model.shape, ["z", "mlp_out", *as_list(sender), *as_list(receiver)])
    senders, receivers = senders_of(study, sender, positions), receivers_of(study, receiver)
    # For each sender, the receivers that come after it. The output comes after all.
    reached = [
        [index for index, regions in enumerate(receivers.patches) if _precedes(sending, regions)]
        for sending in senders.patches
    ]
    paths = [(start, end) for start, ends in enumerate(reached) for end in ends]
    require(paths, "No such sender comes before the receiver. Choose a receiver in a later layer.")
    cells = [senders.cells[start] | receivers.cells[end] for start, end in paths]
    cell_of = {path: index for index, path in enumerate(paths)}

    between = [site for site in Graph(model.shape).writers_at if site != EMBEDDING]
    frozen = [site for site in between if not (through_mlps and site.kind == "mlp_out")]
    contrast = Contrast(study, cells, counterfactual, direction)
    for pair in contrast.pairs(senders.sites, base_sites=frozen):
        for start, ends in enumerate(reached):
            receiving = [receivers.patches[end] for end in ends]
            for indices, predictions in _along_paths(pair, senders.patches[start], receiving, frozen):
                contrast.record(pair, [cell_of[start, ends[index]] for index in indices], predictions)

    if model.shape.has_mlps and not through_mlps:
        study.note("The MLPs in between are frozen, like the heads. Pass through_mlps=True to let them respond.")
    views = sweep_views(
        cells,
        ("recovered",),
        f"Paths from {senders.name} to {receivers.name}: {contrast.name}",
        "share recovered",
        "The share of the change that goes from this sender to the receiver with no head in between.",
    )
    return contrast.result(views, sender=senders.name, receiver=receivers.name, through_mlps=through_mlps)


def _precedes(sending: Patch, receiving: Patch) -> bool:
    """A head's own q, k and v come before its output, so this also keeps a layer from sending to itself."""
    return not receiving or max(region.site for region in sending) < max(region.site for region in receiving)


def _along_paths(pair: Pair, sending: Patch, receivers: Sequence[Patch], frozen: Sequence[Site]) -> Iterator[Patched]:
    """One run with all else frozen shows what every receiver would compute. Each is then patched with that."""
    if not receivers:
        return
    first = min(region.site for region in sending)
    held = {site: pair.base.activations[site] for site in frozen if not site < first}
    edits = constants(held)
    for site, send in confined(pair.replacements, sending).items():
        edits[site] = Constant(send(held[site])) if site in held else send
    received: dict[Site, Tensor] = {}

    def receive(site: Site, then: Edit | None, activation: Tensor) -> Tensor:
        received[site] = activation
        return activation if then is None else then(activation)

    sites = {region.site for regions in receivers for region in regions}
    direct = pair.base.edited(edits | {site: partial(receive, site, edits.get(site)) for site in sites})
    if sites:
        yield from pair.base.patched(receivers, constants(received))
    else:
        yield Patched([0], direct[None])
