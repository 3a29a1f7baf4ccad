"""Work that is shared among the cores gives what one thread gives."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat import tasks
from mechstat.core.cores import Workers

pytestmark = pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("two_threads")
def test_pieces_run_at_once_on_a_core_each_and_come_back_in_order():
    second_is_done = threading.Event()

    def work(piece):
        if piece == 0:
            assert second_is_done.wait(30)
        second_is_done.set()
        return piece, torch.get_num_threads()

    assert Workers.available().map(work, range(9)) == [(piece, 1) for piece in range(9)]
    assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("enabled", [False, True])
def test_workers_record_gradients_only_if_the_caller_does(enabled):
    with torch.set_grad_enabled(enabled):
        assert Workers(2).map(lambda _: torch.is_grad_enabled(), range(4)) == [enabled] * 4
        assert torch.is_grad_enabled() == enabled


@pytest.mark.usefixtures("two_threads")
def test_an_error_stops_the_work_and_leaves_torch_as_it_was():
    done, n_running = [], threading.active_count()

    def work(piece):
        done.append(1 / piece)
        time.sleep(0.05)

    with pytest.raises(ZeroDivisionError):
        Workers(2).map(work, range(100))
    assert len(done) < 99
    assert threading.active_count() == n_running
    with ThreadPoolExecutor() as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)


@pytest.mark.usefixtures("two_threads")
def test_the_caller_never_draws_or_takes_a_piece_while_a_worker_runs():
    running = set()

    def work(piece):
        running.add(piece)
        time.sleep(0.002)
        running.remove(piece)
        return piece

    def pieces():
        for piece in range(20):
            time.sleep(0.001)
            assert not running
            yield piece

    assert [(piece, len(running)) for piece in Workers(2).stream(work, pieces())] == [(each, 0) for each in range(20)]


def test_one_worker_draws_each_piece_only_when_it_gets_to_it():
    drawn = []
    assert Workers().map(lambda _: len(drawn), map(drawn.append, range(3))) == [1, 2, 3]


@pytest.fixture
def two_workers(monkeypatch, quick_fits):
    """Each operation stays on one thread, so that even the rounding is that of one worker."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("mechstat.analysis.engine.study.Study._chunk_size", lambda _: 12)


@pytest.mark.usefixtures("two_workers")
def test_a_users_hook_runs_on_the_calling_thread_alone():
    model, threads = small_model(TASKS["markov"]), set()
    model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: threads.add(threading.get_ident()))
    mechstat.find_circuit(model, method="attribution", n=24)
    assert threads == {threading.get_ident()}


@pytest.mark.usefixtures("two_workers")
def test_so_does_a_users_relation():
    threads = set()

    def size(episodes):
        threads.add(threading.get_ident())
        return episodes.inputs["tokens"][:, None].float()

    class Related(tasks.Markov):
        def relations(self):
            return {"size": ("large tokens", size)}

    mechstat.explain(small_model(TASKS["markov"]), Related(orders=(1, 2), length=8), max_terms=1, n=24)
    assert threads == {threading.get_ident()}


@pytest.mark.usefixtures("two_workers")
@pytest.mark.parametrize(
    ("analysis", "proof_of_work"),
    [(partial(mechstat.explain, max_terms=2), "tuned"), (partial(mechstat.find_circuit, method="integrated"), "size")],
    ids=["explain", "find_circuit"],
)
def test_an_analysis_gives_the_table_of_one_thread(analysis, proof_of_work, monkeypatch):
    model = small_model(TASKS["markov"]).double()
    assert model.workers().count == 2
    shared = analysis(model, n=24)
    assert shared.meta[proof_of_work]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    pd.testing.assert_frame_equal(shared.table, analysis(model, n=24).table, check_exact=True)
