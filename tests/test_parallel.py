"""Thread pools, core limits and BLAS threads."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bayesirt import parallel
from bayesirt.batch import run_tasks
from bayesirt.parallel import get_core_count, limit_blas_threads, limit_cores, map_parallel


def test_a_task_on_an_executor_uses_one_core(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    tasks = {"task": lambda: map_parallel(lambda _: (threading.get_ident(), get_core_count()), range(20))}
    with ThreadPoolExecutor(1) as executor:
        worker_id = executor.submit(threading.get_ident).result()
        assert set(dict(run_tasks(tasks, executor, 8, "", False))["task"].value) == {(worker_id, 1)}
    with limit_cores(3):
        assert set(map_parallel(lambda _: get_core_count(), range(20))) == {3}
    assert get_core_count() == 8


def test_running_tasks_share_the_cores():
    started, finished = threading.Barrier(2), threading.Event()

    def run_short_task():
        core_count = get_core_count()
        started.wait(10)
        return core_count

    def run_long_task():
        first_count = get_core_count()
        started.wait(10)
        finished.wait(10)
        return first_count, get_core_count()

    core_counts = {}
    with limit_cores(8):
        for name, result in run_tasks({"short": run_short_task, "long": run_long_task}, None, 8, "", False):
            core_counts[name] = result.value
            finished.set()
    assert core_counts == {"short": 4, "long": (4, 8)}


def test_threads_are_reused_without_the_state_of_earlier_tasks():
    thread_ids = set()
    for core_count in [2, 3] * 20:
        with limit_cores(core_count):
            results = map_parallel(lambda _: (threading.get_native_id(), get_core_count()), range(2))
        assert {count for _, count in results} == {core_count}
        thread_ids |= {thread_id for thread_id, _ in results}
        time.sleep(0.002)
    assert len(thread_ids) < 20


def test_nested_maps_return_results_in_order():
    with limit_cores(2):
        actual = map_parallel(lambda row: map_parallel(lambda column: (row, column), range(5)), range(6))
    assert actual == [[(row, column) for column in range(5)] for row in range(6)]


def test_an_exception_is_raised_after_running_tasks_finish():
    started, finished = threading.Barrier(2), threading.Event()

    def run_task(index):
        started.wait(10)
        if index == 0:
            raise ValueError("first task")
        time.sleep(0.05)
        finished.set()

    with limit_cores(2), pytest.raises(ValueError, match="first task"):
        map_parallel(run_task, range(2))
    assert finished.is_set()


def test_accelerate_is_single_threaded_in_the_caller_and_in_workers(monkeypatch):
    state = threading.local()
    accelerate = SimpleNamespace(
        BLASGetThreading=lambda: getattr(state, "mode", 0),
        BLASSetThreading=lambda mode: setattr(state, "mode", mode),
    )
    monkeypatch.setattr(parallel, "_load_accelerate", lambda: accelerate)
    with limit_blas_threads(), limit_cores(2):
        assert accelerate.BLASGetThreading() == 1
        assert map_parallel(lambda _: accelerate.BLASGetThreading(), range(4)) == [1] * 4
    assert accelerate.BLASGetThreading() == 0
