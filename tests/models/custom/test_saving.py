"""A saved fit of a `CustomModel` has its draws, and no code."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesirt as birt
from tests.contracts.models import fit_model, ignore_fit_warnings, simulate_responses

SEEDED = {"seed": 1, "progressbar": False}
slow = pytest.mark.slow
MODEL_NAMES = ["custom_person", *(pytest.param(f"custom_{kind}", marks=slow) for kind in ("dif", "table"))]


def save_and_load(fit, directory, persons=True):
    fit.save(directory / "fit.nc", persons=persons)
    return birt.load(directory / "fit.nc")


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_loaded_fit_scores_and_imputes(model_name, tmp_path):
    fit = fit_model(model_name)
    loaded = save_and_load(fit, tmp_path)
    assert "shift ~ Normal" in str(loaded) and loaded._repr_html_()
    pd.testing.assert_frame_equal(birt.abilities(loaded), birt.abilities(fit))
    assert birt.plausible_values(loaded, 2, **SEEDED).equals(birt.plausible_values(fit, 2, **SEEDED))
    for call in (lambda: loaded.model.fit("map"), loaded.criteria, lambda: loaded.idata_with("prior")):
        with pytest.raises(birt.ModelError, match="needs the PyMC model"):
            call()
    assert "shift" in birt.Fit(fit.model, loaded.idata).idata_with("log_prior", draws=4)["log_prior"]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_calibration_has_no_variable_of_the_user_or_by_person(model_name, tmp_path):
    fit = fit_model(model_name)
    loaded, new_persons = save_and_load(fit, tmp_path, False), fit.data.drop(items="q1")
    for group in loaded.idata.subtree:
        assert not {"person", "person_mean", "shift", "dif"} & {*group.variables, *group.dims}
    assert "shift" not in str(loaded)
    actual, expected = (birt.abilities(source, data=new_persons)["ability"] for source in (loaded, fit))
    assert actual.to_numpy() == pytest.approx(expected, abs=0.02)
    assert birt.plausible_values(loaded, 2, data=new_persons, **SEEDED).shape == (240, 2)
    if model_name == "custom_person":
        # The limits of the fit's grid depend on the most extreme person means.
        assert not np.isin([loaded.grid.lower, loaded.grid.upper], [fit.grid.lower, fit.grid.upper]).any()


@pytest.mark.parametrize("has_dif", [False, pytest.param(True, marks=slow)])
def test_small_group_is_omitted_or_refused(has_dif, tmp_path):
    data = simulate_responses()
    data = data.with_persons(
        pd.DataFrame({"site": np.where(np.arange(240) < 3, "tiny", "large")}, data.person_ids)
    )
    with pm.Model() as pymc_model:
        difficulty = pm.Normal("b", shape=(2, 9) if has_dif else 9)
        birt.ItemResponses(
            "y", data, "Rasch", difficulty=difficulty, mean=pm.Normal("m", shape=2), groups="site"
        )
    with ignore_fit_warnings():
        fit = birt.CustomModel(pymc_model).fit("map", draws=20, **SEEDED)
    if has_dif:
        with pytest.raises(birt.ModelError, match="'tiny'"):
            fit.save(tmp_path / "fit.nc", persons=False)
    else:
        assert save_and_load(fit, tmp_path, False).population().index.tolist() == ["large"]
        assert b"tiny" not in (tmp_path / "fit.nc").read_bytes()
