"""The latent class model and the unconstrained mixture Rasch model."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from bayesirt.data import Responses
from bayesirt.latent.class_shares import ClassShares
from bayesirt.latent.normal_mixture import NormalMixture
from bayesirt.measurement import MeasurementModel
from bayesirt.measurement.class_items import ClassDifficulties, ClassItems, ClassProbabilities
from bayesirt.models.mixtures.base import Mixture
from bayesirt.parameters import PARAMETER_SPECS, ParameterSpec


class _ClassItemMixture(Mixture):
    """A mixture with class-specific items. The classes are numbered by their location at the optimum."""

    _item_map_type: ClassVar[type[ClassItems]]

    def _get_fixable_items(self, data: Responses) -> dict[str, np.ndarray]:
        item_map = self._build_item_map(data)
        return {
            column: item_mask
            for name, item_mask in item_map.get_class_specific_columns().items()
            for column in item_map.list_class_columns(name)
        }

    def _compute_max_class_count(self, data: Responses) -> int:
        """Return the largest class count whose parameters do not exceed the patterns' degrees of freedom."""
        parameters_per_class = int(data.max_score.sum()) + 1 + len(self._distribution_specs)
        return max(math.prod((data.max_score + 1).tolist()) // parameters_per_class, 1)

    def _build_parts(self, data: Responses, shares: ClassShares) -> tuple[MeasurementModel, NormalMixture]:
        item_map = self._build_item_map(data)
        measurement = MeasurementModel(item_map.build_curves(self.fixed, self.priors), item_map)
        if self._uses_grid:
            return measurement, NormalMixture.from_settings(shares, self.starts, self.fixed, self.priors)
        return measurement, NormalMixture(shares, self.starts)

    def _build_item_map(self, data: Responses) -> ClassItems:
        return self._item_map_type(data.item_ids, data.max_score, self.classes)


class LatentClass(_ClassItemMixture):
    """The latent class model: each class has its own probability of each score on each item.

    Responses are independent within a class, and there is no continuous ability. `Fit.items` has the columns
    ``probability_class1``, ...: the probability of a correct response, or the expected score as a proportion
    of the item's maximum. A class's ``location`` is the logit of their mean.

    Parameters
    ----------
    data, classes, predictors, starts, layout
        As in `MixtureRasch`.
    priors : mapping, optional
        A `Prior` for "intercept" and "gap" (the logits, as in `IRT`), "coefficient" or "share".
    fixed : mapping, optional
        "intercept_class1", "gap1_class1", ... by item; "share"; or "coefficient".

    See Also
    --------
    class_profiles : The probabilities by class and item.
    classify : Each person's class probabilities.
    MixtureRasch : Classes on one Rasch scale.

    References
    ----------
    Lazarsfeld, P. F., & Henry, N. W. (1968). *Latent structure analysis*. Houghton Mifflin.

    Examples
    --------
    >>> fit = birt.LatentClass(birt.datasets.load("pisa_math"), 2, starts=2).fit("ml", seed=1)
    >>> fit.items()[["probability_class1", "probability_class2"]].head(3).round(2)
             probability_class1  probability_class2
    item
    M192Q01                0.25                0.71
    M406Q01                0.19                0.76
    M406Q02                0.05                0.57
    """

    _item_map_type = ClassProbabilities
    _checks_keys = False


class UnconstrainedMixtureRasch(_ClassItemMixture):
    """The mixture Rasch model: each latent class has its own item difficulties and a normal ability.

    `Fit.items` has the columns ``difficulty_class1``, ..., in logits, which have a mean of 0 in each class.
    On that scale, ability in a class has the mean ``location`` and the SD ``sd``.

    Parameters
    ----------
    data, classes, predictors, starts, layout
        As in `MixtureRasch`.
    priors : mapping, optional
        A `Prior` for "intercept" (slope·(location − difficulty)), "gap", "sd", "coefficient" or "share".
    fixed : mapping, optional
        "slope" or "intercept_class1", "gap1_class1", ... by item; "sd" by class; "share"; or "coefficient".
    grid : Grid, optional
        The quadrature nodes within each class, in SDs from its location.

    See Also
    --------
    classes : Summarise the classes.
    MixtureRasch : Classes that share the item difficulties.
    dif : Item differences between observed groups.

    References
    ----------
    Rost, J. (1990). Rasch models in latent classes: An integration of two approaches to item analysis.
    *Applied Psychological Measurement*, 14, 271-282.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right").select(items="S[12]*")
    >>> fit = birt.UnconstrainedMixtureRasch(data, 2, starts=2).fit("ml", seed=1)
    >>> birt.classes(fit)["share"].round(1).tolist()
    [0.6, 0.4]
    """

    _item_map_type = ClassDifficulties
    _distribution_specs: ClassVar[Mapping[str, ParameterSpec]] = {"sd": PARAMETER_SPECS["sd"]}
    _extra_fixable_names = "slope", "sd"
    _uses_grid = True
