"""The calibrations that `trend` and `link` run internally."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.data import Responses
from bayesirt.equating.calibrations import Calibration
from bayesirt.equating.joint import joint_ml
from bayesirt.errors import DataError, ModelError, collect_warnings, format_labels, suggest_name, warn
from bayesirt.families import Family, family_named
from bayesirt.inference import SamplerOptions
from bayesirt.measurement import Anchors
from bayesirt.models import IRT

_METHODS = ("nuts", "advi", "map", "ml", "jml")
_APPROXIMATION_WARNING = "The normal approximation is poor"


@dataclass(frozen=True, eq=False)
class Calibrator:
    """Runs calibrations. `method` is a method of `IRT.fit`, or "jml"."""

    method: str
    rng: np.random.Generator
    progressbar: bool
    options: Mapping[str, Any] = field(default_factory=dict)
    #: By item label as text. The default is the Rasch model.
    families: Mapping[str, Family] = field(default_factory=dict)
    #: Whether `method` replaces the user's, who therefore cannot act on advice to choose another.
    is_substitute: bool = False

    @classmethod
    def from_options(cls, method: str, seed: Seed, progressbar: bool, options: Mapping[str, Any]) -> Self:
        if str(method).lower() not in _METHODS:
            raise ModelError(f"Unknown method {method!r}. {suggest_name(method, _METHODS)}")
        valid_names = [entry.name for entry in fields(SamplerOptions)]
        for name in options:
            if name not in valid_names:
                raise ModelError(
                    f"Unknown option {name!r}: it is neither `trend`'s nor the sampler's. "
                    f"{suggest_name(name, valid_names)}"
                )
        return cls(method.lower(), np.random.default_rng(seed), progressbar, options)

    def with_families(self, families: Mapping[str, Family]) -> Self:
        if self.method == "jml" and set(families.values()) != {family_named("Rasch")}:
            raise ModelError('method="jml" is for family="Rasch" only. Use method="ml" for other families.')
        return replace(self, families=families)

    @property
    def has_unit_slopes(self) -> bool:
        return all(family.unit_slope for family in self.families.values())

    @property
    def point_estimator(self) -> Self:
        """The estimator without sampling, for calibrations that only compare items."""
        # Free slopes and asymptotes keep their priors, without which a weak item may have no finite estimate.
        method = self.method if self.method in ("jml", "ml") else "ml" if self.has_unit_slopes else "map"
        return replace(self, method=method, options={}, is_substitute=method != self.method)

    def __call__(
        self,
        data: Responses,
        name: str,
        groups: ColumnSelector | None = None,
        anchors: pd.DataFrame | Anchors | None = None,
    ) -> Calibration:
        """Calibrate `data`, and prefix `name` to every warning and `DataError`."""
        try:
            with collect_warnings() as messages:
                if self.method == "jml":
                    assert not isinstance(anchors, Anchors)
                    fit = joint_ml(data, anchors=anchors, seed=self.rng)
                else:
                    model = IRT(data, self._get_family(data), groups=groups, anchors=anchors)
                    fit = model.fit(self.method, seed=self.rng, progressbar=self.progressbar, **self.options)
        except DataError as error:
            raise DataError(f"{name}: {error}") from None
        for message in messages:
            if not (self.is_substitute and str(message).startswith(_APPROXIMATION_WARNING)):
                warn(f"{name}: {message}")
        return Calibration.from_fit(fit)

    def _get_family(self, data: Responses) -> Family | dict[Any, Family]:
        by_item = {label: self.families.get(str(label), family_named("Rasch")) for label in data.item_ids}
        return by_item if len(distinct := set(by_item.values())) > 1 else distinct.pop()

    def calibrate_groups(self, overall: Calibration, by: ColumnSelector, name: str) -> dict[Any, Calibration]:
        """Calibrate each group of `by`, and shift it to its items' mean difficulty in `overall`."""
        groups = {}
        for label, group_data in overall.fit.data.split(by).items():
            has_all_scores = np.count_nonzero(group_data.category_counts, axis=1) > group_data.max_score
            if has_all_scores.sum() < 2:
                raise DataError(
                    f"{name}: the group {format_labels([label])} is too small to calibrate. Merge it with "
                    "another."
                )
            calibration = self.point_estimator(group_data.select(items=has_all_scores), f"{name}, {label}")
            item_indices = overall.data.item_ids.get_indexer(calibration.data.item_ids)
            shift = np.mean(overall.difficulty[:, item_indices] - calibration.difficulty, axis=1)
            groups[label] = calibration.with_steps(calibration.steps + shift[:, None, None])
        return groups
