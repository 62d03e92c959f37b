"""Cancellation of tasks on threads."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import bayesirt as birt
from bayesirt.batch import run_tasks
from bayesirt.families import family_named
from bayesirt.parallel import check_cancellation, limit_cores, map_parallel
from tests.support import create_responses, simulate_logistic_frame


def run_batch(task, names="ab"):
    return list(run_tasks(dict.fromkeys(names, task), None, 2, "", False))


def poll_for_cancellation(*_):
    for _ in range(3000):
        check_cancellation()
        time.sleep(0.01)


def poll_in_thread_pool():
    with limit_cores(2):
        map_parallel(poll_for_cancellation, range(4))


def evaluate_curve_repeatedly():
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        family_named("2PL").compute_log_probabilities(np.zeros((1, 1)), {"slope": [1], "intercept": [0]})


def fit_repeatedly():
    model, deadline = birt.IRT(create_responses(simulate_logistic_frame(1))), time.monotonic() + 60
    while time.monotonic() < deadline:
        model.fit("ml", progressbar=False)


@pytest.mark.parametrize(
    "function",
    [
        poll_for_cancellation,
        poll_in_thread_pool,
        pytest.param(lambda: run_batch(poll_for_cancellation), id="nested_batch"),
        evaluate_curve_repeatedly,
        fit_repeatedly,
    ],
)
def test_sigint_stops_running_tasks_and_cancels_pending_tasks(function):
    exception_types, started, stopped = [], threading.Barrier(2), threading.Semaphore(0)

    def run_until_cancelled():
        if started.wait(10) == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            function()
        except BaseException as error:
            exception_types.append(type(error).__name__)
            raise
        finally:
            stopped.release()

    with pytest.raises(KeyboardInterrupt):
        run_batch(run_until_cancelled, "abcd")
    # A compilation in progress finishes first.
    timeout = 50 if function is fit_repeatedly else 5
    assert stopped.acquire(timeout=timeout)
    assert stopped.acquire(timeout=timeout)
    assert exception_types == ["TaskCancelled"] * 2


def test_cancellation_does_not_affect_a_later_batch():
    for _ in range(2):
        assert [result.error for _, result in run_batch(check_cancellation)] == [None, None]
