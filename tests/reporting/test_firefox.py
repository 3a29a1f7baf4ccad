"""The page's history, layout and print in a second browser. It needs Firefox, geckodriver and Selenium."""

import base64
import shutil

import pytest
from reporting.pages import CHOSEN, CLIPPED, MARK_FIGURES, sheets_of, split_figures

FIREFOX, DRIVER = shutil.which("firefox") or shutil.which("firefox-esr"), shutil.which("geckodriver")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (FIREFOX and DRIVER), reason="needs Firefox and geckodriver")]


@pytest.fixture(scope="module")
def firefox():
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = FIREFOX, True
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(DRIVER)) as browser:
        browser.implicitly_wait(120)
        yield browser


def run(browser, function):
    browser.find_element("css selector", "body[data-state=ready]")
    return browser.execute_script(f"return ({function})()")


def opened(browser, path, width):
    browser.get("about:blank")
    browser.browsing_context.set_viewport(
        context=browser.current_window_handle, viewport={"width": width, "height": 800}
    )
    browser.get(path.as_uri())


def test_choices_survive_back_and_reload(firefox, two_models):
    opened(firefox, two_models, 1280)
    states = [run(firefox, CHOSEN)]
    for selector in ("a.line:last-child", "tr[data-head=L0H3] a", "[data-node=L0H1] text", "#model option:last-child"):
        firefox.find_element("css selector", selector).click()
        states.append(run(firefox, CHOSEN))
    assert len({str(state) for state in states}) == len(states)
    for state in reversed(states):
        assert run(firefox, CHOSEN) == state
        firefox.refresh()
        assert run(firefox, CHOSEN) == state
        firefox.back()


def test_nothing_is_clipped_on_a_phone(firefox, two_models):
    opened(firefox, two_models, 390)
    assert run(firefox, "() => innerWidth") == 390
    assert run(firefox, CLIPPED) == []


@pytest.mark.parametrize("centimetres", [(21.0, 29.7), (21.59, 27.94)], ids=["A4", "Letter"])
def test_no_figure_crosses_a_page_break(firefox, two_models, centimetres, tmp_path):
    options = pytest.importorskip("selenium.webdriver.common.print_page_options").PrintOptions()
    options.page_width, options.page_height = centimetres
    opened(firefox, two_models, 1280)
    n_figures = run(firefox, MARK_FIGURES)
    (tmp_path / "page.pdf").write_bytes(base64.b64decode(firefox.print_page(options)))
    assert split_figures(sheets_of(tmp_path / "page.pdf"), n_figures) == []
