"""Temporary changes to someone else's model, each undone on the way out. Make them only during a `turn`."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechstat.subject.edits import Edit

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()
_MAKING_A_LOCK = threading.Lock()


def roots(model: nn.Module) -> list[nn.Module]:
    """A bridge keeps the model that it wraps, and that model's dropout, outside its own submodules."""
    return [root for root in (model, getattr(model, "original_model", None)) if isinstance(root, nn.Module)]


def all_modules(model: nn.Module) -> set[nn.Module]:
    return {module for root in roots(model) for module in root.modules()}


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
def without_hooks(model: nn.Module) -> Iterator[None]:
    """Set aside the forward hooks on every hook point."""
    points = [module for module in all_modules(model) if isinstance(module, HookPoint)]
    saved = [(point, point.fwd_hooks, point._forward_hooks) for point in points if point._forward_hooks]
    try:
        for point, _, _ in saved:
            point.fwd_hooks, point._forward_hooks = [], OrderedDict()
        yield
    finally:
        for point, handles, hooks in saved:
            point.fwd_hooks, point._forward_hooks = handles, hooks


@contextmanager
def attached(point: HookPoint, edit: Edit, first: bool = False) -> Iterator[None]:
    """Apply an edit after the user's hooks, or before them."""

    def apply(tensor: Tensor, hook: HookPoint) -> Tensor | None:
        edited = edit(tensor)
        return None if edited is tensor else edited

    # Not torch's own hooks: `add_hook` converts a bridge's activations to HookedTransformer's shapes.
    point.add_hook(apply, prepend=first)
    handle = point.fwd_hooks[0 if first else -1]
    try:
        yield
    finally:
        handle.hook.remove()
        point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]
