"""The model with several abilities."""

from bayesirt.models.multidimensional.model import Multidimensional

__all__ = ["Multidimensional"]
