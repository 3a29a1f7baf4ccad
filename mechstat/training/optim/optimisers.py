"""Which weights train, under which optimiser, and the optimisers' state as plain tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mechstat.core.errors import require, unknown
from mechstat.training.optim.muon import Muon
from mechstat.training.optim.schedule import schedule
from mechstat.training.recipe import Training
from mechstat.transformer.model import Model

# A block's matrices as Muon sees them, and the axis of each that meets the residual stream.
_MATRICES = {
    ("attn.W_Q", "attn.W_K", "attn.W_V", "attn._W_K", "attn._W_V"): 1,
    ("attn.W_O",): 2,
    ("mlp.W_in",): 0,
    ("mlp.W_gate",): 0,
    ("mlp.W_out",): 1,
}


class Optimisers:
    def __init__(self, model: Model, training: Training, bf16: bool) -> None:
        self.training = training
        self.weights = _freeze(model, training.frozen)
        remaining = dict(self.weights)
        matrices = []
        if training.optimizer == "muon":
            for layer in range(model.cfg.n_layers):
                for names, stream_axis in _MATRICES.items():
                    keys = [f"blocks.{layer}.{name}" for name in names]
                    if parts := [remaining.pop(key) for key in keys if key in remaining]:
                        matrices.append({"params": parts, "stream_axis": stream_axis})
        shared: dict[str, Any] = {"lr": training.lr, "weight_decay": training.weight_decay}
        self.members: list[torch.optim.Optimizer] = []
        if training.optimizer == "sgd":
            self.members.append(torch.optim.SGD(remaining.values(), momentum=training.momentum, **shared))
        elif remaining:
            self.members.append(torch.optim.AdamW(remaining.values(), betas=training.betas, fused=True, **shared))
        if matrices:
            self.members.append(Muon(matrices, momentum=training.momentum, bf16=bf16, **shared))

    def step(self, step: int) -> None:
        """Apply the gradients, then clear them."""
        if self.training.clip:
            _clip([weight.grad for weight in self.weights.values() if weight.grad is not None], self.training.clip)
        lr, beta1 = schedule(self.training, step)
        for member in self.members:
            for group in member.param_groups:
                group.update(lr=lr, betas=(beta1, self.training.betas[1]))
            member.step()
            member.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for member in self.members
            for key, value in member.state.get(weight, {}).items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        owners = {weight: m for m in self.members for group in m.param_groups for weight in group["params"]}
        for path, value in state.items():
            name, key = path.split("/")
            weight = self.weights[name]
            owners[weight].state[weight][key] = value.to(weight.device, copy=True)


def _clip(gradients: list[Tensor], largest_norm: float) -> None:
    """As `clip_grad_norm_` does, whose norms take a tenth of a small model's step on a CPU."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    torch._foreach_mul_(gradients, (largest_norm / (norm + 1e-6)).clamp_max(1))


def _freeze(model: Model, frozen: tuple[str, ...]) -> dict[str, Tensor]:
    """Freeze the named weights, and return the others."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for wanted in frozen:
        # Grouped keys and values are stored as `_W_K` and so on.
        matches = [weight for name, weight in weights.items() if f".{wanted}." in f".{name}.".replace("._", ".")]
        if not matches:
            parts = {part for name in weights for part in name.split(".") if not part.isdigit()}
            raise unknown("weight to freeze", wanted, sorted(parts))
        for weight in matches:
            weight.requires_grad_(False)
    trainable: dict[str, Tensor] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    require(trainable, "training.frozen covers every weight, so there is nothing to train.")
    return trainable
