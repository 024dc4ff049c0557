"""Lanes give the same answers however many there are, and leave every thread setting as it was."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from lightning import Callback
from pytest import approx
from scipy import sparse
from support import problem
from threadpoolctl import ThreadpoolController

import torchlogit
from torchlogit.core.matrix.dense import Dense
from torchlogit.runtime.lanes import across, even_slices, lanes, library_threads

BLAS = ThreadpoolController().select(user_api="blas")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def settings():
    """This thread's, that of a thread which starts now, NumPy's, and the threads alive."""
    with ThreadPoolExecutor(1) as pool:
        fresh = pool.submit(torch.get_num_threads).result()
    blas = [library["num_threads"] for library in BLAS.info()]
    return torch.get_num_threads(), fresh, blas, np.geterr(), threading.active_count()


@pytest.mark.parametrize(("length", "most"), [(0, 5), (5, 5), (11, 5), (3, 1), (1000, 7)])
def test_even_slices_cover_a_range_in_parts_of_nearly_one_size(length, most):
    parts = [range(length)[each] for each in even_slices(length, most)]
    assert [at for part in parts for at in part] == list(range(length))
    sizes = {len(part) for part in parts}
    assert sizes <= {max(sizes, default=0), max(sizes, default=0) - 1} & set(range(1, most + 1))


def test_items_run_side_by_side_on_one_thread_each_and_come_back_in_order():
    meeting = threading.Barrier(3, timeout=20)

    def work(item):
        if item < 3:
            meeting.wait()
        return item, sum(across(lambda other: item * other, range(4))), torch.get_num_threads()

    with threads(3), lanes():
        assert list(across(work, range(50))) == [(item, 6 * item, 1) for item in range(50)]
        assert settings()[:2] == (1, 3)
        with library_threads():
            assert torch.get_num_threads() == 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_one_item_stops_the_long_work_of_later_ones(error, in_caller):
    meeting, rounds = threading.Barrier(2, timeout=20), []
    caller = threading.current_thread()
    failing = threading.Event()

    def work(item):
        """The first two items meet, so each lane has one. The chosen lane fails in its next."""
        chosen = (threading.current_thread() is caller) == in_caller
        if item < 2:
            meeting.wait()
            assert chosen or failing.wait(20)
        elif item == 2:
            failing.set()
            meeting.wait()
            raise error
        else:
            meeting.wait()
            while len(rounds) < 2000:
                rounds.extend(across(time.sleep, [0.01]))

    with threads(2), pytest.raises(error), lanes():
        list(across(work, range(4)))
    assert len(rounds) < 2000


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_a_fit_puts_every_setting_back(monkeypatch, error):
    x, y = problem(20_000, 60, 4)

    def interrupted(*_):
        raise error

    with threads(3):
        before = settings()
        if error:
            monkeypatch.setattr(Dense, "times", interrupted)
            with pytest.raises(error):
                torchlogit.fit(x, y)
        else:
            with ThreadPoolExecutor(3) as pool:
                first, *others = pool.map(lambda _: torchlogit.fit(x, y), range(4))
            assert all(each.weight.equal(first.weight) for each in others)
        assert settings() == before


def test_the_last_thread_out_puts_back_what_the_first_one_changed():
    def stay(inside, leave):
        with lanes():
            inside.set()
            assert leave.wait(20)

    with threads(2), ThreadPoolExecutor(2) as pool:
        before, stays = settings()[:4], []
        for _ in range(2):
            inside, leave = threading.Event(), threading.Event()
            stays.append((pool.submit(stay, inside, leave), leave))
            assert inside.wait(20)
        torch.set_num_threads(3)  # which the threads that are leaving must not undo
        for staying, leave in stays:
            leave.set()
            staying.result()
        assert settings()[:4] == (3, 3, *before[2:])


def test_a_fit_outlives_the_main_thread_and_a_fork_beside_it_starts_afresh():
    code = """if True:
        import os, threading, torch, torchlogit
        from threadpoolctl import threadpool_info
        from torchlogit.runtime.lanes import lanes
        torch.set_num_threads(2)
        before, inside, x = threadpool_info(), threading.Event(), torch.randn(30_000, 60)

        def fit():
            with lanes():
                inside.set()
                threading.main_thread().join()
                print(len(torchlogit.fit(x, x[:, :3].argmax(1)).classes))

        torchlogit.fit
        threading.Thread(target=fit).start()
        inside.wait()
        if not os.fork():
            os._exit(threadpool_info() != before)
        print(os.wait()[1])
    """
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60).split() == [b"0", b"3"]


def test_a_callback_runs_with_the_users_threads():
    seen = []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(settings()[:4])

    with threads(2):
        before = settings()[:4]
        torchlogit.fit(*problem(20_000, 60), trainer={"callbacks": [Watch()]})
    assert seen and all(each == before for each in seen)


def thinned(x):
    return sparse.csr_array(x * (x > 0.5))


@pytest.mark.parametrize(
    ("store", "classes", "options"),
    [
        (np.float32, 12, {}),
        (np.float32, 2, {"weight_decay": [1e-2, 1e-3]}),
        (thinned, 2, {}),
        (thinned, 2, {"l1": 1e-3}),
        (np.float32, 3, {"l1": 1e-3}),
    ],
)
def test_the_number_of_lanes_changes_only_the_rounding(store, classes, options):
    x, y = problem(24_000, 100, classes)
    x, fits = store(x), []
    for count in (1, 2, 5):
        with threads(count):
            fits.append(torchlogit.fit(x, y, standardize=False, **options))
    assert fits[0].weight.equal(fits[1].weight)
    torch.testing.assert_close(fits[2].weight, fits[0].weight, atol=1e-5, rtol=0)


def test_long_parameters_are_worked_on_in_slices(monkeypatch):
    x, y = problem(3000, 40, 5)
    x = thinned(x)
    whole = torchlogit.fit(x, y)
    monkeypatch.setattr("torchlogit.runtime.vectors._SLICE_ENTRIES", 32)
    with threads(2):
        sliced = torchlogit.fit(x, y)
    assert len(sliced.history) == len(whole.history)
    torch.testing.assert_close(sliced.weight, whole.weight, atol=1e-7, rtol=0)


def test_a_large_array_is_scored_in_order_and_its_first_bad_cell_is_named():
    x, y = problem(60_000, 40, 3)
    fitted = torchlogit.fit(x[:500], y[:500])
    with threads(3):
        logits = fitted.logits(x.astype("f4"))
        x[[20_000, 50_000], 3] = np.nan
        with pytest.raises(torchlogit.DataError, match="row 20000, column 3"):
            fitted.logits(x)
    expected = np.nan_to_num(x) @ fitted.weight.numpy().T + fitted.bias.numpy()
    assert logits.is_contiguous() and logits[:20_000].numpy() == approx(expected[:20_000], abs=1e-5)
