"""`explain` claims nothing that a layer can't know, or that fails when it is put in the head's place."""

from collections import defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat.analysis.engine.mixing import Mixing
from mechstat.analysis.engine.study import Request, Study
from mechstat.analysis.heads.formulas import estimation, knowledge, selection, values
from mechstat.analysis.heads.formulas.formula import Formula, Formulas
from mechstat.analysis.heads.formulas.relations import relations_of
from mechstat.analysis.heads.formulas.sentences import candidates
from mechstat.core.heads import Head
from mechstat.subject.sites import Site

VOCAB, LENGTH = 10, 12
EYE, POSITIONS = torch.eye(VOCAB), torch.arange(LENGTH)
BACK = POSITIONS[:, None] - POSITIONS
SUCCESSOR = EYE.roll(1, 1)


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr("mechstat.analysis.heads.explain._MOST_EPISODES", 128)
    monkeypatch.setattr("mechstat.analysis.heads.formulas.values._STEPS", 2)


def chain(steps, chance):
    """Each token is, with this chance, the one before it plus `steps`."""
    moves = np.roll(np.eye(VOCAB), steps, 1) * chance + (1 - chance) / VOCAB
    return mechstat.tasks.HiddenMarkov([(moves * token).tolist() for token in np.eye(VOCAB)], length=LENGTH)


def head(by_token=0 * EYE, by_position=0 * BACK, loudness=2.0, mute_at_first=False):
    return by_token, by_position, loudness, mute_at_first


@torch.no_grad()
def planted(task, *layers, skip=2 * SUCCESSOR):
    """Each head scores by a table of tokens and one of positions, and adds the token that it sees to the logits."""
    read = VOCAB + LENGTH
    sizes = {"n_layers": len(layers), "n_heads": len(layers[0]), "d_model": read + VOCAB, "d_head": read}
    model = mechstat.Model.from_config(sizes | {"attn_only": True, "normalization_type": None}, task)
    for weight in model.parameters():
        weight.zero_()
    model.embed.W_E[:, :VOCAB], model.pos_embed.W_pos[:LENGTH, VOCAB:read] = EYE, torch.eye(LENGTH)
    model.unembed.W_U[:VOCAB], model.unembed.W_U[read:] = skip, EYE
    for block, heads in zip(model.blocks, layers, strict=True):
        for index, (by_token, by_position, loudness, mute_at_first) in enumerate(heads):
            block.attn.W_Q[index, :read] = read**0.5 * torch.block_diag(by_token, by_position.float())
            block.attn.W_K[index, :read] = torch.eye(read)
            if mute_at_first:
                block.attn.W_V[index, VOCAB + 1 : read, 0] = 1
            else:
                block.attn.W_V[index, :VOCAB, :VOCAB] = EYE
            block.attn.W_O[index, :VOCAB, read:] = loudness * EYE
    return model


def row_of(result, layer=0, head=0):
    return result.data["heads"].set_index(["layer", "head"]).loc[layer, head]


def terms_of(result):
    return set(result.table.query("metric == 'coefficient'")["term"])


def cost_of_scores(model, episodes, scores):
    pattern = scores.float().masked_fill(BACK < 0, -torch.inf).softmax(-1)
    with model.hooks([("blocks.0.attn.hook_pattern", lambda real, hook: pattern.expand_as(real))]):
        changed = model.predict(episodes)
    return (
        (model.predict(episodes).softmax(-1) * (model.predict(episodes).log_softmax(-1) - changed.log_softmax(-1)))
        .sum(-1)
        .mean()
    )


def explain_and_list_offers(monkeypatch, model, task):
    """The result, and for each layer all the relations and features that it was offered."""
    # Random weights would not count as mattering.
    monkeypatch.setattr("mechstat.analysis.heads.formulas.survey._RANDOM_EFFECT", 0)
    relations, features = defaultdict(set), defaultdict(set)
    draw_rows, regressions = selection.draw_rows, values._regressions

    def listing_relations(*arguments):
        for layer, wanted in arguments[-1].items():
            relations[layer].update(wanted)
        return draw_rows(*arguments)

    def listing_features(*arguments, **named):
        features[named["layer"]].update(named["features"])
        return regressions(*arguments, **named)

    monkeypatch.setattr(selection, "draw_rows", listing_relations)
    monkeypatch.setattr(values, "_regressions", listing_features)
    return mechstat.explain(model, task, 1, n=2), relations, features


def with_one_input_changed(episodes):
    for name, held in episodes.inputs.items():
        for place in [slice(None)] if name == "query_x" else range(held.shape[1]):
            changed = held.clone()
            changed[:, place] = held.roll(1, 0)[:, place]
            yield f"{name}[{place}]", episodes.replace(**{name: changed})


def moves(before, after):
    return (before.float() - after.float()).abs() > 1e-5


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize(
    ("task_name", "n_layers", "n_silent", "fields"),
    [
        ("markov", 2, 0, {}),
        ("regression", 1, 0, {}),
        *(
            pytest.param(task_name, n_layers, n_silent, fields, marks=pytest.mark.slow)
            for (task_name, fields), (n_layers, n_silent) in product(
                [("markov", {}), ("regression", {}), ("mean-shift", {"label_binding": "interleaved"})],
                [(1, 0), (2, 1), (3, 0), (3, 2)],
            )
        ),
    ],
)
@torch.no_grad()
def test_no_term_or_feature_depends_on_an_input_that_the_head_cannot(
    monkeypatch, task_name, n_layers, n_silent, fields
):
    task = TASKS[task_name]
    model = small_model(task, seed=n_layers + n_silent, n_layers=n_layers, **fields)
    for layer, block in enumerate(model.blocks):
        block.attn.W_O *= layer >= n_silent
    result, relations, features = explain_and_list_offers(monkeypatch, model, task)
    assert all(relations[layer] and features[layer] for layer in range(n_silent, n_layers))

    def observe(episodes):
        cache, scene = model.run_with_cache(episodes)[1], result.fitted.scene(episodes)
        patterns, results = result.fitted.by_layer(scene), [cache["z", layer] for layer in range(n_layers)]
        for layer in range(n_layers):
            scores = cache["attn_scores", layer][:, :, scene.visible(layer)].movedim(1, -1)
            for relation in relations[layer]:
                ours = relation.values(scene, patterns).expand(len(scene), *scene.distance.shape)
                yield f"{relation.name} in layer {layer}", ours[:, scene.visible(layer), None], scores
            for feature in features[layer]:
                yield f"{feature.name} in layer {layer}", feature.compute(scene, results), cache["v", layer].flatten(2)

    episodes = task.sample(16)
    before = list(observe(episodes))
    for changed_input, changed in with_one_input_changed(episodes):
        for (name, ours, real), (_, ours_after, real_after) in zip(before, observe(changed), strict=True):
            unknowable = moves(ours, ours_after).any((0, 2)) & ~moves(real, real_after).any((0, 2))
            assert not unknowable.any(), f"{name} depends on {changed_input}"


@pytest.mark.parametrize("earlier", [[], [[head(by_position=20 * (BACK == 0))]]], ids=["no layer", "no help"])
def test_a_head_that_seeks_the_next_token_by_rote_is_not_said_to_do_induction(earlier):
    task = chain(1, 0.97)
    result = mechstat.explain(planted(task, *earlier, [head(by_token=6 * SUCCESSOR)]), task, n=32)
    row = row_of(result, layer=len(earlier))
    assert not [term for term in terms_of(result) if "match" in term and "match_0_0" not in term]
    assert (row["role"], row["features"]) == ("unexplained", "token")


def test_a_head_that_is_blind_to_position_gets_no_term_of_it():
    """In a chain that counts up, "my token less one" is nearly always the previous token."""
    task = chain(1, 0.97)
    result = mechstat.explain(planted(task, [head(by_token=6 * SUCCESSOR.T)]), task, n=32)
    assert terms_of(result) <= {"match_0_0"}
    assert row_of(result)["role"] == "unexplained"


def test_a_relation_of_the_task_is_offered_only_where_it_can_be_known():
    class WithFollowers(mechstat.tasks.HiddenMarkov):
        def relations(self):
            def follows(episodes):
                tokens = episodes.inputs["tokens"]
                return tokens[:, :, None] == torch.nn.functional.pad(tokens, (1, -1), value=-1)[:, None]

            def one_down(episodes):
                tokens = episodes.inputs["tokens"]
                return (tokens[:, :, None] - 1) % VOCAB == tokens[:, None]

            return {"follows": ("what followed it", follows), "one_down": ("the next token down", one_down)}

    task = WithFollowers(chain(1, 0.97).transitions, length=LENGTH)
    result = mechstat.explain(planted(task, [head(6 * SUCCESSOR), head(6 * SUCCESSOR.T)]), task, n=32)
    assert "follows" not in str(terms_of(result))
    assert row_of(result, head=1)["description"] == "attends to the next token down"


@pytest.mark.parametrize(("score", "verb"), [(1.2, "favours"), (8, "attends to")])
def test_a_head_attends_to_something_only_if_doing_so_beats_even_attention(score, verb):
    task = chain(1, 0.5)
    model, episodes = planted(task, [head(by_position=score * (BACK == 2), loudness=6)]), task.sample(64)
    model.task = task
    hard, even = (cost_of_scores(model, episodes, scores) for scores in (30 * (BACK == 2), 0 * BACK))
    assert (hard < even) == (verb == "attends to")
    assert row_of(mechstat.explain(model, task, n=32))["description"] == f"{verb} the token 2 back"


@pytest.mark.parametrize("weights", [(1.0, 1.0), (1.0, 0.01)], ids=["the other can make up", "it barely can"])
def test_tuning_ends_at_the_minimum_with_a_harmed_head_held_to_its_own_pattern(weights):
    """Two heads have a coefficient each, and the loss is (weights · coefficients - 3)²."""
    weights, zeros = torch.tensor(weights, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
    first, price = Head(0, 0), estimation._PRICE_OF_MISFIT

    def derivatives(coefficients, with_curvature):
        error = weights @ coefficients - 3
        return estimation._Derivatives(float(error**2), 2 * error * weights[None], 2 * weights.outer(weights))

    def harmed(formulas):
        return {first} if formulas.by_head[first].coefficients.abs() > 0.1 else set()

    chosen = Formulas(None, None, {head: Formula(((),), zeros[:1]) for head in (first, Head(0, 1))})
    fit = estimation._PatternFit(zeros, zeros[None], torch.eye(2, dtype=torch.float64), zeros.bool())
    tuned, _ = estimation._tune(SimpleNamespace(derivatives=derivatives), chosen, fit, harmed)
    best = float(6 * weights[1] / (2 * weights[1] ** 2 + price))
    assert tuned.tolist() == pytest.approx([0, best], rel=1e-3, abs=1e-3)


def test_the_words_name_the_term_that_matters_most_to_the_output():
    task = mechstat.tasks.Markov(orders=(0,), vocab=VOCAB, length=LENGTH)
    model = planted(task, [head(by_token=3 * EYE, by_position=6 * (POSITIONS == 0).expand(LENGTH, -1))])
    result = mechstat.explain(model, task, n=32)
    episodes, fitted = task.sample(64), result.fitted
    ((place, formula),) = fitted.by_head.items()
    without = [fitted.changed({place: formula.only([kept])}).predict(episodes) for kept in (1, 0)]
    first, second = (task.output.distance(fitted.predict(episodes), each).mean() for each in without)
    assert first > second
    assert formula.terms[0][0].description in row_of(result)["description"]


def test_a_term_that_shapes_the_pattern_but_not_the_output_is_dropped():
    """Copies of a token have the same value, so it is all one which of them the head prefers."""
    task = chain(0, 0.6)
    result = mechstat.explain(planted(task, [head(9 * EYE, 2 * (BACK == 0))]), task, n=32)
    assert terms_of(result) == {"match_0_0"}
    assert result.value("pattern_explained") < 0.9 < 0.999 < result.value("faithfulness")


def test_a_head_that_nearly_averages_is_said_to():
    task = chain(1, 0.5)
    table = 0.4 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
    result = mechstat.explain(planted(task, [head(by_token=table, loudness=8)]), task, n=64)
    kept = 1 - result.value("distance_uniform") / result.value("distance_mean")
    assert row_of(result)["role"] == "averages"
    assert row_of(result)["description"] == f"nearly averages: even attention keeps {int(100 * kept)}% of its effect"
    assert result.value("distance") <= result.value("distance_uniform")


@pytest.mark.parametrize("share_explained", [0, 2])
def test_a_sink_that_changes_nothing_leaves_the_unflattered_figure_as_it_was(share_explained):
    task = chain(1, 0.9)
    table = 2 * torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
    working = head(table, share_explained * 2 * (BACK == 1))
    sink = head(by_position=30 * (POSITIONS == 0).expand(LENGTH, -1), loudness=15, mute_at_first=True)
    plain, sunk = (mechstat.explain(planted(task, heads), task, n=64) for heads in ([working], [working, sink]))
    assert sunk.value("faithfulness") > 0.95 > plain.value("faithfulness") + 0.1
    assert sunk.value("faithfulness_without_sinks") == pytest.approx(plain.value("faithfulness"), abs=0.03)
    assert "flattered by L0H1," in sunk.meta["verdicts"][0]
    assert "faithfulness_without_sinks" not in set(plain.table["metric"])
    assert "no stricter test" in plain.meta["verdicts"][0]


@pytest.mark.parametrize("scale", [1, 12])
def test_an_overconfident_model_still_has_its_algorithm(scale):
    task = chain(0, 0.6)
    model = planted(task, [head(by_position=20 * (BACK == 0), loudness=2.5 * scale)], skip=0 * EYE)
    result = mechstat.explain(model, task, n=16)
    assert result.meta["finding"] == "back_0 in layer 0"
    assert any("overconfident" in note for note in result.meta["notes"]) == (scale > 1)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_a_large_vocabulary_is_explained():
    task = mechstat.tasks.Markov(orders=(0,), vocab=2000, length=4)
    model = small_model(task, n_layers=1, attn_only=True, positions="none")
    model.blocks[0].attn.W_O.data *= 10
    model.unembed.W_U.data *= 5
    result = mechstat.explain(model, task, 1, n=16)
    assert set(result.data["heads"]["reads"]) == {"their tokens"}
    assert result.table.query("metric == 'value_explained'")["value"].min() > 0.99


@pytest.mark.parametrize(
    ("coefficients", "words"),
    [
        ({"match_0_1": 4, "match_2_3": 4, "match_1_2": 4}, "attends to what followed the last 3 tokens"),
        ({"match_0_0": 4, "match_1_1": 3, "match_2_2": -1}, "attends to copies of the last 2 tokens"),
        ({"match_0_1": 4, "match_2_3": 4}, "attends to what followed this token"),
        ({"back_0": -9, "match_0_0": 2}, "attends to copies of this token"),
    ],
)
def test_terms_that_act_together_are_worded_together(coefficients, words):
    assert worded("markov", coefficients)[0] == words


def test_no_sentence_both_seeks_and_avoids_one_thing():
    weakened = worded("variance", {"query * dest_log_norm": -3, "query": 6})
    assert weakened == ["attends to the query (less so the larger this point is)"]
    opposed = worded("regression", {"cosine * y_token": 6, "cosine * from_y": -4})
    assert opposed == ["attends to points in the direction of this one (only y tokens)"]


def worded(task_name, coefficients):
    task = TASKS[task_name]
    scene = Formulas(small_model(task), Mixing(causal=True, linear=False, windows=(None, None)), {}).scene(
        task.sample(2)
    )
    library = {relation.name: relation for relation in relations_of(scene)}
    terms = tuple(tuple(library[name] for name in term.split(" * ")) for term in coefficients)
    return [each.words for each in candidates(Formula(terms, torch.tensor(list(coefficients.values()))), scene)]


def compiled(task, *lines):
    return mechstat.compile(
        "\n".join(["# mechstat program 1", f"inputs = Tokens(vocab={task.form.vocab})", *lines]), task
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_a_head_that_uses_positions_only_from_one_token_keeps_them(seed):
    task = mechstat.tasks.Markov(orders=(0,), vocab=24, length=8, concentration=50)
    model = compiled(task, "output = gather(token, score=9 * token[7] * first)")
    study = Study("explain", model, task, Request(8, seed, None, None, None), default_n=8)
    assert knowledge._knows_order(study, Site("pattern", 0)).tolist() == [True]


@torch.no_grad()
def test_a_later_layers_values_are_read_from_a_vocabulary_too_large_for_one_hot_columns(monkeypatch):
    """The first layer writes nothing, and its values hold nothing of the tokens."""
    monkeypatch.setattr(values, "_MOST_ONE_HOT", 0)
    task = mechstat.tasks.Markov(orders=(0,), vocab=20, length=6, concentration=0.1)
    model = small_model(task, n_heads=1, attn_only=True, positions="none", relative_positions=2)
    for weight in model.blocks[0].attn.parameters():
        weight.zero_()
    model.W_U.mul_(30)
    result = mechstat.explain(model, task, 1, n=32)
    assert result.value("value_explained", layer=1, head=0) > 0.999
