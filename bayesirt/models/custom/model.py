"""A user's PyMC model with the methods and the analyses of the built-in models."""

import copy
import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from bayesirt.core import LatentVariableModel
from bayesirt.core.checks import check_clusters, check_keying
from bayesirt.core.data_items import get_item_indices
from bayesirt.core.specification import list_setting_names
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name, warn
from bayesirt.inference import ModelGraph
from bayesirt.inference.user_graph import USER_PREFIX, UserGraph
from bayesirt.latent import ModelData
from bayesirt.latent.model_data import validate_responses
from bayesirt.latent.person_normal import PersonNormal
from bayesirt.latent.tabulated import MIN_LOG_WEIGHT
from bayesirt.measurement import ItemTensors
from bayesirt.measurement.tabulated_curves import TabulatedCurves
from bayesirt.models.custom.calibration import CustomCalibration
from bayesirt.models.custom.term import ResponseTerm
from bayesirt.models.custom.variables import choose_stored_names, describe_coordinates
from bayesirt.models.irt import IRT
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    ReportedVariable,
    StartingPoint,
    Tensors,
    Values,
)
from bayesirt.quadrature import Quadrature, SymbolicIntegrand
from bayesirt.results import Fit

# The user's intermediate results are unknown, so at most about 100 draws are evaluated at once.
_MIN_INTERMEDIATE_SIZE = 10_000
_INITIAL_OFFSET, _CHECKED_DRAW_COUNT = 0.5, 40


class CustomModel(CustomCalibration):
    """Your own PyMC model of item responses, with the estimation methods and analyses of the built-in models.

    The PyMC model must have one `ItemResponses` variable, or one `marginal_likelihood` with `nodes`. Its fit
    works with every analysis, and has the model's own variables in ``fit.idata``. The model is copied, so
    later changes such as `pm.set_data` need a new `CustomModel`. See the manual's page on custom models for
    the meaning of each method.

    Parameters
    ----------
    pymc_model : pm.Model
        The model. Its free variables must be continuous, and its priors must fix the direction of the ability
        scale, as a positive prior on the slopes does.

    See Also
    --------
    ItemResponses : The observed variable.
    Family : A curve of your own in a built-in model.

    Examples
    --------
    >>> import pymc as pm
    >>> data = birt.datasets.load("lsat")
    >>> with pm.Model(coords={"item": data.item_ids}) as pymc_model:
    ...     slope = pm.LogNormal("slope", 0, 0.5, dims="item")
    ...     intercept = pm.Normal("intercept", 0, 2, dims="item")
    ...     responses = birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    >>> fit = birt.CustomModel(pymc_model).fit("ml", seed=1)
    >>> fit.items()["slope"].round(1).tolist()
    [1.0, 1.1, 1.7, 0.8, 0.7]
    """

    def __init__(self, pymc_model: pm.Model) -> None:
        term = ResponseTerm.from_model(pymc_model)
        self._initialize_from_term(term, term.data, pymc_model)

    def _initialize_from_term(self, term: ResponseTerm, data: Responses, pymc_model: pm.Model | None) -> Self:
        self._term, self._pymc_model = term, pymc_model
        super().__init__(data, **term.build_settings(data))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_model, (self._term, self.data)

    @property
    def pymc(self) -> pm.Model:
        """The user's PyMC model. `Fit(model, trace)` wraps a trace of it."""
        if self._pymc_model is None:
            raise ModelError("This CustomModel was pickled or given other data, so it has no PyMC model.")
        return self._pymc_model

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in list_setting_names(CustomCalibration)}

    def replace(self, **changes: Any) -> CustomCalibration:  # type: ignore[override]
        """Return the model for other `data` on the same items. A calibration without persons has no graph."""
        data = validate_responses(changes.pop("data", self.data))
        if not data.n_persons:
            return CustomCalibration(data, **(self.settings | changes))
        if changes:
            raise ModelError(f"A CustomModel cannot replace {format_labels(changes)}. Change its PyMC model.")
        original, name = self._term.data, self._term.name
        if not data.item_ids.equals(original.item_ids) or not np.array_equal(
            data.max_score, original.max_score
        ):
            raise ModelError(f"The parameters of {name!r} need the same items, with the same `max_score`.")
        if self.moment_names and not data.person_ids.equals(original.person_ids):
            raise ModelError(f"The `mean` or `sd` of {name!r} is by person, so it needs the same persons.")
        return _build_model(self._term, data)

    def replace_parts(self, **parts: Any) -> LatentVariableModel:
        if names := parts.keys() - {"quadrature", "is_quadrature_fixed"}:
            raise ModelError(f"A CustomModel cannot replace {format_labels(names)}. Change its PyMC model.")
        model = copy.copy(self)
        vars(model).update(parts)
        return model

    def get_user_graph(self) -> UserGraph:
        return self._term.graph

    @cached_property
    def parameters(self) -> list[Independent]:
        return describe_coordinates(self._term.graph, self.data.item_ids)

    @cached_property
    def posterior_variables(self) -> dict[str, ReportedVariable]:
        """`variables`, and the user's own as flat vectors."""
        return self.variables | {
            USER_PREFIX + name: ReportedVariable(pd.RangeIndex(math.prod(v.shape), name="element"), v.is_free)
            for name, v in self._term.graph.variables.items()
        }

    @cached_property
    def stored_names(self) -> Mapping[str, str]:
        reported = {name: self._get_default_storage(name)[1] for name in self.variables}
        probes = self._output_graph.evaluate_outputs(self._term.probe_points)
        return choose_stored_names(self._term.graph, reported, probes, self._term.name)

    def get_stored_variable(self, name: str) -> tuple[str, dict[Any, pd.Index]]:
        if name in self.variables:
            return super().get_stored_variable(name)
        name = name.removeprefix(USER_PREFIX)
        return name, self._term.graph.variables[name].coords

    @property
    def reduced_data(self) -> ModelData:
        # Sum scores are sufficient only for a common slope, and a free `slope` tensor can differ by item.
        slopes = self._term.probes.get("slope")
        is_reducible = slopes is not None and (
            not self._term.graph.is_tensor_free("slope") or (slopes == slopes[:, :1]).all()
        )
        return super().reduced_data if is_reducible else self.model_data

    def check_data(self) -> None:
        data, indices = self.data, get_item_indices(self)
        if not data.n_responses:
            raise DataError(f"{self._term.name!r} has no responses to fit.")
        # The priors may determine items that have few responses or none, so only their keys are checked.
        is_free, is_nominal = (
            np.bincount(indices, mask, data.n_items) > 0
            for mask in (self.curves.has_free_parameter, self.curves.is_nominal)
        )
        check_keying(data, is_free, is_nominal, lambda: IRT(data, "GPCM").estimate_slope_z())
        check_clusters(self.model_data, self.layout.labels)

    def build_graph(
        self, quadrature: Quadrature | None, start: StartingPoint, with_priors: bool
    ) -> ModelGraph:
        values = self._select_free_values(start.values or self._initial_values)
        point = self._term.graph.compute_coordinates(values, start.prior_sites if with_priors else None)
        return self._build_graph(quadrature, start, with_priors, point)

    def add_variables(self, quadrature: Quadrature | None, with_priors: bool, inputs: Tensors) -> Tensors:
        tensors, named = self._term.graph.add_variables(inputs, with_priors)
        context = GraphContext({**inputs, **self._curve_inputs}, with_priors)
        items, latent = self._build_part_tensors(context, tensors)
        if quadrature is not None:
            integrand = SymbolicIntegrand(self.measurement, self.distribution, context, items, latent)
            quadrature.add_likelihood(integrand)
            if "is_valid" in tensors:
                pm.Potential("support", pt.switch(tensors["is_valid"], 0.0, -np.inf))
        outputs = {name: x for name, x in {**items.variables, **latent}.items() if name in self.variables}
        return outputs | {USER_PREFIX + name: x.astype("float64").ravel() for name, x in named.items()}

    def derive_variables(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        values = {**outputs, **self.distribution.derive_variables(outputs)}
        return {name: values[name] for name in self.posterior_variables}

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        log_priors = self._term.graph.compute_log_priors(self._select_free_values(values))
        return {USER_PREFIX + name: array for name, array in log_priors.items()}

    def draw_prior(
        self, shape: tuple[int, ...], rng: np.random.Generator, fixed: Values | None = None
    ) -> dict[str, np.ndarray]:
        graph = self._term.graph
        if graph.potential_names and graph.slices.keys() - (fixed or {}).keys():
            warn(f"Draws from the prior ignore the potentials {format_labels(graph.potential_names)}.")
        values = graph.draw_prior(shape, rng, fixed or {})
        return self._output_graph.evaluate_outputs(graph.compute_coordinates(values, None))

    def _draw_values(self, parameters: object, rng: np.random.Generator) -> Values:
        """Return all variables, given a fit or values of some free variables. The others follow the prior."""
        graph = self._term.graph
        if isinstance(parameters, Fit):
            return super()._draw_values(parameters, rng)
        if isinstance(parameters, xr.Dataset | xr.DataTree):
            # A draw also has deterministic variables.
            parameters = {n: parameters[n] for n in parameters.data_vars if n in graph.slices} or parameters
        if not isinstance(parameters, Mapping | None):
            raise ModelError("`parameters` takes a mapping by free variable, one draw or a Fit.")
        return self.draw_prior((), rng, {n: self._read_value(n, v) for n, v in (parameters or {}).items()})

    def _read_value(self, name: str, value: object) -> np.ndarray:
        graph = self._term.graph
        if name not in graph.slices:
            raise ModelError(f"{name!r} is not a free variable. {suggest_name(name, graph.slices)}")
        coords, shape = graph.variables[name].coords, graph.variables[name].shape
        try:
            if isinstance(value, xr.DataArray):
                value = value.sel({d: v for d, v in coords.items() if d in value.indexes}).transpose(*coords)
            elif isinstance(value, pd.Series | Mapping) and len(shape) == 1:
                value = [value[label] for label in next(iter(coords.values()))]
            return np.broadcast_to(np.asarray(value, float), shape)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{name!r} needs numbers of the shape {shape}, under its own labels.") from error

    def _check_fit(self, fit: Fit) -> Iterator[str]:
        directions = [self._compute_direction(draw) for draw in fit.select_draws(_CHECKED_DRAW_COUNT)]
        if not fit.is_optimum and min(directions) < 0 < max(directions):
            yield (
                f"The draws of {self._term.name!r} include both directions of the ability scale, so their "
                "means are meaningless. Give the slopes, or at least one of them, a prior on positive values."
            )

    def _compute_direction(self, values: Values) -> float:
        """Return a number that is positive if most curves rise with ability."""
        mean, sd = values["mean"].mean(), values["sd"].mean()
        log_zero = self.curves.compute_log_probabilities(values, mean + sd * np.array([-1.0, 1.0]))[0][0]
        return float(np.exp(log_zero).sum(axis=0) @ [1, -1])

    @cached_property
    def _initial_values(self) -> Values:
        """The variables at PyMC's initial point, or at one with rising curves if that has flat ones."""
        graph = self._term.graph
        values = self._output_graph.evaluate_outputs(graph.initial_point)
        if abs(self._compute_direction(values)) > 1e-8:
            return values
        # Flat curves are a saddle point between the two directions of the scale.
        offsets = np.zeros((len(graph.slices) + 1, len(graph.initial_point)))
        for row, index in zip(offsets, [*graph.slices.values(), slice(None)], strict=True):
            row[index] = _INITIAL_OFFSET
        candidates = map(
            self._output_graph.evaluate_outputs, graph.initial_point + np.vstack([offsets, -offsets])
        )
        return max([values, *candidates], key=self._compute_direction)

    @cached_property
    def _output_graph(self) -> ModelGraph:
        """The graph without densities, whose coordinates are the unconstrained values."""
        return self._build_graph(None, StartingPoint(), False, self._term.graph.initial_point)

    @cached_property
    def _curve_inputs(self) -> dict[str, np.ndarray]:
        declaration = GraphDeclaration(StartingPoint(), with_priors=False)
        self.curves.declare_inputs(declaration)
        return declaration.inputs

    def _build_graph(
        self, quadrature: Quadrature | None, start: StartingPoint, with_priors: bool, point: np.ndarray
    ) -> ModelGraph:
        declaration = GraphDeclaration(start, with_priors)
        self._term.graph.declare_inputs(declaration, point)
        declaration.add_inputs("covariates", group=self.model_data.covariates.group)
        if quadrature is not None:
            quadrature.declare_inputs(declaration, self.build_integrand(start.values, self.reduced_data))
        split_keys = self.split and tuple(self.split.keys)
        output_size = sum(len(variable.labels) for variable in self.posterior_variables.values())
        return ModelGraph(
            (with_priors, type(quadrature).__name__, split_keys, *declaration.cache_key, *declaration.inputs),
            partial(self._build_pymc_model, quadrature, with_priors),
            declaration.inputs,
            declaration.initial_values,
            self.derive_variables,
            max(output_size, _MIN_INTERMEDIATE_SIZE),
        )

    def _build_part_tensors(self, context: GraphContext, tensors: Tensors) -> tuple[ItemTensors, Tensors]:
        """Return what the `add_variables` of the measurement model and of the distribution would."""
        curves, term = self.curves, self._term
        if isinstance(curves, TabulatedCurves):
            log_weights = tensors["log_weights"]
            latent = {
                "log_weights": pt.maximum(log_weights, MIN_LOG_WEIGHT).ravel(),
                "node_log_weights": log_weights,
            }
            return ItemTensors([tensors], {"log_odds": curves.build_log_odds(tensors["log_table"])}), latent
        indices, latent = term.find_curve_indices(self.split), {}
        arguments = curves.build_arguments({name: tensors[name].ravel()[indices] for name in curves.is_free})
        names = self.moment_names or ("mean", "sd")
        for target, name, is_by_person in zip(("mean", "sd"), names, term.is_by_person, strict=True):
            values = (
                tensors[target]
                if is_by_person
                else pt.broadcast_to(tensors[target], (len(self.layout.groups),))
            )
            needs_expansion = isinstance(self.distribution, PersonNormal) and not is_by_person
            latent[name] = values
            latent[f"pattern.{target}"] = (
                values[context.inputs["covariates.group"]] if needs_expansion else values
            )
        return ItemTensors(arguments, curves.build_reported_columns(context, arguments)), latent

    def _select_free_values(self, values: Values) -> dict[str, np.ndarray]:
        return {name: values[USER_PREFIX + name] for name in self._term.graph.slices}


def _build_model(term: ResponseTerm, data: Responses) -> CustomModel:
    return object.__new__(CustomModel)._initialize_from_term(term, data, None)
