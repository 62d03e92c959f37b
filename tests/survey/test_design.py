import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from bayesirt.errors import DataError, FitWarning
from bayesirt.survey import Survey

PAIRED = {"weight": "weight", "cluster": "half", "stratum": "stratum"}
SURVEYS = [
    Survey("weight", "fay_*", 0.5),
    Survey("weight"),
    Survey("weight", stratum="site"),
    Survey("weight", cluster=["stratum", "half"]),
    Survey(**PAIRED, fay=0.3),
    Survey(**PAIRED, method="half-sample"),
    Survey(**PAIRED, method="bootstrap", n_replicates=20),
    Survey(**PAIRED, method="zones-once"),
]


def compute_reference_covariance(values, weight, stratum, cluster):
    """Σ_h n_h/(n_h − 1) Σ_j (t_hj − mean_h)(t_hj − mean_h)′, over the clusters' totals t."""
    totals = values.mul(weight, axis=0).groupby([stratum, cluster]).sum()
    return sum(len(part) * part.cov().to_numpy() for _, part in totals.groupby(level=0))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-9),
        ({"method": "half-sample"}, 1e-9),
        ({"fay": 0.5}, 1e-9),
        ({"method": "zones"}, 1e-9),
        ({"method": "zones-once"}, 1e-9),
        ({"method": "bootstrap", "n_replicates": 20_000}, 0.04),
    ],
)
def test_every_method_matches_reference_covariance_of_totals(frame, options, tolerance):
    values = frame[["pv1", "pv2"]]
    expected = compute_reference_covariance(values, frame["weight"], frame["stratum"], frame["half"])
    assert_allclose(
        Survey(**PAIRED, **options).design(frame).total_covariance(values), expected, rtol=tolerance
    )


@pytest.mark.parametrize(("method", "tolerance"), [("jackknife", 1e-9), ("bootstrap", 0.15)])
def test_strata_of_unequal_size(frame, method, tolerance):
    frame["region"] = np.digitize(frame["stratum"], [2, 6])
    design = Survey("weight", cluster="psu", stratum="region", method=method).design(frame)
    expected = compute_reference_covariance(frame[["pv1"]], frame["weight"], frame["region"], frame["psu"])
    assert_allclose(design.total_covariance(frame[["pv1"]]), expected, rtol=tolerance)
    assert design.df == 27


def test_persons_as_units_have_few_replicates_and_an_exact_covariance(frame):
    design = Survey("weight", stratum="site").design(frame)
    expected = compute_reference_covariance(
        frame[["pv1", "value"]], frame["weight"], frame["site"], frame.index
    )
    assert_allclose(design.total_covariance(frame[["pv1", "value"]]), expected)
    assert design.n_replicates < 110
    assert not design.clustered


@pytest.mark.parametrize("survey", SURVEYS, ids=repr)
def test_replicate_totals_match_replicate_weights(frame, survey):
    design, values, rows = survey.design(frame), frame[["item1", "value"]].to_numpy(), [300, 2, 2, 41]
    weights = design.replicate_weights()
    assert weights.min() >= 0
    assert_allclose(design.replicate_weights(rows), weights[rows])
    for matrix in (values, sparse.coo_array(values), sparse.csc_matrix(values)):
        assert_allclose(design.replicate_totals(matrix), weights.T @ values)
    covariance = design.covariance(design.weight @ values, weights.T @ values)
    assert_allclose(np.diag(covariance), design.coefficients @ ((weights.T - design.weight) @ values) ** 2)


@pytest.mark.parametrize("survey", SURVEYS, ids=repr)
def test_json_round_trip(frame, survey):
    for original in (survey, survey.prepare_for_subsets(frame)):
        restored = Survey.from_dict(json.loads(json.dumps(original.to_dict())))
        assert (restored, hash(restored), restored.roster) == (original, hash(original), original.roster)


def test_bootstrap_depends_on_seed_and_not_row_order(frame):
    def build_weights(table, seed):
        return Survey(**PAIRED, method="bootstrap", seed=seed).design(table).replicate_weights()

    assert_allclose(build_weights(frame[::-1], 1)[::-1], build_weights(frame, 1))
    assert not np.allclose(build_weights(frame, 1), build_weights(frame, 2))


def test_clusters_are_inferred_after_non_response_adjustment(frame):
    rng = np.random.default_rng(0)
    for prefix, options in {"fay_": {"fay": 0.5}, "jk2_": {"scale": 1}}.items():
        columns = frame.filter(like=prefix).columns
        frame[columns] *= rng.uniform(0.92, 1.08, (len(frame), len(columns)))
        design = Survey("weight", columns, **options).design(frame)
        assert design.unit.tolist() == frame["psu"].factorize()[0].tolist()
    assert Survey("weight", "fay_*", 0.5, cluster="site").design(frame).unit.max() == 2


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [("total", [0.4, 0.8, 1.2, 1.6]), ("group", [0.5, 1, 1.5, 1]), ("equal", [1 / 3, 2 / 3, 1, 2])],
)
def test_scaled_weight(scaling, expected):
    design = Survey("w", weight_scaling=scaling).design(pd.DataFrame({"w": [1000, 2000, 3000, 4000]}))
    assert_allclose(design.scaled_weight(np.array([0, 0, 0, 2])), expected)
    assert_allclose(design.scaled_weight(), [0.4, 0.8, 1.2, 1.6])


@pytest.mark.parametrize("options", [{}, {"stratum": "stratum", "fay": 0.5}])
def test_memory_scales_with_cluster_count(options):
    person = np.arange(50_000)
    table = pd.DataFrame({"school": person // 10, "stratum": person // 20})
    tracemalloc.start()
    totals = Survey(cluster="school", **options).design(table).replicate_totals(np.ones((len(table), 1)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(totals, len(table))
    assert peak_bytes < 100e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": np.ones(3)}, "contains no data"),
        ({"weight": "w", "replicates": "r*"}, "Specify the method of the `replicates`"),
        ({"replicates": "r*", "fay": 0.5}, "require the full-sample `weight`"),
        ({"weight": "w", "replicates": "r*", "fay": 1}, "below 1"),
        ({"weight": "w", "replicates": "r*", "scale": -1}, "positive"),
        (
            {"weight": "w", "replicates": "r*", "scale": 1, "fay": 0.5},
            "requires `replicates`, and is incompatible with `fay`",
        ),
        ({"method": "jacknife"}, "Did you mean 'jackknife'"),
        ({"method": "fay"}, "needs its factor"),
        ({"method": "bootstrap", "fay": 0.5}, "is incompatible with the method"),
        ({"cluster": "c", "fay": 0.5}, "needs `stratum`"),
        ({"weight_scaling": "groups"}, "Did you mean 'group'"),
        ({"n_replicates": 50}, "bootstrap"),
    ],
)
def test_invalid_declarations_raise(options, message):
    with pytest.raises(DataError, match=message):
        Survey(**options)


def make_value_replacer(column, value):
    return lambda frame: frame.assign(**{column: frame[column].astype(object).mask(frame.index == 7, value)})


def shuffle_replicates(frame):
    return frame.assign(**frame.filter(like="fay_").sample(frac=1, random_state=0).set_axis(frame.index))


FAY = Survey("weight", "fay_*", 0.5)


@pytest.mark.parametrize(
    ("survey", "corrupt_frame", "message"),
    [
        (FAY, make_value_replacer("weight", -9), "'weight' is negative for the persons 7"),
        (FAY, make_value_replacer("weight", None), "'weight' is missing or infinite for the persons 7"),
        (FAY, make_value_replacer("weight", "heavy"), "must be numeric, but contains 'heavy'"),
        (FAY, make_value_replacer("weight", 0), "persons 7 have replicate weights but a weight of 0"),
        (FAY, make_value_replacer("fay_3", np.nan), "'fay_3' is missing"),
        (FAY, lambda f: f.assign(weight=0), "all 0"),
        (FAY, lambda f: f.assign(fay_2=0), "'fay_2' are all 0"),
        (FAY, lambda f: f.assign(weight=f["weight"] * 10), "do not match"),
        (FAY, shuffle_replicates, "do not match"),
        (FAY, lambda f: f.assign(**dict.fromkeys(f.filter(like="fay_"), f["weight"])), "all the same"),
        (Survey("weight", "fay_1", 0.5), None, "one column"),
        (Survey("weight", "fay_*", scale=[1, 2]), None, "2 values for 16"),
        (Survey("weight", "jkn_*", method="jackknife"), None, "Pass `scale=`"),
        (Survey("wieght"), None, "Did you mean 'weight'"),
        (Survey("pv*"), None, "one column"),
        (Survey(**PAIRED), make_value_replacer("half", None), "'half' has no value for the persons 7"),
        (Survey(**PAIRED), lambda f: f[f["psu"] != 3], "strata '2' .* one cluster.*Merge"),
        (Survey(cluster="psu"), lambda f: f[f["psu"] == 3], "one cluster"),
        (Survey(cluster="site", stratum="half", fay=0.5), None, "needs two clusters"),
        (Survey(cluster="psu", stratum="stratum", method="zones"), None, "0 or 1"),
    ],
)
def test_invalid_columns_raise(frame, survey, corrupt_frame, message):
    with pytest.raises(DataError, match=message):
        survey.design(corrupt_frame(frame) if corrupt_frame else frame)


def test_incorrect_fay_factor_warns(frame):
    with pytest.warns(FitWarning, match="about 2 times"):
        Survey("weight", "brr_*", 0.5).design(frame)


def test_certainty_strata_add_no_degrees_of_freedom(frame):
    is_certainty_stratum = frame["stratum"] > 5
    for name in frame.filter(like="jk2_"):
        frame[name] = frame[name].mask(is_certainty_stratum, frame["weight"])
    assert Survey("weight", "jk2_*", scale=1).design(frame).df == 5
