"""Muon (Jordan et al., 2024) on per-head weights. `torch.optim.Muon` takes only 2-D ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

# The quintic that Jordan et al. tuned to pull all singular values near 1 in five iterations.
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The size of a typical Adam update, so that one learning rate serves both optimisers.
_UPDATE_RMS = 0.2

Matrices = Float[Tensor, "matrix row column"]


class Muon(torch.optim.Optimizer):
    """Each group is one matrix: its parameters side by side, with `stream_axis` the axis of size d_model."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float, momentum: float, bf16: bool
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.momentum, self.bf16 = momentum, bf16

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        by_shape = defaultdict(list)
        for group in self.param_groups:
            parts = [self._nesterov(weight).movedim(group["stream_axis"], 0) for weight in group["params"]]
            matrix = torch.cat([part.flatten(1) for part in parts], 1)
            by_shape[matrix.shape].append((group, matrix))
        for shape, pairs in by_shape.items():
            updates = orthogonalise([matrix for _, matrix in pairs], self.bf16) * (_UPDATE_RMS * max(shape) ** 0.5)
            for (group, _), update in zip(pairs, updates, strict=True):
                widths = [weight.numel() // len(update) for weight in group["params"]]
                for weight, part in zip(group["params"], update.split(widths, 1), strict=True):
                    view = weight.movedim(group["stream_axis"], 0)
                    view.mul_(1 - group["lr"] * group["weight_decay"]).sub_(part.reshape(view.shape), alpha=group["lr"])

    def _nesterov(self, weight: Tensor) -> Tensor:
        assert weight.grad is not None
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        average = self.state[weight]["momentum"].lerp_(weight.grad, 1 - self.momentum)
        return weight.grad.lerp(average, self.momentum)


def orthogonalise(matrices: Sequence[Float[Tensor, "row column"]], bf16: bool = False) -> Matrices:
    """Newton-Schulz iteration towards U V^T, for matrices of one shape."""
    tall = matrices[0].shape[0] > matrices[0].shape[1]
    x = rearrange(list(matrices), "m r c -> m c r" if tall else "m r c -> m r c")
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if bf16:
        # The plain iteration corrects its own rounding, and that on the Gram matrix piles it up.
        x = _iterate(x.bfloat16()).to(x.dtype)
    else:
        x = _iterate_on_gram(x) if x.shape[2] >= 2 * x.shape[1] else _iterate(x)
    return x.mT if tall else x


def _iterate(x: Matrices) -> Matrices:
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Matrices) -> Matrices:
    """The same for a wide x. Each iteration multiplies it by a polynomial in x xᵀ, so only that need be tracked."""
    a, b, c = _QUINTIC
    gram, factors = x @ x.mT, []
    for iteration in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return reduce(torch.matmul, reversed(factors)) @ x
