"""Telling whether a module still computes just what we wrote. Only then may a run take short cuts through it."""

from typing import TypeVar

from torch import nn
from transformer_lens.hook_points import HookPoint

from mechstat.core.hooks import has_global_hooks, has_own_hooks

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

_STOCK_FORWARD: dict[type, object] = {cls: cls.forward for cls in (HookPoint, nn.ModuleList)}


def stock(cls: ModuleClass) -> ModuleClass:
    """Declare a class whose computation the short cuts know. Its subclasses are not included."""
    _STOCK_FORWARD[cls] = cls.forward
    return cls


def has_own_forward(module: nn.Module) -> bool:
    """Whether calling the module runs other code than ours."""
    return type(module).forward not in _STOCK_FORWARD.values() or "forward" in vars(module)


def is_replaced(module: nn.Module) -> bool:
    """Whether the module is of another class than ours, or has had its `forward` overridden."""
    return _STOCK_FORWARD.get(type(module)) is not type(module).forward or "forward" in vars(module)


def is_watched(*modules: nn.Module) -> bool:
    """Whether any part of these modules is hooked or replaced."""
    # Every run asks this, and `modules()` spends most of its time on names.
    waiting = list(modules)
    while waiting:
        part = waiting.pop()
        if has_own_hooks(part) or is_replaced(part):
            return True
        waiting += [child for child in part._modules.values() if child is not None]
    return has_global_hooks()
