import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from arviz_base import rc_context
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from pytest import approx
from scipy import stats

from bayesirt.data import Responses
from bayesirt.errors import DataError, FitWarning, ModelError
from bayesirt.survey import Survey, estimate, rubin

FAY = Survey("weight", "fay_*", 0.5)
PV_COLUMNS = [f"pv{n}" for n in range(1, 6)]


def compute_reference_estimates(frame, statistic):
    """Estimates and errors from one call of `statistic(value, weight)` for each value and replicate."""
    weights = frame[["weight", *frame.filter(like="fay_")]].to_numpy().T
    table = np.array([[statistic(frame[pv].to_numpy(), w) for w in weights] for pv in PV_COLUMNS])
    sampling = ((table[:, 1:] - table[:, :1]) ** 2).sum(axis=1).mean(axis=0) / 4
    return np.c_[table[:, 0].mean(axis=0), np.sqrt(sampling + 1.2 * table[:, 0].var(axis=0, ddof=1))]


@pytest.mark.parametrize(
    ("name", "options", "statistic"),
    [
        ("mean", {}, lambda x, w: np.average(x, weights=w)),
        ("sd", {}, lambda x, w: np.cov(x, aweights=w, ddof=0) ** 0.5),
        ("p2.5", {}, lambda x, w: np.quantile(x, 0.025, weights=w, method="inverted_cdf")),
        ("p50", {}, lambda x, w: np.quantile(x, 0.5, weights=w, method="inverted_cdf")),
        ("shares", {"cuts": [400, 550]}, lambda x, w: np.bincount(np.digitize(x, [400, 550]), w) / w.sum()),
    ],
)
def test_groups_and_their_differences(frame, name, options, statistic):
    north, west = (frame["site"] == "north").to_numpy(), (frame["site"] == "west").to_numpy()
    table = estimate(frame, "pv*", name, "site", FAY, **options)
    assert_allclose(
        table.loc[["west"], ["estimate", "se"]], compute_reference_estimates(frame[west], statistic)
    )
    differences = estimate(frame, "pv*", name, "site", FAY, against="north", **options)
    expected = compute_reference_estimates(
        frame, lambda x, w: statistic(x, w * west) - statistic(x, w * north)
    )
    assert_allclose(differences.loc[["west"], ["estimate", "se"]], expected)
    assert differences.index.unique("site").tolist() == ["south", "west"]


def test_regression(frame):
    x = np.c_[np.ones(len(frame)), frame["value"], frame["site"] == "south", frame["site"] == "west"]
    table = estimate(frame, "pv*", "regression", survey=FAY, on=["value", "site"])
    assert table.index.tolist() == ["intercept", "value", "site[south]", "site[west]"]
    expected = compute_reference_estimates(frame, lambda y, w: np.linalg.solve(x.T * w @ x, x.T * w @ y))
    assert_allclose(table[["estimate", "se"]], expected)
    shifted = estimate(
        frame.assign(value=frame["value"] + 1e6), "pv*", "regression", None, FAY, on=["value", "site"]
    )
    assert_allclose(shifted["se"][1:], expected[1:, 1], rtol=1e-6)


def test_interval_without_survey_equals_t_interval(frame):
    with rc_context({"stats.ci_prob": 0.8}):
        table = estimate(frame, "value")
    expected = stats.ttest_1samp(frame["value"], 0).confidence_interval(0.8)
    assert table[["estimate_lower", "estimate_upper", "deff", "df"]].iloc[0].tolist() == approx(
        [*expected, 1, 331]
    )
    assert (table.attrs["weighted"], table.attrs["ci_prob"]) == (False, 0.8)
    assert (
        estimate(frame, "value", survey=FAY, ci_prob=0.5).attrs.items()
        >= {"weighted": True, "ci_prob": 0.5}.items()
    )


@pytest.mark.parametrize(
    ("name", "options"), [("sd", {}), ("p25", {}), ("shares", {"cuts": 0}), ("regression", {"on": "pv1"})]
)
def test_a_simple_random_sample_has_no_design_effect(frame, name, options):
    assert_allclose(estimate(frame, "value", name, **options)["deff"], 1, atol=0.04)


def test_estimates_are_invariant_to_weight_scale(frame):
    survey = Survey("weight", cluster="psu")
    tables = [
        estimate(frame.assign(weight=frame["weight"] * c), "pv*", "p10", "site", survey) for c in (1, 1e-9)
    ]
    assert_frame_equal(*tables)


def test_zero_weight_persons_are_excluded(frame):
    survey, is_included = Survey("weight", cluster="psu"), frame["site"] != "west"
    zeroed = frame.assign(weight=frame["weight"] * is_included, value=frame["value"].where(is_included))
    assert_frame_equal(
        estimate(zeroed, "value", "p10", "site", survey),
        estimate(frame, "value", "p10", "site", survey, where=is_included),
    )


def test_shares_of_classes(frame):
    labels = frame[PV_COLUMNS].map(lambda value: "low" if value < 450 else "high")
    table = estimate(frame, labels, "shares", survey=FAY)
    assert table.index.tolist() == ["high", "low"]
    assert_allclose(table[::-1], estimate(frame, "pv*", "shares", survey=FAY, cuts=450))
    on_cut = estimate(frame, "item1", "shares", cuts=1)["estimate"]
    assert on_cut["1 and above"] == approx(frame["item1"].mean())


def test_rubin_accepts_covariances_or_variances():
    estimates, sampling = np.array([[1.0, 0], [2, 4], [3, 2]]), np.tile([[2.0, 1], [1, 3]], (3, 1, 1))
    pooled = rubin(estimates, sampling)
    assert_allclose(pooled.total, sampling[0] + 4 / 3 * np.cov(estimates.T))
    assert pooled.df[0] == approx(2 * (1 + 2 / (4 / 3)) ** 2)
    assert_allclose(rubin(estimates, sampling[:, [0, 1], [0, 1]]).total, np.diag(pooled.total))


@pytest.fixture
def plausible_values(frame):
    attrs = {"conditioned_on": json.dumps(["site"]), "source": "plausible_values"}
    return xr.DataArray(frame[PV_COLUMNS].to_numpy(), {"person": frame.index}, ("person", "pv"), attrs=attrs)


def test_draws_are_matched_to_persons_by_id(frame, plausible_values):
    data = Responses.from_wide(frame, "item*", survey=FAY)
    expected = estimate(frame, "pv*", "mean", "site", FAY)
    assert_frame_equal(estimate(data, plausible_values[::-1].T, "mean", by="site"), expected)
    assert_allclose(estimate(data.split("site")["west"], plausible_values), expected.loc[["west"]])
    with pytest.raises(DataError, match="no values for the persons 1;"):
        estimate(data, plausible_values[1:])


@pytest.mark.parametrize("options", [{"by": "half"}, {"statistic": "regression", "on": ["site", "half"]}])
def test_unconditioned_columns_raise(frame, plausible_values, options):
    with pytest.raises(ModelError) as exception_info:
        estimate(frame, 500 + 100 * plausible_values, **options)
    assert "birt.plausible_values(fit, 5, condition_on=['site', 'half'])" in str(exception_info.value)


@pytest.mark.parametrize("statistic", ["mean", "p50"])
@pytest.mark.parametrize("survey", [FAY, Survey(cluster="psu")], ids=repr)
def test_single_cluster_group_has_nan_standard_error(frame, survey, statistic):
    with pytest.warns(FitWarning, match="no standard error for True"):
        table = estimate(frame.assign(first=frame["psu"] == 1), "pv*", statistic, "first", survey)
    assert table["se"].isna().tolist() == [False, True]
    assert table["estimate"].notna().all()


@pytest.mark.parametrize("statistic", ["mean", "p50"])
def test_replicates_without_group_members_are_excluded(frame, statistic):
    survey = Survey("weight", "brr_*", 0)
    with pytest.warns(FitWarning, match="True are doubtful"):
        table = estimate(frame.assign(few=frame["psu"].isin([1, 3])), "value", statistic, "few", survey)
    assert (table["se"] > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistic": "median"}, "'p50'"),
        ({"statistic": "p100"}, "below 100"),
        ({"statistic": "shares"}, "needs `cuts=`"),
        ({"statistic": "shares", "cuts": [2, 1]}, "increasing"),
        ({"cuts": [1]}, "`cuts=` requires the statistic"),
        ({"statistic": "regression"}, "require each other"),
        ({"statistic": "regression", "on": "one"}, "'one' is constant"),
        (
            {"statistic": "regression", "on": ["value", "half", "twice"]},
            "'twice' is collinear with 'value'\\.",
        ),
        (
            {"statistic": "regression", "on": "partial"},
            "'partial' is missing or infinite for the persons 1\\.",
        ),
        (
            {"statistic": "regression", "on": "half", "by": "half"},
            "group 0: The regressor 'half' is constant",
        ),
        ({"values": "partial"}, "`where=`"),
        ({"values": "site"}, "must be numeric"),
        ({"values": np.zeros((332, 2))}, "without person ids"),
        ({"by": "partial"}, "has no value"),
        ({"by": "site", "against": "North"}, "Did you mean 'north'"),
        ({"against": "north"}, "needs `by=`"),
        ({"where": "site"}, "True or False"),
        ({"ci_prob": 95}, "between 0 and 1"),
        ({"survey": "weight"}, "takes a Survey"),
    ],
)
def test_invalid_arguments_raise(frame, options, message):
    frame = frame.assign(one=1, twice=2 * frame["value"], partial=frame["value"].shift())
    with pytest.raises(DataError, match=message):
        estimate(frame, **{"values": "pv*"} | options)


def test_rows_follow_categorical_order(frame):
    frame["site"] = pd.Categorical(frame["site"], ["west", "unused", "north", "south"])
    shares = estimate(frame, "pv*", "shares", "site", cuts=[90, 500])["estimate"].unstack()
    assert shares.index.tolist() == ["west", "north", "south"]
    assert shares.columns.tolist() == ["below 90", "90 to 500", "500 and above"]
