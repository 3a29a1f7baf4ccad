import gc
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from small import quicken

torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that torch and transformers define
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def reference():
    """The folder of other people's checkpoints and their expected values."""
    folder = os.environ.get("MECHSTAT_REFERENCE_DATA")
    if not folder:
        pytest.skip("MECHSTAT_REFERENCE_DATA doesn't name the folder of reference data")
    return Path(folder)


@pytest.fixture
def quick_fits(monkeypatch):
    quicken(monkeypatch)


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
