"""Rotary positions (Su et al., 2021): queries and keys are turned, so that their product depends on their distance."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechstat.transformer.config import Architecture

Heads = Float[Tensor, "episode position head d_head"]


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head's coordinates turns by the angle position / base^(2i / dim)."""

    #: How many of a head's first coordinates are turned.
    dim: int
    base: float
    #: Whether pair i is the coordinates (2i, 2i + 1), and not (i, i + dim / 2).
    adjacent_pairs: bool

    @classmethod
    def of(cls, architecture: Architecture) -> Self | None:
        if architecture.positional_embedding_type != "rotary":
            return None
        return cls(architecture.rotary_width, architecture.rotary_base, architecture.rotary_adjacent_pairs)

    def angles(self, positions: Int[Tensor, " position"], dtype: torch.dtype) -> Float[Tensor, "position pair"]:
        exponents = torch.arange(0, self.dim, 2, dtype=dtype, device=positions.device) / self.dim
        return positions[:, None] * self.base**-exponents

    def __call__(self, x: Heads, positions: Int[Tensor, " position"] | None = None) -> Heads:
        """By default the positions are 0, 1, 2 and so on."""
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        # In less than float32, neighbouring positions would soon share an angle.
        angles = self.angles(positions, torch.promote_types(x.dtype, torch.float32))[:, None]
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        paired, rest = x[..., : self.dim], x[..., self.dim :]
        a, b = (paired[..., 0::2], paired[..., 1::2]) if self.adjacent_pairs else paired.chunk(2, -1)
        # Flattening along this axis puts each pair back where it was taken from.
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if self.adjacent_pairs else -2)
        return torch.cat([turned.flatten(-2), rest], -1)
