"""A fit's item curves, with a location and a slope for each group.

For group g with mean ability m, item i's curve is evaluated at m + multiplier_gi·(θ − m) − shift_gi. The
multipliers include both the item's DIF and the group's SD. They may be negative, as for a reversed item.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap

import numpy as np
from scipy import sparse

from bayesirt.diagnostics.group_likelihood import (
    FINITE_DIFFERENCE_STEP,
    HESSIAN_DRAW_FACTOR,
    ErrorBatches,
    GroupLikelihood,
    TransformedCurves,
    compute_matrix_root,
    maximise_log_posterior,
)
from bayesirt.diagnostics.low_rank_errors import LowRankErrors, SparseHessian
from bayesirt.diagnostics.shifted_items import SHIFT_PRIOR_SD
from bayesirt.progress import track_progress

_MIN_RELATIVE_SLOPE = 0.05


@dataclass(frozen=True, eq=False)
class ScaledItems:
    """The groups are independent. A group's point has its shifts, and then its multipliers less 1."""

    likelihood: GroupLikelihood

    @property
    def multipliers(self) -> np.ndarray:
        """The slope multipliers at the optimum, as groups × items."""
        return 1 + self._optimum[:, self.likelihood.item_count :]

    @property
    def multiplier_variances(self) -> np.ndarray:
        """Approximate variances under the fit's curves, which treat the abilities as known."""
        origin, indices = np.zeros_like(self._prior_precision), range(self.likelihood.group_count)
        information = np.array([self._compute_information(index, origin)[0] for index in indices])
        return 1 / information[:, self.likelihood.item_count :]

    def draw_errors(self, draws: int, rng: np.random.Generator, progressbar: bool) -> list[ErrorBatches]:
        """Return the multipliers' errors from the Hessian, and from any survey design."""
        likelihood, precision, draw_count = (
            self.likelihood,
            self._prior_precision,
            HESSIAN_DRAW_FACTOR * draws,
        )
        curves = [self._evaluate_curves(index, point) for index, point in enumerate(self._optimum)]
        steps = FINITE_DIFFERENCE_STEP * np.repeat(np.eye(2), likelihood.item_count, axis=1)
        hessian_arguments = (
            (index, curves[index], [self._evaluate_curves(index, x) for x in self._optimum[index] + steps])
            for index in track_progress(range(len(curves)), "DIF", progressbar)
        )
        survey_gradients = likelihood.draw_survey_gradients(curves, draws, rng, progressbar)
        if likelihood.has_sparse_hessians:
            hessians = starmap(likelihood.compute_sparse_hessian, hessian_arguments)
            return self._draw_low_rank_errors(hessians, survey_gradients, draw_count, rng)
        roots = [compute_matrix_root(likelihood.compute_negative_hessian(*x)) for x in hessian_arguments]

        def solve_errors(root: np.ndarray, gradient_noise: np.ndarray) -> np.ndarray:
            noise = gradient_noise + np.sqrt(precision)[:, None] * rng.standard_normal(gradient_noise.shape)
            return np.linalg.solve(root @ root.T + np.diag(precision), noise)[likelihood.item_count :]

        noise = [[root @ rng.standard_normal((len(root), draw_count)) for root in roots]]
        if survey_gradients is not None:
            noise.append(list(survey_gradients))
        return [[np.array(list(map(solve_errors, roots, gradients, strict=True)))] for gradients in noise]

    @cached_property
    def _prior_precision(self) -> np.ndarray:
        """The prior SD of a group's slope is the larger of the item's slope and the median slope."""
        slope = np.abs(self.likelihood.slope)
        relative_slope = np.clip(slope / max(np.median(slope), 1e-9), _MIN_RELATIVE_SLOPE, 1)
        return np.concatenate([(relative_slope / SHIFT_PRIOR_SD) ** 2, relative_slope**2])

    @cached_property
    def _optimum(self) -> np.ndarray:
        return np.array(
            [
                maximise_log_posterior(
                    partial(self._compute_log_posterior, index),
                    partial(self._compute_information, index),
                    np.zeros_like(self._prior_precision),
                )
                for index in range(self.likelihood.group_count)
            ]
        )

    def _compute_information(self, group_index: int, point: np.ndarray) -> tuple[np.ndarray, sparse.sparray]:
        """The negative Hessian at known abilities: its diagonal, and its block of shifts × multipliers."""
        *diagonal, cross = self.likelihood.compute_information(
            group_index, self._evaluate_curves(group_index, point)
        )
        return np.ravel(diagonal) + self._prior_precision, sparse.diags_array(cross)

    def _evaluate_curves(self, group_index: int, point: np.ndarray) -> TransformedCurves:
        nodes, (shift, excess) = self.likelihood.nodes, point.reshape(2, -1, 1)[:, self.likelihood.row_items]
        centred = nodes - self.likelihood.group_moments[group_index, 0]
        return self.likelihood.evaluate_curves(nodes + excess * centred - shift, [np.array(-1.0), centred])

    def _compute_log_posterior(self, group_index: int, point: np.ndarray) -> tuple[float, np.ndarray]:
        curves, prior_gradient = self._evaluate_curves(group_index, point), -self._prior_precision * point
        loglik, gradient = self.likelihood.compute_loglik_and_gradient(group_index, curves)
        return loglik + prior_gradient @ point / 2, gradient.ravel() + prior_gradient

    def _draw_low_rank_errors(
        self,
        hessians: Iterable[SparseHessian],
        survey_gradients: np.ndarray | None,
        draw_count: int,
        rng: np.random.Generator,
    ) -> list[ErrorBatches]:
        item_count = self.likelihood.item_count
        prior_factor = sparse.diags_array(np.sqrt(self._prior_precision), format="csr")
        errors = [LowRankErrors([x], prior_factor, np.tile(np.arange(item_count), 2)) for x in hessians]
        sources = [[group_errors.draw_errors(draw_count, rng) for group_errors in errors]]
        if survey_gradients is not None:
            sources.append([x.solve_errors(y, rng) for x, y in zip(errors, survey_gradients, strict=True)])
        return [(np.array(batch)[:, item_count:] for batch in zip(*x, strict=True)) for x in sources]
