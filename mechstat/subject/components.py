"""Parts of a model to intervene on: as users name them, and resolved to a slice of one activation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from jaxtyping import Bool
from torch import Tensor

from mechstat.core.errors import choose, require
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject
from mechstat.transformer.embeddings import Layout

Positions = int | str | slice | Sequence[int]


@dataclass(frozen=True)
class Component:
    """A part of a model, as in `Component("head", layer=0, head=2)` or `Component("mlp_out", 1)`.

    Args:
        site: "head" (its `hook_z`) or a TransformerLens short name, such as "resid_pre", "v" or "pattern".
        head: One head, or by default all of the layer's.
        positions: A position, several, or a named group such as "context" or "query". By default, all.
    """

    site: str
    layer: int
    head: int | None = None
    positions: Positions | None = None

    def __str__(self) -> str:
        name = f"L{self.layer}" + ("" if self.head is None else f"H{self.head}")
        name += "" if self.site == "head" and self.head is not None else f" {self.site}"
        return name + ("" if self.positions is None else f" at {self.positions}")


@dataclass(frozen=True)
class Unit:
    """A slice of one activation."""

    site: Site
    head: int | None = None
    positions: tuple[int, ...] | None = None

    def mask(self, activation: Tensor) -> Bool[Tensor, "..."]:
        """True inside the slice. Broadcasts against the activation."""
        mask = torch.ones([1] * activation.ndim, dtype=torch.bool, device=activation.device)
        heads = None if self.head is None else (self.head,)
        for axis, chosen in ((self.site.position_axis, self.positions), (self.site.head_axis, heads)):
            if axis is not None and chosen is not None:
                along = torch.zeros(activation.shape[axis], dtype=torch.bool, device=activation.device)
                along[list(chosen)] = True
                mask = mask & along.view([-1 if i == axis else 1 for i in range(activation.ndim)])
        return mask


def splice(activation: Tensor, replacement: Tensor, units: Iterable[Unit]) -> Tensor:
    for unit in units:
        activation = torch.where(unit.mask(activation), replacement, activation)
    return activation


def site_kind(model: Subject, name: str) -> str:
    kind = choose("site", name, ["head", *model.site_kinds()])
    return "z" if kind == "head" else kind


def resolve(component: Component, model: Subject, layout: Layout) -> Unit:
    require(isinstance(component, Component), f"Expected a mechstat.Component, not {component!r}.")
    site = Site(site_kind(model, component.site), _index("layer", component.layer, model.cfg.n_layers))
    require(component.head is None or site.head_axis, f"The site {component.site!r} has no heads to choose.")
    head = None if component.head is None else _index("head", component.head, model.cfg.n_heads)
    return Unit(site, head, None if component.positions is None else resolve_positions(component.positions, layout))


def resolve_positions(positions: Positions, layout: Layout) -> tuple[int, ...]:
    if isinstance(positions, str):
        return tuple(layout.groups[choose("group of positions", positions, layout.groups)])
    if isinstance(positions, slice):
        positions = range(layout.n_positions)[positions]
    listed = list(positions) if isinstance(positions, Iterable) else [positions]
    require(listed, "The list of positions is empty.")
    return tuple(_index("position", position, layout.n_positions) for position in listed)


def _index(what: str, value: int, count: int) -> int:
    valid = isinstance(value, Integral) and not isinstance(value, bool) and -count <= value < count
    require(valid, f"There is no {what} {value!r}: this model has {what}s 0 to {count - 1} here.")
    return int(value) % count
