"""The two passes in which the parts of a model contribute to its PyTensor graph.

Every fit runs the first, in which each part adds its arrays to a `GraphDeclaration`. The second builds the
graph from a `GraphContext`, and runs only if no compiled graph has the declaration's cache key. Sizes, fixed
values and prior settings must therefore reach the graph as inputs, and all else must be in the key.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

#: Reported variables by name. The last axis runs over labels, and any others over draws.
type Values = Mapping[str, np.ndarray]
type Tensor = pt.TensorVariable
type Tensors = Mapping[str, Any]

#: The graph input that is 1 while a mode is sought, and 0 for the posterior itself.
MODE_SWITCH = "hyperpriors.is_mode"


class GaussianSite(NamedTuple):
    """By level of the random effects, a likelihood with the mean natural_parameter/information."""

    information: np.ndarray
    natural_parameter: np.ndarray
    #: The sampling weight of each level: the power to which its term of the density is raised.
    weight: np.ndarray | float = 1.0


@dataclass(frozen=True, eq=False)
class StartingPoint:
    """Initial `values`, which may be incomplete, and the estimates that define the sampler's coordinates."""

    values: Values = field(default_factory=dict)
    #: By item, the standard error of the slope in `values`.
    slope_error: np.ndarray | None = None
    site: GaussianSite | None = None
    #: By item, the slope at which `site` was measured.
    site_slopes: np.ndarray | None = None
    #: By free variable with a nested normal or lognormal prior, the site of its unconstrained values.
    prior_sites: Mapping[str, GaussianSite] = field(default_factory=dict)


@dataclass(eq=False)
class GraphDeclaration:
    """With priors, the free variables are unconstrained. Without, they are the natural parameters."""

    start: StartingPoint
    with_priors: bool
    #: The vector of effects at `start`.
    effects: np.ndarray = field(default_factory=lambda: np.empty(0))
    person_count: float = np.inf
    cache_key: list[Hashable] = field(default_factory=list)
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    #: By free variable, in the order of the coordinates.
    initial_values: dict[str, np.ndarray] = field(default_factory=dict)

    def add_inputs(self, prefix: str, **arrays: np.ndarray | float) -> None:
        """Add each array as the input ``prefix.name``."""
        self.inputs |= {f"{prefix}.{name}": np.asarray(array) for name, array in arrays.items()}


@dataclass(frozen=True, eq=False)
class GraphContext:
    """A declaration's `inputs` as tensors. `effects` is the vector that linear predictors multiply."""

    inputs: Tensors
    with_priors: bool
    effects: Tensor | None = None
    #: By name, each as a vector of length 1.
    hyperparameters: Tensors = field(default_factory=dict)
    #: By parameter name, any further slopes, and the slopes of the block whose intercepts are being added.
    slopes: Tensors = field(default_factory=dict)
    #: The natural free values of each `Independent` that has been added.
    free_values: dict[Hashable, Tensor] = field(default_factory=dict)
    #: By `variable_name`, all values of each `Independent` that is not to add a free variable.
    given: Tensors = field(default_factory=dict)

    def get_inputs(self, prefix: str) -> dict[str, Any]:
        """Return the inputs that `GraphDeclaration.add_inputs` added under `prefix`, in order."""
        return {
            name.removeprefix(f"{prefix}."): tensor
            for name, tensor in self.inputs.items()
            if name.startswith(f"{prefix}.")
        }


def add_map_potential(name: str, term: Tensor) -> None:
    """Add `term` for MAP, which omits Jacobians. The two potentials cancel in the posterior."""
    pm.Potential(f"log_scale_{name}", term)
    pm.Potential(f"log_jacobian_{name}", -term)
