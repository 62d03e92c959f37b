"""Conversion of formulas to the effects, the virtual items and the design matrices of a model."""

from bayesirt.formulas.design import FormulaDesign
from bayesirt.formulas.parsing import Formula, parse_formulas

__all__ = ["Formula", "FormulaDesign", "parse_formulas"]
