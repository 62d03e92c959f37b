"""A snapshot of a user's PyMC model, from which graphs for inference are built.

The model is decomposed into expressions of placeholders: one for the natural value of each free variable,
and one for each shared variable, whose value is copied. The user's model is neither changed nor read again.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors, graph_inputs, graph_replace
from pytensor.tensor.random.type import RandomType

from bayesirt._backend import compile_graph
from bayesirt._backend.compiling import COMPILE_LOCK
from bayesirt.errors import ModelError, format_labels
from bayesirt.parameters import GaussianSite, GraphDeclaration, Tensor, Tensors, Values
from bayesirt.parameters.partial_centring import compute_conditional_moments

#: The prefix that distinguishes a user's variable from a reported one, in a model's `Values`.
USER_PREFIX = "pymc:"
_PROBE_OFFSET = 0.37
# By distribution whose unconstrained values have a location and a scale, the indices of those arguments.
_LOCATION_SCALE_ARGUMENTS: dict[Any, tuple[int | None, int]] = {
    pm.Normal: (0, 1),
    pm.LogNormal: (0, 1),
    pm.StudentT: (1, 2),
    pm.Laplace: (0, 1),
    pm.Cauchy: (0, 1),
    pm.Logistic: (0, 1),
    pm.ZeroSumNormal: (None, 0),
}


class NamedVariable(NamedTuple):
    """A free or deterministic variable. `coords` has the labels of each dimension."""

    coords: dict[str, pd.Index]
    #: Whether it depends on a free variable.
    is_free: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))


@dataclass(frozen=True, eq=False)
class FreeVariable:
    """`value` and `unconstrained` are placeholders, and the other tensors are expressions."""

    name: str
    value: Tensor
    unconstrained: Tensor
    forward: Tensor
    backward: Tensor
    log_prior: Tensor
    log_jacobian: Tensor
    #: The prior's location and scale, if the scale depends on a free variable. See `UserGraph`.
    location_scale: Sequence[Tensor]
    #: The initial unconstrained values.
    initial: np.ndarray
    #: Whether the prior of another free variable depends on it.
    is_hyperparameter: bool


class UserGraph:
    """The priors and potentials of `model` without the variable `term`, and the expressions `tensors`.

    The coordinates are the unconstrained values of the free variables. One whose prior has a free scale is
    partially centred by its `GaussianSite`, as random effects are, which removes its funnel.
    """

    def __init__(self, model: pm.Model, term: Tensor, tensors: Tensors) -> None:
        _check_free_variables(model)
        #: Identifies the graph in the cache of compiled functions.
        self.token = secrets.token_hex(16)
        placeholders = {rv: rv.type(f"{rv.name}_value") for rv in model.free_RVs}
        rv_values = placeholders | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        log_densities = dict(
            zip(rv_values, conditional_logp(rv_values, warn_rvs=False).values(), strict=True)
        )
        shared_placeholders: dict[Any, Any] = {}
        self.data: dict[str, np.ndarray] = {}

        def convert_expression(name: str, expression: Any) -> Tensor:
            (result,) = replace_rvs_by_values([pt.as_tensor(expression)], rvs_to_values=rv_values)
            for variable in _list_shared_variables([result]):
                if variable not in shared_placeholders:
                    shared_placeholders[variable] = self._add_data(variable, name)
            return _replace_variables([result], shared_placeholders)[0]

        initial_point = model.initial_point(random_seed=0)
        self.free_variables = [
            _build_free_variable(
                model, rv, value, log_densities[rv], initial_point, partial(convert_expression, rv.name)
            )
            for rv, value in placeholders.items()
        ]
        self._observed, self._potentials = (
            {v.name: convert_expression(v.name, log_densities.get(v, v)) for v in variables if v is not term}
            for variables in (model.observed_RVs, model.potentials)
        )
        self._tensors = {name: convert_expression(name, tensor) for name, tensor in tensors.items()}
        self._named = {
            v.name: convert_expression(v.name, v) for v in [*model.free_RVs, *model.deterministics]
        }
        self._data_placeholders = {p.name: p for p in shared_placeholders.values() if p.name in self.data}
        self._prior_variables = _copy_random_variables(model.free_RVs)
        initial_values = self.evaluate_expressions(self.initial_point)[1]
        self.variables = {
            name: NamedVariable(_get_coords(model, name, initial_values[name].shape), self._is_free(tensor))
            for name, tensor in self._named.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # PyMC defines some Ops locally, which `pickle` cannot send to a worker process.
        state = {name: value for name, value in vars(self).items() if not name.endswith("_function")}
        return _restore_graph, (cloudpickle.dumps(state),)

    @property
    def initial_point(self) -> np.ndarray:
        """The unconstrained values at PyMC's initial point."""
        return np.concatenate([variable.initial.ravel() for variable in self.free_variables])

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each free variable's slice of the coordinates."""
        ends = np.cumsum([variable.initial.size for variable in self.free_variables]).tolist()
        return {
            variable.name: slice(end - variable.initial.size, end)
            for variable, end in zip(self.free_variables, ends, strict=True)
        }

    @cached_property
    def is_bounded(self) -> np.ndarray:
        """A mask of the coordinates whose infinite limits are a boundary of the support."""
        variables = self.free_variables
        gradients: Any = [
            pt.grad(v.log_jacobian.sum(), v.unconstrained, disconnected_inputs="ignore") for v in variables
        ]
        # The offset avoids the stationary point of a symmetric transform.
        arguments = [np.asarray(v.initial + _PROBE_OFFSET) for v in variables]
        results = self._compile_unconstrained_function(gradients)(*arguments)
        return np.concatenate([np.ravel(result) for result in results]) != 0

    @property
    def other_terms(self) -> list[str]:
        """The names of the other observed variables and of the potentials."""
        return [*self._observed, *self._potentials]

    @property
    def potential_names(self) -> list[str]:
        return list(self._potentials)

    def is_tensor_free(self, name: str) -> bool:
        """Return whether one of the constructor's `tensors` depends on a free variable."""
        return self._is_free(self._tensors[name])

    def evaluate_expressions(self, point: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the constructor's `tensors` and the named variables at the unconstrained `point`."""
        arguments = [point[self.slices[v.name]].reshape(v.initial.shape) for v in self.free_variables]
        results = map(np.asarray, self._expression_function(*arguments))
        return dict(zip(self._tensors, results, strict=False)), dict(zip(self._named, results, strict=True))

    def compute_coordinates(self, values: Values, sites: Mapping[str, GaussianSite] | None) -> np.ndarray:
        """Return the coordinates of the free variables' flat natural `values`, by any leading axes.

        If `sites` is None, no variable is partially centred.
        """
        results, coordinates = iter(self._map_draws(self._forward_function, values)), []
        for variable in self.free_variables:
            unconstrained, location_scale = next(results), [next(results) for _ in variable.location_scale]
            if location_scale and sites is not None:
                centre, scale = _standardise(location_scale, _get_site(sites, variable))
                unconstrained = (unconstrained - centre) / scale
            coordinates.append(unconstrained)
        return np.concatenate(coordinates, axis=-1)

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """Return the log prior in the shape of `values`. The elements of a multivariate draw share it."""
        return dict(zip(self.slices, self._map_draws(self._log_prior_function, values), strict=True))

    def draw_prior(
        self, shape: tuple[int, ...], rng: np.random.Generator, fixed: Values
    ) -> dict[str, np.ndarray]:
        """Return flat natural values of the free variables, given those in `fixed`."""
        variables = list(self._prior_variables)
        constants = {
            rv: rv.type.filter_variable(pt.constant(np.asarray(fixed[name], rv.dtype)))
            for name, rv in zip(self.slices, variables, strict=True)
            if name in fixed
        }
        try:
            # `replace_rng_nodes` and `pm.draw` mutate the nodes of `_prior_variables`.
            with COMPILE_LOCK:
                variables = pm.pytensorf.replace_rng_nodes(_replace_variables(variables, constants))
                draws = pm.draw(variables, math.prod(shape), random_seed=rng, mode="FAST_COMPILE")
        except NotImplementedError as error:
            improper = [rv.name for rv in self._prior_variables if "flat" in str(rv.owner.op.name).lower()]
            raise ModelError(
                f"The priors of {format_labels(improper or list(self.slices))} cannot be sampled. "
                "Give these variables proper priors."
            ) from error
        return {name: np.reshape(draw, (*shape, -1)) for name, draw in zip(self.slices, draws, strict=True)}

    def declare_inputs(self, declaration: GraphDeclaration, point: np.ndarray) -> None:
        """Add the graph's inputs, and the coordinates `point` as its initial values."""
        declaration.cache_key.append(self.token)
        declaration.inputs |= self.data
        for index, variable in enumerate(self.free_variables):
            declaration.add_inputs(f"free{index}", shape=np.array(variable.initial.shape, np.int64))
            declaration.initial_values[f"free{index}"] = point[self.slices[variable.name]]
            if declaration.with_priors and variable.location_scale:
                site = _get_site(declaration.start.prior_sites, variable)
                declaration.add_inputs(f"free{index}_site", **site._asdict())

    def add_variables(self, inputs: Tensors, with_priors: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Add the coordinates and densities to the PyMC model in context. Return `evaluate_expressions`."""
        known = {p: p.type.filter_variable(inputs[name]) for name, p in self._data_placeholders.items()}
        densities = [*self._observed.values()]
        jacobians: list[Tensor] = []
        for index, variable in enumerate(self.free_variables):
            shape, name = inputs[f"free{index}.shape"], f"free{index}"
            values = pm.Flat(name, shape=(shape.prod(),))
            if with_priors and variable.location_scale:
                site = GaussianSite(*(inputs[f"{name}_site.{key}"] for key in GaussianSite._fields))
                location_scale = _replace_variables(variable.location_scale, known)
                centre, scale = _standardise([x.ravel() for x in location_scale], site)
                values = centre + scale * values
                densities.append(pt.log(scale))
            known[variable.unconstrained] = variable.unconstrained.type.filter_variable(
                values.reshape(shape, ndim=variable.initial.ndim)
            )
            known[variable.value] = _replace_variables([variable.backward], known)[0]
            if with_priors:
                # With these Jacobians, the mode of a hyperparameter is near its marginal mode, and not at 0.
                is_kept = variable.is_hyperparameter or variable.location_scale
                (densities if is_kept else jacobians).append(variable.log_jacobian)
                densities.append(variable.log_prior)
        densities += [*self._potentials.values()] * with_priors
        for name, terms in (("log_density", densities), ("log_jacobian", jacobians)):
            if terms:
                pm.Potential(name, sum(term.sum() for term in _replace_variables(terms, known)))
        results = iter(_replace_variables([*self._tensors.values(), *self._named.values()], known))
        return dict(zip(self._tensors, results, strict=False)), dict(zip(self._named, results, strict=True))

    def _add_data(self, variable: SharedVariable, expression_name: str) -> Any:
        """Copy the value of `variable`, and return its replacement."""
        if isinstance(variable.type, RandomType):
            raise ModelError(
                f"{expression_name!r} depends on a random variable that is not in the model. Create that "
                "variable with a name inside the model, instead of with `.dist()`."
            )
        if not isinstance(variable.type, pt.TensorType):
            return variable.type.make_constant(variable.get_value())
        self.data[name := f"data{len(self.data)}"] = np.array(variable.get_value())
        return variable.type(name)

    def _is_free(self, tensor: Tensor) -> bool:
        return not {variable.value for variable in self.free_variables}.isdisjoint(graph_inputs([tensor]))

    def _compile_function(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[..., Any]:
        compiled = compile_graph([*inputs, *self._data_placeholders.values()], outputs)
        data = [self.data[name] for name in self._data_placeholders]
        return lambda *arguments: compiled(*arguments, *data)

    def _map_draws(self, function: Callable[..., Any], values: Values) -> list[np.ndarray]:
        """Apply a function of the natural values to each draw, and return its results as flat arrays."""
        shape = np.shape(values[self.free_variables[0].name])[:-1]
        arrays = [np.asarray(values[n], float).reshape(-1, *self.variables[n].shape) for n in self.slices]
        results = [function(*map(np.asarray, draw)) for draw in zip(*arrays, strict=True)]
        return [np.reshape(result, (*shape, -1)) for result in zip(*results, strict=True)]

    def _compile_unconstrained_function(self, outputs: Sequence[Tensor]) -> Callable[..., Any]:
        known: dict[Any, Any] = {}
        for variable in self.free_variables:
            known[variable.value] = _replace_variables([variable.backward], known)[0]
        inputs = [variable.unconstrained for variable in self.free_variables]
        return self._compile_function(inputs, _replace_variables(outputs, known))

    @cached_property
    def _expression_function(self) -> Callable[..., Any]:
        return self._compile_unconstrained_function([*self._tensors.values(), *self._named.values()])

    @cached_property
    def _forward_function(self) -> Callable[..., Any]:
        outputs = [tensor for v in self.free_variables for tensor in (v.forward, *v.location_scale)]
        return self._compile_function([variable.value for variable in self.free_variables], outputs)

    @cached_property
    def _log_prior_function(self) -> Callable[..., Any]:
        outputs = [
            pt.broadcast_to(pt.shape_padright(v.log_prior, v.value.ndim - v.log_prior.ndim), v.value.shape)
            * (v.log_prior.size / v.value.size)
            for v in self.free_variables
        ]
        return self._compile_function([variable.value for variable in self.free_variables], outputs)


def _check_free_variables(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ModelError("The PyMC model has no free variable. For known items, use birt.IRT with `anchors`.")
    if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
        raise ModelError(
            f"The free variables {format_labels(discrete)} are discrete, and every method needs gradients. "
            "Sum them out, for example with pm.Mixture, or give them continuous priors."
        )
    if other := [
        rv.name for rv in model.free_RVs if not isinstance(rv, pt.TensorVariable) or rv.dtype != "float64"
    ]:
        raise ModelError(
            f"The free variables {format_labels(other)} must be float64 tensors. Use the distributions of "
            "`pymc` instead of `pymc.dims`, and PyTensor's default `floatX`."
        )


def _build_free_variable(
    model: pm.Model,
    rv: Tensor,
    value: Tensor,
    log_prior: Tensor,
    initial_point: Values,
    convert_expression: Callable[[Any], Tensor],
) -> FreeVariable:
    transform, value_variable, arguments = (
        model.rvs_to_transforms[rv],
        model.rvs_to_values[rv],
        rv.owner.inputs,
    )
    unconstrained = value_variable.type(f"{rv.name}_unconstrained")
    forward, backward, log_jacobian = value, unconstrained, pt.zeros(())
    if transform is not None:
        forward, backward = (
            transform.forward(value, *arguments),
            transform.backward(unconstrained, *arguments),
        )
        log_jacobian = transform.log_jac_det(unconstrained, *arguments)
    location_scale = []
    for distribution, (location_index, scale_index) in _LOCATION_SCALE_ARGUMENTS.items():
        is_default = transform is None or distribution in (pm.LogNormal, pm.ZeroSumNormal)
        if isinstance(rv.owner.op, distribution.rv_type) and is_default:
            parameters = rv.owner.op.dist_params(rv.owner)
            location, scale = (
                0.0 if location_index is None else parameters[location_index],
                parameters[scale_index],
            )
            if not set(model.free_RVs).isdisjoint(ancestors([scale])):
                shape = initial_point[value_variable.name].shape
                location_scale = [pt.broadcast_to(x, shape).astype("float64") for x in (location, scale)]
    other_arguments = [x for other in model.free_RVs if other is not rv for x in other.owner.inputs]
    return FreeVariable(
        str(rv.name),
        value,
        unconstrained,
        convert_expression(forward),
        value.type.filter_variable(convert_expression(backward)),
        convert_expression(log_prior),
        convert_expression(log_jacobian),
        [*map(convert_expression, location_scale)],
        np.array(initial_point[value_variable.name], float),
        is_hyperparameter=rv in set(ancestors(other_arguments)),
    )


def _get_site(sites: Mapping[str, GaussianSite], variable: FreeVariable) -> GaussianSite:
    return sites.get(variable.name, GaussianSite(*np.zeros((2, variable.initial.size))))


def _standardise(location_scale: Sequence[Any], site: GaussianSite) -> tuple[Any, Any]:
    """Return the mean and SD of the product of a normal prior and `site`, as arrays or tensors."""
    location, scale = location_scale
    mean, sd = compute_conditional_moments(
        scale, site.information, site.natural_parameter - site.information * location
    )
    return location + scale * mean, scale * sd


def _get_coords(model: pm.Model, name: str, shape: tuple[int, ...]) -> dict[str, pd.Index]:
    """Return the dims that `pm.sample` would give the variable `name`, with their labels."""
    coords: dict[str, pd.Index] = {}
    for axis, (dim, size) in enumerate(
        zip(model.named_vars_to_dims.get(name) or [None] * len(shape), shape, strict=True)
    ):
        labels = model.coords.get(dim)
        if labels is not None and len(labels) != size:
            raise ModelError(f"{name!r} has {size} values along {dim!r}, which has {len(labels)} labels.")
        dim = f"{name}_dim_{axis}" if dim is None or dim in coords else dim
        coords[dim] = pd.Index(range(size) if labels is None else list(labels), name=dim, tupleize_cols=False)
    return coords


def _list_shared_variables(expressions: Sequence[Any]) -> list[Any]:
    return [variable for variable in graph_inputs(expressions) if isinstance(variable, SharedVariable)]


def _replace_variables(expressions: Sequence[Any], replacements: Mapping[Any, Any]) -> list[Any]:
    present = set(ancestors(expressions))
    used = {old: new for old, new in replacements.items() if old in present}
    results = graph_replace(list(expressions), used, strict=False) if used else expressions
    return [used.get(expression, result) for expression, result in zip(expressions, results, strict=True)]


def _copy_random_variables(variables: Sequence[Tensor]) -> list[Any]:
    """Return `variables` with constants for the shared variables, except for the random generators."""
    shared = [v for v in _list_shared_variables(variables) if not isinstance(v.type, RandomType)]
    return _replace_variables(variables, {v: v.type.make_constant(v.get_value()) for v in shared})


def _restore_graph(state: bytes) -> UserGraph:
    graph = object.__new__(UserGraph)
    vars(graph).update(cloudpickle.loads(state))
    return graph
