"""Which parts of the model an intervention sweeps over, and the figures of such a sweep."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from mechstat.analysis.engine.study import Study
from mechstat.core.errors import require
from mechstat.results.chart import Chart
from mechstat.subject.components import Component, Positions, Unit, resolve, resolve_positions, site_kind
from mechstat.subject.sites import Site

Sites = str | Sequence[str]
#: Each entry is one intervention: a position, a list of positions or a named group.
PositionSets = int | str | slice | Sequence[Positions] | None


class Intervention(NamedTuple):
    coordinates: dict[str, Any]
    units: tuple[Unit, ...]


def select(
    study: Study,
    site: Sites,
    by_position: bool | None,
    positions: PositionSets,
    together: Sequence[Component] | None = None,
) -> list[Intervention]:
    if together is not None:
        alone = site == "head" and by_position is None and positions is None
        require(alone, "together= names its own sites and positions. Leave out site, by_position and positions.")
        components = [together] if isinstance(together, Component) else list(together)
        require(components, "together= is empty. Name at least one mechstat.Component.")
        units = tuple(resolve(component, study.model, study.layout) for component in components)
        return [Intervention({"components": " + ".join(map(str, components))}, units)]

    require(positions is None or by_position is not False, "positions= and by_position=False contradict each other.")
    names: list[Any] = list(site) if isinstance(site, list | tuple) else [site]
    require(names, "site= is empty. Name at least one.")
    kinds = {site_kind(study.model, name): name for name in names}
    per_head = {Site(kind, 0).head_axis is not None for kind in kinds}
    require(len(per_head) == 1, "Sites with heads and sites without them need separate calls.")
    heads = range(study.model.cfg.n_heads) if True in per_head else [None]
    places = _places(study, positions, not per_head.pop() if by_position is None else by_position)

    interventions = []
    for kind, layer, head, (label, chosen) in product(kinds, range(study.model.cfg.n_layers), heads, places):
        coordinates = {
            "site": None if isinstance(site, str) else kinds[kind],
            "layer": layer,
            "head": head,
            "position": label,
        }
        coordinates = {name: value for name, value in coordinates.items() if value is not None}
        interventions.append(Intervention(coordinates, (Unit(Site(kind, layer), head, chosen),)))
    return interventions


def _places(study: Study, positions: PositionSets, by_position: bool) -> list[tuple[Any, tuple[int, ...] | None]]:
    if positions is None:
        return [(p, (p,)) for p in range(study.layout.n_positions)] if by_position else [(None, None)]
    if isinstance(positions, slice):
        positions = range(study.layout.n_positions)[positions]
    listed = positions.tolist() if hasattr(positions, "tolist") else positions
    entries = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    entries = [entry.tolist() if hasattr(entry, "tolist") else entry for entry in entries]
    require(entries, "positions= is empty. Name at least one.")
    resolved = [resolve_positions(entry, study.layout) for entry in entries]
    if all(isinstance(entry, int) for entry in entries):
        return [(chosen[0], chosen) for chosen in dict.fromkeys(resolved)]
    return list({str(entry): chosen for entry, chosen in zip(entries, resolved, strict=True)}.items())


def swept(site: Sites, together: Sequence[Component] | None = None) -> str:
    """What a sweep covers, for its title and its record."""
    return "components" if together is not None else site if isinstance(site, str) else ", ".join(site)


def sites_of(interventions: Sequence[Intervention]) -> set[Site]:
    return {unit.site for intervention in interventions for unit in intervention.units}


def sweep_views(
    interventions: Sequence[Intervention], metrics: tuple[str, ...], title: str, value_title: str, caption: str
) -> dict[str, Chart]:
    """A heatmap of the first metric where there is a grid, and dots with intervals where there are few."""
    coordinates = interventions[0].coordinates
    shared: dict[str, Any] = {"title": title, "value_title": value_title, "caption": caption}
    views = {}
    across = "position" if isinstance(coordinates.get("position"), int) else "head" if "head" in coordinates else None
    if across:
        down = "head" if across == "position" and "head" in coordinates else "layer"
        views["heatmap"] = Chart(kind="heatmap", axes=(across, down), metrics=metrics[:1], **shared)
    if across != "position" or len(interventions) <= 48:
        views["dots"] = Chart(kind="dots", axes=tuple(coordinates), metrics=metrics, baseline=(0, 0), **shared)
    return views
