"""Saving loses nothing: not a model's precision, and not a link."""

import os

import pytest
import torch
from small import TASKS, small_model

import mechstat


def test_a_float64_model_reloads_as_it_was(tmp_path):
    model = small_model(TASKS["markov"]).double()
    model.W_U.data += 1e-12
    loaded = mechstat.load(mechstat.save(model, tmp_path / "model"))
    assert loaded.W_U.dtype == torch.float64
    assert torch.equal(loaded.W_U, model.W_U)


@pytest.mark.skipif(os.name != "posix", reason="links need a privilege elsewhere")
def test_saving_through_a_link_to_an_empty_folder(tmp_path):
    model, real, link = small_model(TASKS["markov"]), tmp_path / "real", tmp_path / "link"
    real.mkdir()
    link.symlink_to(real)
    mechstat.save(model, link)
    assert link.is_symlink()
    assert torch.equal(mechstat.load(real).W_U, model.W_U)
