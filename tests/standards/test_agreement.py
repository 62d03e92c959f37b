"""Agreement. The CSV files hold Tables 3 to 5 of Feseker, Gnambs & Artelt (2021), PLOS ONE, as printed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesirt as birt


def read_published_table(name):
    return pd.read_csv(Path(__file__).with_name(f"feseker2021_{name}.csv"), index_col="sample")


def build_classifications(*cells):
    return np.repeat([True, True, False, False], cells), np.repeat([True, False, True, False], cells)


@pytest.mark.parametrize("sample", ["student", "adult1", "adult2"])
def test_table_5_follows_from_table_4(sample):
    cells, expected = (
        read_published_table("contingency").loc[sample],
        read_published_table("agreement").loc[sample],
    )
    actual = birt.agreement(*build_classifications(*cells.iloc[:4]), ci_prob=0.95)
    assert actual[["both_low", "low_only", "reference_only", "neither_low", "n"]].tolist() == cells.tolist()
    # The paper prints .93 for .9248.
    assert actual["kappa"] == pytest.approx(expected["kappa"], abs=0.006)
    assert actual["kappa_sd"] == pytest.approx(expected["kappa_se"], abs=0.0005)
    assert actual["kappa_lower"] == pytest.approx(expected["kappa_ci_low"], abs=0.005)
    assert actual["kappa_upper"] == pytest.approx(expected["kappa_ci_high"], abs=0.005)
    assert actual["kappa_p"] < expected["kappa_p_upper_bound"]
    for name in ("sensitivity", "specificity", "dis_low", "dis_lit"):
        assert 100 * actual[name] == pytest.approx(expected[f"{name}_pct"], abs=0.005)
    assert actual["mcnemar"] == pytest.approx(
        expected["mcnemar_chi2"], abs=0.5 if sample != "adult2" else 0.001
    )
    assert actual["mcnemar_p"] == pytest.approx(expected["mcnemar_p"], abs=0.001)
    shares = read_published_table("low_literacy_percent").loc[sample]
    np.testing.assert_allclose(100 * actual[["reference_share", "low_share"]], shares, atol=0.005)
    assert actual.attrs["strength"] == ("substantial" if sample == "adult1" else "almost perfect")


def test_mcnemar_without_the_correction():
    assert birt.agreement(*build_classifications(5, 9, 3, 20), correction=False)["mcnemar"] == pytest.approx(
        3
    )


def test_multiple_weight_columns_raise():
    with pytest.raises(birt.DataError, match="one column, not 2"):
        birt.agreement(*build_classifications(1, 1, 1, 1), weights=np.ones((4, 2)))


def test_empty_cells_have_defined_values():
    perfect = birt.agreement(*build_classifications(10, 0, 0, 30))
    assert perfect[["kappa", "sensitivity", "mcnemar", "mcnemar_p"]].tolist() == [1, 1, 0, 1]
    assert 0.7 < perfect["sensitivity_lower"] < 0.95 and perfect.attrs["strength"] == "perfect"
    one_sided = birt.agreement(*build_classifications(0, 4, 0, 30))
    assert np.isnan(one_sided["sensitivity"]) and one_sided["kappa"] == pytest.approx(0, abs=1e-12)
    none_low = birt.agreement(*build_classifications(0, 0, 0, 30))
    assert (
        np.isnan(none_low["kappa"])
        and none_low["specificity"] == 1
        and none_low.attrs["strength"] == "undefined"
    )


def test_persons_are_matched_by_id_and_missing_values_excluded():
    low, reference = (pd.Series(x, [f"p{k}" for k in range(40)]) for x in build_classifications(8, 3, 2, 27))
    pd.testing.assert_series_equal(birt.agreement(low, reference[::-1]), birt.agreement(low, reference))
    with_missing = birt.agreement(low, reference.astype("boolean").mask(reference.index == "p0"))
    assert (with_missing["both_low"], with_missing.attrs["n_left_out"]) == (7, 1)


def test_weights_equal_duplicated_rows():
    low, reference = build_classifications(8, 3, 2, 27)
    weighted = birt.agreement(low, reference, weights=1000 * (1 + low))
    names = ["kappa", "sensitivity", "specificity", "low_share"]
    np.testing.assert_allclose(weighted[names], birt.agreement(*build_classifications(16, 6, 2, 27))[names])


def test_draws_add_between_imputation_variance():
    rng = np.random.default_rng(1)
    probability = rng.beta(0.3, 1, (500, 1))
    low, reference = (
        xr.DataArray(rng.random((500, 60)) < probability, dims=("person", "pv")) for _ in range(2)
    )
    low, reference = (x.assign_coords(person=np.arange(500)) for x in (low, reference))
    per_draw = pd.DataFrame([birt.agreement(low[:, k], reference[:, k]) for k in range(60)])
    pooled = birt.agreement(low, reference.T)
    for name in ("kappa", "sensitivity", "dis_low"):
        assert pooled[name] == pytest.approx(per_draw[name].mean())
        total = np.mean(per_draw[f"{name}_sd"] ** 2) + (1 + 1 / 60) * per_draw[name].var()
        assert pooled[f"{name}_sd"] ** 2 == pytest.approx(total)
    np.testing.assert_allclose(birt.agreement(low[:, [0, 0]], reference[:, 0]), per_draw.iloc[0])


@pytest.mark.parametrize(
    ("low", "reference", "message"),
    [
        (pd.Series([True, False], ["a", "b"]), pd.Series([True, False], ["a", "c"]), "only one has 'b', 'c'"),
        ([True, False], [True], "different persons"),
        ([1, 2, 3], [True, False, True], "True or False for each person, not 2, 3"),
        ([0.2, 0.9], [True, False], "True or False"),
        (np.ones((2, 3), bool), np.ones((2, 4), bool), "equally many"),
        ([None], [True], "No person has both"),
        (True, False, "a value for each person"),
    ],
)
def test_invalid_arguments_raise(low, reference, message):
    with pytest.raises(birt.DataError, match=message):
        birt.agreement(low, reference)
