"""Temporary changes to a TransformerLens model's hook points. Make them only during a `turn`."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from mechstat.adapters.temporary import all_modules
from mechstat.subject.edits import Edit

_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.")


def watched_by_user(model: nn.Module) -> list[nn.Module]:
    """The parts with forward hooks of the user's. A bridge has torch hooks of its own, but none on its hook points."""
    hooked = (module for module in all_modules(model) if module._forward_hooks or module._forward_pre_hooks)
    return [module for module in hooked if any(_libraries_own(module, name) != vars(module)[name] for name in _TABLES)]


def _libraries_own(module: nn.Module, table: str) -> OrderedDict[int, object]:
    hooks = {} if isinstance(module, HookPoint) else vars(module)[table]
    return OrderedDict((key, hook) for key, hook in hooks.items() if _source(hook).startswith(_LIBRARIES))


def _source(hook: object) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


@contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """Set aside the user's forward hooks."""
    saved = {module: {name: vars(module)[name] for name in _TABLES} for module in watched_by_user(model)}
    try:
        for module, tables in saved.items():
            vars(module).update({name: _libraries_own(module, name) for name in _TABLES})
            if isinstance(module, HookPoint):
                tables["fwd_hooks"], module.fwd_hooks = module.fwd_hooks, []
        yield
    finally:
        for module, tables in saved.items():
            vars(module).update(tables)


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
