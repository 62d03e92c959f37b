"""Each person's ability on each dimension."""

import pandas as pd

from bayesirt.data import Responses
from bayesirt.results import Fit
from bayesirt.scoring.joint_scores import compute_joint_scores


def dimension_scores(
    fit: Fit, *, data: Responses | None = None, ci_prob: float | None = None, progressbar: bool = True
) -> pd.DataFrame:
    """Estimate each person's ability on each dimension and on any general factor, as posterior means (EAP).

    Parameters
    ----------
    fit : Fit
        A fit of `Multidimensional`.
    data : Responses, optional
        New persons, on some or all of the fit's items.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataFrame
        By (``person``, ``dimension``): ``ability``, ``ability_sd``, a normal interval from those two, and
        ``n_responses`` to the items of that dimension.

    See Also
    --------
    abilities : Also scores from each dimension's own items.
    plausible_values : Joint draws for statistics of groups.

    Notes
    -----
    Each score uses the responses on all dimensions, so scores correlate more than the abilities do. After
    "nuts" and "advi" they include the uncertainty of the parameters; after "ml" and "map" they condition on
    the optimum.

    Examples
    --------
    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.Multidimensional(data, "mode", family="Rasch").fit("ml", seed=1)
    >>> birt.dimension_scores(fit)[["ability", "ability_sd"]].head(2).round(1)
                      ability  ability_sd
    person dimension
    1      want          -1.2         0.6
           do             0.4         0.6
    """
    return compute_joint_scores(fit, data, ci_prob, progressbar)
