"""Files that release 0.1.0 wrote give the tables that it computed from them."""

import json

import numpy as np
import pytest
from scipy import stats

import bayesirt as birt
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from tests.saved.fixtures import DIRECTORY, EXPECTED_TABLES_PATH, PROBIT, compute_tables

EXPECTED = json.loads(EXPECTED_TABLES_PATH.read_text(encoding="utf-8"))


def assert_expected_description(fit, released):
    """Release 0.1.0 printed "held" for "fixed", and arranged the equations of `Crossed` differently.

    It also printed the priors of ML fits, which are now in the model's description only.
    """
    actual, expected = repr(fit).splitlines(), released.replace(" held", " fixed").splitlines()
    if fit.method in ("ml", "jml"):
        actual[2:] = repr(fit.model).splitlines()[1:]
    if isinstance(fit.model, birt.Crossed):
        assert actual[:2] == expected[:2]
        assert {line for line in expected if line.startswith("  ")} <= set(actual)
    else:
        assert actual == expected


def assert_expected_tables(fit, expected):
    assert_expected_description(fit, expected["repr"])
    tables = compute_tables(fit)
    for name, table in expected["tables"].items():
        assert json.loads(json.dumps(tables[name].index.tolist())) == table["index"], name
        actual = tables[name][table["columns"]].to_numpy(float)
        # Release 0.1.0 scored correlated abilities on a lattice, which importance sampling has replaced.
        is_sampled = name == "dimension_scores" and isinstance(fit.quadrature, ExpectationPropagation)
        tolerance = 2e-4 if is_sampled else 1e-6
        np.testing.assert_allclose(actual, np.array(table["data"], float), atol=tolerance, err_msg=name)


@pytest.mark.parametrize("file_name", EXPECTED)
def test_file_gives_the_released_tables_also_after_saving_again(file_name, tmp_path):
    fit = birt.load(DIRECTORY / file_name, PROBIT)
    assert_expected_tables(fit, EXPECTED[file_name])
    fit.save(tmp_path / "fit.nc")
    assert_expected_tables(birt.load(tmp_path / "fit.nc", PROBIT), EXPECTED[file_name])


def test_fit_keeps_the_priors_of_its_release():
    fit = birt.load(DIRECTORY / "calibration_format_1.nc")
    tree = fit.idata_with("log_prior")
    np.testing.assert_allclose(
        tree["log_prior"]["slope"], stats.norm.logpdf(tree["posterior"]["slope"], 1, 1.5)
    )
    assert not fit.model.hyperpriors.variables


@pytest.mark.parametrize("name", ["anchored", "bifactor", "priors_and_fixed", "subset_survey"])
def test_a_stored_format_2_copy_gives_the_same_tables(name):
    assert_expected_tables(birt.load(DIRECTORY / f"{name}_format_2.nc"), EXPECTED[f"{name}_format_1.nc"])
