"""Curves of binary items, with or without a fit: their locally optimal weights, and their projections."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.aliases import ItemSelector, Numbers
from bayesirt.core.data_items import PooledItems
from bayesirt.errors import ModelError, format_labels, suggest_name, warn
from bayesirt.families import Family, family_named
from bayesirt.intervals import Interval
from bayesirt.labels import check_unique_labels, find_indices
from bayesirt.measurement.fixed_values import read_fixed_item_values
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.scoring.groups import compute_normal_weights
from bayesirt.scoring.precision import validate_abilities
from bayesirt.uncertainty.least_squares import solve_least_squares
from bayesirt.validation import check_curve_memory

_NODES = np.linspace(-6, 6, 241)
# The weight of the squared difference in means, relative to 1 for the squared distance: in effect a
# constraint.
_MEAN_PENALTY = 1e5
_DRAW_COUNT = 200


@dataclass(frozen=True, eq=False)
class Curves:
    """The item response functions of binary items, with known parameters.

    Create them with `Curves.of`. Every function that accepts `Curves` also accepts a `Fit`.

    See Also
    --------
    project_curves : The closest curves of another family.
    optimal_weights : The weight of each response.
    misspecification_bias : The bias under the wrong curves.

    Examples
    --------
    >>> birt.Curves.of("3PL", slope=1, intercept=[-1, 0, 1], guessing=0.2)
    <Curves: 3 items, '3PL'>
    """

    items: ItemCurves
    columns: Values

    @classmethod
    def of(cls, family: str | Family, table: pd.DataFrame | None = None, **parameters: Numbers) -> Curves:
        """Create curves from their parameters, in the form η = slope·θ + intercept.

        Parameters
        ----------
        family : str or Family
            A family for binary items, such as one of `FAMILIES`.
        table : DataFrame, optional
            A row for each item, like `Fit.items` or the result of `project_curves`.
        **parameters
            A number, or one for each item, by name. Without a `table` the items are numbered from 1.

        Returns
        -------
        Curves
            One curve for each item.

        Examples
        --------
        >>> birt.Curves.of("2PL", slope=[0.8, 1.2], intercept=0)
        <Curves: 2 items, '2PL'>
        """
        family = _validate_binary_family(family)
        if unknown := [name for name in parameters if name not in family.parameters]:
            raise ModelError(
                f"{family.name} has no parameter {format_labels(unknown)}. "
                f"{suggest_name(unknown[0], family.parameters)}"
            )
        if table is None:
            table = pd.DataFrame(
                index=pd.RangeIndex(1, 1 + max(map(np.size, parameters.values()), default=1))
            )
        elif not isinstance(table, pd.DataFrame):
            raise ModelError("`table` must be a DataFrame. Pass single parameters by name, as in slope=1.")
        check_unique_labels(table.index, "Items", "Give each item one row.")
        values = {name: table[name].tolist() for name in family.parameters if name in table} | parameters
        item_spec = [family] * len(table), table.index.rename("item"), np.ones(len(table), int)
        fixed_values = read_fixed_item_values(values, *item_spec)
        if missing := [name for name in family.parameters if np.isnan(fixed_values[name]).any()]:
            raise ModelError(f"Curves of the {family.name} need {format_labels(missing)} for every item.")
        return cls(
            ItemCurves(item_spec[1], item_spec[2], item_spec[0], item_spec[0], fixed_values, {}), fixed_values
        )

    def __repr__(self) -> str:
        families = format_labels(dict.fromkeys(family.name for family in self.items.families))
        return f"<Curves: {len(self.labels)} items, {families}>"

    @property
    def labels(self) -> pd.Index:
        return self.items.labels

    def get_binary_item_indices(self, items: ItemSelector) -> np.ndarray:
        """Return the indices of `items`, or of all items if None. Raise if any is not binary."""
        item_indices = (
            np.arange(len(self.labels)) if items is None else find_indices(items, self.labels, "item")
        )
        if (is_polytomous := self.items.max_score[item_indices] > 1).any():
            raise ModelError(
                "This is defined for binary items, unlike "
                f"{format_labels(self.labels[item_indices[is_polytomous]])}. Choose others with `items=`, or "
                "fit data.dichotomise()."
            )
        return item_indices

    def compute_probabilities(
        self, theta: np.ndarray, item_indices: np.ndarray, order: int = 0
    ) -> list[np.ndarray]:
        """Return P as items × `theta`, followed by the first `order` derivatives of its logit."""
        check_curve_memory(len(item_indices), len(theta), 8 * (order + 1))
        log_probabilities, *derivatives = self.items.compute_log_probabilities(
            self.columns, theta, order, item_indices
        )
        return [np.exp(log_probabilities[1]), *(derivative[1] - derivative[0] for derivative in derivatives)]


def convert_to_curves(source: object) -> Curves:
    if isinstance(source, Fit):
        source.model.measurement.check_unidimensional()
        pooled = PooledItems(source.model)
        return Curves(pooled.curves, pooled.compute_values(source.point))
    if not isinstance(source, Curves):
        raise ModelError(f"This needs a Fit, or birt.Curves.of(family, ...), not {type(source).__name__}.")
    return source


def optimal_weights(
    curves: Curves | Fit,
    theta: Numbers | None = None,
    *,
    items: ItemSelector | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """Compute the locally optimal item weights, P′/(P(1 − P)).

    This is the weight of a correct response in the maximum likelihood estimate of an ability near θ. Under
    the 1PL and 2PL it is the slope. Under other families it varies with ability: with guessing, for example,
    a hard item counts little for persons of low ability.

    Parameters
    ----------
    curves : Curves or Fit
        The curves of binary items.
    theta : float or sequence, optional
        The abilities, on the scale of the item parameters. By default, −4 to 4 in steps of 0.1.
    items : label, list of labels or glob, optional
        The items to include. By default, all.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``item``, ``ability``): ``probability`` and ``weight``; from a fit, with the weight's uncertainty.

    See Also
    --------
    plot_optimal_weights : Plot the weights.
    information : The item information functions.

    References
    ----------
    Lord, F. M. (1980). *Applications of item response theory to practical testing problems*. Erlbaum.

    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> curves = birt.Curves.of("3PL", slope=1, intercept=0, guessing=0.2)
    >>> birt.optimal_weights(curves, [-2, 0, 2]).round(2)
                  probability  weight
    item ability
    1    -2.0             0.3    0.40
          0.0             0.6    0.83
          2.0             0.9    0.97
    """
    source, theta = convert_to_curves(curves), validate_abilities(theta)
    item_indices = source.get_binary_item_indices(items)
    check_curve_memory(len(item_indices), len(theta), 2 * _DRAW_COUNT if isinstance(curves, Fit) else 16)
    index = pd.MultiIndex.from_product([source.labels[item_indices], theta], names=["item", "ability"])
    probability, weight = (values.ravel() for values in source.compute_probabilities(theta, item_indices, 1))
    if not isinstance(curves, Fit):
        return pd.DataFrame({"probability": probability, "weight": weight}, index)
    interval = Interval.from_probability(ci_prob)
    weight_draws = [
        Curves(source.items, draw).compute_probabilities(theta, item_indices, 1)[1].ravel()
        for draw in curves.select_draws(_DRAW_COUNT)
    ]
    columns = {"probability": probability} | interval.summarise_draws("weight", np.array(weight_draws))
    return interval.build_table(
        columns | ({"weight": weight} if curves.is_optimum else {}), index, weighted=curves.weighted
    )


def project_curves(
    curves: Curves | Fit, family: str | Family, *, items: ItemSelector | None = None
) -> pd.DataFrame:
    """Find the curves of `family` that are closest to the given curves and have the same item means.

    Both the mean and the squared distance are taken over a standard normal ability.

    Parameters
    ----------
    curves : Curves or Fit
        The curves of binary items.
    family : str or Family
        The family to approximate them with.
    items : label, list of labels or glob, optional
        The items to include. By default, all.

    Returns
    -------
    DataFrame
        By item: the family's parameters, and ``distance``, the root mean squared difference in probability.
        ``Curves.of(family, table)`` converts it to curves.

    See Also
    --------
    plot_projection : Plot the curves and their projections.
    misspecification_bias : The resulting bias in ability.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> curves = birt.Curves.of("4PL", slope=1, intercept=0, guessing=0.25, slipping=0.1)
    >>> birt.project_curves(curves, "2PL").round(3)
          slope  intercept  distance
    item
    1     0.597      0.327     0.012
    """
    source, family = convert_to_curves(curves), _validate_binary_family(family)
    item_indices = source.get_binary_item_indices(items)
    target = source.compute_probabilities(_NODES, item_indices)[0]
    parameters = _fit_projections(family, target, source.labels[item_indices])
    distance = np.sqrt(
        (_compute_probability(family, parameters) - target) ** 2 @ compute_normal_weights(_NODES)
    )
    return pd.DataFrame(parameters | {"distance": distance}, source.labels[item_indices])


def _validate_binary_family(family: str | Family) -> Family:
    family = family_named(family)
    # On a binary item the graded response model is the 2PL.
    family = family.binary or (family_named("2PL") if family.ordered else family)
    if family.is_polytomous:
        raise ModelError(f"This is defined for binary items, and {family.name!r} is polytomous.")
    return family


def _compute_probability(family: Family, parameters: Mapping[str, np.ndarray]) -> np.ndarray:
    return compute_exp(family.compute_log_probabilities(_NODES[None], parameters)[0][1])


def _fit_projections(family: Family, target: np.ndarray, labels: pd.Index) -> dict[str, np.ndarray]:
    """Return the parameters by item. `target` is items × nodes."""
    check_curve_memory(len(target), len(_NODES), 8 + 2 * len(family.parameters))
    names = [name for name in family.parameters if not (name == "slope" and family.unit_slope)]
    specs, weights = [family.kind(name) for name in names], compute_normal_weights(_NODES)
    # Each item is a separate problem, unless the items share a parameter.
    target = target[None] if family.common else target[:, None]

    def unpack_parameters(x: np.ndarray) -> dict[str, np.ndarray]:
        columns = x.reshape(-1, len(names)).T
        return {"slope": np.ones(columns.shape[1])} | dict(zip(names, columns, strict=True))

    def compute_residuals(penalty: float, problems: np.ndarray, x: np.ndarray) -> np.ndarray:
        probability = _compute_probability(family, unpack_parameters(x))
        difference = probability.reshape(*x.shape[:2], -1) - target[problems]
        return np.dstack([difference * np.sqrt(weights), np.sqrt(penalty) * (difference @ weights)])

    x = np.tile(np.array([spec.start for spec in specs], float), (*target.shape[:2], 1))
    bounds, is_common = np.transpose([spec.optimizer_bounds for spec in specs]), np.isin(names, family.common)
    if "slope" in names and "slope" not in family.common:
        # A curve with asymptotes can stop at a local optimum on its way through the slope 0.
        x[target @ (weights * _NODES) < 0, names.index("slope")] *= -1
        x = x.clip(*bounds)
    # Start with a small penalty: far from the optimum, the full penalty makes the problem ill-conditioned.
    for penalty in (1, _MEAN_PENALTY):
        x, is_converged = solve_least_squares(partial(compute_residuals, penalty), x, bounds, is_common)
    if not is_converged.all():
        items = format_labels(labels[np.broadcast_to(~is_converged, len(labels))])
        warn(f"The projections of {items} onto the {family.name} did not converge, so they are approximate.")
    parameters = unpack_parameters(x)
    return {name: parameters[name] for name in family.parameters}
