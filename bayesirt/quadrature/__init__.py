"""Rules for the integral over ability."""

from bayesirt.quadrature.base import Integrand, NodeTable, Quadrature, SymbolicIntegrand
from bayesirt.quadrature.grid import Grid

__all__ = ["Grid", "Integrand", "NodeTable", "Quadrature", "SymbolicIntegrand"]
