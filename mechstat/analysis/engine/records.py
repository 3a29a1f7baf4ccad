"""The parts of a Result that every analysis builds alike: its tidy table, and how it was made."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechstat.core.episodes import Episodes
from mechstat.core.files import portable
from mechstat.core.task import Predictor, Task, counted
from mechstat.core.version import __version__
from mechstat.results.text import MEASURE_COLUMNS
from mechstat.subject.layout import hides_later_positions
from mechstat.subject.subject import Subject


def warnings(model: Subject, task: Task, queries: Sequence[int]) -> Iterator[str]:
    """What about the model changes the meaning of any result on these queries."""
    if model.has_hooks():
        yield "The model ran with hooks attached."
    if replaced := model.backend.replaced_modules():
        yield f"The model ran with replaced or overridden modules: {', '.join(replaced)}."
    if not model.shape.causal and hides_later_positions(task.form, model.layout(task.sample(1)), queries):
        yield "This model's attention is bidirectional, so it can see what its queries must not."
    trained_on = trained_queries(model)
    if trained_on is not None and task.form.n_queries > trained_on:
        yield f"This model was trained on {trained_on} queries, so those from {trained_on} on test it at new positions."
    if unscored := _never_scored(model, queries):
        yield f"Training never scored {len(unscored)} of these queries, of which the first is {unscored[0]}."
    yield from model.meta.get("notes", [])


def _never_scored(model: Subject, queries: Sequence[int]) -> list[int]:
    """Those of the queries that didn't count in the task that the model was trained on."""
    if "history" not in model.meta or model.task is None:
        return []
    scored = set(counted(model.task))
    return [query for query in sorted(queries) if query < model.task.form.n_queries and query not in scored]


def trained_queries(model: Subject) -> int | None:
    """How many queries an episode of its training had, if that is known."""
    return model.encoding.form.n_queries if "history" in model.meta else model.meta.get("trained_queries")


def caveats(table: pd.DataFrame) -> Iterator[str]:
    """What a figure of the table would leave unsaid."""
    concerns = {
        "Queries with no answer are left out, and counted as left_out, for": table["metric"] == "left_out",
        "Queries with infinite logits are left out of the correlations for": (
            table["metric"] == "left_out_of_correlation"
        ),
        "Some values are infinite, and can't be drawn, for": np.isinf(table["value"]),
    }
    for caveat, concerned in concerns.items():
        if concerned.any():
            yield f"{caveat} {', '.join(map(str, table.loc[concerned].iloc[:, 0].unique()))}."


def doubtful_rows(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Rows of several tables, each with the reason to doubt its interval."""
    table = coordinate_table([row for part in parts for row in _present(part)])
    last = [*MEASURE_COLUMNS, "doubt"]
    return table.reindex(columns=[*(name for name in table.columns if name not in last), *last])


def describe(analysis: str, model: Subject | Predictor, task: Task | None) -> dict[str, Any]:
    meta = model.meta if isinstance(model, Subject) else {"name": name_of(model)}
    # A Hugging Face model is named after its folder.
    meta = meta | {key: portable(str(meta[key])) for key in ("name", "source") if key in meta}
    described = {"analysis": analysis, "model": meta.get("name", "a model"), "mechstat": __version__}
    described |= {f"model_{key}": meta[key] for key in ("source", "seed", "step", "targets") if key in meta}
    described["hooked"] = isinstance(model, Subject) and model.has_hooks()
    described["route"] = model.backend.route if isinstance(model, Subject) else "function"
    return described | ({} if task is None else {"task": repr(task)})


def fingerprint(model: Subject) -> str:
    """Tells apart two models that have no names."""
    return f"{model.backend.parameter.detach().cpu().double().square().sum():.6g}"


def name_of(thing: object) -> str:
    if isinstance(thing, Episodes):
        return "given episodes"
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


def coordinate_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A whole-number coordinate stays one where some rows lack it."""
    table = pd.DataFrame(list(rows), index=range(len(rows)))
    for name in table:
        is_lacking = any(name not in row for row in rows)
        if is_lacking and all(isinstance(row.get(str(name), 0), int) for row in rows):
            table[name] = table[name].astype("Int64")
    return table


def tidy(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Rows as a table with the coordinates first."""
    table = coordinate_table(rows)
    coordinates = [name for name in table.columns if name not in MEASURE_COLUMNS]
    return table.reindex(columns=[*coordinates, *MEASURE_COLUMNS]).astype(dict.fromkeys(MEASURE_COLUMNS[1:], float))


def joined(tables: Sequence[pd.DataFrame], first: Sequence[str]) -> pd.DataFrame:
    """Tables whose rows may lack each other's coordinates, as one. It has the columns `first` even if no row does."""
    rows = [row for table in tables for row in _present(table)]
    table = tidy(rows)
    return table.reindex(columns=[*first, *(name for name in table.columns if name not in first)])


def _present(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return [{name: value for name, value in row.items() if not pd.isna(value)} for row in table.to_dict("records")]


def fitted_key(coordinates: Mapping[str, Any]) -> Any:
    """`Result.fitted` is indexed by a row's coordinates, in the table's order. A single one stands bare."""
    values = tuple(coordinates.values())
    return values[0] if len(values) == 1 else values
