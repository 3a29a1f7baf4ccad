"""Does a head attend like one of the well-known kinds?"""

import math
from collections import Counter
from collections.abc import Mapping

import torch

from mechstat.analysis.engine.answers import highest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.mixing import visible
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.heads.targets import Pattern, attention_targets, own_targets
from mechstat.core.episodes import Episodes
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import LEFT_OUT, SHARE, Metric
from mechstat.subject.subject import Subject

_TARGETS = {
    "self": "Attention to the position itself.",
    "previous_token": "Attention to the position just before.",
    "duplicate_token": "Attention to earlier copies of the current token.",
    "induction": "Attention to what followed earlier copies of the current token.",
    "same_label": "Attention to other examples of the same class.",
}
_NOT_SHARES = (
    "This model's patterns are not rows of probabilities, so a score is the total weight on the targets and not a "
    "share. It may lie outside 0 to 1, and even attention is no baseline for it."
)


@torch.no_grad()
@entry_point
def head_scores(
    model: Subject,
    task: Task | None = None,
    pattern: Pattern | Mapping[str, Pattern] | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The share of each head's attention that goes where a head of some kind would send it.

    The metrics are `self` and `previous_token`; for tokens, `duplicate_token` and `induction`; and for a
    labelled context, `same_label`. `meta["uniform"]` holds what even attention would score, as a mean over layers.
    All positions that have such a target count. With `queries` or `by="query"`, or where only some of the task's
    queries count, it is only those queries' positions.

    Where patterns are not rows of probabilities, as under linear attention, a score is the total signed weight
    on the targets, and has no bounds.

    Args:
        pattern: A kind of your own, or a dict of them by the name of their metric. Each is `[dest, source]`,
            or a function from episodes to that or to `[episode, dest, source]`: 1 on the targets and 0
            elsewhere, or a weight in between.
    """
    task = task_of(model, task)
    study = Study("head_scores", model, task, Request(n, seed, episodes, queries, by), default_n=512)
    shape, layout = study.model.shape, study.layout
    sites = shape.sites("pattern")
    are_shares = not study.mixing.linear
    bounds = SHARE if are_shares else (-math.inf, math.inf)
    heads = [{"layer": layer, "head": head} for layer in range(shape.n_layers) for head in range(shape.n_heads)]
    tally, uniform = Tally(study, heads), Tally(study, [{}])
    all_count = len(study.grouping.queries) == task.form.n_queries
    every_row = queries is None and all_count and not study.grouping.by_query
    rows = slice(None) if every_row else study.query_positions
    allowed = visible(layout.n_positions, shape.causal)[rows].float()
    reaches = Counter(study.mixing.windows)
    for chunk in study.sample:
        captured = model.capture(chunk.episodes, sites, queries=study.queries, trim=not every_row).activations
        patterns = torch.cat([captured[site][:, :, rows].cpu() for site in sites], 1)
        filled = model.encoding.filled(chunk.episodes)
        seen = allowed * filled[:, rows, None] * filled[:, None]
        kinds = attention_targets(task.form, layout, chunk.episodes, filled)
        for name, mask in (kinds | own_targets(pattern, layout, chunk.episodes, taken=[*kinds, LEFT_OUT.name])).items():
            targets = (mask[:, rows] * seen).expand(len(chunk.episodes), -1, -1)
            counted = targets.any(-1).double()
            share = torch.zeros(targets.shape[:2])
            for window, n_layers in reaches.items():
                near = visible(layout.n_positions, shape.causal, window)[rows]
                share += n_layers / shape.n_layers * (targets * near).sum(-1) / (seen * near).sum(-1).clamp_min(1)
            uniform.ratio(chunk, Metric(name, bounds=SHARE), share.double()[None], counted)
            mass = (patterns * targets[:, None]).sum(-1).transpose(0, 1)
            tally.ratio(chunk, Metric(name, bounds=bounds, description=_TARGETS.get(name, "")), mass.double(), counted)

    even = uniform.table()
    scores = {str(name): float(value) for name, value in even.groupby("metric", sort=False)["value"].mean().items()}
    baselines = "Even attention would score " + ", ".join(f"{v:.2f} for {k}" for k, v in scores.items()) + "."
    if not are_shares:
        study.note(_NOT_SHARES)
    views = {
        "dots": Chart(
            kind="dots",
            title="Kinds of head",
            caption=baselines if are_shares else "The weights are not probabilities, and may have either sign.",
            metrics=tuple(scores),
            value_title="share of attention" if are_shares else "total attention weight",
            axes=("layer", "head"),
        )
    }
    table = tally.table()
    answer = " ".join(highest(table, kind) for kind in scores)
    return study.result(table, views, {"uniform": even}, uniform=scores, answer=answer)
