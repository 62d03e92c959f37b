"""`dif` for slopes, against the pooled parameters, and on fits with virtual items."""

import numpy as np
import pytest

import bayesirt as birt
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml, plant_dif, simulate_clustered, simulate_groups
from tests.support import responses

TWO_POPULATIONS = [0, -0.6], [1, 1.4]
THREE_POPULATIONS = [0, -0.6, 0.5], [1, 1.3, 0.8]


@pytest.mark.parametrize(("family", "groups"), [("2PL", "group"), ("2PL", None), ("Rasch", "group")])
def test_slope_dif_is_separated_from_the_group_sd_and_from_uniform_dif(family, groups):
    slope_dif = plant_dif((2, 14), {(1, 0): -0.8, (1, 1): -2.3, (1, 2): 0.9})
    frame = simulate_groups(1, 5000, *TWO_POPULATIONS, plant_dif((2, 14), {(1, 3): 0.8}), slope_dif)
    table = birt.dif(fit_ml(frame, family, groups=groups), "group", parameter="slope", **FIT_OPTIONS)
    # The reference group's SD is 1, so `logit` is the simulated difference on any scale of the fit.
    np.testing.assert_allclose(table["logit"], slope_dif[1], atol=0.2)
    np.testing.assert_allclose(table["effect_size"], slope_dif[1] / 1.3, atol=0.17)
    assert table["flag"].tolist() == (slope_dif[1] != 0).tolist() and not table["anchor"][:3].any()
    assert table.attrs["impact"]["b"] == pytest.approx(1.4, abs=0.07)


def test_slope_dif_equals_a_fit_with_the_item_freed_by_group():
    frame = simulate_groups(2, 2000, *TWO_POPULATIONS, np.zeros((2, 10)), plant_dif((2, 10), {(1, 0): -0.5}))
    freed = fit_ml(frame, "2PL", groups="group", free_by_group={"slope": ["q1"], "difficulty": ["q1"]})
    difference = np.diff(freed.get_values("slope")[:, :2], axis=1)
    fit, anchors = fit_ml(frame, "2PL", groups="group"), [f"q{k}" for k in range(2, 11)]
    row = birt.dif(fit, "group", parameter="slope", anchors=anchors, **FIT_OPTIONS).iloc[0]
    assert row["dif"] == pytest.approx(np.diff(freed.point["slope"][:2])[0], abs=0.02)
    assert row["dif_sd"] == pytest.approx(difference.std(), rel=0.08)


@pytest.mark.parametrize("parameter", ["difficulty", "slope"])
def test_pooled_dif_equals_the_freed_less_the_invariant_parameter(parameter):
    planted = plant_dif((3, 12), {(2, 4): 0.5})
    sizes = (planted, 0) if parameter == "difficulty" else (0 * planted, planted)
    frame = simulate_groups(3, 2000, *THREE_POPULATIONS, *sizes)
    fit = fit_ml(frame, "2PL", groups="group")
    freed = fit_ml(frame, "2PL", groups="group", free_by_group={parameter: ["q5"], "difficulty": ["q5"]})
    anchors = fit.data.item_ids.drop("q5").tolist()
    table = birt.dif(fit, "group", parameter=parameter, against="pooled", anchors=anchors, **FIT_OPTIONS)
    expected = freed.items()[parameter].xs("q5", level="item") - fit.items().loc["q5", parameter]
    np.testing.assert_allclose(table["dif"].xs("q5", level="item"), expected, atol=0.04)
    assert table.attrs["reference"] is None and (table["n_reference"] == 6000).all()


def test_pooled_dif_selects_anchors_and_reports_the_impact():
    planted = plant_dif((3, 12), {(0, 0): 0.9, (0, 1): 0.9, (2, 5): -0.9})
    fit = fit_ml(simulate_groups(4, 3000, *THREE_POPULATIONS, planted), "2PL", groups="group")
    table = birt.dif(fit, "group", against="pooled", **FIT_OPTIONS)
    values = table["dif"].to_numpy().reshape(3, 12)
    np.testing.assert_allclose(values - values[1], planted, atol=0.17)
    assert not table["anchor"][planted.ravel() != 0].any() and table["flag"][planted.ravel() != 0].all()
    means = np.array(THREE_POPULATIONS[0])
    np.testing.assert_allclose(list(table.attrs["impact"].values()), means - means.mean(), atol=0.06)


@pytest.mark.parametrize("parameter", ["difficulty", "slope"])
def test_pooled_dif_links_groups_through_a_chain_and_omits_an_unlinked_group(parameter):
    frame = simulate_groups(5, 1500, [0, -0.6, 0.5, 0], [1] * 4, np.zeros((4, 18)))
    for group, taken in {"a": range(8), "b": range(4, 12), "c": range(8, 14), "d": range(14, 18)}.items():
        frame.loc[frame["group"] == group, frame.columns[np.setdiff1d(range(18), taken)]] = np.nan
    fit = fit_ml(frame, "2PL", groups="group", fixed={"mean": {"d": 0}, "sd": {"d": 1}})
    with pytest.warns(birt.FitWarning, match="'d' share too few items with the other groups"):
        table = birt.dif(fit, "group", parameter=parameter, against="pooled", **FIT_OPTIONS)
    assert table["dif"].notna().groupby("group").sum().tolist() == [4, 8, 4, 0]
    assert (table["dif"] / table["dif_sd"]).abs().max() < 3


def test_dif_of_a_partially_invariant_fit_is_what_remains():
    planted = plant_dif((2, 12), {(1, 0): 0.8, (1, 1): 0.8})
    frame = simulate_groups(6, 3000, *TWO_POPULATIONS, planted)
    fit = fit_ml(frame, "2PL", groups="group", free_by_group={"difficulty": ["q1"]})
    table = birt.dif(fit, "group", **FIT_OPTIONS).loc["b"]
    assert table.index[table["flag"]].tolist() == ["q2"] and (table["n"] == 3000).all()
    assert table.loc["q2", "dif"] == pytest.approx(0.8, abs=0.12)
    assert not birt.dif(fit, "group", parameter="slope", **FIT_OPTIONS)["flag"].any()


def test_invalid_options_are_named():
    fit = fit_ml(simulate_groups(7, 100, *TWO_POPULATIONS, np.zeros((2, 5))))
    for options, message in [
        ({"parameter": "slopes"}, "Did you mean 'slope'"),
        ({"against": "a"}, "Unknown `against`"),
        ({"against": "pooled", "reference": "a"}, "has no reference group"),
    ]:
        with pytest.raises(birt.ModelError, match=message):
            birt.dif(fit, "group", **options)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["slopes", "pooled", "pooled slopes", "survey slopes"])
def test_intervals_cover_the_truth(design):
    is_covered, options = [], {"parameter": "slope" if "slopes" in design else "difficulty", "ci_prob": 0.95}
    for seed in range(30):
        truth = plant_dif((2, 12), {(1, 0): -0.7, (1, 1): -0.7}) * (design == "slopes")
        if design == "slopes":
            data = simulate_groups(seed, 800, *TWO_POPULATIONS, np.zeros((2, 12)), truth)
        elif design == "survey slopes":
            survey = birt.Survey(weight="weight", cluster="school")
            data = responses(simulate_clustered(seed, n_items=12), survey=survey)
        else:
            data = simulate_groups(seed, 500, *THREE_POPULATIONS, np.zeros((3, 12)))
        against = "pooled" if "pooled" in design else "reference"
        fit = fit_ml(data, "2PL", groups="group")
        table = birt.dif(fit, "group", against=against, seed=seed, progressbar=False, **options)
        expected = np.resize(truth[1], len(table))
        is_covered.append((table["dif_lower"] < expected) & (expected < table["dif_upper"]))
    print(design, np.mean(is_covered), np.mean(is_covered, axis=0)[:2])
    assert 0.93 <= np.mean(is_covered) <= 0.98
