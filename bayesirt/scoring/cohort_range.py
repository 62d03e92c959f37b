"""The range of a new cohort, which may extend far beyond the fitted population and the test's range."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from bayesirt.core.posterior import compute_likelihoods
from bayesirt.latent.model_data import ModelData, build_plan
from bayesirt.quadrature import Grid
from bayesirt.results import Fit
from bayesirt.scoring.groups import GroupFit

_SAMPLE_SIZE, _NODE_COUNT = 2000, 160
# A grid's range is extended to at most about this multiple.
_MAX_RANGE_FACTOR = 3
# Nor is it extended where the slopes' errors give the logits this SD. The errors would inflate the tails.
_MAX_LOGIT_ERROR = 1.25
# In SDs beyond the expected extremes of the cohort.
_MARGIN = 1.0
# The test's range ends where the patterns that bound no ability have this relative likelihood.
_LIKELIHOOD_RATIO = 0.25
# With a smaller share of the cohort beyond the test's range, the shape is estimated everywhere.
_MIN_UNMEASURED_SHARE = 0.05


class CohortRange(NamedTuple):
    """`grid` covers the cohort. `measured` has the bounds of the test's range, if the cohort exceeds them."""

    grid: Grid
    measured: tuple[float, float] | None = None

    @classmethod
    def from_persons(cls, grid: Grid, fit: Fit, model_data: ModelData) -> Self:
        """Extend `grid` to the tails of the normal distribution that fits the persons in `model_data` best.

        Their marginal likelihoods under the fitted population do not show that need, as it has no mass there.
        """
        if not len(tested := np.flatnonzero(model_data.weight > 0)):
            return cls(grid)
        is_sampled = np.zeros(len(model_data.weight), bool)
        is_sampled[np.random.default_rng(0).permutation(tested)[:_SAMPLE_SIZE]] = True
        data = model_data.data.with_survey(None).select(persons=is_sampled)
        plan = build_plan(data, np.zeros(data.n_persons, int))
        centre, half_width = (grid.lower + grid.upper) / 2, (grid.upper - grid.lower) / 2
        # The normal is fitted in units of the half-width, which makes the optimiser independent of the scale.
        offsets = np.linspace(-_MAX_RANGE_FACTOR, _MAX_RANGE_FACTOR, _NODE_COUNT)
        nodes = centre + half_width * offsets
        likelihood = compute_likelihoods(fit.model, plan, fit.point, nodes)
        normal = GroupFit.from_likelihoods(offsets, likelihood, np.bincount(plan.pattern), (0, 0.2))
        factor = abs(normal.mean) + normal.sd * (_MARGIN - ndtri(0.5 / len(tested)))
        distance = min(half_width * min(factor, _MAX_RANGE_FACTOR), _compute_extrapolation_limit(fit))
        while grid.upper < centre + distance:
            grid = grid.extend_range()
        first, last = (_count_unmeasured_nodes(likelihood[:, ::step], normal.weight) for step in (1, -1))
        if normal.prior[first : _NODE_COUNT - last].sum() > 1 - _MIN_UNMEASURED_SHARE:
            return cls(grid)
        return cls(grid, (nodes[first], nodes[-1 - last]))


def _compute_extrapolation_limit(fit: Fit) -> float:
    """Return the distance from the calibration's abilities at which a typical item has `_MAX_LOGIT_ERROR`."""
    errors = fit.get_values("slope").std(axis=0) if "slope" in fit.get_names() else np.zeros(1)
    return _MAX_LOGIT_ERROR / max(np.median(np.nan_to_num(errors)), 1e-9)


def _count_unmeasured_nodes(likelihood: np.ndarray, weight: np.ndarray) -> int:
    """Return the number of leading nodes that the responses barely distinguish from the first."""
    relative = likelihood / likelihood.max(axis=1, keepdims=True)
    unbounded = (weight * (relative[:, 0] > _LIKELIHOOD_RATIO)) @ relative
    return int(np.argmax(unbounded <= _LIKELIHOOD_RATIO * unbounded[0]))
