"""A fitted model."""

from bayesirt.results.arviz_backend import register_arviz_backend
from bayesirt.results.fit import Fit, validate_fit

register_arviz_backend()

__all__ = ["Fit", "validate_fit"]
