import base64
import html
import io
import re
import sys

import pandas as pd
import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat import MechstatError
from mechstat.cli import main
from mechstat.core.descriptions import description_of
from mechstat.reporting.example import rounded
from mechstat.reporting.sections import circuit, limits

pytestmark = pytest.mark.usefixtures("quick_fits")


def text_of(page):
    return " ".join(re.sub(r"<script.*?</script>|<style.*?</style>|<[^>]+>", " ", page, flags=re.S).split())


@pytest.fixture(scope="module")
def smoother_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "smoother.html"
    model = mechstat.load("kernel-smoother")
    model.meta["recipe"] = {"monitors": {"mild": {"shift_std": 0.1}, "bad": {"dim": 3}}}
    return mechstat.report(model, out=path, n=512, seed=2)


def test_the_answers_name_the_planted_algorithm_and_head(smoother_page):
    text = text_of(smoother_page.read_text("utf-8"))
    assert "Nearest to kernel with bandwidth 5.66" in text
    assert "L0H1 attends to points like this one, and avoids the query." in text
    assert "2 of its 17 edges have faithfulness 1 against flip_labels (the same points" in text
    assert "The nearest estimator is kernel_scaled" in text
    assert "only at the last site" in text
    assert "the effect of flip_labels are L0H1 at 1." in text
    assert "its weights were set by hand" in text


def test_a_value_that_is_not_finite_is_not_drawn_as_zero():
    assert rounded(torch.tensor([[12.345, torch.nan, -torch.inf, 1e-3]])) == [[12.3, None, None, 0]]


def first_screen(page):
    return text_of(page.read_text("utf-8").partition("<section")[0])


def test_the_page_opens_with_the_program_and_three_numbers_that_its_own_file_earns(smoother_page):
    page, model = smoother_page.read_text("utf-8"), mechstat.load("kernel-smoother")
    text = base64.b64decode(re.search(r'program.txt" href="[^,]+,([^"]+)', page)[1]).decode()
    proof = mechstat.verify(model, model.task, text, n=256, seed=2)
    distance, explained, interchange = map(float, re.findall(r"<strong>([\d.]+)%?</strong>", page))
    assert [explained, interchange] == pytest.approx(
        [100 * proof.value(m) for m in ("explained", "interchange")], abs=0.1
    )
    assert distance == pytest.approx(
        mechstat.compare(model, n=512, seed=2).value("distance", estimator="bayes"), abs=0.005
    )
    assert 'heads="L0H1")' in html.unescape(first_screen(smoother_page))
    assert "a smaller search than mechstat.decompile runs" in first_screen(smoother_page)
    comments = re.findall('class="comment">([^<]*)', page)
    assert len(comments) == len(re.findall(r"^\w.* = ", text, re.M))
    assert all(comments)


def test_the_page_says_on_which_monitor_the_explanation_stops(smoother_page):
    assert "At shift_std=0.1 the program holds, giving" in first_screen(smoother_page)
    assert "The monitor bad is left out" in text_of(smoother_page.read_text("utf-8"))

    model = mechstat.load("kernel-smoother")
    model.meta["recipe"] = {"monitors": {"mild": {"shift_std": 0.1}, "far": {"shift_std": 9.0}}}

    def only_near(episodes):
        return model.predict(episodes) * (episodes.inputs["context_x"].std() < 2)

    result = limits._on_monitors({"program": only_near, "formulas": model.predict}, model, model.task, 64, 0, [0])
    assert list(limits.SECTION.answer({"monitors": result}, model.task))[:2] == [
        "At shift_std=9.0 the program no longer holds, giving no more than a constant does.",
        "At shift_std=9.0 the formulas hold, giving 100% of the model's output.",
    ]


def test_the_circuit_names_a_needed_head_that_its_counterfactual_leaves_out():
    model = mechstat.load("mean-shift")
    edges = [("embedding", "L1H2.v"), ("L1H2", "output")]
    results = {
        "find_circuit": mechstat.find_circuit(
            model, counterfactual="flip_labels", method="attribution", edges=edges, n=8
        ),
        "ablate": mechstat.ablate(model, n=256, n_mean=32),
    }
    named = re.findall(r"L\dH\d", list(circuit.SECTION.answer(results, model.task))[-1])
    harms = results["ablate"].table.query("metric == 'loss_change'").sort_values("value", ascending=False)
    ranked = [f"L{layer}H{head}" for layer, head in zip(harms["layer"], harms["head"], strict=True)]
    assert named and named == [name for name in ranked if name != "L1H2"][: len(named)]


def test_a_sections_csv_is_the_analysis_table(smoother_page):
    encoded = re.search(
        r'download="kernel-smoother-evaluate.csv" href="data:text/csv;base64,([^"]+)', smoother_page.read_text("utf-8")
    )
    model = mechstat.load("kernel-smoother")
    expected = mechstat.evaluate(model, model.task, n=512, seed=2).table
    expected.insert(0, "model", "kernel-smoother")
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(base64.b64decode(encoded[1]))), expected)


def test_the_call_at_the_end_rebuilds_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mechstat.save(small_model(TASKS["markov"]), tmp_path / "mine")
    options = {"n": 16, "sections": ["performance", "compare"], "queries": slice(-3, None)}
    page = mechstat.report({"label": mechstat.load(tmp_path / "mine")}, **options).read_text("utf-8")
    assert str(tmp_path) not in page
    assert "numbered from 0: 5 to 7." in page
    assert re.findall('<section id="([a-z]+)', page) == ["performance", "estimators", "provenance"]
    rebuilt = eval(html.unescape(re.search("<pre>(.*?)</pre>", page)[1]), {"mechstat": mechstat})
    assert text_of(rebuilt.read_text("utf-8")) == text_of(page)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TASKS if name != "mean-shift"])
def test_other_tasks_get_a_page(name, tmp_path):
    page = mechstat.report(small_model(TASKS[name]), out=tmp_path / "page.html", n=16).read_text("utf-8")
    assert "Which components cause it?" in page
    assert not re.search(r"\bnan\b", text_of(page))


@pytest.mark.slow
def test_no_caveat_is_left_off_the_page(tmp_path, monkeypatch):
    caveats = [f"Caveat number {index}." for index in range(8)]
    monkeypatch.setattr("mechstat.analysis.engine.study.caveats", lambda table: caveats)
    page = mechstat.report(small_model(TASKS["variance"]), out=tmp_path / "page.html", n=16).read_text("utf-8")
    assert " ".join(caveats) in text_of(page)


def test_the_reference_hooked_transformer_gets_a_page_with_its_simplex(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer installs its own
    command = ["mechstat", "report", str(reference / "hmm" / "mess3_fast.pt"), "-o", str(tmp_path / "page.html")]
    for more in ([], ["--task", "mess3", "-n", "64", "--sections", "lens"]):
        monkeypatch.setattr(sys, "argv", [*command, *more])
        with pytest.raises(SystemExit):
            main()
    assert "--task markov --set length=10\n  --task mess3" in capsys.readouterr().err
    assert "The simplex of belief" in (tmp_path / "page.html").read_text("utf-8")


def test_bad_requests_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr("mechstat.reporting.report.investigate", pytest.fail)
    model, other = small_model(TASKS["mean-shift"]), small_model(TASKS["variance"])
    (tmp_path / "file").write_text("kept")
    for message, arguments in {
        "Can't write": (model, None, tmp_path / "file" / "page.html"),
        "should end in .html": (model, None, tmp_path / "file"),
        "different tasks": ({"a": model, "b": other}, None, tmp_path / "page.html"),
        "can't be told apart": ([model, model], None, tmp_path / "page.html"),
        "Expected a model": ("mean-shift", None, tmp_path / "page.html"),
        "1 to 7 models": ([], None, tmp_path / "page.html"),
    }.items():
        with pytest.raises(MechstatError, match=message):
            mechstat.report(*arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.slow
def test_random_weights_get_no_algorithm_and_no_prior(tmp_path):
    page = mechstat.report(small_model(TASKS["markov"]), out=tmp_path / "page.html", n=64).read_text("utf-8")
    answers = " ".join(re.findall('<dd>[^<]*|class="answer">[^<]*', page))
    assert answers.count("None fits") == 3
    assert "No known algorithm gives its output." in answers
    assert "read no algorithm into this program" in first_screen(tmp_path / "page.html")
    assert "gather(" not in first_screen(tmp_path / "page.html")
    assert "no algorithm to explain" in answers
    assert "nearest to Bayes with a prior" not in answers


@pytest.mark.parametrize("name", TASKS)
def test_all_that_a_page_names_carries_a_description(name):
    task = TASKS[name]
    shown = {
        **task.estimators(),
        **dict(list(task.counterfactuals().items())[:1]),
        **dict(list(task.statistics().items())[:3]),
    }
    assert [name for name, function in {"task": type(task), **shown}.items() if not description_of(function)] == []


def test_each_term_is_defined_once_and_mlps_count_among_the_causes(smoother_page, tmp_path):
    text = text_of(smoother_page.read_text("utf-8"))
    for definition in (
        "The same vote with gentler weights",
        "flip_labels The same",
        "with random weights",
        "Bayes is the best pre",
    ):
        assert text.count(definition) == 1
    page = mechstat.report(mechstat.load("mean-shift"), out=tmp_path / "page.html", n=256, sections="causes")
    assert re.search("the effect of flip_labels are [^.]*.[^A-Z]*L[^M]*MLP at", text_of(page.read_text("utf-8")))
