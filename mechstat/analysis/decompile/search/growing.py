"""Choosing moves: greedily, by what each would gain for its size once all other constants had adjusted to it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.descent import Rows, copies_of_constants, is_tuned, n_probes_for
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch, thinned
from mechstat.analysis.decompile.search.expressions import Expr
from mechstat.analysis.decompile.search.loss import Loss, by_pair
from mechstat.analysis.decompile.search.moves import AddToScore, Bend, Move, Prices
from mechstat.analysis.decompile.search.offers import Menu
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.trial import ExposedTrial

_SHORTLIST, _MOST_REFUSED, _EPISODES_FOR_SCALES = 3000, 250, 32
# Of a move's own curvature. It is what keeps out large terms that nearly cancel.
_RIDGE = 3e-3
# A move as large as its reach is charged this share of the loss, or rounding could make an idle term look useful.
_STIFFNESS = 3e-3
# Ranking thousands of moves needs more rows of curvature than a step does.
_ROWS_PER_CONSTANT, _FEWEST_ROWS = 6, 256
# A gradient must stand so many variances clear of 0 before any of it counts. There are far more large moves than
# small ones, and so more that look good by chance.
_DOUBT, _DOUBT_PER_SIZE = 3.0, 3.5
# A move starts at this share of its best amount, and tuning takes it from there.
_FIRST_SHARE = 0.1
# A move may multiply the loss by this much before tuning. A bend is made whole, so the others have more to make up for.
_HARM, _HARM_OF_A_BEND = 1.1, 1.6


class Choice(NamedTuple):
    move: Move
    amount: float
    #: As a share of the loss.
    gain: float


def grown(menu: Menu, loss: Loss, batch: Batch, room: float, least_gain: float, rng: np.random.Generator) -> Draft:
    """With moves that add about `room` to its size, or as many as gain `least_gain` for each unit of that."""
    draft = menu.draft
    moves, rows, mean_loss = _measured(menu, loss, batch, rng)
    choices = list(
        _Ranking(
            draft, moves, rows, loss.scale(mean_loss), Scales(draft, batch[0].clean().first(_EPISODES_FOR_SCALES))
        ).choices(room, least_gain)
    )
    # Readers are changed before what they read, since changing that would rename them.
    order = {expr: index for index, expr in enumerate(draft.everything)}
    choices.sort(key=lambda choice: _turn(choice.move, order))
    return _with_harmless(draft, choices, loss, thinned(batch[:1], len(choices)))


def _with_harmless(draft: Draft, choices: Sequence[Choice], loss: Loss, batch: Batch) -> Draft:
    """A move that does real harm is left out. A gradient can't foresee that, least of all where it is faint."""
    losses = loss.of_pairs(draft, batch)
    taming = loss.taming(losses)
    before = taming.mean(losses)
    for move, first_amount, _ in choices:
        if not isinstance(move, AddToScore) and move.use.expr not in draft.stages:
            continue
        allowed = (before + loss.floor) * (_HARM_OF_A_BEND if isinstance(move, Bend) else _HARM)
        for amount in [1.0] if isinstance(move, Bend) else [first_amount, first_amount / 30]:
            changed = move.applied(draft, amount)
            if not changed.is_sound:
                break
            scores = [score for score in draft.live_scores if score in changed.live_scores]
            if (after := taming.mean(loss.of_pairs(changed, batch, scores))) < allowed:
                has_new_scores = len(scores) < len(changed.live_scores)
                draft, before = changed, taming.mean(loss.of_pairs(changed, batch)) if has_new_scores else after
                break
    return draft


def _spare_scores(draft: Draft, changed: Draft) -> float:
    """Half the terms of the scores that a move brings in. See `Prices`."""
    return sum(len(changed.sums[score]) / 2 for score in changed.live_scores if score not in draft.live_scores)


def _turn(move: Move, order: Mapping[Expr, int]) -> tuple[float, bool, int]:
    if isinstance(move, AddToScore):
        return -len(order), False, 0
    return -order[move.use.expr], not move.use.role, -move.use.stage


def _measured(menu: Menu, loss: Loss, batch: Batch, rng: np.random.Generator) -> tuple[list[Move], Rows, float]:
    """The first columns are those of the tuned constants, and the others are the moves'."""
    draft, n_pairs = menu.draft, sum(map(len, batch)) // 2
    n_probes = n_probes_for(draft, batch, _ROWS_PER_CONSTANT)
    # There are too many columns to keep a row for each pair, and a sum of rows is as good a sample.
    fold = max(1, n_pairs // max(_FEWEST_ROWS, _ROWS_PER_CONSTANT * draft.n_constants))
    taming = loss.taming(loss.of_pairs(draft, batch[: math.ceil(len(batch) / 3)]))
    moves, losses, rows = list[Move](), [], list[Rows]()
    for drill in batch:
        with torch.enable_grad():
            copies = copies_of_constants(draft, drill)
            trial = ExposedTrial(draft, drill, copies)
            of_pairs, passes = loss.passes(trial, [copies, *menu.tensors(trial)], n_probes, rng)
        parts = [torch.stack([gradients[0] for gradients in passes], 1)[..., is_tuned(draft)]]
        for offer in menu.offers(drill, [gradients[1:] for gradients in passes]):
            parts.append(offer.columns)
            if not rows:
                moves += offer.moves
        losses.append(of_pairs)
        weights = taming.weights(of_pairs) * len(of_pairs) / n_pairs
        rows.append(Rows.of(torch.cat([by_pair(part) for part in parts], -1), weights).folded(fold))
    return moves, Rows(*map(torch.cat, zip(*rows, strict=True))), taming.mean(torch.cat(losses))


class _Ranking:
    """Orthogonal matching pursuit, on columns from which those of the constants and of chosen moves are taken out."""

    def __init__(self, draft: Draft, moves: Sequence[Move], rows: Rows, mean_loss: float, scales: Scales) -> None:
        self._draft, self._loss, n_own = draft, mean_loss + 1e-9, draft.n_constants
        own_probes = rows.probes[:, :n_own].double()
        curvature = own_probes.T @ own_probes
        damped = curvature + (_RIDGE * curvature.diagonal() + 1e-12).diag()
        shared = torch.linalg.solve(damped, own_probes.T).float() @ rows.probes[:, n_own:]
        reaches = torch.tensor([move.reach(scales) for move in moves])
        self._ridge = _RIDGE * rows.probes[:, n_own:].square().sum(0) + _STIFFNESS * mean_loss / reaches.square()
        self._gradients, self._probes = (each[:, n_own:].addmm_(each[:, :n_own], shared, alpha=-1) for each in rows)
        # Taking columns out of few rows also takes out a share of what they have nothing to do with.
        self._inflation = 1 / max(0.2, 1 - n_own / len(own_probes))
        self._is_bend = torch.tensor([isinstance(move, Bend) for move in moves])

        self._doubt = torch.tensor(_DOUBT)
        kept = self._gains()[0].topk(min(_SHORTLIST, len(moves))).indices
        self._gradients, self._probes = self._gradients[:, kept], self._probes[:, kept]
        self._ridge, self._is_bend = self._ridge[kept], self._is_bend[kept]
        self._moves, prices = [moves[index] for index in kept.tolist()], Prices(draft)
        self._costs = torch.tensor([move.cost(prices) for move in self._moves])
        self._doubt = _DOUBT + _DOUBT_PER_SIZE * (self._costs - 1).clamp(0, 2)

    def choices(self, room: float, least_gain: float) -> Iterator[Choice]:
        n_refused = 0
        gains, amounts = self._gains()
        while room > 0 and n_refused < _MOST_REFUSED:
            best = int((gains / self._costs).argmax())
            move, cost, amount = self._moves[best], float(self._costs[best]), _FIRST_SHARE * float(amounts[best])
            if not gains[best] / cost > least_gain:
                return
            changed = move.applied(self._draft, amount)
            if not changed.is_sound:
                self._costs[best], n_refused = torch.inf, n_refused + 1
                continue
            # The move may deepen all that reads it, which its own price doesn't know.
            if (true_cost := changed.size - self._draft.size - _spare_scores(self._draft, changed)) > cost + 0.1:
                self._costs[best], n_refused = true_cost, n_refused + 1
                continue
            self._costs[best] = torch.inf
            yield Choice(move, amount, float(gains[best]))
            room -= cost
            self._take_out(best)
            gains, amounts = self._gains()

    def _gains(self) -> tuple[Float[Tensor, " move"], Float[Tensor, " move"]]:
        slopes, noise = self._gradients.sum(0), self._gradients.square().sum(0).sqrt()
        curvatures = self._inflation * self._probes.square().sum(0) + self._ridge
        at_best = (slopes.square() - self._doubt * noise.square()) / (2 * curvatures)
        at_one = -slopes - _DOUBT**0.5 * noise - curvatures / 2
        gains = at_one.where(self._is_bend, at_best).nan_to_num(0, 0, 0) / self._loss
        return gains, -slopes / curvatures

    def _take_out(self, chosen: int) -> None:
        probe, gradient = self._probes[:, chosen].clone(), self._gradients[:, chosen].clone()
        shared = probe @ self._probes / (probe @ probe + self._ridge[chosen] / 10)
        self._probes.addr_(probe, shared, alpha=-1)
        self._gradients.addr_(gradient, shared, alpha=-1)
        move = self._moves[chosen]
        if isinstance(move, Bend):
            # A variable is bent once in a round.
            rivals = [isinstance(other, Bend) and other.use.expr == move.use.expr for other in self._moves]
            self._costs[torch.tensor(rivals)] = torch.inf
