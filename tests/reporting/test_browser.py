"""Reports in a real browser with no network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from small import TASKS, small_model

import mechstat

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]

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
}).map(plot => plot.parentElement.querySelector('h2, h3').textContent)"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def open_page(browser):
    problems, context = [], browser.new_context(offline=True)

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-state=ready]")
        return page

    yield open_page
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
        page.click("a[download='compare.csv']")
    assert download.value.path().read_text().startswith("estimator,metric,value,low,high")


def test_several_models_share_a_page_and_their_names_stay_text(open_page, tmp_path):
    task = TASKS["variance"]
    models = {"first": small_model(task), HOSTILE: small_model(task, seed=1)}
    models[HOSTILE].meta["source"] = HOSTILE
    page = open_page(mechstat.report(models, task, tmp_path / "report.html", n=32, note=HOSTILE))
    first = page.inner_text(".answers:visible")
    page.select_option("#model", HOSTILE)
    page.wait_for_selector("body[data-state=ready]")
    assert page.inner_text(".answers:visible") != first
    assert every_figure_draws(page)
    assert page.inner_text(".note") == HOSTILE
    assert page.locator("#together .legendtext").nth(1).text_content() == HOSTILE
    assert page.locator("img").count() == 0
