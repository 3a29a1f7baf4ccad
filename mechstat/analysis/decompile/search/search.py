"""The order of the search: scores from the patterns, rounds of growing and pruning, and then shrinking."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch

from mechstat.analysis.decompile.search.draft import Draft, Terms
from mechstat.analysis.decompile.search.expressions import Expr, depth_of
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.search.teams import Heads, Survey, Team
from mechstat.analysis.decompile.search.tidying import simplified
from mechstat.analysis.decompile.search.trial import Trial
from mechstat.analysis.decompile.search.workshop import Workshop

_LEAST_ROOM = 14
# A draft that still misses this share of what an empty one does has found nothing.
_NO_START = 0.95
_BOLDER, _LEAST_BOLD = 1.25, 0.25
# The proof measures a merged pattern on other episodes, and must find the same.
_MARGIN = 0.01
# The largest drafts are the ones that get chosen, and few can be shrunk far without a search of their own.
_N_POLISHED, _MOST_SHRUNK = 2, 2


class Found(NamedTuple):
    #: The draft, on some clean episodes of full length.
    trial: Trial
    #: For each score.
    heads: Mapping[Expr, Heads]


class Search:
    """Args:
    max_constants: None stops the search a little past the knee.
    """

    def __init__(self, survey: Survey, settings: SearchSettings, max_constants: int | None) -> None:
        self._survey, self._settings, self._max_constants = survey, settings, max_constants
        self._rates = settings.rates if max_constants is None else settings.rates_within_a_budget
        self._planned = settings.usual_constants if max_constants is None else max_constants
        self._weights = sorted(settings.first_weights_of_patterns * settings.scale(self._planned), reverse=True)
        #: The most that `found` takes.
        self.n_steps = 1 + len(self._weights) + len(self._rates) + settings.n_sizes

    @property
    def budget(self) -> int:
        """Of constants."""
        by_default = self._settings.constants_per_team * (len(self._survey.teams) + 2)
        return by_default if self._max_constants is None else self._max_constants

    @torch.no_grad()
    def found(self, advance: Callable[[], None]) -> list[Found]:
        """Drafts of several sizes, rounded and within the budget. `advance` is called after each step."""
        settings, path = self._settings, []
        for draft in self._path():
            if not draft.watched and draft.n_constants <= self.budget:
                path.append(draft)
            advance()
        drafts = _spaced(path or [self._empty()], settings.shrinkage)
        drafts += self._smaller(drafts[-1], settings.n_sizes - len(drafts))
        by_size: dict[int, Draft] = {}
        for index, draft in enumerate(drafts[: settings.n_sizes]):
            short = self._workshop.rounded(self._workshop.polished(draft) if index < _N_POLISHED else draft)
            if short.n_constants > self.budget:
                # Tidying can spread one constant over several terms.
                short = self._workshop.rounded(drafts[0])
            by_size.setdefault(short.n_constants, short)
            advance()
        return [self._bound(draft) for draft in by_size.values()]

    def _path(self) -> Iterator[Draft]:
        """The price of size falls from round to round, so that what matters most is written first, and plainly."""
        settings, (draft, loose) = self._settings, self._with_scores()
        if loose:
            self._survey.split(loose)
            draft, _ = self._with_scores()
        yield draft

        workshop, room, scored = self._workshop, max(_LEAST_ROOM, settings.room * self._planned), draft
        for draft in self._watched_rounds(scored, room):
            yield draft
        if draft.scores and workshop.missed(draft) > _NO_START * workshop.missed(self._empty()):
            # If the query decides the sign of a gather's effect, then no gather shows any gain by itself.
            *_, draft = self._watched_rounds(scored, room, gated=True)

        workshop.weight_of_patterns = settings.weight_of_patterns
        yield from self._rounds(simplified(replace(draft, watched=())), room)

    def _watched_rounds(self, draft: Draft, room: float, gated: bool = False) -> Iterator[Draft]:
        """Every team is watched at first, since a chain of gathers is of no use until it is whole."""
        workshop = self._workshop
        for weight in self._weights:
            workshop.weight_of_patterns, workshop.price = weight, self._price(self._settings.first_rate)
            draft = workshop.round(draft, room, math.inf, self._price(self._rates[0]), gated)
            yield draft

    def _rounds(self, draft: Draft, room: float) -> Iterator[Draft]:
        workshop, settings, n_idle, boldness = self._workshop, self._settings, 0, 1.0
        for index, rate in enumerate(self._rates):
            before, workshop.price = workshop.missed(draft), self._price(rate)
            has_slack = index + 1 <= settings.share_with_slack * len(self._rates) and before > settings.good_enough
            limit = self.budget * (settings.slack if has_slack else 1)
            tried = workshop.round(draft, boldness * room, limit)
            # A round that does harm is undone. The next takes fewer moves, and so surer ones.
            if draft.n_constants > limit or workshop.cost(tried) < workshop.cost(draft):
                draft, boldness = tried, min(1.0, _BOLDER * boldness)
            else:
                boldness = max(_LEAST_BOLD, boldness / 2)
            yield draft

            after = workshop.missed(draft)
            is_stuck = index >= len(settings.rates) and after > (1 - settings.least_progress) * before
            is_done = (is_stuck or after < settings.good_enough) and draft.n_constants <= self.budget
            n_idle = n_idle + 1 if is_done else 0
            if n_idle == settings.patience:
                return

    def _empty(self) -> Draft:
        survey = self._survey
        root = Expr("sum", (), survey.study.output.width, (0,))
        sums: dict[Expr, Terms] = {root: {}} | {team.score: {} for team in survey.teams}
        windows = tuple(survey.study.mixing.windows[layer] for layer in sorted({team.layer for team in survey.teams}))
        return Draft(sums, root, survey.n_depths, survey.linear, windows)

    def _with_scores(self) -> tuple[Draft, list[Team]]:
        """Also the merged teams whose pattern no score explains."""
        draft, workshop = self._empty(), Workshop(self._survey, self._settings, for_patterns=True)
        for depth in range(draft.last_stage):
            draft = replace(draft, watched=tuple(score for score in draft.scores if depth_of(score) <= depth))
            draft = workshop.with_scores(draft, depth)
        return draft, workshop.loose_teams(draft)

    @cached_property
    def _workshop(self) -> Workshop:
        """It is set up only once the teams are final."""
        return Workshop(self._survey, self._settings, self._settings.scale(self._planned))

    def _price(self, rate: float) -> float:
        return rate / (_LEAST_ROOM + max(self._planned, self._settings.usual_constants))

    def _smaller(self, draft: Draft, count: int) -> Iterator[Draft]:
        for _ in range(min(count, _MOST_SHRUNK)):
            draft = self._workshop.shrunk(draft, self._settings.shrinkage * draft.size)
            yield draft

    def _bound(self, draft: Draft) -> Found:
        """A gather that has lost its hold on a merged pattern claims only the strongest of those heads."""
        heads = {team.score: team.heads for team in self._survey.teams}
        for team in self._workshop.loose_teams(draft, _MARGIN):
            heads[team.score] = (max(team.heads, key=self._survey.effect_of),)
        return Found(self._workshop.sample_trial(draft), heads)


def _spaced(path: Sequence[Draft], shrinkage: float) -> list[Draft]:
    """The last draft, and then ever smaller ones."""
    kept = [path[-1]]
    for draft in reversed(path):
        if draft.size < shrinkage * kept[-1].size:
            kept.append(draft)
    return kept
