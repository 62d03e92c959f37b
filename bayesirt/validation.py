"""Validation of arguments, and the size limits that docs/limits.md lists."""

from collections.abc import Collection
from numbers import Integral, Real

from bayesirt.errors import ModelError, suggest_name

#: The maximum number of elements in one array of draws: 4 GB.
MAX_VALUES = 500_000_000
#: A fit holds several arrays of draws, with one value for each parameter.
MAX_PARAMETERS = 250_000
#: The factorisation of a dense Hessian takes cubic time.
MAX_DENSE_PARAMETERS = 10_000


def validate_integer(
    name: str, value: object, minimum: int = 1, error_type: type[ValueError] = ModelError
) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise error_type(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def validate_probability(name: str, value: object, error_type: type[ValueError] = ModelError) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise error_type(f"`{name}` must lie between 0 and 1, such as 0.95, not {value!r}.")
    return float(value)


def check_choice(
    name: str, value: object, choices: Collection[str], error_type: type[ValueError] = ModelError
) -> None:
    """Raise unless `value`, the argument `name`, is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise error_type(f"Unknown `{name}` {value!r}. {suggest_name(value, choices)}")


def validate_request_size(name: str, count: int, values_per_draw: int, minimum: int = 1) -> int:
    """Return `count`, a number of draws, after checking that they have at most `MAX_VALUES` elements."""
    if (value_count := validate_integer(name, count, minimum) * values_per_draw) > MAX_VALUES:
        raise ModelError(
            f"{name}={count:,} would need {8 * value_count / 1e9:,.1f} GB, for {values_per_draw:,} values "
            f"each. Request at most {MAX_VALUES // values_per_draw:,} draws."
        )
    return int(count)


def check_parameter_limit(parameter_count: int, dense_reason: str = "") -> None:
    """Raise if a model has too many free parameters. `dense_reason` is any cause of a dense Hessian."""
    limit = min(MAX_PARAMETERS, MAX_DENSE_PARAMETERS) if dense_reason else MAX_PARAMETERS
    if parameter_count > limit:
        raise ModelError(
            f"The model has {parameter_count:,} free parameters, and the limit is {limit:,}"
            f"{dense_reason and f' with {dense_reason}'}. Choose a simpler family, or calibrate subsets of "
            "the items and link them with `anchors`."
        )


def check_memory_limit(request: str, value_count: int, remedy: str) -> None:
    """Raise if `request` would allocate more than `MAX_VALUES` elements."""
    if value_count > MAX_VALUES:
        raise ModelError(
            f"{request} would need about {8 * value_count / 1e9:,.1f} GB, and the limit is "
            f"{8 * MAX_VALUES / 1e9:g} GB. {remedy}"
        )


def check_curve_memory(item_count: int, ability_count: int, values_per_cell: int) -> None:
    """Raise unless `values_per_cell` numbers for each item and ability fit in memory."""
    check_memory_limit(
        f"The curves of {item_count:,} items at {ability_count:,} abilities",
        item_count * ability_count * values_per_cell,
        "Request fewer `items`, or fewer abilities in `theta`.",
    )
