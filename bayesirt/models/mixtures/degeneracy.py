"""The detection of empty and indistinguishable classes in a fit."""

from typing import NamedTuple

import numpy as np

from bayesirt.errors import ModelError
from bayesirt.latent.classes import ClassDistribution
from bayesirt.parameters import Values
from bayesirt.quadrature.class_nodes import ClassNodes
from bayesirt.results import Fit

#: A class with a smaller expected number of persons is empty.
MIN_CLASS_SIZE = 2.0
# Two classes coincide if all their score probabilities differ by less than this.
_MIN_PROBABILITY_DIFFERENCE = 0.01
# A spacing of fewer posterior SDs than this is indistinguishable from zero.
_MIN_SPACING_Z = 2.0


class DegenerateClasses(NamedTuple):
    """`is_coincident` is an upper triangular mask of the pairs of classes."""

    is_empty: np.ndarray
    is_coincident: np.ndarray

    @property
    def has_any(self) -> bool:
        return bool(self.is_empty.any() or self.is_coincident.any())


def validate_mixture_fit(fit: object) -> Fit:
    """Return `fit` if its model has latent classes."""
    if not isinstance(fit, Fit) or not len(fit.model.distribution.class_labels):
        actual = f"a fit of {type(fit.model).__name__}" if isinstance(fit, Fit) else type(fit).__name__
        raise ModelError(
            f"This needs a Fit of a model with classes, such as birt.MixtureRasch, not {actual}."
        )
    return fit


def compute_score_probabilities(fit: Fit, values: Values) -> np.ndarray:
    """Return the probability of each score within each class: scores × items × classes."""
    assert isinstance(fit.quadrature, ClassNodes)
    return fit.quadrature.compute_score_probabilities(fit.model.build_integrand(values))


def compute_class_sizes(fit: Fit) -> np.ndarray:
    """Return the expected number of persons in each class."""
    return fit.point["share"] * (
        fit.model.model_data.weight.sum() or fit.idata.attrs.get("n_persons", np.inf)
    )


def find_degenerate_classes(fit: Fit) -> DegenerateClasses:
    distribution, probabilities = fit.model.distribution, compute_score_probabilities(fit, fit.point)
    assert isinstance(distribution, ClassDistribution)
    differences = np.abs(probabilities[..., :, None] - probabilities[..., None, :]).max(axis=(0, 1))
    is_coincident = np.triu(differences < _MIN_PROBABILITY_DIFFERENCE, 1)
    if distribution.is_ordered and fit.method != "ml":
        # The prior keeps each spacing above zero, so it is compared with its posterior SD.
        spacing_sd = np.diff(fit.get_values("location")).std(axis=0)
        is_coincident |= np.diag(np.diff(fit.point["location"]) < _MIN_SPACING_Z * spacing_sd, 1)
    return DegenerateClasses(compute_class_sizes(fit) < MIN_CLASS_SIZE, is_coincident)
