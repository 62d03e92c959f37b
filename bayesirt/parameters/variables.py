"""The variables that a fit reports."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

#: The labels of a hyperparameter, which has one value.
SCALAR_LABELS = pd.Index(["all"], name="hyperprior")


@dataclass(frozen=True, eq=False)
class ReportedVariable:
    """A parameter, or a function of parameters. The name of `labels` is its dimension."""

    labels: pd.Index
    #: Whether any value depends on a free parameter.
    is_free: bool
    support: tuple[float, float] = (-math.inf, math.inf)
    #: The value about which reversing the ability scale reflects the variable. NaN if it is unaffected.
    reflection_point: float | np.ndarray = math.nan
    #: Whether it is −intercept/slope, as difficulties and steps are.
    is_item_location: bool = False
    #: Whether `Fit.items` shows it, if its dimension is the item.
    is_in_item_table: bool = True
    #: The index of its tables, if `labels` join several levels.
    index: pd.Index | None = None
