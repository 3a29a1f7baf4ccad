"""Which parts of the model an intervention sweeps over, and the figures of such a sweep."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from mechstat.analysis.engine.grouping import as_list
from mechstat.analysis.engine.study import Study
from mechstat.core.errors import require
from mechstat.results.chart import Chart
from mechstat.subject.components import Component, Positions, resolve, resolve_positions, site_kind
from mechstat.subject.edits import Region
from mechstat.subject.layout import Layout
from mechstat.subject.reruns import Patch
from mechstat.subject.sites import KINDS, Site

Sites = str | Sequence[str]
#: Each entry is one intervention: a position, a list of positions or a named group.
PositionSets = int | str | slice | Sequence[Positions] | None

_FINEST_FIRST = ("position", "receiver", "head", "layer", "sender")
_MOST_DOTS = 48


class Interventions(NamedTuple):
    #: What they cover, for a title and the record.
    name: str
    #: The coordinates of each patch.
    cells: list[dict[str, Any]]
    patches: list[Patch]

    @property
    def sites(self) -> set[Site]:
        return {region.site for patch in self.patches for region in patch}

    def views(self, metrics: tuple[str, ...], title: str, value_title: str, caption: str) -> dict[str, Chart]:
        """A heatmap of the first metric where there is a grid, and dots with intervals where there are few."""
        first = self.cells[0]
        shared: dict[str, Any] = {"title": title, "value_title": value_title, "caption": caption}
        by_position = isinstance(first.get("position"), int)
        # The two finest coordinates make the grid, and any others make panels.
        finest = [name for name in _FINEST_FIRST if name in first and (by_position or name != "position")]
        views = {}
        if len(finest) > 1:
            views["heatmap"] = Chart(kind="heatmap", axes=tuple(finest[:2]), metrics=metrics[:1], **shared)
        if len(self.cells) <= _MOST_DOTS or not (views and finest[0] in ("position", "receiver")):
            views["dots"] = Chart(kind="dots", axes=tuple(first), metrics=metrics, baseline=(0, 0), **shared)
        return views


class Place(NamedTuple):
    coordinates: dict[str, Any]
    positions: tuple[int, ...] | None


def interventions(
    study: Study,
    site: Sites,
    by_position: bool | None,
    positions: PositionSets,
    together: Sequence[Component] | None = None,
) -> Interventions:
    """From the arguments of `patch`."""
    if together is not None:
        alone = site == "head" and by_position is None and positions is None
        require(alone, "together= names its own sites and positions. Leave out site, by_position and positions.")
        return _together(study, [together] if isinstance(together, Component) else list(together))

    require(positions is None or by_position is not False, "positions= and by_position=False contradict each other.")
    shape, names = study.model.shape, as_list(site)
    require(names, "site= is empty. Name at least one.")
    kinds = {site_kind(shape, name): name for name in names}
    with_heads = [KINDS[kind].head_axis is not None for kind in kinds]
    require(len(set(with_heads)) == 1, "Sites with heads and sites without them need separate calls.")
    heads = range(shape.n_heads) if with_heads[0] else [None]
    where = places(study.layout, positions, not with_heads[0] if by_position is None else by_position)

    found = Interventions(", ".join(names), [], [])
    for kind, layer, head, place in product(kinds, range(shape.n_layers), heads, where):
        cell = {"site": None if isinstance(site, str) else kinds[kind], "layer": layer, "head": head}
        found.cells.append({name: value for name, value in cell.items() if value is not None} | place.coordinates)
        found.patches.append([Region(Site(kind, layer), None if head is None else (head,), place.positions)])
    return found


def _together(study: Study, components: list[Component]) -> Interventions:
    require(components, "together= is empty. Name at least one mechstat.Component.")
    regions = [resolve(component, study.model.shape, study.layout) for component in components]
    return Interventions("components", [{"components": " + ".join(map(str, components))}], [regions])


def places(layout: Layout, positions: PositionSets, by_position: bool) -> list[Place]:
    if positions is None and not by_position:
        return [Place({}, None)]
    if positions is None or isinstance(positions, slice):
        positions = range(layout.n_positions)[positions or slice(None)]
    listed = _plain(positions)
    several = isinstance(listed, Iterable) and not isinstance(listed, str)
    entries = [_plain(entry) for entry in listed] if several else [listed]
    require(entries, "positions= is empty. Name at least one.")
    resolved = [resolve_positions(entry, layout) for entry in entries]
    if all(isinstance(entry, int) for entry in entries):
        labels: list[Any] = [chosen[0] for chosen in resolved]
    else:
        labels = [str(entry) for entry in entries]
    return [Place({"position": label}, chosen) for label, chosen in dict(zip(labels, resolved, strict=True)).items()]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
