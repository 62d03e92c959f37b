"""The arguments `priors` and `fixed`."""

import numpy as np
import pytest

import bayesirt as birt
from tests.support import get_cached_fit, load_dataset, load_reference


@pytest.mark.slow
def test_asymptotes_fixed_at_zero_equal_the_2pl():
    masked = birt.IRT(load_dataset("fims"), "4PL", fixed={"guessing": 0, "slipping": 0})
    assert masked.fit("ml").criteria()["loglik"] == pytest.approx(
        load_reference("fims_2pl")["loglik"], abs=0.01
    )
    np.testing.assert_allclose(
        masked.fit("map").point["slope"], get_cached_fit("fims", method="map").point["slope"], atol=1e-3
    )


def test_fixed_values_are_constant_and_not_counted():
    fixed = {"slope": {"item1": 0.5, "item2": 2}, "difficulty": {"item2": -0.25}}
    fit = birt.IRT(load_dataset("lsat"), fixed=fixed).fit("ml")
    assert fit.items().loc["item2", ["slope", "slope_sd", "intercept"]].tolist() == [2, 0, 0.5]
    assert (fit.get_values("slope")[:, 0] == 0.5).all()
    assert fit.criteria()["n_parameters"] == 7


def test_narrow_prior_determines_the_estimate():
    priors = {"slope": birt.Prior("LogNormal", mu=np.log(2), sigma=0.001)}
    np.testing.assert_allclose(
        birt.IRT(load_dataset("lsat"), priors=priors).fit("map").items()["slope"], 2, atol=0.01
    )
