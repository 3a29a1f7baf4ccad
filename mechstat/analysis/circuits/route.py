"""A circuit's main route, and its strongest edges, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from mechstat.results.text import listed

_PORTS = {"q": "query", "k": "key", "v": "value"}
_MOST_NAMED = 3

Edge = Mapping[Any, Any]


def main_route(circuit: pd.DataFrame) -> list[Edge]:
    """Of the paths from the embedding to the output, the one whose weakest edge is strongest. Empty if there is none.

    Edges are taken from the strongest until they hold a path, and of their paths the shortest is given.
    """
    edges = strongest_first(circuit).to_dict("records")
    for count in range(1, len(edges) + 1):
        if path := _shortest_path(edges[:count]):
            return path
    return []


def _shortest_path(edges: Sequence[Edge]) -> list[Edge]:
    paths: dict[str, list[Edge]] = {"embedding": []}
    waiting = ["embedding"]
    while waiting:
        node = waiting.pop(0)
        for edge in edges:
            reached = owner_of(edge["target"])
            if edge["source"] == node and reached not in paths:
                paths[reached] = [*paths[node], edge]
                waiting.append(reached)
    return paths.get("output", [])


def strongest_first(circuit: pd.DataFrame) -> pd.DataFrame:
    return circuit.sort_values("score", key=abs, ascending=False, kind="stable")


def owner_of(target: str) -> str:
    """The head of "L1H2.q", and any other reader itself."""
    return target.partition(".")[0]


def sentences(circuit: pd.DataFrame) -> Iterator[str]:
    if circuit.empty or circuit["score"].isna().any():
        return
    if route := main_route(circuit):
        stops = [_in_words(edge["target"]) for edge in route]
        yield f"The main route, whose weakest edge is strongest, runs from the embedding to {', then to '.join(stops)}."
    edges = strongest_first(circuit).to_dict("records")
    for edge in route:
        yield from _other_inputs(edge["target"], edges)
    yield f"The strongest {'edges are' if len(edges) > 1 else 'edge is'} {listed(_named(edges))}."
    if against := [edge for edge in edges if edge["sign"] < 0]:
        count = f"{len(against)} edges work" if len(against) > 1 else "One edge works"
        yield f"{count} against the change in output{', most strongly' * (len(against) > 1)}: {_named(against)[0]}."


def _other_inputs(target: str, edges: Sequence[Edge]) -> Iterator[str]:
    """What a head on the route has at the inputs by which the route doesn't enter."""
    head, clauses = owner_of(target), []
    for port, name in _PORTS.items():
        sources = [edge["source"] for edge in edges if edge["target"] == f"{head}.{port}" != target]
        if sources:
            clauses.append(f"its {name} is from {'the embedding' if sources[0] == 'embedding' else sources[0]}")
    if clauses:
        yield f"At {head}, the strongest edge into {', and that into '.join(clauses)}."


def _named(edges: Sequence[Edge]) -> list[str]:
    return [f"{edge['source']} → {_in_words(edge['target'])}" for edge in edges[:_MOST_NAMED]]


def _in_words(target: str) -> str:
    head, _, port = target.partition(".")
    if port:
        return f"{head}'s {_PORTS[port]}"
    return "the output" if target == "output" else target
