"""Mechanistic interpretability for transformers trained on statistical tasks with a known optimal answer."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use: TransformerLens takes seconds to import, and `mechstat --help` must not wait.
_HOMES = {
    "Binary": "core.outputs",
    "Categorical": "core.outputs",
    "Component": "nn.components",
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
    "ablate": "analysis.ablate",
    "across": "analysis.across",
    "attribution_patch": "analysis.attribution_patch",
    "check_task": "analysis.check_task",
    "compare": "analysis.compare",
    "direct_attribution": "analysis.direct_attribution",
    "evaluate": "analysis.evaluate",
    "head_scores": "analysis.head_scores",
    "interchange": "analysis.interchange",
    "load": "checkpoints.loading",
    "logit_lens": "analysis.lens",
    "occam": "analysis.occam",
    "ov_alignment": "analysis.circuits",
    "patch": "analysis.patch",
    "path_patch": "analysis.path_patch",
    "probe": "analysis.probe",
    "qk_circuit": "analysis.circuits",
    "report": "reporting.report",
    "save": "checkpoints.folder",
    "shapley": "analysis.shapley",
    "sweep": "training.sweep",
    "to_transformer_lens": "nn.export",
    "train": "training.train",
    "tuned_lens": "analysis.lens",
    "wrap": "nn.wrapped",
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
