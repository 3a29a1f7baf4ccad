"""The scores of a search's programs by size, and the choice among them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from mechstat.analysis.behaviour.adequacy import FITS
from mechstat.analysis.decompile import proof
from mechstat.analysis.decompile.author import Author
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.wording import Scores
from mechstat.analysis.engine.study import Request, Study
from mechstat.core.randomness import rng_for
from mechstat.programs.program import Program, listing_of
from mechstat.programs.running import chunk_size
from mechstat.results.chart import Chart

_METRICS = (proof.EXPLAINED.name, proof.INTERCHANGE.name, proof.BY_LAYER.name)
_FEWEST_EPISODES = 32
# Twice the size must remove 2% of what is missed, even where the constants are there to spend.
_NEARLY_FREE = 0.03
# A gather with a lower share than this is marked as doubtful.
_LITTLE = 0.2

CURVE = Chart(
    kind="lines",
    title="The scores by size",
    caption="Each point is a program that the search found, scored on the episodes that chose among them.",
    source="curve",
    metrics=_METRICS,
    value_title="share",
    axes=("n_constants",),
    axis_titles=("constants",),
    baseline=(1, 1),
)


class Point(NamedTuple):
    author: Author
    program: Program
    #: Of its constants and its operations together.
    size: float
    scores: pd.DataFrame

    @property
    def fits(self) -> bool:
        return Scores(self.scores).value(proof.EXPLAINED.name) >= FITS

    def missed(self, settings: SearchSettings) -> float:
        """What the three scores miss, weighted as in the search. One that is undefined misses nothing."""
        scores, weights = Scores(self.scores), (settings.weight_of_output, 1, 1)
        parts = [weight * (1 - scores.value(metric)) for metric, weight in zip(_METRICS, weights, strict=True)]
        return settings.good_enough + sum(part for part in parts if not math.isnan(part))


def scored(study: Study, author: Author, size: float, settings: SearchSettings) -> Point:
    """On episodes of its own, so that choosing by these scores can't flatter the proof's."""
    queries, listing = study.grouping.queries, listing_of(author.program())
    n = max(_FEWEST_EPISODES, round(settings.episodes_per_size / math.sqrt(len(queries))))
    seed = int(rng_for(study.sample.seed, "curve").integers(2**31))
    own = Study(study.analysis, study.model, study.task, Request(n, seed, queries=queries), default_n=n)
    own.sample = replace(own.sample, chunk_size=min(own.sample.chunk_size, chunk_size(listing, study.example)))
    scoring = proof.Proof(own, listing, None)
    scoring.run()
    table = scoring.tally.table()
    shares = {unit.heads: Scores(table).value(proof.SHARE.name, unit.name) for unit in scoring.units}
    program = author.program(doubted=[heads for heads, share in shares.items() if share < _LITTLE])
    return Point(author, program, size, table[table["metric"].isin(_METRICS)])


def best(points: Sequence[Point], settings: SearchSettings) -> Point:
    """Of two that are all but as good, the smaller."""
    fitting = [point for point in points if point.fits] or points
    return min(fitting, key=lambda point: point.missed(settings) * (1 + point.size) ** _NEARLY_FREE)


def knee(points: Sequence[Point], settings: SearchSettings) -> Point:
    def cost(point: Point) -> float:
        return math.log(point.missed(settings) + settings.slight) + settings.knee * point.size

    return min((point for point in points if point.fits), key=cost, default=best(points, settings))


def tables(points: Sequence[Point], chosen: Point) -> dict[str, pd.DataFrame]:
    """The scores and the texts are kept apart, since a chart makes a panel for each column that it doesn't place."""
    by_size = dict(sorted({point.program.n_constants: point for point in points}.items()))
    scores = pd.concat([point.scores.drop(columns="unit").assign(n_constants=n) for n, point in by_size.items()])
    texts = [
        {"n_constants": n, "chosen": point is chosen, "program": str(point.program)} for n, point in by_size.items()
    ]
    columns = ["n_constants", *scores.columns.drop("n_constants")]
    return {"curve": scores[columns].reset_index(drop=True), "candidates": pd.DataFrame(texts)}
