"""The design covariance of the totals of sparse values, as a product of two sparse matrices."""

from collections.abc import Iterator

from scipy import sparse

from bayesirt.survey.design import Design
from bayesirt.survey.replicates import GeneratedReplicates, SuppliedReplicates
from bayesirt.validation import check_memory_limit

type FactorPair = tuple[sparse.csr_array, sparse.csr_array]


def factorise_total_covariance(design: Design, values: sparse.csr_array) -> FactorPair:
    """Return (left, right), with ``left.T @ right`` equal to ``design.total_covariance(values)``.

    A jackknife keeps the sparsity of `values`. Other replicates give one dense row each.
    """
    pairs = [
        pair
        for rows, replicates in design.refine_jackknife().blocks
        for pair in _iterate_factor_pairs(
            replicates, values if len(rows) == values.shape[0] else values[rows]
        )
    ]
    left, right = (sparse.vstack(factors, format="csr") for factors in zip(*pairs, strict=True))
    return left, right


def _iterate_factor_pairs(
    replicates: SuppliedReplicates | GeneratedReplicates, values: sparse.csr_array
) -> Iterator[FactorPair]:
    coefficients = sparse.diags_array(replicates.coefficients, format="csr")
    if isinstance(replicates, SuppliedReplicates) or not sparse.issparse(replicates.scheme.by_unit):
        check_memory_limit(
            f"The {coefficients.shape[0]:,} replicates of {values.shape[1]:,} parameters",
            6 * coefficients.shape[0] * values.shape[1],
            "Use fewer replicates, or declare the clusters and a jackknife.",
        )
        deviations = sparse.csr_array(replicates.compute_total_deviations(values))
        yield coefficients @ deviations, deviations
        return
    by_unit, by_stratum, _ = replicates.scheme
    unit_terms = sparse.csr_array(by_unit.T @ replicates.unit_sums) @ values
    yield coefficients @ unit_terms, unit_terms
    if by_stratum is not None:
        # Expanding the square avoids adding a stratum's dense total to each of its replicates.
        totals, scaled = replicates.stratum_sums.tocsr() @ values, by_stratum @ coefficients
        cross_terms = scaled @ unit_terms + (scaled @ by_stratum.T) @ totals / 2
        yield from ((cross_terms, totals), (totals, cross_terms))
