"""Episodes as text: a language model's own logits on the plain text, on positions that all episodes share."""

import re
from functools import cache

import pytest
import torch
from interop.guests import bridge, hugging_face
from interop.kit import close, values
from others import gpt2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mechstat
from mechstat import MechstatError
from mechstat.core.errors import Unavailable
from mechstat.reporting.attention import attention_data
from mechstat.subject.edits import Region, confined, constants
from mechstat.subject.sites import Site

TASK = mechstat.tasks.MeanShift(dim=1, n_context=3)
EPISODES, OTHERS = TASK.sample(6), TASK.sample(6, seed=1)
TEMPLATE, EVEN = "x {x:.1f} is {y}\n", "x {x:+05.1f} is {y}\n"


@cache
def tokenizer():
    """As in GPT-2's, a space joins the word after it. A number takes a token per character, so from 3 to 5."""
    merges = [("Ġ", end) for end in "ABC0123456789-+i"] + [("Ġi", "s")]
    tokens = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@cache
def module(family="gpt2"):
    sizes = {"vocab_size": len(tokenizer()), "max_position_embeddings": 64}
    return hugging_face(family, **sizes, **({} if family == "gpt2" else {"intermediate_size": 8})).eval()


@cache
def wrapped(template=TEMPLATE, family="gpt2"):
    return mechstat.wrap(module(family), TASK, template=template, tokenizer=tokenizer())


def text_of(episode):
    inputs = {name: value[0].flatten().tolist() for name, value in episode.inputs.items()}
    context = "".join(
        f"x {x:z.1f} is {'AB'[y]}\n" for x, y in zip(inputs["context_x"], inputs["context_y"], strict=True)
    )
    return f"{context}x {inputs['query_x'][0]:z.1f} is"


@torch.no_grad()
def logits_after(text, labels=" A B", family="gpt2"):
    ids = torch.tensor([tokenizer().encode(f"<s>{text}")])
    return module(family)(ids).logits[0, -1, tokenizer().encode(labels)]


def own(episodes, family="gpt2"):
    return torch.cat([logits_after(text_of(episodes[i]), family=family).diff() for i in range(len(episodes))])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_prediction_is_the_models_own_on_the_plain_text(family):
    model = wrapped(family=family)
    assert model.to_text(EPISODES) == [text_of(EPISODES[i]) for i in range(6)]
    assert len({len(tokenizer().encode(text)) for text in model.to_text(EPISODES)}) > 1
    close(model.predict(EPISODES).flatten(), own(EPISODES, family), 1e-5)


@pytest.mark.compat
def test_a_bridge_takes_a_template_too():
    twin = gpt2(vocab_size=len(tokenizer()), n_positions=64)
    expected = mechstat.patch(mechstat.wrap(twin, TASK, template=TEMPLATE, tokenizer=tokenizer()), TASK, n=4)
    twin.set_attn_implementation("eager")
    model = mechstat.wrap(bridge(twin), TASK, template=TEMPLATE, tokenizer=tokenizer(), prefix=[0])
    close(values(mechstat.patch(model, TASK, n=4), "recovered"), values(expected, "recovered"), 1e-3)


def test_bayes_and_its_rivals_see_the_numbers_as_written():
    model = wrapped("x {x:.0f} is {y}\n")
    rounded = EPISODES.replace(**{name: EPISODES.inputs[name].round() for name in ("context_x", "query_x")})
    expected = TASK.output.distance(TASK.bayes(rounded), model.predict(EPISODES).double()).mean()
    assert not torch.allclose(TASK.bayes(rounded), TASK.bayes(EPISODES), atol=0.01)
    for sample in ({"n": 6}, {"episodes": EPISODES}):
        close(mechstat.compare(model, TASK, ["bayes"], **sample).value("distance"), expected, 1e-6)
    effect = mechstat.patch(model, TASK, OTHERS, episodes=EPISODES).data["effect"]
    others = OTHERS.replace(**{name: OTHERS.inputs[name].round() for name in ("context_x", "query_x")})
    change = (TASK.bayes(others) - TASK.bayes(rounded)).square().mean().sqrt()
    close(effect.query("predictor == 'bayes'").value.item(), change, 1e-6)
    assert "-0 " not in model.to_text(EPISODES.replace(query_x=torch.full((6, 1), -0.2)))[0][-6:]


def test_each_position_holds_the_same_part_of_the_same_example_in_every_episode():
    model = wrapped()
    layout, written = model.layout(EPISODES), model.to_tokens(EPISODES)
    for index, (ids, filled) in enumerate(zip(written.ids, written.filled, strict=True)):
        at = dict(zip(filled.nonzero().flatten().tolist(), ids.tolist(), strict=False))
        inputs = EPISODES[index].inputs

        def read(*groups, at=at):
            positions = set.intersection(*(set(layout.groups[group]) for group in groups))
            return tokenizer().decode([at[position] for position in sorted(positions) if position in at])

        assert read("y") == "".join(f" {'AB'[y]}" for y in inputs["context_y"][0])
        assert read("x", "example 1") == f" {inputs['context_x'][0, 1, 0]:z.1f}"
        assert (read("query"), read("prefix")) == (" is", "<s>")
    assert [layout.examples[position] for position in layout.groups["y"]] == [0, 1, 2]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_patch_at_the_labels_moves_each_episodes_own_tokens(family):
    layer = module(family).transformer.h[0] if family == "gpt2" else module(family).model.layers[0]
    moved, change = [], own(OTHERS, family) - own(EPISODES, family)
    for index in range(6):
        texts, kept = [text_of(episodes[index]) for episodes in (EPISODES, OTHERS)], []
        labels = torch.tensor(tokenizer().encode(" A B"))
        here, there = (torch.isin(torch.tensor(tokenizer().encode(f"<s>{text}")), labels) for text in texts)
        with layer.register_forward_hook(lambda *call, kept=kept: kept.append(call[-1])):
            logits_after(texts[1], family=family)
        with layer.register_forward_hook(lambda *call: call[-1].masked_scatter(here[:, None], kept[0][0, there])):  # noqa: B023
            moved.append(logits_after(texts[0], family=family).diff())
    expected = ((torch.cat(moved) - own(EPISODES, family)) * change).sum() / change.square().sum()
    patched = mechstat.patch(wrapped(family=family), TASK, OTHERS, "resid_post", positions=["y"], episodes=EPISODES)
    assert patched.value("recovered", layer=0) == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("template", [TEMPLATE, EVEN])
@pytest.mark.parametrize("kind", ["resid_pre", "k", "pattern", "z", "mlp_out"])
@torch.no_grad()
def test_reruns_equal_plain_runs(kind, template):
    model, sites = wrapped(template), [Site(kind, 0), Site(kind, 1)]
    last = model.layout(EPISODES).n_positions - 1
    donated = constants(model.capture(OTHERS, sites).activations)
    places = [None, (2,), (3, 4, 5), (last - 5,), (last,)]
    patches = [[Region.of_head(site, 1 if site.head_axis else None, place)] for site in sites for place in places]
    patches.append([*patches[2], *patches[-1]])
    outcomes = model.reruns(EPISODES, trim=True).patched(patches, donated)
    found = {index: each for indices, outputs in outcomes for index, each in zip(indices, outputs, strict=True)}
    for index, regions in enumerate(patches):
        close(found[index], model.run(EPISODES, confined(donated, regions)), 1e-5)


@torch.no_grad()
def test_head_scores_count_tokens_and_not_blanks():
    rows = [
        module()(torch.tensor([tokenizer().encode(f"<s>{text}")]), output_attentions=True)
        .attentions[1][0, 0]
        .diagonal(-1)
        for text in wrapped().to_text(EPISODES)
    ]
    scores = mechstat.head_scores(wrapped(), TASK, episodes=EPISODES)
    close(scores.value("previous_token", layer=1, head=0), torch.cat(rows).mean())
    close(
        scores.meta["uniform"]["previous_token"], torch.cat([1 / (2 + torch.arange(len(row))) for row in rows]).mean()
    )


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_what_needs_even_numbers_says_so_and_works_with_them():
    with pytest.raises(Unavailable, match=r"\+05\.1f"):
        mechstat.explain(wrapped(), TASK, n=4)
    with pytest.raises(Unavailable, match=r"\+05\.1f"):
        mechstat.find_circuit(wrapped(), TASK, n=4)
    assert len(mechstat.find_circuit(wrapped(), TASK, "flip_labels", method="attribution", n=4).data["circuit"])
    assert len(mechstat.explain(wrapped(EVEN), TASK, max_terms=1, n=4).data["heads"]) == 4
    assert len(mechstat.find_circuit(wrapped(EVEN), TASK, method="attribution", n=4).data["circuit"])


def test_the_output_splits_into_a_sum_and_the_lens_ends_at_it():
    close(sum(values(mechstat.direct_attribution(wrapped(), TASK, n=6), "share")), 1)
    close(values(mechstat.logit_lens(wrapped(), TASK, "model", n=6), "distance")[-1], 0)
    assert len(values(mechstat.ov_alignment(wrapped(), TASK), "cosine")) == 4


def test_a_next_symbol_is_read_after_the_text_that_leads_up_to_it():
    task = mechstat.tasks.Markov(orders=(1,), length=5)
    model = mechstat.wrap(module(), task, ["0", "1", "2"], template=" {y},", prefix="x", tokenizer=tokenizer())
    episode = task.sample(1)
    symbols = episode.inputs["tokens"][0].tolist()
    texts = ["x" + "".join(f" {symbol}," for symbol in symbols[: t + 1]) for t in range(5)]
    close(model.predict(episode)[0], torch.stack([logits_after(text, " 0 1 2") for text in texts]), 1e-5)
    layout = model.layout(episode)
    assert (layout.groups["token"], layout.query_positions()) == ([2, 4, 6, 8, 10], [3, 5, 7, 9, 11])


def test_a_real_response_is_the_mean_over_its_tokens_and_is_rounded_for_bayes_too():
    task, levels = mechstat.tasks.Regression(dim=2, n_points=2, noise_std=1.0), {-1.0: "A", 0.0: "B", 2.0: "C"}
    model = mechstat.wrap(module(), task, levels, template="{x:.0f} is {y}\n", tokenizer=tokenizer())
    episode = task.sample(1).replace(x=torch.tensor([[[1.2, -2.0], [0.0, 3.0]]]), y=torch.tensor([[1.4, 0.1]]))
    means = [
        logits_after(text, " A B C").softmax(0) @ torch.tensor([*levels]) for text in ("1 -2 is", "1 -2 is C\n0 3 is")
    ]
    close(model.predict(episode).flatten(), torch.stack(means), 1e-5)
    assert model.encoding.as_seen(episode).inputs["y"].tolist() == [[2, 0]]


def test_a_sequence_with_no_labels_is_read_where_each_would_stand():
    task = mechstat.tasks.Sequential(length=2)
    model = mechstat.wrap(module(), task, template="x {x:.0f} is {y}\n", tokenizer=tokenizer())
    episode = task.sample(1)
    first, second = (" ".join(f"{value:z.0f}" for value in point) for point in episode.inputs["x"][0].tolist())
    expected = [logits_after(text).diff() for text in (f"x {first} is", f"x {first} is\nx {second} is")]
    close(model.predict(episode).flatten(), torch.cat(expected), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": None}, "Write its episodes as text"),
        ({"template": "{y} {x}"}, "{x} and then {y}"),
        ({"template": "{x} {label}"}, "{x} and then {y}"),
        ({"template": "{x"}, "can't be read"),
        ({"template": "{x:.0%} {y}"}, "plain number"),
        ({"template": "{x:.12f} is {y}\n"}, "64 positions"),
        ({"tokens": ["yes", "no"]}, "'yes' is not one token"),
        ({"tokens": ["A", "A"]}, "token of its own"),
        ({"tokens": [5, 6]}, "gives text"),
        ({"tokenizer": None}, "tokenizer="),
    ],
)
def test_a_bad_template_is_refused(arguments, message):
    with pytest.raises(MechstatError, match=message):
        mechstat.wrap(module(), TASK, **{"template": TEMPLATE, "tokenizer": tokenizer()} | arguments)


def test_a_number_too_long_for_its_positions_and_another_task_are_refused():
    with pytest.raises(MechstatError, match="more or fewer tokens"):
        wrapped().predict(EPISODES.replace(query_x=torch.full((6, 1), -1e4)))
    with pytest.raises(MechstatError, match="Wrap it again"):
        mechstat.evaluate(wrapped(), TASK.replace(n_context=4))


@pytest.mark.slow
def test_a_large_models_report_leaves_out_the_slow_steps_unless_they_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("mechstat.reporting.sections.section._MOST_WEIGHTS", 0)
    brief = mechstat.report(wrapped(), out=tmp_path / "brief.html", n=16).read_text()
    assert "patch-heads.csv" in brief
    assert "ablate.csv" not in brief
    assert "takes minutes on a model this large" in brief
    named = mechstat.report(wrapped(), out=tmp_path / "named.html", n=16, sections="causes").read_text()
    assert "ablate.csv" in named


def test_the_attention_viewer_gives_each_label_its_own_class():
    labels = attention_data(wrapped(), TASK, 0, 10**6)["labels"][0]
    expected = [f"y{example} ({y})" for example, y in enumerate(TASK.sample(4).inputs["context_y"][0].tolist())]
    assert [label for label in labels if label.startswith("y")] == expected


@pytest.mark.parametrize(
    ("template", "shift_std", "advised"),
    [
        ("x {x:+.1f} is {y}\n", 3.0, "+05.1f"),
        ("{{{x:.0f} is {y}\n", 3.0, "+03.0f"),
        ("x {x:+05.1f} is {y}\n", 90.0, "+06.1f"),
    ],
)
def test_the_advised_format_is_one_that_works(template, shift_std, advised):
    task = TASK.replace(shift_std=shift_std)
    model = mechstat.wrap(module(), task, template=template, tokenizer=tokenizer())
    with pytest.raises(Unavailable, match=re.escape(f"{{x:{advised}}}")):
        mechstat.explain(model, task, n=4)
    followed = re.sub(r"{x:.*?}", f"{{x:{advised}}}", template)
    assert not mechstat.wrap(module(), task, template=followed, tokenizer=tokenizer()).layout(task.sample(1)).ragged


def test_differing_counts_of_tokens_are_noted_only_where_they_occur():
    task = TASK.replace(shift_std=1.5)
    for template, differ in (("x {x:+.1f} is {y}\n", False), (TEMPLATE, True)):
        model = mechstat.wrap(module(), task, template=template, tokenizer=tokenizer())
        assert model.layout(EPISODES).ragged
        assert any("differing counts" in note for note in model.meta["notes"]) == differ


@pytest.mark.parametrize(
    ("prefix", "read", "shown"),
    [
        ("<s>user:", "<s>user:", "<s>user:"),
        ("\n<s>a", "\n<s>a", "\n<s>a"),
        ("a", "<s>a", "a"),
        (["<s>", "a"], "<s>a", "<s>a"),
    ],
)
def test_there_is_one_bos_and_the_users_prefix_is_shown(prefix, read, shown):
    model = mechstat.wrap(module(), TASK, template=TEMPLATE, tokenizer=tokenizer(), prefix=prefix)
    ids = []
    with module().get_input_embeddings().register_forward_pre_hook(lambda _, given: ids.append(given[0][0])):
        model.predict(EPISODES[0])
    assert tokenizer().decode(ids[-1]) == read + text_of(EPISODES[0])
    assert model.to_text(EPISODES[0]) == [shown + text_of(EPISODES[0])]


def rounding_note(task, template, tokens=None):
    model = mechstat.wrap(module(), task, tokens, template=template, tokenizer=tokenizer())
    result = mechstat.evaluate(model, task, n=256)
    return next((note for note in result.meta["notes"] if "rounding" in note), None)


def test_a_bayes_that_rounding_misleads_is_said_to_be_so_with_both_its_losses():
    task, letters = mechstat.tasks.Regression(dim=2, n_points=5), "abcdefghijklmnopqrstuvwxy"
    levels = {(index - 12) / 2: letter for index, letter in enumerate(letters)}
    note = rounding_note(task, "{x:.1f}={y};", levels)
    exact, rounded = map(float, re.search(r"from about (\S+) to (\S+) ", note).groups())
    episodes = task.sample(4096, seed=1)
    seen = episodes.replace(
        x=episodes.inputs["x"].round(decimals=1), y=(2 * episodes.inputs["y"]).round().clamp(-12, 12) / 2
    )
    losses = [(task.bayes(each)[..., 0] - episodes.targets).square().mean().item() for each in (episodes, seen)]
    assert exact == pytest.approx(losses[0], rel=0.2)
    assert rounded > 1.1 * exact and losses[1] > 1.1 * losses[0]
    assert rounding_note(task.replace(noise_std=1.0), "{x:.1f}={y};", levels) is None


@pytest.mark.slow
def test_rounded_points_are_noted_too_until_they_have_more_digits():
    task = TASK.replace(n_context=6)
    assert rounding_note(task, "{x:.0f}={y};")
    assert rounding_note(task, "{x:.1f}={y};") is None
