"""Mechanistic interpretability for transformers trained on statistical tasks with a known optimal answer."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use: TransformerLens takes seconds to import, and `mechstat --help` must not wait.
_HOMES = {
    "Binary": "core.outputs",
    "Categorical": "core.outputs",
    "Episodes": "core.episodes",
    "Labelled": "core.forms",
    "MechstatError": "core.errors",
    "Mixture": "core.task",
    "Model": "nn.model",
    "Pairs": "core.forms",
    "Real": "core.outputs",
    "Result": "results.result",
    "Task": "core.task",
    "Tokens": "core.forms",
    "Vectors": "core.forms",
    "compare": "analysis.compare",
    "evaluate": "analysis.evaluate",
    "load": "checkpoints.loading",
    "logit_lens": "analysis.lens",
    "ov_alignment": "analysis.ov_alignment",
    "patch": "analysis.patch",
    "report": "reporting.report",
    "train": "training.train",
}

__all__ = sorted([*_HOMES, "tasks"])


def __getattr__(name: str) -> Any:
    if name == "tasks":
        return import_module("mechstat.tasks")
    if name in _HOMES:
        return getattr(import_module(f"mechstat.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mechstat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
