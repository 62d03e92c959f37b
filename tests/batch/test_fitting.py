from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesirt as birt
from tests.support import create_responses, simulate_logistic_frame


@pytest.fixture(scope="module")
def data():
    return create_responses(simulate_logistic_frame(1).assign(hobby="chess"))


@pytest.fixture
def fitted_families(monkeypatch):
    """The families passed to `IRT.fit`, excluding fits loaded from files."""
    families, fit = [], birt.IRT.fit
    monkeypatch.setattr(
        birt.IRT, "fit", lambda model, *a, **k: families.append(model.family) or fit(model, *a, **k)
    )
    return families


def build_models(data, *families):
    return {family: birt.IRT(data, family) for family in families}


def assert_fits_equal(fits, expected_fits):
    assert set(fits) == set(expected_fits)
    for name, fit in fits.items():
        np.testing.assert_array_equal(
            fit.get_values("intercept"), expected_fits[name].get_values("intercept")
        )
        pd.testing.assert_frame_equal(fit.items(), expected_fits[name].items(), check_exact=True)


def test_results_depend_on_neither_order_nor_executor(data):
    fits = birt.fit_many(build_models(data, "2PL", "1PL"), "ml", seed=1)
    with ThreadPoolExecutor(1) as executor:
        assert_fits_equal(
            fits, birt.fit_many(build_models(data, "1PL", "2PL"), "ml", seed=1, executor=executor)
        )
    assert list(fits) == ["2PL", "1PL"]
    pd.testing.assert_frame_equal(fits["2PL"].items(), birt.IRT(data).fit("ml").items())


def test_draws_differ_by_name_and_seed(data):
    fits = [birt.fit_many(dict.fromkeys([1, "1"], birt.IRT(data)), "ml", seed=seed) for seed in (1, 2)]
    assert len({fit.get_values("slope")[0, 0] for batch in fits for fit in batch.values()}) == 4


def test_a_failure_does_not_discard_other_fits(data):
    frame = simulate_logistic_frame(2).assign(side=np.repeat(["a", "b"], 300))
    frame.iloc[:300, :4] = frame.iloc[300:, 4:8] = np.nan
    models = {"unlinked": birt.IRT(create_responses(frame), groups="side"), "valid": birt.IRT(data)}
    with pytest.warns(birt.FitWarning, match="'unlinked' failed"):
        fits = birt.fit_many(models, "ml")
    assert list(fits) == ["valid"]
    assert isinstance(fits.failures["unlinked"], ValueError)
    with pytest.raises(KeyError, match="failed"):
        fits["unlinked"]


def test_warnings_include_the_model_name_after_resuming(data, tmp_path):
    models = {
        "constant_item": birt.IRT(create_responses(simulate_logistic_frame(2).assign(q1=1.0))),
        "valid": birt.IRT(data),
    }
    for _ in range(2):
        with pytest.warns(birt.FitWarning) as caught:
            birt.fit_many(models, "map", seed=1, folder=tmp_path)
        assert all(
            str(warning.message).startswith("constant_item: ") and warning.filename == __file__
            for warning in caught
        )


@pytest.mark.parametrize("seed", [None, 3])
def test_resuming_refits_only_missing_or_corrupt_files(data, tmp_path, fitted_families, seed):
    models = build_models(data, "1PL", "2PL", "Rasch")
    first = birt.fit_many(models, "ml", seed=seed, folder=tmp_path)
    next(tmp_path.glob("1PL-*")).unlink()
    next(tmp_path.glob("Rasch-*")).write_bytes(b"truncated")
    fitted_families.clear()
    second = birt.fit_many(models, "ml", seed=seed, folder=tmp_path)
    assert sorted(fitted_families) == ["1PL", "Rasch"]
    assert_fits_equal(first, second)
    assert second["2PL"].data is data


@pytest.mark.slow
def test_any_input_change_invalidates_the_saved_fit(data, tmp_path, fitted_families):
    def make_probit_family(scale):
        return birt.Family("probit", lambda theta, intercept: pm.math.invprobit(scale * theta + intercept))

    frame = simulate_logistic_frame(1)
    frame.iloc[0, 0] = 1 - frame.iloc[0, 0]
    weighted_datasets = [
        create_responses(frame.assign(w=np.resize([1, weight], 600)), survey=birt.Survey(weight="w"))
        for weight in (2, 3)
    ]
    cases = [
        *((birt.IRT(dataset), {}) for dataset in (data, create_responses(frame), *weighted_datasets)),
        (birt.IRT(data, fixed={"slope": {"q1": 1}}), {}),
        (birt.IRT(data), {"seed": 2}),
        (birt.IRT(data), {"draws": 20}),
        (birt.IRT(data, make_probit_family(1)), {}),
        (birt.IRT(data, make_probit_family(0.5)), {}),
    ]
    for model, options in 2 * cases:
        birt.fit_many({"model": model}, "ml", folder=tmp_path, **{"seed": 1} | options)
    assert len(fitted_families) == len(cases)


def test_each_name_maps_to_a_unique_file_in_the_output_directory(data, tmp_path):
    names = ["../up", "a/b", "a_b", "", ("Côte", 2), "x" * 300]
    birt.fit_many(dict.fromkeys(names, birt.IRT(data)), "ml", seed=1, folder=tmp_path / "fits")
    assert [path.parent for path in tmp_path.rglob("*.nc")] == [tmp_path / "fits"] * len(names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mle"}, "'ml'"),
        ({"draw": 5}, "'draws'"),
        ({"executor": 4}, "Executor"),
        ({"folder": __file__}, "file"),
    ],
)
def test_invalid_options_raise_model_error(data, options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.fit_many(build_models(data, "2PL"), **options)


def test_models_must_be_a_mapping_of_models(data):
    for models in ([birt.IRT(data)], {"a": data}):
        with pytest.raises(birt.ModelError, match="model"):
            birt.fit_many(models)


def test_none_selects_the_default_option(data):
    fits = birt.fit_many(build_models(data, "2PL"), "ml", chains=None, draws=10)
    assert fits["2PL"].n_draws == birt.IRT(data).fit("ml", draws=10).n_draws
