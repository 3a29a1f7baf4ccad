"""The formulas and the circuits of the bundled models that `docs/` discusses, and how far the formulas go.

Name some bundled models to rebuild only their formulas.
"""

import sys
import time

import pandas as pd
import torch
from common import fill, fill_rows, keep

import mechstat
from mechstat.checkpoints import zoo
from mechstat.results.text import with_interval

PRINTED = [("markov-1-3", 0), ("mean-shift", 0), ("mean-shift", 2), ("variance", 0)]
#: A construction of seven layers, whose program is known.
LEFT_OUT = {"order-switch"}
#: Each circuit's counterfactual, and how the task is changed.
CIRCUITS = {
    ("mean-shift", 0): ("flip_labels", {}),
    ("mean-shift", 2): ("flip_labels", {}),
    ("markov-1-3", 0): (None, {"length": 48}),
}


def formulas(name: str, seed: int) -> dict[str, object]:
    model, began = mechstat.load(name, seed=seed), time.process_time()
    result = mechstat.explain(model, model.task)
    seconds, roles = time.process_time() - began, result.data["heads"]["role"]
    if (name, seed) in PRINTED:
        fill(f"formulas {name} {seed}", f"```text\n{result.meta['summary']}\n```")
    measures = result.table.set_index("metric")[["value", "low", "high"]]
    by_head = result.table.query("metric != 'coefficient'").pivot_table("value", ["layer", "head"], "metric")
    with_formulas = by_head.loc[result.data["heads"].query("formula != ''").set_index(["layer", "head"]).index]
    has_sinks = "faithfulness_without_sinks" in measures.index
    return {
        "Model": f"`{name}`" + (f", seed {seed}" if seed else ""),
        "Faithfulness": with_interval(*measures.loc["faithfulness"]),
        "Without sinks": with_interval(*measures.loc["faithfulness_without_sinks"]) if has_sinks else "",
        "With values": with_interval(*measures.loc["faithfulness_with_values"]),
        "Unexplained heads": f"{(roles == 'unexplained').sum()} of {len(roles)}",
        "Terms": (measures.index == "coefficient").sum(),
        "Worst formula": f"{(with_formulas['distance'] / with_formulas['distance_uniform']).max():.2f}",
        "CPU seconds": round(seconds),
    }


def circuit(name: str, seed: int) -> dict[str, object]:
    model, (counterfactual, changes) = mechstat.load(name, seed=seed), CIRCUITS[name, seed]
    began = time.process_time()
    result = mechstat.find_circuit(model, model.task.replace(**changes), counterfactual)
    seconds = time.process_time() - began
    fill(f"circuit {name} {seed}", f"```text\n{result.meta['summary']}\n```")
    measures = {metric: result.value(metric) for metric in ("faithfulness", "completeness", "cpr")}
    return {"model": name, "seed": seed, "edges": result.meta["size"], **measures, "cpu_seconds": seconds}


def of_models(names: list[str]) -> None:
    models = [(name, seed) for name in names for seed in zoo.seeds(name) if not seed or name == "mean-shift"]
    fill_rows("formulas", pd.DataFrame(formulas(*which) for which in models))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if not sys.argv[1:]:
        keep("circuits", pd.DataFrame(circuit(*which) for which in CIRCUITS))
    of_models(sys.argv[1:] or [name for name in zoo.names() if name not in LEFT_OUT])
