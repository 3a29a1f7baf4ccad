"""Direct attribution: what does each component write straight into the output?"""

import torch

from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.subject.subject import Subject


@torch.no_grad()
def direct_attribution(
    model: Subject,
    task: Task,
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
    study = Study("direct_attribution", model, task, n, seed, episodes, queries, by, default_n=2048)
    tally, centre = Tally(study), task.output.centre
    for chunk in study.chunks():
        output = centre(study.predict(chunk.episodes))
        terms = {name: centre(study.select(term)) for name, term in study.model.contributions(chunk.episodes).items()}
        stacked = torch.stack(list(terms.values()))
        if (stacked.sum(0) - output).abs().max() > 1e-3 * stacked.abs().max():
            raise Unavailable(
                "The components don't sum to this model's output: a hook, or a part that mechstat doesn't "
                "know, also writes to the stream. Use path_patch for direct effects."
            )
        for name, term in terms.items():
            at = {"component": name}
            tally.projection(chunk, at, "share", term, output)
            tally.rms(chunk, at, "rms", term)
            if task.output.width == 1:
                tally.mean(chunk, at, "mean", term[..., 0])
    chart = Chart(
        kind="dots",
        title="Direct attribution of the output",
        caption="The shares sum to 1. A component that works through later ones scores 0 here, however vital.",
        metrics=("share",),
        value_title="share of the output",
        axes=("component",),
        baseline=(0, 0),
    )
    return study.result(tally.table(), {"dots": chart})
