"""The proof: its scores against plain hooks, what it tells apart, and what it says."""

import math

import numpy as np
import pytest
import torch
from analysis.calls import guess
from programs.kit import KINDS, bundled, hand_written, program, scores, text
from small import TASKS, small_model, values

import mechstat
from mechstat import MechstatError, Program, tasks
from mechstat.core.errors import Unavailable
from mechstat.core.randomness import rng_for

INDUCTION = mechstat.load("induction")


def verified(changes=(), name="induction", **options):
    """The bundled program, with some of its text replaced."""
    source, model = str(bundled(name)), mechstat.load(name)
    for old, new in dict(changes).items():
        assert old in source
        source = source.replace(old, new)
    return mechstat.verify(model, model.task, source, **{"n": 64} | options)


@pytest.mark.parametrize("name", ["induction", "kernel-smoother"])
def test_the_true_program_is_proved(name):
    result = verified(name=name)
    assert min(scores(result)) > 0.999
    assert min(values(result, "pattern_explained")) > 0.999
    assert result.meta["verdicts"] == [
        "The program gives over 99.9% of the model's output, and over 99.9% of what its heads do to it."
    ]
    assert (result.meta["program"], result.fitted) == (str(bundled(name)), None)
    assert str(bundled(name)) in str(result)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("induction", {"L0H1": "L0H2", "L1H2": "L1H0"}), ("kernel-smoother", {"L0H1": "L0H0"})],
)
def test_heads_that_only_look_the_same_keep_the_output_and_lose_the_interchange(name, changes):
    result = verified(changes, name)
    assert result.value("explained") > 0.999
    assert min(values(result, "pattern_explained")) > 0.999
    assert result.value("interchange") < -0.5
    assert "its gathers are not those heads" in result.meta["verdicts"][0]


def test_a_program_with_no_bound_gather_scores_zero():
    result = verified({', heads="L0H1"': "", ', heads="L1H2"': ""})
    assert scores(result) == pytest.approx([1, 0, 0], abs=1e-6)
    assert "shows nothing of its mechanism" in result.meta["verdicts"][0]


def test_what_is_missed_is_laid_at_the_right_unit():
    result = verified({', heads="L0H1"': ""})
    assert [result.value("share", unit=unit) for unit in ("L0H1", "L1H2")] == pytest.approx([0, 1], abs=1e-6)
    assert math.isnan(result.value("share", unit="L0H0"))
    assert result.meta["verdicts"][0].endswith(
        f"but only {result.value('interchange'):.1%} of what its heads do to it. "
        "Of its error under swaps, 100% comes with swapping L0H1, which is in no gather."
    )
    assert "with no effect: L0H0, L0H2, L0H3, L1H0, L1H1 and L1H3." in str(result)


def test_a_program_that_fits_says_which_heads_it_leaves_out_or_points_astray():
    def of(near_score, *heads):
        scores = {"near": near_score, "far": "5 * back(2)", "farther": "5 * back(3)"}
        bound = [f', heads="{head}"' if head else "" for head in heads]
        lines = [f"{name} = gather(token, score={scores[name]}{end})" for name, end in zip(scores, bound, strict=True)]
        return program(*lines, "output = 0.2 * near + 2 * far + 1.5 * farther")

    task, source = KINDS["tokens"].task, of("5 * back(1)", "L0H0", "L0H1", "L0H2")
    model = mechstat.compile(source, task)
    [right], [wrong] = (
        mechstat.verify(model, task, each, n=64).meta["verdicts"]
        for each in (source, of("5 * back(0)", "L0H0", None, None))
    )
    assert right.endswith("of what its heads do to it.")
    assert "swapping L0H1, which is in no gather. It leaves out L0H2, with over 5% of all effects." in wrong
    assert wrong.endswith("where it has L0H0 look: even attention is nearer to the real pattern.")


def test_a_gather_is_named_by_its_variable_whatever_the_lines_of_the_text_given():
    result = verified({"# mechstat": "\n\n# mechstat", "2 * followed": "3 * followed - 2 * token"})
    worst = max(("L0H1", "L1H2"), key=lambda unit: result.value("missed", unit=unit))
    variable = {"L0H1": "before", "L1H2": "followed"}[worst]
    assert result.meta["verdicts"][0].endswith(f"comes with swapping {worst}, which gathers `{variable}`.")


def test_a_wrong_program_is_said_not_to_fit():
    result = verified({"back(1)": "back(2)"})
    assert result.value("explained") < 0.8
    assert result.value("pattern_explained", unit="L0H1") < 0
    assert result.meta["verdicts"][0].startswith("The program doesn't fit")


def test_a_model_that_ignores_its_inputs_gets_no_story():
    model = mechstat.load("induction")
    with torch.no_grad():
        model.W_U.zero_()
    result = mechstat.verify(model, model.task, bundled("induction"), n=16)
    assert np.isnan(scores(result)).all()
    assert result.meta["verdicts"] == ["The model's output hardly varies, so there is nothing to explain."]


def probabilities(task, prediction):
    if isinstance(task.output, mechstat.Binary):
        prediction = torch.cat([0 * prediction, prediction], -1)
    return prediction.double().softmax(-1)


def plain_distance(task, reference, other):
    if isinstance(task.output, mechstat.Real):
        return (reference - other).square().sum().item()
    return kl(probabilities(task, reference), probabilities(task, other))


def kl(p, q):
    return (p * (p / q).log()).sum().item()


def plain_spread(task, outputs):
    if isinstance(task.output, mechstat.Real):
        return (outputs - outputs.mean()).square().sum().item()
    p = probabilities(task, outputs)
    return kl(p, p.mean((0, 1)))


@torch.no_grad()
@pytest.mark.parametrize(
    ("task_name", "norm_placement", "queries", "rows"),
    [
        ("markov", "pre", [5, 2], [5, 2]),
        ("regression", "post", slice(None), slice(0, None, 2)),
        ("mean-shift", "post", slice(None), [-1]),
        ("sequential", "pre", slice(1, 3), slice(1, 3)),
    ],
)
def test_the_scores_are_those_of_plain_hooks(task_name, norm_placement, queries, rows):
    task = TASKS[task_name]
    model = small_model(task, norm_placement, n_heads=3)
    parsed = Program(guess(task, model.shape.causal).replace('"L0H1"', '["L0H2", "L0H0"]'))
    result = mechstat.verify(model, task, parsed, n=40, seed=3, queries=queries)

    episodes, donors = task.sample(40, seed=3), task.draw(40, rng_for(3, "pair"))
    donated = model.run_with_cache(donors)[1]
    clean, own = model(episodes)[:, rows].double(), parsed(episodes)[:, queries]

    def missed_and_effect(layer, heads):
        def swap(z, hook):
            z[:, :, heads] = donated[hook.name][:, :, heads]

        swapped = model.run_with_hooks(episodes, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", swap)])[:, rows].double()
        change = parsed.predict(episodes, donors, [f"L{layer}H{head}" for head in heads])[:, queries] - own
        return np.array([plain_distance(task, swapped, clean + change), plain_distance(task, swapped, clean)])

    units = {"L0H0+L0H2": (0, [0, 2]), "L0H1": (0, [1]), "L1H0": (1, [0]), "L1H1": (1, [1]), "L1H2": (1, [2])}
    by_unit = {name: missed_and_effect(*unit) for name, unit in units.items()}
    by_layer = [missed_and_effect(layer, [0, 1, 2]) for layer in range(2)]
    totals = [(plain_distance(task, clean, own), plain_spread(task, clean)), sum(by_unit.values()), sum(by_layer)]
    assert scores(result) == pytest.approx([1 - missed / whole for missed, whole in totals], rel=1e-4)
    assert list(result.table["unit"].dropna().unique()) == list(units)
    for name, (missed, effect) in by_unit.items():
        measured = [result.value(metric, unit=name) for metric in ("missed", "effect", "share")]
        count = clean[..., 0].numel()
        assert measured == pytest.approx([missed / count, effect / count, 1 - missed / effect], rel=1e-3, abs=1e-7)
    shares = result.data["layers"].query("metric == 'share'")["value"].tolist()
    assert shares == pytest.approx([1 - missed / effect for missed, effect in by_layer], rel=1e-3)
    bayes = task.bayes(episodes)[:, queries]
    assert result.value("distance_from_bayes") == pytest.approx(plain_distance(task, bayes, own) / count)


@pytest.mark.parametrize("attention_type", ["softmax", "linear"])
def test_pattern_explained_is_of_the_heads_mean_pattern(attention_type):
    task = TASKS["mean-shift"]
    model, episodes = small_model(task, attention_type=attention_type), task.sample(16)
    line = 'output = gather(y, score=0.2 * dot(x, source(x)), heads=["L1H0", "L1H1"])'
    result = mechstat.verify(model, task, text(line, signature=KINDS["summed"].signature), episodes=episodes)
    real = model.run_with_cache(episodes)[1]["pattern", 1][:, :, -1].mean(1).double()
    x = torch.cat([episodes.inputs["context_x"], episodes.inputs["query_x"][:, None]], 1).double()
    own = (0.2 * (x * x[:, -1:]).sum(-1)).softmax(-1)
    if attention_type == "linear":
        expected = torch.cosine_similarity(real.flatten(), own.flatten(), 0).item() ** 2
    else:
        expected = 1 - kl(real, own) / kl(real, 1 / real.shape[1])
    assert result.value("pattern_explained") == pytest.approx(expected, abs=1e-4)


def test_each_group_has_its_own_constant_and_the_printout_the_whole_samples():
    task = TASKS["markov"]
    model, parsed, episodes = small_model(task), guess(task), task.sample(48)
    grouped = mechstat.verify(model, task, parsed, episodes=episodes, by=["order", "query"], queries=[3, 7])
    alone = mechstat.verify(model, task, parsed, episodes=episodes[episodes.latents["order"] == 2], queries=7)
    assert grouped.value("explained", order=2, query=7) == pytest.approx(alone.value("explained"))
    assert f"order 2, query 7: explained {alone.value('explained'):.3f}" in str(grouped)
    whole = mechstat.verify(model, task, parsed, episodes=episodes, queries=[3, 7])
    assert whole.meta["summary"] in grouped.meta["summary"]


def test_chunks_change_no_score(monkeypatch):
    task = TASKS["markov"]
    arguments = small_model(task), task, guess(task)
    whole = mechstat.verify(*arguments, n=20, by="order")
    monkeypatch.setattr("mechstat.programs.running.PIECE", 2000)
    np.testing.assert_allclose(mechstat.verify(*arguments, n=20, by="order").table["value"], whole.table["value"], 1e-3)


def test_the_hand_written_classifier_gets_its_scores_and_stops_holding_at_a_large_shift():
    model, parsed = mechstat.load("mean-shift", seed=2), hand_written("mean-shift-seed-2")
    assert scores(mechstat.verify(model, model.task, parsed, n=512))[:2] == pytest.approx([0.978, 0.95], abs=0.03)
    assert mechstat.verify(model, model.task.replace(shift_std=9), parsed, n=256).value("explained") < 0.8


@pytest.mark.slow
def test_the_hand_written_regression_gets_its_scores():
    model = mechstat.load("regression-10")
    result = mechstat.verify(model, model.task, hand_written("regression-10"), n=512)
    assert scores(result) == pytest.approx([0.985, 0.57, 0.91], abs=0.03)


def test_a_program_for_another_model_is_refused_with_all_its_lines():
    lines = ['a = gather(token, heads="L0H4")', 'b = gather(token, heads="L2H0")', "output = a[:2]"]
    with pytest.raises(MechstatError) as caught:
        mechstat.verify(INDUCTION, INDUCTION.task, text(*lines, signature='Tokens(vocab=3, attention="bidirectional")'))
    assert [line.split(".")[0] for line in str(caught.value).splitlines()[1:]] == [
        '- line 2: It takes Tokens(vocab=3, attention="bidirectional"), '
        "but this model's heads work on Tokens(vocab=3)",
        "- line 3: This model has no L0H4",
        "- line 4: This model has no L2H0",
        "- line 5: `output` is a vector of 2, and the task's Categorical(n_classes=3) needs a vector of 3",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"program": bundled("kernel-smoother")}, r"line 2: It takes Labelled"),
        ({"program": program("a = log(token)", "output = a")}, "line 3: `a` is NaN or infinite"),
        ({"program": INDUCTION}, "Expected a mechstat.Program"),
        ({"program": bundled("induction"), "fit": "no"}, "True or False"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.verify(INDUCTION, INDUCTION.task, n=8, **arguments)


def test_a_function_has_no_heads_to_swap():
    with pytest.raises(MechstatError, match="no inside"):
        mechstat.verify(bundled("induction"), INDUCTION.task, bundled("induction"))
    with pytest.raises(Unavailable):
        mechstat.verify(mechstat.wrap(INDUCTION.task.bayes, INDUCTION.task), INDUCTION.task, bundled("induction"))


def test_a_model_with_a_prefix_needs_a_program_with_one():
    """Its fourth token is the prefix, and L0H0 counts it."""
    task = tasks.Markov(orders=(1,), length=8)
    wide = program('output = gather(token, heads="L0H0")', signature="Tokens(vocab=4)")
    model = mechstat.wrap(mechstat.compile(wide, task.replace(vocab=4, length=9)), task, [0, 1, 2], prefix=[3])
    line = 'output = gather(token, heads="L0H0")'
    with pytest.raises(MechstatError, match=r"heads work on Tokens\(vocab=3, prefix=1\)"):
        mechstat.verify(model, task, text(line))
    result = mechstat.verify(model, task, text(line, signature="Tokens(vocab=3, prefix=1)"), n=16)
    assert min(scores(result)) > 0.9999


def test_it_runs_across_seeds_and_draws_every_view():
    result = mechstat.across(mechstat.verify, "mean-shift", None, hand_written("mean-shift-seed-2"), n=64)
    assert result.value("interchange", seed=2) > 0.9 > 0.5 > result.value("interchange", seed=0)
    assert all(result.plot(view).data for view in result.views)
    assert result.data["programs"]["program"].tolist() == [str(hand_written("mean-shift-seed-2"))] * 3
