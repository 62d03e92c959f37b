"""The hyperparameters of nested priors, which all parameters of the same name share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.parameters.ability_levels import LocatedPrior
from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor, Values, add_map_potential
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.levels import ScaledPrior
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec
from bayesirt.parameters.variables import SCALAR_LABELS, ReportedVariable

#: The graph input with the number of slopes whose prior has a learned scale, for each such scale.
SCALED_COUNT = "hyperpriors.scaled_count"


@dataclass(frozen=True, eq=False)
class Hyperpriors:
    """The hyperparameters of a model's `children`. Only graphs with priors have them."""

    children: Sequence[Independent]

    @cached_property
    def parameters(self) -> list[Independent]:
        """In the order of the coordinates. One that no free value depends on is fixed."""
        learned = [
            child for child in self.children if child.free_count and child.prior.learns_hyperparameters
        ]
        free_names = {name for child in learned for name in child.hyperpriors}
        parameters = {
            name: _build_hyperparameter(name, child.prior, suffix, name in free_names)
            for child in self.children
            for name, suffix in zip(child.hyperpriors, child.prior.hyperpriors, strict=True)
        }
        return list(parameters.values())

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        return {p.name: p.describe_variable() for p in self.parameters if p.free_count}

    @property
    def nested_names(self) -> list[str]:
        """The names in `variables` that are from a user's nested priors, not from the defaults."""
        names = {name for child in self.children if child.prior.is_nested for name in child.hyperpriors}
        return [name for name in self.variables if name in names]

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        for parameter in self.parameters if declaration.with_priors else ():
            parameter.declare_inputs(declaration, declaration.start.values.get(parameter.name))
            declaration.add_inputs(f"{parameter.name}_bound", **_get_finite_bounds(parameter.prior))
        if declaration.with_priors and self._scaled_children:
            count = sum(
                prior.sum_by_level(
                    np.full(p.free_count, 1.0 * prior.is_learned), prior.select_constants(p.label_indices)
                )
                for p, prior in self._scaled_children
            )
            declaration.add_inputs("hyperpriors", is_mode=0.0, scaled_count=count)

    def add_variables(self, context: GraphContext) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context, and return them by name."""
        tensors = {}
        for parameter in self.parameters if context.with_priors else ():
            tensors[parameter.name] = values = parameter.add_variable(context)
            # MAP finds the mode of the unconstrained value, which is never on a bound.
            for side, bound in context.get_inputs(f"{parameter.name}_bound").items():
                log_distance = pt.log(pt.abs(parameter.select_free_values(context, values) - bound)).sum()
                add_map_potential(f"{parameter.name}_{side}", log_distance)
        return tensors

    def add_mode_potential(self, context: GraphContext) -> None:
        """Make the mode that of the slopes' direction and log norm, in which their prior has no unit.

        The density of n slopes grows as norm⁻ⁿ. In the posterior, volume offsets that. The natural
        coordinates' mode would shrink them, down to zero where the items outnumber the persons.
        """
        if context.with_priors and self._scaled_children:
            inputs = context.get_inputs("hyperpriors")
            square_sums = sum(
                prior.sum_by_level(pt.sqr(context.free_values[child]), child.get_prior_constants(context))
                for child, prior in self._scaled_children
            )
            weights = inputs["is_mode"] * inputs["scaled_count"] / 2
            pm.Potential("log_slope_norm", (weights * pt.log(square_sums + 1e-100)).sum())

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        return {p.name: p.compute_log_prior(values[p.name]) for p in self.parameters if p.name in values}

    def draw_values(self, shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {p.name: p.draw_free_values(shape, rng) for p in self.parameters if p.free_count}

    def repeat_typical_values(self, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {
            p.name: np.full((*shape, p.free_count), p.spec.start) for p in self.parameters if p.free_count
        }

    def format_description(self) -> Iterator[str]:
        yield from (f"{p.name} ~ {p.prior}" for p in self.parameters if p.free_count)

    @property
    def _scaled_children(self) -> list[tuple[Independent, ScaledPrior]]:
        return [(child, child.prior) for child in self.children if isinstance(child.prior, ScaledPrior)]


def _build_hyperparameter(name: str, child_prior: Prior, suffix: str, is_free: bool) -> Independent:
    prior, start = child_prior.hyperpriors[suffix], child_prior.typical_hyperparameters[suffix]
    labels = child_prior.hyperparameter_labels.get(suffix, SCALAR_LABELS)
    is_location = isinstance(child_prior, LocatedPrior) and suffix == child_prior.level_name
    spec = ParameterSpec(prior, start, prior.support, reflection_point=0.0 if is_location else None)
    fixed_values = np.full(len(labels), np.nan if is_free else start)
    return Independent(name, spec, prior, fixed_values, labels, is_common=len(labels) == 1)


def _get_finite_bounds(prior: Prior) -> dict[str, float]:
    bounds = zip(("lower", "upper"), prior.support, strict=True)
    return {side: bound for side, bound in bounds if np.isfinite(bound)}
