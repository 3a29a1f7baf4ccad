"""Every move on offer, and its column: the gradient in its amount. One pass backwards gives those of all moves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product as all_pairs
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.bends import bends_of
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Drill
from mechstat.analysis.decompile.search.expressions import ONE, Expr, at, axis, depth_of, fixed, given, ones, product
from mechstat.analysis.decompile.search.moves import AddToScore, Bend, Gate, Mix, Move
from mechstat.analysis.decompile.search.pool import NARROW, Pool
from mechstat.analysis.decompile.search.rewriting import DEST, SOURCE, VALUE, Use
from mechstat.analysis.decompile.search.teams import Team
from mechstat.analysis.decompile.search.trial import ExposedTrial, Trial

#: A sweep is one pass backwards.
Gradients = Float[Tensor, "variant episode sweep width position"]
Stacked = Float[Tensor, "variant episode variable width position"]

# Of the pool's first variables, this many may be a score's factors, a gate, or a table's key.
_FACTORS, _GATES, _KEYS = 32, 96, 32
# Every pair of factors is a move, so wide ones must be fewer.
_FEWEST_FACTORS, _WIDTH_OF_FACTORS = 12, 256
# Bends are dear to rank, so only the first uses get them.
_USES_BENT = 32
# An offset below this share of a bent variable's spread is left out.
_SMALL_OFFSET = 0.05


class Offer(NamedTuple):
    #: Lazily, since they are the same for every drill.
    moves: Iterable[Move]
    columns: Float[Tensor, "episode sweep move"]


class Menu:
    """What one round may do to a draft."""

    def __init__(
        self,
        draft: Draft,
        teams: Sequence[Team],
        pools: Sequence[Pool],
        uses: Sequence[Use],
        sample: Drill,
    ) -> None:
        self.draft, self.teams, self.pools, self.uses = draft, teams, pools, uses
        trial = Trial(draft, sample.clean())
        self.bends = {use: list(_bends(use, trial)) for use in uses[:_USES_BENT]}

    def tensors(self, trial: ExposedTrial) -> list[Tensor]:
        """Those whose gradients `offers` needs, in its order."""
        for score in self.draft.live_scores:
            trial.summed_terms(score)
        trial.value(self.draft.output, self.draft.last_stage)
        tensors = [trial.summed_terms(team.score) for team in self.teams]
        for expr, stage, role, scores in self.uses:
            tensors += [trial.as_read(expr, score, role) for score in scores] or [trial.value(expr, stage)]
        return tensors

    def offers(self, drill: Drill, passes: Sequence[Sequence[Tensor]]) -> Iterator[Offer]:
        columns = _Columns(self, drill)
        gradients = (torch.stack(each, 2) for each in zip(*passes, strict=True))
        for team in self.teams:
            yield from columns.of_score(team, next(gradients))
        groups: dict[tuple[int, int], dict[Use, Gradients]] = {}
        for use in self.uses:
            parts = [next(gradients) for _ in use.scores or [None]]
            groups.setdefault((use.stage, use.expr.width), {})[use] = sum(parts[1:], parts[0])
        for (stage, width), of_uses in groups.items():
            yield from columns.of_uses(stage, width, of_uses)


class _Columns:
    def __init__(self, menu: Menu, drill: Drill) -> None:
        self._menu, self._trial = menu, Trial(menu.draft, drill)
        self._stacks: dict[tuple[int, int], Stacked] = {}

    def of_score(self, team: Team, gradients: Float[Tensor, "variant episode sweep dest source"]) -> Iterator[Offer]:
        score, stage, n_sweeps = team.score, depth_of(team.score), gradients.shape[2]
        for width, pooled in self._menu.pools[stage].items():
            factors = pooled[: max(_FEWEST_FACTORS, min(_FACTORS, _WIDTH_OF_FACTORS // width))]
            keys = self._pooled(stage, width)[:, :, : len(factors)]
            if width == 1:
                factors, keys = [*factors, at(0)], torch.cat([keys, self._stacked([at(0)], stage)], 2)
            # [variant, episode, key, width, sweep, dest]
            pulls = (keys.flatten(2, 3) @ gradients.flatten(2, 3).mT).view(*keys.shape[:4], n_sweeps, -1)
            pulls = pulls.permute(0, 1, 4, 2, 3, 5).flatten(2, 3)
            columns = _contracted(pulls, self._trial.at_dests(keys, score))
            moves = (AddToScore(score, dest, source) for source, dest in all_pairs(factors, factors))
            yield Offer(moves, columns.view(len(columns), n_sweeps, -1))
        yield self._of_relations(team, gradients)

    def _of_relations(self, team: Team, gradients: Tensor) -> Offer:
        score, stage = team.score, depth_of(team.score)
        gates = [*self._menu.pools[stage][1][:_FACTORS], *team.destinations]
        relations = torch.stack([self._trial.related(related, score) for related in team.relations])
        pulls = torch.einsum("vekds,rds->vekrd", gradients, relations).flatten(2, 3)[:, :, :, None]
        columns = _contracted(pulls, self._trial.at_dests(self._stacked(gates, stage), score))
        moves = (AddToScore(score, gate, ONE, related) for related, gate in all_pairs(team.relations, gates))
        return Offer(moves, columns.view(len(columns), gradients.shape[2], -1))

    def of_uses(self, stage: int, width: int, of_uses: Mapping[Use, Gradients]) -> Iterator[Offer]:
        uses, pool = list(of_uses), self._menu.pools[stage]
        # [variant, episode, sweep, use, width, position]
        gradients = torch.stack(list(of_uses.values()), 3)
        own = self._stacked([use.expr for use in uses], stage)
        by_coordinate = gradients * own[:, :, None]
        n_episodes, n_sweeps = gradients.shape[1:3]

        def offer(moves: Iterable[Move], columns: Tensor) -> Offer:
            return Offer(moves, columns.reshape(n_episodes, n_sweeps, columns[0].numel() // n_sweeps))

        if width in pool:
            columns = _contracted(gradients.flatten(2, 3), self._pooled(stage, width))
            yield offer((Mix(use, other) for use, other in all_pairs(uses, pool[width])), columns)
        gates, numbers = pool[1][:_GATES], self._pooled(stage, 1)
        columns = _contracted(by_coordinate.sum(4, keepdim=True).flatten(2, 3), numbers[:, :, :_GATES])
        yield offer((Gate(use, gate) for use, gate in all_pairs(uses, gates)), columns)
        if width > 1:
            # An offset would keep all that is made of an input from having a log.
            made = [index for index, use in enumerate(uses) if use.expr.operation != "given"]
            yield offer((Mix(uses[index], ones(width)) for index in made), gradients.sum((0, 4, 5))[..., made])
        if width > 1 and given("token", width) not in self._trial.drill.inputs:
            # The first coordinates of a point, which a task of mixed dimension sets apart.
            masks = [fixed([1] * kept + [0] * (width - kept)) for kept in range(1, width)]
            moves = (Mix(use, product(mask, use.expr)) for use, mask in all_pairs(uses, masks))
            yield offer(moves, by_coordinate.sum((0, 5)).cumsum(-1)[..., :-1])
        sums = [index for index, use in enumerate(uses) if use.expr in self._menu.draft.sums and not use.role]
        if 1 < width <= NARROW and sums:
            # Single entries of a table.
            columns = _contracted(gradients[:, :, :, sums].flatten(2, 4)[:, :, :, None], numbers[:, :, :_KEYS])
            entries = [product(key, axis(index, width)) for index in range(width) for key in pool[1][:_KEYS]]
            yield offer((Mix(uses[index], entry) for index, entry in all_pairs(sums, entries)), columns)
        for index, use in enumerate(uses):
            if bends := self._menu.bends.get(use):
                yield offer(bends, _contracted(of_uses[use], self._changes(bends, own[:, :, index, None], stage)))

    def _changes(self, bends: Sequence[Bend], own: Stacked, stage: int) -> Stacked:
        slopes, offsets = torch.tensor([[bend.slope, bend.offset] for bend in bends]).T[..., None, None]
        return slopes * self._stacked([bend.function for bend in bends], stage) + offsets - own

    def _pooled(self, stage: int, width: int) -> Stacked:
        if (stage, width) not in self._stacks:
            self._stacks[stage, width] = self._stacked(self._menu.pools[stage][width], stage)
        return self._stacks[stage, width]

    def _stacked(self, exprs: Sequence[Expr], stage: int) -> Stacked:
        return torch.stack([self._trial.whole(self._trial.value(expr, stage), stage) for expr in exprs], 2)


def _contracted(gradients: Stacked, values: Stacked) -> Float[Tensor, "episode gradient variable"]:
    return (gradients.flatten(3) @ values.flatten(3).mT).sum(0)


def _bends(use: Use, trial: Trial) -> Iterator[Bend]:
    if use.role:
        return
    own = trial.whole(trial.value(use.expr, use.stage), use.stage).flatten()
    for function in bends_of(use.expr, trial):
        bent = trial.whole(trial.value(function, use.stage), use.stage).flatten()
        centred = bent - bent.mean()
        slope = float(centred @ own / (centred @ centred))
        offset = float(own.mean() - slope * bent.mean())
        if abs(offset) < _SMALL_OFFSET * own.std() or use.expr in trial.draft.guarded:
            slope, offset = float(bent @ own / (bent @ bent)), 0.0
        if 1e-9 < abs(slope) < 1e9:
            yield Bend(use, function, slope, offset)


def uses_in(draft: Draft, last_stage: int, most: int, rng: np.random.Generator) -> list[Use]:
    """A draw of the places at which what is read can be changed. Whole sums come first, since they cost least."""
    roles: dict[tuple[Expr, int, str], dict[Expr, None]] = {}
    onwards: dict[Use, None] = {Use(draft.output, draft.last_stage): None}
    for expr in draft.live:
        if expr.operation == "score":
            reads = [
                (side, role, expr)
                for term in draft.sums[expr]
                for side, role in zip(term.arguments, (DEST, SOURCE), strict=False)
            ]
        elif expr.operation == "gathered":
            reads = [(expr.arguments[1], VALUE, expr.arguments[0])]
        else:
            reads = []
            if expr.is_variable:
                onwards |= dict.fromkeys(Use(part, draft.stages[expr]) for part in draft.parts_of(expr))
        for read, role, score in reads:
            onwards[Use(read, depth_of(score))] = None
            roles.setdefault((read, depth_of(score), role), {})[score] = None
    uses = list(onwards)
    for (read, stage, role), scores in roles.items():
        uses += dict.fromkeys(Use(read, stage, role, some) for some in [tuple(scores), *((each,) for each in scores)])
    uses = [use for use in uses if use.expr.operation not in ("fixed", "at") and use.expr not in draft.rigid]
    uses = [use for use in uses if use.stage <= last_stage]
    rates = [_rate(use, draft) for use in uses]
    return [uses[index] for index in np.argsort(rng.exponential(size=len(uses)) / rates)[:most]]


def _rate(use: Use, draft: Draft) -> float:
    if use.expr == draft.output:
        return 1e6
    if use.role:
        return 1
    is_whole = use.expr in draft.sums or use.expr.operation == "gathered"
    return (6 if is_whole else 2) * (4 if use.stage == draft.last_stage else 1)
