"""A masked run in which every edge is kept or cut. It computes only the nodes that it can't do without.

A node that the episode doesn't reach has the counterfactual's activation. Any other depends only on which edges lead
to it, so a search, whose circuits differ by a few edges, finds most of them in the runs before.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.core.outputs import Prediction
from mechstat.subject.layout import ALL_ROWS, Rows
from mechstat.subject.parts import Parts, PerHead
from mechstat.subject.sites import EMBEDDING, HEAD_INPUTS, Site, Stream
from mechstat.subject.wiring import Wiring

#: The writers whose edges to one reader are kept.
Sources = tuple[int, ...]
#: A head's z or an MLP's output, less the counterfactual's.
Change = Float[Tensor, "episode row width"]

#: As many activations are remembered as this many runs have.
RUNS_REMEMBERED = 2


class _Ancestry(NamedTuple):
    writer: int
    #: With a bit set for each kept edge that leads to it, however indirectly.
    edges: int


class _Circuit(NamedTuple):
    #: For each reader.
    sources: list[Sources]
    #: What a writer adds to the stream, less what it adds to the counterfactual's.
    written: Callable[[int], Stream]


class SparseRun:
    """`cut` and `totals` are the counterfactual's: each writers' activation, and what its stretch then holds."""

    def __init__(
        self,
        wiring: Wiring,
        parts: Parts,
        query_rows: Rows,
        embedding: Stream,
        cut: Mapping[Site, Tensor],
        totals: Mapping[Site, Stream],
    ) -> None:
        self._wiring, self._graph, self._parts, self._query_rows = wiring, wiring.graph, parts, query_rows
        self._cut, self._totals, self._embedded = cut, totals, embedding - cut[EMBEDDING]
        self._recent = OrderedDict[_Ancestry, Change]()

    @torch.no_grad()
    def __call__(self, kept: Bool[Tensor, "writer reader"]) -> Prediction:
        graph, changes = self._graph, {0: self._embedded}
        sources = graph.sources(graph.connected(kept[graph.edges]))
        circuit = _Circuit(sources, cache(partial(self._written, changes)))
        for site, ancestries in self._reached(sources).items():
            if missing := [each for each in ancestries if each not in self._recent]:
                computed = self._changes(circuit, site, [each.writer for each in missing])
                self._recent.update(zip(missing, computed, strict=True))
            for each in ancestries:
                self._recent.move_to_end(each)
                changes[each.writer] = self._recent[each]
        while len(self._recent) > RUNS_REMEMBERED * len(graph.writers):
            self._recent.popitem(last=False)
        return self._wiring.model.read_out(self._stream(circuit, graph.readers[-1].site, sources[-1]))

    def _reached(self, sources: Sequence[Sources]) -> dict[Site, list[_Ancestry]]:
        """The writers that the episode reaches, in forward order."""
        graph, upstream = self._graph, defaultdict[int, int](int)
        reached = defaultdict[Site, list[_Ancestry]](list)
        for writer, readers in enumerate(graph.inputs):
            for reader in readers:
                for source in sources[reader]:
                    edge = 1 << (reader * len(graph.writers) + source)
                    upstream[writer] |= upstream[source] | edge
            if upstream[writer]:
                reached[graph.writers[writer].site].append(_Ancestry(writer, upstream[writer]))
        return reached

    def _changes(self, circuit: _Circuit, site: Site, writers: Sequence[int]) -> Sequence[Change]:
        graph, layer = self._graph, site.layer
        if site.kind == "mlp_out":
            readers = Site("mlp_in", layer)
            stream = self._stream(circuit, readers, circuit.sources[graph.readers_at[readers].start])
            return [self._parts.mlp_out(layer, stream) - self._cut[site]]
        heads = [writer - graph.writers_at[site].start for writer in writers]
        q, k, v = (self._projected(circuit, Site(kind, layer), heads) for kind in HEAD_INPUTS)
        z = self._parts.z(layer, heads, q, k, v, self._query_rows if self._wiring.is_late(site) else ALL_ROWS)
        return [own - self._cut[site][:, :, head] for head, own in zip(heads, z.unbind(2), strict=True)]

    def _projected(self, circuit: _Circuit, readers: Site, heads: Sequence[int]) -> PerHead:
        """Heads with the same sources share a stream."""
        sharing, projections = defaultdict[Sources, list[int]](list), dict[int, Tensor]()
        for head in heads:
            sharing[circuit.sources[self._graph.readers_at[readers].start + head]].append(head)
        for sources, some in sharing.items():
            projected = self._parts.projected(readers, some, self._stream(circuit, readers, sources))
            projections.update(zip(some, projected.unbind(2), strict=True))
        # Laid out head by head, as attention takes them.
        return torch.stack([projections[head] for head in heads], 1).transpose(1, 2)

    def _stream(self, circuit: _Circuit, readers: Site, sources: Sources) -> Stream:
        stream = None
        for sites, writers, norm in self._wiring.stretches[readers]:
            addends = [] if stream is None else [stream]
            for writer in (source for source in sources if writers.start <= source < writers.stop):
                addends.append(self._for(readers, self._graph.writers[writer].site, circuit.written(writer)))
            stream = _sum(self._for(readers, sites[-1], self._totals[sites[-1]]), addends)
            if norm:
                stream = norm.without_hooks(stream)
        assert stream is not None
        return stream

    def _for(self, readers: Site, writers: Site, stream: Stream) -> Stream:
        """The rows that the readers need."""
        needs_few = self._wiring.is_late(readers) or readers == Site("q_input", self._graph.shape.n_layers - 1)
        return stream[:, self._query_rows] if needs_few and not self._wiring.is_late(writers) else stream

    def _written(self, changes: Mapping[int, Change], writer: int) -> Stream:
        return self._wiring.writes.of_one(self._graph.writers[writer], changes[writer])


def _sum(first: Stream, others: Sequence[Stream]) -> Stream:
    """With no more than one new tensor."""
    if not others:
        return first
    total = first + others[0]
    for other in others[1:]:
        total += other
    return total
