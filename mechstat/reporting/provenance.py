"""Where a page's models came from, and how to make the page again."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mechstat.core.files import portable
from mechstat.core.queries import Queries, query_indices
from mechstat.core.task import Task
from mechstat.core.version import __version__
from mechstat.subject.subject import Subject
from mechstat.transformer.config import Architecture
from mechstat.transformer.model import Model

_TARGETS = {
    "sampled": "sampled targets",
    "exact": "exact targets (the Bayes predictive)",
    "none": "nothing: its weights were set by hand",
}


class Options(NamedTuple):
    """What a page was asked for, beside its models and its task."""

    n: int | None = None
    seed: int = 0
    note: str = ""
    sections: str | Sequence[str] | None = None
    queries: Queries = None


def facts(model: Subject) -> dict[str, str]:
    meta = model.meta
    found = {
        "Architecture": _architecture(model),
        "Reads": f"text, with each example written as {meta['template']!r}" if "template" in meta else None,
        "Notes": " ".join(meta.get("notes", [])) or None,
        "Fine-tuned from": "; itself from ".join(_ancestors(meta)) or None,
        "Trained on": _TARGETS.get(meta.get("targets", ""), "targets of a kind that its file doesn't record"),
        "Training task": model.task if "recipe" in meta else None,
        "Training seed": meta.get("seed"),
        "Step of fine-tuning" if meta.get("parent") else "Step": _step(meta),
        "Source": "bundled with mechstat" if meta.get("bundled") else portable(meta.get("source", "")) or None,
        "Hooks": "The model ran with hooks attached, which rebuilding the page also needs."
        if model.has_hooks()
        else None,
        "Analysed on": model.device,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _step(meta: Mapping[str, Any]) -> object:
    return f"{meta['step']:,} ({meta['episodes']:,} episodes)" if "episodes" in meta else meta.get("step")


def _ancestors(meta: Mapping[str, Any]) -> Iterator[str]:
    """The parent, its parent and so on, each with what it knows of its own training."""
    while meta := meta.get("parent", {}):
        task = dict(meta.get("recipe", {}).get("task", {}))
        name, parameters = task.pop("name", None), ", ".join(f"{key}={value}" for key, value in task.items())
        known = {
            "seed": meta.get("seed"),
            "step": _step(meta),
            "task": f"{portable(name)}({parameters})" if name else None,
            "trained on": _TARGETS.get(meta.get("targets", "")),
        }
        details = (f"{what} {value}" for what, value in known.items() if value is not None)
        yield ", ".join([portable(meta["source"]), *details])


def _architecture(model: Subject) -> str:
    sizes = model.shape
    if not sizes.n_layers:
        return "a function, of which only the output is seen"
    counts = {"layer": sizes.n_layers, "head": sizes.n_heads}
    parts = [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    parts += [f"width {sizes.d_model}", "causal" if sizes.causal else "bidirectional"]
    if isinstance(model, Model):
        parts += _parts_of(model.architecture)
    return ", ".join(parts)


def _parts_of(architecture: Architecture) -> list[str]:
    """Its norm, and whatever else departs from the usual block."""
    kind = architecture.normalization_type
    norm = f"{architecture.norm_placement}-{'RMSNorm' if kind.startswith('RMS') else 'LayerNorm'}"
    unusual = {
        "linear attention": architecture.attention_type == "linear",
        "rotary positions": architecture.positional_embedding_type == "rotary",
        f"a window of {architecture.window_size}": architecture.window_size,
        "grouped keys and values": architecture.n_key_value_heads not in (None, architecture.n_heads),
        "gated MLPs": architecture.gated_mlp and not architecture.attn_only,
        "MLPs beside attention": architecture.parallel,
        "capped scores": architecture.attn_scores_soft_cap,
        "capped outputs": architecture.output_logits_soft_cap,
        "layers that share weights": architecture.n_distinct_layers not in (None, architecture.n_layers),
    }
    return ["no norm" if kind == "none" else norm, *(part for part, is_present in unusual.items() if is_present)]


def versions() -> str:
    return ", ".join(
        [f"mechstat {__version__}", *(f"{name} {version(name)}" for name in ("transformer-lens", "torch"))]
    )


def rebuilding_command(arguments: Sequence[str]) -> str:
    parts = (argument.partition("=") if argument.startswith("--") else ("", "", argument) for argument in arguments)
    return shlex.join(["mechstat", *(flag + equals + portable(value) for flag, equals, value in parts)])


def rebuilding_call(models: Mapping[str, Subject], task: Task, out: Path, options: Options, labelled: bool) -> str:
    loads = ", ".join(f"{label!r}: " * labelled + _loading_call(model) for label, model in models.items())
    given = {name: value for name, value in options._asdict().items() if value is not None and value != ""}
    if "queries" in given:
        given["queries"] = query_indices(options.queries, task.form.n_queries)
    built_in = type(task).__module__.startswith("mechstat.tasks.")
    arguments = [
        f"{{{loads}}}" if labelled else loads if len(models) == 1 else f"[{loads}]",
        f"mechstat.tasks.{task!r}" if built_in else repr(task),
        repr(out.name),
        *(f"{name}={value!r}" for name, value in given.items()),
    ]
    return f"mechstat.report({', '.join(arguments)})"


def _loading_call(model: Subject) -> str:
    if model.meta.get("bundled"):
        return f"mechstat.load({model.meta['name']!r}, seed={model.meta.get('seed')})"
    if "source" not in model.meta:
        return "model"
    config = f", config={model.meta['given_config']!r}" if "given_config" in model.meta else ""
    return f"mechstat.load({portable(model.meta['source'])!r}{config})"
