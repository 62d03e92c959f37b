"""The constrained mixture Rasch model."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from bayesirt.data import Responses
from bayesirt.latent.class_shares import ClassShares
from bayesirt.latent.located_classes import MAX_FINITE_SPACING, SPACING_SPEC, LocatedClasses
from bayesirt.measurement import ItemCurves, MeasurementModel
from bayesirt.measurement.class_items import RASCH
from bayesirt.measurement.fixed_values import get_fixable_columns, read_fixed_item_values
from bayesirt.models.mixtures.base import Mixture
from bayesirt.parameters import PARAMETER_SPECS, ParameterSpec
from bayesirt.results import Fit


class MixtureRasch(Mixture):
    """The constrained mixture Rasch model: latent classes that differ only in their location on one scale.

    Everyone in a class has the class's ``location`` as their ability, in logits, and all classes share the
    item parameters. Items with more than two scores follow the partial credit model. The locations increase
    with the class in every draw, and their mean over the persons is 0, unless an item's difficulty is fixed.

    Parameters
    ----------
    data : Responses
        Its survey, if any, weights the likelihood and corrects the draws for the design.
    classes : int
        The number of classes. Items scored 0 or 1 identify at most half their number, rounded up.
    predictors : name, list of names or glob
        Person columns that shift the log odds of each class against the first.
    priors : mapping, optional
        A `Prior` for "intercept", "gap", "spacing" (between adjacent locations), "coefficient" or "mean".
        For "share", ``Prior("Beta", alpha=α, beta=α)`` gives the Dirichlet(α) prior.
    fixed : mapping, optional
        Item parameters as in `IRT`, such as ``{"slope": {"essay*": 0.5}}``; "share" or "location", for all
        classes; "coefficient"; or "mean".
    starts : int
        The number of random starting points of the optimiser, besides those that add one class at a time. The
        optimum does not depend on the seed.
    layout : PersonDesign, optional
        The coding of predictors. Omit it: it is derived from the data, or supplied by a saved fit.

    See Also
    --------
    select_classes : Choose the number of classes.
    classes : Summarise the classes.
    classify : Each person's class probabilities.
    UnconstrainedMixtureRasch : Item difficulties that differ by class.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Lindsay, B., Clogg, C. C., & Grego, J. (1991). Semiparametric estimation in the Rasch model and related
    exponential response models, including a simple latent class model for item analysis. *Journal of the
    American Statistical Association*, 86, 96-107.

    Examples
    --------
    >>> fit = birt.MixtureRasch(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> birt.classes(fit)[["share", "location"]].round(2)
           share  location
    class
    1       0.61     -0.78
    2       0.39      1.21
    """

    distribution: LocatedClasses

    _distribution_specs: ClassVar[Mapping[str, ParameterSpec]] = {
        "spacing": SPACING_SPEC,
        "mean": PARAMETER_SPECS["mean"],
    }
    _extra_fixable_names = "location", "mean"

    def _get_fixable_items(self, data: Responses) -> dict[str, np.ndarray]:
        return get_fixable_columns([RASCH] * data.n_items, data.max_score)

    def _compute_max_class_count(self, data: Responses) -> int:
        """Return the largest K, checked up to `classes`, with 2K weighted scores in the longest booklet."""
        cells, slope = data.cells, self._build_curves(data).fixed_values["slope"]
        person = np.diff(np.append(0, data.max_score[cells.item].cumsum())[cells.start]).argmax()
        totals = np.zeros(1)
        for item in cells.item[cells.start[person] : cells.start[person + 1]]:
            weighted_scores = slope[item] * np.arange(data.max_score[item] + 1)
            if len(totals := np.unique(np.add.outer(totals, weighted_scores).round(9))) >= 2 * self.classes:
                break
        return max(len(totals) // 2, 1)

    def _build_parts(self, data: Responses, shares: ClassShares) -> tuple[MeasurementModel, LocatedClasses]:
        curves = self._build_curves(data)
        has_fixed_item = not curves.is_free["intercept"].all()
        distribution = LocatedClasses.from_settings(
            shares, self.starts, self.fixed, self.priors, has_fixed_item
        )
        return MeasurementModel(curves), distribution

    def _build_curves(self, data: Responses) -> ItemCurves:
        families = [RASCH] * data.n_items
        fixed_values = read_fixed_item_values(self.fixed, families, data.item_ids, data.max_score)
        return ItemCurves(data.item_ids, data.max_score, families, families, fixed_values, self.priors)

    def _check_fit(self, fit: Fit) -> Iterator[str]:
        yield from super()._check_fit(fit)
        if (
            self.distribution.spacing.free_count
            and (np.diff(fit.point["location"]) > MAX_FINITE_SPACING).any()
        ):
            yield (
                "A class with only zero or perfect scores has no finite location, which shifts the other "
                'locations. The shares and the classification are valid. For locations, use method="nuts" or '
                '"map".'
            )

    def _complete_fixed_values(self, fixed: dict[str, Any]) -> dict[str, Any]:
        # With fixed items the mean is free, and would be drawn from its prior.
        return {"mean": self.fixed.get("mean", 0.0)} | fixed
