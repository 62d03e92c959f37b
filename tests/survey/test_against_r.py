"""Comparison with R's survey package, on its replicates and on those independent of a Hadamard matrix."""

import pytest
from pytest import approx

from bayesirt.survey import Survey, estimate

SUPPLIED_REPLICATE_OPTIONS = {
    "brr": {"method": "half-sample"},
    "fay": {"fay": 0.5},
    "jk2": {"scale": 1},
    "jkn": {"scale": [0.5] * 30},
    "jk1": {"method": "jackknife"},
}


@pytest.mark.parametrize("statistic", ["mean", "sd", "p10", "p90"])
@pytest.mark.parametrize("name", SUPPLIED_REPLICATE_OPTIONS)
def test_stored_replicates(frame, r_results, name, statistic):
    survey, expected = (
        Survey("weight", f"{name}_*", **SUPPLIED_REPLICATE_OPTIONS[name]),
        r_results["methods"][name],
    )
    for values, key in {"value": "value", "pv*": "rubin"}.items():
        row, expected_row = (
            estimate(frame, values, statistic, survey=survey).iloc[0],
            expected[key][statistic],
        )
        assert row[list(expected_row)].to_dict() == approx(expected_row, abs=1e-6)


@pytest.mark.parametrize(("name", "df"), {"brr": 15, "fay": 15, "jk2": 15, "jkn": 15, "jk1": 29}.items())
def test_design_effect_units_and_degrees_of_freedom(frame, r_results, name, df):
    survey = Survey("weight", f"{name}_*", **SUPPLIED_REPLICATE_OPTIONS[name])
    row, deff = estimate(frame, "value", survey=survey).iloc[0], r_results["methods"][name]["deff"]
    assert row[["deff", "n", "effective_n", "df"]].tolist() == approx([deff, 332, 332 / deff, df])
    assert survey.design(frame).unit.tolist() == frame["psu"].factorize()[0].tolist()


@pytest.mark.parametrize("statistic", ["mean", "sd"])
@pytest.mark.parametrize(
    ("name", "survey"),
    {
        "jkn": Survey("weight", cluster="psu", stratum="stratum"),
        "jk1": Survey("weight", cluster="psu"),
        "jk2": Survey("weight", cluster="half", stratum="stratum", method="zones-once"),
    }.items(),
)
def test_generated_jackknives(frame, r_results, name, survey, statistic):
    se = estimate(frame, "value", statistic, survey=survey)["se"].item()
    assert se == approx(r_results["methods"][name]["value"][statistic]["se"], abs=1e-8)


def test_total_covariance_gives_the_linearised_error(frame, r_results):
    expected = r_results["linearised"]["value_mean"]
    influence = (frame[["value"]] - expected["estimate"]) / frame["weight"].sum()
    design = Survey("weight", "fay_*", 0.5).design(frame)
    assert design.total_covariance(influence).item() ** 0.5 == approx(expected["se"])


def test_timss_methods(frame, r_results):
    timss = frame.rename(columns={"weight": "TOTWGT", "stratum": "JKZONE", "half": "JKREP"})
    two_replicates = estimate(timss, "pv*", "p10", survey=Survey.timss())
    assert two_replicates["se"].item() == approx(r_results["methods"]["jkn"]["rubin"]["p10"]["se"])
    one_replicate = estimate(timss, "pv*", survey=Survey.timss(2011))
    first_value = estimate(frame, "pv1", survey=Survey("weight", "jk2_*", scale=1))
    assert one_replicate["se_sampling"].item() == approx(first_value["se"].item())
    # A zone with only one occupied half still contributes its replicates.
    assert Survey.timss().design(timss[timss["psu"] > 1]).n_replicates == 30


@pytest.mark.parametrize("prefix", ["W_FSTR", "W_FSTURWT"])
def test_pisa_method(frame, r_results, prefix):
    pisa = frame.rename(columns=lambda name: name.replace("fay_", prefix).replace("weight", "W_FSTUWT"))
    se = estimate(pisa, "pv*", survey=Survey.pisa())["se"].item()
    assert se == approx(r_results["methods"]["fay"]["rubin"]["mean"]["se"])
