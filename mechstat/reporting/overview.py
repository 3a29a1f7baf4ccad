"""The figures that set a page's models side by side."""

from collections.abc import Mapping

import pandas as pd

from mechstat.reporting.findings import Exhibit, Findings
from mechstat.results.result import Result

#: For each analysis that is shown, its view and the one metric drawn.
_SHOWN = {
    "compare": ("distance", "distance"),
    "logit_lens": ("correlation", "pearson"),
    "patch heads": ("dots", "recovered"),
}


def overview(findings: Mapping[str, Findings]) -> dict[str, Exhibit]:
    if len(findings) == 1:
        return {}
    exhibits = {}
    for name, (view, metric) in _SHOWN.items():
        found = {label: each.exhibits[name] for label, each in findings.items() if name in each.exhibits}
        if len(found) < 2:
            continue
        first = next(iter(found.values()))
        table = pd.concat({label: each.result.table for label, each in found.items()}, names=["model"])
        table = table[table["metric"] == metric].reset_index("model").reset_index(drop=True)
        chart = first.result.views[view].model_copy(update={"metrics": (metric,), "series": "model"})
        result = Result(table, {"n": min(each.result.meta["n"] for each in found.values()), "notes": []}, {view: chart})
        exhibits[name] = Exhibit("together", first.method, result, [view])
    return exhibits
