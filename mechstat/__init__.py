"""Mechanistic interpretability for transformers trained on statistical tasks with a known optimal answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechstat.core.version import __version__ as __version__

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

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from mechstat import tasks as tasks
    from mechstat.analysis.ablate import ablate as ablate
    from mechstat.analysis.across import across as across
    from mechstat.analysis.attribution_patch import attribution_patch as attribution_patch
    from mechstat.analysis.check_task import check_task as check_task
    from mechstat.analysis.circuits import ov_alignment as ov_alignment
    from mechstat.analysis.circuits import qk_circuit as qk_circuit
    from mechstat.analysis.compare import compare as compare
    from mechstat.analysis.direct_attribution import direct_attribution as direct_attribution
    from mechstat.analysis.evaluate import evaluate as evaluate
    from mechstat.analysis.head_scores import head_scores as head_scores
    from mechstat.analysis.interchange import interchange as interchange
    from mechstat.analysis.lens import logit_lens as logit_lens
    from mechstat.analysis.lens import tuned_lens as tuned_lens
    from mechstat.analysis.occam import occam as occam
    from mechstat.analysis.patch import patch as patch
    from mechstat.analysis.path_patch import path_patch as path_patch
    from mechstat.analysis.probe import probe as probe
    from mechstat.analysis.shapley import shapley as shapley
    from mechstat.checkpoints.folder import save as save
    from mechstat.checkpoints.loading import load as load
    from mechstat.core.episodes import Episodes as Episodes
    from mechstat.core.errors import MechstatError as MechstatError
    from mechstat.core.forms import Labelled as Labelled
    from mechstat.core.forms import Pairs as Pairs
    from mechstat.core.forms import Tokens as Tokens
    from mechstat.core.forms import Vectors as Vectors
    from mechstat.core.outputs import Binary as Binary
    from mechstat.core.outputs import Categorical as Categorical
    from mechstat.core.outputs import Real as Real
    from mechstat.core.task import Mixture as Mixture
    from mechstat.core.task import Task as Task
    from mechstat.nn.components import Component as Component
    from mechstat.nn.export import to_transformer_lens as to_transformer_lens
    from mechstat.nn.model import Model as Model
    from mechstat.nn.wrapped import wrap as wrap
    from mechstat.reporting.report import report as report
    from mechstat.results.result import Result as Result
    from mechstat.training.sweep import sweep as sweep
    from mechstat.training.train import train as train

__all__ = sorted([*_HOMES, "tasks"])


def __getattr__(name: str) -> Any:
    if name == "tasks":
        return import_module("mechstat.tasks")
    if name in _HOMES:
        return getattr(import_module(f"mechstat.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mechstat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
