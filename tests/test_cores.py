"""Work that is shared among the cores gives what one thread gives."""

import threading

import pandas as pd
import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat.core.cores import Workers

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_pieces_run_at_once_on_a_core_each_and_come_back_in_order():
    second_is_done = threading.Event()

    def work(piece):
        if piece == 0:
            assert second_is_done.wait(30)
        second_is_done.set()
        return piece, torch.get_num_threads()

    assert Workers.available().map(work, range(9)) == [(piece, 1) for piece in range(9)]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("enabled", [False, True])
def test_workers_record_gradients_only_if_the_caller_does(enabled):
    with torch.set_grad_enabled(enabled):
        assert Workers(2).map(lambda _: torch.is_grad_enabled(), range(4)) == [enabled] * 4
        assert torch.is_grad_enabled() == enabled


def test_an_error_stops_the_work_and_leaves_torch_as_it_was():
    pieces, n_running = iter(range(100)), threading.active_count()
    with pytest.raises(ZeroDivisionError):
        Workers(2).map(lambda piece: 1 / piece, pieces)
    assert next(pieces) < 10
    assert (torch.get_num_threads(), threading.active_count()) == (2, n_running)


@pytest.mark.usefixtures("quick_fits")
def test_a_users_hook_runs_on_the_calling_thread_alone():
    model, threads = small_model(TASKS["markov"]), set()
    assert model.workers().count == 2
    model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: threads.add(threading.get_ident()))
    assert model.workers().count == 1
    mechstat.find_circuit(model, method="attribution", n=16)
    assert threads == {threading.get_ident()}


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("analysis", [mechstat.explain, mechstat.find_circuit])
def test_an_analysis_gives_the_table_of_one_thread(analysis, monkeypatch):
    model = small_model(TASKS["mean-shift"]).double()
    monkeypatch.setattr("mechstat.analysis.engine.study.Study._chunk_size", lambda _: 12)
    shared = analysis(model, n=24).table
    torch.set_num_threads(1)
    pd.testing.assert_frame_equal(shared, analysis(model, n=24).table, rtol=1e-4, atol=1e-6)
