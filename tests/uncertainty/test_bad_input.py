import numpy as np
import pytest

import bayesirt as birt
from tests.support import create_responses
from tests.uncertainty.simulation import run_study, simulate_assessment


@pytest.fixture(scope="module")
def data():
    return simulate_assessment(1, 100, n_items=8, schools=5)


@pytest.fixture
def frame(data):
    return data.to_wide().astype(float).join(data.persons)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": []}, "empty"),
        ({"families": ["2pl", "2PL"]}, "2PL"),
        ({"families": ["5PL"]}, "5PL"),
        ({"method": "mle"}, "'ml'"),
        ({"calibration_size": 0.5}, "calibration_size"),
        ({"n_values": 1}, "n_values"),
        ({"replication": "refits"}, "'refit'"),
        ({"calibration": "group"}, "'groups'"),
        ({"fixed": {"guessing": 0}}, "guessing"),
        ({"priors": {"slop": birt.Prior("Normal")}}, "'slope'"),
        ({"priors": birt.Prior("Normal")}, "mapping"),
        ({"draw": 10}, "'draws'"),
        ({"method": "nuts", "draws": 10, "chains": 1}, "only 10 draws"),
    ],
)
def test_invalid_settings_raise(data, options, message):
    with pytest.raises(birt.ModelError, match=message):
        run_study(data, **options)


def test_invalid_result_arguments_raise(data):
    study = run_study(data)
    for statistic in ("median", "p100", None):
        with pytest.raises(birt.DataError, match="Unknown statistic"):
            study.by_model(statistic)
    with pytest.raises(birt.ModelError, match="no weight for '2PL'"):
        study.uncertainty("mean", {"1PL": 1})
    with pytest.raises(birt.ModelError, match="'3PL', not a model"):
        study.weight_sensitivity("mean", {"mine": {"1PL": 1, "2PL": 1, "3PL": 1}})
    with pytest.raises(birt.ModelError, match="no model '3PL'"):
        study.plausible_values("3PL")
    with pytest.raises(birt.ModelError, match="without the survey's clusters"):
        birt.estimate(data, study.plausible_values("2PL"), "mean", by="country")


def test_invalid_groups_raise(data, frame):
    with pytest.raises(birt.DataError, match="'country'"):
        birt.scaling_study(data, "county")
    with pytest.raises(birt.DataError, match="two groups"):
        run_study(data.split("country")["A"])
    with pytest.raises(birt.DataError, match="country"):
        run_study(create_responses(frame.assign(country=frame["country"].mask(frame.index < 3))))
    zero_weight_frame = frame.assign(weight=frame["weight"] * (frame["country"] != "C"))
    with pytest.raises(birt.DataError, match="'C'"):
        run_study(create_responses(zero_weight_frame, survey=birt.Survey(weight="weight")))


def test_disconnected_groups_raise(frame):
    is_disconnected = frame["country"] == "F"
    frame.loc[is_disconnected, "q1":"q4"] = frame.loc[~is_disconnected, "q5":"q8"] = np.nan
    with pytest.raises(ValueError, match="'F'"):
        run_study(create_responses(frame))


def test_item_missing_from_the_calibration_sample_raises(frame):
    frame.loc[frame.index[1:], "q8"] = np.nan
    with pytest.raises(birt.DataError, match="'q8'"):
        run_study(create_responses(frame), calibration_size=5)


def test_persons_without_responses_do_not_affect_results(frame):
    frame.loc[::4, "q1":"q8"] = np.nan
    tables = [
        run_study(create_responses(table), calibration_size=None).uncertainty()
        for table in (frame, frame.dropna(subset="q1"))
    ]
    np.testing.assert_allclose(tables[0]["composite"], tables[1]["composite"], atol=0.3, rtol=0)
    np.testing.assert_allclose(tables[0]["se"], tables[1]["se"], rtol=0.2)


def test_single_cluster_group_has_no_standard_error(frame):
    frame.loc[frame["country"] == "B", "school"] = -1
    with pytest.warns(birt.FitWarning, match="no standard errors for 'B'"):
        study = run_study(create_responses(frame, survey=birt.Survey(cluster="school")))
    assert study.uncertainty()["se"].isna().tolist() == [False, True, False, False, False, False]


def test_group_with_only_perfect_scores_warns(frame):
    frame.loc[frame["country"] == "D", "q1":"q8"] = 1
    with pytest.warns(birt.FitWarning, match="groups 'D' do not determine"):
        run_study(create_responses(frame), ["1PL"])


def test_failed_family_is_excluded(data, monkeypatch):
    fit = birt.IRT.fit
    monkeypatch.setattr(
        birt.IRT,
        "fit",
        lambda model, *args, **kwargs: 1 / 0 if model.family.name == "1PL" else fit(model, *args, **kwargs),
    )
    with pytest.warns(birt.FitWarning, match="'1PL' failed"):
        study = run_study(data)
    assert list(study.by_model()) == ["2PL"]
    assert "Failed: '1PL'" in repr(study)
    with pytest.warns(birt.FitWarning), pytest.raises(ZeroDivisionError):
        run_study(data, ["1PL"])
