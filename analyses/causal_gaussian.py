"""Do first-layer heads vote, does OV alignment predict effect, and where are the shift and the norm used?"""

from collections.abc import Callable

import pandas as pd
from common import keep, ours_and_theirs, rows
from scipy import stats

import mechstat
from mechstat import Component

FIRST_LAYER, N = [Component("head", 0)], 1024
task_a, task_b = mechstat.tasks.MeanShift(), mechstat.tasks.Variance()


def voting(model: mechstat.Model) -> pd.DataFrame:
    """The share of a label flip's effect that the first layer's heads carry, and by which route."""
    flip = (model, task_a, "flip_labels")
    measures = {
        "layer 0, all routes": (mechstat.patch(*flip, together=FIRST_LAYER, n=N), "recovered"),
        "layer 0, round layer 1's heads": (
            mechstat.path_patch(*flip, FIRST_LAYER, through_mlps=True, n=N),
            "recovered",
        ),
        "layer 1": (mechstat.patch(*flip, together=[Component("head", 1)], n=N), "recovered"),
        "layer 0 additivity": (mechstat.shapley(model, task_a, 0, n=256), "additivity"),
        "layer 1 additivity": (mechstat.shapley(model, task_a, 1, n=256), "additivity"),
        "layer 1 ablated": (
            mechstat.ablate(model, task_a, together=[Component("head", 1)], n=2 * N),
            "accuracy_change",
        ),
    }
    tables = [rows(result, metric, measure=name) for name, (result, metric) in measures.items()]
    return pd.concat(tables)[["measure", "metric", "value", "low", "high"]]


def heads(model: mechstat.Model) -> pd.DataFrame:
    results = {
        "ov_cosine": (mechstat.ov_alignment(model), "cosine"),
        "flip_labels": (mechstat.patch(model, task_a, "flip_labels", n=512), "recovered"),
        "shift_context": (mechstat.patch(model, task_a, "shift_context", n=512), "recovered"),
        "ablation": (mechstat.ablate(model, task_a, n=N), "loss_change"),
    }
    columns = {
        name: rows(result, metric).set_index(["layer", "head"])["value"] for name, (result, metric) in results.items()
    }
    return pd.DataFrame(columns).reset_index()


def ov_against_effect(table: pd.DataFrame) -> pd.DataFrame:
    """Spearman's correlation over all the models' heads in a layer."""
    return pd.DataFrame(
        {"layer": layer, "effect": effect}
        | {
            name: stats.spearmanr(cosine, part[effect]).statistic
            for name, cosine in {"signed": part["ov_cosine"], "absolute": part["ov_cosine"].abs()}.items()
        }
        for layer, part in table.groupby("layer")
        for effect in ("flip_labels", "ablation")
    )


def variable(model: mechstat.Model, task: mechstat.Task, name: str, rank: int, sites: list[str]) -> pd.DataFrame:
    """Where a variable can be read at the query, and whether swapping its subspace acts as swapping it would."""
    probed = rows(mechstat.probe(model, task, name, n=2 * N), "r2", "r2_untrained")
    swapped = rows(mechstat.interchange(model, task, name, sites, rank=rank, n=512), "explained", "distance")
    return pd.concat([probed, swapped.assign(metric=swapped["metric"] + "_" + swapped.pop("subspace"))])


def each(models: dict[str, mechstat.Model], analysis: Callable[..., pd.DataFrame], *args: object) -> pd.DataFrame:
    tables = {label: analysis(model, *args) for label, model in models.items()}
    return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)


if __name__ == "__main__":
    models_a, models_b = ours_and_theirs("mean-shift"), ours_and_theirs("variance")
    keep("causal_voting", each(models_a, voting))
    keep("causal_heads", by_head := each(models_a, heads))
    keep("causal_ov", ov_against_effect(by_head))
    keep("causal_shift", each(models_a, variable, task_a, "centred_query", 16, ["blocks.0.hook_resid_post"]))
    sites = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_mid"]
    keep("causal_norm", each(models_b, variable, task_b, "squared_norm", 2, sites))
