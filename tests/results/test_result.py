import csv
import json
import math
import pydoc
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pandas as pd
import pytest
from small import TASKS, small_model

import mechstat
from mechstat import MechstatError, Result
from mechstat.results import paper
from mechstat.results.text import with_interval

HOSTILE = "=HYPERLINK(1) <b onclick=x>$a$</b>"


@pytest.fixture(scope="module")
def result():
    task = TASKS["markov"]
    model = small_model(task)
    model.meta["name"] = HOSTILE
    return mechstat.compare(model, task, {HOSTILE: task.bayes, "raw": task.estimators()["order_2_raw"]}, n=16)


def test_names_stay_text_in_csv_figures_and_notebooks(result, tmp_path):
    with result.export(tmp_path / "table.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["estimator"] == f"'{HOSTILE}"
    assert float(rows[0]["value"]) == result.table["value"][0]
    assert not any(row["value"].startswith("'") for row in rows)
    assert result.plot().layout.yaxis.ticktext[0] == "=HYPERLINK(1) &lt;b onclick=x&gt;&#36;a&#36;&lt;/b&gt;"
    assert "<b onclick" not in result._repr_html_()


def test_exported_html_needs_no_network(result, tmp_path):
    page = result.export(tmp_path / "figure.html").read_text("utf-8")
    assert "plotly.js v" in page
    assert "<script src=" not in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize(("suffix", "start"), [("pdf", b"%PDF"), ("svg", b"<svg"), ("png", b"\x89PNG")])
def test_images(result, tmp_path, suffix, start):
    assert result.export(tmp_path / f"figure.{suffix}").read_bytes().startswith(start)


def test_a_newer_or_damaged_file_is_refused(result, tmp_path):
    path = result.save(tmp_path / "result.json")
    contents = json.loads(path.read_text(), parse_constant=pytest.fail)
    path.write_text(json.dumps(contents | {"format": 99}))
    with pytest.raises(MechstatError, match="format 99"):
        Result.load(path)
    path.write_text(json.dumps(contents)[:200])
    with pytest.raises(MechstatError, match="damaged"):
        Result.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.value("distance"), "Also give estimator"),
        (lambda result: result.value("distanse", estimator="raw"), "Did you mean 'distance'"),
        (lambda result: result.plot("corelation"), "Did you mean 'correlation'"),
        (lambda result: result.export("figure.docx"), "Unknown file type"),
    ],
)
def test_bad_requests(result, call, message):
    with pytest.raises(MechstatError, match=message):
        call(result)


def test_diverging_scales_are_centred_on_zero():
    task = TASKS["markov"]
    scale = mechstat.patch(small_model(task), task, "resample_chain", n=8).plot().layout.coloraxis
    assert scale.cmin == -scale.cmax < 0


def test_a_latex_table_has_intervals_in_its_cells_and_text_stays_text(result, tmp_path):
    lines = result.export(tmp_path / "table.tex", labels={"raw": "[50%] raw_2", "gap": "Gap"}).read_text().splitlines()
    row = result.table.query("estimator == 'raw' and metric == 'distance'").iloc[0]
    assert lines[2].startswith("estimator & distance & ")
    assert lines[2].endswith(r"left\_out & Gap \\")
    assert lines[4].startswith(r"=HYPERLINK(1) \textless{}b onclick=x\textgreater{}\$a\$")
    assert lines[5].startswith(rf"{{[}}50\%] raw\_2 & {with_interval(row['value'], row['low'], row['high'])} & ")


@pytest.mark.parametrize(
    ("measure", "cell"),
    [
        ((12.34, 9.5, math.inf), r"12.3 [9.5, $\infty$]"),
        ((-0.76, -math.inf, -0.5), r"$-$0.76 [$-\infty$, $-$0.5]"),
        ((9.12e-8, 7.9e-8, 1.04e-7), "9.12e-08 [7.9e-08, 1.04e-07]"),
        ((0.50000012, 0.50000001, 0.50000023), "0.50000012 [0.50000001, 0.50000023]"),
        ((0.35, 0.34, 900.0), "0.35 [0.34, 900]"),
        ((2.0, 2.0, 2.0), "2"),
        ((math.inf, math.nan, math.nan), r"$\infty$"),
        ((math.nan, math.nan, math.nan), "undefined"),
    ],
)
def test_a_latex_cell_keeps_every_interval(measure, cell, tmp_path):
    table = pd.DataFrame([("gap", *measure)], columns=["metric", "value", "low", "high"])
    assert Result(table, {}).export(tmp_path / "table.tex").read_text().splitlines()[4] == rf"{cell} \\"


def test_a_table_holds_the_rows_of_its_view(result, tmp_path):
    def exported(view):
        return pd.read_csv(result.export(tmp_path / "table.csv", view))

    assert len(exported(None)) == len(result.table)
    assert set(exported("correlation")["metric"]) == {"pearson", "spearman", "left_out"}
    view = f"scatter_{HOSTILE}"
    points = result.data[view].select_dtypes("number")
    pd.testing.assert_frame_equal(exported(view).select_dtypes("number"), points, check_dtype=False)
    lines = result.export(tmp_path / "table.tex", view).read_text().splitlines()
    assert len(lines) == len(points) + 6
    first = [float(cell) for cell in lines[4].replace("$", "").rstrip("\\").split("&")[-points.shape[1] :]]
    assert first == pytest.approx(points.iloc[0].tolist(), rel=1e-3)
    for name in ("table.csv", "table.tex"):
        with pytest.raises(MechstatError, match="Did you mean 'correlation'"):
            result.export(tmp_path / name, "corelation")


def test_kaleidos_errors_and_timeouts_are_named(result, tmp_path, monkeypatch):
    errors = pytest.importorskip("kaleido.errors")
    for error, message in [(errors.KaleidoError(525, "too wide"), "too wide"), (TimeoutError(), "ran out of time")]:
        monkeypatch.setattr("kaleido.calc_fig_sync", Mock(side_effect=error))
        with pytest.raises(MechstatError, match=message):
            result.export(tmp_path / "figure.pdf")
    assert result.export(tmp_path / "figure.html").exists()


def test_labels_rename_what_a_figure_shows_and_a_misspelt_one_is_refused(result, tmp_path):
    labels = {"raw": "<i>Counts</i>", "distance (nats)": "KL"}
    figure = paper.renamed_figure(result.plot(), labels)
    assert figure.layout.yaxis.ticktext[1] == "&lt;i&gt;Counts&lt;/i&gt; (skips some)"
    assert figure.layout.xaxis.title.text == "KL"
    with pytest.raises(MechstatError, match="Did you mean 'raw'"):
        result.export(tmp_path / "figure.html", labels={"rwa": "Counts"})
    with pytest.raises(MechstatError, match="in inches"):
        result.export(tmp_path / "figure.html", width=600)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_figure_has_the_width_asked_for(result, tmp_path):
    contents = result.export(tmp_path / "figure.pdf", width=3.25).read_bytes()
    assert float(re.search(rb"MediaBox \[0 0 ([\d.]+)", contents)[1]) == pytest.approx(3.25 * 72, abs=2)


def test_one_outlier_does_not_flatten_a_scatter(result):
    view = f"scatter_{HOSTILE}"
    points = result.data[view].copy()
    points.loc[0, "x"] = 1e6
    figure = replace(result, data={view: points}).plot(view)
    assert figure.layout.xaxis.range[1] < 10
    assert "lie outside" in figure.layout.annotations[0].text


def test_help_is_short_and_explains_the_shared_arguments():
    text = pydoc.plain(pydoc.render_doc(mechstat.logit_lens))
    assert (
        "logit_lens(model, task=None, reference=None, *, n=None, seed=0, episodes=None, queries=None, by=None)" in text
    )
    assert "queries: Which of an episode's queries to pool" in text
    assert len(repr(mechstat.load("markov-1-3")).splitlines()) <= 4
