"""A survey on `Responses`: reading, subsets and stacked occasions."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx

from bayesirt import datasets
from bayesirt.data import Responses, read_responses
from bayesirt.errors import DataError
from bayesirt.survey import Survey, estimate

FAY = Survey("weight", "fay_*", 0.5)
PAIRED = {"weight": "weight", "cluster": "psu", "stratum": "stratum"}
SURVEYS = [FAY, Survey(**PAIRED), Survey(**PAIRED, fay=0.5), Survey(**PAIRED, method="bootstrap")]


def round_trip_survey(data):
    """Return `data` after a JSON round trip of its survey."""
    survey = Survey.from_dict(json.loads(json.dumps(data.survey.to_dict())))
    return Responses(data.cells, data.persons[[*data.design.columns, "value"]], data.items, survey=survey)


def test_survey_columns_are_retained_and_excluded_from_items(frame, tmp_path):
    survey = Survey("weight", cluster="psu")
    wide = frame[["weight", "item1", "psu", "item2", "site"]].reset_index()
    long = wide.melt(["person", "weight", "psu", "site"], var_name="item", value_name="score")
    wide.to_csv(tmp_path / "wide.csv", index=False)
    long.to_csv(tmp_path / "long.csv", index=False)
    options = {"person": "person", "keep": "site", "survey": survey}
    for data in (
        Responses.from_wide(wide, **options),
        Responses.from_wide(wide, "[wpi]*", **options),
        Responses.from_long(long, **options),
        read_responses(tmp_path / "wide.csv", **options),
        read_responses(tmp_path / "long.csv", item="item", score="score", **options),
    ):
        assert data.item_ids.tolist() == ["item1", "item2"]
        assert data.persons.columns.tolist() == ["site", "weight", "psu"]
        assert_allclose(data.design.weight, frame["weight"])
    with pytest.raises(DataError, match="`survey=` too"):
        Responses.from_wide(wide, ["item1", "psu"], survey=survey)
    with pytest.raises(DataError, match=r"'weight' .* cannot vary within a person, but does for 1, 2"):
        Responses.from_long(long.assign(weight=long.index), survey=survey)
    with pytest.raises(DataError, match="negative"):
        Responses.from_wide(wide.assign(weight=-1), "item*", survey=survey)


def test_transformations_preserve_survey(frame):
    data = Responses.from_wide(frame, "item*", survey=FAY)
    for transformed in (data.dichotomise(), data.drop(items="item1"), data.common_items("site")):
        assert transformed.design is data.design
    assert pickle.loads(pickle.dumps(data)).survey == FAY
    assert data.with_survey(None).design is None
    with pytest.raises(DataError, match="takes a Survey"):
        data.with_survey("weight")


@pytest.mark.parametrize("survey", [*SURVEYS, Survey("weight", stratum="stratum")], ids=repr)
def test_subset_equals_domain_estimate(frame, survey):
    # Strata lose one cluster, both, or all but one person.
    in_domain = ~frame["psu"].isin([1, 4, 5, 6, 7, 8]) | (frame.index == frame.index[frame["psu"] == 7][0])
    data = Responses.from_wide(frame, "item*", survey=survey)
    subset = data.drop(persons=frame["psu"] == 1).select(persons=frame.index[in_domain][::-1])
    for candidate in (subset, round_trip_survey(subset)):
        assert_allclose(estimate(candidate, "value"), estimate(data, "value", where=in_domain))
        expected = data.design.total_covariance(frame[["value"]].mul(in_domain, axis=0))
        assert_allclose(candidate.design.total_covariance(candidate.persons[["value"]]), expected)


def test_subset_survey_rejects_unknown_clusters(frame):
    subset = Responses.from_wide(frame, "item*", survey=Survey(**PAIRED)).split("site")["west"]
    with pytest.raises(DataError, match="outside the sample"):
        subset.survey.design(frame.assign(psu=frame["psu"] + 1))


@pytest.mark.parametrize("survey", [*SURVEYS, Survey("weight"), Survey()], ids=repr)
def test_occasions_are_independent_samples(frame, survey):
    first = Responses.from_wide(frame, "item*", survey=survey).select(persons=frame["psu"] > 1)
    # A different method, a glob that also matches the first occasion's columns, and no cluster column.
    second_frame = frame.filter(regex="item|jk2|site|weight").assign(value=frame["pv1"] / 100)
    second = Responses.from_wide(second_frame, "item*", survey=Survey("weight", "jk*", scale=1))
    stacked = Responses.concat({2015: first, 2018: second}, "year")
    separate_estimates = pd.concat([estimate(first, "value"), estimate(second, "value")])
    for data in (stacked, round_trip_survey(stacked)):
        assert_allclose(estimate(data, "value", by="year"), separate_estimates)
        change = estimate(data, "value", by="year", against=2015)
        assert change["se"].item() == approx(np.hypot(*separate_estimates["se"]))
    assert not set(stacked.design.unit[: first.n_persons]) & set(stacked.design.unit[first.n_persons :])
    assert_allclose(estimate(stacked.split("year")[2018], "value"), separate_estimates[1:])
    west = stacked.split("site")["west"]
    assert_allclose(estimate(west, "value", by="year")[:1], estimate(first.split("site")["west"], "value"))


def test_equal_cluster_labels_stay_distinct_across_occasions(frame):
    data = Responses.from_wide(frame, "item*", survey=Survey(**PAIRED))
    two_waves = Responses.concat({"a": data, "b": data}, "wave")
    two_studies = Responses.concat({1: two_waves, 2: two_waves}, "study")
    change = estimate(two_studies, "value", by=["study", "wave"], against="1/a")
    assert_allclose(change["se"], 2**0.5 * estimate(data, "value")["se"].item())


def test_concat_rejects_incompatible_surveys(frame):
    data = Responses.from_wide(frame, "item*", survey=FAY)
    with pytest.raises(DataError, match="2 have none"):
        Responses.concat({1: data, 2: data.with_survey(None)}, "year")
    with pytest.raises(DataError, match="weight_scaling"):
        Responses.concat({1: data, 2: data.with_survey(Survey(weight_scaling="equal"))}, "year")


def test_with_persons(frame):
    data = Responses.from_wide(frame, "item*", keep="site", survey=Survey("weight")).drop(persons=[1])
    changed = data.with_persons(pd.DataFrame({"age": frame.index, "weight": 2}, frame.index)[::-1])
    assert changed.persons.columns.tolist() == ["site", "weight", "age"]
    assert changed.persons["age"].tolist() == data.person_ids.tolist()
    assert (changed.design.weight == 2).all()
    assert "age" not in data.persons
    with pytest.raises(DataError, match="no row for the persons 2\\."):
        data.with_persons(frame["value"].drop(2))
    with pytest.raises(DataError, match="negative"):
        data.with_persons(-frame["weight"])


def test_pisa_dataset_includes_survey():
    data = datasets.load("pisa")
    assert (data.design.n_replicates, data.design.df, data.design.clustered) == (80, 80, True)
    japan = data.split("country")["JPN"]
    assert pd.Series(japan.design.unit).groupby(japan.persons["school"].to_numpy()).nunique().max() == 1
