"""The IRT model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, ItemSelector, Label
from bayesirt.core.checks import check_keying, check_links
from bayesirt.core.identification import check_anchored_population
from bayesirt.data import Responses
from bayesirt.estimation import find_optimum
from bayesirt.estimation.joint import compute_slope_errors
from bayesirt.families import Family
from bayesirt.formulas import FormulaDesign
from bayesirt.latent import LocationScale, ModelData, PersonDesign, get_distribution_class
from bayesirt.measurement import Anchors, ItemCurves
from bayesirt.models.item_model import ItemModel
from bayesirt.parameters import PARAMETER_SPECS, Prior
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.quadrature import Grid
from bayesirt.quadrature.interpolated_grid import build_initial_grid
from bayesirt.results import Fit


class IRT(ItemModel):
    """A unidimensional item response model: one ability, and a response curve for each item.

    The curves are in slope-intercept form, with the linear predictor η = slope·θ + intercept. Under the 2PL,
    P(correct) = 1/(1 + exp(−η)). The slope is the item's discrimination in the logistic metric, without the
    constant 1.7, and its difficulty is −intercept/slope. Ability θ has a mean and an SD in each group, and is
    integrated out by quadrature.

    Constructing the model only specifies it. ``print(model)`` shows its equations and priors, and `IRT.fit`
    estimates it.

    Parameters
    ----------
    data : Responses
        Its survey, if any, weights the likelihood and corrects the draws for the design.
    family : str, Family or mapping
        The item response function: one of `FAMILIES`, such as "2PL" or "3PL", for items scored 0 or 1;
        "Rasch" or "PCM" (partial credit), "RSM" (rating scale), "GPCM" and "GRSM" (the same two with item
        slopes), "GRM" (graded response), "sequential" or "nominal" for any number of scores; your own
        `Family`; or a mapping from items or globs to any of these. By default "2PL", or the family of the fit
        that gives the `anchors`.
    groups : name, list of names or glob, optional
        Person columns. Each group has its own mean and SD.
    reference : label, optional
        The group with mean 0 and SD 1; under "Rasch" and "RSM" its SD is free. By default, the first.
    predictors : name, list of names or glob
        Person columns for a latent regression of ability. Numeric columns other than 0/1 are centred, and
        text columns are contrasted with their first level.
    anchors : Fit or DataFrame, optional
        Another calibration, whose item parameters are fixed here. They then define the scale, so the
        reference group's mean and SD are estimated. A table is read like `Fit.items`, as exact values. The
        uncertainty of a fit is propagated.
    monotone : bool, optional
        Whether quadratic curves are constrained to be monotonic between θ = −3 and 3. By default only the
        4PLQ is, and not under "ml".
    priors : mapping, optional
        A `Prior` by parameter name, such as ``{"slope": Prior("LogNormal", mu=0, sigma=0.5)}``. See the
        manual's page on priors for the defaults, and for nested priors and priors by item.
    fixed : mapping, optional
        Parameters to fix, by name: one number for all, or a mapping by item or group, such as
        ``{"guessing": {"q1": 0}}``. None frees a parameter that would be fixed by default.
    grid : Grid, optional
        The quadrature nodes of ability. By default, the fewest that give an accurate likelihood.
    layout : PersonDesign, optional
        The groups and the coding of predictors. Omit it: it is derived from the data, or supplied by a saved
        fit.
    formula : str or list of str, optional
        A regression for ``ability``, ``sd``, ``difficulty`` or another item parameter, with fixed and random
        effects, such as ``"difficulty ~ format + (1 | item)"``. See the manual's page on formulas.
    free_by_group : mapping, optional
        By item parameter, the items whose value differs between the `groups`, or a mapping from a group to
        the items that have their own value in it: ``{"difficulty": ["q1", "q4"]}``.
    distribution : {"normal", "spline"}
        The shape of ability within groups. "spline" estimates one shape for all groups, which may be skewed
        or bimodal, and `Fit.population` then also gives its skewness and excess kurtosis.
    hierarchical_priors : bool or "invariant"
        Whether the default priors of slopes and asymptotes have hyperparameters that are estimated from the
        data. With "invariant", the item priors also depend on neither the origin nor the unit of any ability.
        True selects that where the items are many for the persons.

    See Also
    --------
    IRT.fit : Estimate the model.
    Multidimensional : Several abilities.
    Longitudinal : One ability on several occasions.
    CustomModel : Your own PyMC model.

    References
    ----------
    Andrich, D. (1978). A rating formulation for ordered response categories. *Psychometrika*, 43, 561-573.

    Bock, R. D. (1972). Estimating item parameters and latent ability when responses are scored in two or more
    nominal categories. *Psychometrika*, 37, 29-51.

    Bock, R. D., & Aitkin, M. (1981). Marginal maximum likelihood estimation of item parameters: Application
    of an EM algorithm. *Psychometrika*, 46, 443-459.

    De Boeck, P., & Wilson, M. (Eds.) (2004). *Explanatory item response models*. Springer.

    Masters, G. N. (1982). A Rasch model for partial credit scoring. *Psychometrika*, 47, 149-174.

    Muraki, E. (1992). A generalized partial credit model: Application of an EM algorithm. *Applied
    Psychological Measurement*, 16, 159-176.

    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Samejima, F. (1969). Estimation of latent ability using a response pattern of graded scores.
    *Psychometrika Monograph Supplement*, 17.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("lsat"), "2PL")
    >>> model.fit("ml", seed=1).items()[["slope", "difficulty"]].round(2)
           slope  difficulty
    item
    item1   0.99       -1.88
    item2   1.08       -0.75
    item3   1.71       -1.06
    item4   0.76       -0.64
    item5   0.74       -2.52
    """

    distribution: LocationScale

    def __init__(
        self,
        data: Responses,
        family: str | Family | Mapping[Any, str | Family] | None = None,
        *,
        priors: Mapping[str, Prior] | None = None,
        fixed: Mapping[str, Any] | None = None,
        grid: Grid | None = None,
        groups: ColumnSelector | None = None,
        reference: Label | None = None,
        predictors: ColumnSelector = (),
        anchors: Fit | pd.DataFrame | Anchors | None = None,
        monotone: bool | None = None,
        layout: PersonDesign | None = None,
        formula: str | Sequence[str] | FormulaDesign | None = None,
        free_by_group: Mapping[str, ItemSelector | Mapping[Label, ItemSelector]] | None = None,
        distribution: Literal["normal", "spline"] = "normal",
        hierarchical_priors: bool | Literal["invariant"] = True,
    ) -> None:
        distribution_class = get_distribution_class(distribution)
        self.reference, self.monotone, self.hierarchical_priors = reference, monotone, hierarchical_priors
        data = self._set_design(data, family, groups, predictors, anchors, layout, formula, free_by_group)
        latent_specs = {name: PARAMETER_SPECS[name] for name in ("mean", "sd")} | dict(
            distribution_class.shape_specs
        )
        measurement, effects = self._build_measurement(data, priors, fixed, grid, latent_specs, free_by_group)
        has_unit_slope = any(family.unit_slope for family in self._item_curves.families)
        reference_values = {
            "mean": np.nan if self.anchors else 0.0,
            "sd": np.nan if self.anchors or has_unit_slope else 1.0,
        }
        scale = self._item_curves.ability_scale
        population = distribution_class.from_settings(
            self.layout, effects, reference, reference_values, self.fixed, self.priors, scale
        )
        quadrature = grid or build_initial_grid(data).scale_range(scale)
        super().__init__(
            data,
            self._add_invariant_priors(measurement),
            population,
            quadrature,
            effects,
            is_quadrature_fixed=grid is not None,
        )
        self._check_specification()

    @property
    def settings(self) -> dict[str, Any]:
        # The attribute `distribution` is the part that the argument selects.
        return super().settings | {"distribution": self.distribution.name}

    def _check_scales(self, model_data: ModelData, curves: ItemCurves) -> None:
        check_keying(self.data, curves.has_free_parameter, curves.is_nominal, self.estimate_slope_z)
        check_links(model_data, curves, self.distribution, is_mean_declared="mean" in self.fixed)
        check_anchored_population(self.model_data, self.distribution)

    def estimate_slope_z(self) -> np.ndarray:
        """Return each item's slope over its standard error, under the GPCM with no fixed values.

        An informative prior excludes the modes of an adaptive test in which part of the scale is reflected.
        Each item's prior is then divided out, so that it hides no reversed item.
        """
        mu, sigma = 1.25, 0.5
        priors = {"slope": Prior("Normal", mu=mu, sigma=sigma)}
        gpcm = self.replace(
            family="GPCM",
            anchors=None,
            monotone=None,
            priors=priors,
            fixed={},
            grid=None,
            formula=None,
            free_by_group=None,
            distribution="normal",
        )
        result = find_optimum(gpcm, "map")
        precision = compute_slope_errors(result) ** -2
        information = np.maximum(precision - sigma**-2, 1)
        return (precision * result.values["slope"] - mu / sigma**2) / np.sqrt(information)

    def _complete_fixed_values(self, fixed: dict[str, Any]) -> dict[str, Any]:
        standard = {
            name: (parameter.labels, np.nan_to_num(parameter.fixed_values, nan=parameter.spec.start))
            for name, parameter in self.distribution.parameters.items()
        }
        if terms := self.effects.fixed_terms:
            # Unspecified person effects are 0, and unspecified item effects are drawn like item parameters.
            values = [
                np.nan_to_num(
                    t.coefficients.fixed_values / t.scale, nan=0 if t.target in standard else np.nan
                )
                for t in terms
            ]
            standard["coefficient"] = self.get_labels("coefficient"), np.concatenate(values)
        return fixed | {
            name: broadcast_to_labels(name, fixed.get(name, {}), labels, str(labels.name), defaults)
            for name, (labels, defaults) in standard.items()
        }
