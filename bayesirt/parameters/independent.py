"""A parameter whose values are each free or fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bayesirt.errors import ModelError, format_labels
from bayesirt.labels import find_first_rows
from bayesirt.parameters.ability_levels import SLOPE_NAMES, LocatedPrior
from bayesirt.parameters.graph import (
    MODE_SWITCH,
    GaussianSite,
    GraphContext,
    GraphDeclaration,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.levels import LevelPrior, NonCentredPrior
from bayesirt.parameters.partial_centring import compute_conditional_moments
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec
from bayesirt.parameters.variables import SCALAR_LABELS, ReportedVariable

#: Indices among the free values, a mask of them, or a slice.
type Selection = np.ndarray | slice

#: The key of the slopes with their effects, among values from which the effects were removed.
TOTAL_SLOPE = "total_slope"


class ParameterModel(Protocol):
    """How the values of one named parameter arise."""

    def declare_inputs(self, declaration: GraphDeclaration, values: np.ndarray | None) -> None:
        """Add the graph's inputs, and the initial values nearest to `values`."""

    def add_variable(self, context: GraphContext) -> Tensor:
        """Add the free variables to the PyMC model in context, and return all the parameter's values."""


@dataclass(frozen=True, eq=False)
class Independent:
    """A vector with one value for each label, or for each category and label. NaN in `fixed_values` is free.

    The free values are independent draws from `prior`, except that those with equal `tie_codes` are the same.
    """

    name: str
    spec: ParameterSpec
    prior: Prior
    fixed_values: np.ndarray
    labels: pd.Index
    _: KW_ONLY
    tie_codes: np.ndarray | None = None
    #: Whether `tie_codes` give all labels the same value.
    is_common: bool = False
    #: Distinguishes the free variables of parameters with the same `name`.
    suffix: str = ""
    #: The indices in `labels` that the vector covers, if not all.
    label_subset: np.ndarray | None = None
    #: The prior's arguments by free value, if they differ between values.
    prior_settings: Mapping[str, np.ndarray] | None = None
    #: For an intercept, the reported variable with the slopes of each category.
    slope_columns: Sequence[str] = ()

    @classmethod
    def from_spec(
        cls,
        name: str,
        spec: ParameterSpec,
        priors: Mapping[str, Prior],
        fixed_values: np.ndarray,
        labels: pd.Index,
        **options: Any,
    ) -> Self:
        """Use the prior that `priors` has for `name`, or the default in `spec`."""
        prior = priors.get(name, spec.prior)
        if isinstance(prior, LevelPrior) and prior.default not in (None, spec.prior):
            prior = spec.prior
        return cls(name, spec, prior, fixed_values, labels, **options)

    @property
    def variable_name(self) -> str:
        """The name of the free variable in the PyMC model."""
        return f"{self.name}_free{self.suffix}"

    @property
    def prior_title(self) -> str:
        """The name of the reported variable's distribution in a diagram of the model."""
        return self.prior.distribution

    @cached_property
    def is_free(self) -> np.ndarray:
        return np.isnan(self.fixed_values)

    @cached_property
    def free_indices(self) -> np.ndarray:
        """For each free value, the index of its first occurrence in the vector."""
        indices = np.flatnonzero(self.is_free)
        return indices if self.tie_codes is None else indices[find_first_rows(self._free_codes)]

    @property
    def free_count(self) -> int:
        return len(self.free_indices)

    @property
    def free_codes(self) -> np.ndarray:
        """For each element of the vector, the index of its free value, or -1."""
        codes = np.full(len(self.is_free), -1)
        codes[self.is_free] = np.arange(self.free_count) if self.tie_codes is None else self._free_codes
        return codes

    @property
    def label_indices(self) -> np.ndarray:
        """For each free value, the index of its label."""
        indices = self.free_indices % self._label_count
        return indices if self.label_subset is None else self.label_subset[indices]

    @property
    def category_indices(self) -> np.ndarray:
        """For each free value, its index on the category axis."""
        return self.free_indices // self._label_count

    @property
    def hyperpriors(self) -> dict[str, Prior]:
        """By the name of the hyperparameter."""
        return {
            self.prior.get_hyperparameter_name(self.name, suffix): prior
            for suffix, prior in self.prior.hyperpriors.items()
        }

    @property
    def depends_on_slope(self) -> bool:
        """Whether the prior is conditional on the items' slopes."""
        return isinstance(self.prior, LocatedPrior)

    @property
    def is_symmetric(self) -> bool:
        """Whether no user-defined prior and no fixed value determines the direction of the ability scale."""
        point, (lower, upper) = self.spec.reflection_point, self.spec.support
        prior, default = self.prior, self.spec.prior
        is_default = (prior.distribution, prior.settings) == (default.distribution, default.settings)
        return point is None or (
            (is_default or (isinstance(prior, LevelPrior) and prior.is_learned))
            and point - lower == upper - point
            and bool(np.all(self.fixed_values[~self.is_free] == point))
        )

    def check_prior(self) -> None:
        """Raise unless the prior's mappings give each free value one number."""
        indices = np.flatnonzero(self.is_free) % self._label_count
        indices = indices if self.label_subset is None else self.label_subset[indices]
        for argument, by_label in self._mapped_settings.items():
            values, subject = by_label[indices], f"{argument} of the prior for {self.name!r}"
            if np.isnan(values).any():
                missing_labels = self.labels[indices[np.isnan(values)]].unique()
                raise ModelError(
                    f"{subject} has no value for {format_labels(missing_labels)}. "
                    'Name them, or start the mapping with an entry for "*".'
                )
            if self.tie_codes is not None and np.any(
                values != by_label[self.label_indices][self._free_codes]
            ):
                raise ModelError(
                    f"{subject} differs between items that share one {self.name}. Give one number."
                )

    def list_coordinate_names(self) -> list[str]:
        """Return a name for each free value, for messages."""
        labels = self.labels[self.label_indices]
        return [self.name if self.is_common else f"{self.name}[{label}]" for label in labels]

    def describe_variable(self) -> ReportedVariable:
        point = self.spec.reflection_point
        return ReportedVariable(
            self.labels, bool(self.free_count), self.spec.support, np.nan if point is None else point
        )

    def format_prior(self, scale: np.ndarray | float = 1.0, name: str = "") -> str:
        """Return a line with the prior and the fixed values, which are divided by `scale`."""
        values, parts = self.fixed_values / scale, []
        if self.free_count:
            parts.append(f"~ {self.prior.format_distribution(self.name)}")
        for value in np.unique(values[~self.is_free]):
            subset = f" for {format_labels(self.labels[values == value], 4)}" * (len(self.labels) > 1)
            parts.append(f"= {value:g}{subset}")
        return f"  {name or self.name} {', '.join(parts)}"

    def compute_initial_values(self, values: np.ndarray | None, with_priors: bool) -> np.ndarray:
        """Return the coordinates nearest to the vector `values`. Missing values get the default start."""
        initial = np.full(self.free_count, np.nan) if values is None else np.ravel(values)[self.free_indices]
        initial = np.clip(np.nan_to_num(initial, nan=self.spec.start), *self.spec.optimizer_bounds)
        if not with_priors or not self.free_count:
            return initial
        return np.nan_to_num(self.prior.unconstrain_values(initial), nan=0, posinf=0, neginf=0)

    def declare_inputs(self, declaration: GraphDeclaration, values: np.ndarray | None) -> None:
        initial = self.compute_initial_values(values, declaration.with_priors)
        if declaration.with_priors and self.prior.is_nested_normal:
            default_site = GaussianSite(*np.zeros((2, self.free_count)))
            site = declaration.start.prior_sites.get(self.variable_name, default_site)
            declaration.add_inputs(f"{self.variable_name}_site", **site._asdict())
            settings = self.compute_prior_settings(declaration.start.values)
            centre, scale = compute_standardisation(settings, site)
            initial = (initial - centre) / scale
        self.declare_coordinates(declaration, initial)

    def build_site(self, values: np.ndarray, gradient: np.ndarray, information: np.ndarray) -> GaussianSite:
        """Convert the likelihood's expansion at the natural free `values` to the unconstrained scale."""
        if self.prior.distribution == "LogNormal":
            values, gradient, information = np.log(values), gradient * values, information * values**2
        return GaussianSite(information, gradient + information * values)

    def declare_coordinates(self, declaration: GraphDeclaration, initial_values: np.ndarray) -> None:
        """As `declare_inputs`, with initial values that are already coordinates."""
        declaration.cache_key.append(declaration.with_priors and self.prior.distribution)
        declaration.add_inputs(
            self.variable_name,
            count=self.free_count,
            indices=self.free_indices,
            fixed=np.nan_to_num(self.fixed_values),
            is_free=self.is_free * 1.0,
        )
        if self.tie_codes is not None:
            declaration.add_inputs(
                self.variable_name, targets=np.flatnonzero(self.is_free), sources=self._free_codes
            )
        if declaration.with_priors:
            self._declare_level_inputs(declaration)
            settings: dict[str, Any] = dict(self.prior_settings or self._select_settings(self.label_indices))
            declaration.cache_key += [*self._mapped_settings, tuple(self.hyperpriors)]
            declaration.add_inputs(f"{self.variable_name}_prior", **settings)
        # Graphs with priors keep an empty variable, as they take longer to compile.
        if self.free_count or declaration.with_priors:
            declaration.initial_values[self.variable_name] = initial_values

    def add_variable(self, context: GraphContext, add_prior: bool = True) -> Tensor:
        """Without `add_prior`, the free variable is unbounded and has a flat density."""
        if self.variable_name in context.given:
            return context.given[self.variable_name]
        inputs = context.get_inputs(self.variable_name)
        if not self.free_count and not context.with_priors:
            return inputs["fixed"]
        if context.with_priors and add_prior and self.prior.is_nested_normal:
            free_values = self._add_standardised_variable(context)
        elif add_prior and "initial_level" in inputs:
            scores = pm.Flat(self.variable_name, shape=(inputs["count"],))
            values = self.apply_learned_level(context, self._expand_free_values(inputs, scores))
            self.add_prior_potential(context, values)
            return values
        elif context.with_priors and add_prior:
            free_values = getattr(pm, self.prior.distribution)(
                self.variable_name, **self.get_prior_inputs(context), shape=(inputs["count"],)
            )
        else:
            free_values = pm.Flat(self.variable_name, shape=(inputs["count"],))
        if add_prior:
            context.free_values[self] = free_values
        return self._expand_free_values(inputs, free_values)

    def apply_learned_level(self, context: GraphContext, values: Tensor) -> Tensor:
        """Return the natural values. If non-centred, the free `values` are those at the initial level."""
        inputs = context.get_inputs(self.variable_name)
        if "initial_level" not in inputs:
            return values
        assert isinstance(self.prior, NonCentredPrior)
        free_values, log_jacobian = self.prior.move_values(
            self.select_free_values(context, values), inputs["initial_level"], self._get_conditions(context)
        )
        if log_jacobian is not None:
            # The mode stays that of the natural coordinates.
            pm.Potential(f"{self.name}_unit{self.suffix}", (1 - context.inputs[MODE_SWITCH]) * log_jacobian)
        return self._expand_free_values(inputs, free_values)

    def build_reported_values(self, values: Tensor) -> Tensor:
        """Convert the whole vector to the reported variable."""
        return values

    def read_reported_values(self, reported: Tensor) -> Tensor:
        """Invert `build_reported_values`."""
        return reported

    def build_log_jacobian(self, free_values: Tensor) -> Tensor | float:
        """Return the terms that, added to the log of `prior`, give the density of the free values."""
        return 0.0

    def build_draw(self, rng: Variable, settings: Tensors, size: int) -> tuple[Variable, Tensor]:
        """Return the next state of `rng`, and `size` free values from the prior with these `settings`."""
        draw = self.prior.build_distribution(settings, size=size, rng=rng)
        return draw.owner.outputs[0], draw

    def get_prior_inputs(self, context: GraphContext) -> dict[str, Tensor]:
        settings = context.get_inputs(f"{self.variable_name}_prior")
        return self.prior.apply_hyperparameters(settings, self._get_conditions(context))

    def compute_prior_settings(self, values: Values, selection: Selection = slice(None)) -> dict[str, Any]:
        """Return the prior's arguments for the selected free values. `values` may lack hyperparameters."""
        indices, categories = self.label_indices[selection], self.category_indices[selection]
        conditions = self._select_hyperparameters(values) | self.prior.select_constants(indices)
        if isinstance(self.prior, LocatedPrior) and "location" in conditions:
            columns = {**values, "slope": values[TOTAL_SLOPE]} if TOTAL_SLOPE in values else values
            parts = [
                columns[self.slope_columns[k]][..., indices[categories == k]] for k in np.unique(categories)
            ]
            conditions["slope"] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
            conditions["further_slopes"] = values.get(self.prior.further_name)
        return self.prior.apply_hyperparameters(self._select_settings(indices), conditions)

    def get_prior_constants(self, context: GraphContext) -> dict[str, Tensor]:
        return context.get_inputs(f"{self.variable_name}_constants")

    def build_prior_moments(self, context: GraphContext) -> tuple[Tensor, Tensor]:
        """Return the approximate mean and SD of every value, under a nested normal or lognormal prior."""
        settings, inputs = self.get_prior_inputs(context), context.get_inputs(self.variable_name)
        mean, sd = (
            self._expand_free_values(
                inputs | {"fixed": pt.ones_like(inputs["fixed"])}, pt.full((inputs["count"],), v)
            )
            for v in _get_normal_arguments(settings)
        )
        return (mean, sd) if self.prior.distribution == "Normal" else (pt.exp(mean), pt.exp(mean) * sd)

    def select_free_values(self, context: GraphContext, values: Tensor) -> Tensor:
        return values[context.inputs[f"{self.variable_name}.indices"]]

    def get_free_mask(self, context: GraphContext) -> Tensor:
        """Return 1 for each free value, and 0 for each fixed one."""
        return context.inputs[f"{self.variable_name}.is_free"]

    def add_prior_potential(self, context: GraphContext, values: Tensor) -> None:
        """Add the prior's log density at `values`, for a parameter that is sampled in other coordinates."""
        distribution = self.prior.build_distribution(self.get_prior_inputs(context))
        context.free_values[self] = self.select_free_values(context, values)
        log_density = pm.logp(distribution, context.free_values[self]).sum()
        pm.Potential(f"{self.name}_prior{self.suffix}", log_density)

    def compute_logp(self, values: np.ndarray, selection: Selection, draws: Values) -> np.ndarray:
        """Return the log prior of a `selection` of the free `values`. `draws` has the hyperparameters."""
        return self.prior.compute_logp(values, self._compute_varying_settings(draws, selection))

    def compute_log_prior(self, values: np.ndarray, draws: Values | None = None) -> np.ndarray:
        """Return the log prior along the last axis: 0 for a fixed value, and once for tied values."""
        log_prior = np.zeros(values.shape)
        log_prior[..., self.free_indices] = self.compute_logp(
            values[..., self.free_indices], slice(None), draws or {}
        )
        return log_prior

    def draw_free_values(
        self, shape: tuple[int, ...], rng: np.random.Generator, draws: Values | None = None
    ) -> np.ndarray:
        """Draw the natural free values from the prior. `draws` has the hyperparameters."""
        size = *shape, self.free_count
        if not self.free_count:
            return np.empty(size)
        return self.prior.draw_values(size, rng, self._compute_varying_settings(draws or {}, slice(None)))

    def _add_standardised_variable(self, context: GraphContext) -> Tensor:
        """Return the free values of a nested normal or lognormal prior, which are partially centred."""
        scores = pm.Flat(self.variable_name, shape=(context.inputs[f"{self.variable_name}.count"],))
        settings = self.get_prior_inputs(context)
        site = GaussianSite(**context.get_inputs(f"{self.variable_name}_site"))
        (mu, sigma), (centre, scale) = (
            _get_normal_arguments(settings),
            compute_standardisation(settings, site),
        )
        values = centre + scale * scores
        # MAP keeps this Jacobian, which approximately integrates the values out of the hyperparameters' mode.
        log_density = pm.logp(pm.Normal.dist(mu, sigma), values) + pt.log(scale)
        pm.Potential(f"{self.name}_prior{self.suffix}", log_density.sum())
        return values if self.prior.distribution == "Normal" else pt.exp(values)

    def _declare_level_inputs(self, declaration: GraphDeclaration) -> None:
        prior, name = self.prior, self.variable_name
        declaration.add_inputs(f"{name}_constants", **prior.select_constants(self.label_indices))
        if isinstance(prior, NonCentredPrior) and prior.is_non_centred(
            self.free_count, declaration.person_count
        ):
            declaration.cache_key.append(f"{name} is non-centred")
            levels = self._select_hyperparameters(declaration.start.values)
            labels = prior.hyperparameter_labels.get(prior.level_name, SCALAR_LABELS)
            level = levels.get(prior.level_name, prior.typical_hyperparameters[prior.level_name])
            declaration.add_inputs(name, initial_level=np.full(len(labels), level))

    def _get_conditions(self, context: GraphContext) -> dict[str, Tensor | None]:
        """Return the tensors on which the prior is conditional."""
        conditions: dict[str, Tensor | None] = {
            name: values if name in self.prior.hyperparameter_labels else values[0]
            for name, values in self._select_hyperparameters(context.hyperparameters).items()
        }
        if isinstance(self.prior, LocatedPrior):
            conditions["slope"] = self.select_free_values(context, context.slopes[SLOPE_NAMES[self.name]])
            conditions["further_slopes"] = context.slopes.get(self.prior.further_name)
        return conditions | self.get_prior_constants(context)

    def _expand_free_values(self, inputs: Mapping[str, Tensor], free_values: Tensor) -> Tensor:
        if self.tie_codes is not None:
            return inputs["fixed"][inputs["targets"]].set(free_values[inputs["sources"]])
        return inputs["fixed"][inputs["indices"]].set(free_values)

    def _compute_varying_settings(self, draws: Values, selection: Selection) -> dict[str, Any] | None:
        is_constant = not self._mapped_settings and not self.hyperpriors
        return None if is_constant else self.compute_prior_settings(draws, selection)

    def _select_settings(self, label_indices: np.ndarray) -> dict[str, Any]:
        mapped = {name: values[label_indices] for name, values in self._mapped_settings.items()}
        return self.prior.typical_settings | mapped

    def _select_hyperparameters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = zip(self.prior.hyperpriors, self.hyperpriors, strict=True)
        return {suffix: values[name] for suffix, name in names if name in values}

    @cached_property
    def _mapped_settings(self) -> dict[str, np.ndarray]:
        return self.prior.resolve_mappings(self.labels)

    @cached_property
    def _free_codes(self) -> np.ndarray:
        """For each free element of the vector, the index of its free value."""
        assert self.tie_codes is not None
        return pd.factorize(self.tie_codes[self.is_free])[0]

    @property
    def _label_count(self) -> int:
        return max(len(self.labels if self.label_subset is None else self.label_subset), 1)


def _get_normal_arguments(settings: Mapping[str, Any]) -> tuple[Any, Any]:
    return settings.get("mu", 0.0), settings.get("sigma", 1.0)


def compute_standardisation(settings: Mapping[str, Any], site: GaussianSite) -> tuple[Any, Any]:
    """Return the mean and SD of the product of the normal prior and `site`. Accepts arrays or tensors."""
    mu, sigma = _get_normal_arguments(settings)
    mean, sd = compute_conditional_moments(
        sigma, site.information, site.natural_parameter - site.information * mu
    )
    return mu + sigma * mean, sigma * sd
