"""Mechanistic interpretability for transformers trained on statistical tasks with a known optimal answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechstat.core.version import __version__ as __version__

# Names load on first use: TransformerLens takes seconds to import, and `mechstat --help` must not wait.
_HOMES = {
    "Binary": "core.outputs",
    "Categorical": "core.outputs",
    "Component": "subject.components",
    "Episodes": "core.episodes",
    "Family": "core.family",
    "Labelled": "core.forms",
    "MechstatError": "core.errors",
    "Mixture": "core.task",
    "Model": "transformer.model",
    "Pairs": "core.forms",
    "Program": "programs.program",
    "Real": "core.outputs",
    "Result": "results.result",
    "Task": "core.task",
    "Tokens": "core.forms",
    "Vectors": "core.forms",
    "ablate": "analysis.causal.ablate",
    "across": "analysis.across",
    "attribution_patch": "analysis.causal.attribution_patch",
    "check_task": "analysis.check_task",
    "compare": "analysis.behaviour.compare",
    "compile": "transformer.compiling.compile",
    "crossing": "analysis.grid.crossing",
    "decompile": "analysis.decompile.decompile",
    "direct_attribution": "analysis.causal.direct_attribution",
    "evaluate": "analysis.behaviour.evaluate",
    "explain": "analysis.heads.explain",
    "find_circuit": "analysis.circuits.find_circuit",
    "head_scores": "analysis.heads.head_scores",
    "identify": "analysis.behaviour.identify",
    "interchange": "analysis.causal.interchange",
    "load": "checkpoints.loading",
    "logit_lens": "analysis.readout.lens",
    "occam": "analysis.behaviour.occam",
    "ov_alignment": "analysis.heads.weights",
    "patch": "analysis.causal.patch",
    "path_patch": "analysis.causal.path_patch",
    "probe": "analysis.readout.probe",
    "qk_circuit": "analysis.heads.weights",
    "report": "reporting.report",
    "save": "checkpoints.folder",
    "shapley": "analysis.causal.shapley",
    "sweep": "training.sweeps.sweep",
    "to_transformer_lens": "adapters.transformer_lens.export",
    "train": "training.train",
    "tuned_lens": "analysis.readout.lens",
    "verify": "analysis.decompile.verify",
    "wrap": "adapters.wrap",
}

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from mechstat import tasks as tasks
    from mechstat.adapters.transformer_lens.export import to_transformer_lens as to_transformer_lens
    from mechstat.adapters.wrap import wrap as wrap
    from mechstat.analysis.across import across as across
    from mechstat.analysis.behaviour.compare import compare as compare
    from mechstat.analysis.behaviour.evaluate import evaluate as evaluate
    from mechstat.analysis.behaviour.identify import identify as identify
    from mechstat.analysis.behaviour.occam import occam as occam
    from mechstat.analysis.causal.ablate import ablate as ablate
    from mechstat.analysis.causal.attribution_patch import attribution_patch as attribution_patch
    from mechstat.analysis.causal.direct_attribution import direct_attribution as direct_attribution
    from mechstat.analysis.causal.interchange import interchange as interchange
    from mechstat.analysis.causal.patch import patch as patch
    from mechstat.analysis.causal.path_patch import path_patch as path_patch
    from mechstat.analysis.causal.shapley import shapley as shapley
    from mechstat.analysis.check_task import check_task as check_task
    from mechstat.analysis.circuits.find_circuit import find_circuit as find_circuit
    from mechstat.analysis.decompile.decompile import decompile as decompile
    from mechstat.analysis.decompile.verify import verify as verify
    from mechstat.analysis.grid.crossing import crossing as crossing
    from mechstat.analysis.heads.explain import explain as explain
    from mechstat.analysis.heads.head_scores import head_scores as head_scores
    from mechstat.analysis.heads.weights import ov_alignment as ov_alignment
    from mechstat.analysis.heads.weights import qk_circuit as qk_circuit
    from mechstat.analysis.readout.lens import logit_lens as logit_lens
    from mechstat.analysis.readout.lens import tuned_lens as tuned_lens
    from mechstat.analysis.readout.probe import probe as probe
    from mechstat.checkpoints.folder import save as save
    from mechstat.checkpoints.loading import load as load
    from mechstat.core.episodes import Episodes as Episodes
    from mechstat.core.errors import MechstatError as MechstatError
    from mechstat.core.family import Family as Family
    from mechstat.core.forms import Labelled as Labelled
    from mechstat.core.forms import Pairs as Pairs
    from mechstat.core.forms import Tokens as Tokens
    from mechstat.core.forms import Vectors as Vectors
    from mechstat.core.outputs import Binary as Binary
    from mechstat.core.outputs import Categorical as Categorical
    from mechstat.core.outputs import Real as Real
    from mechstat.core.task import Mixture as Mixture
    from mechstat.core.task import Task as Task
    from mechstat.programs.program import Program as Program
    from mechstat.reporting.report import report as report
    from mechstat.results.result import Result as Result
    from mechstat.subject.components import Component as Component
    from mechstat.training.sweeps.sweep import sweep as sweep
    from mechstat.training.train import train as train
    from mechstat.transformer.compiling.compile import compile as compile
    from mechstat.transformer.model import Model as Model

__all__ = sorted([*_HOMES, "tasks"])


def __getattr__(name: str) -> Any:
    if name == "tasks":
        return import_module("mechstat.tasks")
    if name in _HOMES:
        return getattr(import_module(f"mechstat.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'mechstat' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
