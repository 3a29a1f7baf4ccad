"""Direct attribution: what does each component write straight into the output?"""

import torch

from mechstat.analysis.engine.answers import largest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.study import Request, Study, checked, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import Metric, root_mean_square
from mechstat.subject.decomposition import decompose
from mechstat.subject.graph import Graph
from mechstat.subject.subject import Subject


@torch.no_grad()
@entry_point
def direct_attribution(
    model: Subject,
    task: Task | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Split the output into one term per component, with each norm held at the scale that it used.

    For a term c of the output y, `share` is sum(c y) / sum(y²), and the shares sum to 1. `mean` and `rms`
    are the term's own mean (for a scalar output) and size.
    """
    task = task_of(model, task)
    study = Study("direct_attribution", model, task, Request(n, seed, episodes, queries, by), default_n=2048)
    names = [*(writer.name for writer in Graph(study.model.shape).writers), "biases"]
    tally, centre = Tally(study, [{"component": name} for name in names]), task.output.centre
    for chunk in study.sample:
        prediction, parts = decompose(study.model, chunk.episodes, study.queries)
        output = centre(checked(prediction))
        terms = centre(torch.stack([parts[name] for name in names]).cpu().double())
        if (terms.sum(0) - output).abs().max() > 1e-3 * terms.abs().max():
            raise Unavailable(
                "The components don't sum to this model's output: a hook, or a part that mechstat doesn't "
                "know, also writes to the stream. Use path_patch for direct effects."
            )
        tally.slope(chunk, Metric("share"), terms, output)
        tally.mean_square(chunk, root_mean_square("rms"), terms)
        if task.output.width == 1:
            tally.mean(chunk, Metric("mean"), terms[..., 0])
    chart = Chart(
        kind="dots",
        title="Direct attribution of the output",
        caption="The shares sum to 1. A component that works through later ones scores 0 here, however vital.",
        metrics=("share",),
        value_title="share of the output",
        axes=("component",),
        baseline=(0, 0),
    )
    table = tally.table()
    return study.result(table, {"dots": chart}, answer=largest(table, "share"))
