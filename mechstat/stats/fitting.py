"""Minimising a differentiable loss. Every iterative fit goes through `minimise`, and differs only in its minimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.optimize
import torch
from jaxtyping import Float
from torch import Tensor

Loss = Callable[[Tensor], Tensor]
#: Sets the parameters' gradient, and returns the loss.
_Evaluate = Callable[[], Tensor]

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Minimiser(Protocol):
    def improve(self, parameters: Tensor, evaluate: _Evaluate) -> None: ...


@torch.enable_grad()
def minimise(loss: Loss, start: Tensor, minimiser: Minimiser) -> Tensor:
    parameters = start.detach().clone().requires_grad_()

    def evaluate() -> Tensor:
        value = loss(parameters)
        # Not backward(), which would leave gradients on a model's weights.
        (gradient,) = torch.autograd.grad(value, parameters)
        parameters.grad = gradient.contiguous()
        return value.detach()

    minimiser.improve(parameters, evaluate)
    return parameters.detach()


@dataclass(frozen=True)
class Adam:
    """For a loss that takes another batch at each call. The rate falls linearly to zero."""

    steps: int
    rate: float

    def improve(self, parameters: Tensor, evaluate: _Evaluate) -> None:
        # The first use of any optimiser of torch's imports its compiler, which takes longer than most of these fits.
        mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
        for step in range(1, self.steps + 1):
            evaluate()
            assert parameters.grad is not None
            mean.lerp_(parameters.grad, 1 - _BETAS[0])
            square.lerp_(parameters.grad.square(), 1 - _BETAS[1])
            direction = mean / (1 - _BETAS[0] ** step) / ((square / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON)
            parameters.data -= self.rate * (1 - (step - 1) / self.steps) * direction


@dataclass(frozen=True)
class Lbfgs:
    """For many parameters, on any device."""

    iterations: int

    def improve(self, parameters: Tensor, evaluate: _Evaluate) -> None:
        optimiser = torch.optim.LBFGS(
            [parameters], max_iter=self.iterations, history_size=20, line_search_fn="strong_wolfe"
        )
        optimiser.step(evaluate)


@dataclass(frozen=True)
class Bounded:
    """For a short vector of parameters that each stay between two limits. It runs to convergence."""

    low: float
    high: float

    def improve(self, parameters: Tensor, evaluate: _Evaluate) -> None:
        def at(values: np.ndarray) -> tuple[float, np.ndarray]:
            parameters.data = torch.tensor(values)
            value = evaluate()
            assert parameters.grad is not None
            return value.item(), parameters.grad.numpy()

        bounds = [(self.low, self.high)] * len(parameters)
        found = scipy.optimize.minimize(at, parameters.detach().numpy(), jac=True, bounds=bounds, tol=1e-10)
        parameters.data = torch.tensor(found.x)


def whitening(
    second_moments: Float[Tensor, "feature feature"], damping: float
) -> tuple[Float[Tensor, "feature direction"], Float[Tensor, " direction"]]:
    """The principal directions, and the factor that brings each to unit size.

    `damping`, a share of the mean variance, keeps the quietest directions from being blown up.
    """
    variances, directions = torch.linalg.eigh(second_moments.cpu().double())
    return directions, (variances.clamp_min(0) + damping * variances.mean() + 1e-12).rsqrt()
