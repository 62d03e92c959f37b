"""Pairing sets of plausible values, and rejecting tables that are not such a set."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

from bayesirt import DataError, Survey, estimate


@pytest.fixture
def frame():
    rng = np.random.default_rng(3)
    reading = rng.normal(size=(900, 1)) + 0.4 * rng.normal(size=(900, 10))
    science = 0.5 * reading + rng.normal(size=(900, 1)) + 0.3 * rng.normal(size=(900, 10))
    names = [f"PV{index}{domain}" for domain in ("READ", "SCIE") for index in range(1, 11)]
    table = pd.DataFrame(np.hstack([reading, science]), columns=names)
    return table.assign(sex=rng.choice(["f", "m"], 900), weight=rng.uniform(1, 3, 900))


def test_paired_regression_equals_rubins_rules_over_the_pairs(frame):
    options = {"statistic": "regression", "survey": Survey(weight="weight")}
    table = estimate(frame, "PV*SCIE", on=["PV*READ", "sex"], **options)
    assert table.index.tolist() == ["intercept", "PV*READ", "sex[m]"] and table.attrs["n_values"] == 10
    pairs = [estimate(frame, f"PV{k}SCIE", on=[f"PV{k}READ", "sex"], **options) for k in range(1, 11)]
    estimates, errors = (np.array([pair[name] for pair in pairs]) for name in ("estimate", "se"))
    np.testing.assert_allclose(table["estimate"], estimates.mean(axis=0))
    np.testing.assert_allclose(
        table["se"] ** 2, (errors**2).mean(axis=0) + 1.1 * estimates.var(axis=0, ddof=1)
    )


def test_pairing_by_number_is_independent_of_order_and_container(frame):
    expected = estimate(frame, "PV*SCIE", "regression", on="PV*READ")
    shuffled = frame.sample(frac=1, axis=1, random_state=1)
    assert_frame_equal(estimate(shuffled, "PV*SCIE", "regression", on="PV*READ"), expected)
    science, reading = (
        xr.DataArray(frame.filter(like=domain), dims=("person", "pv"), name=f"PV*{domain}")
        for domain in ("SCIE", "READ")
    )
    assert_frame_equal(estimate(frame, science, "regression", on=reading), expected)
    assert_frame_equal(estimate(frame, science, "regression", on="PV*READ"), expected)


def test_timss_names_are_paired_but_numbered_covariates_are_not(frame):
    names = {
        f"PV{k}{old}": f"{new}0{k}"
        for old, new in [("READ", "BSMMAT"), ("SCIE", "BSSSCI")]
        for k in range(1, 6)
    }
    covariates = pd.DataFrame(np.random.default_rng(1).normal(size=(900, 5)), columns=range(1, 6))
    frame = frame.rename(columns=names).join(covariates.add_prefix("pc"))
    assert len(estimate(frame, "BSSSCI*", "regression", on="BSMMAT*")) == 2
    assert len(estimate(frame, "BSSSCI*", "regression", on="pc*")) == 6


def test_sets_of_different_sizes_raise(frame):
    with pytest.raises(DataError, match="has 10 plausible values, but the sets in `on` have 5"):
        estimate(frame, "PV*SCIE", "regression", on="PV[1-5]READ")


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        (["PV1READ", "PV1SCIE"], "names"),
        ("PV*", "names"),
        (["PV1READ", "weight"], "means"),
        (["PV1READ", "half"], "SDs"),
    ],
)
def test_columns_of_different_variables_raise(frame, columns, reason):
    with pytest.raises(DataError, match=f"not plausible values of one variable: their {reason}"):
        estimate(frame.assign(half=frame["PV2READ"] / 2), columns)


def test_value_set_is_accepted_in_small_samples(frame):
    for size in (3, 10, 40):
        assert estimate(frame.head(size), "PV*READ").attrs["n_values"] == 10
