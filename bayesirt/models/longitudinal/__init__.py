"""One ability on several occasions."""

from bayesirt.models.longitudinal.model import Longitudinal

__all__ = ["Longitudinal"]
