"""Reports in a real browser with no network."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright
from small import TASKS, small_model

import mechstat

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
    pytest.mark.usefixtures("quick_fits"),
]

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> $x$ {{ 7 * 7 }}"
MARKS = ".point, .js-line, .hm image"
# Names of the figures in which a label leaves the frame, or two labels overlap.
UNTIDY = """() => [...document.querySelectorAll('.js-plotly-plot')].filter(plot => {
    const frame = plot.getBoundingClientRect();
    const boxes = [...plot.querySelectorAll('.infolayer text, [class$=tick] text')]
        .filter(text => text.textContent.trim() && !text.getAttribute('transform')?.match(/rotate\\(-?[1-8]\\d/))
        .map(text => text.getBoundingClientRect()).filter(box => box.width);
    const outside = box => box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1;
    const meet = (a, b) => a !== b && a.left + 2 < b.right && b.left + 2 < a.right
        && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    return boxes.some(a => outside(a) || boxes.some(b => meet(a, b)));
}).map(plot => plot.closest('figure, section').querySelector('h2, h3').textContent)"""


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

    def open_page(path, width=1280, anchor=""):
        page = contexts[width < 800].new_page()
        page.set_default_timeout(120_000)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto(path.as_uri() + anchor)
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
    for width in (375, 1280):
        page = open_page(path, width)
        assert every_figure_draws(page)
        assert page.evaluate(UNTIDY) == []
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


def test_several_models_share_a_page_and_their_names_stay_text(open_page, tmp_path):
    task = TASKS["variance"]
    models = {"first": small_model(task), HOSTILE: small_model(task, seed=1)}
    models[HOSTILE].meta["source"] = HOSTILE
    page = open_page(mechstat.report(models, task, tmp_path / "report.html", n=32, note=HOSTILE))
    first = page.inner_text(".answers:visible")
    page.select_option("#model", HOSTILE)
    page.wait_for_selector(".chapter[data-model='1']:visible")
    page.wait_for_selector("body[data-state=ready]")
    assert page.inner_text(".answers:visible") != first
    assert every_figure_draws(page)
    assert page.inner_text(".note") == HOSTILE
    assert page.locator("#together .legendtext").nth(1).text_content() == HOSTILE
    assert page.locator("img").count() == 0


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    """Made by the command, with absolute paths, as its author's shell may have expanded them."""
    folder, model = tmp_path_factory.mktemp("two"), mechstat.load("induction")
    mechstat.save(model, folder / "first")
    model.W_U.data *= 0.5
    mechstat.save(model, folder / "second")
    arguments = [folder / "first", folder / "second", "--set", "length=8", "-n", "64", "-o", folder / "page.html"]
    subprocess.run([sys.executable, "-m", "mechstat", "report", *arguments], cwd=folder, check=True)
    return folder / "page.html"


def settled(page):
    page.wait_for_timeout(200)
    page.wait_for_selector("body[data-state=ready]")


WIDTHS = pytest.mark.parametrize("width", [375, 1280])


@WIDTHS
def test_the_address_keeps_the_model_and_the_place(open_page, two_models, width):
    page = open_page(two_models, width, "#causes-1")

    def state():
        settled(page)
        model = page.locator(".chapter:visible").get_attribute("data-model")
        assert page.evaluate("document.getElementById('model').selectedIndex") == int(model)
        assert page.locator("#model").bounding_box()["y"] < 44
        assert 0 <= page.locator(f"#causes-{model}").bounding_box()["y"] < 100
        return model

    assert state() == "1"
    page.select_option("#model", index=0)
    assert state() == "0"
    page.go_back()
    assert state() == "1"
    page.reload()
    assert state() == "1"


@WIDTHS
def test_choosing_a_head_shows_its_formula_its_patterns_and_its_cost(open_page, two_models, width):
    page = open_page(two_models, width)
    inspector = page.locator(".inspector:visible")
    page.locator("tr[data-head=L0H1] button:visible").click()
    assert re.search(r"previous token\s+\d+ back_1[^R]*Removed[^:]*: 0\.\d", inspector.inner_text())
    real, formula = (inspector.locator(".pair").evaluate(f"plot => plot.data[{i}].customdata[3]") for i in (0, 1))
    assert real == formula == [0, 0, 1, 0, 0, 0, 0, 0]
    node = page.locator(".graph:visible text", has_text="L1H2").first
    node.scroll_into_view_if_needed()
    node.hover(force=True)
    page.wait_for_timeout(200)
    node.click(force=True)
    page.wait_for_selector(".inspector[data-head=L1H2]")
    assert "match_0_1" in inspector.inner_text()


def test_every_figure_has_its_numbers_in_a_file_named_for_its_model(open_page, two_models):
    page = open_page(two_models)
    names = page.locator("a[download]").evaluate_all("links => links.map(link => link.download)")
    assert len(set(names)) == len(names)
    for kind in ("scatter", "graph", "inspector"):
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
    page = open_page(two_models, 375)
    plot = page.locator("#performance-0 .plot").first
    plot.scroll_into_view_if_needed()
    box, before = plot.bounding_box(), page.evaluate("scrollY")
    session, y = page.context.new_cdp_session(page), box["y"] + box["height"] / 2
    for kind, rise in (("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 7))):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 280, "y": y - rise}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before + 50}", timeout=5000)


def test_zooming_keeps_a_log_axis_numbered_and_lasts_from_head_to_head(open_page, two_models):
    page = open_page(two_models)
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
    page = open_page(two_models)
    plot = page.locator("#causes-0 .scatter .plot")
    plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 5}])")
    assert not re.search(r"\d{7}", plot.locator(".hovertext").text_content())
    assert plot.locator(".annotation-text").text_content().startswith("slope ")
    assert plot.locator(".shapelayer path").count() == 1
    assert "order_1_raw (skips some)" in page.locator("#performance-0 .plot").first.text_content()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
def test_in_print_no_heading_ends_a_page(open_page, two_models, tmp_path):
    page = open_page(two_models)
    headings = page.locator("h2:visible, h3:visible").all_inner_texts()
    page.pdf(path=tmp_path / "page.pdf")
    text = subprocess.run(
        ["pdftotext", "-layout", tmp_path / "page.pdf", "-"], capture_output=True, text=True, check=True
    )
    last_lines = [sheet.strip().splitlines()[-1].strip() for sheet in text.stdout.split("\f") if sheet.strip()]
    assert len(last_lines) > 5
    assert not set(last_lines) & set(headings)


def test_the_printed_command_makes_the_same_page(open_page, two_models):
    page = open_page(two_models)
    before, command = page.text_content("body"), shlex.split(page.inner_text("#provenance pre"))
    assert str(two_models.parent) not in before
    subprocess.run([sys.executable, "-m", *command], cwd=two_models.parent, check=True)
    # Midnight may pass between the two.
    date = re.compile(r"\d{4}-\d\d-\d\d(?= with mechstat)")
    assert date.sub("", open_page(two_models).text_content("body")) == date.sub("", before)
