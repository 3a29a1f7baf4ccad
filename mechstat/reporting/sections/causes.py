"""Which components cause the output?"""

from collections.abc import Iterator

import pandas as pd

from mechstat.analysis.causal.ablate import ablate
from mechstat.analysis.causal.direct_attribution import direct_attribution
from mechstat.analysis.causal.patch import patch
from mechstat.analysis.engine.replacements import EPISODES_FOR_MEANS
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, first_value, named, rows_of
from mechstat.results.text import label

_MOST_PATCHED_POSITIONS, _FEWEST_FOR_MEANS = 40, 32
# A head whose effect is less than this share of the largest goes unnamed.
_MINOR = 0.05


def _steps(case: Case) -> Iterator[Step]:
    counterfactual = next(iter(case.task.counterfactuals()), None)
    yield Step(
        "patch heads",
        f"One head's output at a time, taken from the episode under the counterfactual {counterfactual}.",
        case.call(patch, cost=8),
        named("dots", "effect"),
    )
    sites = [kind for kind in ("resid_pre", "attn_out", "mlp_out") if kind in case.model.shape.site_kinds()]
    if case.n_positions <= _MOST_PATCHED_POSITIONS:
        where, run = "one position at a time", case.call(patch, site=sites, cost=32)
    else:
        where = "at the last query, which alone is scored, or before it"
        run = case.call(patch, site=sites, positions=["context", "query"], queries=-1, cost=4)
    yield Step("patch layers", f"The same for the stream and for what each layer writes, {where}.", run)
    n_mean = min(EPISODES_FOR_MEANS, max(_FEWEST_FOR_MEANS, case.affordable))
    yield Step(
        "ablate",
        f"One head's output at a time, replaced by its mean over {n_mean} other episodes.",
        case.call(ablate, n_mean=n_mean, cost=8),
        named("dots"),
    )
    yield Step(
        "direct_attribution",
        "The output split into what each component wrote straight into it.",
        case.call(direct_attribution, cost=8),
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "patch heads" in results:
        patched = results["patch heads"]
        change, leaders = patched.meta["counterfactual"], _leaders(rows_of(patched, "recovered"), 3)
        if patched.meta["unmoved"]:
            yield f"{change} leaves the output unmoved, so patching has nothing to trace."
        elif leaders:
            yield f"Patched alone, the heads that recover the largest shares of the effect of {change} are {leaders}."
        else:
            yield f"No single head clearly carries the effect of {change}."
    if "ablate" in results:
        leader = _leaders(rows_of(results["ablate"], "loss_change"), 1)
        yield (
            f"Mean ablation raises the loss most for {leader}."
            if leader
            else "No single head's ablation clearly raises the loss."
        )


def _leaders(rows: pd.DataFrame, count: int) -> str:
    top = rows[rows["low"] > 0].nlargest(count, "value")
    top = top[top["value"] >= _MINOR * top["value"].max()]
    names = [label({"layer": layer, "head": head}) for layer, head in zip(top["layer"], top["head"], strict=True)]
    return ", ".join(f"{name} at {first_value(top[index:])}" for index, name in enumerate(names))


SECTION = Section("causes", "What causes it?", _steps, "Which components cause it?", _answer)
