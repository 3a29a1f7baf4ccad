"""Edits: the changes that one run makes to its activations."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from mechstat.core.outputs import Prediction
from mechstat.subject.sites import Site

#: Takes an activation and returns what goes on in its place. It must not change its argument.
Edit = Callable[[Tensor], Tensor]
Edits = Mapping[Site, Edit]
#: A model with its inputs chosen, ready to run under any edits.
Run = Callable[[Edits], Prediction]


@dataclass(frozen=True, eq=False)
class Constant:
    """An edit that ignores the activation, so that a run needn't compute it."""

    value: Tensor

    def __call__(self, activation: Tensor) -> Tensor:
        return self.value.expand_as(activation)


def constants(values: Mapping[Site, Tensor]) -> dict[Site, Edit]:
    return {site: Constant(value) for site, value in values.items()}


@dataclass(frozen=True)
class Region:
    """Some heads and positions of one site. None means all."""

    site: Site
    heads: tuple[int, ...] | None = None
    positions: tuple[int, ...] | None = None

    @classmethod
    def of_head(cls, site: Site, head: int | None, positions: tuple[int, ...] | None = None) -> "Region":
        return cls(site, None if head is None else (head,), positions)

    def mask(self, activation: Tensor) -> Bool[Tensor, "..."]:
        """True inside the region. Broadcasts against the activation."""
        mask = torch.ones([1] * activation.ndim, dtype=torch.bool, device=activation.device)
        for axis, chosen in ((self.site.position_axis, self.positions), (self.site.head_axis, self.heads)):
            if axis is not None and chosen is not None:
                along = torch.zeros(activation.shape[axis], dtype=torch.bool, device=activation.device)
                along[list(chosen)] = True
                mask = mask & along.view([-1 if i == axis else 1 for i in range(activation.ndim)])
        return mask


def confined(edits: Edits, regions: Sequence[Region]) -> dict[Site, Edit]:
    """The edits, each acting only inside the regions at its site."""

    def apply(site: Site, activation: Tensor) -> Tensor:
        edited = edits[site](activation)
        for region in regions:
            if region.site == site:
                activation = torch.where(region.mask(activation), edited, activation)
        return activation

    return {region.site: partial(apply, region.site) for region in regions}


class Capture(NamedTuple):
    prediction: Prediction
    activations: dict[Site, Tensor]


def capture(run: Run, sites: Iterable[Site], copy: bool) -> Capture:
    """`copy` is for a run in which something further on, such as a user's hook, may overwrite an activation."""
    activations: dict[Site, Tensor] = {}

    def record(site: Site, activation: Tensor) -> Tensor:
        activations[site] = activation.detach().clone() if copy else activation.detach()
        return activation

    prediction = run({site: partial(record, site) for site in sites})
    return Capture(prediction, activations)


class _Finished(Exception):
    """Leaves a run that has nothing more to give."""


def capture_and_stop(run: Run, sites: Collection[Site]) -> dict[Site, Tensor]:
    """The run ends at the last of the sites. Nothing in it may overwrite an activation."""
    activations: dict[Site, Tensor] = {}

    def record(site: Site, activation: Tensor) -> Tensor:
        activations[site] = activation.detach()
        if len(activations) == len(sites):
            raise _Finished
        return activation

    with suppress(_Finished):
        run({site: partial(record, site) for site in sites})
    return activations
