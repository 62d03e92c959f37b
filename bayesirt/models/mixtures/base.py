"""The argument handling and the checks that the mixture models share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from bayesirt.aliases import ColumnSelector
from bayesirt.core.checks import check_clusters, check_items
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels
from bayesirt.latent import PersonDesign
from bayesirt.latent.class_shares import SHARE_SPEC, ClassShares
from bayesirt.latent.classes import ClassDistribution
from bayesirt.latent.model_data import validate_responses
from bayesirt.measurement import MeasurementModel
from bayesirt.measurement.class_items import RASCH
from bayesirt.models.base import Model
from bayesirt.models.mixtures.degeneracy import MIN_CLASS_SIZE, compute_class_sizes, find_degenerate_classes
from bayesirt.parameters import PARAMETER_SPECS, ParameterSpec, Prior
from bayesirt.quadrature import Grid
from bayesirt.quadrature.class_nodes import ClassNodes
from bayesirt.quadrature.grid import build_default_grid
from bayesirt.results import Fit
from bayesirt.validation import validate_integer


class Mixture(Model):
    """Each person belongs to one of several latent classes, which are numbered from 1 by location."""

    #: The parameters that `priors` accepts, other than those of the items and the shares.
    _distribution_specs: ClassVar[Mapping[str, ParameterSpec]] = {}
    #: The names that `fixed` accepts, other than those of the item columns and the shares.
    _extra_fixable_names: ClassVar[tuple[str, ...]] = ()
    #: Whether ability varies within classes.
    _uses_grid: ClassVar[bool] = False
    #: Whether all items measure one ability, so that a negative item-rest correlation suggests a wrong key.
    _checks_keys: ClassVar[bool] = True

    def __init__(
        self,
        data: Responses,
        classes: int,
        *,
        priors: Mapping[str, Prior] | None = None,
        fixed: Mapping[str, Any] | None = None,
        grid: Grid | None = None,
        predictors: ColumnSelector = (),
        starts: int = 20,
        layout: PersonDesign | None = None,
    ) -> None:
        data = validate_responses(data)
        self.classes, self.starts = (
            validate_integer("classes", classes),
            validate_integer("starts", starts, 0),
        )
        if grid is not None and not self._uses_grid:
            raise ModelError(f"`grid` does not apply to a {type(self).__name__}. Omit it.")
        self.layout = layout or PersonDesign.from_responses(data, None, predictors)
        self.predictors = self.layout.predictors.columns

        item_specs = {name: RASCH.kind(name) for name in ("intercept", "gap")}
        share_specs = {"share": SHARE_SPEC}
        if self.predictors:
            share_specs["coefficient"] = PARAMETER_SPECS["coefficient"]
        specs = list({**item_specs, **share_specs, **self._distribution_specs}.items())
        fixable_names = [*self._extra_fixable_names, *share_specs]
        self._set_common_arguments(priors, fixed, grid, specs, self._get_fixable_items(data), fixable_names)
        # A calibration without persons has no responses, and its class count was checked when it was fitted.
        if data.n_responses and self.classes > (limit := self._compute_max_class_count(data)):
            raise ModelError(
                f"These items can identify at most {limit} class{'es' * (limit > 1)} in this model, "
                f"not {self.classes}. Use fewer `classes`, or more items."
            )
        shares = ClassShares.from_settings(self.layout, self.classes, self.fixed, self.priors)
        super().__init__(
            data,
            *self._build_parts(data, shares),
            ClassNodes(self.classes, (grid or build_default_grid(data)) if self._uses_grid else None),
            is_quadrature_fixed=grid is not None or not self._uses_grid,
        )

    def check_data(self) -> None:
        check_items(self.data, self.measurement, check_keys=self._checks_keys)
        check_clusters(self.model_data, self.layout.labels)

    @abstractmethod
    def _get_fixable_items(self, data: Responses) -> dict[str, np.ndarray]:
        """Return a mask of the items that have each column that `fixed` accepts."""

    @abstractmethod
    def _compute_max_class_count(self, data: Responses) -> int:
        """Return the number of classes that the items can identify, or at least `classes`."""

    @abstractmethod
    def _build_parts(
        self, data: Responses, shares: ClassShares
    ) -> tuple[MeasurementModel, ClassDistribution]: ...

    def _check_fit(self, fit: Fit) -> Iterator[str]:
        is_empty, is_coincident = find_degenerate_classes(fit)
        if is_empty.any():
            sizes = ", ".join(f"{size:.1f}" for size in compute_class_sizes(fit)[is_empty])
            yield (
                f"The classes {format_labels(np.flatnonzero(is_empty) + 1)} are empty, with expected sizes "
                f"{sizes} (minimum {MIN_CLASS_SIZE:g}). Fit fewer classes."
            )
        if is_coincident.any():
            pairs = "; ".join(f"{first + 1} and {second + 1}" for first, second in np.argwhere(is_coincident))
            yield f"The classes {pairs} coincide, or are statistically indistinguishable. Fit fewer classes."

    def _read_draw(self, draw: xr.Dataset | xr.DataTree) -> dict[str, Any]:
        values = super()._read_draw(draw)
        # With predictors, the parameter that `fixed` calls "share" is reported as "base_share".
        return values | ({"share": draw["base_share"].to_series()} if "base_share" in draw else {})
