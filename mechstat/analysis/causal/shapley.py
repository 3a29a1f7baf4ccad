"""Ablating every subset of a layer's heads: each head's fair share, and whether their effects add."""

from itertools import product
from math import comb

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.answers import largest
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.replacements import EPISODES_FOR_MEANS, Method, ablation
from mechstat.analysis.engine.study import Request, Study, checked, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.queries import Queries
from mechstat.core.task import Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import SHARE, Metric
from mechstat.subject.components import Component, resolve
from mechstat.subject.edits import Region
from mechstat.subject.subject import Subject

MAX_HEADS = 12

_SHAPLEY, _ADDITIVITY, _LOSS_CHANGE = Metric("shapley"), Metric("additivity", bounds=SHARE), Metric("loss_change")


@torch.no_grad()
@entry_point
def shapley(
    model: Subject,
    task: Task | None = None,
    layer: int = 0,
    method: Method = "mean",
    *,
    n_mean: int = EPISODES_FOR_MEANS,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Each head's `shapley` share of the rise in loss when all of a layer's heads are ablated.

    `additivity`, in a row with no head, is the share of the output's variation across the subsets that a sum
    of one term per head explains: 1 if heads vote independently. `data["subsets"]` has each `loss_change`.
    `method` and `n_mean` are those of `ablate`.
    """
    task = task_of(model, task)
    study = Study("shapley", model, task, Request(n, seed, episodes, queries, by), default_n=512)
    site, n_heads = resolve(Component("head", layer), study.model.shape, study.layout).site, model.shape.n_heads
    require(
        n_heads <= MAX_HEADS, f"{n_heads} heads have too many subsets (the limit is {MAX_HEADS} heads). Use ablate."
    )
    replacement, meta = ablation(study, [site], method, n_mean)
    member = torch.tensor(list(product((0.0, 1.0), repeat=n_heads)), dtype=torch.float64)
    subsets = [tuple(row.nonzero()[:, 0].tolist()) for row in member[1:]]
    patches = [[Region(site, heads)] for heads in subsets]
    tally = Tally(study, [*({"layer": site.layer, "head": head} for head in range(n_heads)), {"layer": site.layer}])
    per_subset = Tally(study, [{"ablated": " ".join(f"H{head}" for head in heads)} for heads in subsets])

    for chunk, base, edits in replacement:
        # The first subset is the empty one, which is the base run.
        outputs = checked(base.prediction).repeat(len(member), 1, 1, 1)
        for indices, predictions in base.patched(patches, edits):
            outputs[1:][indices] = checked(predictions)
        losses = study.scores(outputs, chunk.episodes)["loss"]
        values = torch.stack([_shapley_value(head, member, losses) for head in range(n_heads)])
        tally.mean(chunk, _SHAPLEY, values, slice(n_heads))
        additive, whole = _additive_variance(member, task.output.centre(outputs))
        tally.ratio(chunk, _ADDITIVITY, additive[None], whole, [n_heads])
        per_subset.mean(chunk, _LOSS_CHANGE, losses[1:] - losses[0])

    chart = Chart(
        kind="dots",
        title="Shapley values of the heads",
        caption="The values sum to the rise in loss when the whole layer's heads are ablated.",
        metrics=("shapley",),
        value_title=f"share of the rise in loss ({task.output.unit})",
        axes=("layer", "head"),
        baseline=(0, 0),
    )
    table, data = tally.table(), {"subsets": per_subset.table()}
    return study.result(table, {"dots": chart}, data, **meta, answer=largest(table, _SHAPLEY.name))


def _shapley_value(
    head: int, member: Float[Tensor, "subset head"], losses: Float[Tensor, "subset episode query"]
) -> Float[Tensor, "episode query"]:
    """The head's marginal effect, averaged over every order in which the heads could be ablated."""
    n_heads, without = member.shape[1], member[:, head] == 0
    chance = member.new_tensor([1 / (n_heads * comb(n_heads - 1, int(size))) for size in member[without].sum(1)])
    # Subsets are listed in binary order, so those with the head line up with those without it.
    return einsum(chance, losses[~without] - losses[without], "subset, subset e q -> e q")


def _additive_variance(
    member: Float[Tensor, "subset head"], outputs: Float[Tensor, "subset episode query out"]
) -> tuple[Float[Tensor, "episode query"], Float[Tensor, "episode query"]]:
    """The variance across subsets that main effects explain, and all of it. The design is orthogonal."""
    outputs = outputs - outputs[0]
    main_effects = einsum(2 * member - 1, outputs, "subset head, subset e q out -> head e q out") / len(member)
    return main_effects.square().sum((0, -1)), outputs.var(0, correction=0).sum(-1)
