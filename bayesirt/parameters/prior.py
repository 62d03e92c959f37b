"""A prior distribution as a serialisable value."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import continuous

from bayesirt._backend import CompiledGraph, compile_graph
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.labels import match_names

_IMPROPER_OR_TABULATED = {"Flat", "HalfFlat", "Interpolated", "PolyaGamma"}
_DISTRIBUTIONS = sorted(set(continuous.__all__) - _IMPROPER_OR_TABULATED)
# These arguments determine the support, which all values of a parameter share.
_BOUND_ARGUMENTS = {"lower", "upper", "Pareto.m", "Wald.alpha"}

#: A number, a hyperprior, or pairs of a label or glob and a number.
type Setting = float | Prior | tuple[tuple[Any, float], ...]


@dataclass(frozen=True, init=False, repr=False)
class Prior:
    """A prior distribution, specified by the name and the arguments of a continuous PyMC distribution.

    ``Prior("LogNormal", mu=0, sigma=0.5)`` represents ``pm.LogNormal(name, mu=0, sigma=0.5)``. Pass it to a
    model in `priors`, under a parameter name that ``print(model)`` shows.

    Parameters
    ----------
    distribution : str
        The name of the distribution in PyMC, such as "Normal", "LogNormal" or "Beta".
    **settings : float, mapping or Prior
        Its arguments, in PyMC's parameterisation. For the item parameters, means and SDs of an `IRT` model,
        an argument can also be a mapping from items, groups or globs to numbers, or another `Prior`, which
        makes it a hyperparameter.

    See Also
    --------
    IRT : The argument `priors`.
    IRT.prior_predictive : Simulate from the priors.

    Examples
    --------
    A hierarchical prior on the slopes, whose scale is estimated:

    >>> prior = birt.Prior("LogNormal", mu=0, sigma=birt.Prior("HalfNormal", sigma=0.5))
    >>> model = birt.IRT(birt.datasets.load("lsat"), "2PL", priors={"slope": prior})
    >>> print(prior)
    LogNormal(mu=0, sigma=HalfNormal(sigma=0.5))
    """

    distribution: str
    settings: tuple[tuple[str, Any], ...]

    def __init__(self, distribution: str, /, **settings: float | Mapping[Any, float] | Prior) -> None:
        if distribution not in _DISTRIBUTIONS:
            raise ModelError(f"Unknown prior {distribution!r}. {suggest_name(distribution, _DISTRIBUTIONS)}")
        parameters = inspect.signature(getattr(pm, distribution).dist).parameters.values()
        valid_names = [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        for name in settings:
            if name not in valid_names:
                raise ModelError(
                    f"A {distribution} prior has no argument {name!r}. {suggest_name(name, valid_names)}"
                )
        ordered_settings = tuple(
            (name, _validate_setting(distribution, name, settings[name]))
            for name in valid_names
            if name in settings
        )
        object.__setattr__(self, "distribution", distribution)
        object.__setattr__(self, "settings", ordered_settings)

    def __str__(self) -> str:
        return self.format_distribution()

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self.arguments.items())
        return f"Prior({', '.join([repr(self.distribution), *arguments])})"

    def format_distribution(self, parameter_name: str = "") -> str:
        """With `parameter_name`, hyperparameters appear by name."""

        def format_setting(name: str, value: Setting) -> str:
            if isinstance(value, Prior):
                return f"{parameter_name}_{name}" if parameter_name else str(value)
            if isinstance(value, tuple):
                entries = [f"{label}: {number:g}" for label, number in value[:4]] + ["..."] * (len(value) > 4)
                return f"{{{', '.join(entries)}}}"
            return f"{value:g}"

        return f"{self.distribution}({', '.join(f'{k}={format_setting(k, v)}' for k, v in self.settings)})"

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that construct this prior."""
        return {name: dict(value) if isinstance(value, tuple) else value for name, value in self.settings}

    @property
    def signature(self) -> tuple[str, ...]:
        """The compiled graph's cache key: the distribution name and its argument names."""
        return self.distribution, *dict(self.settings)

    @property
    def hyperpriors(self) -> dict[str, Prior]:
        """By the suffix of the hyperparameter's name."""
        return {name: value for name, value in self.settings if isinstance(value, Prior)}

    @property
    def typical_hyperparameters(self) -> dict[str, float]:
        """The initial values, with the keys of `hyperpriors`."""
        return {name: prior.typical_value for name, prior in self.hyperpriors.items()}

    @property
    def hyperparameter_labels(self) -> dict[str, pd.Index]:
        """The labels of each hyperparameter that is a vector, with the keys of `hyperpriors`."""
        return {}

    def get_hyperparameter_name(self, parameter_name: str, suffix: str) -> str:
        """Return the reported name of the hyperparameter `suffix`."""
        return f"{parameter_name}_{suffix}"

    def select_constants(self, label_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays by label that `apply_hyperparameters` takes besides the hyperparameters."""
        return {}

    @property
    def learns_hyperparameters(self) -> bool:
        """If not, any hyperparameters are fixed at their typical values."""
        return self.is_nested

    @property
    def is_scalar(self) -> bool:
        """Whether every argument is one number."""
        return all(isinstance(value, float) for _, value in self.settings)

    @property
    def is_nested(self) -> bool:
        """Whether any argument is a `Prior`."""
        return any(isinstance(value, Prior) for _, value in self.settings)

    @property
    def is_nested_normal(self) -> bool:
        """Whether this is a normal or lognormal distribution whose `mu` or `sigma` is a hyperparameter."""
        return self.is_nested and self.distribution in ("Normal", "LogNormal") and "tau" not in self.signature

    @cached_property
    def typical_settings(self) -> dict[str, float]:
        """One number for each argument: a hyperprior's `typical_value`, or a mapping's first value."""
        return {
            name: v.typical_value if isinstance(v, Prior) else v[0][1] if isinstance(v, tuple) else v
            for name, v in self.settings
        }

    @cached_property
    def typical_value(self) -> float:
        """The approximate median."""
        return _estimate_median(self)

    def resolve_mappings(self, labels: pd.Index) -> dict[str, np.ndarray]:
        """Return a value for each of `labels`, by argument that is a mapping. Later entries override."""
        resolved, label_type = {}, str(labels.name)
        for name, entries in self.settings:
            if isinstance(entries, tuple):
                values = resolved[name] = np.full(len(labels), np.nan)
                for key, value in entries:
                    try:
                        matches = [key] if key in labels else match_names([key], labels, label_type)
                    except DataError as error:
                        raise ModelError(f"In {name} of the prior {self}: {error}") from None
                    values[[labels.get_loc(label) for label in matches]] = value
        return resolved

    def select_labels(self, labels: pd.Index, indices: np.ndarray, new_labels: pd.Index) -> Prior:
        """Return this prior for `new_labels`, which take the arguments of `labels` at `indices`."""
        mappings = {
            name: pd.Series(values[indices], new_labels).dropna().to_dict() or self.typical_settings[name]
            for name, values in self.resolve_mappings(labels).items()
        }
        return Prior(self.distribution, **self.arguments | mappings) if mappings else self

    def apply_hyperparameters(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the distribution's arguments, given `values` with keys from `hyperpriors`."""
        return {**settings, **values}

    def build_distribution(
        self, settings: Mapping[str, Any] | None = None, **options: Any
    ) -> pt.TensorVariable:
        """Return the unregistered PyMC distribution, with tensor arguments if `settings` supplies them."""
        return getattr(pm, self.distribution).dist(**(settings or self.typical_settings), **options)

    def compute_logp(self, values: np.ndarray, settings: Mapping[str, Any] | None = None) -> np.ndarray:
        """`settings` has arguments that broadcast with `values`, unless the prior `is_scalar`."""
        if settings is None:
            assert self.is_scalar
            return self._apply_operation("logp", values)
        arrays = np.broadcast_arrays(values, *settings.values())
        function = _compile_vector_logp(self.distribution, tuple(settings))
        return function(*(array.astype(float).ravel() for array in arrays))[0].reshape(arrays[0].shape)

    def unconstrain_values(self, values: np.ndarray) -> np.ndarray:
        """Transform `values` to the unconstrained scale on which PyMC samples this distribution."""
        return self._apply_operation("forward", values)

    def constrain_values(self, values: np.ndarray) -> np.ndarray:
        return self._apply_operation("backward", values)

    def draw_values(
        self, shape: tuple[int, ...], rng: np.random.Generator, settings: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        return pm.draw(self.build_distribution(settings, size=shape), random_seed=rng, mode="FAST_COMPILE")

    def check_support(self, name: str, lower: float, upper: float) -> None:
        """Raise unless this is a proper distribution within [`lower`, `upper`], the support of `name`."""
        for argument, hyperprior in self.hyperpriors.items():
            hyperprior.check_support(f"{name}_{argument}", -math.inf, math.inf)
        try:
            minimum, interior_value, maximum = self.constrain_values(np.array([-700.0, 0.1, 700.0]))
        except (TypeError, ValueError) as error:
            raise ModelError(f"The prior {self} for {name} is incomplete or invalid: {error}") from error
        if not np.isfinite(self._apply_operation("logp", np.array([interior_value]))).all():
            raise ModelError(f"The prior {self} for {name} has arguments outside the distribution's domain.")
        for argument, setting in self.arguments.items():
            if isinstance(setting, float):
                continue
            is_nested = isinstance(setting, Prior)
            values = (
                setting.constrain_values(np.array([-3.0, 3.0]))
                if is_nested
                else np.array([*setting.values()])
            )
            settings = self.typical_settings | {argument: values}
            if not np.isfinite(self.compute_logp(interior_value, settings)).all():
                raise ModelError(
                    f"In the prior {self} for {name}, {argument} can lie outside the distribution's domain."
                    + " Choose a hyperprior within it, such as HalfNormal for a scale." * is_nested
                )
        if minimum < lower or maximum > upper:
            raise ModelError(
                f"The prior {self} allows {name} outside its range, {lower:g} to {upper:g}. "
                "Choose a distribution within that range, such as Beta, LogNormal or TruncatedNormal."
            )

    @cached_property
    def support(self) -> tuple[float, float]:
        minimum, maximum = self.constrain_values(np.array([-np.inf, np.inf]))
        return float(minimum), float(maximum)

    def _apply_operation(self, operation: str, values: np.ndarray) -> np.ndarray:
        return _compile_operation(self, operation)(np.ravel(values).astype(float))[0].reshape(
            np.shape(values)
        )


def _validate_setting(distribution: str, name: str, value: object) -> Setting:
    subject = f"{name} of a {distribution} prior"
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    if _BOUND_ARGUMENTS & {name, f"{distribution}.{name}"}:
        raise ModelError(f"{subject} is a bound, so it must be one finite number, not {value!r}.")
    if isinstance(value, Prior):
        if not value.is_scalar:
            raise ModelError(f"{subject} has the hyperprior {value}, whose arguments must be numbers.")
        return value
    if not isinstance(value, Mapping | pd.Series) or not len(value):
        raise ModelError(
            f"{subject} must be one finite number, a mapping from items or groups to numbers, or a Prior, "
            f"not {value!r}."
        )
    if invalid := [key for key, v in value.items() if not (isinstance(v, Real) and math.isfinite(v))]:
        raise ModelError(f"{subject} must be a finite number for {format_labels(invalid)}.")
    return tuple((key, float(number)) for key, number in value.items())


@lru_cache(maxsize=256)
def _estimate_median(prior: Prior) -> float:
    return float(np.median(prior.draw_values((1001,), np.random.default_rng(0))))


@lru_cache(maxsize=64)
def _compile_vector_logp(distribution: str, argument_names: tuple[str, ...]) -> CompiledGraph:
    value, settings = pt.dvector("value"), {name: pt.dvector(name) for name in argument_names}
    logp = pm.logp(getattr(pm, distribution).dist(**settings), value)
    return compile_graph([value, *settings.values()], [logp])


@lru_cache(maxsize=256)
def _compile_operation(prior: Prior, operation: str) -> CompiledGraph:
    value, variable = pt.dvector("value"), prior.build_distribution()
    if operation == "logp":
        return compile_graph([value], [pm.logp(variable, value)])
    # Registering a variable assigns its default transform. `model=None` ignores any enclosing model.
    model = pm.Model(model=None)
    transform = model.rvs_to_transforms[model.register_rv(variable, "prior")]
    return compile_graph(
        [value], [getattr(transform, operation)(value, *variable.owner.inputs) if transform else value]
    )
