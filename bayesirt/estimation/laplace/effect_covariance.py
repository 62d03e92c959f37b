"""The covariance of the random effects of formulas, in coordinates without a boundary.

An SD is scale·sinh(x), with its sign, and a partial correlation is sin(x). The marginal likelihood is smooth
in both, so an SD of 0 and a correlation of ±1 are interior optima.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayesirt.estimation.laplace.base import compute_sd_scale, get_natural_bounds
from bayesirt.parameters import Effects, GaussianSite, Independent, Values
from bayesirt.parameters.partial_centring import compute_conditional_moments

# x = 0 is a stationary point for an SD, so no search starts there.
_MIN_INITIAL_COORDINATE = 0.3
_FINITE_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class EffectCovariance:
    """The effects are Λz, for standard normal z. Λ is the factor by term, over √`level_weights`."""

    effects: Effects
    with_priors: bool
    level_weights: np.ndarray
    #: The `scale` in SD = scale·sinh(x), for each term.
    sd_scales: np.ndarray
    #: The SDs, then the partial correlations.
    parameters: list[Independent]

    @classmethod
    def from_site(cls, effects: Effects, with_priors: bool, site: GaussianSite) -> Self:
        """Without priors, a correlation is 0 unless some level has information on both of its effects."""
        terms, term_indices = effects.random_terms, effects.random_effects.term_indices
        weights, parameters = np.broadcast_to(site.weight, len(term_indices)), [term.sd for term in terms]
        for block in effects.correlations:
            for partial, pair in zip(block.partial_correlations, block.pairs, strict=True):
                first, second = (site.information[term_indices == terms.index(term)] > 0 for term in pair)
                is_identified = with_priors or (first & second).any()
                parameters.append(
                    partial if is_identified else replace(partial, fixed_values=np.full(1, 0.5))
                )
        scales = [
            compute_sd_scale((site.information / weights)[term_indices == k]) for k in range(len(terms))
        ]
        return cls(effects, with_priors, weights, np.array(scales), parameters)

    @cached_property
    def is_free(self) -> np.ndarray:
        """A mask of the `parameters` that have a coordinate."""
        return np.concatenate([parameter.is_free for parameter in self.parameters])

    @cached_property
    def level_slices(self) -> list[slice]:
        """Each term's slice of a vector by level."""
        offset = self.effects.coefficient_count
        slices = [self.effects.slices[term] for term in self.effects.random_terms]
        return [slice(index.start - offset, index.stop - offset) for index in slices]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower and the upper bounds of the coordinates."""
        count, bounds = len(self.sd_scales), np.full((2, len(self.parameters)), [[-np.inf], [np.inf]])
        lower, upper = np.array(
            [get_natural_bounds(sd, self.with_priors) for sd in self.parameters[:count]]
        ).T
        limits = np.arcsinh([np.where(lower > 0, lower, -upper), upper] / self.sd_scales)
        bounds[:, :count] = limits + 2 * _FINITE_DIFFERENCE_STEP * np.array([[1], [-1]])
        return bounds[:, self.is_free]

    def compute_initial_point(self, values: Values) -> np.ndarray:
        by_parameter = self.effects.random_effects.get_parameter_values(values).values()
        sd, partials = np.split(np.concatenate([*by_parameter]), [len(self.sd_scales)])
        point = np.maximum(np.arcsinh(sd / self.sd_scales), _MIN_INITIAL_COORDINATE)
        point = np.append(point, np.arcsin(np.clip(2 * partials - 1, -0.9, 0.9)))
        return np.clip(point[self.is_free], *self.bounds)

    def compute_term_factor(self, points: np.ndarray) -> np.ndarray:
        """Return the lower triangular factor of the covariance between the terms' effects at one level."""
        sd, correlation_factor = self._unpack_points(points)
        return sd[..., None] * correlation_factor

    def compute_values(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the reported SDs and correlations."""
        (sd, factor), terms = self._unpack_points(points), self.effects.random_terms
        factor = np.where(sd < 0, -1, 1)[..., None] * factor
        correlations = np.clip(factor @ factor.mT, -1, 1)
        values = {term.sd.name: np.abs(sd[..., [k]]) for k, term in enumerate(terms)}
        for block in self.effects.correlations:
            first, second = np.array([[terms.index(term) for term in pair] for pair in block.pairs]).T
            values[block.name] = correlations[..., first, second]
        return values

    def build_factor(self, point: np.ndarray) -> sparse.csr_array:
        """Return Λ."""
        rows, columns = self.entry_indices
        entries = (
            self.compute_term_factor(point).ravel()[self._entry_sources] / self.level_weights[rows] ** 0.5
        )
        return sparse.csr_array((entries, (rows, columns)), shape=(len(self.level_weights),) * 2)

    @cached_property
    def entry_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each entry of Λ."""
        pairs = [(k, j) for k, earlier in enumerate(self._earlier_terms) for j in [*earlier, k]]
        rows, columns = (np.r_[*(self.level_slices[k] for k in side)] for side in zip(*pairs, strict=True))
        return rows, columns

    def convert_gradient(self, point: np.ndarray, entry_gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient in the entries of Λ to the coordinates, and add that of the priors."""
        if not len(point):
            return point
        weighted = entry_gradient / self.level_weights[self.entry_indices[0]] ** 0.5
        term_gradient = np.bincount(self._entry_sources, weighted, len(self.sd_scales) ** 2)
        points = point + _FINITE_DIFFERENCE_STEP * np.multiply.outer([1, -1], np.eye(len(point)))
        linearised = self.compute_term_factor(points).reshape(2, len(point), -1) @ term_gradient
        forward, backward = linearised + self.compute_log_prior(points)
        return (forward - backward) / (2 * _FINITE_DIFFERENCE_STEP)

    def compute_log_prior(self, points: np.ndarray) -> np.ndarray | float:
        if not self.with_priors:
            return 0.0
        by_parameter = self.effects.random_effects.get_parameter_values(self.compute_values(points))
        return sum(
            parameter.compute_log_prior(values)[..., 0]
            for parameter, values in by_parameter.items()
            if parameter.free_count and values is not None
        )

    def convert_scores(
        self, points: np.ndarray, site: GaussianSite, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return z and the effects. Each term is partially centred given the earlier terms of its level."""
        factor, z, effects = self.compute_term_factor(points), np.empty_like(scores), np.empty_like(scores)
        for k, levels in enumerate(self.level_slices):
            prior_mean, sd, mean, conditional_sd = self._compute_moments(factor, site, z, k)
            z[..., levels] = mean + conditional_sd * scores[..., levels]
            effects[..., levels] = prior_mean + sd * z[..., levels]
        return z, effects

    def compute_scores(self, point: np.ndarray, site: GaussianSite, z: np.ndarray) -> np.ndarray:
        """Invert `convert_scores`."""
        factor, scores = self.compute_term_factor(point), np.empty_like(z)
        for k, levels in enumerate(self.level_slices):
            _, _, mean, conditional_sd = self._compute_moments(factor, site, z, k)
            scores[..., levels] = (z[..., levels] - mean) / conditional_sd
        return scores

    def _compute_moments(
        self, factor: np.ndarray, site: GaussianSite, z: np.ndarray, term_index: int
    ) -> tuple[np.ndarray, ...]:
        """Return the prior mean and SD of a term's effects given earlier terms, and the moments of z."""
        levels = self.level_slices[term_index]
        row, divisor = factor[..., term_index, :, None], self.level_weights[levels] ** 0.5
        earlier = (row[..., j, :] * z[..., self.level_slices[j]] for j in self._earlier_terms[term_index])
        prior_mean, sd = sum(earlier) / divisor, row[..., term_index, :] / divisor
        information = site.information[levels]
        natural_parameter = site.natural_parameter[levels] - information * prior_mean
        return prior_mean, sd, *compute_conditional_moments(sd, information, natural_parameter)

    def _unpack_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the signed SDs, and a factor of the correlation matrix."""
        shape, count = points.shape[:-1], len(self.sd_scales)
        coordinates = np.zeros((*shape, len(self.parameters)))
        coordinates[..., self.is_free] = points
        fixed_sd = np.concatenate([sd.fixed_values for sd in self.parameters[:count]])
        sd = np.where(self.is_free[:count], self.sd_scales * np.sinh(coordinates[..., :count]), fixed_sd)
        angles = np.tile(np.pi / 2 * np.eye(count), (*shape, 1, 1))
        angles[..., *self._pair_indices] = coordinates[..., count:]
        products = np.cumulative_prod(np.cos(angles), axis=-1, include_initial=True)[..., :-1]
        return sd, np.sin(angles) * products

    @cached_property
    def _pair_indices(self) -> np.ndarray:
        """The indices of the second and of the first term of each correlated pair."""
        terms, blocks = self.effects.random_terms, self.effects.correlations
        pairs = [[terms.index(term) for term in reversed(pair)] for block in blocks for pair in block.pairs]
        return np.array(pairs, int).reshape(-1, 2).T

    @cached_property
    def _earlier_terms(self) -> list[list[int]]:
        second, first = self._pair_indices
        return [first[second == k].tolist() for k in range(len(self.sd_scales))]

    @cached_property
    def _entry_sources(self) -> np.ndarray:
        """For each entry of Λ, its index in the flattened factor by term."""
        rows, columns = (self.effects.random_effects.term_indices[indices] for indices in self.entry_indices)
        return rows * len(self.sd_scales) + columns
