import numpy as np
import pymc as pm
from scipy.special import expit

from bayesirt import Prior


def test_transform_matches_the_support_and_leaves_an_enclosing_model_empty():
    values = np.array([-1.0, 0.0, 2.0])
    with pm.Model() as model:
        constrained = Prior("Uniform", lower=-3, upper=14).constrain_values(values)
    np.testing.assert_allclose(constrained, -3 + 17 * expit(values))
    assert not model.named_vars
