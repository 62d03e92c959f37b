"""A file saved with persons=False reveals no individual's result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from scipy.special import expit

import bayesirt as birt
from tests.saved.fixtures import DIRECTORY
from tests.support import create_responses, simulate_logistic_frame

pytestmark = pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
OPTIONS = {"seed": 1, "draws": 20, "progressbar": False}


def simulate_data(survey=None, **columns):
    """Each column repeats its last value after the values given. The first three persons are very able."""
    theta = np.random.default_rng(11).normal(size=300)
    theta[:3] = 2.5
    frame = simulate_logistic_frame(12, 300, 12, theta=theta).rename(index=lambda k: f"secret-id-{k}")
    padded = {name: [*values, *values[-1:] * (300 - len(values))] for name, values in columns.items()}
    return create_responses(frame.assign(**padded), survey=survey)


def save_calibration(fit, directory):
    """The loaded calibration, once neither its bytes nor its contents are found to contain "secret"."""
    fit.save(path := directory / "calibration.nc", persons=False)
    assert b"secret" not in path.read_bytes()
    assert "secret" not in str([node.to_dataset().to_dict() for node in xr.load_datatree(path).subtree])
    return birt.load(path)


@pytest.mark.parametrize("method", ["ml", "nuts"])
def test_small_groups_are_omitted(method, tmp_path):
    data = simulate_data(group=["secret a"] * 3 + ["secret b"] * 9 + ["ten"] * 10 + ["rest"])
    fit = birt.IRT(data, "Rasch", groups="group", fixed={"sd": {"secret a": 1.0}}).fit(method, **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.population(), fit.population().loc[["rest", "ten"]])
    pd.testing.assert_frame_equal(loaded.items(), fit.items())
    others = data.drop(persons=data.person_ids[:12])
    np.testing.assert_allclose(*(birt.abilities(f, data=others)["ability"] for f in (loaded, fit)), atol=0.02)
    # The fit's own grid extends to the able small group.
    assert (loaded.grid.lower + loaded.grid.upper) / 2 == pytest.approx(0, abs=1)
    assert loaded.grid != fit.grid


def test_rare_levels_and_indicators_are_omitted(tmp_path):
    data = simulate_data(
        language=["secret"] * 2 + ["b"] * 100 + ["a"], secret_flag=[0, 0, 1, 0], age=list(np.arange(300) % 17)
    )
    model = birt.IRT(
        data, predictors=["language", "secret_flag", "age"], fixed={"coefficient": {"age": 0.01}}
    )
    fit = model.fit("map", **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.coefficients(), fit.coefficients().loc[["language[b]", "age"]])
    others = data.drop(persons=data.person_ids[:3])
    np.testing.assert_allclose(*(birt.abilities(f, data=others)["ability"] for f in (loaded, fit)), atol=0.01)


@pytest.mark.parametrize("labels", [[True, False], [2, 1], [0.5, -1.5]])
def test_large_groups_of_any_label_type_are_kept(labels, tmp_path):
    data = simulate_data(birt.Survey(cluster="school"), g=labels * 150, school=list(np.arange(300) // 10))
    fit = birt.IRT(data, "Rasch", groups="g").fit("ml", **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.population(), fit.population())
    assert loaded.grid == fit.grid


def test_the_only_predictor_can_be_omitted(tmp_path):
    priors = {"coefficient": birt.Prior("Normal", mu=0, sigma=3)}
    model = birt.IRT(simulate_data(secret=[True, False]), "Rasch", predictors="secret", priors=priors)
    assert "coefficient" not in save_calibration(model.fit("map", **OPTIONS), tmp_path).get_names()


def test_schools_are_omitted_and_integrated_out_in_scoring(tmp_path):
    data = simulate_data(
        school=["secret 0"] + [f"secret {k // 15 + 1}" for k in range(299)], sex=["f", "m"] * 150
    )
    fixed = {"sd_school": 0.6, "school_effect": {"secret 1": 0.2}}
    fit = birt.Crossed(data, "school", predictors="sex", fixed=fixed).fit("ml", **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    assert not any("school" in node.dims for node in loaded.idata.subtree)
    pd.testing.assert_frame_equal(birt.variance_components(loaded), birt.variance_components(fit))
    pd.testing.assert_frame_equal(birt.item_effects(loaded), birt.item_effects(fit))

    scores, point, nodes = data.to_wide()[:6], fit.point, np.linspace(-9, 9, 361)
    new_data = create_responses(scores.assign(sex=["f", "m"] * 3))
    probability = expit(nodes + point["intercept"][:, None])
    loglik = scores.to_numpy() @ np.log(probability) + (1 - scores.to_numpy()) @ np.log1p(-probability)
    mean = np.array([0, 1] * 3)[:, None] * point["coefficient"]
    density = np.exp(loglik) * stats.norm.pdf(nodes, mean, np.hypot(0.6, point["sd_pupil"]))
    expected = density @ nodes / density.sum(axis=1)
    np.testing.assert_allclose(birt.abilities(loaded, data=new_data)["ability"], expected, atol=0.005)
    assert birt.plausible_values(loaded, 2, data=new_data, seed=1).shape == (6, 2)
    assert repr(save_calibration(loaded, tmp_path)) == repr(loaded)


def test_a_format_1_crossed_fit_loses_its_schools(tmp_path):
    loaded = save_calibration(birt.load(DIRECTORY / "crossed_format_1.nc"), tmp_path)
    assert b"900015" not in (tmp_path / "calibration.nc").read_bytes()
    assert not loaded.get_names("school")


def test_additions_to_idata_are_omitted(tmp_path):
    data = simulate_data()
    fit = birt.IRT(data, "Rasch").fit("nuts", **OPTIONS)
    ability = birt.abilities(fit)["ability"].to_xarray()
    for group in ("posterior", "constant_data", "sample_stats"):
        fit.idata[group]["ability"] = ability
        fit.idata[group].attrs["note"] = "secret"
    fit.idata["posterior"]["secret_scalar"] = fit.idata["posterior"]["sd"].mean("group")
    fit.idata["posterior"]["sd"].attrs["note"] = fit.idata.attrs["note"] = "secret"
    fit.idata["secret_group"] = ability.to_dataset()
    assert save_calibration(fit, tmp_path).get_names() == fit.get_names()


def test_freed_memory_does_not_reach_the_file(tmp_path):
    fit = birt.IRT(simulate_data(), "Rasch").fit("ml", **OPTIONS)
    for size in (2**12, 2**14, 2**16, 2**17, 2**18):
        fit.save(tmp_path / "private.nc")
        buffers = [b"secret" * (size // 6) for _ in range(200)]
        del buffers
        save_calibration(fit, tmp_path)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"g": ["a", "a", "b"]}, {"groups": "g"}, "groups 'a'.*`reference`"),
        ({"g": list(np.arange(300) // 6)}, {"groups": "g", "fixed": {"sd": 1}}, "fewer than 10"),
        ({"x": ["a", "b"]}, {"predictors": "x"}, "values 'a' of the predictor 'x'"),
        ({"x": [0, 1]}, {"predictors": "x"}, "values 0 of the predictor 'x'"),
        ({"x": [2, 1]}, {"predictors": "x"}, "isolate the persons 'secret-id-0'"),
        ({"x": [1] * 99 + [0], "y": [1] * 100 + [0]}, {"predictors": ["x", "y"]}, "'secret-id-99'"),
    ],
)
def test_estimates_that_cannot_be_omitted_raise(columns, options, message, tmp_path):
    fit = birt.IRT(simulate_data(**columns), "Rasch", **options).fit("map", **OPTIONS)
    with pytest.raises(birt.ModelError, match=message):
        fit.save(tmp_path / "calibration.nc", persons=False)
    assert not list(tmp_path.iterdir())


def test_a_dominant_weight_raises(tmp_path):
    data = simulate_data(birt.Survey("weight"), weight=[30.0, 1.0], group=["b"] * 20 + ["a"])
    fit = birt.IRT(data, "Rasch", groups="group").fit("map", **OPTIONS)
    with pytest.raises(birt.ModelError, match="isolate the persons 'secret-id-0'"):
        fit.save(tmp_path / "calibration.nc", persons=False)


def test_an_item_with_one_response_raises(tmp_path):
    frame = simulate_logistic_frame(3).assign(q_braille=[1.0] + [np.nan] * 599)
    fit = birt.IRT(create_responses(frame), "Rasch").fit("map", **OPTIONS)
    with pytest.raises(birt.ModelError, match="'q_braille' have fewer than 3 responses"):
        fit.save(tmp_path / "calibration.nc", persons=False)


def test_a_mixture_with_a_rare_level_raises(tmp_path):
    fit = birt.MixtureRasch(simulate_data(x=["b", "b", "a"]), 2, predictors="x", starts=0).fit(
        "map", **OPTIONS
    )
    with pytest.raises(birt.ModelError, match="values 'b' of the predictor 'x'"):
        fit.save(tmp_path / "calibration.nc", persons=False)
