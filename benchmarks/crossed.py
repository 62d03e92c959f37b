"""The crossed model: its speed, its coverage, and its convergence on real data.

python -m benchmarks.crossed {ml,nuts}
python -m benchmarks.crossed coverage {ml,nuts}
python -m benchmarks.crossed countries FILE
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from bayesirt.inference.convergence import Convergence
from benchmarks.harness import Row, record_results, run_isolated, time_call
from benchmarks.workloads import WORKLOADS, create_workload, draw_responses

PAPER = pd.read_csv(Path(__file__).parents[1] / "tests" / "variance" / "marcq2022_estimates.csv")
SDS = ["sd_pupil", "sd_school", "sd_item"]
QUIET = {"seed": 1, "progressbar": False}


def simulate_published_fit(fit: pd.Series, seed: int) -> pd.DataFrame:
    """Responses with the counts and the estimates of one row of the paper's tables, in 18 booklets."""
    rng, n_pupils, n_items = np.random.default_rng(seed), round(fit["n_pupils"]), round(fit["n_items"])
    school = rng.permutation(np.arange(n_pupils) % round(fit["n_schools"]))
    of_school = rng.normal(0, fit["var_school"] ** 0.5, school.max() + 1)
    ability = rng.normal(of_school[school], fit["var_pupil"] ** 0.5)
    easiness = rng.normal(fit["intercept"], fit["var_item"] ** 0.5, n_items)
    first = rng.integers(18, size=(n_pupils, 1)) * n_items // 18
    is_administered = (np.arange(n_items) - first) % n_items < round(fit["n_responses"] / n_pupils)
    return draw_responses(rng, expit(ability[:, None] + easiness), is_administered).assign(school=school)


def summarise_convergence(fit: birt.Fit) -> Row:
    if fit.method != "nuts":
        return {}
    found = Convergence.from_posterior(
        fit.idata["posterior"].to_dataset(), fit.idata["sample_stats"].to_dataset()
    )
    worst = {"rhat": found.rhat.max(), "least_ess": found.ess.min()}
    return {"draws": fit.n_draws, "divergences": found.divergences} | worst


def time_workload(name: str, method: str) -> Row:
    """A workload, or a domain's average fit in the paper. The time runs from the frame to the table."""
    average = PAPER[PAPER["domain"] == name].mean(numeric_only=True)
    frame = create_workload(name, 1) if name in WORKLOADS else simulate_published_fit(average, 1)

    def fit_model() -> birt.Fit:
        fit = birt.Crossed(birt.Responses.from_wide(frame, "i*"), "school").fit(method, **QUIET)
        birt.variance_components(fit)
        return fit

    seconds, fit = time_call(fit_model)
    row = {"workload": name, "responses": fit.data.n_responses, "seconds": seconds}
    if method == "ml":
        row |= {"first_call": seconds, "seconds": time_call(fit_model)[0]}
    return row | {sd: fit.point[sd][0] for sd in SDS} | summarise_convergence(fit)


def measure_speed(method: str) -> list[Row]:
    """Each domain has 77 fits, which are taken to cost 77 times its average fit."""
    birt.Crossed(birt.datasets.load("pisa_math"), "school").fit(method, **QUIET)  # Fills the disk cache.
    rows = [
        run_isolated(time_workload, name, method) for name in ["largest_country", *PAPER["domain"].unique()]
    ]
    total = sum(row["seconds"] * (PAPER["domain"] == row["workload"]).sum() for row in rows)
    return [*rows, {"workload": "231 fits, extrapolated", "seconds": total}]


def check_intervals(number: int, method: str) -> Row:
    """Whether 90% intervals hold the values of one of the paper's fits, on a smaller sample."""
    truth = PAPER.iloc[number].copy()
    truth[["n_pupils", "n_schools", "n_items", "n_responses"]] = 600, 50, 40, 12_000
    data = birt.Responses.from_wide(simulate_published_fit(truth, number), "i*")
    options = {"chains": 1, "draws": 500} if method == "nuts" else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The effective sample size|The chains disagree")
        fit = birt.Crossed(data, "school").fit(method, seed=number, progressbar=False, **options)
    table = birt.variance_components(fit, ci_prob=0.9)
    person, item = truth["var_pupil"] + truth["var_school"], truth["var_item"]
    probability = birt.success_probability(fit, ci_prob=0.9).iloc[0]
    checks = {f"var_{s}": (table.loc[s], "variance", truth[f"var_{s}"]) for s in ("pupil", "school", "item")}
    checks |= {
        "item_share": (table.loc["item"], "share", item / (person + item + np.pi**2 / 3)),
        "ratio": (table.loc["item"], "ratio", item / person),
        "probability": (probability, "probability", expit(truth["intercept"])),
    }
    return {key: row[f"{of}_lower"] <= true <= row[f"{of}_upper"] for key, (row, of, true) in checks.items()}


def measure_coverage(method: str) -> list[Row]:
    table = pd.DataFrame([check_intervals(number, method) for number in range(len(PAPER))])
    return [
        {"quantity": name, "fits": len(is_covered), "covered": is_covered.mean()}
        for name, is_covered in table.items()
    ]


def fit_countries(path: str, folder: str | None) -> list[Row]:
    """Default fits of a PISA file with the columns country, school and R..."""
    data = birt.read_responses(path, "R*", keep=["country", "school"])
    study = birt.variance_study(data, folder=folder, **QUIET)
    assert not study.failures
    ratio = study.components()["ratio"].xs("item", level="source")
    return [
        {"country": key[0], "ratio": ratio[key]} | summarise_convergence(fit)
        for key, fit in study.fits.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["ml", "nuts", "coverage", "countries"])
    parser.add_argument("argument", nargs="?", help="the method for coverage, or the file of countries")
    parser.add_argument("--folder", help="keeps the countries' fits, so that a run can resume")
    match (options := parser.parse_args()).job:
        case "coverage":
            record_results(f"crossed_coverage_{options.argument}", measure_coverage(options.argument))
        case "countries":
            record_results("crossed_countries", fit_countries(options.argument, options.folder))
        case method:
            record_results(f"crossed_{method}", measure_speed(method))


if __name__ == "__main__":
    main()
