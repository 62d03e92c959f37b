"""The map from the items of the data to curves. An item with several curves is several virtual items."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.measurement.fixed_values import read_item_table
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import GraphContext, GraphDeclaration, ReportedVariable, Tensor, Tensors, Values


class ItemMap:
    """One curve for each item. A subclass gives an item several: by latent class, or by observed columns."""

    @property
    def copy_count(self) -> int:
        """The number of virtual items for each item. Copy k of item i has the index k·item_count + i."""
        return 1

    @property
    def has_one_curve(self) -> bool:
        """Whether the virtual items are the items of the data, with the same reported variables."""
        return True

    def get_person_columns(self) -> list[Any]:
        """Return the person columns that select among an item's curves."""
        return []

    def recode_responses(self, data: Responses) -> Responses:
        """Return the responses recoded to the items of the kernel's table."""
        return data

    def format_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Replace the index of a table with a row for each reported item by the public index."""
        return table

    def describe_variables(self, curves: ItemCurves) -> dict[str, ReportedVariable]:
        return curves.variables

    def locate_columns(self, curves: ItemCurves) -> dict[str, tuple[str, np.ndarray]]:
        """Return by reported variable with parameters its column, and the indices of its virtual items."""
        return {name: (name, np.arange(len(curves.labels))) for name in curves.is_free}

    def declare_inputs(self, declaration: GraphDeclaration, curves: ItemCurves) -> None:
        curves.declare_inputs(declaration)

    def build_reported_variables(
        self, context: GraphContext, curves: ItemCurves, arguments: Sequence[Tensors]
    ) -> dict[str, Tensor]:
        return curves.build_reported_columns(context, arguments)

    def build_log_table(
        self, context: GraphContext, curves: ItemCurves, arguments: Sequence[Tensors], theta: Tensor
    ) -> Tensor:
        """Return the kernel's table, with a row for each score and item of the data."""
        return curves.build_log_table(context, arguments, theta)

    def compute_log_table(self, curves: ItemCurves, values: Values, theta: np.ndarray) -> np.ndarray:
        """As `build_log_table`, for one draw."""
        return curves.compute_log_probabilities(values, theta)[0].reshape(-1, theta.shape[-1])

    def get_curve_values(self, curves: ItemCurves, values: Values) -> Values:
        """Convert reported variables to the parameter columns of the virtual items."""
        return values

    def compute_log_priors(self, curves: ItemCurves, values: Values) -> dict[str, np.ndarray]:
        return curves.compute_log_priors(values)

    def read_table(self, curves: ItemCurves, table: pd.DataFrame) -> dict[str, Any]:
        """Convert a table like `Fit.items` to the form of `fixed`."""
        return read_item_table(table, curves.families, curves.labels, curves.max_score)

    def format_description(self, curves: ItemCurves) -> Iterator[str]:
        return curves.format_description()
