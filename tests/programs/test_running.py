"""What a program computes: against a plain interpreter, in other processes, and in a model's place."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from programs import plain
from programs.arbitrary import arbitrary_text
from programs.kit import EVERY_KIND, KINDS, ROOT, bundled, hand_written, program
from torch.testing import assert_close

import mechstat
from mechstat import MechstatError, Program, tasks
from mechstat.programs.functions import NAMED
from mechstat.programs.program import listing_of
from mechstat.programs.running import Run, Setting

every_kind = pytest.mark.parametrize("kind", EVERY_KIND.values(), ids=EVERY_KIND)
MARKOV = KINDS["tokens"].task
N_TEXTS = 8


def test_the_arbitrary_texts_use_the_whole_language():
    everything = "".join(arbitrary_text(kind, seed) for kind in EVERY_KIND.values() for seed in range(N_TEXTS))
    words = [
        *(f"{name}(" for name in NAMED),
        "first",
        "distance",
        "linear=True",
        "window=",
        "is_query",
        "is_y",
        "label",
    ]
    assert [word for word in words if word not in everything] == []


@every_kind
def test_every_variable_and_swap_is_what_the_plain_interpreter_gives(kind):
    episodes, donors = kind.task.sample(3), kind.task.sample(3, seed=1)
    for seed in range(N_TEXTS):
        source = arbitrary_text(kind, seed)
        parsed = Program(source)
        expected, output = plain.run(source, episodes[1])
        variables = parsed.variables(episodes)
        assert list(variables) == list(expected)
        for name, values in variables.items():
            assert_close(values[1], torch.from_numpy(expected[name]), msg=lambda text, name=name: f"{name}: {text}")
        assert_close(parsed.predict(episodes)[1], torch.from_numpy(output))

        # The first bound gather, and the last with it.
        gathers = listing_of(parsed).bound[:: 2 - seed % 2]
        donated = plain.run(source, donors[1])[0]
        _, swapped = plain.run(source, episodes[1], {name: donated[name] for each in gathers for name in each.names})
        heads = [str(head) for gather in gathers for head in gather.heads]
        assert_close(parsed.predict(episodes, donors=donors, heads=heads)[1], torch.from_numpy(swapped))


@every_kind
def test_each_episode_has_its_own_gradient_in_the_constants(kind):
    listing, episodes = listing_of(Program(arbitrary_text(kind, 1))), kind.task.sample(2)
    constants = torch.tensor([listing.constants] * 2, dtype=torch.float64, requires_grad=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(
            lambda each: Run.of(Setting.of(listing, episodes, constants=each)).output, constants, fast_mode=True
        )


def test_a_root_of_zero_leaves_the_gradient_finite():
    listing = listing_of(program("output = gather(sqrt(2 * dot(x, x)))", signature="Pairs(dim=3)"))
    constants = torch.tensor([[2.0]], requires_grad=True)
    output = Run.of(Setting.of(listing, KINDS["pairs"].task.sample(2), constants=constants)).output.sum()
    assert_close(torch.autograd.grad(output, constants)[0].sum(), output.detach() / 4)


def test_chunks_change_nothing(monkeypatch):
    parsed, episodes, donors = bundled("order-switch"), MARKOV.sample(7), MARKOV.sample(7, seed=1)
    whole = parsed.predict(episodes, donors, ["L1H0"]), parsed.variables(episodes)
    monkeypatch.setattr("mechstat.programs.running.PIECE", 4000)
    assert len(list(parsed._chunks(episodes))) > 2
    assert_close((parsed.predict(episodes, donors, ["L1H0"]), parsed.variables(episodes)), whole)


@pytest.mark.parametrize("length", [1, 2, 5, 128, 400])
def test_the_order_switch_is_bayes_at_any_length(length):
    task = tasks.Markov(orders=(1, 3), length=length)
    episodes = task.sample(32)
    assert task.output.distance(task.bayes(episodes), bundled("order-switch")(episodes)).max() < 1e-8


def test_the_order_switch_believes_the_posterior():
    task = tasks.Markov(orders=(1, 3), length=64)
    episodes = task.sample(16)
    belief = bundled("order-switch").variables(episodes)["belief"]
    assert_close(belief[..., 0], task.posterior(episodes)[..., 1], atol=1e-4, rtol=0)


def test_heads_that_no_gather_has_change_nothing():
    parsed, episodes, donors = bundled("induction"), MARKOV.sample(4), MARKOV.sample(4, seed=1)
    for heads in (None, [], ["L0H0", "L5H5"]):
        assert torch.equal(parsed.predict(episodes, donors=donors, heads=heads), parsed(episodes))
    for heads in ("L1H2", "L0H1+L1H2", parsed.heads):
        assert torch.equal(parsed.predict(episodes, donors=donors, heads=heads), parsed(donors))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"donors": MARKOV.sample(4), "heads": ["L0H0"]}, r"line 3: .* Also name L0H1"),
        ({"heads": ["L0H0", "L0H1"]}, "needs donors="),
        ({"donors": MARKOV.sample(3)}, "Each episode needs a donor"),
        ({"donors": MARKOV.replace(length=9).sample(4)}, "as long as itself"),
        ({"donors": MARKOV.sample(4), "heads": [(0, 0)]}, "not the name of a head"),
    ],
)
def test_a_swap_that_means_nothing_is_refused(arguments, message):
    with pytest.raises(MechstatError, match=message):
        program('output = gather(token, heads=["L0H0", "L0H1"])').predict(MARKOV.sample(4), **arguments)


@pytest.mark.parametrize(
    ("signature", "task", "message"),
    [
        ("Tokens(vocab=3)", KINDS["pairs"].task, "needs the input 'tokens'"),
        ("Tokens(vocab=2)", MARKOV, "from 0 to 1"),
        ("Vectors(dim=3)", KINDS["pairs"].task, "another form"),
        ("Pairs(dim=4)", KINDS["pairs"].task, "has shape"),
    ],
)
def test_episodes_of_another_form_are_refused_with_the_line(signature, task, message):
    with pytest.raises(MechstatError, match=f"line 2: .*{message}"):
        program("output = position", signature=signature).predict(task.sample(8))


def test_an_episode_too_long_for_memory_is_refused():
    tokens = torch.zeros(1, 2**19, dtype=torch.long)
    with pytest.raises(MechstatError, match="Use shorter episodes"):
        bundled("induction").predict(mechstat.Episodes({"tokens": tokens}, tokens))


def test_nan_is_traced_to_its_line_and_a_ruled_out_token_is_an_answer():
    with pytest.raises(MechstatError, match="line 4: `bad`"):
        program("unused = log(token)", "bad = sqrt(token - 1)", "output = gather(bad)").predict(MARKOV.sample(2))
    assert program("output = log(token)").predict(MARKOV.sample(2)).isneginf().sum() == 2 * 10 * 2


def test_a_program_stands_in_for_a_model_and_is_an_estimator():
    switch, task = bundled("order-switch"), tasks.Markov(orders=(1, 3), length=24)
    assert mechstat.evaluate(switch, task, n=32).value("loss_over_bayes", predictor="model") == pytest.approx(
        0, abs=1e-6
    )
    assert mechstat.compare(switch, task, n=32).data["ranking"]["estimator"][0] == "bayes"
    assert mechstat.identify(switch, task, ["bayes_refitted", "backoff"], n=32).meta["best"] == "bayes_refitted"
    model = mechstat.load("induction")
    assert mechstat.compare(model, model.task, {"mine": bundled("induction")}, n=8).value("distance") < 1e-10


@pytest.mark.slow
def test_a_saved_program_predicts_the_same_in_a_new_process(tmp_path):
    saved = hand_written("regression-10")
    script = """
import sys, mechstat, torch
episodes = mechstat.tasks.Regression(dim=10, n_points=6).sample(3)
torch.save(mechstat.Program.load(sys.argv[1]).predict(episodes), sys.argv[2])
assert "transformer_lens" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, saved.save(tmp_path / "p.txt"), tmp_path / "out.pt"], check=True)
    assert_close(torch.load(tmp_path / "out.pt"), saved(tasks.Regression(dim=10, n_points=6).sample(3)))


WITHOUT_TORCH = """
import pathlib, runpy, sys
sys.modules.update(torch=None, mechstat=None, scipy=None)
import numpy as np
for path in pathlib.Path(sys.argv[1]).glob("*.py"):
    np.save(path.with_suffix(".npy"), runpy.run_path(str(path))["predict"](**np.load(path.with_suffix(".npz"))))
"""


def test_the_export_agrees_where_neither_torch_nor_mechstat_can_be_imported(tmp_path):
    cases = [(Program(arbitrary_text(kind, seed)), kind.task) for kind in EVERY_KIND.values() for seed in range(12)]
    cases += [
        (bundled("order-switch"), tasks.Markov(length=40)),
        (hand_written("regression-10"), tasks.Regression(dim=10, n_points=12)),
        (hand_written("mean-shift-seed-2"), tasks.MeanShift()),
        # Variables named like what the module needs, constants where values go, and a single position.
        (program("np = 2", "len, tokens = gather(np, token)", "join = [len, np, 1]", "output = join * tokens"), MARKOV),
        (program("output = [1, 2, 3] * softmax(2) * sum(4)[0]"), MARKOV.replace(length=1)),
        (program("output = gather(token, score=1, linear=True)"), MARKOV),
    ]
    expected = []
    for index, (parsed, task) in enumerate(cases):
        episodes = task.sample(3)
        (tmp_path / f"{index}.py").write_text(parsed.to_python(), "utf-8")
        np.savez(tmp_path / f"{index}.npz", **{name: value.numpy() for name, value in episodes.inputs.items()})
        expected.append(parsed(episodes))
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tmp_path], check=True)
    assert_close([torch.from_numpy(np.load(tmp_path / f"{index}.npy")) for index in range(len(cases))], expected)


def test_the_export_refuses_inputs_of_another_form():
    module = {}
    exec(bundled("induction").to_python(), module)
    with pytest.raises(ValueError, match="from 0 to 2"):
        module["predict"](tokens=np.array([[0, 3]]))


def test_programs_of_format_1_open_and_predict_the_same():
    stored = json.loads((ROOT / "tests/fixtures/programs-1/programs.json").read_text("utf-8"))
    assert len(stored) == 2 * len(EVERY_KIND)
    for case in stored:
        parsed, expected = Program(case["text"]), torch.tensor(case["prediction"], dtype=torch.float64)
        assert (parsed.heads, parsed.n_constants) == (case["heads"], case["n_constants"])
        assert_close(parsed(mechstat.Episodes(case["inputs"], expected[..., 0])), expected)
