"""Swapping a subspace between episodes, and learning it by distributed alignment search (Geiger et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.spaces import Space
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.outputs import Output, Prediction
from mechstat.core.randomness import rng_for
from mechstat.stats.fitting import Adam, minimise, whitening
from mechstat.subject.edits import Edits, Region, confined
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

Basis = Float[Tensor, "feature rank"]

_LEARNING_RATE = 0.03


@dataclass(frozen=True, eq=False)
class Subspace:
    model: Subject = field(repr=False)
    space: Space
    positions: tuple[int, ...] = field(repr=False)
    n_positions: int = field(repr=False)
    #: Orthonormal columns. None is the whole space.
    basis: Basis | None = field(repr=False)

    def swap(self, donated: Mapping[Site, Tensor]) -> Edits:
        """The edit that takes this subspace from another run's activations."""
        space = self.space

        def edit(activation: Tensor) -> Tensor:
            own, new = space.vectors(activation), space.vectors(donated[space.site])
            if self.basis is not None:
                basis = self.basis.to(own)
                new = own + (new - own) @ basis @ basis.T
            return space.with_vectors(activation, new)

        return confined({space.site: edit}, [Region(space.site, None, self.positions)])

    def predict(self, base: Episodes, source: Episodes) -> Prediction:
        """The model's prediction on `base`, with this subspace taken from `source`."""
        return self.model.in_chunks(self._swapped, base, source)

    def _swapped(self, base: Episodes, source: Episodes) -> Prediction:
        require(
            self.model.layout(base).n_positions == self.model.layout(source).n_positions == self.n_positions,
            f"This subspace is swapped at places among {self.n_positions} positions. Use episodes of that length.",
        )
        donated = self.model.capture(source, [self.space.site], trim=True).activations
        return self.model.run(base, self.swap(donated), trim=True)


class Batch(NamedTuple):
    base: Reruns
    donated: dict[Site, Tensor]
    #: The exact algorithm's answer with the variable swapped.
    swapped: Prediction

    def output(self, subspace: Subspace) -> Prediction:
        return self.base.edited(subspace.swap(self.donated)).cpu().double()


def random_basis(seed: int, index: int, width: int, rank: int) -> Basis:
    gaussian = rng_for(seed, "subspace", index).standard_normal((width, rank))
    return torch.linalg.qr(torch.from_numpy(gaussian)).Q.float()


def learn(output: Output, batches: Sequence[Batch], start: Subspace, steps: int) -> Subspace:
    """The better of two searches. Plain descent misses a quiet variable beside loud ones, and whitened the reverse."""
    assert start.basis is not None
    origin = start.basis.to(start.model.device)

    def loss(subspace: Subspace, batch: Batch) -> Tensor:
        answered = ~batch.swapped.isnan().any(-1)
        return output.distance(batch.swapped[answered][None], batch.output(subspace)[answered][None]).mean()

    def search(stretch: Float[Tensor, "feature feature"]) -> Subspace:
        def spanned_by(span: Basis) -> Subspace:
            return replace(start, basis=torch.linalg.qr(stretch @ span).Q)

        in_turn = cycle(batches)
        span = minimise(lambda span: loss(spanned_by(span), next(in_turn)), origin, Adam(steps, _LEARNING_RATE))
        return spanned_by(span)

    found = [search(stretch.to(origin)) for stretch in (torch.eye(len(origin)), _whitener(batches, start))]
    return min(found, key=lambda subspace: sum(float(loss(subspace, batch)) for batch in batches))


def _whitener(batches: Sequence[Batch], subspace: Subspace) -> Float[Tensor, "feature feature"]:
    """Evens out the directions in which base and source differ."""
    space, moments = subspace.space, []
    for batch in batches:
        change = space.vectors(batch.donated[space.site] - batch.base.activations[space.site])
        rows = change[:, list(subspace.positions)].flatten(0, 1)
        moments.append(rows.T @ rows)
    directions, factors = whitening(torch.stack(moments).sum(0), damping=0.01)
    whitener = directions * factors @ directions.T
    return whitener / whitener.norm(dim=0).mean()
