"""Running summaries of named arrays over draws, in memory that does not grow with the number of draws."""

from dataclasses import dataclass, field

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt.diagnostics.groups import divide_or_nan
from bayesirt.intervals import Columns

# Smaller differences are rounding errors, and count as ties.
_TIE_TOLERANCE = 1e-9


@dataclass
class RunningMoments:
    """Running means and variances, ignoring values that are not finite."""

    sums: Columns = field(default_factory=dict)

    def add_values(self, values: Columns) -> None:
        for name, array in values.items():
            if name not in self.sums:
                self.sums[name] = np.zeros((3, *array.shape))
            _add_powers(self.sums[name].reshape(3, -1), array.ravel())

    def get_count(self, name: str) -> np.ndarray:
        return self.sums[name][0]

    def get_mean(self, name: str) -> np.ndarray:
        return divide_or_nan(self.sums[name][1], self.get_count(name))

    def get_variance(self, name: str) -> np.ndarray:
        count, total, square_sum = self.sums[name]
        return divide_or_nan(np.maximum(square_sum - total * self.get_mean(name), 0), count - 1)


@dataclass
class TailCounts:
    """The numbers of replicates that are not NaN, at least the observed value, and at most that value."""

    counts: Columns = field(default_factory=dict)

    def add_comparison(self, replicated: Columns, observed: Columns) -> None:
        for name, array in replicated.items():
            if name not in self.counts:
                self.counts[name] = np.zeros((3, *array.shape), np.int32)
            _add_tails(self.counts[name].reshape(3, -1), array.ravel(), observed[name].ravel())

    def get_p_value(self, name: str, is_two_sided: bool) -> np.ndarray:
        """Return a Monte Carlo p-value that counts the data as one replicate: two-sided, or upper-tailed."""
        count, above, below = self.counts[name]
        tail = 2 * (np.minimum(above, below) + 1) if is_two_sided else above + 1
        return np.where(count > 0, np.minimum(tail / (count + 1), 1), np.nan)


@compile_kernel()
def _add_powers(sums: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(values)):
        is_finite = abs(values[k]) < np.inf
        value = values[k] if is_finite else 0.0
        sums[0, k] += is_finite
        sums[1, k] += value
        sums[2, k] += value * value


@compile_kernel()
def _add_tails(counts: np.ndarray, replicated: np.ndarray, observed: np.ndarray) -> None:
    for k in range(len(replicated)):
        difference = replicated[k] - observed[k]
        is_above, is_below = difference >= -_TIE_TOLERANCE, difference <= _TIE_TOLERANCE
        counts[0, k] += is_above | is_below
        counts[1, k] += is_above
        counts[2, k] += is_below
