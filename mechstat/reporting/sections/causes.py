"""Which components cause the output?"""

from collections.abc import Iterator

import pandas as pd

from mechstat.analysis.causal.ablate import ablate
from mechstat.analysis.causal.direct_attribution import direct_attribution
from mechstat.analysis.causal.patch import patch
from mechstat.analysis.engine.replacements import EPISODES_FOR_MEANS
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named, rows_of
from mechstat.results.text import first_value

_MOST_PATCHED_POSITIONS, _FEWEST_FOR_MEANS = 40, 32
# A part whose effect is less than this share of the largest goes unnamed.
_MINOR = 0.05


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "patch heads",
        f"One head's output at a time is taken from a changed copy of the episode: {case.counterfactual}. "
        "It recovers 1 if the model's output then changes as it does for the whole copy.",
        case.call(patch, cost=8),
        named("dots", "effect"),
    )
    if case.model.shape.has_mlps:
        run = case.call(patch, site="mlp_out", by_position=False, cost=8)
        yield Step("patch MLPs", "The same for each MLP's output.", run, named("dots"))
    sites = [kind for kind in ("resid_pre", "attn_out", "mlp_out") if kind in case.model.shape.site_kinds()]
    sites = sites or ["resid_pre"]  # whose refusal says what would enable it
    if case.n_positions <= _MOST_PATCHED_POSITIONS:
        where, run = "one position at a time", case.call(patch, site=sites, cost=32)
    else:
        where, last = "at the last query, which alone is scored, or before it", case.queries[-1]
        (position,) = case.model.layout(case.task.sample(1, case.seed)).query_positions([last])
        is_final = position == case.n_positions - 1 or not position
        positions = ["context", "query"] if is_final else [list(range(position)), position]
        run = case.call(patch, site=sites, positions=positions, queries=last, cost=4)
    yield Step("patch layers", f"The same for the stream and for what each layer writes, {where}.", run, slow=True)
    n_mean = min(EPISODES_FOR_MEANS, max(_FEWEST_FOR_MEANS, case.affordable))
    yield Step(
        "ablate",
        f"One head's output at a time, replaced by its mean over {n_mean} other episodes.",
        case.call(ablate, n_mean=n_mean, cost=8),
        named("dots"),
        slow=True,
    )
    if case.model.shape.has_mlps:
        run = case.call(ablate, site="mlp_out", by_position=False, n_mean=n_mean, cost=8)
        yield Step("ablate MLPs", "The same for each MLP's output.", run, named("dots"), slow=True)
    yield Step(
        "direct_attribution",
        "The output split into what each component wrote straight into it.",
        case.call(direct_attribution, cost=8),
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "patch heads" in results:
        patched = results["patch heads"]
        change, leaders = (
            patched.meta["counterfactual"],
            _leaders(results, ("patch heads", "patch MLPs"), "recovered", 3),
        )
        if patched.meta["unmoved"]:
            yield f"{change} leaves the output unmoved, so patching has nothing to trace."
        elif leaders:
            yield f"Patched alone, the parts that recover the largest shares of the effect of {change} are {leaders}."
        else:
            yield f"No single part clearly carries the effect of {change}."
    if "ablate" in results:
        leader = _leaders(results, ("ablate", "ablate MLPs"), "loss_change", 1)
        yield (
            f"Mean ablation raises the loss most for {leader}."
            if leader
            else "No single part's ablation clearly raises the loss."
        )


def _leaders(results: Results, steps: tuple[str, str], metric: str, count: int) -> str:
    """Among the heads and the MLPs."""
    rows = pd.concat([rows_of(results[step], metric) for step in steps if step in results], ignore_index=True)
    top = rows[rows["low"] > 0].nlargest(count, "value")
    top = top[top["value"] >= _MINOR * top["value"].max()]
    names = [
        f"L{layer} MLP" if pd.isna(head) else f"L{layer}H{head:.0f}"
        for layer, head in zip(top["layer"], top["head"], strict=True)
    ]
    return ", ".join(f"{name} at {first_value(top[index:])}" for index, name in enumerate(names))


SECTION = Section("causes", "Which components cause it?", ("patch", "ablate", "direct_attribution"), _steps, _answer)
