"""A few GELU neurons that compute one number from a few others."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechstat.core.processor import flushing_denormals
from mechstat.stats.fitting import Lbfgs, minimise

Inputs = Float[Tensor, "row input"]
Targets = Float[Tensor, " row"]
#: A row for each input, and a last one for the bias.
Incoming = Float[Tensor, "input+1 neuron"]

# The error of a product grows as the square of this, and float32's rounding as its inverse.
_SMALL = 0.01
#: A fit stops when it leaves this share of the variance, or has this many neurons for each input up to four.
_TOLERANCE, _NEURONS_PER_INPUT = 1e-6, 32
_CANDIDATES_PER_NEURON = 4
# Weights that cancel in float64 would not in float32, so a little ridge keeps them small.
_RIDGE = 1e-10
#: A fit that leaves more than this share is made again with twice the neurons, which gradient steps then turn.
_POOR, _ITERATIONS = 1e-3, 100


class Neurons(NamedTuple):
    """gelu([inputs, 1] @ incoming) @ outgoing + constant."""

    incoming: Incoming
    outgoing: Float[Tensor, " neuron"]
    constant: float = 0.0


def product(inputs: Float[Tensor, "row 2"]) -> Neurons:
    """It needs no fit, and holds far outside the sample: for small z, gelu(z) + gelu(-z) is z² √(2/π)."""
    scales = _SMALL / inputs.abs().amax(0).clamp_min(1e-6)
    signs = inputs.new_tensor([[1, -1, 1, -1], [1, -1, -1, 1]])
    outgoing = signs.prod(0) * math.sqrt(math.pi / 2) / (4 * scales.prod())
    return Neurons(F.pad(scales[:, None] * signs, (0, 0, 0, 1)), outgoing)


def fitted(inputs: Inputs, targets: Targets, rng: np.random.Generator) -> Neurons:
    """Neurons are chosen one by one from random candidates, and their outgoing weights by least squares."""
    whitening = _whitening(inputs)
    points = F.pad(inputs, (0, 1), value=1) @ whitening
    n_inputs, variance = points.shape[1] - 1, float(targets.var())
    if not n_inputs or variance <= 1e-20 * float(targets.square().mean()):
        return Neurons(whitening[:, :0], targets[:0], float(targets.mean()))
    most = _NEURONS_PER_INPUT * min(n_inputs, 4)
    neurons, error = _read_out(points, targets, _drawn(points, targets, most, rng))
    if error > _POOR * variance:
        incoming = _turned(points, targets, _drawn(points, targets, 2 * most, rng))
        retried, new_error = _read_out(points, targets, incoming)
        neurons = retried if new_error < error else neurons
    return neurons._replace(incoming=whitening @ neurons.incoming)


def _whitening(inputs: Inputs) -> Float[Tensor, "input+1 direction+1"]:
    """From [inputs, 1] to [uncorrelated coordinates of unit size, 1]. Directions that never vary are dropped."""
    mean, spread = inputs.mean(0), inputs.std(0)
    scales = (1 / spread).where(spread > 1e-9 * mean.abs(), 0)
    standard = (inputs - mean) * scales
    variances, directions = torch.linalg.eigh(standard.T @ standard / len(inputs))
    varying = variances > 1e-8
    matrix = scales[:, None] * directions[:, varying] * variances[varying].rsqrt()
    return torch.cat([F.pad(matrix, (0, 1)), F.pad(-mean @ matrix, (0, 1), value=1)[None]])


def _drawn(points: Inputs, targets: Targets, most: int, rng: np.random.Generator) -> Incoming:
    candidates = _candidates(points, targets, _CANDIDATES_PER_NEURON * most, rng)
    return candidates[:, _chosen(F.gelu(points @ candidates), targets, most)]


def _candidates(points: Inputs, targets: Targets, count: int, rng: np.random.Generator) -> Incoming:
    """Each bends between two of the rows, and more often where the target is steep (after Bolager et al., 2023)."""
    first, second = torch.from_numpy(rng.integers(0, len(points), (2, 32 * count)))
    gaps = points[second] - points[first]
    # Two rows that nearly meet would give a neuron too sharp for float32.
    lengths = gaps.norm(dim=1).clamp_min(1e-3)
    slopes = (targets[second] - targets[first]).abs() / lengths
    chances = slopes.sqrt() + 0.1 * slopes.sqrt().mean() + 1e-30
    drawn = torch.from_numpy(rng.choice(len(chances), count, replace=False, p=(chances / chances.sum()).numpy()))
    sharpness = torch.from_numpy(np.exp(rng.uniform(math.log(0.5), math.log(8), count)))
    incoming = gaps[drawn] * (sharpness / lengths[drawn] ** 2)[:, None]
    incoming[:, -1] = -(incoming * points[first[drawn]]).sum(1)
    return incoming.T


def _moments(hidden: Float[Tensor, "row neuron"], targets: Targets) -> tuple[Tensor, Tensor]:
    """The two sides of the normal equations, about the means."""
    centred = hidden - hidden.mean(0)
    ridge = _RIDGE * hidden.square().mean(0) + 1e-30
    return centred.T @ centred / len(hidden) + ridge.diag(), targets @ centred / len(hidden)


def _chosen(hidden: Float[Tensor, "row candidate"], targets: Targets, most: int) -> Int[Tensor, " neuron"]:
    """Forward selection: each is the one that lowers the error most, given those before it."""
    gram, cross = _moments(hidden, targets)
    variance = left = float(targets.var(correction=0))
    chosen: list[int] = []
    while len(chosen) < most and left > _TOLERANCE * variance:
        gains = cross.square() / gram.diagonal()
        gains[chosen] = -1
        best = int(gains.nan_to_num(-1, -1).argmax())
        along = gram[:, best] / gram[best, best]
        gram.addr_(along, gram[best].clone(), alpha=-1)
        cross = cross - along * cross[best]
        left -= float(gains[best])
        chosen.append(best)
    return torch.tensor(chosen)


def _read_out(points: Inputs, targets: Targets, incoming: Incoming) -> tuple[Neurons, float]:
    """The best outgoing weights, and their mean squared error."""
    hidden = F.gelu(points @ incoming)
    outgoing = torch.linalg.solve(*_moments(hidden, targets))
    residuals = targets - hidden @ outgoing
    return Neurons(incoming, outgoing, float(residuals.mean())), float(residuals.var())


def _turned(points: Inputs, targets: Targets, incoming: Incoming) -> Incoming:
    """The outgoing weights are solved for at each step, which makes the rest far easier (variable projection)."""
    points, targets = points.float(), ((targets - targets.mean()) / targets.std()).float()

    def loss(weights: Incoming) -> Tensor:
        hidden = F.gelu(points @ weights)
        gram, cross = (each.double() for each in _moments(hidden.detach(), targets))
        # This ridge stands above float32's rounding of the moments.
        outgoing = torch.linalg.solve(gram + 1e-5 * gram.diagonal().diag(), cross).float()
        return (targets - hidden @ outgoing).var().log()

    with flushing_denormals():
        return minimise(loss, incoming.float().contiguous(), Lbfgs(_ITERATIONS)).double()
