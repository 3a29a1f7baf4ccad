"""The search's fast arithmetic, each part against a plain way to the same number."""

import math
import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from programs.kit import KINDS, program
from small import QUICK_SEARCH, small_model

import mechstat
from mechstat.analysis.decompile.author import Author
from mechstat.analysis.decompile.limits import searchable_signature
from mechstat.analysis.decompile.naming import labels_of
from mechstat.analysis.decompile.search import growing
from mechstat.analysis.decompile.search.descent import descended, slope_of
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Coach, partners
from mechstat.analysis.decompile.search.expressions import (
    Expr,
    coordinate,
    depth_of,
    dot,
    gathered,
    given,
    pair,
    proposed_sum,
    relation,
    shift,
)
from mechstat.analysis.decompile.search.loss import Loss
from mechstat.analysis.decompile.search.moves import AddToScore, Bend, Gate, Mix
from mechstat.analysis.decompile.search.offers import Menu, uses_in
from mechstat.analysis.decompile.search.pool import pools_of
from mechstat.analysis.decompile.search.pruning import Pruner, Quota
from mechstat.analysis.decompile.search.rewriting import opened
from mechstat.analysis.decompile.search.rounding import rounded
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.search import Found
from mechstat.analysis.decompile.search.teams import Survey
from mechstat.analysis.decompile.search.tidying import pinned, simplified
from mechstat.analysis.decompile.search.trial import Trial
from mechstat.analysis.decompile.search.workshop import Workshop
from mechstat.analysis.decompile.search.writing import text_of_draft
from mechstat.analysis.decompile.tracking import Tracker
from mechstat.analysis.decompile.verify import proof_study
from mechstat.analysis.engine.study import Request

pytestmark = pytest.mark.usefixtures("no_grad")
each_kind = pytest.mark.parametrize(
    "kind", [kind if kind == "summed" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)


class Bench(NamedTuple):
    survey: Survey
    episodes: mechstat.Episodes
    drill: object
    loss: Loss
    empty: Draft

    @classmethod
    def of(cls, model, task, n_episodes):
        study = proof_study("decompile", model, task, Request(n_episodes))
        survey, episodes = Survey(study, searchable_signature(study), QUICK_SEARCH), task.sample(n_episodes, seed=5)
        [drill] = Coach(survey, QUICK_SEARCH, swapping=True).drills(episodes, np.random.default_rng(0))
        loss = Loss(task.output, {team.score: 0.1 for team in survey.teams}, outlier=1e6, floor=0.01)
        root = Expr("sum", (), task.output.width, (0,))
        sums = {root: {}} | {team.score: {} for team in survey.teams}
        return cls(survey, episodes, drill, loss, Draft(sums, root, survey.n_depths))

    def menu(self, draft, rng):
        pools = pools_of(draft, [self.drill], draft.last_stage + 1, QUICK_SEARCH, rng)
        teams = [team for team in self.survey.teams if team.score in draft.live_scores]
        return Menu(draft, teams, pools, uses_in(draft, draft.last_stage, 8, rng), self.drill)

    def mean_loss(self, draft, scores=None):
        return float(self.loss.of_pairs(draft, [self.drill], scores).double().mean())


@cache
def bench_of(kind):
    task = KINDS[kind].task
    fields = {"label_binding": "interleaved", "attention_dir": "causal"} if kind == "interleaved" else {}
    return Bench.of(small_model(task, **fields), task, 12)


@cache
def random_draft(kind, seed):
    """Grown by moves drawn at random, as many of each kind."""
    bench, rng = bench_of(kind), np.random.default_rng(seed)
    draft = bench.empty
    for _ in range(4):
        moves, _, _ = growing._measured(bench.menu(draft, rng), bench.loss, [bench.drill], rng)
        for wanted in (Mix, Mix, AddToScore, AddToScore, Gate, Bend):
            if alike := [move for move in moves if isinstance(move, wanted)]:
                move = alike[rng.integers(len(alike))]
                if wanted is AddToScore or move.use.expr in draft.stages:
                    changed = move.applied(draft, 0.3 * rng.uniform(0.5, 1) * move.reach(Scales(draft, bench.drill)))
                    is_tame = changed.is_sound and Trial(changed, bench.drill).output.abs().max() < 1e3
                    draft = changed if is_tame and (draft.slots or wanted is Mix) else draft
    return draft


def assert_close(values, expected):
    torch.testing.assert_close(values.double(), expected.double(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@each_kind
def test_a_drafts_text_gives_its_outputs_clean_and_swapped(kind, seed):
    survey, episodes, drill, *_ = bench_of(kind)
    untidy = random_draft(kind, seed)
    draft = simplified(untidy)
    draft = pinned(draft, Scales(draft, drill).of_terms())
    outputs, heads = Trial(draft, drill).output, {team.score: team.heads for team in survey.teams}
    assert_close(outputs, Trial(untidy, drill).output)

    labels = labels_of(Trial(draft, drill.clean()))
    program = mechstat.Program(text_of_draft(draft, survey.signature, heads, labels))
    assert 0 < program.n_constants == draft.n_constants <= untidy.n_constants
    assert_close(outputs[0], program.predict(episodes))
    donors = episodes[partners(len(episodes))]
    for depth in range(draft.last_stage):
        for index in range(len(episodes)):
            swapped = [score for score in draft.scores if depth_of(score) == depth and drill.swapped[score][index]]
            names, one = [str(head) for score in swapped for head in heads[score]], slice(index, index + 1)
            assert_close(outputs[1 + depth, one], program.predict(episodes[one], donors[one], names))


def test_the_first_episodes_of_a_drill_keep_their_losses():
    bench, draft = bench_of("summed"), random_draft("summed", 0)
    assert_close(bench.loss.of_pairs(draft, [bench.drill.first(6)]), bench.loss.of_pairs(draft, [bench.drill])[:3])


@each_kind
def test_each_moves_column_is_the_slope_of_the_loss_in_its_amount(kind):
    bench, draft, rng = bench_of(kind), random_draft(kind, 0), np.random.default_rng(1)
    moves, rows, _ = growing._measured(bench.menu(draft, rng), bench.loss, [bench.drill], rng)
    slopes, scales, n_checked = rows.gradients.sum(0)[draft.n_constants :], Scales(draft, bench.drill), 0
    for wanted in (Mix, AddToScore, Gate):
        for index in rng.permutation([index for index, move in enumerate(moves) if isinstance(move, wanted)])[:12]:
            move = moves[index]
            step = 0.003 * move.reach(scales)
            sides = [move.applied(draft, amount) for amount in (step, -step)]
            if all(side.is_sound for side in sides):
                up, down = (bench.mean_loss(side, draft.live_scores) for side in sides)
                assert slopes[index] * step == pytest.approx((up - down) / 2, rel=0.05, abs=1e-5 * up), move
                n_checked += 1
    assert n_checked > 15


@cache
def induction():
    """The bench of the hand-built model, and its program with every constant too small."""
    model = mechstat.load("induction")
    bench, token = Bench.of(model, model.task.replace(length=12), 128), given("token", 3)
    first, second = bench.empty.scores
    draft = bench.empty.with_terms(first, {pair(related=relation("back", 1)): 9.0})
    draft = draft.with_terms(second, {pair(token, gathered(first, token)): 6.0})
    return bench._replace(loss=replace(bench.loss, outlier=5.0)), draft.with_terms(
        draft.output, {gathered(second, token): 1.2}
    )


def tuned(bench, draft):
    return descended(draft, bench.loss, iter(lambda: [bench.drill], None), [1] * 8, np.random.default_rng(0))


def test_tuning_finds_the_least_loss_that_scipy_does():
    from scipy.optimize import minimize

    bench, draft = induction()
    bench = bench._replace(loss=replace(bench.loss, outlier=1e6))
    best = minimize(
        lambda constants: bench.mean_loss(draft.with_constants(constants.tolist())),
        draft.constants,
        method="Nelder-Mead",
        options={"maxfev": 120},
    )
    assert bench.mean_loss(tuned(bench, draft)[0]) < 1.02 * best.fun < 0.8 * bench.mean_loss(draft)


@pytest.mark.parametrize("idle", [0.02, 1.0], ids=["tuned", "pinned"])
def test_pruning_cuts_an_idle_term_and_keeps_a_saturated_score(idle):
    bench, draft = induction()
    draft, first = tuned(bench, draft)[0], draft.scores[0]
    saturated = {pair(related=relation("back", 1)): 40.0}
    padded = draft.with_terms(first, saturated | {pair(related=relation("back", 3)): idle})
    slope = slope_of(padded, bench.loss, [bench.drill], 2, np.random.default_rng(0))
    pruned = Pruner(padded, bench.loss, [bench.drill], slope, Quota()).pruned(price=0.01)
    assert set(pruned.slots) == set(draft.slots)


def test_a_gather_that_is_bound_to_a_minor_head_goes_to_the_one_that_does_its_job():
    task, token = KINDS["tokens"].task, given("token", 3)
    source = program(
        'near = gather(token, score=5 * back(1), heads="L0H0")',
        'far = gather(token, score=5 * back(2), heads="L0H1")',
        "output = 2 * near + 0.5 * far",
    )
    bench = Bench.of(mechstat.compile(source, task), task, 4)
    major, minor = sorted(bench.survey.teams, key=lambda team: team.heads)
    wrong = bench.empty.with_terms(minor.score, back(1)).with_terms(
        bench.empty.output, {gathered(minor.score, token): 2.0}
    )
    workshop = Workshop(bench.survey, QUICK_SEARCH)
    right = workshop._rebound(wrong)
    assert right.live_scores == [major.score]
    assert_close(Trial(right, bench.drill).output[0], Trial(wrong, bench.drill).output[0])
    assert workshop._rebound(right) is right


def labels_of_two_gathers(first_score, second_score):
    """The second gathers what the first has."""
    bench, _ = induction()
    (first, second), token = bench.empty.scores, given("token", 3)
    draft = bench.empty.with_terms(first, first_score).with_terms(second, second_score)
    draft = draft.with_terms(draft.output, {gathered(second, gathered(first, token)): 2.0})
    return list(labels_of(Trial(draft, bench.drill.clean())).values())[:2]


def back(offset):
    return {pair(related=relation("back", offset)): 20.0}


def test_a_chain_of_gathers_is_named_for_all_its_steps():
    assert [label.name for label in labels_of_two_gathers(back(1), back(1))] == [
        "previous_token",
        "previous_previous_token",
    ]


def test_a_source_that_most_positions_lack_is_not_claimed_for_them():
    far, near = labels_of_two_gathers(back(7), back(2))
    assert far.comment == "100% of the weight is 7 back, where there is one"
    assert near.comment == "100% of the weight is 2 back"


def test_a_source_with_much_of_the_weight_is_told_of_but_gives_no_name():
    halves, _ = labels_of_two_gathers({pair(related=relation("back", 0)): 19.0} | back(1), back(1))
    assert (halves.name, halves.comment) == ("pooled_token", "73% of the weight is on the previous position")


def test_a_shifted_match_is_put_in_words():
    token = given("token", 3)
    successor, _ = labels_of_two_gathers({pair(shift(token, 1), token): 3.0}, back(1))
    assert successor.comment == "favours sources whose token is like shift(token, 1) here"


def test_a_score_is_called_a_match_only_if_it_reads_the_inputs():
    by_position = {pair(source=given("position")): 0.1}
    by_token = {pair(coordinate(given("token", 3), 0), related=relation("distance")): -0.5}
    assert [label.name for label in labels_of_two_gathers(by_position, by_token)] == ["pooled_token", "matched_token"]


def test_no_comment_favours_both_the_near_and_the_far():
    near = {pair(related=relation("log distance")): -1.5}
    both, one = labels_of_two_gathers(near | {pair(related=relation("distance")): 0.3}, near)
    assert (both.comment, one.comment) == ("", "favours sources that are near")


def test_a_rescaled_input_is_not_named_for_what_the_input_tracks():
    task = mechstat.tasks.MeanShift(dim=3, n_context=8, shift_std=10)
    bench, x = Bench.of(small_model(task), task, 4), given("x", 3)
    scaled, score = proposed_sum((1.1, x)), bench.empty.scores[0]
    draft = opened(bench.empty.with_terms(bench.empty.output, {dot(scaled, gathered(score, scaled)): 2.0}))
    found = Found(Trial(draft, bench.drill.clean()), {team.score: team.heads for team in bench.survey.teams})
    tracker = Tracker(bench.survey.study, bench.survey.signature, with_statistics=True)
    text = str(Author(found, bench.survey.signature, tracker).program())
    assert re.findall(r"(\w+) tracks", text) == ["like_centroid"]
    assert re.search(r"like_centroid += gather", text)


def test_tidying_never_spreads_one_constant_over_several_terms():
    bench, draft = induction()
    scaled = proposed_sum((2.5, given("token", 3)))
    terms = {scaled: 1.0, gathered(draft.scores[0], scaled): 1.0, shift(scaled, 1): -1.0}
    draft = opened(draft.with_terms(bench.empty.output, terms))
    assert simplified(draft).n_constants == draft.n_constants == 2


def test_rounding_shortens_the_constants_at_next_to_no_cost():
    bench, draft = induction()
    draft = tuned(bench, draft)[0]
    short = rounded(draft, bench.loss, [bench.drill], np.random.default_rng(0))
    assert all(constant == float(f"{constant:.3g}") for constant in short.constants)
    assert not any(math.isclose(constant, float(f"{constant:.3g}")) for constant in draft.constants)
    assert bench.mean_loss(short) < 1.02 * (bench.mean_loss(draft) + bench.loss.floor)
