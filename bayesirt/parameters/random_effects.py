"""The random effects of a model in its graph, as partially non-centred scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse

from bayesirt._backend.sparse_dot import get_sparse_inputs, multiply_sparse_matrix
from bayesirt.parameters.correlations import CORRELATION, build_correlation_matrix, compute_cholesky_factor
from bayesirt.parameters.effect_correlations import (
    EffectCorrelation,
    build_correlation_factor,
    declare_correlation_inputs,
    multiply_by_level,
)
from bayesirt.parameters.graph import GaussianSite, GraphContext, GraphDeclaration, Tensor, Values
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.partial_centring import (
    choose_softplus_coordinates,
    compute_conditional_moments,
    compute_site_of_mean,
)
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec
from bayesirt.parameters.stack import ParameterStack, concatenate_vectors
from bayesirt.parameters.terms import STANDARD_SCORE, RandomEffect

_DEFAULT_SD = ParameterSpec(Prior("HalfNormal", sigma=1), 1.0, (0, np.inf))


class RandomEffectTensors(NamedTuple):
    effects: Tensor
    #: The SD of each term.
    sd: Tensor
    #: The correlation of each pair of correlated terms, or None if the graph has no correlations.
    correlation: Tensor | None


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """The levels of all `terms`, concatenated. `centre_design` maps the coefficients to their centres.

    If `is_general`, the graph is the same for any number of terms and correlations, including none.
    """

    terms: Sequence[RandomEffect]
    correlations: Sequence[EffectCorrelation]
    centre_design: sparse.csr_array
    is_general: bool

    @property
    def parameters(self) -> list[Independent]:
        return [*self._sds.parameters, *self._partials.parameters, *self._scores.parameters]

    @cached_property
    def term_indices(self) -> np.ndarray:
        """The term index of each level."""
        return np.repeat(np.arange(len(self.terms)), [len(term.levels) for term in self.terms])

    @cached_property
    def is_free(self) -> np.ndarray:
        """A mask of the levels whose score is a free variable."""
        return np.concatenate([np.empty(0, bool), *(term.scores.is_free for term in self.terms)])

    def get_parameter_values(self, values: Values) -> dict[Independent, np.ndarray | None]:
        """Return the SDs and the partial correlations, or None where `values` lacks them."""
        parameter_values = {term.sd: values.get(term.sd.name) for term in self.terms}
        for block in self.correlations:
            parameter_values |= zip(
                block.partial_correlations, block.compute_free_values(values.get(block.name)), strict=True
            )
        return parameter_values

    def compute_innovations(self, values: Values, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each effect in the `vector` of `Effects` standardised given earlier terms, and that SD."""
        sd = np.concatenate([values[term.sd.name] for term in self.terms])[self.term_indices]
        return self._decorrelate_effects(values, vector[len(vector) - len(sd) :], sd)[:2]

    def declare_inputs(
        self, declaration: GraphDeclaration, coefficients: np.ndarray, effects: np.ndarray
    ) -> None:
        """`coefficients` and `effects` are initial values. NaN effects start at their conditional mean."""
        fixed_values = np.concatenate([np.empty(0), *(term.fixed_values for term in self.terms)])
        is_free, term_indices = np.isnan(fixed_values), self.term_indices
        site = declaration.start.site or GaussianSite(*np.zeros((2, len(is_free))))
        # The coordinates depend on the likelihood relative to the level's weight.
        information, natural_parameter = np.array(site[:2]) * is_free / site.weight
        declaration.add_inputs(
            "random_effects",
            term_index=term_indices,
            information=information,
            natural_parameter=natural_parameter,
            fixed=np.nan_to_num(fixed_values),
            is_free=is_free * 1.0,
            weight=site.weight * np.ones(len(is_free)),
            is_observed=~is_free * np.array([term.has_variance for term in self.terms], float)[term_indices],
        )
        declaration.add_inputs("random_effect_centre", **get_sparse_inputs(self.centre_design))
        values = self.get_parameter_values(declaration.start.values)
        term_information = {term.sd: information[term_indices == k] for k, term in enumerate(self.terms)}
        initial_sds = [
            _declare_sd_inputs(
                declaration, stacked_parameter, {sd: (values[sd], term_information[sd]) for sd in members}
            )
            for stacked_parameter, members in self._sds.segments
        ]
        if self.is_general:
            declare_correlation_inputs(declaration, self.terms, self.correlations)
            self._partials.declare_values(declaration, values)
        sd = np.concatenate(initial_sds)[term_indices]
        innovations, innovation_sd, prior_mean = self._decorrelate_effects(
            declaration.start.values, effects, sd
        )
        natural_parameter = natural_parameter - information * (self.centre_design @ coefficients)
        site_of_mean = compute_site_of_mean(sd, innovation_sd, information, natural_parameter)
        indirect_site = np.zeros((2, len(sd)))
        for factor, levels in self._iterate_factors(declaration.start.values):
            upper = np.tril(factor, -1).T
            for result, matrix, vector in zip(indirect_site, (upper**2, upper), site_of_mean, strict=True):
                result[levels] = (matrix @ vector[levels].reshape(len(factor), -1)).ravel()
        mean, conditional_sd = compute_conditional_moments(
            innovation_sd, information, natural_parameter - information * prior_mean, indirect_site
        )
        scores = np.nan_to_num((innovations - mean) / conditional_sd)
        self._scores.segments[0][0].declare_coordinates(declaration, scores[self.is_free])

    def add_variables(self, context: GraphContext, coefficients: Tensor) -> RandomEffectTensors:
        inputs = context.get_inputs("random_effects")
        term_sd = concatenate_vectors(
            [_add_sd_variable(context, stacked_parameter) for stacked_parameter, _ in self._sds.segments]
        )
        sd, information, is_free = term_sd[inputs["term_index"]], inputs["information"], inputs["is_free"]
        centre = multiply_sparse_matrix(coefficients, **context.get_inputs("random_effect_centre"))
        natural_parameter = inputs["natural_parameter"] - information * centre
        scores = self._scores.segments[0][0].add_variable(context, add_prior=False)
        if self.is_general:
            return self._add_correlated_effects(context, term_sd, natural_parameter, scores)
        mean, conditional_sd = compute_conditional_moments(sd, information, natural_parameter)
        standardised, fixed_effects = (
            mean + conditional_sd * scores,
            (1 - is_free) * (inputs["fixed"] - centre),
        )
        if context.with_priors:
            # 1 for the levels without a fixed value, whose SD may be 0.
            observed_sd = 1 + inputs["is_observed"] * (sd - 1)
            z = standardised + inputs["is_observed"] * fixed_effects / observed_sd
            log_density = pt.log(conditional_sd / observed_sd) - z**2 / 2
            pm.Potential("effect_density", pt.sum(inputs["weight"] * log_density))
        return RandomEffectTensors(fixed_effects + is_free * sd * standardised, term_sd, None)

    def _add_correlated_effects(
        self, context: GraphContext, term_sd: Tensor, natural_parameter: Tensor, scores: Tensor
    ) -> RandomEffectTensors:
        """Each effect is partially centred given the earlier terms of its level. No effect is fixed."""
        inputs = context.get_inputs("random_effects")
        term_index, information = inputs["term_index"], inputs["information"]
        factor, correlation = build_correlation_factor(context, self._partials.add_variable(context))
        sd = term_sd[term_index]
        innovation_sd = sd * pt.diagonal(factor)[term_index]
        lower = factor * context.get_inputs("effect_correlation")["lower_mask"]
        # Without the later terms' information, the joint mode can be spurious, at a correlation of ±1.
        site_of_mean = compute_site_of_mean(sd, innovation_sd, information, natural_parameter)
        indirect_site = [
            multiply_by_level(context, matrix, vector)
            for matrix, vector in zip((lower.T**2, lower.T), site_of_mean, strict=True)
        ]
        mean, conditional_sd = compute_conditional_moments(
            innovation_sd, information, natural_parameter, indirect_site
        )
        gain = innovation_sd * information * conditional_sd**2 * sd
        innovations = uncorrelated = mean + conditional_sd * scores
        # The map is triangular after any number of steps, so its Jacobian is the same. Two steps pass the
        # first term's innovations on to the third.
        for _ in range(2):
            innovations = uncorrelated - gain * multiply_by_level(context, lower, innovations)
        if context.with_priors:
            log_density = pt.log(conditional_sd) - innovations**2 / 2
            pm.Potential("effect_density", pt.sum(inputs["weight"] * log_density))
        effects = sd * multiply_by_level(context, lower, innovations) + innovation_sd * innovations
        return RandomEffectTensors(effects, term_sd, correlation)

    def _decorrelate_effects(
        self, values: Values, effects: np.ndarray, sd: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each effect's standardised innovation, its SD, and its mean given earlier terms."""
        innovations, innovation_sd = effects / np.maximum(sd, 1e-8), sd.copy()
        for factor, levels in self._iterate_factors(values):
            innovations[levels] = np.linalg.solve(
                factor, innovations[levels].reshape(len(factor), -1)
            ).ravel()
            innovation_sd[levels] *= np.diag(factor).repeat(levels.sum() // len(factor))
        return innovations, innovation_sd, np.nan_to_num(effects - innovation_sd * innovations)

    def _iterate_factors(self, values: Values) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the Cholesky factor of each correlation matrix in `values`, and a mask of its levels."""
        for block in self.correlations:
            if block.name in values:
                yield (
                    compute_cholesky_factor(build_correlation_matrix(values[block.name])),
                    np.isin(self.term_indices, [self.terms.index(term) for term in block.terms]),
                )

    @cached_property
    def _sds(self) -> ParameterStack:
        return ParameterStack("effect_sd", [term.sd for term in self.terms], _DEFAULT_SD)

    @cached_property
    def _partials(self) -> ParameterStack:
        partials = [partial for block in self.correlations for partial in block.partial_correlations]
        return ParameterStack("effect_correlation", partials, CORRELATION)

    @cached_property
    def _scores(self) -> ParameterStack:
        return ParameterStack("effect_score", [term.scores for term in self.terms], STANDARD_SCORE)


def _uses_softplus(sd: Independent, with_priors: bool) -> bool:
    """A prior with other bounds than 0 and infinity keeps PyMC's transform."""
    return with_priors and sd.prior.support == (0, np.inf)


def _declare_sd_inputs(
    declaration: GraphDeclaration,
    stacked_parameter: Independent,
    members: Mapping[Independent, tuple[np.ndarray | None, np.ndarray]],
) -> np.ndarray:
    """Return the initial SDs. `members` has the value of each SD, and the information on its effects."""
    values = np.array(
        [sd.spec.start if value is None else value[0] for sd, (value, _) in members.items()], float
    )
    if _uses_softplus(stacked_parameter, declaration.with_priors):
        coordinates = [
            choose_softplus_coordinates(values[[k]], information)
            for k, (_, information) in enumerate(members.values())
        ]
        scale, offset = np.hstack([np.empty((2, 0)), *coordinates])
        declaration.add_inputs(f"{stacked_parameter.variable_name}_softplus", scale=scale, offset=offset)
        stacked_parameter.declare_coordinates(declaration, np.zeros(stacked_parameter.free_count))
        values = scale * np.logaddexp(0, offset)
    else:
        initial = [
            sd.compute_initial_values(values[[k]], declaration.with_priors) for k, sd in enumerate(members)
        ]
        stacked_parameter.declare_coordinates(declaration, np.concatenate([np.empty(0), *initial]))
    return np.where(stacked_parameter.is_free, values, stacked_parameter.fixed_values)


def _add_sd_variable(context: GraphContext, stacked_parameter: Independent) -> Tensor:
    if not _uses_softplus(stacked_parameter, context.with_priors):
        return stacked_parameter.add_variable(context)
    softplus, is_free = (
        context.get_inputs(f"{stacked_parameter.variable_name}_softplus"),
        stacked_parameter.get_free_mask(context),
    )
    coordinates = stacked_parameter.add_variable(context, add_prior=False)
    x = softplus["offset"] + coordinates
    sd = (1 - is_free) * coordinates + is_free * softplus["scale"] * pt.softplus(x)
    pm.Potential(f"log_jacobian_{stacked_parameter.variable_name}", -(is_free * pt.softplus(-x)).sum())
    stacked_parameter.add_prior_potential(context, sd)
    return sd
