"""Temporary changes to someone else's model, each undone on the way out. Make them only during a `turn`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()
_MAKING_A_LOCK = threading.Lock()


def roots(model: nn.Module) -> list[nn.Module]:
    """A bridge keeps the model that it wraps, and that model's dropout, outside its own submodules."""
    return [root for root in (model, getattr(model, "original_model", None)) if isinstance(root, nn.Module)]


def all_modules(model: nn.Module) -> set[nn.Module]:
    return {module for root in roots(model) for module in root.modules()}


def users_hooks(module: nn.Module) -> list[Any]:
    """Hugging Face leaves hooks of its own on a model that was once asked for its hidden states."""
    hooks = (
        hook for part in module.modules() for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    )
    return [hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith("transformers.")]


def turn(model: nn.Module) -> AbstractContextManager[object]:
    """Our changes show to all who use the model, so threads take turns, however often it has been wrapped."""
    with _MAKING_A_LOCK:
        return _LOCKS.setdefault(roots(model)[-1], threading.RLock())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off. Each module gets its own mode back, which `model.train()` wouldn't do."""
    training = [module for module in all_modules(model) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def without_nested_tensors(model: nn.Module) -> Iterator[None]:
    """In evaluation, an encoder with a padding mask would pack its stream into a nested tensor."""
    encoders = [part for part in model.modules() if isinstance(part, nn.TransformerEncoder) and part.use_nested_tensor]
    try:
        for encoder in encoders:
            encoder.use_nested_tensor = False
        yield
    finally:
        for encoder in encoders:
            encoder.use_nested_tensor = True


@contextmanager
def overridden(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({} if own is None else {"forward": own})
