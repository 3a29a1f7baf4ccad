"""Whether torch hooks watch a module. Torch has no public way to ask."""

from torch import nn
from torch.nn.modules import module as torch_modules


def has_own_hooks(module: nn.Module) -> bool:
    """TransformerLens's hooks count too, since it attaches them through torch."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether there are hooks that torch calls on every module."""
    return bool(
        torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )


def is_hooked(module: nn.Module) -> bool:
    """Whether a hook watches the module or any part of it."""
    return has_global_hooks() or any(has_own_hooks(part) for part in module.modules())
