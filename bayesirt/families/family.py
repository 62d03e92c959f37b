"""A family of item curves."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import pytensor
import pytensor.tensor as pt

from bayesirt._backend import CompiledGraph, compile_graph
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.families import curves
from bayesirt.families.coordinates import Coordinates
from bayesirt.parameters import Tensor
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import COMMON_SLOPE, ORDERED_GAP, PARAMETER_SPECS, Link, ParameterSpec
from bayesirt.validation import check_choice

_RETURN_TYPES = ("probability", "logit", "log_probabilities")
_RESERVED_NAME_PATTERN = re.compile(
    r"mean|sd|coefficient|difficulty|item|group|chain|draw|present|responses|(gap|threshold_gap|step)\d*"
)


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    """An item response function of your own, with priors for its parameters.

    Pass it to a model as `family`, like the name of a built-in family.

    Parameters
    ----------
    name : str
        The name that is printed and saved. `load` matches a family by it.
    curve : callable
        ``curve(theta, slope, intercept, ...)``, written with `pymc.math` or `pytensor.tensor`. Its arguments
        after the first name the parameters. An argument ``intercepts`` makes a family for items with any
        number of scores: it holds each step's intercept along a leading axis.
    returns : {"probability", "logit", "log_probabilities"}
        What `curve` returns: the probability of a correct response, its logit, or the log-probability of
        every score from 0, as a list or along a leading axis.
    priors : mapping, optional
        A `Prior` for each parameter whose name the built-in families do not use.
    common : sequence of str
        The parameters that have one value for all of the family's items. A common parameter that differs by
        category has a set of values for each number of scores.
    by_category : sequence of str
        Parameters with a value for each score from 1 to the item's highest, which `curve` receives along a
        leading axis. ``"width"`` gives the columns ``width1``, ``width2``, ... of `Fit.items`.
    nominal : bool
        Whether the scores are unordered labels. Analyses that need ordered scores then raise a `ModelError`.
    equation : str
        Shown when a model is printed.

    See Also
    --------
    IRT : The built-in families.
    Prior : A prior for a new parameter.
    CustomModel : A whole PyMC model of your own.

    Examples
    --------
    The normal ogive model:

    >>> import pymc as pm
    >>> def compute_probability(theta, slope, intercept):
    ...     return pm.math.invprobit(slope * theta + intercept)
    >>> probit = birt.Family("probit", compute_probability)
    >>> birt.IRT(birt.datasets.load("lsat"), probit).fit("ml", seed=1).items()["slope"].round(2).tolist()
    [0.56, 0.65, 0.99, 0.46, 0.41]
    """

    name: str
    curve: Callable[..., Any]
    _: KW_ONLY
    returns: Literal["probability", "logit", "log_probabilities"] = "probability"
    priors: Mapping[str, Prior] = field(default_factory=dict)
    common: Sequence[str] = ()
    by_category: Sequence[str] = ()
    nominal: bool = False
    equation: str = ""
    # The remaining fields are for the built-in families.
    unit_slope: bool = False
    ordered: bool = False
    coordinates: Coordinates | None = None
    simpler: Sequence[Family] = ()
    binary: Family | None = None
    monotone: Family | None = None
    #: A "gap" is a difference of step intercepts. A "threshold_gap" is one of steps, on the ability scale.
    gap_name: Literal["gap", "threshold_gap"] = "gap"
    #: The specs of the parameters that only this family has.
    specs: Mapping[str, ParameterSpec] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("returns", self.returns, _RETURN_TYPES)
        if not callable(self.curve) or not self._argument_names:
            raise ModelError(
                f"The curve of family {self.name!r} must be a function of theta and its parameters."
            )
        if reserved_names := [
            name for name in self._argument_names if _RESERVED_NAME_PATTERN.fullmatch(name)
        ]:
            raise ModelError(
                f"Family {self.name!r} uses the reserved parameter name {format_labels(reserved_names)}. "
                "Rename it."
            )
        if self.is_polytomous and self.returns != "log_probabilities":
            raise ModelError(
                f"Family {self.name!r} {'takes `intercepts`' if self.has_steps else 'has `by_category`'}, so "
                'it needs returns="log_probabilities".'
            )
        for name in (*self.priors, *self.common, *self.by_category):
            if name not in self.parameters:
                raise ModelError(
                    f"Family {self.name!r} has no parameter {name!r}. {suggest_name(name, self.parameters)}"
                )
        for name, prior in self.priors.items():
            if isinstance(prior, Prior) and not prior.is_scalar:
                raise ModelError(
                    f"The prior for {name!r} in family {self.name!r} must have numbers as arguments. Give "
                    "mappings and nested priors to the model's `priors`."
                )
        for name in self.by_category:
            if name in PARAMETER_SPECS or name[-1].isdigit():
                raise ModelError(
                    f"Family {self.name!r} cannot list {name!r} in `by_category`, which takes new names that "
                    "do not end in a digit. Rename the parameter."
                )
        for name in self.parameters:
            spec = self.specs.get(name, PARAMETER_SPECS.get(name))
            if not isinstance(self.priors.get(name, spec and spec.prior), Prior):
                raise ModelError(
                    f"Family {self.name!r} needs a prior for {name!r}: priors={{{name!r}: Prior(...)}}."
                )

    def __repr__(self) -> str:
        return f"<Family {self.name}: {', '.join(self.parameters)}>"

    @cached_property
    def _argument_names(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.curve).parameters)[1:]

    @property
    def has_steps(self) -> bool:
        return "intercepts" in self._argument_names

    @property
    def is_polytomous(self) -> bool:
        """Whether the family takes items with any number of scores."""
        return bool(self.category_axes)

    @property
    def has_shared_thresholds(self) -> bool:
        """Whether every parameter with a category axis is common to the items."""
        return self.is_polytomous and set(self.category_axes) <= set(self.common)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """Steps are described by their mean `intercept`, and the gap from each one to the next."""
        expanded = (
            ("intercept", self.gap_name) if name == "intercepts" else (name,) for name in self._argument_names
        )
        return tuple(name for names in expanded for name in names)

    @cached_property
    def category_axes(self) -> dict[str, int]:
        """By parameter with a category axis, the lowest `max_score` at which an item has a value of it."""
        return dict.fromkeys(self.by_category, 1) | ({self.gap_name: 2} if self.has_steps else {})

    def select_category_mask[T: (np.ndarray, Tensor)](self, name: str, present: T) -> T:
        """Return the rows of the step mask `present` that mark which values of `name` each item has."""
        return present[self.category_axes[name] - 1 :]

    def kind(self, name: str) -> ParameterSpec:
        """Return the prior, initial value and bounds of this family's parameter `name`."""
        prior = self.priors.get(name)
        if (spec := self.specs.get(name, PARAMETER_SPECS.get(name))) is None:
            assert prior is not None
            (minimum, maximum), start = prior.support, float(prior.constrain_values(np.zeros(())))
            if (minimum, maximum) == (-np.inf, np.inf):
                # A slope of 0 is a saddle point, from which the scale's direction would be arbitrary.
                start = prior.arguments.get("mu", start)
            links: dict[tuple[float, float], Link] = {(0, np.inf): "log", (0, 1): "logit"}
            link = links.get((minimum, maximum), "identity")
            margin = 1e-9 * min(maximum - minimum, 1)
            return ParameterSpec(
                prior, start, (minimum, maximum), (minimum + margin, maximum - margin), link=link
            )
        if name == "slope" and name in self.common:
            spec = COMMON_SLOPE
        elif name == "gap" and self.ordered:
            spec = ORDERED_GAP
        return spec if prior is None else replace(spec, prior=prior)

    def compute_step_intercepts(self, parameters: Mapping[str, Tensor]) -> Tensor:
        gap = parameters["gap"] if self.gap_name == "gap" else parameters["slope"] * parameters[self.gap_name]
        return curves.compute_step_intercepts(parameters["intercept"], gap, parameters["present"])

    def list_step_counts(self, present: np.ndarray) -> tuple[int, ...]:
        """Return the numbers of steps for which the curve is evaluated separately, or none if it is not."""
        if not self.by_category or present.all():
            return ()
        return tuple(sorted({len(present), *present.sum(axis=0).astype(int).tolist()}))

    def log_probabilities(
        self, theta: Tensor, parameters: Mapping[str, Tensor], step_counts: Sequence[int] = ()
    ) -> Tensor:
        """Return the log-probability of each score: scores × items × abilities.

        `theta` has one row, or one for each item. Parameters are vectors by item, or have a leading category
        axis. Those need `present`, which is 1 by step and item if the item has that step, and `step_counts`
        from `list_step_counts`.
        """
        values = dict(parameters)
        if self.has_steps:
            values["intercepts"] = self.compute_step_intercepts(values)
        arguments = [values[name] for name in self._argument_names]
        if not step_counts:
            return self._call_curve(theta, arguments)
        # `curve` receives only the categories that its items have, so it need not handle padding.
        item_step_counts = values["present"].sum(axis=0)
        theta = pt.broadcast_to(theta, (item_step_counts.shape[0], theta.shape[-1]))
        table = pt.full((max(step_counts) + 1, theta.shape[0], theta.shape[1]), curves.UNREACHABLE_INTERCEPT)
        for step_count in step_counts:
            rows = pt.flatnonzero(pt.eq(item_step_counts, step_count))
            selected = [
                value[rows] if value.ndim == 1 else value[:step_count][:, rows] for value in arguments
            ]
            part = self._call_curve(theta[rows], selected)
            table = table[: step_count + 1].set(table[: step_count + 1][:, rows].set(part))
        return table

    def compute_log_probabilities(
        self, theta: np.ndarray, parameters: Mapping[str, np.ndarray], order: int = 0
    ) -> list[np.ndarray]:
        """Return `log_probabilities` and its first `order` derivatives in `theta` (items × abilities)."""
        inputs = {name: np.asarray(parameters[name], float) for name in self._input_names}
        step_counts = self.list_step_counts(inputs["present"]) if self.is_polytomous else ()
        return list(_compile_curve(self, order, step_counts)(theta, *inputs.values()))

    def build_probe_values(
        self, step_count: int, item_count: int, offset: float = 0.0
    ) -> dict[str, np.ndarray]:
        """Return parameters for `compute_log_probabilities` at their initial values plus `offset`."""
        present = np.ones((step_count, item_count))
        ones = {name: self.select_category_mask(name, present) for name in self.category_axes}
        return {"present": present} | {
            name: (self.kind(name).start + offset) * ones.get(name, present[0]) for name in self.parameters
        }

    def _call_curve(self, theta: Tensor, arguments: Sequence[Tensor]) -> Tensor:
        result = self.curve(theta, *(value[..., None] for value in arguments))
        if self.returns == "probability":
            result = [curves.compute_floored_log(1 - result), curves.compute_floored_log(result)]
        elif self.returns == "logit":
            softplus = pt.softplus(result)
            result = [-softplus, result - softplus]
        return pt.stack(result) if isinstance(result, list | tuple) else result

    @property
    def _input_names(self) -> tuple[str, ...]:
        return (*self.parameters, "present") if self.is_polytomous else self.parameters


@lru_cache(maxsize=128)
def _compile_curve(family: Family, order: int, step_counts: tuple[int, ...]) -> CompiledGraph:
    theta, matrix_names = pt.dmatrix("theta"), ("present", *family.category_axes)
    parameters = {
        name: (pt.dmatrix if name in matrix_names else pt.dvector)(name) for name in family._input_names
    }
    outputs: list[Any] = [family.log_probabilities(theta, parameters, step_counts)]
    for _ in range(order):
        # Each element depends on one θ only, so one forward-mode pass gives every derivative.
        outputs.append(pytensor.gradient.pushforward(outputs[-1], theta, pt.ones_like(theta)))
    return compile_graph([theta, *parameters.values()], outputs)
