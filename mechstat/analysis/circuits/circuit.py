"""A circuit: reading the one that a user drew, and running one on other pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch

from mechstat.analysis.circuits.trials import Kept
from mechstat.core.arguments import is_several
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose, require
from mechstat.core.outputs import Prediction
from mechstat.subject.graph import Graph
from mechstat.subject.masked import MaskedRun
from mechstat.subject.subject import Subject
from mechstat.subject.wiring import Wiring

#: Pairs of a source and a target, or a table with those two columns.
Drawn = pd.DataFrame | Iterable[Sequence[str]]


@dataclass(frozen=True, eq=False)
class Circuit:
    model: Subject = field(repr=False)
    edges: list[tuple[str, str]]

    def predict(self, episodes: Episodes, counterfactuals: Episodes) -> Prediction:
        """The model's prediction when all other edges carry the counterfactuals."""
        wiring = Wiring(self.model)
        mask = wiring.graph.edges.masked_scatter(wiring.graph.edges, kept_by(wiring.graph, self.edges))
        return self.model.in_chunks(lambda *pair: MaskedRun(wiring, *pair)(mask), episodes, counterfactuals)


def kept_by(graph: Graph, drawn: Drawn) -> Kept:
    wanted = "edges= takes pairs such as [('embedding', 'L0H1.v')], or a table with the columns source and target."
    if isinstance(drawn, pd.DataFrame):
        require({"source", "target"} <= set(drawn), wanted)
        drawn = drawn[["source", "target"]].to_numpy().tolist()
    require(is_several(drawn), wanted)
    numbers = {names: number for number, names in enumerate(graph.names)}
    writers, readers = ([node.name for node in nodes] for nodes in (graph.writers, graph.readers))
    kept = torch.zeros(len(numbers), dtype=torch.bool)
    for edge in drawn:
        require(is_several(edge) and len(edge) == 2, wanted)
        source, target = choose("source", edge[0], writers), choose("target", edge[1], readers)
        require((source, target) in numbers, f"No edge joins {source} to {target}, which doesn't come after it.")
        kept[numbers[source, target]] = True
    return kept
