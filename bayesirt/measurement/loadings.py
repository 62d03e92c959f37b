"""How a person's abilities enter the item curves."""

from collections.abc import Iterator

import numpy as np

from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)


class Loadings:
    """One ability, which is the θ of every curve. A subclass combines several abilities."""

    @property
    def parameters(self) -> list[Independent]:
        return []

    @property
    def variables(self) -> dict[str, ReportedVariable]:
        return {parameter.name: parameter.describe_variable() for parameter in self.parameters}

    @property
    def is_unidimensional(self) -> bool:
        return True

    def get_main_mask(self, item_count: int) -> np.ndarray:
        """Return items × the abilities that have means and effects: whether the item loads on the ability."""
        return np.ones((item_count, 1), bool)

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        for parameter in self.parameters:
            parameter.declare_inputs(declaration, declaration.start.values.get(parameter.name))

    def add_variables(self, context: GraphContext, columns: Tensors) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context. `columns` has the curves' parameters.

        A subclass may also return "is_composite": 1 for each item whose θ includes its slopes.
        """
        return {parameter.name: parameter.add_variable(context) for parameter in self.parameters}

    def build_item_abilities(self, variables: Tensors, abilities: Tensor) -> Tensor:
        """Return the θ of the curves, given the result of `add_variables`."""
        return abilities

    def compute_item_abilities(
        self, values: Values, abilities: np.ndarray, item: np.ndarray | None = None
    ) -> np.ndarray:
        """As `build_item_abilities`, for one draw.

        The last axis of `abilities` runs over nodes or, if `item` is given, over the persons who took `item`.
        """
        return abilities if item is None else abilities[:, None]

    def compute_curve_values(self, values: Values) -> Values:
        """Return `values` with the slope 1 for each item whose θ includes its slopes."""
        return values

    def format_description(self) -> Iterator[str]:
        yield from ()
