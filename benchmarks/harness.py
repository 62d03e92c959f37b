"""Running one job in a process of its own, and keeping the results."""

import json
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd

RESULTS = Path(__file__).with_name("results")

type Row = dict[str, Any]


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_repeated_calls[T](function: Callable[[], T]) -> tuple[Row, T]:
    """The first call's seconds, and the least of up to ten calls' while they are quick."""
    times: list[float] = []
    while (len(times) < 2 and sum(times) < 15) or (len(times) < 10 and sum(times) < 5):
        seconds, result = time_call(function)
        times.append(seconds)
    return {"seconds": min(times), "first_call": times[0]}, result


def run_isolated(job: Callable[..., Row], *arguments: Any, timeout: float | None = None) -> Row:
    """The row that a module-level function returns in a new process, with that process's peak memory.

    After `timeout` seconds, that process and its children are killed, and the row has only `timeout`.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), os.setpgrp if timeout else None) as pool:
        process_id = pool.submit(os.getpid).result()
        try:
            row = pool.submit(_run_with_memory_usage, job, *arguments).result(timeout)
        except TimeoutError:
            os.killpg(process_id, signal.SIGKILL)
            row = {"timeout": timeout}
    print(getattr(job, "func", job).__name__, *arguments, row, flush=True)
    return row


def _run_with_memory_usage(job: Callable[..., Row], *arguments: Any) -> Row:
    """That of the largest process: this one, or one that it waited for."""
    row, processes = job(*arguments), (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return row | {"peak_gb": max(resource.getrusage(process).ru_maxrss for process in processes) / 2**20}


def run_r_script(script: Path, frame: pd.DataFrame, *arguments: Any) -> Row:
    """Run ``Rscript script FILE arguments`` on the frame as a CSV file. Its last line of output is JSON."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder) / "data.csv", index=False)
        command = ["Rscript", str(script), str(path), *map(str, arguments)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(script.name, *arguments, last := output.splitlines()[-1], flush=True)
    return json.loads(last)


def record_results(name: str, rows: list[Row]) -> pd.DataFrame:
    """Print the rows, and keep them in results/<name>.csv."""
    table = pd.DataFrame(rows)
    table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.8g")
    print(table.round(3).to_string(index=False))
    return table
