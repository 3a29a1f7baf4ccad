"""What do single heads do?"""

from collections.abc import Iterator
from functools import partial

from mechstat.analysis.heads.head_scores import head_scores
from mechstat.analysis.heads.weights import ov_alignment
from mechstat.reporting.sections.section import Case, Section, Step, named


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "ov_alignment",
        "From the weights alone: the label's embedding through each head's value and output weights (OV), against the "
        "readout.",
        partial(ov_alignment, case.model, case.task, seed=case.seed),
        named("dots"),
    )
    yield Step(
        "head_scores",
        "How much attention goes to each kind of target, from the queries' positions only. At the other positions "
        "a head may look elsewhere.",
        case.call(head_scores, cost=16),
    )


SECTION = Section("heads", "What else do the heads show?", ("ov_alignment", "head_scores"), _steps)
