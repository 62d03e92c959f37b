"""Distances between models and their hierarchical clustering."""

import numpy as np
import pandas as pd
import scipy
from scipy.spatial.distance import pdist, squareform

from bayesirt.errors import ModelError
from bayesirt.uncertainty.model_error import check_estimate_table
from bayesirt.uncertainty.study import ScalingStudy


def model_distances(study: ScalingStudy | pd.DataFrame, statistic: str = "mean") -> pd.DataFrame:
    """Compute the mean absolute difference between each pair of models' estimates, over the groups.

    Parameters
    ----------
    study : ScalingStudy or DataFrame
        A scaling study, or a table from any source with a row for each group and a column for each model.
    statistic : str
        "mean", "sd", or a percentile such as "p10".

    Returns
    -------
    DataFrame
        A symmetric model × model matrix, in the units of the estimates.

    See Also
    --------
    plot_model_dendrogram : Cluster the models by these distances.
    model_error : The variation between models by group.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> import pandas as pd
    >>> by_model = pd.DataFrame({"1PL": [510, 490], "2PL": [512, 488], "3PL": [517, 483]}, ["A", "B"])
    >>> birt.model_distances(by_model)
         1PL  2PL  3PL
    1PL  0.0  2.0  7.0
    2PL  2.0  0.0  5.0
    3PL  7.0  5.0  0.0
    """
    table = study.by_model(statistic) if isinstance(study, ScalingStudy) else study
    check_estimate_table(table)
    distances = squareform(pdist(table.to_numpy(float).T, "cityblock")) / len(table)
    return pd.DataFrame(distances, table.columns, table.columns)


def compute_ward_linkage(distances: pd.DataFrame) -> np.ndarray:
    """Return SciPy's linkage matrix for Ward clustering of `distances`."""
    if len(distances) < 2:
        raise ModelError("Clustering requires at least two models.")
    return scipy.cluster.hierarchy.linkage(squareform(distances.to_numpy()), "ward")
