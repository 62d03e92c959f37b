"""The peers: how each one runs a job, and whether it is installed."""

import os
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.harness import Row
from benchmarks.peers.estimators import run_pypi_mirt, run_r_package
from benchmarks.peers.textbook import run_pymc, run_stan


class Peer(NamedTuple):
    run: Callable[[str, str, int, int], Row]
    is_installed: Callable[[], bool]


def _has_r_package(package: str) -> bool:
    command = ["Rscript", "-e", f"library({package}); library(jsonlite)"]
    return bool(shutil.which("Rscript")) and not subprocess.run(command, capture_output=True).returncode


PEERS = {
    "textbook PyMC": Peer(run_pymc, lambda: True),
    "Stan": Peer(run_stan, lambda: bool(find_spec("cmdstanpy")) and "CMDSTAN" in os.environ),
    "PyPI mirt": Peer(partial(run_pypi_mirt, "none"), lambda: bool(find_spec("mirt"))),
    "PyPI mirt (SQUAREM)": Peer(partial(run_pypi_mirt, "squarem"), lambda: bool(find_spec("mirt"))),
} | {
    name: Peer(
        partial(run_r_package, name.removeprefix("R ")), partial(_has_r_package, name.removeprefix("R "))
    )
    for name in ("TAM", "R mirt", "sirt", "lme4", "glmmTMB")
}
