"""The fields of a `Survey`, their validation, and the columns that they name."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Label, Numbers
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import match_names
from bayesirt.survey.sampling_units import SamplingUnitIndex
from bayesirt.survey.schemes import ZONE_METHODS
from bayesirt.validation import check_choice, validate_integer

METHODS = ("jackknife", "half-sample", "fay", "bootstrap", *ZONE_METHODS)
SCALINGS = ("total", "group", "equal")


class RoleColumns(NamedTuple):
    """The columns in each role, with globs expanded."""

    weight: list[Any]
    replicates: list[Any]
    cluster: list[Any]
    stratum: list[Any]


@dataclass(frozen=True, repr=False)
class SurveySpec:
    """The input of `build_design`. `Survey` documents the fields."""

    weight: Label | None = None
    replicates: ColumnSelector | None = None
    fay: float | None = None
    scale: Numbers | None = None
    cluster: ColumnSelector | None = None
    stratum: ColumnSelector | None = None
    method: str | None = None
    weight_scaling: str = "total"
    _: KW_ONLY
    n_replicates: int | None = None
    seed: int = 0
    roster: SamplingUnitIndex | None = field(default=None, compare=False)
    occasion: str | None = None
    parts: tuple[tuple[str, Self], ...] = ()

    def __post_init__(self) -> None:
        for name in ("weight", "replicates", "cluster", "stratum"):
            _check_column_names(name, getattr(self, name))
        for dataclass_field in fields(self):
            object.__setattr__(self, dataclass_field.name, _freeze_value(getattr(self, dataclass_field.name)))
        self._check_values()
        self._check_combination()

    @property
    def resolved_method(self) -> str:
        """`method`, or its default."""
        return self.method or ("jackknife" if self.fay is None else "fay")

    def list_nested_surveys(self) -> list[Self]:
        """Return this survey and, recursively, those of its stacked samples."""
        return [self, *(nested for _, part in self.parts for nested in part.list_nested_surveys())]

    def find_columns(self, names: Iterable[Any]) -> list[Any]:
        """Return the column names in `names` that the survey uses."""
        names = list(names)
        used_columns = [name for role in self.get_role_columns(names) for name in role]
        if self.parts:
            used_columns += match_names(self.occasion, names, "column for the survey's occasions")
            used_columns += [name for _, part in self.parts for name in part.find_columns(names)]
        return list(dict.fromkeys(used_columns))

    def get_role_columns(self, names: Iterable[Any]) -> RoleColumns:
        """Return the column names in `names` by role."""
        names = list(names)

        def match_columns(role: str, reserved: Iterable[Any] = ()) -> list[Any]:
            spec = getattr(self, role)
            return (
                []
                if spec is None
                else match_names(spec, names, f"column for the survey's `{role}`", reserved)
            )

        weight, cluster, stratum = match_columns("weight"), match_columns("cluster"), match_columns("stratum")
        if len(weight) > 1:
            raise DataError(f"`weight` must name one column, but matches {format_labels(weight)}.")
        replicates = match_columns("replicates", weight + cluster + stratum)
        if overlap := set(replicates) & {*weight, *cluster, *stratum}:
            raise DataError(
                f"The column {format_labels(overlap)} cannot be a replicate and have another role too."
            )
        return RoleColumns(weight, replicates, cluster, stratum)

    def _check_values(self) -> None:
        if self.method is not None:
            check_choice("method", self.method, METHODS, DataError)
        check_choice("weight_scaling", self.weight_scaling, SCALINGS, DataError)
        if self.fay is not None and not (isinstance(self.fay, Real) and 0 <= self.fay < 1):
            raise DataError(f"`fay` must be at least 0 and below 1 (PISA's is 0.5), not {self.fay!r}.")
        scales = self.scale if isinstance(self.scale, tuple) else (self.scale,)
        if self.scale is not None and not all(isinstance(c, int | float) and 0 < c < np.inf for c in scales):
            raise DataError(f"`scale` must be a positive number, or one per replicate, not {self.scale!r}.")
        if self.n_replicates is not None:
            validate_integer("n_replicates", self.n_replicates, 2, DataError)
        validate_integer("seed", self.seed, 0, DataError)

    def _check_combination(self) -> None:
        has_replicates = self.replicates is not None
        if self.fay is not None and self.resolved_method != "fay":
            raise DataError(
                f"`fay` is incompatible with the method {self.resolved_method!r}. Omit one of them."
            )
        if self.resolved_method == "fay" and self.fay is None:
            raise DataError("The method 'fay' needs its factor, such as `fay=0.5`.")
        if self.n_replicates is not None and (has_replicates or self.resolved_method != "bootstrap"):
            raise DataError("`n_replicates` requires `method='bootstrap'` and `replicates=None`.")
        if self.scale is not None and (not has_replicates or self.fay is not None):
            raise DataError("`scale` requires `replicates`, and is incompatible with `fay`.")
        if has_replicates and self.weight is None:
            raise DataError("`replicates` require the full-sample `weight`.")
        if (
            has_replicates
            and self.scale is None
            and (self.method in ZONE_METHODS or self.method is self.fay is None)
        ):
            raise DataError(
                "Specify the method of the `replicates`: `fay=` (0.5 in PISA, 0 for half samples), `scale=` "
                "(the factor on each squared deviation), or `method=` 'jackknife' or 'bootstrap'."
            )
        is_paired = self.resolved_method not in ("jackknife", "bootstrap")
        if is_paired and not has_replicates and self.stratum is None:
            raise DataError(
                f"The method {self.resolved_method!r} needs `stratum` and `cluster`, or `replicates`."
            )
        if self.resolved_method in ZONE_METHODS and not has_replicates and self.cluster is None:
            raise DataError(
                f"The method {self.resolved_method!r} needs `cluster`: the half of the zone, 0 or 1."
            )


def _freeze_value(value: object) -> object:
    """Convert `value` to tuples and Python scalars, which are hashable and JSON-serializable."""
    if isinstance(value, list | tuple | range | np.ndarray | pd.Index | pd.Series):
        return tuple(map(_freeze_value, value))
    return value.item() if isinstance(value, np.generic) else value


def _check_column_names(role: str, spec: object) -> None:
    names = spec if isinstance(spec, list | tuple | pd.Index) else [spec]
    if spec is not None and not (len(names) and all(isinstance(name, str | Integral) for name in names)):
        raise DataError(
            f"`{role}` takes column names, as a Survey contains no data. Pass the name of a column of values."
        )
