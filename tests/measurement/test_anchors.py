import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.estimation import find_optimum
from tests.support import create_responses, get_cached_fit, load_dataset, simulate_logistic_frame

SLOPE, INTERCEPT = np.linspace(0.8, 1.6, 12), np.tile([1, 0, -1], 4)


def simulate_occasion(seed, person_count, mean, items):
    theta = np.random.default_rng(seed + 10**6).normal(mean, 1, person_count)
    return create_responses(
        simulate_logistic_frame(seed, person_count, 12, SLOPE, INTERCEPT, theta=theta).iloc[:, items]
    )


@pytest.mark.parametrize("family", ["Rasch", "GPCM", "GRM"])
def test_anchoring_all_items_reproduces_the_population(family):
    fit = get_cached_fit("timss", family, groups="country")
    for anchors, family_argument in ((fit, None), (fit.items(), family)):
        anchored = birt.IRT(load_dataset("timss"), family_argument, groups="country", anchors=anchors).fit(
            "ml", seed=1
        )
        np.testing.assert_allclose(
            anchored.population()[["mean", "sd"]], fit.population()[["mean", "sd"]], atol=1e-3
        )
        assert anchored.criteria()["n_parameters"] == 4
        assert anchored.criteria()["loglik"] == pytest.approx(fit.criteria()["loglik"], abs=0.02)


@pytest.mark.slow
def test_anchor_uncertainty_is_propagated_from_a_fit(tmp_path, monkeypatch):
    # The anchors and the refits use the same draws, enough for an SD with a Monte Carlo error of 3.5%.
    monkeypatch.setattr("bayesirt.models.anchors._DRAW_COUNT", draw_count := 397)
    source_fit, later_data = (
        birt.IRT(simulate_occasion(1, 500, 0, slice(8))).fit("ml", seed=1, chains=1, draws=draw_count),
        simulate_occasion(2, 5000, 0.5, slice(4, 12)),
    )
    table = source_fit.items()
    fixed_anchor_sd = birt.IRT(later_data, anchors=table).fit("ml").population()["mean_sd"].item()
    tables = [
        table[[]].assign(slope=draw["slope"], intercept=draw["intercept"])
        for draw in source_fit.select_draws(draw_count)
    ]
    refits = [
        find_optimum(birt.IRT(later_data, anchors=anchor_table), "ml").values["mean"]
        for anchor_table in tables
    ]
    expected = np.hypot(np.std(refits), fixed_anchor_sd)
    assert expected > 2 * fixed_anchor_sd
    for method in ("ml", "advi"):
        propagated = birt.IRT(later_data, anchors=source_fit).fit(method, seed=1, draws=draw_count)
        assert propagated.population()["mean_sd"].item() == pytest.approx(expected, rel=0.1)
        assert propagated.get_values("mean").std() == pytest.approx(expected, rel=0.1)
        np.testing.assert_allclose(propagated.items()["slope_sd"][:4], table["slope_sd"][4:], rtol=0.15)
    propagated.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        birt.load(tmp_path / "fit.nc").model.fit("advi", seed=1, draws=draw_count).items(), propagated.items()
    )


def test_new_items_share_the_anchors_common_slope():
    source_fit = birt.IRT(simulate_occasion(3, 1000, 0, slice(8)), "1PL").fit("ml", seed=1)
    assert (
        birt.IRT(simulate_occasion(4, 1000, 0, slice(4, 12)), anchors=source_fit)
        .fit("ml")
        .items()["slope"]
        .nunique()
        == 1
    )


@pytest.mark.parametrize(
    ("anchors", "message"),
    [
        (pd.DataFrame({"slope": [1], "intercept": [0]}, ["other"]), "No anchor is among the items"),
        (pd.DataFrame({"slope": [1]}, ["item1"]), "'item1' lack 'intercept'"),
        (pd.DataFrame({"slope": [0], "intercept": [0]}, ["item1"]), "slopes are all zero"),
        (
            pd.DataFrame({"slope": [1], "intercept": [0], "guessing": [0.2]}, ["item1"]),
            "which their family lacks",
        ),
        ({"item1": 0}, "takes a Fit or a table"),
    ],
)
def test_invalid_anchors_raise(anchors, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.IRT(load_dataset("lsat"), anchors=anchors)


def test_anchors_without_responses_raise():
    data = create_responses(simulate_logistic_frame(1).assign(q1=np.nan))
    with pytest.raises(birt.DataError, match="Nothing fixes the scale"):
        birt.IRT(data, anchors=pd.DataFrame({"slope": [1.0], "intercept": [0.0]}, ["q1"])).fit("map")
