"""The two ends of a path, from the arguments of `path_patch`."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from mechstat.analysis.engine.interventions import Interventions, PositionSets, interventions, position_sets
from mechstat.analysis.engine.study import Study
from mechstat.core.arguments import as_list
from mechstat.core.errors import choose, require
from mechstat.subject.components import Component, resolve, site_kind
from mechstat.subject.edits import Region
from mechstat.subject.graph import Node
from mechstat.subject.sites import EMBEDDING, INSIDE_HEADS

Sender = str | Component | Sequence[str] | Sequence[Component]
Receiver = Sender | None

_SENDERS = ("head", "attn_out", "mlp_out", "embedding")
_RECEIVERS = ("head", "q", "k", "v", "pattern", "mlp_out")


def senders_of(study: Study, sender: Sender, positions: PositionSets) -> Interventions:
    named = as_list(sender)
    require(named, "sender= is empty. Name at least one.")
    if _are_kinds(named):
        kinds = [choose("sender", name, _SENDERS) for name in named]
        if isinstance(sender, str) and kinds != ["embedding"]:
            return interventions(study, kinds[0], positions is not None, positions)
        swept = Interventions(", ".join(kinds), [], [])
        for node, place in product(_nodes(study, kinds), position_sets(study.layout, positions, by_position=False)):
            swept.cells.append({"sender": node.name} | place.coordinates)
            swept.patches.append([Region.of_head(node.site, node.head, place.positions)])
        return swept
    require(positions is None, "A Component names its own positions. Leave out positions=.")
    together = interventions(study, "head", None, None, named)
    require(
        all(site.kind not in INSIDE_HEADS for site in together.sites),
        'A sender must write to the residual stream. For a head, name its output: Component("head", ...).',
    )
    return together._replace(name=together.cells[0]["components"])


def receivers_of(study: Study, receiver: Receiver) -> Interventions:
    """The output is a receiver with no regions."""
    named = as_list(receiver)
    if named and _are_kinds(named):
        kinds = [choose("receiver", name, _RECEIVERS) for name in named]
        nodes = _nodes(study, kinds)
        cells = [{"receiver": node.name} for node in nodes]
        return Interventions(", ".join(kinds), cells, [[Region.of_head(*node)] for node in nodes])
    regions = [resolve(component, study.model.shape, study.layout) for component in named]
    for region in regions:
        choose("receiver's site", region.site.kind, ("z", *_RECEIVERS[1:]))
    return Interventions(" + ".join(map(str, named)) or "the output", [{}], [regions])


def _are_kinds(named: list[Any]) -> bool:
    return all(isinstance(entry, str) for entry in named)


def _nodes(study: Study, kinds: list[str]) -> list[Node]:
    """Every part of these kinds, in forward order."""
    shape = study.model.shape
    nodes = [Node(EMBEDDING)] if "embedding" in kinds else []
    for site in shape.sites(*(site_kind(shape, kind) for kind in kinds if kind != "embedding")):
        nodes += [Node(site, head) for head in range(shape.n_heads)] if site.head_axis else [Node(site)]
    return nodes
