"""Which algorithm each bundled model runs, and which each layer of the regression models has reached.

Name some models to make only their rows of the first table.
"""

import sys

import pandas as pd
from common import fill, fill_rows, markdown

import mechstat
from mechstat.checkpoints import zoo

BY_DEPTH = ("regression-5-10", "regression-10", "regression-20-long")


def verdict(name: str) -> dict[str, object]:
    result = mechstat.identify(mechstat.load(name))
    best, opening = result.meta["best"], result.meta["verdicts"][0].partition(", explaining")[0]
    return {
        "Model": f"`{name}`",
        "Nearest family": opening.removeprefix("Nearest to ") if best else "None fits",
        "`explained`": f"{result.value('explained', family=best):.3f}" if best else "",
        "Tied with": result.data["verdicts"]["tied"].item(),
        "`context`": f"{result.value('context'):.2f}",
    }


def share(explained: float) -> str:
    if explained > 0:
        return f"{explained:.2f}"
    return "diverges" if explained < -100 else "nothing"


def by_depth(name: str) -> pd.DataFrame:
    """After each layer, the share that each iterative family explains, and its number of steps."""
    model = mechstat.load(name)
    result = mechstat.identify(model, model.task, ["gradient_descent", "newton"], site="resid_post", n=512)
    rows = []
    for layer, (_, at_site) in enumerate(result.table.groupby("site", sort=False)):
        row = {"Model": f"`{name}`", "After layer": layer}
        for family, own in at_site.groupby("family"):
            steps, low, high = own.query("parameter == 'steps'")[["value", "low", "high"]].iloc[0].astype(int)
            explained = own.query("metric == 'explained'")["value"].item()
            row |= {f"`{family}`: steps": f"{steps} [{low}, {high}]", f"`{family}`: explained": share(explained)}
        rows.append(row)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    fill_rows("algorithms", pd.DataFrame(map(verdict, sys.argv[1:] or filter(zoo.seeds, zoo.names()))))
    if not sys.argv[1:]:
        fill("algorithms by depth", markdown(pd.concat(map(by_depth, BY_DEPTH))))
