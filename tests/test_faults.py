"""SIGINT during a long call, and process termination during a save."""

import ast
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import bayesirt as birt
from tests.support import get_cached_fit


@pytest.mark.parametrize(
    "long_call",
    [
        lambda fit: fit.model.fit(tune=10**6, progressbar=False),
        lambda fit: birt.fit_many(dict.fromkeys("abc", fit.model), tune=10**6, cores=1, progressbar=False),
        lambda fit: birt.plausible_values(fit, 100_000, progressbar=False),
    ],
    ids=["nuts", "fit_many", "plausible_values"],
)
def test_ctrl_c_stops_a_long_call_and_its_threads(long_call):
    fit, before = get_cached_fit("lsat", method="nuts"), set(threading.enumerate())
    # Python cannot raise inside a finaliser, and numba's compiler runs many.
    birt.plausible_values(fit, 1)
    # The signal is repeated, because one is lost if it arrives in JAX's callback of the garbage collector.
    timers = [threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]) for delay in (2, 6, 20, 40)]
    for timer in timers:
        timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            long_call(fit)
    finally:
        for timer in timers:
            timer.cancel()
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon or thread.name == "bayesirt":
            thread.join(60)
            assert not thread.is_alive()


def test_process_exit_during_a_save_preserves_the_existing_file(tmp_path):
    get_cached_fit("lsat").save(path := tmp_path / "fit.nc")
    before = path.read_bytes()
    script = (
        "import os, sys, bayesirt\n"
        "os.fsync = lambda _: os._exit(9)\n"
        "bayesirt.load(sys.argv[1]).save(sys.argv[1], persons=False)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_bytes() == before


def test_no_kernel_returns_a_named_tuple():
    """numba crashes if a signal is pending while it creates one."""
    for path in Path(birt.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_public = isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
            if is_public and any("compile_kernel" in ast.unparse(x) for x in node.decorator_list):
                assert not re.search(r"\b(?!None)[A-Z]", ast.unparse(node.returns)), node.name
