"""What the arguments common to all analyses mean: which episodes, which queries, grouped how."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechstat.analysis.engine.grouping import By, Queries, grouping, levels, query_indices
from mechstat.analysis.engine.records import caveats, describe
from mechstat.core.devices import check_full_precision
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, choose, require, whole_number
from mechstat.core.outputs import Prediction
from mechstat.core.progress import progress_bar
from mechstat.core.randomness import rng_for
from mechstat.core.task import (
    BLOCK_SIZE,
    Counterfactual,
    Predictor,
    Task,
    check_declared,
    check_episodes,
    sample_blocks,
    shape_checked,
)
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.subject.subject import Subject
from mechstat.transformer.embeddings import Layout

#: A name from `task.counterfactuals()`, such a function, or the episodes to pair with `episodes=`.
Source = str | Counterfactual | Episodes

MAX_EPISODES = 10_000_000
_SECONDS_BEFORE_BAR = 1.0


@dataclass(frozen=True)
class Chunk:
    """A few of a study's episodes, and their place among all."""

    rows: slice
    episodes: Episodes
    #: Their counterfactuals, in a study of pairs.
    paired: Episodes | None = None

    @property
    def source(self) -> Episodes:
        assert self.paired is not None
        return self.paired


class Group(NamedTuple):
    coordinates: dict[str, Any]
    episodes: Int[Tensor, " episode"]


class Study:
    """Walks through the episodes in chunks, so that memory doesn't grow with their activations.

    `default_n` applies to a task with one query per episode. With more, an eighth as many episodes are drawn.
    """

    def __init__(
        self,
        analysis: str,
        model: Subject | Predictor,
        task: Task,
        n: int | None,
        seed: int,
        episodes: Episodes | None,
        queries: Queries,
        by: By,
        default_n: int,
    ) -> None:
        check_declared(task)
        require(not torch.is_inference_mode_enabled(), "Intervals need gradients. Use no_grad, not inference_mode.")
        if isinstance(model, Subject):
            model.check_fits(task)
            check_full_precision(model.cfg.device)
        else:
            plain = not isinstance(model, torch.nn.Module | str) and (callable(model) or hasattr(model, "predict"))
            require(plain, f"Expected a model from mechstat.load or mechstat.wrap, not {type(model).__name__}.")
        if episodes is not None:
            check_episodes(task, episodes)
            require(n in (None, len(episodes)), "Give n or episodes, not both.")
            episodes, n = episodes.to("cpu"), len(episodes)
        elif n is None:
            n = default_n if task.form.n_queries == 1 else default_n // 8
        self.analysis, self._model, self.task, self.output = analysis, model, task, task.output
        self.n, self.seed, self._given = whole_number("n", n, 1), whole_number("seed", seed), episodes
        require(self.n <= MAX_EPISODES, f"n={self.n:,} is past the limit of {MAX_EPISODES:,} episodes.")
        self.queries = query_indices(queries, task.form.n_queries)
        self.example = next(self._blocks())[:1]
        self.by = grouping(by, self.example)
        self.by_query = "query" in self.by
        self._latents = {name: self.example.latents[name].new_empty(self.n) for name in self.by if name != "query"}
        self.notes: list[str] = []
        if isinstance(model, Subject) and model.has_hooks():
            self.notes.append("The model ran with hooks attached.")
        if isinstance(model, Subject) and model.cfg.attention_dir != "causal" and task.form.unseen(0):
            self.notes.append("This model's attention is bidirectional, so it can see what its queries must not.")

    @property
    def model(self) -> Subject:
        require(
            isinstance(self._model, Subject), f"{self.analysis} looks inside a model, and a function has no inside."
        )
        assert isinstance(self._model, Subject)
        return self._model

    @cached_property
    def layout(self) -> Layout:
        return self.model.layout(self.example)

    @property
    def query_positions(self) -> list[int]:
        positions = range(self.layout.n_positions)[self.layout.queries]
        return [positions[query] for query in self.queries]

    def select(self, values: Tensor) -> Tensor:
        """The chosen queries of an `[episode, query, ...]` tensor, on the CPU, with floats in float64."""
        values = values[:, self.queries].cpu()
        return values.double() if values.is_floating_point() else values

    def predict(self, episodes: Episodes) -> Prediction:
        """The model's predictions at the chosen queries."""
        function: Any = getattr(self._model, "predict", self._model)
        prediction = self.select(shape_checked(self.task, "the model", function)(episodes))
        return self.finite(prediction) if isinstance(self._model, Subject) else prediction

    def finite(self, prediction: Prediction) -> Prediction:
        # Unlike an estimator's, a model's NaN is a fault, and leaving it out would flatter the model.
        require(prediction.isfinite().all(), "The model's output holds NaN or infinite values.")
        return prediction

    def chunks(self) -> Iterator[Chunk]:
        return self._walk(None)

    def pairs(self, counterfactual: Source) -> Iterator[Chunk]:
        if isinstance(counterfactual, Episodes):
            require(self._given is not None, "With your own counterfactual episodes, give their bases as episodes=.")
            require(len(counterfactual) == self.n, f"{len(counterfactual)} counterfactuals for {self.n} episodes.")
            return self._walk(lambda block, index: counterfactual[index * BLOCK_SIZE :][:BLOCK_SIZE].to("cpu"))
        change = self.counterfactual(counterfactual)
        # A copy, in case the function edits its argument.
        return self._walk(lambda block, index: change(block.copy(), rng_for(self.seed, "pair", index)))

    def counterfactual(self, wanted: str | Counterfactual) -> Counterfactual:
        return wanted if callable(wanted) else self.offered("counterfactuals", wanted)[1]

    def offered(self, method: str, name: str) -> tuple[str, Any]:
        """An entry of one of the task's dicts of functions, and its exact name."""
        functions = getattr(self.task, method)()
        if not functions:
            task = type(self.task).__name__
            raise Unavailable(f"{task} has no {method}. Give it a method {method}(self) that returns a dict of them.")
        name = choose(f"name in {type(self.task).__name__}.{method}()", name, functions)
        return name, functions[name]

    def note_fresh_draws(self, what: str) -> None:
        if self._given is not None:
            self.notes.append(f"{what} come from the task's own distribution, whatever that of episodes= is.")

    def other_episodes(self, n: int, purpose: str) -> Iterator[Episodes]:
        """Chunks of fresh episodes from the task, independent of the study's own."""
        for block in sample_blocks(self.task, n, self.seed, purpose):
            yield from (block[start : start + self._chunk_size] for start in range(0, len(block), self._chunk_size))

    @cached_property
    def _chunk_size(self) -> int:
        return self._model.chunk_size(self.example) if isinstance(self._model, Subject) else BLOCK_SIZE

    def _blocks(self) -> Iterator[Episodes]:
        if self._given is None:
            return sample_blocks(self.task, self.n, self.seed)
        return (self._given[start : start + BLOCK_SIZE] for start in range(0, self.n, BLOCK_SIZE))

    def _walk(self, pair: Callable[[Episodes, int], Episodes] | None) -> Iterator[Chunk]:
        bar, began = progress_bar(transient=True), time.monotonic()
        line = bar.add_task(self.analysis, total=self.n)
        try:
            for index, block in enumerate(self._blocks()):
                offset, sources = index * BLOCK_SIZE, None
                if pair is not None:
                    sources = pair(block, index)
                    check_episodes(self.task, sources)
                    require(len(sources) == len(block), "A counterfactual must return one episode for each.")
                for name, values in self._latents.items():
                    values[offset : offset + len(block)] = block.latents[name].reshape(-1)
                    levels(name, block.latents[name])
                for start in range(0, len(block), self._chunk_size):
                    part = slice(start, min(start + self._chunk_size, len(block)))
                    rows = slice(offset + part.start, offset + part.stop)
                    yield Chunk(rows, block[part], None if sources is None else sources[part])
                    bar.update(line, completed=rows.stop)
                    if time.monotonic() - began > _SECONDS_BEFORE_BAR:
                        bar.start()
        finally:
            if bar.live.is_started:
                bar.stop()

    def groups(self) -> list[Group]:
        """The episodes split by the latents in `by`. Call it after a walk."""
        groups = []
        for values in product(*(levels(name, latent) for name, latent in self._latents.items())):
            coordinates = dict(zip(self._latents, values, strict=True))
            member = torch.ones(self.n, dtype=torch.bool)
            for name, value in coordinates.items():
                member &= self._latents[name] == value
            if member.any():
                groups.append(Group(coordinates, member.nonzero()[:, 0]))
        return groups

    def query_groups(self) -> list[tuple[dict[str, int], slice]]:
        """The chosen queries, together or each alone."""
        if not self.by_query:
            return [({}, slice(None))]
        return [({"query": query}, slice(i, i + 1)) for i, query in enumerate(self.queries)]

    def cells(self, chunk: Chunk) -> dict[Hashable, tuple[Bool[Tensor, " episode"], slice]]:
        """The chunk's episodes and queries in each group that `by` makes."""
        labels = [
            tuple(values[row].item() for values in self._latents.values())
            for row in range(chunk.rows.start, chunk.rows.stop)
        ]
        members = {label: torch.tensor([other == label for other in labels]) for label in set(labels)}
        return {
            (label, queries.start): (member, queries)
            for label, member in members.items()
            for _, queries in self.query_groups()
        }

    def result(
        self,
        table: pd.DataFrame,
        views: Mapping[str, Chart],
        data: Mapping[str, pd.DataFrame] | None = None,
        **meta: Any,
    ) -> Result:
        how = {
            "n": self.n,
            "seed": self.seed,
            "episodes": "sampled" if self._given is None else "given",
            "queries": "all" if self.queries == list(range(self.task.form.n_queries)) else self.queries,
            "by": list(self.by),
        }
        described = describe(self.analysis, self._model, self.task)
        return Result(table, described | how | meta | {"notes": [*self.notes, *caveats(table)]}, views, data or {})
