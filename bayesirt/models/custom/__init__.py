"""A user's own PyMC model, as a model of this package."""

from bayesirt.models.custom.calibration import CustomCalibration
from bayesirt.models.custom.model import CustomModel

__all__ = ["CustomCalibration", "CustomModel"]
