import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from small import QUICK_SEARCH

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def reference():
    """The folder of other people's checkpoints and their expected values."""
    folder = os.environ.get("MECHSTAT_REFERENCE_DATA")
    if not folder:
        pytest.skip("MECHSTAT_REFERENCE_DATA doesn't name the folder of reference data")
    return Path(folder)


@pytest.fixture
def quick_fits(monkeypatch):
    monkeypatch.setattr("mechstat.analysis.readout.translators._ITERATIONS", 3)
    monkeypatch.setattr("mechstat.analysis.readout.translators._ROWS", 256)
    monkeypatch.setattr("mechstat.analysis.heads.explain._MOST_EPISODES", 32)
    monkeypatch.setattr("mechstat.analysis.heads.formulas.estimation._STEPS", 1)
    monkeypatch.setattr("mechstat.analysis.heads.formulas.values._STEPS", 2)
    monkeypatch.setattr("mechstat.analysis.circuits.budget._MOST_PAIRS", 16)
    monkeypatch.setattr("mechstat.analysis.circuits.budget._STEPS", 10)
    monkeypatch.setattr("mechstat.analysis.decompile.decompile.SearchSettings", lambda: QUICK_SEARCH)
    monkeypatch.setattr("mechstat.reporting.sections.program.SMALL_SEARCH", QUICK_SEARCH)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def distilgpt2():
    """Its name, once it has been downloaded."""
    name = "distilbert/distilgpt2"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    return name
