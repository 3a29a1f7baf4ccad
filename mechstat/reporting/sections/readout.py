"""Where in the model does the answer become readable?"""

from collections.abc import Iterator

from mechstat.analysis.readout.lens import logit_lens
from mechstat.analysis.readout.probe import probe
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named

_MOST_PROBES = 3


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "logit_lens",
        "The residual stream is the running sum that each layer adds to. "
        "Here it is read at each site through the model's own final norm and readout.",
        case.call(logit_lens, cost=2),
        named("correlation", "distance"),
    )
    statistics = list(case.task.statistics())[:_MOST_PROBES] or [""]
    yield Step(
        "probe",
        "Ridge regression from the stream at the query to a statistic of the episode, on held-out episodes. A "
        "model can act as an algorithm does without ever holding that algorithm's statistics at the query.",
        case.call(probe, statistics if len(statistics) > 1 else statistics[0], cost=2),
        named("r2", "simplex"),
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "logit_lens" in results:
        yield results["logit_lens"].meta["answer"]


SECTION = Section("lens", "Where does the answer become readable?", ("logit_lens", "probe"), _steps, _answer)
