"""The variables of a user's graph as coordinates, and their names beside the reported variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.inference.user_graph import USER_PREFIX, UserGraph
from bayesirt.parameters import Independent, ParameterSpec, Prior, Values

# Under "ml", the bound of a transformed coordinate. The lower one stands for the boundary of the support.
_TRANSFORMED_BOUND = 20.0


@dataclass(frozen=True, eq=False, kw_only=True)
class UserCoordinates(Independent):
    """The unconstrained values of a free variable. Those with the same label form a block of the Hessian."""

    label_codes: np.ndarray
    #: The labels of each dimension, or none if the transform changes the shape.
    coords: Mapping[str, pd.Index]

    @property
    def label_indices(self) -> np.ndarray:
        return self.label_codes

    def list_coordinate_names(self) -> list[str]:
        if not self.coords:
            return [self.name] * self.free_count
        return [f"{self.name}[{', '.join(map(str, labels))}]" for labels in product(*self.coords.values())]


def describe_coordinates(graph: UserGraph, item_ids: pd.Index) -> list[Independent]:
    """Return the graph's coordinates. Their blocks follow the items, or else a variable's longest axis."""
    parameters: list[Independent] = []
    for variable in graph.free_variables:
        named, shape = graph.variables[variable.name], variable.initial.shape
        coords = named.coords if named.shape == shape else {}
        dimension, codes = variable.name, np.zeros(1, int)
        if shape:
            axis = shape.index(len(item_ids) if len(item_ids) in shape else max(shape))
            dimension = "item" if shape[axis] == len(item_ids) else [*coords][axis] if coords else dimension
            codes = np.indices(shape)[axis].ravel()
        is_bounded = graph.is_bounded[graph.slices[variable.name]]
        bounds: Any = np.outer(np.where(is_bounded, _TRANSFORMED_BOUND, math.inf), [-1, 1])
        spec = ParameterSpec(prior := Prior("Normal"), 0.0, (-_TRANSFORMED_BOUND, math.inf), bounds)
        labels, free = pd.RangeIndex(codes.max() + 1, name=dimension), np.full(len(codes), np.nan)
        parameters.append(
            UserCoordinates(variable.name, spec, prior, free, labels, label_codes=codes, coords=coords)
        )
    return parameters


def choose_stored_names(
    graph: UserGraph, reported: Mapping[str, Mapping[Any, pd.Index]], probes: Values, prefix: str
) -> dict[str, str]:
    """Return prefixed names for the `reported` variables and their dims, where the user's differ from them.

    `probes` has both kinds of variable at a few points.
    """
    user_coords = {dim: labels for v in graph.variables.values() for dim, labels in v.coords.items()}
    conflicts = [
        dim
        for coords in reported.values()
        for dim, labels in coords.items()
        if dim in graph.variables or (dim in user_coords and user_coords[dim].tolist() != labels.tolist())
    ]

    def is_same_variable(name: str) -> bool:
        dims = list(reported[name])
        return (
            list(graph.variables[name].coords) == dims
            and not set(dims) & set(conflicts)
            and np.allclose(probes[name], probes[USER_PREFIX + name], rtol=1e-9, atol=1e-12, equal_nan=True)
        )

    conflicts += [
        n for n in reported if n in user_coords or (n in graph.variables and not is_same_variable(n))
    ]
    stored_names = {}
    for name in conflicts:
        stored_name = f"{prefix}_{name}"
        while stored_name in graph.variables or stored_name in user_coords:
            stored_name += "_"
        stored_names[name] = stored_name
    return stored_names
