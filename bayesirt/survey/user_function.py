"""A user's function of (values, weights), under the full weights and every replicate."""

import reprlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bayesirt.errors import DataError
from bayesirt.survey.design import Design
from bayesirt.survey.statistics import Replicated

type StatisticFunction = Callable[[np.ndarray, np.ndarray], object]


def replicate_function(
    design: Design, values: np.ndarray, function: StatisticFunction, label: object
) -> Replicated:
    """Call `function` for each column of `values`, under the weights and under each replicate."""
    columns = np.ascontiguousarray(values.T)

    def evaluate_columns(weight: np.ndarray) -> list[float]:
        # The arguments are copies, because `function` may sort or normalise them in place.
        return [_validate_number(function(column.copy(), weight.copy()), label) for column in columns]

    estimate = np.array(evaluate_columns(design.weight))
    if (is_nonfinite := ~np.isfinite(estimate)).any():
        raise DataError(
            f"The function {label!r} must return one finite number, but returned {estimate[is_nonfinite][0]}."
        )
    replicates = np.tile(estimate, (design.n_replicates, 1))
    # A statistic that is undefined under a replicate is reported once, by `estimate`.
    with np.errstate(divide="ignore", invalid="ignore"):
        for index, weight in design.iterate_replicate_weights():
            replicates[index] = np.nan
            if weight.any():
                with suppress(ZeroDivisionError):
                    replicates[index] = evaluate_columns(weight)
    replicates[~np.isfinite(replicates)] = np.nan
    if not np.nan_to_num(replicates - estimate).any():
        _check_weights_are_used(function, columns[0], estimate[0], label)
    return Replicated(estimate, replicates, np.full(len(estimate), np.nan))


def _validate_number(result: object, label: object) -> float:
    if isinstance(result, float):
        return result
    with suppress(TypeError, ValueError):
        if (array := np.asarray(result)).size == 1 and array.dtype.kind in "iuf":
            return float(array.item())
    raise DataError(
        f"The function {label!r} must return one number, but returned {reprlib.repr(result)}. For several "
        "numbers, pass a list of functions."
    )


def _check_weights_are_used(
    function: StatisticFunction, values: np.ndarray, estimate: float, label: object
) -> None:
    """Raise if `function` returns `estimate` even for weights that are all NaN."""
    is_unchanged = False
    with suppress(Exception), np.errstate(all="ignore"):
        is_unchanged = bool(function(values.copy(), np.full(len(values), np.nan)) == estimate)
    if is_unchanged and np.ptp(values):
        raise DataError(
            f"The function {label!r} ignores its second argument, the weights, so its sampling error would "
            "be 0. Use them, as in `np.average(values, weights=weights)`."
        )
