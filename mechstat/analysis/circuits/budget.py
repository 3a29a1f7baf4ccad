"""How many pairs and steps each part of the search may take. It counts work and not seconds, so results repeat."""

from dataclasses import dataclass
from typing import Self

from mechstat.analysis.engine.study import Study
from mechstat.subject.graph import Graph

# The multiplications that one pass over a pool of the usual size may cost.
_WORK = 5.5e9
_FEWEST_PAIRS, _MOST_PAIRS, _FEWEST_JUDGED = 8, 384, 64
# Building and normalising a reader's stream costs about this many multiplications for each of its numbers.
_COST_OF_A_STREAM = 60
# The most numbers that a chunk's backward pass keeps.
_NUMBERS_IN_A_CHUNK, _LARGEST_CHUNK = 2**25, 32
_BATCH, _STEPS, MOST_CUTS = 16, 230, 140
# With more edges than this, cutting each in turn is too dear to do unasked.
_MOST_EDGES_CUT = 300


@dataclass(frozen=True)
class Budget:
    #: The pairs that run at once, and those in one step of the mask.
    chunk: int
    batch: int
    #: The numbers of pairs: to cut every edge on, to take gradients on, to learn a mask on, to refine an order on,
    #: and to choose the circuit's size on.
    exact: int
    gradients: int
    learning: int
    refining: int
    choosing: int
    #: The most to judge on, unless the user says.
    judging: int
    #: Of the mask, and of the refinement.
    steps: int
    cuts: int
    can_cut_every_edge: bool

    @classmethod
    def of(cls, study: Study, graph: Graph) -> Self:
        shape, n_positions, n_edges = study.model.shape, study.layout.n_positions, len(graph.listed)
        stream = n_positions * shape.d_model
        own = shape.n_layers * (4 * shape.d_model + 2 * shape.d_mlp + 2 * n_positions)
        affordable = _WORK / (stream * (own + n_edges + _COST_OF_A_STREAM * len(graph.readers)))
        pairs = int(min(_MOST_PAIRS, max(_FEWEST_PAIRS, affordable)))
        # An episode with many queries says more than one with a single query, though not that many times more.
        informative = max(_FEWEST_PAIRS, int(pairs / min(3, len(study.grouping.queries) ** 0.5)))
        kept = stream * (shape.n_layers * len(graph.writers) + 3 * len(graph.readers))
        chunk = min(_LARGEST_CHUNK, study.sample.chunk_size, max(1, _NUMBERS_IN_A_CHUNK // kept))
        few, batch = max(_FEWEST_PAIRS, informative // 8), min(chunk, _BATCH)
        return cls(
            chunk=chunk,
            batch=batch,
            exact=few,
            gradients=max(_FEWEST_PAIRS, informative // 3),
            learning=2 * pairs,
            refining=2 * few,
            choosing=max(2 * _FEWEST_PAIRS, min(pairs, 2 * informative)),
            judging=max(_FEWEST_JUDGED, int(4 * affordable)),
            steps=int(min(_STEPS, max(_STEPS / 5, 10 * affordable / batch))),
            cuts=int(min(MOST_CUTS, 10 * affordable / few)),
            can_cut_every_edge=n_edges <= _MOST_EDGES_CUT and affordable >= 64,
        )
