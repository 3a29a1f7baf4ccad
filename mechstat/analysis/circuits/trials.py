"""Trying masks of the graph's edges on pairs of an episode and its counterfactual."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE, NEGLIGIBLE_SHARE, best_constant
from mechstat.analysis.engine.sample import Chunk, Sample
from mechstat.analysis.engine.study import Study, checked
from mechstat.core.cores import Outcome
from mechstat.core.outputs import PerQuery, Prediction
from mechstat.subject.masked import MaskedRun
from mechstat.subject.sparse import RUNS_REMEMBERED
from mechstat.subject.wiring import Wiring

#: One number for each edge, in the order of `Graph.listed`.
PerEdge = Float[Tensor, "*episode edge"]
Kept = Bool[Tensor, " edge"]

# The most numbers that a pool's captured runs may hold. Past that they are made again at each use.
_KEPT_NUMBERS = 2**27


class Trial:
    """One chunk of pairs."""

    def __init__(self, study: Study, wiring: Wiring, chunk: Chunk) -> None:
        self.chunk, self.output, self._edges = chunk, study.output, wiring.graph.edges
        self.run = MaskedRun(wiring, chunk.episodes, chunk.partners)
        self.whole, self.empty = checked(self.run.whole), checked(self.run.empty)
        #: d(model, no edges).
        self.baseline = self.output.distance(self.whole, self.empty)

    def __len__(self) -> int:
        return len(self.whole)

    def predict(self, kept: PerEdge | Kept) -> Prediction:
        mask = torch.zeros(*kept.shape[:-1], *self._edges.shape, dtype=torch.float64)
        return checked(self.run(mask.masked_scatter(self._edges, kept.double())))

    def missed(self, kept: PerEdge | Kept) -> PerQuery:
        """d(model, circuit)."""
        if not kept.requires_grad and not kept.any():
            return self.baseline
        return self.output.distance(self.whole, self.predict(kept))


class Pool:
    """A sample of pairs, to be run many times."""

    def __init__(self, study: Study, wiring: Wiring, sample: Sample) -> None:
        self._study, self._wiring, self.sample, self.graph = study, wiring, sample, wiring.graph
        shape = study.model.shape
        per_episode = (5 + 2 * RUNS_REMEMBERED) * shape.n_layers * study.layout.n_positions * shape.d_model
        self._kept: list[Trial] | None = None
        if sample.n * per_episode <= _KEPT_NUMBERS:
            self._kept = study.workers.map(self._trial, sample)

    def __iter__(self) -> Iterator[Trial]:
        return map(self._trial, self.sample) if self._kept is None else iter(self._kept)

    def map(self, work: Callable[[Trial], Outcome]) -> list[Outcome]:
        if self._kept is None:
            return list(self._study.workers.stream(lambda chunk: work(self._trial(chunk)), self.sample))
        return self._study.workers.map(work, self._kept)

    def endless(self) -> Iterator[Trial]:
        return (trial for pool in cycle([self]) for trial in pool)

    @cached_property
    def baselines(self) -> Float[Tensor, " episode"]:
        return torch.cat(self.map(lambda trial: trial.baseline.mean(1)))

    @property
    def baseline(self) -> float:
        return float(self.baselines.mean())

    @cached_property
    def negligible(self) -> float:
        """A mean distance that can't be told from none."""
        predictions = torch.cat([trial.whole for trial in self])
        spread = self._study.output.distance(best_constant(predictions), predictions).mean()
        return NEGLIGIBLE + NEGLIGIBLE_SHARE * float(spread)

    @torch.no_grad()
    def missed(self, kept: Kept) -> Float[Tensor, " episode"]:
        return torch.cat(self.map(lambda trial: trial.missed(kept).mean(1)))

    def loss(self, kept: Kept) -> float:
        """1 less the faithfulness."""
        return float(self.missed(kept).mean()) / max(self.baseline, NEGLIGIBLE)

    @torch.no_grad()
    def clearly_misses(self, kept: Kept, allowed_loss: float) -> bool:
        """Whether the first chunk alone rules the circuit out, which saves running the rest."""
        trial = next(iter(self))
        return len(trial) >= 8 and float(trial.missed(kept).mean(1).median()) > 2 * allowed_loss * self.baseline + 1e-9

    def _trial(self, chunk: Chunk) -> Trial:
        return Trial(self._study, self._wiring, chunk)
