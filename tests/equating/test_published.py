"""Links to published item parameters, and scales from constants and plausible values."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import softmax

import bayesirt as birt
from tests.equating.simulation import FIT_OPTIONS, simulate_surveys

# In the layout of TIMSS: D = 1.7, and step = location − d.
PUBLISHED = pd.DataFrame(
    {
        "Item": [f"q{k}" for k in range(12)],
        "Slope": np.tile([0.6, 0.9, 1.2], 4),
        "Location": np.linspace(-1.2, 1.6, 12),
        "d1": np.tile([0.4, np.nan], 6),
        "d2": np.tile([-0.4, np.nan], 6),
    }
)
TABLE = birt.convert_item_parameters(PUBLISHED, scaling_constant=1.7)


@cache
def fit_new_sample(family="GPCM"):
    """The persons have mean 0.4 and SD 1.2 on the published scale."""
    rng, columns = np.random.default_rng(1), {}
    theta = rng.normal(size=4000)
    theta = 0.4 + 1.2 * (theta - theta.mean()) / theta.std()
    for item, slope, location, *deviations in PUBLISHED.itertuples(index=False):
        deviations = [0] if np.isnan(deviations[0]) else deviations
        logits = np.cumsum([0 * theta, *(1.7 * slope * (theta - location + d) for d in deviations)], axis=0)
        columns[item] = (rng.random(len(theta)) > softmax(logits, axis=0).cumsum(axis=0)).sum(axis=0)
    return birt.IRT(birt.Responses.from_wide(pd.DataFrame(columns)), family).fit("ml", **FIT_OPTIONS)


@pytest.mark.parametrize("method", ["mean", "haebara", "stocking-lord"])
def test_link_recovers_the_published_scale(method):
    link = birt.link(TABLE, fit_new_sample(), method)
    assert (link.shift, link.stretch) == pytest.approx((0.4, 1.2), abs=0.04)
    assert not link.flagged and link.population()["mean"].item() == pytest.approx(link.shift)


def test_anchors_and_the_reverse_link_read_the_same_table():
    anchored = birt.IRT(fit_new_sample().data, "GPCM", anchors=TABLE).fit("ml", **FIT_OPTIONS)
    assert anchored.population()[["mean", "sd"]].iloc[0].tolist() == pytest.approx([0.4, 1.2], abs=0.03)
    forward, reverse = birt.link(TABLE, fit_new_sample()), birt.link(fit_new_sample(), TABLE)
    assert reverse.apply(forward.apply(1.0)) == pytest.approx(1)
    with pytest.raises(birt.ModelError, match="does not start from a fit"):
        reverse.items()


@pytest.mark.parametrize(("family", "method"), [("GPCM", "mean"), ("GPCM", "haebara"), ("Rasch", "mean")])
def test_table_on_a_reporting_scale_gives_its_constants(family, method):
    scale = birt.reporting_scale(fit_new_sample(family))
    link = birt.link(scale.items(), fit_new_sample(family), method)
    assert (link.shift, link.stretch) == pytest.approx((scale.shift, scale.stretch), rel=1e-6)


def test_standard_errors_of_a_table_add_to_the_fixed_link_error():
    fit = fit_new_sample("Rasch")
    table = fit.items()[["difficulty", "step1", "step2"]]
    exact, uncertain = (birt.link(x, fit, error="fixed") for x in (table, table.assign(difficulty_se=0.2)))
    assert (uncertain.shift, uncertain.stretch) == pytest.approx((0, 1), abs=1e-9)
    assert uncertain.error**2 - exact.error**2 == pytest.approx(0.2**2 / 12, rel=0.05)


def test_conventions_give_the_same_steps():
    assert TABLE.loc["q0"].tolist() == pytest.approx([1.02, -1.2, -1.6, -0.8])
    added = PUBLISHED.assign(tau1=-PUBLISHED["d1"], tau2=-PUBLISHED["d2"]).drop(columns=["d1", "d2"])
    whole = TABLE.set_axis(["a", "b", "b1", "b2"], axis=1)
    printed = PUBLISHED.map(lambda x: "–" if pd.isna(x) else str(x).replace("-", "−"))
    for table, constant in ((added, 1.7), (whole, 1), (printed, 1.7)):
        pd.testing.assert_frame_equal(birt.convert_item_parameters(table, scaling_constant=constant), TABLE)
    errors = {"se_slope": 0.1, "Location_SE": 0.03, "d1_se": 0.04, "d2_se": 0.04}
    actual = birt.convert_item_parameters(PUBLISHED.assign(**errors), scaling_constant=1.7)
    assert actual.loc["q0"].filter(like="_sd").tolist() == pytest.approx([0.17, 0.03, 0.05, 0.05])


def test_omitted_scaling_constant_warns():
    with pytest.warns(birt.FitWarning, match="scaling constant"):
        birt.link(birt.convert_item_parameters(PUBLISHED, scaling_constant=1), fit_new_sample())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PUBLISHED.drop(columns="d2"), "do not sum to 0"),
        (PUBLISHED.rename(columns={"d1": "step1", "d2": "step2"}), "do not average to the difficulty"),
        (PUBLISHED.rename(columns={"Slope": "a1"}), "slopes and intercepts"),
        (PUBLISHED.rename(columns={"d2": "tau2"}), "one set of columns"),
        (PUBLISHED.drop(columns="Location"), "no difficulty or steps"),
        (PUBLISHED.assign(g=0.2), "several meanings"),
        (PUBLISHED.assign(a=1), "both give 'slope'"),
        (PUBLISHED.assign(Slope="1,2"), "must hold numbers"),
    ],
)
def test_ambiguous_tables_raise(table, message):
    with pytest.raises(birt.DataError, match=message):
        birt.convert_item_parameters(table, scaling_constant=1.7)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(index=str.upper), "no item in common"),
        (TABLE.drop(columns=["step1", "step2"]), "more scores here"),
        (TABLE.drop(columns="slope"), "only with the slope"),
        (TABLE.assign(guessing=0.2), "their family lacks"),
        (TABLE.assign(slope_sd=-1.0), "standard errors"),
        (TABLE.iloc[:1], "Only one item"),
    ],
)
def test_unusable_tables_raise(table, message):
    with pytest.raises((birt.DataError, birt.ModelError), match=message):
        birt.link(table, fit_new_sample())


def test_scale_from_constants():
    scale = birt.Scale.from_constants(500, 100)
    assert scale.apply([0, 1.5]).tolist() == [500, 650] and str(scale.stretch) == "100.0"
    for constants in ((500, 0), (np.nan, 1), ("500", 100), ({"a": 1}, {"b": 1})):
        with pytest.raises(birt.ModelError, match="`shift`"):
            birt.Scale.from_constants(*constants)
    by_dimension = birt.Scale.from_constants({"math": 500, "reading": 400}, 100)
    index = pd.MultiIndex.from_product([[7, 3], ["reading", "math"]], names=["person", "dimension"])
    actual = by_dimension.apply(pd.DataFrame({"ability": [0, 1, 2, 3], "ability_sd": 0.5}, index))
    assert actual.index.equals(index) and actual["ability"].tolist() == [400, 600, 600, 800]
    with pytest.raises(birt.DataError, match="named 'dimension'"):
        by_dimension.apply(0.5)


def test_plausible_values_are_standardised_with_the_weights():
    data, rng = simulate_surveys(), np.random.default_rng(1)
    coords = {"person": data.person_ids, "pv": [1, 2, 3], "dimension": ["math", "reading"]}
    numbers = (rng.normal(size=(data.n_persons, 3, 2)) + data.design.weight[:, None, None]) * [1, 3]
    values = xr.DataArray(numbers, coords, tuple(coords), attrs={"weighted": 1})
    scale = birt.reporting_scale(values, mean=250, sd=50, data=data)
    for dimension in coords["dimension"]:
        scaled = scale.apply(values).sel(dimension=dimension, drop=True)
        actual = [birt.estimate(data, scaled, name)["estimate"].item() for name in ("mean", "sd")]
        assert actual == pytest.approx([250, 50])
        np.testing.assert_allclose(scale.apply(values.sel(dimension=dimension)), scaled)
    by_dimension = birt.reporting_scale(values, mean={"reading": 300, "math": 250}, sd=50, data=data)
    np.testing.assert_allclose(by_dimension.apply(values), scale.apply(values) + np.array([0, 50]))
    with pytest.raises(birt.ModelError, match="not the dimension 'reading'"):
        birt.reporting_scale(values, sd={"math": 50}, data=data)
    with pytest.raises(birt.ModelError, match="several dimensions"):
        birt.reporting_scale(values.sel(dimension="math"), sd={"math": 50}, data=data)
    first = data.select(persons=data.persons["year"] == 2000)
    scaled = birt.reporting_scale(values.sel(dimension="math"), data=first).apply(numbers[:800, :, 0])
    assert np.average(scaled.mean(axis=1), weights=first.design.weight) == pytest.approx(500)
    with pytest.raises(birt.DataError, match="drawn with sampling weights"):
        birt.reporting_scale(values)
    with pytest.raises(birt.DataError, match="do not vary"):
        birt.reporting_scale(values * 0, data=data)
    with pytest.raises(birt.DataError, match="not 'science'"):
        scale.apply(values.assign_coords(dimension=["math", "science"]))
