"""Recovery studies against asymptotic theory, and simulation-based calibration."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesirt as birt
from tests.contracts.models import fit_model

OPTIONS = {"seed": 1, "progressbar": False}
ITEMS = pd.DataFrame({"difficulty": [-1.0, -0.3, 0.4, 1.2]}, index=list("abcd"))


def build_rasch_model(person_count, **options):
    return birt.IRT(birt.simulate_responses("Rasch", ITEMS, person_count, seed=1), "Rasch", **options)


def compute_asymptotic_errors(person_count):
    """The ML standard errors of the difficulties at an SD fixed at 1, from all 16 patterns."""
    theta, weights = special.roots_hermitenorm(40)
    patterns = np.indices([2] * 4).reshape(4, -1).T[..., None]
    probability = special.expit(theta - ITEMS.to_numpy())
    joint = np.where(patterns, probability, 1 - probability).prod(axis=1) * weights / weights.sum()
    gradient = np.einsum("pq,piq->pi", joint, probability - patterns)
    return np.sqrt(np.diag(np.linalg.inv(gradient.T / joint.sum(axis=1) @ gradient)) / person_count)


@pytest.mark.parametrize("count", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_errors_and_coverage_agree_with_asymptotic_theory(count):
    model = build_rasch_model(800, fixed={"sd": 1})
    table = birt.run_recovery_study(model, ITEMS, count, "ml", ci_prob=0.8, draws=10, **OPTIONS)
    assert table.index.unique("parameter").tolist() == ["intercept", "difficulty"]
    rows, expected = table.loc["difficulty"], compute_asymptotic_errors(800)
    np.testing.assert_allclose(rows["true"], ITEMS["difficulty"])
    np.testing.assert_allclose(rows["mean_sd"], expected, rtol=0.02)
    for column, target, mcse in (
        ("bias", 0, expected / np.sqrt(count)),
        ("rmse", expected, expected / np.sqrt(2 * count)),
        ("coverage", 0.8, np.sqrt(0.8 * 0.2 / count)),
    ):
        assert (np.abs(rows[column] - target) < 3 * mcse).all()
        np.testing.assert_allclose(rows[f"{column}_mcse"], mcse, rtol=2.5 / np.sqrt(count))
    assert (rows["n"] == count).all() and table.attrs["failures"] == {}
    assert len(birt.plot_recovery(table, "diff*").axes) == 2


def test_a_misspecified_model_shows_bias():
    model = build_rasch_model(2000, fixed={"sd": 1})
    rows = birt.run_recovery_study(model, {**ITEMS, "mean": 0.5}, 4, "ml", **OPTIONS).loc["difficulty"]
    np.testing.assert_allclose(rows["bias"], -0.5, atol=0.1)
    assert (rows["coverage"] == 0).all() and (rows["coverage_mcse"] > 0).all()


@pytest.mark.parametrize(
    "executor_class", [ThreadPoolExecutor, pytest.param(ProcessPoolExecutor, marks=pytest.mark.slow)]
)
def test_results_do_not_depend_on_the_executor(executor_class):
    arguments = build_rasch_model(300), ITEMS, 3, "ml"
    with executor_class(1) as executor:
        actual = birt.run_recovery_study(*arguments, executor=executor, **OPTIONS)
    pd.testing.assert_frame_equal(actual, birt.run_recovery_study(*arguments, **OPTIONS))
    assert actual.loc[("sd", "all"), "true"] == 1 and "mean" not in actual.index


def test_failed_replications_are_counted_and_reported(monkeypatch):
    def check_data(model):
        if model.data.cells.score[0]:
            raise birt.DataError("The first score is 1.")

    monkeypatch.setattr(birt.IRT, "check_data", check_data)
    with pytest.warns(birt.FitWarning, match=r"of 6 replications failed .* DataError: The first score is 1"):
        table = birt.run_recovery_study(build_rasch_model(300), ITEMS, 6, "ml", **OPTIONS)
    assert (table["n"] == 6 - len(table.attrs["failures"])).all()
    with pytest.raises(birt.ModelError, match="All 2 replications failed, the first by DataError"):
        birt.run_recovery_study(build_rasch_model(300), ITEMS - 30, 2, "ml", **OPTIONS)


@pytest.mark.slow
def test_ranks_are_uniform_under_the_prior():
    priors = {"intercept": birt.Prior("Normal", sigma=0.7)}
    model = build_rasch_model(300, priors=priors, fixed={"sd": 1})
    table = birt.run_recovery_study(model, None, 100, "map", **OPTIONS)
    assert table.index.names == ["parameter", "label", "replication"] and table.attrs["max_rank"] == 99
    rows = table.loc["intercept"]
    fractional_rank = (rows["rank"] + 0.5) / 100
    assert stats.kstest(fractional_rank, "uniform").pvalue > 0.01
    assert stats.kstest(rows["true"], stats.norm(0, 0.7).cdf).pvalue > 0.01
    expected = stats.norm.cdf(rows["true"], rows["estimate"], rows["estimate_sd"])
    np.testing.assert_allclose(fractional_rank, expected, atol=0.2)
    assert [ax.get_title() for ax in birt.plot_recovery(table).axes] == ["intercept", "difficulty"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
@pytest.mark.parametrize(
    "model_name", ["irt_groups", "latent_class", "correlated", "partial_invariance", "facets"]
)
def test_estimates_are_on_the_scale_of_the_true_values(model_name):
    fit = fit_model(model_name)
    table = birt.run_recovery_study(fit.model, fit, 4, "map", **OPTIONS)
    assert (table["n"] == 4).all() and 0.7 < table["coverage"].mean() <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "2PL"}, "`model` must be a model"),
        ({"parameters": {"dificulty": 0}}, "Did you mean 'difficulty'"),
        ({"n_replications": 1}, "`n_replications`"),
        ({"method": "em"}, "Unknown method"),
        ({"executor": 4}, "`executor`"),
        ({"drws": 10}, "Did you mean 'draws'"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    defaults = {"model": build_rasch_model(50), "parameters": ITEMS, "n_replications": 2, "method": "ml"}
    with pytest.raises(birt.ModelError, match=message):
        birt.run_recovery_study(**defaults | arguments)


def test_plot_rejects_another_table():
    with pytest.raises(birt.ModelError, match=r"result of birt\.run_recovery_study"):
        birt.plot_recovery(ITEMS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
def test_ranks_of_a_hierarchical_model_are_uniform():
    data = birt.simulate_responses("Rasch", {"difficulty": np.linspace(-1, 1, 8)}, 100, seed=0)
    priors = {
        "sd_item_difficulty": birt.Prior("HalfNormal", sigma=0.7),
        "coefficient": birt.Prior("Normal", sigma=0.4),
    }
    model = birt.IRT(data, "Rasch", formula="difficulty ~ 1 + (1 | item)", priors=priors)
    table = birt.run_recovery_study(model, None, 120, "nuts", **OPTIONS | {"draws": 400, "chains": 1})
    for name in ("sd_item_difficulty", "sd", "coefficient"):
        fractional_rank = (table.loc[name, "rank"] + 0.5) / (table.attrs["max_rank"] + 1)
        print(name, len(fractional_rank), p_value := stats.kstest(fractional_rank, "uniform").pvalue)
        assert p_value > 0.005, name
