"""The figures of an explanation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from mechstat.analysis.engine.study import Study
from mechstat.analysis.heads.formulas.formula import Formulas
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.episodes import Episodes
from mechstat.core.heads import Head
from mechstat.results.chart import Chart
from mechstat.subject.sites import Site

_MOST_POSITIONS, _MOST_HEADS, _FEW = 40, 16, 5


def charts(unit: str) -> dict[str, Chart]:
    return {
        "cost": Chart(
            kind="dots",
            title="What each head costs under its formula, and under even attention",
            caption="A formula has explained a head if its dot lies far to the left of that of even attention.",
            metrics=("distance", "distance_uniform"),
            value_title=f"distance from the model ({unit})",
            axes=("layer", "head"),
        ),
        "curve": Chart(
            kind="lines",
            title="Faithfulness by the number of terms",
            caption="0 is even attention in every head, and 1 is the model itself.",
            source="curve",
            metrics=("faithfulness",),
            value_title="faithfulness",
            axes=("terms",),
            axis_titles=("most terms in a head",),
        ),
        "terms": Chart(
            kind="dots",
            title="What each term is worth",
            caption="A term's share of what its layer's formulas save over even attention, whichever heads have it.",
            metrics=("importance",),
            value_title=f"importance ({unit})",
            axes=("layer", "term"),
        ),
    }


@torch.no_grad()
def pattern_figures(
    study: Study, surveyed: Survey, formulas: Formulas, heads: Sequence[Head]
) -> tuple[dict[str, Chart], dict[str, pd.DataFrame]]:
    """Each head's real pattern and its formula's, on a typical episode, at the rows that reach a query."""
    sites = study.model.shape.sites("pattern")
    example = typical_episode(study, sites)
    real, fitted = study.capture(example, sites, trim=False).activations, formulas.by_layer(formulas.scene(example))
    views, tables = {}, {}
    for head in heads[:_MOST_HEADS]:
        dests = (
            surveyed.importance[head].nonzero()[:_MOST_POSITIONS, 0].numpy()
            if surveyed.importance[head].any()
            else np.arange(1)
        )
        is_cropped = surveyed.importance[head].count_nonzero() > _MOST_POSITIONS
        n_sources = dests[-1] + 1 if study.model.shape.causal else study.layout.n_positions
        dest, source = (grid.ravel() for grid in np.meshgrid(dests, np.arange(n_sources), indexing="ij"))
        patterns = {"the model": real[Site("pattern", head.layer)].cpu(), "the formula": fitted[head.layer]}
        places = pd.DataFrame({"dest": dest, "source": source, "metric": "attention"})
        parts = [
            places.assign(
                value=pattern[0, head.head].double().numpy()[dest, source], low=np.nan, high=np.nan, pattern=name
            )
            for name, pattern in patterns.items()
        ]
        tables[str(head)] = pd.concat(parts, ignore_index=True)[["pattern", *places, "value", "low", "high"]]
        views[str(head)] = Chart(
            kind="heatmap",
            title=f"The pattern of {head}, and its formula's",
            caption="On one held-out episode. The formula's is computed from the inputs, without the model."
            + (f" Only the first {_MOST_POSITIONS} rows are shown." if is_cropped else ""),
            source=str(head),
            metrics=("attention",),
            value_title="attention",
            axes=("source", "dest"),
            axis_titles=("position attended to", "attending"),
        )
    return views, tables


def typical_episode(study: Study, sites: Sequence[Site]) -> Episodes:
    """The middle one of a few, by how sharp attention is. The first might be one token over and over."""
    few = study.examples[:_FEW]
    patterns = study.capture(few, sites, trim=False).activations.values()
    sharpness = torch.stack([pattern.square().sum((1, 2, 3)) for pattern in patterns]).sum(0)
    index = int(sharpness.median(0).indices)
    return few[index : index + 1]
