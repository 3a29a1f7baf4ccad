"""What `queries` and `by` mean: which queries count, and which share a row of the table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Int
from torch import Tensor

from mechstat.core.arguments import as_list
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose, require
from mechstat.results.text import MEASURE_COLUMNS

By = str | Sequence[str] | None

_MAX_LEVELS = 64


class EpisodeGroup(NamedTuple):
    coordinates: dict[str, Any]
    episodes: Int[Tensor, " episode"]


class QueryGroup(NamedTuple):
    coordinates: dict[str, int]
    #: Among the chosen queries.
    queries: slice


class Group(NamedTuple):
    """Some episodes at some queries. `values[group.episodes, group.queries]` picks them."""

    coordinates: dict[str, Any]
    episodes: Int[Tensor, " episode"]
    queries: slice


@dataclass(frozen=True)
class Grouping:
    #: The chosen queries.
    queries: list[int]
    by: tuple[str, ...]

    @classmethod
    def parse(cls, queries: list[int], by: By, example: Episodes) -> Self:
        return cls(queries, _names(by, example))

    @property
    def by_query(self) -> bool:
        return "query" in self.by

    def labels(self, episodes: Episodes) -> dict[str, Tensor]:
        """Each episode's value of each latent in `by`."""
        return {name: episodes.latents[name].reshape(-1) for name in self.by if name != "query"}

    def episode_groups(self, labels: Mapping[str, Tensor], n: int) -> list[EpisodeGroup]:
        groups = []
        for values in product(*(levels(name, label) for name, label in labels.items())):
            coordinates = dict(zip(labels, values, strict=True))
            member = torch.ones(n, dtype=torch.bool)
            for name, value in coordinates.items():
                member &= labels[name] == value
            if member.any():
                groups.append(EpisodeGroup(coordinates, member.nonzero()[:, 0]))
        return groups

    def query_groups(self) -> list[QueryGroup]:
        if not self.by_query:
            return [QueryGroup({}, slice(None))]
        return [QueryGroup({"query": query}, slice(i, i + 1)) for i, query in enumerate(self.queries)]

    def groups(self, labels: Mapping[str, Tensor], n: int) -> list[Group]:
        return [
            Group(episodes.coordinates | queries.coordinates, episodes.episodes, queries.queries)
            for episodes, queries in product(self.episode_groups(labels, n), self.query_groups())
        ]


def levels(name: str, label: Tensor) -> list[Any]:
    found = label.unique()
    require(
        len(found) <= _MAX_LEVELS,
        f"by={name!r} would make {len(found)} groups, and the limit is {_MAX_LEVELS}. "
        "Pin a few values with task.sample, or add a binned latent.",
    )
    return list(found.tolist())


def _names(by: By, example: Episodes) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(choose("grouping", name, ["query", *example.latents]) for name in as_list(by)))
    for name in set(chosen) - {"query"}:
        require(name not in MEASURE_COLUMNS, f"A latent named {name!r} would clash with the table's own column.")
        require(example.latents[name][0].numel() == 1, f"by={name!r} needs one number per episode, and it has more.")
        levels(name, example.latents[name])
    return chosen
