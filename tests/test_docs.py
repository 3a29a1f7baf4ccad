"""Every example runs, every link leads somewhere, and the reference pages name everything."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

import mechstat

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("analyses/*.md"), *ROOT.glob("models/**/*.md")]
)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    if page.name == "language-models.md":
        request.getfixturevalue("distilgpt2")
        assert len(examples(page)[0].splitlines()) <= 20
    if page.name not in ("programs.md", "tutorial.md"):  # whose numbers are checked below
        request.getfixturevalue("quick_fits")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda figure: None)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    if page.name == "programs.md":
        first, proof, misbound, shifted = (namespace[name] for name in ("first", "proof", "misbound", "shifted"))
        assert first.value("explained") < 0.2
        assert min(proof.value("explained"), proof.value("interchange")) > 0.95
        assert misbound.value("explained") == pytest.approx(proof.value("explained"))
        assert misbound.value("interchange") < proof.value("interchange") - 0.5
        assert "doesn't fit" in shifted.meta["verdicts"][0]
    if page.name == "tutorial.md":
        assert namespace["result"].value("interchange") > 0.99
        assert namespace["before"].value("explained") < 0.5 < 0.99 < namespace["after"].value("explained")
    if page.name == "own-task.md":
        assert len(examples(page)[0].splitlines()) <= 30
        assert (tmp_path / "poisson.html").exists()
        assert mechstat.compare(namespace["model"], namespace["Poisson"]()).value("distance") < 0.02


def test_the_examples_are_python():
    assert all(compile(example, str(page), "exec") for page in PAGES for example in examples(page))


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page} links to {path}#{anchor}"


def test_the_notebook_is_the_tutorial():
    expected = runpy.run_path(str(ROOT / "docs/guides/make_notebook.py"))["notebook"]()
    assert nbformat.read(ROOT / "docs/guides/tutorial.ipynb", 4).cells == expected.cells


def test_the_api_page_and_the_readme_leave_nothing_out():
    api, readme = ((ROOT / name).read_text("utf-8") for name in ("docs/api.md", "README.md"))
    assert [name for name in mechstat.__all__ if not re.search(rf"[`.]{name}\b", api)] == []
    assert [page.name for page in ROOT.glob("docs/**/*.md") if page.relative_to(ROOT).as_posix() not in readme] == []
