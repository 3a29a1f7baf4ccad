"""mechstat.report: every analysis that a task allows, on one page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from mechstat.adapters.wrap import wrap
from mechstat.analysis.engine.answering import chosen_queries
from mechstat.core.arguments import as_list
from mechstat.core.errors import MechstatError, require, whole_number
from mechstat.core.files import StrPath, check_writable, portable, write_atomically
from mechstat.core.progress import working
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, check_declared
from mechstat.reporting.attention import attention_data
from mechstat.reporting.findings import ATTENTION, chosen_sections, investigate
from mechstat.reporting.fitting_tasks import suggested_tasks
from mechstat.reporting.overview import overview
from mechstat.reporting.page import Chapter, Heading, render
from mechstat.reporting.provenance import Options, facts, rebuilding_call
from mechstat.reporting.sections.section import Case
from mechstat.reporting.words import queries_in_words
from mechstat.subject.subject import Subject, check_subject

Entry = Subject | Predictor
Models = Entry | Sequence[Entry] | Mapping[str, Entry]

# plotly.js takes 5 MB of a page, the attention viewer about 1 MB in all, and each model up to 1 MB more.
MAX_MODELS, _ATTENTION_BYTES = 7, 900_000


def report(
    model: Models,
    task: Task | None = None,
    out: StrPath = "report.html",
    *,
    n: int | None = None,
    seed: int = 0,
    note: str = "",
    sections: str | Sequence[str] | None = None,
    queries: Queries = None,
) -> Path:
    """Write one self-contained HTML page, which works offline, and return its path.

    Args:
        model: One model, or several seeds, snapshots or models to share the page: a list, or a dict by label.
            A plain function from episodes to predictions gets the sections on behaviour.
        task: By default, the one that the models were trained on.
        n: Episodes for the quick analyses. The slow ones take a share. By default it falls with the task's length, and
            with the size of a large model.
        note: A line of your own for the top of the page.
        sections: Which to run, by the names in the page's contents bar or by their analyses. By default all, except
            that a model with over 20 million weights in its blocks skips the steps that would take minutes. The
            program comes from a small search, unless "decompile" is named.
        queries: Which of an episode's queries count: an index, a slice or a list. By default, as the task says.
    """
    return write_report(model, task, out, Options(n, seed, str(note), sections, queries), command=None)


def write_report(model: Models, task: Task | None, out: StrPath, options: Options, command: str | None) -> Path:
    models = _labelled(model, task)
    task = shared_task(list(models.values())) if task is None else task
    check_declared(task)
    for subject in models.values():
        subject.check_fits(task)
    n, seed = None if options.n is None else whole_number("n", options.n, 1), whole_number("seed", options.seed)
    anchors, queries = chosen_sections(options.sections), chosen_queries(list(models.values()), task, options.queries)
    require(Path(out).suffix.lower() in (".html", ".htm"), f"The report is a web page, so {out} should end in .html.")
    path, chapters = check_writable(out), []
    with working("report"):
        for label, subject in models.items():
            case = Case(subject, task, n, seed, queries, as_list(options.sections))
            brief = case.is_large and options.sections is None
            findings = investigate(case, anchors, brief)
            viewer = (
                attention_data(subject, task, seed, _ATTENTION_BYTES // len(models)) if ATTENTION in anchors else None
            )
            chapters.append(Chapter(label, case, facts(subject), findings, viewer))
    together = overview({chapter.label: chapter.findings for chapter in chapters})
    command = command or rebuilding_call(models, task, path, options, labelled=isinstance(model, Mapping))
    heading = Heading(task, seed, queries_in_words(queries, task), options.note, command)
    write_atomically(path, render(chapters, together, heading).encode(errors="replace"))
    return path


def shared_task(models: Sequence[Subject]) -> Task:
    for model in models:
        if model.task is None:
            raise MechstatError(
                f"{_name(model)} doesn't name a built-in task. Give one: --task NAME or file.py:Class, or task=. "
                + suggested_tasks(model)
            )
        require(model.task == models[0].task, "These models were trained on different tasks. Give the one to use.")
    assert models[0].task is not None
    return models[0].task


def _labelled(model: Models, task: Task | None) -> dict[str, Subject]:
    given = model.values() if isinstance(model, Mapping) else model if isinstance(model, list | tuple) else [model]
    listed = [_as_subject(entry, task) for entry in given]
    require(1 <= len(listed) <= MAX_MODELS, f"A page holds 1 to {MAX_MODELS} models. For more, use mechstat.across.")
    if isinstance(model, Mapping):
        return dict(zip(map(str, model), listed, strict=True))
    labels = [_name(entry) for entry in listed]
    for key in ("seed", "step", "source"):
        if len(set(labels)) < len(labels) and len({entry.meta.get(key) for entry in listed}) > 1:
            labels = [
                f"{label}, {key} {portable(str(entry.meta.get(key)))}"
                for label, entry in zip(labels, listed, strict=True)
            ]
    require(len(set(labels)) == len(labels), "Two of these models can't be told apart. Label them in a dict.")
    return dict(zip(labels, listed, strict=True))


def _as_subject(entry: Any, task: Task | None) -> Subject:
    if callable(entry) and not isinstance(entry, Subject | nn.Module):
        require(task is not None, "A function names no task. Give the one that it predicts, as task=.")
        assert task is not None
        return wrap(entry, task)
    check_subject(entry)
    return entry


def _name(model: Subject) -> str:
    return portable(str(model.meta.get("name", "model")))
