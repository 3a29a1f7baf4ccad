"""How each reader's stream is put together from what the writers add."""

from typing import NamedTuple

from mechstat.subject.graph import Graph, Writes
from mechstat.subject.layout import ALL_ROWS, Rows
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.subject.weights import Norm


class _Stretch(NamedTuple):
    """Writers' sites between two norms of the stream. Under pre-LayerNorm, all that a reader sees are one stretch."""

    sites: list[Site]
    writers: slice
    norm: Norm | None


class Wiring:
    """What all masked runs of one model share."""

    def __init__(self, model: Subject, queries: Rows = ALL_ROWS) -> None:
        self.model, self.queries, self.graph = model, queries, Graph(model.shape)
        weights = model.backend.weights
        self.writes = Writes(weights)
        self.norms = {site: weights.norm_after(site) for site in self.graph.writers_at}
        self.stretches = {site: self._stretches(site) for site in self.graph.readers_at}

    def is_late(self, site: Site) -> bool:
        """From the last heads' outputs on, only the queries' positions matter."""
        return not site < Site("z", self.graph.shape.n_layers - 1)

    def _stretches(self, readers: Site) -> list[_Stretch]:
        graph, stretches, sites = self.graph, [], []
        reaching = [site for site in graph.writers_at if graph.reaches(site, readers)]
        for site in reaching:
            sites.append(site)
            if self.norms[site] or site == reaching[-1]:
                writers = slice(graph.writers_at[sites[0]].start, graph.writers_at[site].stop)
                stretches.append(_Stretch(sites, writers, self.norms[site]))
                sites = []
        return stretches
