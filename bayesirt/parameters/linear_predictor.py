"""A parameter that depends on fixed and random effects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayesirt._backend.sparse_dot import get_sparse_inputs, multiply_sparse
from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.specs import ParameterSpec


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """link(value) = link(base) + design @ effects, with the link of the base's `ParameterSpec`.

    `design` has a row for each value, and a column for each element of the model's `Effects`.
    """

    base: Independent
    design: sparse.csr_array
    #: For each row of `design`, its index in `base`. By default the rows follow `base`.
    base_indices: np.ndarray | None = None

    def declare_inputs(self, declaration: GraphDeclaration, values: np.ndarray | None) -> None:
        self.base.declare_inputs(declaration, values)
        declaration.add_inputs(f"{self._prefix}.design", **get_sparse_inputs(self.design))
        if self.base_indices is not None:
            declaration.add_inputs(self._prefix, base_indices=self.base_indices)

    def add_variable(self, context: GraphContext) -> Tensor:
        return self.add_effects(context, self.base.add_variable(context))

    def add_effects(self, context: GraphContext, base: Tensor) -> Tensor:
        """Return the parameter's values, given those of its `base`."""
        if self.base_indices is not None:
            base = base[context.inputs[f"{self._prefix}.base_indices"]]
        return shift_values(self.base.spec, base, self.build_shift(context), pt.exp)

    def build_shift(self, context: GraphContext) -> Tensor:
        return multiply_sparse(context.effects, **context.get_inputs(f"{self._prefix}.design"))

    def evaluate(self, base: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """As `add_effects`, for one draw."""
        base = base if self.base_indices is None else base[self.base_indices]
        return shift_values(self.base.spec, base, self.design @ effects, np.exp)

    @property
    def _prefix(self) -> str:
        return f"{self.base.name}_predictor{self.base.suffix}"


def shift_values(spec: ParameterSpec, base: Any, shift: Any, exp: Callable[[Any], Any]) -> Any:
    """Add `shift` on the link's scale, to arrays or tensors. A slope may be negative, and a probability 0."""
    match spec.link:
        case "log":
            return base * exp(shift)
        case "logit":
            odds_numerator = base * exp(shift)
            return odds_numerator / (1 - base + odds_numerator)
    return base + shift
