"""Reports in a real browser with no network."""

import re
import shlex
import shutil
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from reporting.pages import CHOSEN, CLIPPED, MARK_FIGURES, UNTIDY, sheets_of, split_figures
from small import TASKS, small_model

import mechstat

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("chromium") and shutil.which("pdftotext")), reason="needs Chromium and Poppler"
    ),
    pytest.mark.usefixtures("quick_fits"),
]

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> $x$ {{ 7 * 7 }}"
MARKS = ".point, .js-line, .hm image"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def open_page(browser):
    problems, contexts = (
        [],
        {touch: browser.new_context(offline=True, has_touch=touch, is_mobile=touch) for touch in (False, True)},
    )

    def open_page(path, width=1280, anchor="", drawn=False):
        """Drawing every figure takes seconds, so wait for that only if the test needs it."""
        page = contexts[width < 800].new_page()
        page.set_default_timeout(120_000)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto(path.as_uri() + anchor)
        if drawn:
            page.wait_for_selector("body[data-state=ready]")
        return page

    yield open_page
    for context in contexts.values():
        context.close()
    assert problems == []


def every_figure_draws(page):
    plots = page.locator(".plot:visible, .pattern:visible").all()
    return len(plots) > 10 and all(plot.locator(MARKS).count() for plot in plots)


@pytest.mark.parametrize("name", ["mean-shift", "markov-1-3", "regression-5-10"])
def test_a_bundled_models_report(name, open_page, tmp_path):
    model = mechstat.load(name)
    path = mechstat.report(model, out=tmp_path / "report.html", n=64)
    assert path.stat().st_size < 10e6
    for width in (390, 1280):
        page = open_page(path, width, drawn=True)
        assert every_figure_draws(page)
        assert page.evaluate(UNTIDY) == []
        assert page.evaluate(CLIPPED) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    for control, choice in {"episode": "1", "layer": "1", "head": "2"}.items():
        page.select_option(f"select[name={control}]", choice)
    shown = page.evaluate("document.querySelector('.pattern').data[0].customdata.at(-1)")
    pattern = model.run_with_cache(model.task.sample(4))[1]["pattern", 1][1, 2, -1]
    assert shown == pytest.approx(pattern.tolist(), abs=0.005)

    page.click("nav >> text=Causes")
    assert 0 <= page.locator("#causes-0").bounding_box()["y"] < 100
    with page.expect_download() as download:
        page.click(f"a[download='{name}-compare.csv']")
    assert download.value.path().read_text().startswith("model,estimator,metric,value,low,high")
    for paper in ("A4", "Letter"):
        printed(page, paper, tmp_path)


def test_several_models_share_a_page_and_their_names_and_comments_stay_text(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr("mechstat.reporting.listing._by_form", lambda line, output: HOSTILE)
    task = TASKS["variance"]
    models = {"first": small_model(task), HOSTILE: small_model(task, seed=1)}
    models[HOSTILE].meta["source"] = HOSTILE
    page = open_page(mechstat.report(models, task, tmp_path / "report.html", n=32, note=HOSTILE))
    first = page.inner_text(".numbers:visible")
    page.select_option("#model", HOSTILE)
    page.wait_for_selector(".chapter[data-model='1']:visible")
    page.wait_for_selector("body[data-state=ready]")
    assert page.inner_text(".numbers:visible") != first
    assert every_figure_draws(page)
    assert page.inner_text(".note") == HOSTILE
    assert page.locator("#together .legendtext").nth(1).text_content() == HOSTILE
    assert page.locator("#together .comment").last.inner_text() == HOSTILE
    assert page.locator("img").count() == 0


WIDTHS = pytest.mark.parametrize("width", [390, 1280])


@WIDTHS
def test_the_address_keeps_the_model_and_the_place(open_page, two_models, width):
    page = open_page(two_models, width, "#causes-1", drawn=width < 800)

    def state():
        page.wait_for_timeout(200)
        model = page.locator(".chapter:visible").get_attribute("data-model")
        assert page.evaluate("document.getElementById('model').selectedIndex") == int(model)
        assert page.locator("#model").bounding_box()["y"] < 44
        assert 0 <= page.locator(f"#causes-{model}").bounding_box()["y"] < 100
        return model

    assert state() == "1"
    assert page.evaluate(CLIPPED) == []
    page.select_option("#model", index=0)
    assert state() == "0"
    page.go_back()
    assert state() == "1"
    page.reload()
    assert state() == "1"


@WIDTHS
def test_choices_survive_back_and_reload(open_page, two_models, width):
    page = open_page(two_models, width)

    def state():
        page.wait_for_timeout(100)
        return page.evaluate(CHOSEN)

    states = [state()]
    for selector in ("a.line:last-child", ".flow .gather >> nth=0", "tr[data-head=L0H3] td", "[data-node=L0H1]"):
        page.locator(".chapter:not(.away)").locator(selector).first.click()
        states.append(state())
    page.select_option("#model", index=1)
    states.append(state())
    assert [states[1][2], states[3][3], states[4][4], states[5][0]] == ["output", "L0H3", "L0H1", "1"]
    assert all(before != after for before, after in pairwise(states))
    for index, expected in enumerate(reversed(states[1:])):
        assert state() == expected
        if index < 2:
            page.reload()
            assert state() == expected
        page.go_back()
    assert state() == states[0]


def test_a_line_shows_its_values_its_heads_patterns_and_its_proof(open_page, two_models):
    page = open_page(two_models)
    inspector = page.locator(".line-inspector:visible")
    page.locator("a.line:visible", has_text='heads="L0H1"').click()
    assert re.search(r"Swapping L0H1 moves .* predicts \d+.* explain \d+", inspector.inner_text(), re.S)
    real, own = (inspector.locator(".pair").evaluate(f"plot => plot.data[{i}].customdata[3]") for i in (0, 1))
    assert real == [0, 0, 1, 0, 0, 0, 0, 0] == pytest.approx(own, abs=0.05)
    values = inspector.locator(".values").evaluate("plot => ({x: plot.data[0].x, z: plot.data[0].z})")
    tokens = [int(label.partition("=")[2]) for label in values["x"]]
    assert np.argmax(values["z"], 0)[1:].tolist() == tokens[:-1]


@WIDTHS
def test_a_box_lights_its_edges_and_leads_to_its_head_and_back(open_page, two_models, width):
    page = open_page(two_models, width)
    circuit, inspector = page.locator(".circuit:visible"), page.locator(".inspector:visible")
    circuit.locator("[data-node=L0H1] rect").click(position={"x": 3, "y": 3})
    lit = circuit.locator(".edge[data-state=lit] title").all_text_contents()
    assert lit and sorted(lit) == sorted(
        text for text in circuit.locator("title").all_text_contents() if "L0H1" in text
    )
    place = page.evaluate("scrollY")
    circuit.locator(".to-head").click()
    assert re.search(r"previous token\s+\d+ back_1[^R]*Removed[^:]*: 0\.\d", inspector.inner_text())
    real, formula = (inspector.locator(".pair").evaluate(f"plot => plot.data[{i}].customdata[3]") for i in (0, 1))
    assert real == formula == [0, 0, 1, 0, 0, 0, 0, 0]
    assert page.evaluate("scrollY") < place
    page.go_back()
    page.wait_for_function(f"Math.abs(scrollY - {place}) < 5", timeout=5000)


def test_a_link_opens_at_its_head_and_an_idle_one_has_a_pattern(open_page, two_models):
    inspector = open_page(two_models, anchor="#head-L0H3-1").locator(".inspector:visible")
    assert inspector.locator("h3").inner_text() == "L0H3: idle"
    assert 0 <= inspector.bounding_box()["y"] < 100
    assert inspector.locator(MARKS).count() == 2


def test_every_figure_has_its_numbers_in_a_file_named_for_its_model(open_page, two_models):
    page = open_page(two_models, drawn=True)
    names = page.locator("a[download]").evaluate_all("links => links.map(link => link.download)")
    assert len(set(names)) == len(names)
    for kind in ("scatter", "circuit", "inspector", "line-inspector"):
        for figure in page.locator(f"figure.{kind}:visible").all():
            assert figure.locator("a[download]").count() == 1
    scatter = page.locator("figure.scatter:visible").first
    n_points = scatter.locator(".point").count()
    for place, n_rows in (
        (scatter, n_points),
        (page.locator(".attention:visible"), 64),
        (page.locator(".inspector:visible"), None),
    ):
        with page.expect_download() as download:
            place.locator("a[download]").click()
        header, *rows = download.value.path().read_text().splitlines()
        assert header.startswith("model,")
        assert len(rows) == (n_rows or len(rows)) > 0


def test_a_swipe_over_a_figure_scrolls_the_page(open_page, two_models):
    page = open_page(two_models, 390, drawn=True)
    plot = page.locator("#performance-0 .plot").first
    plot.scroll_into_view_if_needed()
    box, before = plot.bounding_box(), page.evaluate("scrollY")
    session, y = page.context.new_cdp_session(page), box["y"] + box["height"] / 2
    for kind, rise in (("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 7))):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 280, "y": y - rise}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before + 50}", timeout=5000)


def test_zooming_keeps_a_log_axis_numbered_and_lasts_from_head_to_head(open_page, two_models):
    page = open_page(two_models, drawn=True)
    plot = page.locator("#estimators-0 .plot").first
    plot.evaluate("plot => Plotly.relayout(plot, {'xaxis.type': 'log', 'xaxis.range': [-1.6, -1.2]})")
    assert plot.locator(".xtick text").count() >= 2

    viewer = page.locator(".pattern:visible")
    viewer.scroll_into_view_if_needed()
    box = viewer.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 250, steps=4)
    page.mouse.up()
    zoomed = viewer.evaluate("plot => [...plot._fullLayout.xaxis.range]")
    page.locator("select[name=head]:visible").select_option("2")
    assert viewer.evaluate("plot => plot._fullLayout.xaxis.range") == zoomed
    assert zoomed[1] - zoomed[0] < 5


def test_hover_text_is_short_and_the_figures_say_what_they_leave_out(open_page, two_models):
    page = open_page(two_models, drawn=True)
    plot = page.locator("#causes-0 .scatter .plot")
    plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 5}])")
    assert not re.search(r"\d{7}", plot.locator(".hovertext").text_content())
    assert plot.locator(".annotation-text").text_content().startswith("slope ")
    assert plot.locator(".shapelayer path").count() == 1
    assert "order_1_raw (skips some)" in page.locator("#performance-0 .plot").first.text_content()


def printed(page, paper, folder):
    """Its sheets, of which none ends in a heading and none splits a figure."""
    headings, n_figures = page.locator("h2, h3").all_text_contents(), page.evaluate(MARK_FIGURES)
    page.pdf(path=folder / "page.pdf", format=paper)
    sheets = sheets_of(folder / "page.pdf")
    assert n_figures > 10
    assert split_figures(sheets, n_figures) == []
    assert not {sheet.strip().splitlines()[-1] for sheet in sheets} & set(headings)
    return sheets


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_every_model_is_printed_with_whole_figures(open_page, two_models, paper, tmp_path):
    text = " ".join(printed(open_page(two_models, drawn=True), paper, tmp_path))
    # Each program is at the top of its model's pages, and again beside the other.
    assert text.count('heads="L0H1"') == 4
    assert text.count("residual stream, in forward order") == 7  # an axis of three figures each, and of a shared one


def test_the_printed_command_makes_the_same_page(open_page, two_models, run_command):
    page = open_page(two_models)
    before, command = two_models.read_text("utf-8"), shlex.split(page.inner_text("#provenance pre"))
    assert str(two_models.parent) not in before
    run_command(command, two_models.parent)
    # Midnight may pass between the two.
    date = re.compile(r"\d{4}-\d\d-\d\d(?= with mechstat)")
    assert date.sub("", two_models.read_text("utf-8")) == date.sub("", before)
