"""The coefficients, random effects and their SDs and correlations, as `Source`s."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bayesirt.parameters.correlations import CORRELATION, CorrelationMatrix, factorize_correlations
from bayesirt.parameters.effects import Effects
from bayesirt.parameters.graph import GaussianSite, StartingPoint, Tensor, Tensors, Values
from bayesirt.parameters.partial_centring import choose_softplus_coordinates, compute_conditional_moments
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.sources import ParameterSource, Source
from bayesirt.parameters.terms import FixedEffect, RandomEffect

# Keeps the density finite after an intervention sets an SD to 0.
_MIN_SD = 1e-10


def iterate_effect_sources(effects: Effects, start: StartingPoint, estimates: Values) -> Iterator[Source]:
    """Yield each source after those that it depends on. The sites of `start` define the coordinates."""
    for name, terms in effects.terms_by_variable.items():
        yield _build_coefficient_source(name, terms, start)
    term_indices, sites = effects.random_effects.term_indices, {}
    site = start.site or GaussianSite(*np.zeros((2, len(term_indices))))
    for index, term in enumerate(effects.random_terms):
        information, natural_parameter, weight = (
            x[term_indices == index] for x in np.broadcast_arrays(*site)
        )
        factor = np.isnan(term.fixed_values) / weight
        sites[term] = GaussianSite(information * factor, natural_parameter * factor, weight)
        source = ParameterSource.from_parameters(term.sd.name, [term.sd], start)
        if term.sd.prior.support == (0, np.inf):
            softplus = choose_softplus_coordinates(estimates[term.sd.name], sites[term].information)
            source = replace(source, segments=[replace(source.segments[0], softplus=softplus)])
        yield source
    for block in effects.correlations:
        prior = Prior("Beta", alpha=block.concentration, beta=block.concentration)
        matrix = CorrelationMatrix(
            block.name, CORRELATION, prior, np.full(len(block.pairs), np.nan), block.labels
        )
        yield ParameterSource.from_parameters(block.name, [matrix], start)
    yield from (_RandomEffectSource(t.name, effects, t, site) for t, site in sites.items() if len(t.levels))


def _build_coefficient_source(name: str, terms: list[FixedEffect], start: StartingPoint) -> Source:
    scale, parameters = np.concatenate([term.scale for term in terms]), [term.coefficients for term in terms]
    if np.all(scale == 1):
        return ParameterSource.from_parameters(name, parameters, start)
    return ParameterSource.from_parameters(
        name, parameters, start, lambda x, _: x / scale, lambda x, _: x * scale
    )


@dataclass(frozen=True, eq=False)
class _RandomEffectSource(Source):
    """The effects of `term`: normal given the earlier terms of their level, and partially centred."""

    name: str
    effects: Effects
    term: RandomEffect
    site: GaussianSite

    @property
    def free_count(self) -> int:
        return len(self._free_indices)

    @property
    def title(self) -> str:
        return "Normal"

    def constrain_coordinates(self, coordinates: Tensor, values: Tensors) -> tuple[Tensor, Tensor]:
        if not self.free_count:
            return self._build_fixed_effects(values), pt.zeros(())
        centre, scale = self._standardise_effects(values)
        # A level's sampling weight is the power of its whole integral, so it also applies to the Jacobian.
        log_jacobian = (np.asarray(self.site.weight)[self._free_indices] * pt.log(scale)).sum()
        return self._assemble_vector(centre + scale * coordinates, values), log_jacobian

    def unconstrain_vector(self, vector: Tensor, values: Tensors) -> Tensor:
        centre, scale = self._standardise_effects(values)
        return (vector[self._free_indices] - centre) / scale

    def build_logp(self, vector: Tensor, values: Tensors, is_sampled: bool) -> Tensor:
        return self.site.weight * pm.logp(pm.Normal.dist(*self._build_prior_moments(values)), vector)

    def build_draw(self, rng: Variable, values: Tensors) -> tuple[Variable, Tensor]:
        mean, sd = self._build_prior_moments(values)
        rng, draw = pt.random.normal(mean, sd, size=len(self.term.levels), rng=rng, return_next_rng=True)
        return rng, self._assemble_vector(draw[self._free_indices], values)

    @cached_property
    def _free_indices(self) -> np.ndarray:
        return np.flatnonzero(self.term.scores.is_free)

    def _assemble_vector(self, free_values: Tensor, values: Tensors) -> Tensor:
        if self.free_count == len(self.term.levels):
            return free_values
        return self._build_fixed_effects(values)[self._free_indices].set(free_values)

    def _build_fixed_effects(self, values: Tensors) -> Tensor:
        fixed_values = self.term.fixed_values
        return ~np.isnan(fixed_values) * (np.nan_to_num(fixed_values) - self._build_centre(values))

    def _build_centre(self, values: Tensors) -> Tensor:
        is_term = self.effects.random_effects.term_indices == self.effects.random_terms.index(self.term)
        return self.effects.build_product(self.effects.centre_design[np.flatnonzero(is_term)], values)

    def _build_prior_moments(self, values: Tensors) -> tuple[Tensor, Tensor]:
        """Return the mean and SD of each effect, given the earlier terms with which it correlates."""
        blocks = [block for block in self.effects.correlations if self.term in block.terms]
        if not blocks or self.term is blocks[0].terms[0]:
            return pt.zeros(1), pt.maximum(values[self.term.sd.name], _MIN_SD)
        factor = factorize_correlations(values[blocks[0].name], len(blocks[0].terms))
        innovations: list[Tensor] = []
        for index, term in enumerate(blocks[0].terms):
            sd = pt.maximum(values[term.sd.name], _MIN_SD)
            mean = sd * sum(factor[index, k] * innovation for k, innovation in enumerate(innovations))
            if term is self.term:
                break
            innovations.append((values[term.name] - mean) / (sd * factor[index, index]))
        return mean, sd * factor[index, index]

    def _standardise_effects(self, values: Tensors) -> tuple[Tensor, Tensor]:
        (mean, sd), (information, natural_parameter, _) = self._build_prior_moments(values), self.site
        natural_parameter = natural_parameter - information * (mean + self._build_centre(values))
        shift, scale = compute_conditional_moments(sd, information, natural_parameter)
        return (mean + sd * shift)[self._free_indices], (sd * scale)[self._free_indices]
