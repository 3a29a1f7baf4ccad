"""From the search's drafts to programs: bound to heads, named and commented."""

from collections.abc import Mapping

import torch

from mechstat.analysis.decompile.naming import labels_of
from mechstat.analysis.decompile.search.expressions import Expr
from mechstat.analysis.decompile.search.search import Found
from mechstat.analysis.decompile.search.teams import Survey
from mechstat.analysis.decompile.search.writing import Label, text_of_draft
from mechstat.analysis.decompile.tracking import Tracker
from mechstat.programs.program import Program


class Author:
    """With `tells_stories` false, no variable is said to track anything."""

    def __init__(self, survey: Survey, tells_stories: bool) -> None:
        self._signature = survey.signature
        self._tracker = Tracker(survey.study) if tells_stories else None

    @torch.no_grad()
    def program(self, found: Found) -> Program:
        labels = labels_of(found.trial, {})
        plain = self._written(found, labels)
        if self._tracker is None:
            return plain
        by_name = self._tracker.tracked(plain)
        tracked = {expr: by_name[label.name] for expr, label in labels.items() if label.name in by_name}
        return self._written(found, labels_of(found.trial, tracked))

    def _written(self, found: Found, labels: Mapping[Expr, Label]) -> Program:
        return Program(text_of_draft(found.trial.draft, self._signature, found.heads, labels))
