"""Which connections carry the answer?"""

from collections.abc import Iterator

from mechstat.analysis.circuits import route, wording
from mechstat.analysis.circuits.find_circuit import find_circuit
from mechstat.core.descriptions import description_of
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named, rows_of
from mechstat.results.text import first_value, listed

# A head that is left out is named if removing it does this share of the harm that removing the most needed one does.
_NEEDED = 0.25


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "find_circuit",
        "An edge joins what one part writes to what a later part reads. The circuit's edges carry the episode, and all "
        "others carry a changed copy of it. Faithfulness is 1 if the output is then the model's own, and 0 if it is no "
        "nearer than the copy's.",
        case.call(find_circuit, case.counterfactual, explanation=case.results.get("explain"), cost=4),
        named("curve"),
        slow=True,
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "find_circuit" not in results:
        return
    result = results["find_circuit"]
    meta, circuit = result.meta, result.data["circuit"]
    if circuit.empty:
        yield from meta["verdicts"]
        return
    kept, random = (first_value(rows_of(result, metric)) for metric in ("faithfulness", "faithfulness_random"))
    name = meta["counterfactual"]
    changed = description_of(task.counterfactuals()[name]) if name in task.counterfactuals() else ""
    meaning = f" ({changed[0].lower()}{changed[1:].rstrip('.')})" if changed else ""
    yield f"{meta['size']} of its {meta['n_edges']} edges have faithfulness {kept} against {name}{meaning}."
    yield f"As many random ones have {random}."
    yield from route.sentences(circuit)
    yield wording.scope(name)
    if left_out := _needed_heads(results, in_circuit=set(circuit["source"])):
        yield f"Of the heads whose removal raises the loss most, it leaves out {listed(left_out)}."


def _needed_heads(results: Results, in_circuit: set[str]) -> list[str]:
    if "ablate" not in results:
        return []
    harms = rows_of(results["ablate"], "loss_change").sort_values("value", ascending=False)
    needed = harms[(harms["low"] > 0) & (harms["value"] >= _NEEDED * harms["value"].max())]
    names = [f"L{layer}H{head}" for layer, head in zip(needed["layer"], needed["head"], strict=True)]
    return [name for name in names if name not in in_circuit]


SECTION = Section("circuit", "Which connections carry it?", ("find_circuit",), _steps, _answer, leads=True)
