"""The tables of many runs as one, with means over seeds."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from mechstat.analysis.grid.points import MOMENT, Outcome
from mechstat.results.chart import MEAN_OVER_SEEDS
from mechstat.results.text import MEASURE_COLUMNS
from mechstat.stats.intervals import t_quantile
from mechstat.stats.metrics import within


def joined_table(outcomes: Sequence[Outcome], sparse: Sequence[str]) -> pd.DataFrame:
    """`sparse` names the metrics that are zero in a row that a run lacks."""
    table = pd.concat(_filled_and_placed(outcomes, sparse), ignore_index=True)
    if table["seed"].nunique() == 1:
        return table
    return pd.concat([table, _mean_over_seeds(table, _widest_bounds(outcomes))], ignore_index=True)


def _widest_bounds(outcomes: Sequence[Outcome]) -> dict[str, tuple[float, float]]:
    """Runs may disagree: a head's score is a share under softmax, and has no bounds under linear attention."""
    bounds: dict[str, tuple[float, float]] = {}
    for outcome in outcomes:
        for metric, ends in outcome.result.meta.get("bounds", {}).items():
            all_ends = [*map(float, ends), *bounds.get(metric, ())]
            bounds[metric] = min(all_ends), max(all_ends)
    return bounds


def _filled_and_placed(outcomes: Sequence[Outcome], sparse: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Each table with its place. A term that one run lacks is zero there, and must count so in a mean or a curve."""
    # By shape, since a head that a model doesn't have is not one without terms.
    zeros = {}
    for shape in {each.run.model.shape for each in outcomes}:
        rows = pd.concat([each.result.table for each in outcomes if each.run.model.shape == shape])
        zeros[shape] = rows[rows["metric"].isin(sparse)].assign(value=0.0, low=np.nan, high=np.nan).drop_duplicates()
    for outcome in outcomes:
        table = outcome.result.table
        if sparse:
            both = pd.concat([table, zeros[outcome.run.model.shape]], ignore_index=True)
            table = both.drop_duplicates([*outcome.result.coordinates, "metric"], ignore_index=True)
        yield table.drop(columns=MEASURE_COLUMNS).assign(**outcome.place).join(table[MEASURE_COLUMNS])


def _mean_over_seeds(table: pd.DataFrame, bounds: Mapping[str, tuple[float, float]]) -> pd.DataFrame:
    keys = [name for name in table if name not in ("seed", "value", "low", "high")]
    rows = table.groupby(keys, sort=False, dropna=False)["value"]
    with np.errstate(invalid="ignore"):  # infinite values have no spread
        summary = rows.agg(value="mean", spread="std", n="size", n_answered="count").reset_index()
    # A seed's NaN makes the mean NaN: dropping it quietly would change what the mean is of.
    summary["value"] = summary["value"].where(summary["n_answered"] == summary["n"])
    half_width = summary["n"].map(t_quantile) * summary["spread"] / np.sqrt(summary["n"])
    means = summary.assign(seed=MEAN_OVER_SEEDS, low=summary["value"] - half_width, high=summary["value"] + half_width)
    for metric, ends in bounds.items():
        chosen, estimates = means["metric"] == metric, ["value", "low", "high"]
        cut_off = within(torch.tensor(means.loc[chosen, estimates].to_numpy(float)), ends)
        means.loc[chosen, estimates] = cut_off.numpy()
    return means[list(table.columns)]


def first_seen(table: pd.DataFrame, sparse: Sequence[str]) -> pd.DataFrame:
    """For each run and each such row, the step from which it stays to the end of training."""
    rows = table[table["metric"].isin(sparse) & (table["seed"] != MEAN_OVER_SEEDS)]
    keys = [name for name in rows if name not in (*MOMENT, *MEASURE_COLUMNS[1:])]
    absent_at = rows["step"].where(rows["value"] == 0, -1)
    last_absent = absent_at.groupby([rows[key] for key in keys], dropna=False).transform("max")
    return rows[rows["step"] > last_absent].drop_duplicates(keys)[[*keys, "step"]].reset_index(drop=True)


def at_the_end(table: pd.DataFrame, grid: Sequence[str]) -> pd.DataFrame:
    """The rows of the last snapshot at each point of the grid."""
    return table[table["step"] == table.groupby(list(grid))["step"].transform("max")].reset_index(drop=True)
