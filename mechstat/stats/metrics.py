"""A metric: a name in a table, with the rule for its interval and the range that it can't leave."""

import math
from dataclasses import dataclass

from mechstat.stats import intervals, ranks
from mechstat.stats.intervals import Estimates, Rule, Terms

NON_NEGATIVE = (0, math.inf)
AT_MOST_ONE = (-math.inf, 1)


@dataclass(frozen=True)
class Metric:
    name: str
    #: By default a ratio of two totals, of which a mean is one.
    rule: Rule = intervals.ratio
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def estimate(self, terms: Terms) -> Estimates:
        return self.rule(terms).clamp(*self.bounds)


def root_mean_square(name: str) -> Metric:
    return Metric(name, intervals.root_ratio, NON_NEGATIVE)


def share_explained(name: str) -> Metric:
    """1 less the ratio of what is missed to what there is."""
    return Metric(name, intervals.one_minus_ratio, AT_MOST_ONE)


DISTANCE = Metric("distance")
PEARSON = Metric("pearson", intervals.pearson, (-1, 1))
SPEARMAN = Metric("spearman", ranks.spearman, (-1, 1))
LEFT_OUT = Metric("left_out", intervals.total)
LEFT_OUT_OF_CORRELATION = Metric("left_out_of_correlation", intervals.total)

_SCORES = {metric.name: metric for metric in [Metric("accuracy", intervals.proportion, (0, 1))]}


def score(name: str) -> Metric:
    """The metric of one of an output kind's scores. Any that isn't listed here is a plain mean."""
    return _SCORES.get(name, Metric(name))
