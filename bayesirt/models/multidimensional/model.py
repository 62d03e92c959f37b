"""The multidimensional model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, ItemSelector, ItemSets, Label
from bayesirt.core.checks import check_keying, check_links
from bayesirt.core.identification import check_anchored_population
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.families import Family, family_named
from bayesirt.formulas import FormulaDesign
from bayesirt.latent import ModelData, PersonDesign
from bayesirt.latent.factor_structures import FACTOR_SPECS, GENERAL, STRUCTURES
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.measurement import Anchors, ItemCurves
from bayesirt.measurement.dimension_assignment import DimensionAssignment
from bayesirt.measurement.factor_loadings import LOADING_SPECS, FactorLoadings
from bayesirt.models.irt import IRT
from bayesirt.models.item_model import ItemModel, check_node_count
from bayesirt.models.multidimensional import identification
from bayesirt.parameters import Prior, Values
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.two_tier import TwoTier, is_two_tier_efficient
from bayesirt.results import Fit
from bayesirt.validation import check_choice

# The families whose optimum the two-tier rule's estimator finds from a one-factor pilot.
_TWO_TIER_FAMILIES = ("GPCM", "2PL", "GRM", "Rasch")
_INITIAL_NODE_COUNT = 256


class Multidimensional(ItemModel):
    """A confirmatory multidimensional item response model, with several jointly normal abilities.

    Each item measures the dimensions that `dimensions` assigns to it. With free slopes, each factor has mean
    0 and SD 1 in the reference group, apart from testlet factors, whose SDs are free. The abilities are
    integrated out by expectation propagation or by two-tier quadrature.

    Parameters
    ----------
    data : Responses
        Its survey, if any, weights the likelihood and corrects the draws for the design.
    dimensions : mapping, name or DataFrame
        From each dimension to its items (labels or globs), or the name of an item column. A DataFrame of 0
        and 1, by item and dimension, allows cross-loadings. Under a structure with a general factor, an item
        in no dimension measures only that factor.
    structure : {"correlated", "higher-order", "testlet", "bifactor", "nested"}
        "correlated": each item measures its dimension, and the dimensions correlate freely. "higher-order":
        they correlate through one general factor. "testlet": each item measures a general factor plus its
        dimension, with one slope, and each dimension has a free SD. "bifactor": the two have separate
        slopes. "nested": the same, but the dimensions correlate with each other.
    priors : mapping, optional
        A `Prior` by parameter name. Those of "correlation" and "loading" apply to (1 + r)/2, and
        ``Prior("Beta", alpha=η, beta=η)`` gives the correlations the LKJ(η) prior.
    fixed : mapping, optional
        By parameter name, a number for all, or a mapping by item, dimension, pair of dimensions or group.
    family : str, Family or mapping
        As in `IRT`. The default, "GPCM", is the 2PL on items scored 0 or 1. "Rasch" fixes the slopes at 1 and
        frees the factors' SDs.
    nodes : int, optional
        The number of nodes of a two-tier quadrature. Under expectation propagation, the minimum number of
        samples for each person that correct the integration error. By default, as many as accuracy requires.
    groups, reference, predictors, anchors, monotone, layout, formula, free_by_group, hierarchical_priors
        As in `IRT`. Each group has its own means, SDs and correlations. Each dimension has its own
        coefficients and random effects, unless the structure has a general factor, which then has them.

    See Also
    --------
    dimension_correlations : The latent correlations.
    general_share : The general factor's share of the common variance.
    summarise_slopes : The slopes by dimension.
    select_dimension : One dimension as a unidimensional fit.

    References
    ----------
    Bradlow, E. T., Wainer, H., & Wang, X. (1999). A Bayesian random effects model for testlets.
    *Psychometrika*, 64, 153-168.

    Gibbons, R. D., & Hedeker, D. R. (1992). Full-information item bi-factor analysis. *Psychometrika*, 57,
    423-436.

    Minka, T. P. (2001). Expectation propagation for approximate Bayesian inference. *Proceedings of the
    Seventeenth Conference on Uncertainty in Artificial Intelligence*, 362-369.

    Reckase, M. D. (2009). *Multidimensional item response theory*. Springer.

    Examples
    --------
    The item column "mode" separates wanting to be aggressive from doing so:

    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> birt.dimension_correlations(fit)[["correlation"]].round(2)
                  correlation
    first second
    want  do             0.77
    """

    distribution: MultivariateNormal

    def __init__(
        self,
        data: Responses,
        dimensions: ItemSets | pd.DataFrame,
        structure: str = "correlated",
        *,
        priors: Mapping[str, Prior] | None = None,
        fixed: Mapping[str, Any] | None = None,
        grid: Grid | None = None,
        family: str | Family | Mapping[Any, str | Family] = "GPCM",
        nodes: int | None = None,
        groups: ColumnSelector | None = None,
        reference: Label | None = None,
        predictors: ColumnSelector = (),
        anchors: Fit | pd.DataFrame | Anchors | None = None,
        monotone: bool | None = None,
        layout: PersonDesign | None = None,
        formula: str | Sequence[str] | FormulaDesign | None = None,
        free_by_group: Mapping[str, ItemSelector | Mapping[Label, ItemSelector]] | None = None,
        hierarchical_priors: bool | Literal["invariant"] = True,
    ) -> None:
        _check_options(structure, grid, nodes)
        self.structure, self.nodes = structure, nodes
        self.reference, self.monotone, self.hierarchical_priors = reference, monotone, hierarchical_priors
        data = self._set_design(data, family, groups, predictors, anchors, layout, formula, free_by_group)
        self._assignment = assignment = DimensionAssignment.from_spec(dimensions, data)
        identification.check_assignment(structure, assignment)
        self.dimensions = assignment.to_setting()
        names, general_count, slope_name, _ = STRUCTURES[structure]
        self._slope_name = slope_name if general_count or assignment.has_cross_loadings else None
        specs = {name: FACTOR_SPECS[name] for name in names}
        specs |= {name: spec for name, spec in LOADING_SPECS.items() if name == self._slope_name}
        factors = pd.Index([GENERAL]) if general_count else assignment.dimensions
        measurement, effects = self._build_measurement(
            data, priors, fixed, grid, specs, free_by_group, factors
        )
        if "correlation" in self.priors and self.priors["correlation"].signature != ("Beta", "alpha", "beta"):
            raise ModelError('The prior for "correlation" must be like Prior("Beta", alpha=2, beta=2).')

        curves, split = measurement.virtual_items, self.formula and self.formula.split
        item_indices = split.item_indices if split else np.arange(data.n_items)
        loadings = FactorLoadings(assignment.select_items(item_indices, curves.labels), general_count)
        if self._slope_name:
            loadings = loadings.with_further_slopes(
                self._slope_name, curves, data.item_ids[item_indices], self.fixed
            )
            identification.check_composite_items(loadings, curves)
        distribution = MultivariateNormal.from_settings(
            structure,
            loadings,
            self.layout,
            effects,
            self._list_population_defaults(),
            self.fixed,
            self.priors,
        )
        identification.check_specific_factors(distribution, curves)
        identification.check_rotation(distribution)
        rule = self._select_rule(data, distribution)
        is_fixed = nodes is not None and isinstance(rule, TwoTier)
        super().__init__(
            data,
            self._add_invariant_priors(replace(measurement, loadings=loadings), distribution.factors),
            distribution,
            rule,
            effects,
            is_quadrature_fixed=is_fixed,
        )
        self._check_specification()

    def one_factor(self) -> IRT:
        """Return the unidimensional model of the same data, to compare with this one.

        Returns
        -------
        IRT
            The model with one ability. Of `priors` and `fixed`, it keeps the entries for item parameters.

        See Also
        --------
        compare : Compare the two fits.

        Examples
        --------
        >>> model = birt.Multidimensional(birt.datasets.load("bfi"), "scale", family="GRM")
        >>> type(model.one_factor()).__name__
        'IRT'
        """
        item_names = {*self._fixable_items, *self._item_curves.parameter_names.values()}
        priors, fixed = (
            {n: v for n, v in settings.items() if n in item_names} for settings in (self.priors, self.fixed)
        )
        settings = {n: v for n, v in self.settings.items() if n not in ("dimensions", "structure", "nodes")}
        settings |= {"priors": priors, "fixed": fixed}
        return IRT(self.data, **settings)

    def _check_scales(self, model_data: ModelData, curves: ItemCurves) -> None:
        identification.check_overlap(self.distribution, self.model_data)
        is_member, factor_count = self._assignment.is_member, len(self.distribution.factors)
        masks = np.ones((1, self.data.n_items), bool) if self.distribution.general_count else is_member.T
        for index, mask in enumerate(masks):
            # An item with cross-loadings may oppose one of its dimensions.
            if (is_simple := mask & (is_member.sum(axis=1) < 2)).sum() > 1:
                self._check_keying(curves, is_simple)
            subset, indices = (
                ModelData(self.data.select(items=mask), model_data.covariates),
                slice(index, None, factor_count),
            )
            try:
                check_links(subset, curves, self.distribution, "mean" in self.fixed, mask, indices)
                check_anchored_population(subset, self.distribution, indices)
            except DataError as error:
                raise DataError(
                    f"In dimension {format_labels([self.distribution.factors[index]])}: {error}"
                ) from None

    def _check_keying(self, curves: ItemCurves, mask: np.ndarray) -> None:
        data = self.data.select(items=mask)
        check_keying(
            data,
            curves.has_free_parameter[mask],
            curves.is_nominal[mask],
            lambda: IRT(data, "GPCM", groups=self.groups).estimate_slope_z(),
        )

    def _list_learned_levels(self, families: list[Family], fixed_values: Values) -> list[str]:
        # A level for `slope` alone would not follow the scale of an item's further slopes.
        return [
            n
            for n in super()._list_learned_levels(families, fixed_values)
            if n != "slope" or not self._slope_name
        ]

    def _list_population_defaults(self) -> dict[str, np.ndarray]:
        """Return the means and SDs by group and factor that identify the scales, with NaN for the others."""
        general_count, labels = STRUCTURES[self.structure].general_count, self.layout.labels
        loadings = FactorLoadings(self._assignment, general_count)
        is_main = np.arange(loadings.factor_mask.shape[1]) < (
            general_count or len(self._assignment.dimensions)
        )
        is_anchor = self._assignment.items.isin(self.anchors.table.index if self.anchors else ())
        is_anchored = np.isin(np.arange(len(is_main)), loadings.main_factors[is_anchor])
        has_unit = is_anchored | ([family.unit_slope for family in self._families] @ loadings.factor_mask)
        has_unit |= ~is_main & (self._slope_name is None)
        mean, sd = np.full((2, len(labels), len(is_main)), np.nan)
        reference = self.layout.get_reference_index(self.reference)
        mean[reference, ~is_anchored], mean[:, ~is_main], sd[reference, ~has_unit] = 0, 0, 1
        return {"mean": mean, "sd": sd}

    def _select_rule(self, data: Responses, distribution: MultivariateNormal) -> Quadrature:
        """Return the exact two-tier rule where it applies, and otherwise expectation propagation."""
        if (
            self.structure in ("bifactor", "higher-order")
            and distribution.is_standard
            and not (self.formula or self._assignment.has_cross_loadings)
            and set(self._families) <= set(map(family_named, _TWO_TIER_FAMILIES))
            and is_two_tier_efficient(data, distribution)
        ):
            return TwoTier(int(self.nodes or _INITIAL_NODE_COUNT))
        return ExpectationPropagation.from_data(data, distribution.factor_loadings, self.nodes)

    def _check_method(self, method: str) -> None:
        if method == "ml" and identification.is_weakly_identified(self.distribution.factor_loadings):
            raise ModelError(
                f'With two dimensions that contain all the items, "ml" cannot estimate the {self.structure} '
                'structure: the likelihood barely identifies the general factor. "nuts", "advi" and "map" '
                'can, through their priors. Or use structure="correlated", or assign some items to no '
                "dimension."
            )


def _check_options(structure: object, grid: object, nodes: object) -> None:
    check_choice("structure", structure, STRUCTURES)
    if grid is not None:
        raise ModelError("A `grid` is for one ability. Give a number of `nodes` instead.")
    check_node_count(nodes)
