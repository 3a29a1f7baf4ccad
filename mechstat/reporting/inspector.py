"""The data behind the page's formulas: a row for each head, and what choosing one shows."""

from typing import Any

import torch

from mechstat.core.heads import Head
from mechstat.reporting.example import Example
from mechstat.reporting.sections.section import rows_of
from mechstat.results.doubts import marked
from mechstat.results.result import Result
from mechstat.results.text import first_value

_COSTS = {
    "distance_mean": "Removed (replaced by its mean)",
    "distance_uniform": "With even attention",
    "distance": "With its formula",
}


@torch.no_grad()
def heads_of(explanation: Result, example: Example) -> list[dict[str, Any]]:
    heads, patterns = [], explanation.fitted.patterns(example.episode)
    for row in explanation.data["heads"].to_dict("records"):
        head = Head(row["layer"], row["head"])
        costs = [
            f"{words}: {first_value(rows_of(explanation, metric, **head._asdict()))}."
            for metric, words in _COSTS.items()
            if row["formula"] or metric != "distance"
        ]
        dests = example.dests_of(head)
        heads.append(
            {
                "name": str(head),
                **{key: row[key] for key in ("role", "description", "formula", "reads")},
                "costs": marked(" ".join(costs), explanation.data.get("doubtful")),
                "patterns": example.beside([head], dests, patterns[head.layer, 0, head.head, dests]),
            }
        )
    return heads
