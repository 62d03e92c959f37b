"""Checks of the shapes and labels of the arguments of `ItemResponses`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape

from bayesirt._backend import compile_graph
from bayesirt.errors import ModelError, format_labels
from bayesirt.labels import normalize_labels
from bayesirt.parameters import Tensor

#: The name and the labels of each axis.
type Axes = Sequence[tuple[str, pd.Index]]


def convert_arguments(
    subject: str, arguments: Mapping[str, Any], label_sets: Sequence[pd.Index]
) -> dict[str, Tensor]:
    """Return float tensors with static shapes. A pandas axis is aligned with any of `label_sets`."""
    tensors = {}
    for name, value in arguments.items():
        for axis, index in enumerate(value.axes if isinstance(value, pd.Series | pd.DataFrame) else ()):
            labels = normalize_labels(index)
            matches = [other for other in label_sets if _is_permutation(labels, other)]
            # A default index may be mere positions.
            if matches and not (isinstance(index, pd.RangeIndex) and index.name is None):
                value = value.take(labels.get_indexer(matches[0]), axis=axis)
        try:
            value = value.to_numpy(float) if isinstance(value, pd.Series | pd.DataFrame) else value
            tensors[name] = pt.as_tensor(value, allow_xtensor_conversion=True).astype("float64")
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ModelError(f"{subject}: `{name}` must be numbers or a PyMC variable.") from error
    shapes = {name: tensor.type.shape for name, tensor in tensors.items()}
    if unknown := [name for name, shape in shapes.items() if None in shape]:
        values = compile_graph([], [tensors[name].shape for name in unknown])()
        shapes |= {name: tuple(shape.tolist()) for name, shape in zip(unknown, values, strict=True)}
    # The kernel checks no bounds, and `pm.set_data` could change the shapes.
    return {name: pt.specify_shape(tensor, shapes[name]) for name, tensor in tensors.items()}


def match_axes(subject: str, name: str, tensor: Tensor, options: Sequence[Axes]) -> Axes:
    """Return the first of `options` with the shape of `tensor`, or else one to which it broadcasts."""
    shape, sources = tensor.type.shape, list(_iterate_named_sources(tensor))
    subject = f"{subject}: `{name}`"
    if names := [*dict.fromkeys(source.name for source in sources if source.name != name)]:
        subject += f" (from {format_labels(names)})"
    lengths = [tuple(len(labels) for _, labels in axes) for axes in options]
    matches = [axes for axes, expected in zip(options, lengths, strict=True) if shape == expected] or [
        axes
        for axes, expected in zip(options, lengths, strict=True)
        if len(shape) == len(expected) and all(n in (1, m) for n, m in zip(shape, expected, strict=True))
    ]
    if not matches:
        expected_shapes = [
            f"({', '.join(axis for axis, _ in axes)}) = {expected}" if axes else "a scalar"
            for axes, expected in zip(options, lengths, strict=True)
        ]
        raise ModelError(f"{subject} has the shape {shape}. It must be {' or '.join(expected_shapes)}.")
    pymc_model = pm.modelcontext(None)
    for source in sources:
        for dim in pymc_model.named_vars_to_dims.get(source.name, ()):
            coords = pymc_model.coords.get(dim)
            for axis, labels in matches[0] if coords is not None else ():
                actual = normalize_labels(list(coords))
                if (dim == axis or _is_permutation(actual, labels)) and not any(
                    actual.tolist() == other.tolist() for _, other in matches[0]
                ):
                    raise ModelError(f"{subject} {describe_label_mismatch(dim, actual, axis, labels)}")
    return matches[0]


def describe_label_mismatch(dim: str, actual: pd.Index, axis: str, expected: pd.Index) -> str:
    source = {"item": "data.item_ids", "person": "data.person_ids", "group": "data.grouping(groups)[1]"}
    return (
        f"has the dimension {dim!r} with the coords {format_labels(actual)}, but the data's {axis}s are "
        f"{format_labels(expected)}, in that order. Use coords={{{dim!r}: {source[axis]}}}."
    )


def _is_permutation(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and first.is_unique and bool(np.all(first.isin(second)))


def _iterate_named_sources(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the nearest named variables of which `tensor` is an elementwise function."""
    pymc_model, stack, visited = pm.modelcontext(None), [tensor], set()
    while stack:
        if (variable := stack.pop()) in visited:
            continue
        visited.add(variable)
        is_named = pymc_model.named_vars.get(variable.name) is variable
        if is_named:
            yield variable
        if variable.owner is None or (is_named and variable.name in pymc_model.named_vars_to_dims):
            continue
        if isinstance(variable.owner.op, Elemwise | DimShuffle | ViewOp):
            stack += variable.owner.inputs[::-1]
        elif isinstance(variable.owner.op, SpecifyShape):
            stack.append(variable.owner.inputs[0])
