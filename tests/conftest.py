import gc
import os
import signal
import sys
from pathlib import Path

import pytest

os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with SIGINT ignored, under which the interrupt tests would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_ids = set(Path(__file__).with_name("slow_tests.txt").read_text(encoding="utf-8").splitlines())
    for item in items:
        if item.nodeid in slow_ids:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Otherwise the garbage collector scans the imported libraries repeatedly, for 5% of the run time.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
