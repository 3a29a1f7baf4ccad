"""The two ends of a path, from the arguments of `path_patch`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from mechstat.analysis.engine.grouping import as_list
from mechstat.analysis.engine.interventions import Interventions, PositionSets, interventions, places
from mechstat.analysis.engine.study import Study
from mechstat.core.errors import choose, require
from mechstat.subject.components import Component, resolve, site_kind
from mechstat.subject.edits import Region
from mechstat.subject.graph import Graph
from mechstat.subject.sites import EMBEDDING, INSIDE_HEADS

Sender = str | Component | Sequence[str] | Sequence[Component]
Receiver = Sender | None

_SENDERS = ("head", "attn_out", "mlp_out", "embedding")
_RECEIVERS = ("head", "q", "k", "v", "pattern", "mlp_out")


def senders_of(study: Study, sender: Sender, positions: PositionSets) -> Interventions:
    if isinstance(sender, str) and (kind := choose("sender", sender, _SENDERS)) != "embedding":
        return interventions(study, kind, positions is not None, positions)
    if _are_kinds(sender):
        kinds = [choose("sender", name, _SENDERS) for name in as_list(sender)]
        swept = Interventions(", ".join(kinds), [], [])
        where = places(study.layout, positions, by_position=False)
        for (name, region), place in product(_of_kinds(study, kinds).items(), where):
            swept.cells.append({"sender": name} | place.coordinates)
            swept.patches.append([replace(region, positions=place.positions)])
        return swept
    together = interventions(study, "head", None, positions, as_list(sender))
    require(
        all(site.kind not in INSIDE_HEADS for site in together.sites),
        'A sender must write to the residual stream. For a head, name its output: Component("head", ...).',
    )
    return together._replace(name=together.cells[0]["components"])


def receivers_of(study: Study, receiver: Receiver) -> Interventions:
    """The output is a receiver with no regions."""
    if _are_kinds(receiver):
        kinds = [choose("receiver", name, _RECEIVERS) for name in as_list(receiver)]
        found = _of_kinds(study, kinds)
        return Interventions(", ".join(kinds), [{"receiver": name} for name in found], [[r] for r in found.values()])
    components = as_list(receiver)
    regions = [resolve(component, study.model.shape, study.layout) for component in components]
    for region in regions:
        choose("receiver's site", region.site.kind, ("z", *_RECEIVERS[1:]))
    return Interventions(" + ".join(map(str, components)) or "the output", [{}], [regions])


def _are_kinds(argument: Receiver) -> bool:
    return bool(as_list(argument)) and all(isinstance(entry, str) for entry in as_list(argument))


def _of_kinds(study: Study, kinds: list[str]) -> dict[str, Region]:
    """Every part of these kinds in forward order, under the graph's name for it where it has one."""
    shape = study.model.shape
    writers = {writer.region: writer.name for writer in Graph(shape).writers}
    found = {writers[Region(EMBEDDING)]: Region(EMBEDDING)} if "embedding" in kinds else {}
    for site in shape.sites(*(site_kind(shape, kind) for kind in kinds if kind != "embedding")):
        if site.head_axis is None:
            found[writers.get(Region(site), f"L{site.layer} attention")] = Region(site)
        else:
            for head in range(shape.n_heads):
                region = Region(site, (head,))
                found[writers.get(region, f"L{site.layer}H{head}.{site.kind}")] = region
    return found
