"""Gibbs sampling of several abilities and of their joint conditional distribution, with the items fixed."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from bayesirt.labels import find_first_rows
from bayesirt.scoring.conditioning.abilities import MAX_SD_RATIO, LocationScaleModel, Schedule
from bayesirt.scoring.conditioning.covariates import cross_classify_codes
from bayesirt.scoring.conditioning.factor_draws import (
    SHAPE_POINTS,
    BlockLikelihood,
    Multipliers,
    PersonPrior,
    update_factors,
    update_multipliers,
)
from bayesirt.scoring.conditioning.pools import Pool
from bayesirt.scoring.conditioning.regression import Block, Regression, Term
from bayesirt.scoring.conditioning.residual_density import ResidualDensity

#: The number of steps after which a person's factors are about independent of their previous state.
OUTPUT_STEP_COUNT = 5
_MIN_SD_RATIO = 0.05
# In SDs of the factors: the smallest unit of a component, unless the base is prior information, and the prior
# SD of a component's residual SD if it is. A unit of 0.5 corresponds to a correlation of 0.77.
_MIN_UNIT, _INFORMATIVE_PRIOR_SD = 0.5, 0.07
# The prior SD of a cluster multiplier, without and with prior information in the base.
_CLUSTER_PRIOR_SDS = 2.5, 1.5
# With a smaller sum of squares of the cluster effects, their slopes are determined by the prior.
_MIN_CLUSTER_SQUARES = 0.3
# These multiply the two regressors in `effects`, and thus their slopes' prior SDs. The slope on the cluster
# effects is the difference between two levels' slopes, which may be near 1. Shrinking it lowers their SD.
_EFFECT_FACTORS = np.array([1.0, 3.0])


class BaseDistribution(NamedTuple):
    """The centre of the priors: ``whitening[codes] @ ((factors − mean)/sd)`` is standard normal.

    `mean`, `sd` and `codes` are by person.
    """

    mean: np.ndarray
    sd: np.ndarray
    whitening: np.ndarray
    codes: np.ndarray

    def select_persons(self, rows: np.ndarray | slice) -> BaseDistribution:
        return BaseDistribution(self.mean[rows], self.sd[rows], self.whitening, self.codes[rows])

    def build_prior(self) -> PersonPrior:
        zeros, log_shape = np.zeros_like(self.mean), np.zeros((self.mean.shape[1], len(SHAPE_POINTS)))
        return PersonPrior(*self, zeros, zeros + 1, log_shape)


class FactorDraw(NamedTuple):
    """By person and ability: a value, and its mean and SD under the conditioning model."""

    values: np.ndarray
    mean: np.ndarray
    sd: np.ndarray


class _Dependence:
    """The regression of one component on the `count` earlier components and on their `effects`.

    Shrunk terms mostly act alike on all components. Without a slope on their sum, shrinkage would attribute
    that to the slopes on the components, and inflate the correlations.
    """

    def __init__(self, pool: Pool, count: int, block: Block) -> None:
        self._pool, self._count = pool, count
        ones = np.ones(pool.tested_count)
        self._codes = [codes[: len(ones)] for codes in pool.terms.slope_factors]
        has_shrunk_terms = any(term.block in (Block.COMPONENT, Block.MAIN) for term in pool.terms.mean)
        self._effect_rows = np.flatnonzero([has_shrunk_terms, bool(pool.terms.clusters)])
        self._common_count = count * (1 + len(self._effect_rows))
        terms = [Term(block, None, ones)] * self._common_count
        terms += [Term(Block.INTERACTION, codes, ones) for codes in self._codes for _ in range(count)]
        self._regression = Regression(terms, pool.weight, len(ones))

    @property
    def effect_slopes(self) -> np.ndarray:
        """The slopes on the earlier components' `effects`, as components × 2."""
        slopes, values = (
            np.zeros((self._count, 2)),
            self._regression.effects[self._count : self._common_count],
        )
        slopes[:, self._effect_rows] = values.reshape(-1, self._count).T
        return slopes * _EFFECT_FACTORS

    def compute_slopes(self, persons: np.ndarray) -> np.ndarray:
        """Return `persons` × earlier components. A level without responses has the common slopes."""
        effects, count = self._regression.effects, self._count
        slopes, start = effects[:count], self._common_count
        for codes, tested_codes in zip(self._pool.terms.slope_factors, self._codes, strict=True):
            size = tested_codes.max() + 1
            by_level = np.zeros((codes.max() + 1, count))
            by_level[:size] = effects[start : start + count * size].reshape(count, size).T
            slopes, start = slopes + by_level[codes[persons]], start + count * size
        return slopes

    def run_sweep(
        self, response: np.ndarray, precision: np.ndarray, components: np.ndarray, effects: np.ndarray
    ) -> np.ndarray:
        """Return the residual. The last two arguments have a row for each component."""
        regression, pool = self._regression, self._pool
        regressors = [components, *(_EFFECT_FACTORS[row] * effects[:, row] for row in self._effect_rows)]
        regression.set_multipliers(
            [rows[: self._count] for rows in regressors + [components] * len(self._codes)]
        )
        regression.run_sweep(response - regression.fitted, pool.weight * precision, pool.rng)
        # This intercept only centres the regressors. That of the mean terms is the model's.
        return response - regression.fitted + regression.intercept


class FactorSampler:
    """A sequence of regressions on the whitened factors, which are called components, for one pool.

    Each of the first `modelled_count` components has the model of one ability, plus slopes on the earlier
    components and on their effects. The covariance matrices within and between clusters are thus both
    free. Any further component is standard normal. The residuals and the cluster effects of a component
    each have a redundant multiplier.
    """

    def __init__(self, pool: Pool, z: np.ndarray, modelled_count: int, is_base_informative: bool) -> None:
        """`z` has the members' initial standardised factors."""
        # With their multiplier, the SD of the cluster effects then has a uniform prior near 0. Under a
        # log-uniform one, the chain stays at tiny SDs, where the other components absorb the effects.
        clusters = [
            t._replace(block=Block.UNSHRUNK) if t.block == Block.INDEPENDENT else t
            for t in pool.terms.clusters
        ]
        pool = replace(pool, terms=pool.terms._replace(clusters=clusters))
        self._pool, self._z, self._schedule = pool, z, Schedule(has_terms=True)
        count = modelled_count if pool.tested_count else 0
        block = Block.COMPONENT if is_base_informative else Block.UNSHRUNK
        self._models = [LocationScaleModel(pool, ResidualDensity()) for _ in range(count)]
        self._dependences = {index: _Dependence(pool, index, block) for index in range(1, count)}
        self._is_base_informative = is_base_informative
        # Unless the base is prior information, a residual's multiplier has a Rayleigh prior with a mean
        # square of 1. Near 0 that is uniform in the residual variance, and thus in a correlation near 1.
        ones = np.ones(count)
        self._multipliers = Multipliers(ones.copy(), ones * is_base_informative, 2 * ones, ones, 0 * ones)
        # Integrating out each later component's slope on these cluster effects divides the posterior by their
        # SD. The power cancels that, so that the first abilities do not get smaller shares than the last.
        power = (count - 1.0 - np.arange(count)) * (not is_base_informative)
        precision = ones / _CLUSTER_PRIOR_SDS[is_base_informative] ** 2
        self._cluster_multipliers = Multipliers(ones.copy(), 0 * ones, precision, power, 0 * ones)

    def draw_values(
        self, likelihood: BlockLikelihood, base: BaseDistribution, readout: np.ndarray
    ) -> FactorDraw:
        """Return the next draw of the abilities ``readout @ factors``."""
        pool = self._pool
        base = self._apply_units(base.select_persons(pool.members))
        cells = reduce(cross_classify_codes, pool.terms.slope_factors, np.zeros(len(base.codes), np.int64))
        cells = cross_classify_codes(cells, base.codes)
        first_rows = find_first_rows(cells)
        tested, z = base.select_persons(slice(pool.tested_count)), self._z[: pool.tested_count]

        def draw_factors(step_count: int) -> PersonPrior:
            prior = self._build_prior(tested, cells, first_rows, base.codes)
            update_factors(z, pool.members, likelihood, prior, step_count, pool.rng)
            return prior

        def run_sweeps(count: int) -> None:
            for _ in range(count):
                prior = draw_factors(1)
                self._update_scales(likelihood, prior)
                self._update_parameters(tested, prior)

        def calibrate_models() -> float:
            count = len(self._models)
            first, second = (_compute_residuals(draw_factors(OUTPUT_STEP_COUNT), z)[:count] for _ in range(2))
            slope_counts = np.arange(count) * (not self._is_base_informative)
            arguments = self._models, first, second, slope_counts.tolist()
            reliability = np.array([*map(LocationScaleModel.calibrate_variance, *arguments, strict=True)])
            if not self._is_base_informative:
                # At a multiplier of 1, its prior then has the slope of the models' variance correction.
                parameter_counts = pool.terms.unshrunk_count + slope_counts
                self._multipliers.prior_precision[:] += 2 * reliability * parameter_counts
            return reliability.min()

        if self._models:
            self._schedule.advance_chain(run_sweeps, calibrate_models)
        prior = self._build_prior(base, cells, first_rows, base.codes)
        update_factors(self._z, pool.members, likelihood, prior, OUTPUT_STEP_COUNT, pool.rng)
        loadings = readout @ (base.sd[..., None] * np.linalg.inv(prior.matrices)[cells])
        return FactorDraw(
            (base.mean + base.sd * self._z) @ readout.T,
            base.mean @ readout.T + np.matvec(loadings, prior.location),
            np.sqrt(np.matvec(loadings**2, prior.scale**2)),
        )

    def _apply_units(self, base: BaseDistribution) -> BaseDistribution:
        """Return `base` with the units of the modelled components, in which their priors are stated.

        The estimate of a correlation near 1 would make those priors far narrower than its own error.
        """
        whitening, count = base.whitening.copy(), len(self._models)
        units = 1 / np.linalg.norm(whitening[:, :count], axis=2)
        if self._is_base_informative:
            self._multipliers.prior_precision[:] = (
                units[base.codes].mean(axis=0) / _INFORMATIVE_PRIOR_SD
            ) ** 2
        else:
            whitening[:, :count] *= np.minimum(units / _MIN_UNIT, 1)[..., None]
        return base._replace(whitening=whitening)

    def _build_prior(
        self, base: BaseDistribution, cells: np.ndarray, first_rows: np.ndarray, codes: np.ndarray
    ) -> PersonPrior:
        """`base` has the tested or all members. All members of one of `cells` have the same matrix."""
        prior, count = base.build_prior(), len(self._models)
        is_tested = len(base.mean) == self._pool.tested_count
        matrices = np.tile(np.eye(base.mean.shape[1]), (len(first_rows), 1, 1))
        effects = np.zeros((count, 2, len(base.mean)))
        for index, model in enumerate(self._models):
            mean, spread = model.mean, model.log_variance
            effects[index] = mean.effects if is_tested else mean.predict_effects()
            location = effects[index].sum(axis=0)
            if dependence := self._dependences.get(index):
                matrices[:, index, :index] = -dependence.compute_slopes(first_rows)
                location += np.tensordot(dependence.effect_slopes, effects[:index])
            prior.location[:, index] = location
            prior.scale[:, index] = np.exp((spread.fitted if is_tested else spread.predict_values()) / 2)
            prior.log_shape[index] = model.density.compute_log_density(SHAPE_POINTS) + SHAPE_POINTS**2 / 2
        prior.scale.clip(_MIN_SD_RATIO, MAX_SD_RATIO, out=prior.scale)[:, :count] *= self._multipliers.values
        return prior._replace(
            matrices=matrices @ base.whitening[codes[first_rows]], matrix_index=cells[: len(base.mean)]
        )

    def _update_scales(self, likelihood: BlockLikelihood, prior: PersonPrior) -> None:
        """Draw the multipliers given the unscaled terms, and update the factors and `prior` in place.

        Given the factors, the scale of a term that the responses barely measure is almost fixed. Given the
        unscaled term it is not, so interweaving both steps mixes well (Yu and Meng 2011).
        """
        pool, count, inverses = self._pool, len(self._models), np.linalg.inv(prior.matrices)
        z = self._z[: pool.tested_count]

        def draw_ratios(
            multipliers: Multipliers, weight: np.ndarray, terms: np.ndarray, directions: np.ndarray
        ) -> np.ndarray:
            previous = multipliers.values.copy()
            update_multipliers(
                z,
                pool.members,
                weight,
                likelihood,
                prior,
                np.ascontiguousarray(terms),
                directions,
                multipliers,
                pool.rng,
            )
            return multipliers.values / previous

        residuals = _compute_residuals(prior, z) * prior.scale.T
        prior.scale[:, :count] *= draw_ratios(self._multipliers, pool.weight, residuals, inverses)
        if pool.terms.clusters:
            effects = np.array([model.mean.cluster_effects for model in self._models])
            slopes = np.eye(z.shape[1], count)
            for index, dependence in self._dependences.items():
                slopes[index, :index] = dependence.effect_slopes[:, 1]
            multipliers, cluster_codes = self._cluster_multipliers, pool.terms.clusters[0].codes
            assert cluster_codes is not None
            squares = (cluster_codes.max() + 1) * effects.var(axis=1) / multipliers.values**2
            multipliers.prior_offset[:] = _MIN_CLUSTER_SQUARES / np.maximum(squares, 1e-6)
            ratios = draw_ratios(multipliers, pool.cluster_weight, effects, inverses @ slopes)
            prior.location[:] += effects.T @ (slopes * (ratios - 1)).T
            for model, value in zip(self._models, multipliers.values, strict=True):
                model.mean.cluster_multiplier = value

    def _update_parameters(self, base: BaseDistribution, prior: PersonPrior) -> None:
        z, count = self._z[: len(base.mean)], len(self._models)
        components, scale = _transform_rows(base.whitening, base.codes, z), prior.scale.T.copy()
        residual, precision = _compute_residuals(prior, z) * scale, scale**-2
        effects = np.array([model.mean.effects for model in self._models])
        slopes = np.zeros((count, count, 2))
        for index, dependence in self._dependences.items():
            fitted = self._models[index].mean.fitted
            residual[index] = dependence.run_sweep(
                components[index] - fitted, precision[index], components, effects
            )
            slopes[index, :index] = dependence.effect_slopes
        for index, model in enumerate(self._models):
            # The later regressions are part of the likelihood of this component's effects.
            later = slice(index + 1, count)
            slope = slopes[later, index]
            site = slope.T @ (precision[later] * residual[later]), slope.T**2 @ precision[later]
            residual[index] = model.run_sweep(residual[index] / scale[index], scale[index], site)
            residual[later] -= slope @ (model.mean.effects - effects[index])


def _compute_residuals(prior: PersonPrior, z: np.ndarray) -> np.ndarray:
    """Return the standardised residuals, as components × persons."""
    return (_transform_rows(prior.matrices, prior.matrix_index, z) - prior.location.T) / prior.scale.T


def _transform_rows(matrices: np.ndarray, index: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``matrices[index] @ rows`` with a column for each row."""
    return matrices[0] @ rows.T if len(matrices) == 1 else np.matvec(matrices[index], rows).T.copy()
