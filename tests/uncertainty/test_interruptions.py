"""Results are identical on every executor and after a process is killed."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import pytest
from pandas.testing import assert_frame_equal

from tests.uncertainty.simulation import run_study, simulate_assessment

FAMILIES = ("1PL", "2PL", "1PCL", "1PLL", "1PGL")

KILLED_AFTER_TWO_FITS = f"""
import os, signal, sys
import bayesirt as birt
from tests.uncertainty.simulation import run_study, simulate_assessment

def save_and_kill_process(fit, path, save=birt.Fit.save):
    save(fit, path)
    if len(list(path.parent.glob("*.nc"))) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

birt.Fit.save = save_and_kill_process
data = simulate_assessment(1, 200, 10, schools=10)
run_study(data, {FAMILIES}, seed=None, calibration_size=150, folder=sys.argv[1])
"""


def run_small_study(families=FAMILIES, **options):
    return run_study(simulate_assessment(1, 200, 10, schools=10), families, calibration_size=150, **options)


def assert_studies_equal(study, other):
    assert not study.failures
    assert_frame_equal(study.criteria(), other.criteria(), check_exact=True)
    for statistic in ("mean", "p10"):
        assert_frame_equal(
            *(result.uncertainty(statistic, "uniform") for result in (study, other)), check_exact=True
        )
    assert study.plausible_values("2PL").identical(other.plausible_values("2PL"))


@pytest.mark.slow
def test_killed_study_resumes_with_identical_results(tmp_path):
    command = [sys.executable, "-c", KILLED_AFTER_TWO_FITS, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.nc")}
    resumed = run_small_study(seed=None, folder=tmp_path)
    assert len(modification_times) == 2
    assert len(list(tmp_path.glob("*.nc"))) == len(FAMILIES)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    for path in tmp_path.glob("*.nc"):
        path.unlink()
    assert_studies_equal(resumed, run_small_study(seed=None, folder=tmp_path))


NUTS = {"method": "nuts", "families": dict.fromkeys(["2PL", "b", "c", "d", "e"], "2PL"), "chains": 2}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, pytest.param(NUTS, marks=pytest.mark.slow)], ids=["ml", "nuts"])
def test_dask_matches_threads_after_a_worker_is_killed(tmp_path, options):
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client, ThreadPoolExecutor(1) as background:
        pids = client.run(os.getpid)
        future = background.submit(run_small_study, executor=client, folder=tmp_path, **options)
        while not (any(tmp_path.glob("*.nc")) or future.done()):
            time.sleep(0.005)
        busiest_worker = max(tasks := client.processing(), key=lambda worker: len(tasks[worker]))
        assert tasks[busiest_worker]
        os.kill(pids[busiest_worker], signal.SIGKILL)
        study = future.result()
    assert_studies_equal(study, run_small_study(**options))
