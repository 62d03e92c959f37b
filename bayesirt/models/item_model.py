"""The arguments that models of continuous abilities share: families, groups, formulas and anchors."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector
from bayesirt.core.checks import check_clusters, check_items
from bayesirt.core.identification import check_degrees_of_freedom
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels
from bayesirt.families import Family, family_named
from bayesirt.formulas import FormulaDesign
from bayesirt.formulas.assembly import (
    build_virtual_items,
    find_targets,
    list_replaced_columns,
    validate_free_by_group,
)
from bayesirt.formulas.effects import EffectsBuilder
from bayesirt.formulas.identification import check_facets_connected, check_identification
from bayesirt.latent import (
    ModelData,
    PersonDesign,
    PredictedDistribution,
)
from bayesirt.latent.model_data import validate_responses
from bayesirt.measurement import Anchors, ItemCurves, ItemMap, MeasurementModel
from bayesirt.measurement.assignment import assign_families, check_families
from bayesirt.measurement.fixed_values import get_fixable_columns, read_fixed_item_values
from bayesirt.measurement.invariant_priors import add_invariant_priors
from bayesirt.measurement.score_range import extend_score_ranges
from bayesirt.models.anchors import validate_anchors
from bayesirt.models.base import Model
from bayesirt.models.irt_formulas import centre_random_effects, split_anchors, validate_formula
from bayesirt.parameters import PARAMETER_SPECS, Effects, FixedEffect, ParameterSpec, Prior, Values
from bayesirt.parameters.levels import MIN_SLOPE_COUNT, add_level_priors
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.quadrature import Grid
from bayesirt.quadrature.segments import MAX_TOTAL_ERROR
from bayesirt.results import Fit

# With this multiple of the root of the number of persons, independent priors of the intercepts move the
# origin of an easy test by about one standard error.
_MIN_INVARIANT_ITEM_RATIO = 5
_MIN_NODE_COUNT, _MAX_NODE_COUNT = 16, 2**15
_MAX_CORRELATION_ERROR = 0.5


class ItemModel(Model):
    """A constructor calls `_set_design`, `_build_measurement` and finally `_check_specification`."""

    distribution: PredictedDistribution
    monotone: bool | None
    hierarchical_priors: bool | Literal["invariant"]

    def check_data(self) -> None:
        curves, unsplit_data = self._item_curves, self.model_data
        if self.formula is not None:
            if (integrated := self.model_data.covariates.integrated_effects) and integrated.multipliers:
                raise ModelError(
                    "These persons have levels of a random effect that the model was not built with. "
                    "Construct it again from the text of its `formula`."
                )
            # The item checks apply to item-specific free values, which a column replaced by a formula lacks.
            replaced = list_replaced_columns(self.formula, curves)
            curves = curves.with_fixed_values({name: np.zeros(self.data.n_items) for name in replaced})
            unsplit_data = ModelData(self.data, self.model_data.covariates)
        check_items(self.data, MeasurementModel(curves), check_keys=False)
        self._check_scales(unsplit_data, curves)
        check_degrees_of_freedom(
            self.model_data,
            self.measurement.virtual_items,
            self.parameter_count - sum(term.scores.free_count for term in self.effects.random_terms),
        )
        check_clusters(self.model_data, self.layout.labels)

    def get_resolved_settings(self) -> dict[str, Any]:
        return self.settings | ({"hierarchical_priors": "invariant"} if self._has_invariant_priors else {})

    def get_ml_model(self) -> Self:
        curves = self.measurement.virtual_items
        is_monotone_by_default = self.monotone is None and curves.families != curves.declared_families
        return self.replace(monotone=False) if is_monotone_by_default else self

    @abstractmethod
    def _check_scales(self, model_data: ModelData, curves: ItemCurves) -> None:
        """Check each ability's keying and links. The arguments have the data's items, not virtual ones."""

    def _check_fit(self, fit: Fit) -> Iterator[str]:
        if (error := fit.idata.attrs.get("loglik_error", 0)) > MAX_TOTAL_ERROR:
            yield (
                f"The log-likelihood has a sampling error of about {error:.1f}, so differences below "
                f"{3 * error:.0f} in the criteria are unreliable. A larger `nodes` reduces it."
            )
        if fit.method == "ml" and "correlation" in fit.get_names():
            errors = fit.idata["standard_error"]["correlation"].to_series()
            if len(pairs := errors.index[errors > _MAX_CORRELATION_ERROR]):
                yield (
                    f"The correlations {format_labels(pairs)} have standard errors above "
                    f"{_MAX_CORRELATION_ERROR}, so their estimates are arbitrary. Add persons with responses "
                    'on both dimensions, merge dimensions with few informative items, or use method="nuts".'
                )

    def _set_design(
        self,
        data: Responses,
        family: str | Family | Mapping[Any, str | Family] | None,
        groups: ColumnSelector | None,
        predictors: ColumnSelector,
        anchors: Fit | pd.DataFrame | Anchors | None,
        layout: PersonDesign | None,
        formula: str | Sequence[str] | FormulaDesign | None,
        free_by_group: Mapping[str, Any] | None,
    ) -> Responses:
        """Validate and store the arguments. Return `data` with the score ranges that the model uses."""
        data = validate_responses(data)
        if (choice := self.hierarchical_priors) not in (True, False, "invariant"):
            raise ModelError(f'`hierarchical_priors` must be True, False or "invariant", not {choice!r}.')
        has_many_items = data.n_items > _MIN_INVARIANT_ITEM_RATIO * data.n_persons**0.5 > 0
        self._has_invariant_priors = choice == "invariant" or (bool(choice) and has_many_items)
        self.anchors = None if anchors is None else validate_anchors(anchors, data)
        if self.anchors is not None:
            max_score = self.anchors.table["max_score"]
            if (max_score > data.items["max_score"][max_score.index]).any():
                data = data.with_items(max_score.to_frame())
        group_columns = layout.columns if layout else [] if groups is None else data.columns(groups)
        self.formula = validate_formula(formula, predictors, data, group_columns, free_by_group)
        has_formula = self.formula is not None and bool(self.formula.formulas)
        self.layout = layout or PersonDesign.from_responses(data, groups, () if has_formula else predictors)
        self.groups, self.predictors = self.layout.columns or None, self.layout.predictors.columns
        self.family = dict(family.items()) if hasattr(family, "items") else family  # type: ignore[union-attr]
        self._declared_families = assign_families(self.family, data.item_ids, self.anchors)
        self._families = self._make_families_monotone(self._declared_families, data.item_ids)
        data = extend_score_ranges(data, self._families, self.anchors.table.index if self.anchors else ())
        check_families(self._families, data)
        return data

    def _build_measurement(
        self,
        data: Responses,
        priors: Mapping[str, Prior] | None,
        fixed: Mapping[str, Any] | None,
        grid: Grid | None,
        other_specs: Mapping[str, ParameterSpec],
        free_by_group: Mapping[str, Any] | None,
        factors: pd.Index | None = None,
    ) -> tuple[MeasurementModel, Effects]:
        """Return the curves without loadings, and the effects. Those on persons apply to each of `factors`.

        `other_specs` has the parameters of the other parts.
        """
        design, families = self.formula, self._families
        specs = [
            (name, family.kind(name)) for family in dict.fromkeys(families) for name in family.parameters
        ]
        nestable_names = [*dict(specs), *["mean", "sd"] * (factors is None)]
        other_specs = {**other_specs} | (
            {"coefficient": PARAMETER_SPECS["coefficient"]} if self.predictors else {}
        )
        specs, other_names = [*specs, *other_specs.items()], [*other_specs]
        builder = None
        if design is not None and design.formulas:
            builder = EffectsBuilder(
                design, find_targets(design.parameters, families, data.max_score, factors)
            )
            specs, other_names = specs + builder.prior_specs, other_names + builder.fixable_names
        fixable_items = get_fixable_columns(families, data.max_score)
        self._set_common_arguments(priors, fixed, grid, specs, fixable_items, other_names, nestable_names)

        fixed_values = read_fixed_item_values(self.fixed, families, data.item_ids, data.max_score)
        item_priors = add_level_priors(self.priors, self._list_learned_levels(families, fixed_values))
        curves = ItemCurves(
            data.item_ids, data.max_score, families, self._declared_families, fixed_values, item_priors
        )
        self._item_curves = curves = self.anchors.fix_items(curves) if self.anchors else curves
        self.free_by_group = (
            validate_free_by_group(free_by_group, curves, self.layout) if free_by_group else None
        )
        if builder:
            effects = centre_random_effects(
                builder.build_effects(self.fixed, self.priors), builder.design, data
            )
        else:
            effects = self._build_predictor_effects(factors)
        if design is not None:
            curves = build_virtual_items(
                design, curves, fixed_values, data, effects, self.layout, self.free_by_group or {}
            )
        split = design.split if design else None
        return MeasurementModel(
            curves, split or ItemMap(), anchors=split_anchors(self.anchors, split)
        ), effects

    def _check_specification(self) -> None:
        for parameter in self.parameters:
            parameter.check_prior()
        if self.formula is not None and self.data.n_responses:
            if "mean" not in self.fixed:
                check_facets_connected(self.formula, self.data, self.model_data.data)
            check_identification(
                self.model_data, self.measurement.virtual_items, self.distribution, self.effects
            )

    def _make_families_monotone(self, families: list[Family], item_ids: pd.Index) -> list[Family]:
        if self.monotone and not any(family.monotone for family in families):
            raise ModelError("`monotone` applies to the 3PLQ and 4PLQ only, and no item has either family.")
        is_anchor = item_ids.isin(self.anchors.table.index if self.anchors else ())
        default_family = family_named("4PLQ") if self.monotone is None else None
        return [
            family.monotone
            if family.monotone and not is_fixed and (self.monotone or family is default_family)
            else family
            for family, is_fixed in zip(families, is_anchor, strict=True)
        ]

    def _list_learned_levels(self, families: list[Family], fixed_values: Values) -> list[str]:
        """Return the parameters whose default prior has a learned level."""
        has_random_terms = bool(self.formula and self.formula.random_terms)
        if not self.hierarchical_priors or (has_random_terms and not self._has_invariant_priors):
            return []
        has_own_slope = ["slope" in f.parameters and "slope" not in (*f.common, *f.priors) for f in families]
        slope_count = np.count_nonzero(np.isnan(fixed_values.get("slope", 0.0)) & has_own_slope)
        # Anchors set the unit of the scale themselves.
        learns_scale = not self.anchors and int(slope_count) >= MIN_SLOPE_COUNT
        return ["guessing", "slipping", *["slope"] * learns_scale]

    def _add_invariant_priors(
        self, measurement: MeasurementModel, factors: pd.Index | None = None
    ) -> MeasurementModel:
        if not self._has_invariant_priors:
            return measurement
        return add_invariant_priors(measurement, factors, self.priors)

    def _build_predictor_effects(self, factors: pd.Index | None) -> Effects:
        coding, spec = self.layout.predictors, PARAMETER_SPECS["coefficient"]
        if not coding.columns:
            return Effects()
        names = [""] if factors is None else factors.map(str).tolist()
        labels = [f"{name}: " + coding.labels if name else coding.labels for name in names]
        all_labels = labels[0].append(labels[1:])
        values = broadcast_to_labels("coefficient", self.fixed.get("coefficient"), all_labels, "predictor")
        terms = []
        for index, row in enumerate(values.reshape(len(names), -1)):
            term = FixedEffect.from_coding("mean", coding, spec, self.priors, row)
            if factors is not None:
                coefficients = replace(term.coefficients, labels=labels[index])
                term = replace(
                    term, coefficients=coefficients, parameter_name=names[index], factor_index=index
                )
            terms.append(term)
        return Effects(terms)


def check_node_count(nodes: object) -> None:
    if nodes is not None and not (
        isinstance(nodes, Integral) and _MIN_NODE_COUNT <= int(nodes) <= _MAX_NODE_COUNT
    ):
        raise ModelError(
            f"`nodes` must be an integer from {_MIN_NODE_COUNT} to {_MAX_NODE_COUNT:,}, not {nodes!r}."
        )
