"""Correlations, variance shares, functions, lists of statistics, dimensions and link errors."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from pytest import approx
from scipy import stats

from bayesirt import DataError, ModelError, Responses, Survey, datasets, estimate
from bayesirt.survey import replicates, variance_share
from tests.survey.test_against_r import SUPPLIED_REPLICATE_OPTIONS

FAY = Survey("weight", "fay_*", 0.5)
DIMENSIONS = {"math": "pv?", "reading": "PV*OTHER"}


def compute_skewness(values, weights):
    centred = values - np.average(values, weights=weights)
    return np.average(centred**3, weights=weights) / np.average(centred**2, weights=weights) ** 1.5


def compute_mean(values, weights):
    return values @ weights / weights.sum()


@pytest.fixture
def frame(frame):
    """The stored sample, with the columns that reference/statistics.R derives."""
    others = {
        f"PV{k}OTHER": frame[f"pv{k}"] / 200 + frame["value"] + np.sin(k * frame.index) for k in range(1, 6)
    }
    return frame.assign(**others, room=frame.index % 7, parity=np.where(frame.index % 2, "B", "A"))


@pytest.fixture(scope="session")
def r_statistics(reference_directory):
    return json.loads((reference_directory / "statistics.json").read_text())["methods"]


@pytest.fixture
def joint_values(frame):
    """Values of two dimensions, whose residuals in "reading" depend on `parity`."""
    residuals = np.random.default_rng(1).normal(size=(2, len(frame), 2))
    residuals[0, :, 1] += np.where(frame["parity"] == "A", 0.8, -0.8)
    coords = {
        "person": frame.index,
        "pv": range(1, 6),
        "dimension": list(DIMENSIONS),
        "location_residual": (("person", "dimension"), residuals[0]),
        "draw_id": ("dimension", [7, 7]),
        "spread_residual": (("dimension", "person"), residuals[1].T),
    }
    attrs = {"conditioned_on": json.dumps(["site"]), "n_persons": len(frame), "clustered": 1}
    array = np.stack([frame.filter(regex=r"^pv\d"), frame.filter(like="OTHER")], axis=-1)
    return xr.DataArray(array, coords, ("person", "pv", "dimension"), "ability", attrs)


@pytest.mark.parametrize("method", SUPPLIED_REPLICATE_OPTIONS)
def test_statistics_match_r_survey(frame, r_statistics, method):
    survey = Survey("weight", f"{method}_*", **SUPPLIED_REPLICATE_OPTIONS[method])
    for key, values, statistic, options in [
        ("correlation", DIMENSIONS, "correlation", {}),
        ("correlation", "pv?", "correlation", {"on": "PV*OTHER"}),
        ("correlation_with_column", "pv?", "correlation", {"on": "value"}),
        ("correlation_with_column", "value", "correlation", {"on": "pv?"}),
        ("variance_share", "pv?", "variance_share", {"cluster": "psu"}),
        ("variance_share_crossed", "pv?", "variance_share", {"cluster": "room"}),
        ("icc", "pv?", "icc", {"cluster": "psu"}),
        ("skewness", "pv?", compute_skewness, {}),
        ("paired_regression", "pv?", "regression", {"on": "PV*OTHER"}),
    ]:
        table, expected = (
            estimate(frame, values, statistic, survey=survey, **options),
            r_statistics[method][key],
        )
        assert_allclose(table[list(expected)].T, list(expected.values()), rtol=1e-8, err_msg=key)


@pytest.mark.parametrize("method", SUPPLIED_REPLICATE_OPTIONS)
def test_country_difference_matches_separate_r_analyses(frame, r_statistics, method):
    survey = Survey("weight", f"{method}_*", **SUPPLIED_REPLICATE_OPTIONS[method])
    row = estimate(frame.assign(CNT=frame["parity"]), "pv?", "mean", "CNT", survey, against="A").iloc[0]
    first, second = (pd.DataFrame(r_statistics[method][key]).iloc[0] for key in ("mean_a", "mean_b"))
    assert row["estimate"] == approx(second["estimate"] - first["estimate"], rel=1e-8)
    assert row["se"] == approx(np.hypot(first["se"], second["se"]), rel=1e-8)
    assert row["df"] == approx(row["se"] ** 4 / sum(part["se"] ** 4 / part["df"] for part in (first, second)))


def test_only_groups_from_different_countries_are_independent():
    data = datasets.load("pisa")
    persons = data.persons.assign(
        score=data.to_wide().mean(axis=1), odd=lambda table: table["booklet"] % 2
    ).assign(asian=lambda table: table["country"].isin(["JPN", "KOR"]))

    def compute_errors(by, reference, table=persons, **options):
        separate = estimate(table, "score", "mean", by, data.survey)["se"]
        difference = estimate(table, "score", "mean", by, data.survey, against=reference, **options)["se"]
        return difference, np.hypot(separate.drop(reference), separate[reference])

    assert_allclose(*compute_errors("country", "FIN"))
    assert_allclose(*compute_errors("asian", False))
    assert_allclose(
        *compute_errors("land", "FIN", persons.rename(columns={"country": "land"}), independent="land")
    )
    actual, independent = compute_errors(["country", "odd"], "DEU/0")
    paired, _ = compute_errors(["country", "odd"], "DEU/0", independent=False)
    assert_allclose(actual.drop("DEU/1"), independent.drop("DEU/1"))
    assert actual["DEU/1"] == paired["DEU/1"] < independent["DEU/1"]
    assert (paired / actual).drop("DEU/1").std() > 0.02
    regression = estimate(persons, "score", "regression", survey=data.survey, on="country")
    assert_allclose(regression["se"][1:], compute_errors("country", "AUT")[0])


def test_declared_clusters_take_precedence_over_a_country_column(frame):
    survey = Survey("weight", cluster="psu")
    actual = estimate(frame.assign(country=frame["parity"]), "pv?", "mean", "country", survey, against="A")
    assert_allclose(actual, estimate(frame, "pv?", "mean", "parity", survey, against="A"))


def test_cluster_labels_can_repeat_across_countries_and_strata(frame):
    expected = estimate(frame, "pv?", "variance_share", survey=FAY, cluster="psu")
    relabelled = frame.assign(
        country=frame["stratum"] % 2, school=2 * (frame["stratum"] // 2) + frame["half"]
    )
    assert_frame_equal(estimate(relabelled, "pv?", "variance_share", survey=FAY, cluster="school"), expected)
    survey = Survey("weight", cluster="half", stratum="stratum")
    by_half = estimate(frame, "pv?", "variance_share", survey=survey, cluster="half")
    assert by_half["estimate"].item() == approx(expected["estimate"].item())
    # A column that crosses the sampling units has the same meaning in every country.
    assert_frame_equal(
        *(
            estimate(table, "pv?", "variance_share", survey=FAY, cluster="site")
            for table in (frame, relabelled)
        )
    )


@pytest.mark.parametrize(
    "survey",
    [
        Survey(),
        Survey("weight", cluster="psu", stratum="stratum"),
        Survey("weight", cluster="psu", method="bootstrap", n_replicates=20),
    ],
    ids=repr,
)
def test_generated_replicates_in_chunks(frame, survey, monkeypatch):
    monkeypatch.setattr(replicates, "MAX_CHUNK_SIZE", 20_000)
    monkeypatch.setattr(variance_share, "MAX_CHUNK_SIZE", 100)
    room = frame["room"].to_numpy()

    def compute_share(values, weights):
        centred = values - compute_mean(values, weights)
        between = np.bincount(room, weights * centred) ** 2 / np.bincount(room, weights)
        return between.sum() / (weights @ centred**2)

    table = estimate(
        frame, "value", ["mean", "variance_share", compute_mean, compute_share], None, survey, cluster="room"
    )
    assert_allclose(table[["estimate", "se"]][:2], table[["estimate", "se"]][2:])


def test_function_in_stacked_samples_and_with_mutation(frame):
    def compute_mean_in_place(values, weights):
        weights /= weights.sum()
        values *= weights
        return values.sum()

    part = Responses.from_wide(frame, "item*", survey=FAY)
    data = Responses.concat({1: part, 2: part.select(persons=frame["room"] > 1)}, "year")
    tables = [estimate(data, "pv?", item, "year", against=1) for item in ("mean", compute_mean_in_place)]
    assert_allclose(*(table[["estimate", "se", "df"]] for table in tables))


def test_list_of_statistics_equals_separate_calls(frame):
    options = {"mean": {}, "shares": {"cuts": [0, 500]}, "p90": {}, "regression": {"on": "room"}}
    table = estimate(frame, DIMENSIONS, list(options), "site", FAY, cuts=[0, 500], on="room", against="west")
    assert table.index.names == ["site", "dimension", "statistic", "component"]
    for dimension, columns in DIMENSIONS.items():
        for name, option in options.items():
            expected = estimate(frame, columns, name, "site", FAY, against="west", **option)
            assert_allclose(table.xs((dimension, name), level=[1, 2]), expected)


def test_result_index(frame):
    def get_index(values, statistic, **options):
        index = estimate(frame, values, statistic, survey=FAY, **options).index
        return list(index.names), index.tolist()

    assert get_index(DIMENSIONS, "mean") == (["dimension"], ["math", "reading"])
    assert get_index(DIMENSIONS, "correlation") == (["dimension", "other_dimension"], [("math", "reading")])
    assert get_index("pv?", "correlation", on="value") == (["group"], ["all"])
    assert get_index("pv?", "correlation", on=["value", "parity"]) == (["term"], ["value", "parity[B]"])
    functions = [compute_mean, lambda x, w: compute_mean(x, w), lambda x, w: compute_mean(-x, w)]
    assert get_index("pv?", functions) == (["statistic"], ["compute_mean", "function_2", "function_3"])
    assert get_index("pv?", {"median": "p50", "levels": "shares"}, cuts=500) == (
        ["statistic", "band"],
        [("median", ""), ("levels", "below 500"), ("levels", "500 and above")],
    )


def test_joint_values_are_paired_by_index(frame, joint_values):
    for statistic in ("correlation", ["mean", "sd"]):
        expected = estimate(frame, DIMENSIONS, statistic, "site", FAY)
        assert_frame_equal(estimate(frame, joint_values[::-1].T, statistic, "site", FAY), expected)
    math, reading = (joint_values.sel(dimension=name) for name in DIMENSIONS)
    for statistic in ("correlation", "regression"):
        table = estimate(frame, math, statistic, survey=FAY, on=[reading.isel(pv=[3, 1, 0, 4, 2])])
        assert_allclose(table, estimate(frame, "pv?", statistic, survey=FAY, on="PV*OTHER"))
        assert table.index[-1] == "reading"
    table = estimate(frame, "value", "regression", survey=FAY, on=joint_values.drop_attrs())
    assert_allclose(table, estimate(frame, "value", "regression", survey=FAY, on=list(DIMENSIONS.values())))
    for other in (reading.drop_vars("draw_id"), reading.assign_attrs(conditioned_on="[]"), "PV*OTHER"):
        with pytest.raises(ModelError, match="drawn separately"):
            estimate(frame, {"math": math, "reading": other}, "correlation", survey=FAY)


def test_dimension_names_with_digits_are_separate_sets(frame):
    renamed = frame.rename(
        columns={
            old: new
            for k in range(1, 6)
            for old, new in [(f"pv{k}", f"PV{k}_F1"), (f"PV{k}OTHER", f"PV{k}_F2")]
        }
    )
    table = estimate(renamed, "value", "regression", survey=FAY, on=["PV*_F1", "PV*_F2"])
    assert table.index.tolist() == ["intercept", "PV*_F1", "PV*_F2"]


def test_conditioning_is_checked_by_dimension(frame, joint_values):
    is_even = frame["parity"] == "A"
    with pytest.raises(ModelError, match="in the dimension 'reading',"):
        estimate(frame, joint_values, survey=FAY, where=is_even)
    with pytest.raises(ModelError, match="differ in ability"):
        estimate(frame, joint_values.sel(dimension="reading"), survey=FAY, where=is_even)
    estimate(frame, joint_values.sel(dimension=["math"]), survey=FAY, where=is_even)
    estimate(frame, joint_values.drop_attrs(), survey=FAY, where=is_even)
    estimate(frame, joint_values, "variance_share", survey=FAY, cluster="psu")
    for options in ({"statistic": "icc", "cluster": "room"}, {"statistic": "correlation", "on": "room"}):
        with pytest.raises(ModelError, match="not conditioned on 'room'"):
            estimate(frame, joint_values, survey=FAY, **options)


def test_link_error(frame):
    plain = estimate(frame, "value", "mean", "site", FAY, ci_prob=0.95)
    linked = estimate(frame, "value", "mean", "site", FAY, ci_prob=0.95, link_error=0.2)
    assert_allclose(linked["se"], np.hypot(plain["se"], 0.2))
    unchanged = ["estimate", "se_sampling", "se_imputation", "deff"]
    assert_frame_equal(linked[unchanged], plain[unchanged])
    df = linked["se"] ** 4 / (plain["se"] ** 4 / plain["df"])
    assert_allclose(linked["estimate_upper"], stats.t.ppf(0.975, df, plain["estimate"], linked["se"]))
    by_statistic = estimate(
        frame, "pv?", ["mean", "shares"], cuts=500, link_error={"mean": 4, "shares": 0.01}
    )
    assert by_statistic["se_link"].tolist() == [4, 0.01, 0.01]
    by_dimension = estimate(frame, DIMENSIONS, link_error=pd.Series({"reading": 2, "math": 3, "science": 1}))
    assert by_dimension["se_link"].tolist() == [3, 2]


def test_simple_random_sample_has_no_design_effect():
    rng = np.random.default_rng(5)
    room = rng.integers(10, size=2000)
    table = pd.DataFrame({"room": room, "x": room / 4 + rng.normal(size=2000)})
    result = estimate(table, "x", ["correlation", "variance_share", "icc"], on="room", cluster="room")
    assert_allclose(result["deff"], 1, atol=0.04)


@pytest.mark.slow
def test_intervals_cover_in_cluster_samples():
    rng, school = np.random.default_rng(2), np.repeat(np.arange(150), 20)
    true_values, is_covered = np.array([0.6, 0.3 + 0.7 / 20, 0.3]), []
    for _ in range(1500):
        x, noise = 0.3**0.5 * rng.normal(size=(2, 150))[:, school] + 0.7**0.5 * rng.normal(size=(2, 3000))
        table = pd.DataFrame({"school": school, "x": x, "y": 0.6 * x + 0.8 * noise})
        table["weight"] = rng.uniform(1, 3, 150)[school]
        result = estimate(
            table,
            "x",
            ["correlation", "variance_share", "icc"],
            survey=Survey("weight", cluster="school"),
            on="y",
            cluster="school",
            ci_prob=0.95,
        )
        is_covered.append((result["estimate_lower"] < true_values) & (true_values < result["estimate_upper"]))
    print(coverage := np.mean(is_covered, axis=0))
    assert ((coverage >= 0.92) & (coverage <= 0.98)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistic": []}, "is empty"),
        ({"statistic": ["mean", 3]}, "Unknown statistic 3"),
        ({"statistic": lambda x, w: None}, "must return one number, but returned None"),
        ({"statistic": lambda x, w: "1.5"}, "must return one number, but returned '1.5'"),
        ({"statistic": lambda x, w: x * w}, "must return one number"),
        (
            {"statistic": lambda x, w: np.nan, "by": "site"},
            "group 'north': .* finite number, but returned nan",
        ),
        ({"statistic": lambda x: x.mean()}, "two arguments"),
        ({"statistic": np.average}, "is not the weights"),
        ({"statistic": lambda x, w: x.mean()}, "ignores its second argument"),
        ({"statistic": "correlation"}, "needs `on=`, or"),
        ({"statistic": "correlation", "on": "one"}, "values of 'one' are constant"),
        ({"statistic": "correlation", "values": {"a": "pv?", "b": "PV[12]OTHER"}}, "equally many"),
        ({"statistic": "variance_share"}, "needs `cluster=`"),
        ({"statistic": "variance_share", "cluster": "one"}, "into 1 clusters"),
        ({"statistic": "variance_share", "cluster": "row"}, "at least two persons"),
        ({"statistic": "icc", "cluster": "partial"}, "has no value"),
        ({"cluster": "psu"}, "`cluster=` requires"),
        ({"values": {}}, "at least one dimension"),
        ({"link_error": -1}, "at least 0"),
        ({"link_error": [1, 2]}, "at least 0"),
        ({"link_error": {"sd": 1}}, "a value for each statistic \\('mean'\\)"),
        ({"statistic": "shares", "cuts": 500, "link_error": 3.9}, "units of the statistic"),
        ({"statistic": ["mean", "shares"], "cuts": 500, "link_error": 0.04}, "units of the statistic"),
        ({"independent": True}, "not True"),
        ({"independent": "nation"}, "No column for `independent=`"),
    ],
)
def test_invalid_arguments_raise(frame, options, message):
    with pytest.raises(DataError, match=message):
        estimate(
            frame.assign(one=1, row=frame.index, partial=frame["room"].shift()),
            **{"values": "pv?", "survey": FAY} | options,
        )
