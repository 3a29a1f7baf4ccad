import csv
import json
import shutil

import pytest
from small import TASKS, small_model

import mechstat
from mechstat import MechstatError, Result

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
