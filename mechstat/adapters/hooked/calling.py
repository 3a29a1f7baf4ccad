"""Calling someone's module, and reading predictions from what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from mechstat.adapters.temporary import evaluating, without_nested_tensors
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.outputs import Prediction
from mechstat.subject.layout import ALL_ROWS, Rows, picked

#: From episodes to what a module is called with: a tensor, a tuple of arguments or a dict of keywords.
InputsFunction = Callable[[Episodes], Any]


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: Episodes and positions.
    shape: tuple[int, int]


#: Token ids stand bare.
Inputs = Arguments | Tensor


def call(module: nn.Module, inputs: Inputs) -> Tensor:
    """The module's main output, with dropout off."""
    args, kwargs = _for_tokens(module, inputs) if isinstance(inputs, Tensor) else (inputs.args, inputs.kwargs)
    # Copies, since one input serves many runs and a module may write on it.
    copies = [_copy(value) for value in args], {name: _copy(value) for name, value in kwargs.items()}
    with evaluating(module), without_nested_tensors(module):
        returned = module(*copies[0], **copies[1])
    output = first_tensor(returned.get("logits") if isinstance(returned, Mapping) else returned)
    if output is None:
        raise MechstatError(
            f"{type(module).__name__} returns a {type(returned).__name__}. Its predictions must be a tensor, the first "
            "in a tuple, or under the key 'logits'. A Hugging Face model needs its head: use AutoModelForCausalLM."
        )
    return output


def first_tensor(value: Any) -> Tensor | None:
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, Tensor) else None


def _for_tokens(module: nn.Module, ids: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters, ids = inspect.signature(module.forward).parameters, ids.to(next(module.parameters()).device)
    # Without targets, nanoGPT gives only the last position's logits.
    extras = {"targets": ids.new_zeros(ids.shape), "use_cache": False}
    return (ids.contiguous(),), {name: value for name, value in extras.items() if name in parameters}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class Reading:
    """Where the predictions are in a module's output."""

    positions_first: bool
    #: The positions that the output is for, if not for all.
    only_at: list[int] | None
    #: Which of the numbers at a position make up a prediction. With `contrast`, it is the second less the first.
    columns: Rows = field(default_factory=lambda: ALL_ROWS)
    contrast: bool = False
    #: Log-probabilities are centred, which makes them linear in the stream again.
    centred: bool = False

    @classmethod
    def of(cls, output: Tensor, shape: Sequence[int], answers: list[int] | None, width: int) -> "Reading":
        """From a probe whose count of episodes is no other axis's. `answers` is None if all positions may be read."""
        reading = cls._placed(output, shape, answers, width)
        whole = reading.whole(output, shape[0]).float()
        return replace(reading, centred=whole.shape[-1] > 1 and bool((whole.logsumexp(-1).abs() < 1e-5).all()))

    @classmethod
    def _placed(cls, output: Tensor, shape: Sequence[int], answers: list[int] | None, width: int) -> "Reading":
        (n_episodes, n_positions), leading = shape, tuple(output.shape[:2])
        is_one_answer = answers is not None and len(answers) == 1
        if is_one_answer and output.shape in ((n_episodes,), (n_episodes, width)):
            return cls(False, answers)
        for count, only_at in ((n_positions, None), *([(len(answers), answers)] if answers else [])):
            if output.ndim <= 3 and leading in ((n_episodes, count), (count, n_episodes)):
                return cls(leading != (n_episodes, count), only_at)
        if is_one_answer and output.ndim == 2 and len(output) == n_episodes:
            return cls(False, answers)
        raise MechstatError(
            f"On {n_episodes} episodes of {n_positions} positions, the module returns shape {list(output.shape)}. "
            "It must be [episode, position, out], or "
            + ("[episode, query, out]." if answers else "else say where it answers with answers=.")
        )

    def whole(self, output: Tensor, n_episodes: int) -> Float[Tensor, "episode position out"]:
        output = output.transpose(0, 1) if self.positions_first else output
        return output.reshape(n_episodes, len(self.only_at) if self.only_at else output.shape[1], -1)

    def __call__(self, output: Tensor, shape: Sequence[int], rows: Rows) -> Prediction:
        """NaN at any of the rows that the module gives no output for."""
        require(output.is_floating_point(), f"The module must return logits or means, not {output.dtype}.")
        chosen = self.whole(output, shape[0])[..., self.columns]
        if self.only_at is not None:
            chosen = F.pad(chosen, (0, 0, 0, 1), value=math.nan)
            places = {position: index for index, position in enumerate(self.only_at)}
            rows = [places.get(position, -1) for position in picked(range(shape[1]), rows)]
        chosen = chosen[:, rows]
        if self.centred:
            chosen = chosen - chosen.mean(-1, keepdim=True)
        return chosen.diff(dim=-1) if self.contrast else chosen
