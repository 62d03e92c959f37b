"""Replication schemes, which generate replicates from strata and sampling units."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesirt.survey.sampling_units import SamplingUnits

ZONE_METHODS = ("zones", "zones-once")
MAX_HALF_SAMPLES = 512


class ReplicationScheme(NamedTuple):
    """Replicate r multiplies the weights in unit u of stratum h by 1 + by_unit[u, r] + by_stratum[h, r].

    The second term keeps the jackknife sparse, for any stratum size.
    """

    by_unit: np.ndarray | sparse.csr_array
    by_stratum: sparse.csr_array | None
    coefficients: np.ndarray


def build_jackknife(sample: SamplingUnits) -> ReplicationScheme:
    """Delete each unit in turn, and upweight the other units of its stratum."""
    stratum = sample.stratum
    size = sample.sizes[stratum]
    by_stratum = sparse.csr_array((1 / (size - 1), (stratum, np.arange(len(size)))))
    return ReplicationScheme(
        sparse.diags_array(-size / (size - 1), format="csr"), by_stratum, (size - 1) / size
    )


def build_paired_jackknife(sample: SamplingUnits) -> ReplicationScheme:
    """In each stratum of two units in turn, drop the first and double the second."""
    signs = np.tile([-1.0, 1.0], len(sample.sizes))
    by_unit = sparse.csr_array((signs, (np.arange(len(signs)), sample.stratum)))
    return ReplicationScheme(by_unit, None, np.ones(len(sample.sizes)))


def build_half_samples(sample: SamplingUnits, fay: float) -> ReplicationScheme:
    """Weight the two units of each stratum by 2 − ρ and ρ, in the order of a Hadamard column."""
    n_strata = len(sample.sizes)
    order = min(2 ** n_strata.bit_length(), MAX_HALF_SAMPLES)
    # Hadamard column 0 is constant, and is skipped. Reusing a column for several strata does not bias the
    # variance.
    signs = linalg.hadamard(order, float)[1 + np.arange(n_strata) % (order - 1)]
    by_unit = (1 - fay) * np.stack([signs, -signs], axis=1).reshape(-1, order)
    return ReplicationScheme(by_unit, None, np.full(order, 1 / (order * (1 - fay) ** 2)))


def build_bootstrap(sample: SamplingUnits, n_replicates: int, seed: int) -> ReplicationScheme:
    """Rao and Wu's rescaled bootstrap: draw all but one of each stratum's units, with replacement."""
    rng = np.random.default_rng(seed)
    counts = [rng.multinomial(n - 1, np.full(n, 1 / n), n_replicates).T * (n / (n - 1)) for n in sample.sizes]
    return ReplicationScheme(np.concatenate(counts) - 1, None, np.full(n_replicates, 1 / n_replicates))
