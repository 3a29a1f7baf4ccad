"""A run in which only some edges of the graph carry the episode, and the others carry its counterfactual.

It is the primitive under any search for a circuit.
"""

from functools import partial

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.outputs import Prediction
from mechstat.subject.graph import Graph, Writes
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

#: 1 keeps an edge and 0 cuts it. Values in between blend the two. Entries that are no edge are ignored.
Mask = Float[Tensor, "writer reader"]
Written = dict[Site, Float[Tensor, "writer episode position d_model"]]


class MaskedRun:
    """Each reader builds its own stream, and replays on it the biases and the norms on the way."""

    @torch.no_grad()
    def __init__(self, model: Subject, episodes: Episodes, counterfactuals: Episodes) -> None:
        self.model, self.episodes = model, episodes
        self.graph, self._weights = Graph(model.shape), model.backend.weights
        self._writes = Writes(self._weights)
        activations = model.capture(counterfactuals, self.graph.writers_at, trim=True).activations
        self._cut: Written = {site: self._writes.of(site, activation) for site, activation in activations.items()}

        whole, expected = self(self.graph.edges.to(model.backend.parameter)), model.run(episodes)
        if (whole - expected).abs().max() > 1e-3 * expected.abs().max():
            raise Unavailable(
                "With every edge kept, the graph doesn't give this model's output: a hook, or a part that mechstat "
                "doesn't know, also changes the stream. Use path_patch."
            )

    def __call__(self, mask: Mask) -> Prediction:
        """The predictions, differentiable in the mask."""
        differences: Written = {}

        def write(site: Site, activation: Tensor) -> Tensor:
            differences[site] = self._writes.of(site, activation) - self._cut[site]
            return activation

        def read(site: Site, activation: Tensor) -> Tensor:
            streams = self._streams(site, mask[:, self.graph.readers_at[site]], differences)
            return streams[0] if site.head_axis is None else rearrange(streams, "head e p model -> e p head model")

        edits = {site: partial(write, site) for site in self.graph.writers_at}
        edits |= {site: partial(read, site) for site in self.graph.readers_at}
        return self.model.run(self.episodes, edits, trim=True)

    def _streams(
        self, readers_site: Site, mask: Mask, differences: Written
    ) -> Float[Tensor, "reader e position d_model"]:
        streams = mask.new_zeros(())
        for writers_site, writers in self.graph.writers_at.items():
            if self.graph.reaches(writers_site, readers_site):
                kept = einsum(
                    mask[writers], differences[writers_site], "writer reader, writer e p model -> reader e p model"
                )
                streams = streams + kept + (self._cut[writers_site].sum(0) + self._writes.bias(writers_site))
                if norm := self._weights.norm_after(writers_site):
                    streams = norm.apply(streams.flatten(0, 1)).view(streams.shape)
        return streams
