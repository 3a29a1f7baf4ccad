"""How a program is searched for. A result records these."""

import math

from mechstat.core.settings import Settings


class SearchSettings(Settings):
    #: Heads with less than this share of all heads' effects are left out.
    least_effect: float = 0.005
    #: Effects are measured on about this many queries.
    queries_surveyed: int = 2048
    #: Heads act as one if giving them all their mean pattern, or even attention, costs this share of their effect.
    merge_tolerance: float = 0.02
    #: Heads with a score stay merged only while it explains this share of their mean pattern.
    least_of_a_merged_pattern: float = 0.8
    #: A step sees this many episodes, over the root of their number of queries. Queries' errors are far from alike.
    episodes_per_step: int = 576
    #: A draft with more constants than this gets as many times more episodes, up to `most_scale` times.
    constants_per_batch: int = 70
    most_scale: int = 3
    #: Steps go in turn through this many batches, so that no two in a row share their noise.
    n_batches: int = 8
    #: So many more batches are never tuned on, and judge each round.
    n_checking: int = 8
    #: Long episodes are cut into prefixes with this many queries each, since attention's cost grows as the square.
    queries_per_drill: int = 48
    #: A few rows of each pattern, drawn by their importance, tell nearly as much as all.
    rows_per_pattern: int = 8
    #: In the loss, what `explained` misses counts this many times what `interchange` does, being far smaller.
    weight_of_output: float = 4.0
    #: Patterns keep one head from standing in for another. This is their weight in the first rounds, and after.
    first_weights_of_patterns: tuple[float, ...] = (0.5, 0.2)
    weight_of_patterns: float = 0.05
    #: An episode's loss counts ever less past this multiple of the 90th percentile, so that no outlier steers the fit.
    outlier: float = 5.0
    #: Rounds in which each layer's scores are grown on the real patterns, before any value is.
    pattern_rounds: int = 3
    #: A term is kept if it removes its price, a share of the loss, for each unit of size. The price is a rate over
    #: about `max_constants`, so that a large budget buys fine detail. The first rounds' rate is low, since scores are
    #: not yet of use. Each later round has its own. With `max_constants` they fall faster, and further.
    first_rate: float = 0.2
    rates: tuple[float, ...] = (0.55, 0.5, 0.45, 0.4, 0.35, 0.3, 0.25)
    rates_within_a_budget: tuple[float, ...] = (0.45, 0.3, 0.22, 0.17, 0.14, 0.12, 0.1, 0.08, *[0.06] * 7)
    #: What stands in for `max_constants` where there is none.
    usual_constants: int = 32
    #: For this share of the rounds, a draft may have `slack` times its budget of constants.
    slack: float = 1.3
    share_with_slack: float = 0.7
    #: The search ends after so many rounds in a row that leave a draft good enough or, past the count of `rates`,
    #: that remove less than `least_progress` of its loss.
    patience: int = 3
    least_progress: float = 0.03
    #: A round adds about this share of `max_constants`.
    room: float = 0.5
    #: Without `max_constants`, no draft may have more than this many constants for each team, and for two more.
    constants_per_team: int = 12
    #: The curve has up to this many programs, each with this share of the last one's size.
    n_sizes: int = 5
    shrinkage: float = 0.8
    #: Each is scored on this many episodes, over the root of their number of queries.
    episodes_per_size: int = 512
    #: The price while scores are grown on the patterns alone. Much of a pattern doesn't matter to the output.
    least_gain_of_patterns: float = 0.025
    #: A loss below this is as good as none: it is about 0.999 of `explained` and 0.995 of `interchange`.
    good_enough: float = 0.01
    #: Past the knee, a unit of size removes less than this share of what the scores miss.
    knee: float = 0.012
    #: There, this much is added to what they miss, since a reader gains little from the last few percent.
    slight: float = 0.1
    #: The most numbers at one position in the vectors on offer at one stage, and the most single numbers on offer.
    pool_width: int = 576
    pool_numbers: int = 96
    #: The most places at which one round tries to change what is read.
    n_uses: int = 72
    #: The most scores that one round tries to add to.
    n_scores: int = 4

    def scale(self, n_constants: int) -> int:
        return max(1, min(self.most_scale, math.ceil(n_constants / self.constants_per_batch)))
