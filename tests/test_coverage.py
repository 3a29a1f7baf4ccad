"""The quick version of analyses/interval_coverage.py."""

import runpy
from pathlib import Path

import pytest

ANALYSES = Path(__file__).parents[1] / "analyses"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean-shift", "variance"])
def test_intervals_cover_the_truth(name, monkeypatch):
    monkeypatch.syspath_prepend(ANALYSES)
    table = runpy.run_path(str(ANALYSES / "interval_coverage.py"))["coverage"](name, population=8192, repeats=200)
    # Three standard errors of 200 samples, either side of 95%.
    assert table["coverage"].between(0.904, 0.996).all(), table
