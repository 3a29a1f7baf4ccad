"""From the search's drafts to programs: bound to heads, named and commented."""

from collections.abc import Collection, Mapping

import torch

from mechstat.analysis.decompile.naming import labels_of, stems_of
from mechstat.analysis.decompile.search.expressions import Expr
from mechstat.analysis.decompile.search.search import Found
from mechstat.analysis.decompile.search.teams import Heads
from mechstat.analysis.decompile.search.writing import Label, text_of_draft
from mechstat.analysis.decompile.tracking import Tracker
from mechstat.programs.program import Program
from mechstat.programs.signature import Signature

_DOUBT = "Doubtful: this gather has little of what its heads do."


class Author:
    @torch.no_grad()
    def __init__(self, found: Found, signature: Signature, tracker: Tracker) -> None:
        self._found, self._signature = found, signature
        plain = labels_of(found.trial)
        seen = tracker.seen(self._written(plain))
        self._labels = labels_of(
            found.trial, {expr: seen[label.name] for expr, label in plain.items()}, tracker.of_inputs
        )

    def program(self, doubted: Collection[Heads] = ()) -> Program:
        """The gathers of `doubted` say so, in the place of what they would have said."""
        labels = dict(self._labels)
        for expr, label in self._labels.items():
            if expr.operation == "gathered" and self._found.heads[expr.arguments[0]] in doubted:
                labels[expr] = Label(label.name, _DOUBT)
        return self._written(labels)

    @torch.no_grad()
    def kinds(self) -> dict[Heads, set[str]]:
        """What each gather fetches, in words that hold no constant, head or statistic."""
        kinds: dict[Heads, set[str]] = {}
        for expr, stem in stems_of(self._found.trial).items():
            if expr.operation == "gathered":
                kinds.setdefault(self._found.heads[expr.arguments[0]], set()).add(stem)
        return kinds

    def _written(self, labels: Mapping[Expr, Label]) -> Program:
        return Program(text_of_draft(self._found.trial.draft, self._signature, self._found.heads, labels))
