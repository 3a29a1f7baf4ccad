"""Finding a module's readout by trying it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechstat.adapters.hooked.readout import NoReadout, Readout
from mechstat.adapters.hooked.trials import Trials, agree
from mechstat.core.errors import require
from mechstat.core.hooks import has_own_hooks
from mechstat.core.outputs import Prediction
from mechstat.transformer.layers import soft_capped

_STRETCH, _FAR = 100, 1e9


_NOT_BY_POSITION = NoReadout(
    "This model's output is not its last layers applied to the stream at each answer's own position, so a stream "
    "can't be read as a prediction."
)
_NOT_AFFINE = NoReadout(
    "After its last submodule, this model's code clamps or bends its output, and not as the soft cap c * tanh(x / c) "
    "does, so a stream can't be read as a prediction. It can if that step is a submodule, such as an nn.Hardtanh."
)


@torch.no_grad()
def find_readout(trials: Trials) -> Readout | NoReadout:
    """The predictions as such a function of the stream at their own positions, or why they are none.

    The layers are those that run after the last block. What the module's code does to their output (picking
    columns, a sign, a tied embedding) shows in a gradient. The whole is then checked against the module.
    """
    layers = _layers_after_the_blocks(trials)
    last_layer = layers[-1] if layers else None
    at_zero, *stretched = (_with_last_scaled(trials, last_layer, factor) for factor in (0, _STRETCH, -_STRETCH))
    is_squashed = all(((each >= 0) & (each <= 1)).all() for each in stretched) and not agree(stretched[0], stretched[1])
    require(
        not is_squashed and not isinstance(last_layer, nn.Sigmoid | nn.Softmax),
        "This module ends by making probabilities, and the analyses read logits. Leave out its sigmoid or softmax.",
    )
    # A clamp or a soft cap may not show at the probe's own sizes.
    change = _STRETCH * (trials.prediction - at_zero)
    is_affine = agree(torch.stack(stretched), torch.stack([at_zero + change, at_zero - change]), tolerance=1e-3)
    cap = None if is_affine else _soft_cap(trials, last_layer, at_zero)
    if not is_affine and cap is None:
        return _NOT_AFFINE
    slope = _slope(trials, last_layer, cap)
    if slope is None:
        return _NOT_BY_POSITION
    bias = slope.new_zeros(slope.shape[1])
    if layers and type(last := layers[-1]) is nn.Linear and not has_own_hooks(last):
        # A language model's other logits are then never computed.
        bias = bias if last.bias is None else last.bias @ slope
        layers, slope = layers[:-1], last.weight.T @ slope
    stream = trials.runner.stream(trials.probe, trials.runner.last, {})[:, trials.rows]
    linear = Readout(trials.runner.module, layers, slope, slope.new_zeros(slope.shape[1]))
    try:
        reading = linear(stream)
    except (RuntimeError, TypeError, ValueError):  # the layers weren't applied one after the other
        return _NOT_BY_POSITION
    if reading.shape != trials.prediction.shape:
        return _NOT_BY_POSITION
    if cap is None:
        readout = replace(linear, b_U=(trials.prediction - reading).mean((0, 1)))
        return readout if _matches(reading, trials.prediction) else _NOT_BY_POSITION
    # The cap may have flattened the probe's own outputs, so the offset is read where the last layer puts out zeros.
    offset = _uncapped(at_zero, cap).mean((0, 1)) + bias
    readout = replace(linear, b_U=offset, cap=cap)
    return readout if agree(readout(stream), trials.prediction) else _NOT_BY_POSITION


def _soft_cap(trials: Trials, last_layer: nn.Module | None, at_zero: Prediction) -> float | None:
    """c, if the predictions are c tanh(x / c) of some x that is affine in what the last layer puts out."""
    cap = float(_with_last_scaled(trials, last_layer, _FAR).abs().max())
    # At this stretch the largest change is a small share of the cap, unless the cap has already flattened it.
    small = 0.1 * min(1.0, cap / max(float((trials.prediction - at_zero).abs().max()), 1e-30))
    start = _uncapped(at_zero, cap)
    change = _uncapped(_with_last_scaled(trials, last_layer, small), cap) - start
    for factor in (1, 10, -10, _STRETCH, -_STRETCH):
        expected = soft_capped(start + factor / small * change, cap)
        if not agree(expected, _with_last_scaled(trials, last_layer, factor), tolerance=1e-3):
            return None
    return cap


def _uncapped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * (logits / cap).atanh()


def _with_last_scaled(trials: Trials, last_layer: nn.Module | None, factor: float) -> Prediction:
    """With what the last layer puts out, or the last stream if there is no such layer, so many times as large."""
    if last_layer is None:
        return trials.predict({trials.runner.last: lambda stream: factor * stream})
    with last_layer.register_forward_hook(lambda _, __, out: factor * out if isinstance(out, Tensor) else out):
        return trials.predict({})


def _matches(reading: Prediction, prediction: Prediction) -> bool:
    """But for an offset. The error is set against the variation too, which may be small beside that offset."""
    error, variation = prediction - reading, prediction - prediction.mean((0, 1))
    error = (error - error.mean((0, 1))).abs().max()
    return bool(error <= 1e-4 * variation.abs().max() + 1e-5 * prediction.abs().max())


def _layers_after_the_blocks(trials: Trials) -> list[nn.Module]:
    called: list[nn.Module] = []

    def start_afresh(stream: Tensor) -> Tensor:
        called.clear()
        return stream

    with ExitStack() as stack:
        for module in trials.runner.module.modules():
            if not list(module.children()) and not isinstance(module, nn.Dropout | nn.Identity):
                stack.callback(module.register_forward_pre_hook(lambda layer, _: called.append(layer)).remove)
        trials.predict({trials.runner.last: start_afresh})
    return called


@torch.enable_grad()
def _slope(trials: Trials, last_layer: nn.Module | None, cap: float | None) -> Float[Tensor, "feature out"] | None:
    """Of one prediction before any cap, on what the last layer puts out, or else on the last stream."""
    leaves: list[Tensor] = []

    def cut(activation: Any) -> Any:
        if not isinstance(activation, Tensor):
            return activation
        # Near zero, a cap loses no precision.
        leaves.append((activation if cap is None else 0 * activation).detach().requires_grad_())
        return leaves[-1].clone()

    with ExitStack() as stack:
        if last_layer is not None:
            stack.callback(last_layer.register_forward_hook(lambda layer, _, output: cut(output)).remove)
        prediction = _uncapped(trials.predict({trials.runner.last: cut})[0, -1], cap)
    if not prediction.requires_grad:
        return None
    slopes = [
        torch.autograd.grad(each, leaves[-1], retain_graph=True, materialize_grads=True)[0] for each in prediction
    ]
    return torch.stack([slope.reshape(-1, slope.shape[-1]).sum(0) for slope in slopes], 1)
