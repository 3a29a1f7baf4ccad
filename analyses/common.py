"""Where the scripts keep what they make, and which models they look at."""

import os
import re
from pathlib import Path

import pandas as pd

import mechstat
from mechstat.results.text import with_interval

HERE = Path(__file__).parent
TABLES, FIGURES, RUNS = HERE / "tables", HERE / "figures", HERE.parent / "runs"
SEEDS = (0, 1, 2)


def keep(name: str, table: pd.DataFrame) -> None:
    table.to_csv(TABLES / f"{name}.csv", index=False, float_format="%.4g")
    print(f"\n{name}\n{table.to_string(index=False, max_rows=80, float_format='{:.4g}'.format)}")


def fill(name: str, text: str) -> None:
    """Put the text between the two lines `<!-- name -->` and `<!-- end -->` of whichever pages have them."""
    between = re.compile(f"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    pages = [
        page
        for page in (HERE.parent / "README.md", HERE / "listings.md", *(HERE.parent / "docs").rglob("*.md"))
        if between.search(page.read_text("utf-8"))
    ]
    if not pages:
        raise SystemExit(f"No page has a place for {name}.")
    for page in pages:
        page.write_text(between.sub(lambda _: f"{text}\n", page.read_text("utf-8"), count=1), "utf-8")


def fill_rows(name: str, table: pd.DataFrame) -> None:
    """Fill some rows of a page's table, and keep the others. A row is known by its first cell."""
    place = re.compile(f"<!-- {re.escape(name)} -->\n(.*?)<!-- end -->", re.DOTALL)
    (old,) = (
        found[1] for page in (HERE.parent / "docs").rglob("*.md") if (found := place.search(page.read_text("utf-8")))
    )
    heading, rule, *new = markdown(table).splitlines()
    by_first_cell = {line.split("|")[1].replace("`", ""): line for line in (*old.splitlines()[2:], *new)}
    fill(name, "\n".join([heading, rule, *(by_first_cell[cell] for cell in sorted(by_first_cell))]))


def markdown(table: pd.DataFrame) -> str:
    lines = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def tabulate(name: str, table: pd.DataFrame, down: list[str], along: str) -> None:
    """Fill a page's table with a result's rows, as "value [low, high]"."""
    cells = table.assign(cell=[with_interval(*row) for row in table[["value", "low", "high"]].to_numpy()])
    pivoted = cells.pivot_table("cell", down, along, aggfunc="first", sort=False)
    fill(name, markdown(pivoted.fillna("").reset_index().astype(str)))


def picture(name: str, result: mechstat.Result, view: str) -> None:
    """A figure that a page shows. It needs Chromium."""
    result.export(HERE.parent / "docs/findings/figures" / f"{name}.svg", view, width=6.5)


def draw(name: str, result: mechstat.Result, view: str | None = None) -> None:
    result.export(FIGURES / f"{name}.html", view)


def rows(result: mechstat.Result, *metrics: str, **columns: object) -> pd.DataFrame:
    """Some of a result's metrics, with constant columns in front."""
    table = result.table[result.table["metric"].isin(metrics)]
    return table.assign(**columns)[[*columns, *table]]


def authors(folder: str) -> dict[int, mechstat.Model]:
    """Chaudhry and Gadkari's own checkpoints in one folder, by seed. They are not ours to ship."""
    reference = os.environ.get("MECHSTAT_REFERENCE_DATA")
    if not reference:
        raise SystemExit("This needs the authors' checkpoints. analyses/README.md says where to get them.")
    models = [mechstat.load(path) for path in sorted(Path(reference, "lrt", folder).glob("*.pt"))]
    return {model.meta["seed"]: model for model in models}


def ours_and_theirs(name: str) -> dict[str, mechstat.Model]:
    theirs = authors({"mean-shift": "task_A_regular", "variance": "task_B_regular"}[name])
    ours = {f"ours {seed}": mechstat.load(name, seed=seed) for seed in SEEDS}
    return ours | {f"authors {seed}": model for seed, model in theirs.items()}
