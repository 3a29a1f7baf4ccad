"""A model as a graph. Writers add to the residual stream, readers take from it, and edges join the two."""

from functools import cached_property
from itertools import compress
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.subject.shape import Shape
from mechstat.subject.sites import EMBEDDING, HEAD_INPUTS, Site, Stream
from mechstat.subject.weights import Weights


class Node(NamedTuple):
    site: Site
    head: int | None = None

    @property
    def name(self) -> str:
        """A node at a site that is no writer's or reader's, such as a pattern, is named in the same style."""
        layer, kind = f"L{self.site.layer}", self.site.kind
        if self.head is not None:
            return f"{layer}H{self.head}" + ("" if kind == "z" else f".{kind.removesuffix('_input')}")
        names = {"resid_pre": "embedding", "resid_post": "output", "attn_out": f"{layer} attention"}
        return names.get(kind, f"{layer} MLP")


class Graph:
    """Writers are "embedding", heads ("L0H1") and MLPs ("L0 MLP"). Readers are "L1H2.q", ".k", ".v", MLPs and
    "output". Both lists are in forward order."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.writers = [Node(EMBEDDING)]
        self.readers: list[Node] = []
        heads = range(shape.n_heads)
        for layer in range(shape.n_layers):
            for kind in HEAD_INPUTS:
                self.readers += [Node(Site(kind, layer), head) for head in heads]
            self.writers += [Node(Site("z", layer), head) for head in heads]
            if shape.has_mlps:
                self.readers.append(Node(Site("mlp_in", layer)))
                self.writers.append(Node(Site("mlp_out", layer)))
        self.readers.append(Node(Site("resid_post", shape.n_layers - 1)))
        #: For each site, the stretch of the list that is there.
        self.writers_at, self.readers_at = _by_site(self.writers), _by_site(self.readers)

    def reaches(self, writers: Site, readers: Site) -> bool:
        side_by_side = self.shape.parallel and readers == Site("mlp_in", writers.layer) and writers.kind == "z"
        return writers < readers and not side_by_side

    @cached_property
    def edges(self) -> Bool[Tensor, "writer reader"]:
        edges = torch.zeros(len(self.writers), len(self.readers), dtype=torch.bool)
        for source, writers in self.writers_at.items():
            for target, readers in self.readers_at.items():
                edges[writers, readers] = self.reaches(source, target)
        return edges

    @cached_property
    def listed(self) -> list[tuple[int, int]]:
        """Each edge's writer and reader, in the order in which `edges` holds them."""
        return [(writer, reader) for writer, reader in self.edges.nonzero().tolist()]

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        return [(self.writers[writer].name, self.readers[reader].name) for writer, reader in self.listed]

    def connected(self, kept: Bool[Tensor, " edge"]) -> Bool[Tensor, " edge"]:
        """Those of the edges that lie on a path from the embedding to the output. The others change nothing."""
        joined = self.edges.masked_scatter(self.edges, kept)
        while True:
            fed = (joined.any(0) & self._feeds).any(1)
            used = (joined.any(1)[:, None] & self._feeds).any(0)
            fed[0] = used[-1] = True
            fewer = joined & fed[:, None] & used
            if torch.equal(fewer, joined):
                return joined[self.edges]
            joined = fewer

    def sources(self, kept: Bool[Tensor, " edge"]) -> list[tuple[int, ...]]:
        """For each reader, the writers whose edges to it are kept."""
        sources: list[tuple[int, ...]] = [()] * len(self.readers)
        for writer, reader in compress(self.listed, kept.tolist()):
            sources[reader] += (writer,)
        return sources

    @cached_property
    def inputs(self) -> list[list[int]]:
        """Each writer's own readers."""
        return [row.nonzero()[:, 0].tolist() for row in self._feeds]

    @cached_property
    def _feeds(self) -> Bool[Tensor, "writer reader"]:
        """Whether the reader is one of the writer's own inputs."""
        writers = [writer.name for writer in self.writers]
        owners = [reader.name.partition(".")[0] for reader in self.readers]
        return torch.tensor([[writer == owner for owner in owners] for writer in writers])


def _by_site(nodes: list[Node]) -> dict[Site, slice]:
    stretches: dict[Site, slice] = {}
    for index, node in enumerate(nodes):
        start = stretches[node.site].start if node.site in stretches else index
        stretches[node.site] = slice(start, index + 1)
    return stretches


class Writes:
    """Turns the activation at a writers' site into what each of them adds to the stream."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._W_O = weights, weights.of_heads("W_O")

    def of(self, site: Site, activation: Tensor) -> Float[Tensor, "writer episode position d_model"]:
        if site.kind == "z":
            # Unlike einsum's, this product comes out in one piece, and so is several times faster to join to others.
            written = activation.movedim(2, 0).flatten(1, 2) @ self._W_O[site.layer]
            return written.unflatten(1, activation.shape[:2])
        return activation[None]

    def of_one(self, writer: Node, activation: Float[Tensor, "episode position width"]) -> Stream:
        return activation if writer.head is None else activation @ self._W_O[writer.site.layer, writer.head]

    def bias(self, site: Site) -> Float[Tensor, " d_model"] | float:
        """What is added there that belongs to no writer."""
        bias = self._weights.attention_bias(site.layer) if site.kind == "z" else None
        return 0.0 if bias is None else bias
