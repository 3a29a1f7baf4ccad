"""One call of an analysis: its model, its sample and its grouping, checked once."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.answering import chosen_queries
from mechstat.analysis.engine.grouping import By, Grouping
from mechstat.analysis.engine.mixing import Mixing, find_mixing
from mechstat.analysis.engine.records import caveats, describe, doubtful_rows, warnings
from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.visibility import leak_notes, rounding_notes
from mechstat.core.cores import Workers
from mechstat.core.devices import check_full_precision
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require, whole_number
from mechstat.core.outputs import Prediction
from mechstat.core.queries import Queries
from mechstat.core.task import BLOCK_SIZE, Predictor, Task, check_declared, check_episodes, counted, shape_checked
from mechstat.programs.program import Program
from mechstat.results.chart import Chart
from mechstat.results.doubts import doubt_notes
from mechstat.results.result import Result
from mechstat.stats.metrics import Metric, stored_bounds
from mechstat.subject.edits import Capture, capture_and_stop
from mechstat.subject.layout import Layout, as_rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject, check_subject

#: One prediction for each of several cells of a table.
Predictions = Float[Tensor, "cell episode query out"]

MAX_EPISODES = 10_000_000
_EXAMPLES = 64
# The most numbers in one prediction for a chunk, where no model sets the chunk's size.
_PREDICTION_ELEMENTS = 2**18


class Request(NamedTuple):
    """The arguments that every analysis takes, as the user gave them."""

    n: int | None = None
    seed: int = 0
    episodes: Episodes | None = None
    queries: Queries = None
    by: By = None


class Study:
    """`default_n` applies where one query of an episode counts. With more, an eighth as many episodes are drawn."""

    def __init__(
        self, analysis: str, model: Subject | Predictor, task: Task, request: Request, *, default_n: int
    ) -> None:
        _check_model(model, task)
        self.analysis, self._model, self.task, self.output = analysis, model, task, task.output
        by_default = chosen_queries([model], task, None) if request.queries is None else counted(task)
        chosen = by_default if request.queries is None else chosen_queries([model], task, request.queries)
        sample = _sample(task, request, default_n if len(by_default) == 1 else default_n // 8)
        if isinstance(model, Subject):
            sample = replace(sample, as_seen=model.encoding.as_seen)
        first_block = sample.first_block()
        #: The sample's first episode, and its first few.
        self.example, self.examples = first_block[:1].copy(), first_block[:_EXAMPLES].copy()
        self.sample = replace(sample, chunk_size=self._chunk_size(), title=analysis)
        self.grouping = Grouping.parse(chosen, request.by, first_block)
        #: Picks the chosen queries along an axis of all.
        self.queries = as_rows(self.grouping.queries)
        #: Those in the result's tables. A tally adds its own.
        self.metrics: list[Metric] = []
        #: What the names in those tables mean, for the report to define.
        self.terms: dict[str, str] = {}
        self._doubted: list[pd.DataFrame] = []
        self.notes: list[str] = []
        if request.queries is None and chosen != counted(task):
            self.note(f"The model doesn't answer every query that counts, so this is for queries={chosen} alone.")
        if isinstance(model, Subject):
            self.notes += [
                *warnings(model, task, chosen),
                *leak_notes(model, task, chosen),
                *rounding_notes(model, task, chosen),
            ]

    @property
    def model(self) -> Subject:
        if not isinstance(self._model, Subject):
            raise MechstatError(f"{self.analysis} looks inside a model, and a function has no inside.")
        return self._model

    @property
    def workers(self) -> Workers:
        """They compute the task's relations too, and those that a user wrote may keep state."""
        are_ours = getattr(self.task.relations, "__module__", "").startswith("mechstat.")
        return self.model.workers() if are_ours else Workers()

    @cached_property
    def layout(self) -> Layout:
        return self.model.layout(self.example)

    @cached_property
    def mixing(self) -> Mixing:
        return find_mixing(self.model, self.examples[: self.sample.chunk_size])

    @cached_property
    def query_positions(self) -> list[int]:
        return self.layout.query_positions(self.queries)

    def at_queries(self, values: Tensor) -> Tensor:
        """The chosen queries of an `[episode, query, ...]` tensor, on the CPU, with floats in float64."""
        values = values[:, self.queries].cpu()
        return values.double() if values.is_floating_point() else values

    def predict(self, episodes: Episodes) -> Prediction:
        """At the chosen queries, by a model or by a function that stands in for one."""
        function: Any = getattr(self._model, "predict", self._model)
        prediction = self.at_queries(shape_checked(self.task, "the model", function)(episodes))
        # A function, wrapped or not, may rule an outcome out or give no answer.
        is_network = isinstance(self._model, Subject) and self._model.shape.n_layers > 0
        return checked(prediction) if is_network else prediction

    def scores(self, predictions: Predictions, episodes: Episodes) -> dict[str, Float[Tensor, "cell episode query"]]:
        """The output kind's loss, accuracy and so on, for several predictions of the same episodes."""
        targets = self.at_queries(episodes.targets).repeat(len(predictions), 1)
        scores = self.output.metrics(predictions.flatten(0, 1), targets)
        return {name: values.view(predictions.shape[:3]) for name, values in scores.items()}

    def capture(self, episodes: Episodes, sites: Iterable[Site], trim: bool = True) -> Capture:
        return self.model.capture(episodes, sites, queries=self.queries, trim=trim)

    def activations(self, episodes: Episodes, sites: Iterable[Site]) -> dict[Site, Tensor]:
        """Those of `capture`. A run with no code of the user's in it goes no further than they need."""
        if not self.model.backend.parts():
            return self.capture(episodes, sites).activations
        return capture_and_stop(partial(self.model.run, episodes, queries=self.queries, trim=True), set(sites))

    def reruns(self, episodes: Episodes, sites: Iterable[Site] = (), trim: bool = True) -> Reruns:
        return self.model.reruns(episodes, sites, queries=self.queries, trim=trim)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def doubt(self, table: pd.DataFrame, reasons: Sequence[str] | np.ndarray) -> None:
        """Record, for each row, why its interval may be too narrow. Most have no reason, which is ""."""
        if any(reasons):
            self._doubted.append(table.assign(doubt=reasons)[np.asarray(reasons) != ""])

    def note_fresh_draws(self, what: str) -> None:
        if self.sample.given is not None:
            self.note(f"{what} come from the task's own distribution, whatever that of episodes= is.")

    def result(
        self,
        table: pd.DataFrame,
        views: Mapping[str, Chart],
        data: Mapping[str, pd.DataFrame] | None = None,
        *,
        fitted: Any = None,
        **meta: Any,
    ) -> Result:
        queries = self.grouping.queries
        how: dict[str, Any] = {
            "n": self.sample.n,
            "seed": self.sample.seed,
            "episodes": "sampled" if self.sample.given is None else "given",
            "queries": "all" if queries == list(range(self.task.form.n_queries)) else queries,
            "by": list(self.grouping.by),
            "bounds": stored_bounds(self.metrics),
        }
        terms = {metric.name: metric.description for metric in self.metrics if metric.description} | self.terms
        how |= {"terms": terms}
        notes, data = [*self.notes, *caveats(table)], dict(data or {})
        if self._doubted:
            data["doubtful"] = doubtful_rows(self._doubted)
            notes += doubt_notes(data["doubtful"])
        meta = describe(self.analysis, self._model, self.task) | how | meta | {"notes": notes}
        return Result(table, meta, views, data, fitted)

    def _chunk_size(self) -> int:
        if isinstance(self._model, Subject):
            return self._model.chunk_size(self.example)
        per_episode = self.task.form.n_queries * self.output.width
        return min(BLOCK_SIZE, max(1, _PREDICTION_ELEMENTS // per_episode))


def task_of(model: Subject | Predictor, task: Task | None) -> Task:
    """The one that was given, or else the model's own."""
    if task is None:
        if isinstance(model, torch.nn.Module | str):
            check_subject(model)
        task = model.task if isinstance(model, Subject) else None
    if isinstance(task, str | int | list | tuple | dict | Program):
        raise MechstatError(
            "The second argument is the task, such as mechstat.tasks.MeanShift(). To leave it out, give the later "
            f"arguments by keyword. It is {textwrap.shorten(repr(task), 60)}."
        )
    check_declared(task)
    assert task is not None
    return task


def checked(prediction: Tensor) -> Tensor:
    """A model's output, on the CPU in float64."""
    # Unlike an estimator's, a model's NaN is a fault, and leaving it out would flatter the model.
    require(prediction.isfinite().all(), "The model's output holds NaN or infinite values.")
    return prediction.cpu().double()


def _check_model(model: Subject | Predictor, task: Task) -> None:
    check_declared(task)
    require(not torch.is_inference_mode_enabled(), "Intervals need gradients. Use no_grad, not inference_mode.")
    if isinstance(model, Subject):
        model.check_fits(task)
        check_full_precision(model.device)
    elif isinstance(model, torch.nn.Module | str) or not (callable(model) or hasattr(model, "predict")):
        check_subject(model)


def _sample(task: Task, request: Request, default_n: int) -> Sample:
    n, episodes = request.n, request.episodes
    if episodes is not None:
        check_episodes(task, episodes)
        require(n in (None, len(episodes)), "Give n or episodes, not both.")
        episodes, n = episodes.to("cpu"), len(episodes)
    elif n is None:
        n = default_n
    n = whole_number("n", n, 1)
    require(n <= MAX_EPISODES, f"n={n:,} is past the limit of {MAX_EPISODES:,} episodes.")
    return Sample(task, n, whole_number("seed", request.seed), episodes)
