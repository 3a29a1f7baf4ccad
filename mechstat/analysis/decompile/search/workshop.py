"""What a search does to a draft, each time on the next batch of drills."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, permutations

from mechstat.analysis.decompile.search.descent import Slope, descended
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch, Coach
from mechstat.analysis.decompile.search.expressions import depth_of
from mechstat.analysis.decompile.search.growing import grown
from mechstat.analysis.decompile.search.loss import Loss
from mechstat.analysis.decompile.search.offers import Menu, uses_in
from mechstat.analysis.decompile.search.pool import pools_of
from mechstat.analysis.decompile.search.pruning import Pruner, Quota, straightened
from mechstat.analysis.decompile.search.rewriting import handed_over
from mechstat.analysis.decompile.search.rounding import rounded
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.search.teams import Survey, Team
from mechstat.analysis.decompile.search.tidying import pinned, simplified
from mechstat.analysis.decompile.search.trial import Trial
from mechstat.core.randomness import rng_for

# One pass of pruning cuts at most this share of the constants, since the others must be tuned to make up for them.
_MOST_CUT = 0.25
# A size this near to the one that is wanted isn't worth another pass.
_NEAR = 1.12
_BATCHES_FOR_RANKING = 3
_ROOM_IN_A_SCORE = 2.5
# A move is tried if it promises this share of its price, since tuning may make more of it.
_HOPE = 0.6
# The strides of tuning.
_AFTER_GROWING, _AFTER_PRUNING, _POLISHING = (1, 1, 0.8, 0.5), (0.8, 0.4), (0.8, 0.6, 0.4, 0.3)
# Where a merged team's pattern is near the least that is allowed, its weight is multiplied by this.
_MARGIN, _TIGHTENING, _MOST_TIGHTENINGS, _TIGHTEST = 0.04, 3.0, 2, 100.0


class Workshop:
    """It has `scale` times the usual drills. One that is only `for_patterns` runs no swaps, and is quick to set up."""

    def __init__(self, survey: Survey, settings: SearchSettings, scale: int = 1, for_patterns: bool = False) -> None:
        self._survey, self._settings = survey, settings
        self._rng = rng_for(survey.study.sample.seed, "search")
        coach = Coach(survey, settings, swapping=not for_patterns)
        n_batches, n_checking = (3, 1) if for_patterns else (scale * settings.n_batches, settings.n_checking)
        self._batches = cycle(coach.batches(n_batches, "search"))
        self._checking = [drill for batch in coach.batches(n_checking, "checking") for drill in batch]
        self._pattern_weights = {team.score: team.pattern_weight for team in survey.teams}
        self._checked: dict[Draft, float] = {}
        self.weight_of_patterns = 1.0
        #: The share of the loss that a unit of size must remove.
        self.price = 0.0

    def with_scores(self, draft: Draft, depth: int) -> Draft:
        """With the scores of one depth grown on the real patterns alone."""
        settings, rng, loss = self._settings, self._rng, replace(self._loss, with_outputs=False)
        teams = [team for team in self._open_teams(draft) if depth_of(team.score) == depth and not team.is_even]
        for batch in islice(self._batches, settings.pattern_rounds if teams else 0):
            pools = pools_of(draft, batch, depth + 1, settings, rng)
            menu = Menu(draft, teams, pools, uses_in(draft, depth, settings.n_uses, rng), batch[0])
            larger = grown(menu, loss, batch, _ROOM_IN_A_SCORE * len(teams), settings.least_gain_of_patterns, rng)
            if larger is draft:
                break
            draft, _ = descended(self._tidied(larger), loss, self._batches, _AFTER_GROWING[1:], rng)
        return draft

    def round(self, draft: Draft, room: float, limit: float, least_gain: float = 0, gated: bool = False) -> Draft:
        """Grown by about `room`, tuned, and then pruned of what is idle or is past `limit` constants."""
        scale = self._settings.scale(draft.n_constants)
        settings, rng, batch = self._settings, self._rng, self._batch(_BATCHES_FOR_RANKING + scale - 1)
        pools = pools_of(draft, self._batch(), draft.last_stage + 1, settings, rng, gated)
        uses = uses_in(draft, draft.last_stage, settings.n_uses, rng)
        menu = Menu(draft, self._some_teams(draft), pools, uses, batch[0])
        draft = grown(menu, self._loss, batch, room, _HOPE * max(self.price, least_gain), rng)
        draft, slope = self._tuned(draft, _AFTER_GROWING)
        return self._rebound(self._pruned(draft, slope, most_constants=limit))

    def shrunk(self, draft: Draft, most_size: float) -> Draft:
        return self._pruned(*self._tuned(draft, _AFTER_PRUNING[-1:]), most_size=most_size)

    def polished(self, draft: Draft) -> Draft:
        """Tuned on more episodes at once than a round can afford."""
        draft = straightened(draft, self._loss, self._batch(), self.price)
        return self._tidied(self._held(self._tuned(draft, _POLISHING, size=2)[0]))

    def rounded(self, draft: Draft) -> Draft:
        return rounded(draft, self._loss, self._batch(), self._rng)

    def cost(self, draft: Draft) -> float:
        """What it misses, with a charge for its size."""
        return self._loss.in_prices(self.missed(draft)) + self.price * draft.size

    def missed(self, draft: Draft) -> float:
        """The loss of its outputs, on episodes that nothing was tuned on."""
        if draft not in self._checked:
            losses = replace(self._loss, pattern_weights={}).of_pairs(draft, self._checking)
            # A loose team would have to give up most of its heads.
            of_loose = sum(team.effect / self._survey.total_effect for team in self.loose_teams(draft))
            self._checked[draft] = float(losses.mean().nan_to_num(math.inf)) + of_loose
        return self._checked[draft]

    def loose_teams(self, draft: Draft, margin: float = 0.0) -> list[Team]:
        """Those with several heads, whose one score explains too little of their mean pattern."""
        # This is asked several times in a round, so it uses half the drills.
        clean, loose = [drill.clean() for drill in self._checking[::2]], []
        for team in self._merged_teams(draft):
            loss = replace(self._loss, pattern_weights={team.score: 1.0}, with_outputs=False)
            missed, whole = (loss.of_pairs(each, clean).mean() for each in (draft, draft.with_terms(team.score, {})))
            if not 1 - missed / whole >= self._settings.least_of_a_merged_pattern + margin:
                loose.append(team)
        return loose

    def sample_trial(self, draft: Draft) -> Trial:
        return Trial(draft, max(self._checking, key=lambda drill: drill.n_positions).clean())

    @property
    def _loss(self) -> Loss:
        weights = {score: self.weight_of_patterns * weight for score, weight in self._pattern_weights.items()}
        return Loss(self._survey.study.output, weights, self._settings.outlier, self._settings.good_enough)

    def _batch(self, size: int = 1) -> Batch:
        return [drill for batch in islice(self._batches, size) for drill in batch]

    def _open_teams(self, draft: Draft) -> list[Team]:
        """Those whose scores may grow. Heads that are merged for being even stay so."""
        teams = [team for team in self._survey.teams if team.score in draft.live_scores]
        return [team for team in teams if not (team.is_even and len(team.heads) > 1)]

    def _some_teams(self, draft: Draft) -> list[Team]:
        """A score has thousands of moves, so a round offers those of only a few, drawn by their effects."""
        teams = sorted(
            self._open_teams(draft), key=lambda team: self._rng.exponential() / math.sqrt(team.effect + 1e-12)
        )
        return teams[: self._settings.n_scores]

    def _merged_teams(self, draft: Draft) -> Iterator[Team]:
        return (team for team in self._open_teams(draft) if len(team.heads) > 1)

    def _rebound(self, draft: Draft) -> Draft:
        """A minor team may have taken on the job of one that was left out, and no small move can undo that."""
        for minor, major in permutations(self._survey.teams, 2):
            may_stand_in = minor.score in draft.live_scores and major.score not in draft.live_scores
            if may_stand_in and minor.layer == major.layer and minor.effect < major.effect:
                draft = min(draft, handed_over(draft, minor.score, major.score), key=self.missed)
        return draft

    def _held(self, draft: Draft) -> Draft:
        """Tuned again, under more weight, while a merged team's pattern is near the least that is allowed."""
        for _ in range(_MOST_TIGHTENINGS):
            if not (loose := self.loose_teams(draft, _MARGIN)):
                break
            for team in loose:
                tighter = _TIGHTENING * self._pattern_weights[team.score]
                self._pattern_weights[team.score] = min(tighter, _TIGHTEST * team.pattern_weight)
            draft, _ = self._tuned(draft, _AFTER_PRUNING)
        return draft

    def _tidied(self, draft: Draft) -> Draft:
        draft = simplified(draft)
        return pinned(draft, Scales(draft, self._checking[0]).of_terms())

    def _tuned(self, draft: Draft, strides: Sequence[float], size: int = 1) -> tuple[Draft, Slope]:
        size += self._settings.scale(draft.n_constants) - 1
        return descended(self._tidied(draft), self._loss, (self._batch(size) for _ in strides), strides, self._rng)

    def _pruned(
        self, draft: Draft, slope: Slope, most_constants: float = math.inf, most_size: float = math.inf
    ) -> Draft:
        while draft.slots:
            size, n_constants = draft.size, draft.n_constants
            quota = Quota(_excess(n_constants, most_constants), _excess(size, most_size))
            draft = Pruner(draft, self._loss, self._batch(self._settings.scale(n_constants)), slope, quota).pruned(
                self.price
            )
            if not any(quota):
                break
            draft, slope = self._tuned(draft, _AFTER_PRUNING)
            if draft.size >= size or (draft.n_constants <= most_constants and draft.size <= _NEAR * most_size):
                break
        return self._tidied(self._held(draft))


def _excess(amount: float, most: float) -> float:
    return min(max(0, amount - most), _MOST_CUT * amount)
