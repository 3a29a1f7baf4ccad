"""The one episode on which a page sets the heads' real patterns beside an account of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.study import Request, Study
from mechstat.analysis.heads.formulas.figures import typical_episode
from mechstat.core.forms import Tokens
from mechstat.core.heads import Head
from mechstat.reporting.attention import position_labels
from mechstat.reporting.sections.section import Case
from mechstat.subject.sites import Site

#: A number that exists only at an episode's one query is shown on this many episodes.
_N_EPISODES = 24
# A page holds two patterns for each head, so with many heads each has fewer rows.
_MOST_ROWS, _MOST_ROWS_IN_ALL, _FEWEST_ROWS = 40, 1280, 12
# So that each token can be read beside its row.
_MOST_TOKENS = 24


class Example:
    @torch.no_grad()
    def __init__(self, case: Case) -> None:
        model, request = case.model, Request(_N_EPISODES, case.seed, queries=case.queries)
        self.study = study = Study("report", model, case.task, request, default_n=_N_EPISODES)
        sites = model.shape.sites("pattern")
        self.episode = typical_episode(study, sites)
        self._patterns = study.capture(self.episode, sites, trim=False).activations
        self.labels = position_labels(case.task.form, model.layout(self.episode), self.episode)
        n_heads = model.shape.n_layers * model.shape.n_heads
        most_rows = _MOST_TOKENS if isinstance(case.task.form, Tokens) else _MOST_ROWS
        self.n_rows = min(most_rows, max(_FEWEST_ROWS, _MOST_ROWS_IN_ALL // n_heads))

    def dests_of(self, head: Head) -> list[int]:
        """In the last layer only the queries' rows reach the output."""
        is_last = head.layer == self.study.model.shape.n_layers - 1
        return self.study.query_positions if is_last else list(range(len(self.labels)))

    def beside(self, heads: Sequence[Head], dests: list[int], account: Float[Tensor, "dest source"]) -> dict[str, Any]:
        """The mean pattern of some heads of one layer, and the account's rows at the same destinations."""
        shown = dests[: self.n_rows]
        n_sources = max(shown) + 1 if self.study.model.shape.causal else len(self.labels)
        real = self._patterns[Site("pattern", heads[0].layer)][0, [head.head for head in heads]].mean(0)[shown]
        return {
            "dests": [self.labels[dest] for dest in shown],
            "sources": self.labels[:n_sources],
            "real": rounded(real[:, :n_sources]),
            "account": rounded(account[: len(shown), :n_sources]),
            "signed": self.study.mixing.linear,
            "cropped": self.cropping(dests),
        }

    def cropping(self, positions: Sequence[int]) -> str:
        is_cropped = len(positions) > self.n_rows
        return f"Only the first {self.n_rows} of {len(positions)} positions are shown." if is_cropped else ""


def rounded(values: Float[Tensor, "row column"]) -> list[list[float | None]]:
    """To a thousandth of the largest, or so, which keeps the page small. What isn't finite is left blank."""
    largest = values.cpu().double().nan_to_num(0, 0, 0).abs().max()
    decimals = 3 - int(largest.clamp_min(1e-12).log10().ceil())
    return [[(round(each, decimals) or 0) if math.isfinite(each) else None for each in row] for row in values.tolist()]
