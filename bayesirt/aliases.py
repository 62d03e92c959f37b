"""Type aliases for the arguments of the public interface."""

from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

# Mappings keyed by a label use `Any`: the key type is invariant, so `Label` would reject `dict[str, ...]`.

#: A seed or a random number generator. None requests fresh entropy.
type Seed = int | np.random.Generator | np.random.SeedSequence | None

#: The name of one column, or the label of one item, person, group or model.
type Label = Hashable
#: One label or several.
type Labels = Label | Iterable[Label]
#: One boolean for each person or item. A Series is aligned by its index.
type BooleanMask = ArrayLike | pd.Series
#: A column name, a glob, or several of either.
type ColumnSelector = Labels
#: An item label, a glob, several of either, or a boolean mask.
type ItemSelector = Labels | BooleanMask
#: A person id, several ids, or a boolean mask.
type PersonSelector = Labels | BooleanMask
#: Columns that define sets of items, or a mapping from the label of each set to its items.
type ItemSets = ColumnSelector | Mapping[Any, ItemSelector]
#: A column of labels, or a mapping to labels, such as from items to testlets.
type LabelAssignment = Label | Mapping[Any, Label] | pd.Series

#: One raw response code or several.
type ResponseCodes = Labels
#: A mapping from an item or glob to the correct option, to ``{code: score}``, or to None.
type ScoringKey = Mapping[Any, Any] | pd.Series

#: One number or several.
type Numbers = ArrayLike | pd.Series
#: Cut scores: numbers, or rows of `Bookmark.cuts`.
type CutScores = Numbers | pd.DataFrame
#: One value, or several draws, for each person.
type PersonValues = ArrayLike | pd.Series | pd.DataFrame | xr.DataArray
#: Plausible values, or the person columns that contain the values.
type ValueSelector = ColumnSelector | pd.Series | pd.DataFrame | xr.DataArray
#: Values by parameter name: a mapping like `fixed`, a table like `Fit.items`, or one draw.
type ParameterValues = Mapping[str, Any] | pd.DataFrame | xr.Dataset | xr.DataTree
#: The covariance matrix of the models' estimates in each group.
type GroupCovariances = ArrayLike | Mapping[Any, ArrayLike] | pd.DataFrame


class DaskClient(Protocol):
    """The part of `distributed.Client` that is used. Dask is an optional dependency."""

    def get_executor(self, *, pure: bool) -> Executor: ...
