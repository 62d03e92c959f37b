"""Time every public call, by each method and family, on each shape of data, at three sizes.

Each call has one core. The memory figures and limit need Linux.
"""

import argparse
import inspect
import re
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

import matplotlib.pyplot as plt
import pandas as pd

import bayesirt as birt
from bayesirt.parallel import limit_cores
from benchmarks.calls import CALLS, INPUTS
from benchmarks.harness import RESULTS, Row

#: Persons and items, by shape and size.
SIZES = {
    "booklets": {
        "small": (800, 16),
        "usual": (5_000, 40),
        "tenfold": (50_000, 40),
        "ten_times_the_items": (5_000, 400),
    },
    "wide": {"small": (50, 140), "usual": (50, 1_400), "tenfold": (50, 14_000)},
    "sparse": {"small": (2_000, 300), "usual": (20_000, 3_000), "tenfold": (200_000, 3_000)},
    "many_category": {"small": (500, 10), "usual": (2_000, 10), "tenfold": (20_000, 10)},
}
#: The small input once more, before the others: a first call also compiles, or loads what was compiled.
FIRST_CALL = "first_call"
#: The size against which growth is measured.
PREVIOUS_SIZE = {"usual": "small", "tenfold": "usual", "ten_times_the_items": "usual"}
METHODS = ("ml", "map", "advi", "nuts")
TABLE = RESULTS / "sweep.csv"
KEY = ["call", "method", "shape", "size"]


class CallTimeout(BaseException):
    """A call used up its CPU time. No `except Exception` in a library can suppress this."""


def _raise_timeout(*_: object) -> NoReturn:
    raise CallTimeout


def measure_call(function: Callable[[], Any], cpu_limit: float) -> tuple[Row, Any]:
    """Return the ``status`` and the cost of a call, and its result if the status is "ok"."""
    result, status, message = None, "ok", ""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident memory.
    previous_handler = signal.signal(signal.SIGPROF, _raise_timeout)
    start_cpu_time = time.process_time()
    try:
        # The signal repeats, because Python discards an exception that is raised in a finalizer.
        signal.setitimer(signal.ITIMER_PROF, cpu_limit, 1)
        try:
            # The signal does not wake the main thread while that waits for a thread pool.
            with limit_cores(1):
                result = function()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except CallTimeout:
        status = "timeout"
    except (birt.DataError, birt.ModelError) as error:
        status, message = "refused", str(error)
    except MemoryError:
        status = "out of memory"
    except Exception as error:
        # numba wraps an exception from a signal handler in a SystemError.
        if CallTimeout.__name__ in (trace := traceback.format_exc()):
            status = "timeout"
        else:
            status, message = "error", repr(error)
            print(trace)
    signal.signal(signal.SIGPROF, previous_handler)
    return {
        "status": status,
        "cpu_seconds": time.process_time() - start_cpu_time,
        "peak_gb": int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20,
        "message": " ".join(message.split())[:100],
    }, result


class Sweep:
    """The entries on one input by one method. Each runs once, after the entries that it needs."""

    def __init__(self, shape: str, size: str, method: str, output_directory: Path, cpu_limit: float) -> None:
        self.results: dict[str, Any] = {
            "shape": shape,
            "size": SIZES[shape]["small" if size == FIRST_CALL else size],
            "method": method,
            "output_directory": output_directory,
        }
        self.rows: dict[str, Row] = {name: {"status": "ok"} for name in self.results}
        self.cpu_limit = cpu_limit

    def run_entry(self, name: str) -> Row:
        if name in self.rows:
            return self.rows[name]
        call = INPUTS.get(name) or CALLS[name][1]
        dependencies = _list_dependencies(call)
        for dependency in dependencies:
            if (status := self.run_entry(dependency)["status"]) != "ok":
                return self.rows.setdefault(
                    name, {"status": "no input", "message": f"{dependency}: {status}"}
                )
        arguments = [self.results[dependency] for dependency in dependencies]
        self.rows[name], self.results[name] = measure_call(lambda: call(*arguments), self.cpu_limit)
        plt.close("all")
        return self.rows[name]


def _list_dependencies(call: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(call).parameters.items()
        if parameter.default is parameter.empty
    ]


def build_table(rows: dict[tuple[str, ...], Row]) -> pd.DataFrame:
    """Tabulate the rows. ``growth`` is the ratio of the CPU seconds to those at the `PREVIOUS_SIZE`."""
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(KEY).sort_index()
    table = table.reindex(columns=["status", "cpu_seconds", "growth", "peak_gb", "message"])
    cpu_seconds = table["cpu_seconds"].where(table["status"] == "ok")
    previous = cpu_seconds.reindex([(*key, PREVIOUS_SIZE.get(size, "")) for *key, size in table.index])
    return table.assign(growth=cpu_seconds / previous.to_numpy())


def read_rows() -> dict[tuple[str, ...], Row]:
    return pd.read_csv(TABLE, index_col=KEY).to_dict("index") if TABLE.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--calls", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--shapes", nargs="+", choices=SIZES, default=list(SIZES))
    sizes = [FIRST_CALL, *SIZES["booklets"]]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes[:-1])
    parser.add_argument("--only-fits", action="store_true", help="omit the calls that take no method")
    parser.add_argument("--cpu-limit", type=float, default=120, help="CPU seconds for each call")
    parser.add_argument("--memory-limit", type=float, default=16, help="GB of allocated memory")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (int(options.memory_limit * 2**30),) * 2)
    warnings.simplefilter("ignore", birt.FitWarning)
    plt.switch_backend("agg")
    labels = {
        name: label
        for name, (label, call) in CALLS.items()
        if any(fnmatch(label, glob) for glob in options.calls)
        and ({"method", "options"} & set(_list_dependencies(call)) or not options.only_fits)
    }
    rows: dict[tuple[str, ...], Row] = {}
    with tempfile.TemporaryDirectory() as output_directory:
        for method, shape, size in product(options.methods, options.shapes, options.sizes):
            if size not in (FIRST_CALL, *SIZES[shape]):
                continue
            sweep = Sweep(shape, size, method, Path(output_directory), options.cpu_limit)
            for name, label in labels.items():
                if rows.get((label, method, shape, PREVIOUS_SIZE.get(size)), {}).get("status") == "timeout":
                    sweep.rows[name] = {"status": "skipped", "message": "A smaller input timed out."}
                rows[label, method, shape, size] = row = sweep.run_entry(name)
                cpu_seconds = row.get("cpu_seconds", 0)
                print(
                    f"{method:5}{shape:14}{size:20}{label:36}{cpu_seconds:8.3f} {row['status']}", flush=True
                )
                build_table(read_rows() | rows).to_csv(TABLE, float_format="%.3f")
    table = build_table(read_rows()).loc[list(rows)].drop(columns="message")
    print("The slowest:", table.nlargest(30, "cpu_seconds").round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
