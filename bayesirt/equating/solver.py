"""Estimation of θ_reference = stretch·θ_new + shift from two calibrations of the same items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.equating.calibrations import Calibration
from bayesirt.errors import ModelError
from bayesirt.families import Family
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.parameters import Values

METHODS = ("mean", "haebara", "stocking-lord")
_CURVE_POINTS_PER_CHUNK, _MAX_ITERATIONS = 61_000, 300
_REDUCED_NODE_COUNTS, _PROBE_DRAW_COUNT = (11, 21), 10
#: The largest error that a reduced quadrature rule may add to a draw, in SDs of the draws.
_MAX_QUADRATURE_ERROR = 0.01
_DRAW_TOLERANCE = 1e-3
_MAX_EXACT_TESTLET_COUNT, _JACOBIAN_STEP = 60, 1e-5

#: Maps coefficients (rows × 2) to each item's contribution to the next update (rows × items × 2).
type ContributionFunction = Callable[[np.ndarray], np.ndarray]


class Solution(NamedTuple):
    """Rows of (shift, stretch), with the items' contributions to the first and the last update."""

    coefficients: np.ndarray
    initial_contributions: np.ndarray
    final_contributions: np.ndarray


@dataclass(frozen=True, eq=False)
class LinkItemParameters:
    """The parameters of the link items in one calibration. Each array in `values` is rows × items."""

    families: Sequence[Family]
    max_score: np.ndarray
    values: Values

    @classmethod
    def from_calibration(cls, calibration: Calibration, labels: pd.Index) -> Self:
        item_indices = calibration.data.item_ids.get_indexer(labels)
        values = {
            name: calibration.values[name][:, item_indices]
            for name in calibration.fit.get_names("item")
            if name in calibration.values
        }
        if not values:
            raise ModelError(
                "A link needs item parameters, and tabulated curves have none. Use ItemResponses."
            )
        return cls(
            [calibration.curves.declared_families[k] for k in item_indices],
            calibration.data.max_score[item_indices],
            values,
        )

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(
            self.families, self.max_score, {name: array[rows] for name, array in self.values.items()}
        )

    @cached_property
    def _flattened_curves(self) -> tuple[ItemCurves, Values]:
        """A curve for each row and item, with the parameter values in the same order."""
        row_count = len(next(iter(self.values.values())))
        values, families = {name: v.ravel() for name, v in self.values.items()}, [*self.families] * row_count
        labels, max_score = pd.RangeIndex(len(families)), np.tile(self.max_score, row_count)
        return ItemCurves(labels, max_score, families, families, values, {}), values

    def evaluate_curves(self, theta: np.ndarray, order: int = 0) -> list[np.ndarray]:
        """Return probabilities and, with `order` 1, their derivatives: scores × rows × items × `theta`."""
        row_count, item_count = len(theta), len(self.max_score)
        item_curves, values = self._flattened_curves
        log_p, *derivatives = item_curves.compute_log_probabilities(
            values, np.repeat(theta, item_count, axis=0), order
        )
        p = compute_exp(log_p)
        return [
            array.reshape(len(p), row_count, item_count, -1)
            for array in (p, *(p * array for array in derivatives))
        ]


@dataclass(frozen=True, eq=False)
class LinkSolver:
    """Compares curves at `theta` on the reference scale. The stretch is 1 unless `estimates_stretch`."""

    method: str
    estimates_stretch: bool
    theta: np.ndarray
    weight: np.ndarray
    #: The initial (shift, stretch), which also sets the size of the steps.
    start: tuple[float, float] = (0.0, 1.0)

    @classmethod
    def from_options(
        cls,
        method: str,
        estimates_stretch: bool,
        theta: np.ndarray,
        weights: str,
        start: tuple[float, float] = (0.0, 1.0),
    ) -> Self:
        z = (theta - start[0]) / start[1]
        return cls(method, estimates_stretch, theta, softmax(-(z**2) / 2 * (weights == "normal")), start)

    def solve_coefficients(
        self,
        reference: LinkItemParameters,
        new: LinkItemParameters,
        rows: np.ndarray,
        item_mask: np.ndarray,
        start: np.ndarray,
        tolerance: float,
    ) -> Solution:
        """Solve for (shift, stretch) in each of `rows`, using the items selected by `item_mask`."""
        point_count = 0 if self.method == "mean" else item_mask.size * len(self.theta)
        chunk_count = min(len(rows), 1 + point_count // _CURVE_POINTS_PER_CHUNK)
        build_function = (
            self._build_mean_contributions if self.method == "mean" else self._build_curve_contributions
        )
        solutions = [
            _iterate_to_convergence(
                build_function(
                    reference.select_rows(rows[chunk]), new.select_rows(rows[chunk]), item_mask[chunk]
                ),
                np.tile(start, (len(chunk), 1)),
                tolerance,
                self.start[1],
            )
            for chunk in np.array_split(np.arange(len(rows)), chunk_count)
        ]
        return Solution(*map(np.concatenate, zip(*solutions, strict=True)))

    def solve_draws(
        self, reference: LinkItemParameters, new: LinkItemParameters, row_count: int, estimate: np.ndarray
    ) -> Solution:
        """Solve for the estimates in row 0 and the draws in the other rows, starting at `estimate`.

        The draws' deviations from row 0 use fewer abilities, if that reproduces them in the first draws.
        """

        def solve_rows(solver: LinkSolver, count: int) -> Solution:
            item_mask = np.ones((count, len(new.max_score)), bool)
            return solver.solve_coefficients(
                reference, new, np.arange(count), item_mask, estimate, _DRAW_TOLERANCE
            )

        node_counts = [n for n in _REDUCED_NODE_COUNTS if 2 * n < np.count_nonzero(self.weight)]
        if self.method == "mean" or not node_counts:
            return solve_rows(self, row_count)
        exact = solve_rows(self, 1 + _PROBE_DRAW_COUNT)
        deviations = exact.coefficients - exact.coefficients[0]
        for solver in map(self._reduce_quadrature, node_counts):
            coefficients = solve_rows(solver, 1 + _PROBE_DRAW_COUNT).coefficients
            errors = np.abs(coefficients - coefficients[0] - deviations)
            if np.all(errors <= _MAX_QUADRATURE_ERROR * deviations.std(axis=0) + 1e-12):
                arrays = zip(solve_rows(solver, row_count), exact, strict=True)
                return Solution(*(reduced - reduced[0] + full[0] for reduced, full in arrays))
        return solve_rows(self, row_count)

    def solve_jackknife(
        self,
        reference: LinkItemParameters,
        new: LinkItemParameters,
        membership: sparse.csr_array,
        estimate: np.ndarray,
    ) -> np.ndarray:
        """Return the coefficients without each testlet. `membership` is testlets × items.

        The most influential testlets are solved exactly. The others take one Newton step from `estimate`.
        """

        def solve_rows(item_mask: np.ndarray, start: np.ndarray, tolerance: float) -> Solution:
            return self.solve_coefficients(
                reference, new, np.zeros(len(item_mask), int), item_mask, start, tolerance
            )

        changes, size = np.zeros((membership.shape[0], 2)), 1 + self.estimates_stretch
        if len(changes) > _MAX_EXACT_TESTLET_COUNT:
            all_items, step = np.ones((1, membership.shape[1]), bool), _JACOBIAN_STEP * self.start[1]
            contributions, *shifted = (
                solve_rows(all_items, estimate + offset, np.inf).initial_contributions[0, :, :size]
                for offset in step * np.eye(1 + size, 2, -1)
            )
            jacobian = np.sum(shifted - contributions, axis=1) / step
            remaining_share = 1 - membership.sum(axis=1)[:, None] / membership.shape[1]
            changes[:, :size] = membership @ contributions @ np.linalg.inv(jacobian) / remaining_share
        exact = np.argsort(-np.abs(changes).sum(axis=1), stable=True)[:_MAX_EXACT_TESTLET_COUNT]
        coefficients = estimate + changes
        coefficients[exact] = solve_rows(membership[exact].toarray() == 0, estimate, 1e-7).coefficients
        return coefficients

    def _reduce_quadrature(self, node_count: int) -> Self:
        """Return the solver with the Gaussian quadrature rule for `theta` and `weight`, by Golub-Welsch."""
        z = (self.theta - self.theta.mean()) / (np.ptp(self.theta) / 2 or 1)
        polynomials = np.polynomial.legendre.legvander(z, node_count - 1)
        basis = np.linalg.qr(np.sqrt(self.weight)[:, None] * polynomials).Q
        nodes, eigenvectors = np.linalg.eigh(basis.T * self.theta @ basis)
        return replace(self, theta=nodes, weight=eigenvectors[0] ** 2)

    def compute_rmsd(
        self, reference: LinkItemParameters, new: LinkItemParameters, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return each item's RMSD between its two linked curves, as a proportion of its maximum score."""
        estimate_row, theta = np.zeros(1, int), self.theta[None]
        difference = (
            reference.select_rows(estimate_row).evaluate_curves(theta)[0]
            - new.select_rows(estimate_row).evaluate_curves((theta - coefficients[0]) / coefficients[1])[0]
        )
        return (
            np.sqrt(np.tensordot(np.arange(len(difference)), difference, 1)[0] ** 2 @ self.weight)
            / new.max_score
        )

    def _build_mean_contributions(
        self, reference: LinkItemParameters, new: LinkItemParameters, item_mask: np.ndarray
    ) -> ContributionFunction:
        # Use intercepts, because difficulties are unbounded as a slope approaches zero.
        slope = reference.values["slope"]
        targets = np.stack([new.values["intercept"] - reference.values["intercept"], new.values["slope"]], -1)
        weights = (item_mask / np.sum(item_mask * slope, axis=1, keepdims=True))[..., None] * [
            1,
            self.estimates_stretch,
        ]
        return lambda coefficients: weights * (targets - slope[..., None] * coefficients[:, None])

    def _build_curve_contributions(
        self, reference: LinkItemParameters, new: LinkItemParameters, item_mask: np.ndarray
    ) -> ContributionFunction:
        """Gauss-Newton updates: Haebara compares score probabilities, Stocking-Lord expected totals."""
        is_haebara, sqrt_weights = self.method == "haebara", item_mask[..., None] * np.sqrt(self.weight)

        def apply_curve_weights(by_score: np.ndarray) -> np.ndarray:
            return sqrt_weights * (
                by_score if is_haebara else np.tensordot(np.arange(len(by_score)), by_score, 1)[None]
            )

        target = apply_curve_weights(reference.evaluate_curves(np.tile(self.theta, (len(item_mask), 1)))[0])

        def compute_contributions(coefficients: np.ndarray) -> np.ndarray:
            theta = (self.theta - coefficients[:, :1]) / coefficients[:, 1:]
            fitted, derivative = map(apply_curve_weights, new.evaluate_curves(theta, 1))
            derivative = derivative if is_haebara else derivative.sum(axis=2, keepdims=True)
            # Derivatives of the new curves' abilities with respect to the shift and the stretch.
            jacobian = (
                -np.stack([np.ones_like(theta), theta * self.estimates_stretch], -1)
                / coefficients[:, 1:, None]
            )
            normal_matrix = (
                jacobian.mT * np.einsum("sbiq,sbiq->bq", derivative, derivative)[:, None] @ jacobian
            )
            return np.sum((target - fitted) * derivative, axis=0) @ (
                jacobian @ _compute_pseudoinverse(normal_matrix)
            )

        return compute_contributions


def _compute_pseudoinverse(matrices: np.ndarray) -> np.ndarray:
    """Invert positive semidefinite 2 × 2 matrices in closed form, which avoids an SVD of each."""
    trace = np.trace(matrices, axis1=1, axis2=2)[:, None, None]
    determinant = (matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] ** 2)[:, None, None]
    has_full_rank = determinant > 1e-14 * trace**2
    numerator = np.where(has_full_rank, trace * np.eye(2) - matrices, matrices)
    return numerator / np.where(has_full_rank, determinant, trace**2 + (trace == 0))


def _iterate_to_convergence(
    compute_contributions: ContributionFunction, coefficients: np.ndarray, tolerance: float, unit: float
) -> Solution:
    initial = current = compute_contributions(coefficients)
    for iteration in range(_MAX_ITERATIONS):
        step = current.sum(axis=1)
        if np.abs(step).max() < tolerance * unit:
            return Solution(coefficients + step, initial, current)
        # Limiting the step size keeps the stretch positive, and damping in later iterations suppresses
        # oscillation.
        relative_step = np.maximum(np.abs(step[:, :1]) / unit, 2 * np.abs(step[:, 1:]) / coefficients[:, 1:])
        coefficients = coefficients + step / np.maximum(relative_step, 1 + iteration // 40)
        if coefficients[:, 1].min() < 1e-6:
            break
        current = compute_contributions(coefficients)
    raise ModelError(
        "Linking did not converge: the link items' slopes are near zero, or have opposite signs in the two "
        "calibrations. Choose other `items`."
    )
