"""A latent regression in two dimensions against R's TAM. tam.R writes tam.json."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from tests.support import load_dataset

TAM = json.loads(Path(__file__).with_name("tam.json").read_text(encoding="utf-8"))


def test_latent_regression_matches_tam():
    data = load_dataset("pisa_math")
    dimensions = {"A": data.item_ids[:6], "B": data.item_ids[6:]}
    model = birt.Multidimensional(data, dimensions, family="Rasch", predictors=["female", "hisei"])
    fit = model.fit("ml", seed=1, progressbar=False)
    assert fit.criteria()["loglik"] == pytest.approx(TAM["loglik"], abs=0.01)
    assert fit.criteria()["n_parameters"] == TAM["n_parameters"]
    assert_allclose(fit.items()["difficulty"], TAM["difficulty"], atol=0.002)
    coefficients = fit.coefficients()["coefficient"].unstack("dimension")
    assert_allclose(coefficients.loc[["female", "hisei"], ["A", "B"]], TAM["coefficients"], atol=0.002)
    sd = np.sqrt(np.diag(TAM["covariance"]))
    assert_allclose(fit.population()["sd"], sd, atol=0.002)
    assert_allclose(
        birt.dimension_correlations(fit)["correlation"], TAM["covariance"][0][1] / sd.prod(), atol=0.002
    )
    scores = birt.dimension_scores(fit, progressbar=False).head(20)
    actual = [scores[name].to_numpy().reshape(10, 2) for name in ("ability", "ability_sd")]
    assert_allclose(np.hstack(actual), TAM["scores"], atol=0.003)
