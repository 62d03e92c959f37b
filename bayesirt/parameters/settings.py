"""Validation of a model's `fixed` and `priors` arguments."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from bayesirt.errors import DataError, ModelError, suggest_name
from bayesirt.labels import match_names
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec


def copy_fixed_values(fixed: object) -> dict[str, Any]:
    """Return `fixed` as new dicts, lists and numbers, so that the caller's objects can change afterwards."""
    if not isinstance(fixed, Mapping | None):
        raise ModelError('`fixed` takes a mapping by parameter, such as {"guessing": {item: 0}}.')
    return {
        name: dict(spec.items()) if hasattr(spec, "items") else list(spec) if is_list_like(spec) else spec
        for name, spec in (fixed or {}).items()
    }


def check_known_names(names: Collection[str], valid_names: Collection[str], option: str) -> None:
    for name in names:
        if name not in valid_names:
            raise ModelError(
                f"`{option}` names {name!r}, which this model does not have. "
                f"{suggest_name(name, valid_names)}"
            )


def validate_priors(
    priors: Mapping[str, Prior] | None,
    specs: Sequence[tuple[str, ParameterSpec]],
    nestable_names: Collection[str] = (),
) -> dict[str, Prior]:
    """Return a copy of `priors`, after checking each against the support of every spec with its name.

    Only the priors of `nestable_names` may have mappings or hyperpriors as arguments.
    """
    if not isinstance(priors, Mapping | None):
        raise ModelError(
            '`priors` takes a mapping, such as {"slope": birt.Prior("LogNormal", mu=0, sigma=0.5)}.'
        )
    priors = dict(priors or {})
    check_known_names(priors, dict(specs), "priors")
    for name, spec in specs:
        if name in priors:
            if not isinstance(priors[name], Prior):
                raise ModelError(f"The prior for {name!r} must be a birt.Prior, such as birt.{spec.prior!r}.")
            if not priors[name].is_scalar and name not in nestable_names:
                raise ModelError(
                    f"The arguments of the prior for {name!r} must be numbers. Mappings and nested priors "
                    "apply only to the item parameters, `mean` and `sd` of an IRT model."
                )
            priors[name].check_support(name, *spec.support)
    return priors


def broadcast_to_labels(
    name: str, spec: Any, labels: pd.Index, dimension: str, default: np.ndarray | None = None
) -> np.ndarray:
    """Return one value by label, from a number, a sequence or a mapping. None and NaN mean a free value."""
    values = np.full(len(labels), np.nan) if default is None else default.copy()
    if isinstance(spec, Mapping):
        for label, value in spec.items():
            try:
                indices = labels.get_indexer(match_names([label], labels, dimension))
            except DataError as error:
                raise ModelError(f"In the values of {name!r}: {error}") from None
            values[indices] = _validate_number(name, value)
    elif not is_list_like(spec):
        values[:] = _validate_number(name, spec)
    elif len(spec) == len(labels):
        values[:] = [_validate_number(name, value) for value in spec]
    else:
        raise ModelError(
            f"{name!r} has {len(spec)} values for {len(labels)} {dimension}s. Give a mapping by {dimension}."
        )
    return values


def _validate_number(name: str, value: Any) -> float:
    if value is not None and not (isinstance(value, (float, Real)) and not math.isinf(value)):
        raise ModelError(f"A value of {name!r} must be a finite number, not {value!r}.")
    return math.nan if value is None else float(value)
