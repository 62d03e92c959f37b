"""The coverage of the sweep, and the comparison of benchmark results."""

import inspect
import sys

import pytest

import bayesirt as birt
from benchmarks.calls import CALLS
from benchmarks.side_by_side import compute_ratios
from benchmarks.sweep import Sweep, build_table, measure_call

#: Results and settings, which do no computation, and the readers that `benchmarks.reading` times.
NOT_SWEPT = {
    *("Curves", "DataFile", "Family", "Grid", "OmissionSensitivity", "Prior", "Scale", "Screening"),
    *("Selection", "Survey", "read_pisa", "read_timss"),
}


def test_the_sweep_calls_every_public_function():
    public = {name: getattr(birt, name) for name in birt.__all__}
    errors = {
        name for name, value in public.items() if inspect.isclass(value) and issubclass(value, Exception)
    }
    swept = {label.replace(".", " ").split()[0] for label, _ in CALLS.values()}
    assert {name for name, value in public.items() if callable(value)} - errors - swept == NOT_SWEPT


@pytest.mark.skipif(sys.platform != "linux", reason="The sweep reads the peak memory from /proc.")
def test_sweep_records_refusals_and_timeouts(tmp_path):
    sweep = Sweep("many_category", "small", "ml", tmp_path, cpu_limit=60)
    statuses = [sweep.run_entry(name)["status"] for name in ("data", "crossed", "item_effects")]
    assert statuses == ["ok", "refused", "no input"]
    assert measure_call(lambda: any(0 for _ in iter(int, 1)), cpu_limit=0.05)[0]["status"] == "timeout"


def test_growth_is_relative_to_the_previous_size():
    rows = {"small": ("ok", 2), "usual": ("ok", 6), "tenfold": ("timeout", 9)}
    table = build_table(
        {
            ("q3", "ml", "wide", size): {"status": status, "cpu_seconds": seconds}
            for size, (status, seconds) in rows.items()
        }
    )
    assert table["growth"].dropna().to_dict() == {("q3", "ml", "wide", "usual"): 3}


def test_samplers_are_compared_by_effective_draws_and_disagreement_is_detected():
    def create_run(job, program, **measures):
        key = {"machine": "m x 2", "seed": 1, "job": job, "workload": "calibration", "program": program}
        return tuple(key.values()), key | measures

    runs = [
        create_run("nuts", "bayesirt", seconds=2, least_ess=1000, answer="1.0 2.0"),
        create_run("nuts", "Stan", seconds=100, least_ess=125, chains=1, answer="1.0 2.05"),
        create_run("ml", "bayesirt", seconds=1, loglik=-100, answer="1.0"),
        create_run("ml", "TAM", seconds=3, loglik=-90, answer="1.0"),
        create_run("ml", "R mirt", seconds=5, loglik=-100, answer="1.5"),
    ]
    table = compute_ratios(dict(runs), "m x 2", 1).set_index("peer")
    assert table["ratio"].to_dict() == pytest.approx({"Stan": 200, "TAM": 3, "R mirt": 5})
    assert table["agree"].to_dict() == {"Stan": True, "TAM": False, "R mirt": False}
