"""The limited-information test of a whole model, M2, with its RMSEA and SRMSR."""

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import chdtrc

from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics.forms import MIN_CLUSTER_COUNT, assign_clusters, detect_strong_routing
from bayesirt.diagnostics.groups import Groups
from bayesirt.diagnostics.moments import MIN_RESPONDENT_COUNT, MomentModel
from bayesirt.diagnostics.table_derivatives import iterate_table_derivatives
from bayesirt.errors import ModelError
from bayesirt.parallel import limit_blas_threads
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import run_by_dimension

# Eigenvalues of the normalised Jacobian's Gram matrix below this are errors of the finite differences.
_RANK_TOLERANCE = 1e-9
_SOLVER_TOLERANCE, _MAX_ITERATIONS = 1e-4, 2000
# Beyond this many terms in one product with the covariance, the design-based statistic is used.
_MAX_PRODUCT_TERM_COUNT = 2e9


@run_by_dimension
def assess_model_fit(fit: Fit) -> pd.Series:
    """Test the fit of the whole model with the limited-information statistic M2, the RMSEA and the SRMSR.

    The test asks whether the model reproduces the proportion of each score and the covariance of each pair of
    items. It is M2 for complete binary data, and its variant C2 for polytomous items. Under booklets, each
    moment comes from the persons who took its items.

    Parameters
    ----------
    fit : Fit
        A fit of items with ordered scores, by any method.

    Returns
    -------
    Series
        ``m2`` with its ``df`` and ``p``, where a small ``p`` rejects the model; ``rmsea``, the misfit per
        degree of freedom; and ``srmsr``, the root mean squared residual correlation, for which 0.05 is a
        common limit. Under a survey or routing, ``m2`` is scaled and shifted to the mean and variance of
        chi-square, and ``attrs["adjusted"]`` is true. ``attrs["routed"]`` is true if the booklets depend
        strongly on ability.

        With several abilities, each dimension is tested separately, and the result is a DataFrame.

    Raises
    ------
    ModelError
        If the moments leave no degrees of freedom, or a survey has fewer than 8 clusters.

    See Also
    --------
    item_fit : Find the items that misfit.
    q3 : Find dependent pairs.
    compare : Relative fit.

    References
    ----------
    Cai, L., & Monroe, S. (2014). A new statistic for evaluating item response theory models for ordinal data
    (CRESST Report 839). University of California, Los Angeles.

    Maydeu-Olivares, A., & Joe, H. (2006). Limited information goodness-of-fit testing in multidimensional
    contingency tables. *Psychometrika*, 71, 713-732.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> birt.assess_model_fit(fit).round(2).to_dict()
    {'m2': 11.94, 'df': 5.0, 'p': 0.04, 'rmsea': 0.04, 'srmsr': 0.03}
    """
    check_ordered_scores(validate_fit(fit).model, "`assess_model_fit`")
    groups = Groups.from_fit(fit)
    with limit_blas_threads():
        moments = MomentModel(groups, detect_strong_routing(groups))
        scale = moments.conditional_variance**-0.5
        # Without the projection, the statistic of a routed test is conservative.
        jacobian = moments.build_jacobian(() if moments.is_routed else iterate_table_derivatives(groups))
        projection = _Projection(sparse.diags_array(scale) @ jacobian)
        if (df := moments.count - projection.rank) <= 0 or not len(moments.pair_sizes):
            raise ModelError(
                f"`assess_model_fit` has no degrees of freedom: the data give {moments.count} moments, and "
                f"the model has {fit.model.parameter_count} free parameters. It needs more items, or pairs "
                f"of items with more respondents (at least {MIN_RESPONDENT_COUNT}), or a simpler family."
            )
        lengths = np.diff(moments.forms.start)
        is_adjusted = bool(
            groups.model_data.has_survey
            or moments.is_routed
            or lengths @ lengths * moments.density.shape[1] > _MAX_PRODUCT_TERM_COUNT
        )
        rows = groups.group_data[0].rows
        cluster = assign_clusters(groups.model_data, rows) if is_adjusted else np.zeros_like(rows)
        residuals = moments.compute_residuals(cluster)
        projected = projection.project_values((residuals * scale).T)
        if is_adjusted:
            m2, p = _test_cluster_residuals(projected, np.bincount(cluster, moments.weight), df)
        else:
            m2 = _compute_quadratic_form(moments, scale, projection, projected[:, 0])
            p = chdtrc(df, m2)
    correlations = moments.compute_correlation_residuals(residuals.sum(axis=0))
    result = pd.Series(
        {
            "m2": m2,
            "df": df,
            "p": p,
            "rmsea": np.sqrt(max(m2 - df, 0) / (df * max(_compute_sample_size(moments) - 1, 1))),
            "srmsr": np.sqrt(np.average(correlations**2, weights=moments.pair_sizes)),
        },
        dtype=float,
    )
    result.attrs = {"adjusted": is_adjusted, "routed": moments.is_routed}
    return result


class _Projection:
    """The orthogonal projection on the moments' directions that the parameters cannot change."""

    def __init__(self, jacobian: sparse.csr_array) -> None:
        gram = (jacobian.T @ jacobian).toarray()
        norm = np.sqrt(np.where(gram.diagonal() > 1e-12, gram.diagonal(), np.inf))
        eigenvalues, eigenvectors = linalg.eigh(gram / norm / norm[:, None], driver="evd")
        is_kept = eigenvalues > _RANK_TOLERANCE
        self.rank, self._jacobian, self._transpose = int(is_kept.sum()), jacobian, jacobian.T
        self._factor = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]) / norm[:, None]

    def project_values(self, values: np.ndarray) -> np.ndarray:
        return values - self._jacobian @ (self._factor @ (self._factor.T @ (self._transpose @ values)))


def _compute_quadratic_form(
    moments: MomentModel, scale: np.ndarray, projection: _Projection, residual: np.ndarray
) -> float:
    """Return eᵀC⁺e for the projected `residual` e and its covariance C, by conjugate gradients."""

    def multiply_covariance(vector: np.ndarray) -> np.ndarray:
        projected = projection.project_values(vector)
        # The identity on the projection's null space keeps rounding errors there from growing.
        return (
            projection.project_values(scale * moments.multiply_covariance(scale * projected))
            + vector
            - projected
        )

    operator = LinearOperator((moments.count, moments.count), multiply_covariance, dtype=float)
    solution, status = cg(operator, residual, rtol=_SOLVER_TOLERANCE, maxiter=_MAX_ITERATIONS)
    if status:
        raise ModelError(
            f"The solver of `assess_model_fit` did not converge in {_MAX_ITERATIONS} iterations, as the "
            "moments are nearly collinear. Check `fit.items()` for extreme slopes."
        )
    return float(solution @ residual)


def _test_cluster_residuals(residuals: np.ndarray, sizes: np.ndarray, df: int) -> tuple[float, float]:
    """Return the adjusted statistic and its p-value, from `residuals` as moments × clusters.

    The products of different clusters' residuals have mean 0 under any dependence within clusters. The
    p-value matches three cumulants of their sum under random changes of each cluster's sign.
    """
    if len(sizes) < MIN_CLUSTER_COUNT:
        raise ModelError(
            f"`assess_model_fit` needs at least {MIN_CLUSTER_COUNT} clusters, and the sample has "
            f"{len(sizes)}. Declare smaller clusters, or a survey with weights only."
        )
    products, size_products = residuals.T @ residuals, np.outer(sizes, sizes)
    np.fill_diagonal(products, 0)
    np.fill_diagonal(size_products, 0)
    total, square_sum, cube_trace = (
        products.sum(),
        np.sum(products**2),
        np.sum(products @ products * products),
    )
    reference_df = np.clip(square_sum**3 / cube_trace**2, 1, df) if cube_trace > 0 else df
    p = chdtrc(reference_df, max(reference_df + total * np.sqrt(reference_df / square_sum), 0))
    # Misfit adds to every product, which would inflate `square_sum` and so bound the RMSEA.
    centred = products - size_products * total / size_products.sum()
    return max(df + total * np.sqrt(df / np.sum(centred**2)), 0), p


def _compute_sample_size(moments: MomentModel) -> float:
    """Return the mean effective number of respondents of a pair, summed over the groups."""
    group = np.unique(moments.unit_group[moments.pairs.first], return_inverse=True)[1]
    weight_sums = moments.pair_weights.sum(axis=1)
    variance_sums = np.einsum(
        "pq,pq,pq->p", moments.pair_weights, *(moments.variance[units] for units in moments.pairs[1:])
    )
    # The ratio of the two variances is Σw/Σw².
    sizes = weight_sums * variance_sums / moments.conditional_variance[moments.score_moment_count :]
    return float(np.sum(np.bincount(group, sizes) / np.bincount(group)))
