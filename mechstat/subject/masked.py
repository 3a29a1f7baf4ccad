"""A run in which only some edges of the graph carry the episode, and the others carry its counterfactual.

It is the primitive under any search for a circuit.
"""

from functools import partial

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Edit
from mechstat.subject.layout import ALL_ROWS, Rows, as_rows
from mechstat.subject.sites import EMBEDDING, HEAD_INPUTS, Site, Stream, projected
from mechstat.subject.sparse import SparseRun
from mechstat.subject.wiring import Wiring

#: 1 keeps an edge and 0 cuts it. Values in between blend the two. Entries that are no edge are ignored.
Mask = Float[Tensor, "*episode writer reader"]
Streams = Float[Tensor, "node episode position d_model"]

_FIRST_INPUTS = [Site(kind, 0) for kind in HEAD_INPUTS]


class MaskedRun:
    """Each reader builds its own stream, and replays on it the biases and the norms on the way."""

    @torch.no_grad()
    def __init__(self, wiring: Wiring, episodes: Episodes, counterfactuals: Episodes) -> None:
        self._wiring, self.episodes, model = wiring, episodes, wiring.model
        if not torch.equal(model.encoding.filled(episodes), model.encoding.filled(counterfactuals)):
            remedy = model.layout(episodes).remedy()
            raise Unavailable(f"A circuit needs an episode and its counterfactual to be as long. {remedy}")
        #: The output with every edge, and with none.
        self.whole, own = model.capture(episodes, [EMBEDDING], queries=wiring.queries, trim=True)
        sites = [*wiring.graph.writers_at, *map(projected, _FIRST_INPUTS)]
        self.empty, self._cut = model.capture(counterfactuals, sites, queries=wiring.queries, trim=True)
        self._query_rows = as_rows(model.layout(episodes).query_positions(wiring.queries))
        # What the counterfactual's stretch holds once each site has written.
        self._totals: dict[Site, Stream] = {}
        total: Tensor | float = 0.0
        for site in wiring.graph.writers_at:
            total = wiring.writes.of(site, self._cut[site]).sum(0) + wiring.writes.bias(site) + total
            self._totals[site] = self._needed(site, total).contiguous()
            total = 0.0 if wiring.norms[site] else total
        self._sparse = None
        if parts := model.backend.parts():
            cut = {site: self._needed(site, self._cut[site]) for site in wiring.graph.writers_at}
            self._sparse = SparseRun(wiring, parts, self._query_rows, own[EMBEDDING], cut, self._totals)

    @torch.no_grad()
    def check(self) -> None:
        edges = self._wiring.graph.edges.to(self.whole)
        # With only the embedding's edges cut, every reader must have been given the counterfactual's stream.
        unfed = torch.cat([0 * edges[:1], edges[1:]])
        for mask, expected in ((edges, self.whole), (0 * edges, self.empty), (unfed, self.empty)):
            if (self(mask, in_full=True) - expected).abs().max() > 1e-3 * expected.abs().max():
                raise Unavailable(
                    "The graph doesn't give this model's output: a hook, or a part that mechstat doesn't know, "
                    "also changes the stream. Use path_patch."
                )

    def __call__(self, mask: Mask, in_full: bool = False) -> Prediction:
        """The predictions, differentiable in the mask. With `in_full`, every reader's stream is built."""
        wiring, graph, mask = self._wiring, self._wiring.graph, mask.to(self.whole)
        differences: dict[Site, Streams] = {}
        waiting: dict[Site, Streams] = {}
        rebuilt, edits = list(graph.readers_at), dict[Site, Edit]()
        if not (in_full or mask.requires_grad):
            # A reader that keeps all its edges can have the run's own stream.
            rebuilt = self._with_a_cut_edge(mask)
            if ((mask == 0) | (mask == 1)).all():
                if self._sparse and rebuilt and mask.ndim == 2:
                    return self._sparse(mask.cpu() == 1)
                first = [site for site in rebuilt if site in _FIRST_INPUTS]
                edits = {projected(site): partial(self._either, site, mask) for site in first}
                rebuilt = [site for site in rebuilt if site not in _FIRST_INPUTS]

        def write(site: Site, activation: Tensor) -> Tensor:
            differences[site] = wiring.writes.of(site, self._needed(site, activation - self._cut[site]))
            return activation

        def read(site: Site, activation: Tensor) -> Tensor:
            if site.head_axis is None:
                stream = self._streams(site, mask[..., graph.readers_at[site]], differences)[0]
                if not self._wiring.is_late(site):
                    return stream
                whole = activation.clone()
                whole[:, self._query_rows] = stream
                return whole
            # A layer's queries, keys and values see the same writers, so one product serves all three.
            if site not in waiting:
                sites = [other for other in rebuilt if other.layer == site.layer and other.kind in HEAD_INPUTS]
                columns = torch.cat([mask[..., graph.readers_at[other]] for other in sites], -1)
                waiting.update(zip(sites, self._streams(site, columns, differences).chunk(len(sites)), strict=True))
            return waiting.pop(site).movedim(0, 2)

        edits |= {site: partial(write, site) for site in graph.writers_at if rebuilt and site < rebuilt[-1]}
        edits |= {site: partial(read, site) for site in rebuilt}
        return wiring.model.run(self.episodes, edits, queries=wiring.queries, trim=True)

    def _either(self, readers: Site, mask: Mask, projection: Tensor) -> Tensor:
        """The first heads read only the embedding, so each has its own projection or the counterfactual's."""
        is_kept = mask[..., 0, self._wiring.graph.readers_at[readers]] == 1
        return projection.where(is_kept[..., None, :, None], self._cut[projected(readers)])

    def _needed(self, site: Site, values: Float[Tensor, "episode position ..."]) -> Float[Tensor, "episode row ..."]:
        return values[:, self._query_rows] if self._wiring.is_late(site) else values

    def _rows_of(self, writers: Site, readers: Site) -> Rows:
        """Those that the readers need, of what is kept of the writers."""
        return self._query_rows if self._wiring.is_late(readers) and not self._wiring.is_late(writers) else ALL_ROWS

    def _with_a_cut_edge(self, mask: Mask) -> list[Site]:
        graph = self._wiring.graph
        is_cut = ((mask.cpu() != 1) & graph.edges).flatten(0, -2).any(0)
        return [site for site, readers in graph.readers_at.items() if is_cut[readers].any()]

    def _streams(self, readers: Site, mask: Mask, differences: dict[Site, Streams]) -> Streams:
        streams, each = None, "e " * (mask.ndim == 3)
        for sites, writers, norm in self._wiring.stretches[readers]:
            # The counterfactual's total goes in as one more writer, which every reader keeps.
            parts = [(site, differences[site]) for site in sites] + [(sites[-1], self._totals[sites[-1]][None])]
            written = torch.cat([part[:, :, self._rows_of(site, readers)] for site, part in parts])
            shares = F.pad(mask[..., writers, :], (0, 0, 0, 1), value=1)
            kept = einsum(shares, written, f"{each}writer reader, writer e p d -> reader e p d")
            streams = kept if streams is None else kept.add_(streams)
            if norm:
                streams = norm.without_hooks(streams)
        assert streams is not None
        return streams
