"""bayesirt's entry in each contest, through its public calls. Each is timed from the data frame."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import pandas as pd

import bayesirt as birt
from benchmarks.contests import DRAWS, format_answer, get_model_name, summarise_sampling
from benchmarks.harness import Row, time_call, time_repeated_calls
from benchmarks.workloads import create_workload

QUIET = {"seed": 1, "progressbar": False}
_SDS = ["sd_pupil", "sd_school", "sd_item"]
_SCORES: dict[str, Callable[[birt.Fit], Any]] = {
    "eap": lambda fit: birt.abilities(fit, "eap")["ability"],
    "wle": lambda fit: birt.abilities(fit, "wle")["ability"],
    "values": lambda fit: birt.plausible_values(fit, 10, **QUIET),
}


def build_model(frame: pd.DataFrame, kind: str) -> birt.models.Model:
    data = birt.Responses.from_wide(frame, "i*")
    if kind in ("mixture", "latent_class"):
        return (birt.MixtureRasch if kind == "mixture" else birt.LatentClass)(data, 4)
    return birt.Crossed(data, "school") if kind == "crossed" else birt.IRT(data, kind)


def run_job(job: str, name: str, seed: int) -> Row:
    warnings.simplefilter("ignore", birt.FitWarning)
    frame, kind = create_workload(name, seed), job if name == "classes" else get_model_name(name)
    if job in ("nuts", "converged"):
        return _time_sampling(frame, kind, DRAWS if job == "nuts" else None)
    if job in _SCORES:
        fit = build_model(frame, kind).fit("ml", **QUIET)
        row, scores = time_repeated_calls(lambda: _SCORES[job](birt.Fit(fit.model, fit.idata)))
        return row | {
            "answer": format_answer(
                [scores.values.mean(), scores.values.std()] if job == "values" else scores
            )
        }

    def fit_model() -> birt.Fit:
        (fit := build_model(frame, kind).fit("map" if job == "map" else "ml", **QUIET)).items()
        return fit

    row, fit = time_repeated_calls(fit_model)
    if job == "map":
        return row
    if kind == "crossed":
        return row | {"answer": format_answer([fit.point[sd] for sd in _SDS])}
    return row | {
        "loglik": fit.criteria()["loglik"],
        "answer": format_answer(fit.point["slope"]) if kind == "2PL" else "",
    }


def _time_sampling(frame: pd.DataFrame, kind: str, draws: int | None) -> Row:
    """The first fit of a process, and then a second. As for the peers, imports are not timed."""
    import_module("nutpie")
    first, seconds, fit = None, None, None
    for _ in range(2):
        first, (seconds, fit) = seconds, time_call(lambda: build_model(frame, kind).fit(draws=draws, **QUIET))
    posterior = fit.idata["posterior"].to_dataset()
    row = summarise_sampling(first, posterior, sorted(posterior, key=lambda name: name != "slope")) | {
        "later_call": seconds
    }
    return row | {"answer": format_answer([fit.point[sd] for sd in _SDS])} if kind == "crossed" else row
