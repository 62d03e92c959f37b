"""One model, assembled from a measurement model, a distribution of ability and a quadrature rule."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import FrozenInstanceError
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesirt.core.reflection import is_reflectable, reflect_draws
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.families import is_built_in
from bayesirt.inference import ModelGraph
from bayesirt.inference.user_graph import UserGraph
from bayesirt.latent import LatentDistribution, ModelData
from bayesirt.latent.model_data import align_items
from bayesirt.measurement import ItemCurves, MeasurementModel
from bayesirt.parameters import (
    Effects,
    GraphContext,
    GraphDeclaration,
    Hyperpriors,
    Independent,
    ReportedVariable,
    StartingPoint,
    Tensors,
    Values,
)
from bayesirt.quadrature import Integrand, NodeTable, Quadrature, SymbolicIntegrand


class LatentVariableModel:
    """An immutable model of `data`, with the persons integrated out.

    `quadrature` is the initial rule, which a fit refines unless `is_quadrature_fixed`. `effects` holds the
    terms of the linear predictors in `measurement` and `distribution`.
    """

    #: Whether a user's PyMC model defines the coordinates and the priors, instead of the parts' parameters.
    has_user_graph = False

    def __init__(
        self,
        data: Responses,
        measurement: MeasurementModel,
        distribution: LatentDistribution,
        quadrature: Quadrature,
        effects: Effects | None = None,
        *,
        is_quadrature_fixed: bool = False,
    ) -> None:
        self.data, self.measurement, self.distribution = data, measurement, distribution
        self.quadrature, self.effects = quadrature, effects or Effects()
        self.is_quadrature_fixed = is_quadrature_fixed
        self._cache: dict[Hashable, Any] = {}

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise FrozenInstanceError(f"A model is immutable. Create a new one to change {name!r}.")
        super().__setattr__(name, value)

    def get_cached_value[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which runs once for this model and `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def replace_parts(self, **parts: Any) -> LatentVariableModel:
        """Return a model with other parts. A new `distribution` must have the same covariate patterns."""
        names = "measurement", "distribution", "quadrature", "effects", "is_quadrature_fixed"
        model = LatentVariableModel(self.data, **({name: getattr(self, name) for name in names} | parts))
        model.get_cached_value(ModelData, lambda: self.model_data)
        return model

    @property
    def curves(self) -> ItemCurves:
        return self.measurement.curves

    @property
    def model_data(self) -> ModelData:
        """The `ModelData` of `data`."""
        return self.get_cached_value(ModelData, lambda: self._build_model_data(self.data))

    @property
    def reduced_data(self) -> ModelData:
        """`model_data`, reduced to sum scores where those are sufficient."""
        codes = self.measurement.slope_codes
        return self.model_data if codes is None else self.model_data.reduce_to_sum_scores(codes)

    def get_model_data(self, data: Responses | None) -> ModelData:
        """Return the `ModelData` of new persons in `data` on this model's items, or else `model_data`."""
        if data is None or data is self.data:
            return self.model_data
        return self._build_model_data(align_items(data, self.data))

    @property
    def person_columns(self) -> list[Any]:
        """The person columns that the model and the survey use."""
        distribution, survey_columns = self.distribution, self.data.design.columns if self.data.design else []
        columns = [
            *distribution.group_columns,
            *distribution.cluster_columns,
            *distribution.predictor_columns,
        ]
        return list(
            dict.fromkeys([*columns, *self.measurement.item_map.get_person_columns(), *survey_columns])
        )

    @cached_property
    def parameters(self) -> list[Independent]:
        """The parameters of all parts, in the order of the coordinates."""
        return [
            *self.measurement.parameters,
            *self.distribution.parameters.values(),
            *self.effects.parameters,
        ]

    @cached_property
    def hyperpriors(self) -> Hyperpriors:
        """In a graph with priors, their coordinates follow those of `parameters`."""
        return Hyperpriors(self.parameters)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.free_count for parameter in self.parameters)

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        """The reported variables, in the order of the tables."""
        latent_variables = self.distribution.describe_variables(self.measurement)
        return self.measurement.variables | latent_variables | self.effects.variables

    @cached_property
    def posterior_variables(self) -> dict[str, ReportedVariable]:
        """`variables` and the hyperparameters, which no analysis needs and an ML fit holds constant."""
        return self.variables | self.hyperpriors.variables

    def check_data(self) -> None:
        """Raise if the data cannot identify the model, and warn about data that make a fit unreliable."""

    def get_labels(self, name: str) -> pd.Index:
        return self.posterior_variables[name].labels

    def get_user_graph(self) -> UserGraph:
        raise ModelError("This model was not built from a PyMC model.")

    def get_stored_variable(self, name: str) -> tuple[str, dict[Any, pd.Index]]:
        """Return the name of a variable in a DataTree, and the labels of each of its dimensions there."""
        return name, {self.get_labels(name).name: self.get_labels(name)}

    def select_varying_variables(self, draws: Values) -> dict[str, np.ndarray]:
        """Return the variables that belong in a posterior, from `draws` by chain, draw and label."""
        return {
            name: values
            for name, values in draws.items()
            if self.posterior_variables[name].is_free
            or np.any((values != values[:1, :1]) & ~np.isnan(values))
        }

    def to_dataset(self, values: Values) -> xr.Dataset:
        """Label one value of each variable, or draws by chain and draw."""
        variables = {}
        coords: dict[str, Any] = {}
        for name, array in values.items():
            stored_name, labels = self.get_stored_variable(name)
            sample_dims = ("chain", "draw")[3 - array.ndim :]
            labels = dict(zip(sample_dims, map(np.arange, array.shape), strict=False)) | labels
            variables[stored_name] = tuple(labels), np.array(array).reshape([*map(len, labels.values())])
            coords |= {dim: (dim, index) for dim, index in labels.items()}
        return xr.Dataset(variables, coords)

    def build_graph(
        self, quadrature: Quadrature | None, start: StartingPoint, with_priors: bool
    ) -> ModelGraph:
        """Return the graph for inference. Without `quadrature` it has no likelihood, and only reports."""
        declaration = GraphDeclaration(
            start, with_priors, self.effects.pack_values(start.values), self.data.n_persons
        )
        self.measurement.declare_inputs(declaration)
        self.distribution.declare_inputs(declaration, self.model_data)
        self.effects.declare_inputs(declaration)
        self.hyperpriors.declare_inputs(declaration)
        if quadrature is not None:
            quadrature.declare_inputs(declaration, self.build_integrand(start.values, self.reduced_data))
        cache_key: tuple[Any, ...] = (
            with_priors,
            type(self.distribution),
            type(quadrature),
            *declaration.cache_key,
            *declaration.inputs,
            *declaration.initial_values,
        )
        return ModelGraph(
            cache_key,
            partial(self._build_pymc_model, quadrature, with_priors),
            declaration.inputs,
            declaration.initial_values,
            self.derive_variables,
            self.distribution.get_intermediate_size(self.model_data),
        )

    def add_variables(self, quadrature: Quadrature | None, with_priors: bool, inputs: Tensors) -> Tensors:
        """Add the free variables and the likelihood to the PyMC model in context, and return the outputs."""
        effect_outputs = self.effects.add_variables(GraphContext(inputs, with_priors))
        hyperparameters = self.hyperpriors.add_variables(GraphContext(inputs, with_priors))
        context = GraphContext(inputs, with_priors, self.effects.get_vector(effect_outputs), hyperparameters)
        items = self.measurement.add_variables(context)
        latent = self.distribution.add_variables(context, self.model_data, items)
        self.hyperpriors.add_mode_potential(context)
        if quadrature is not None:
            quadrature.add_likelihood(
                SymbolicIntegrand(self.measurement, self.distribution, context, items, latent)
            )
        tensors = {**items.variables, **latent}
        outputs = {name: tensors[name] for name in self.variables if name in tensors}
        return outputs | effect_outputs | hyperparameters

    def derive_variables(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return all reported variables from the graph's `outputs`, which are arrays or tensors."""
        values = {**outputs, **self.effects.unpack_outputs(outputs)}
        values |= self.distribution.derive_variables(values)
        names = [*self.variables, *filter(values.__contains__, self.hyperpriors.variables)]
        return {name: values[name] for name in names}

    def build_integrand(self, values: Values, model_data: ModelData | None = None) -> Integrand:
        return Integrand(self.measurement, self.distribution, model_data or self.model_data, values)

    def compute_node_table(self, values: Values, model_data: ModelData, quadrature: Quadrature) -> NodeTable:
        return quadrature.compute_node_table(self.build_integrand(values, model_data))

    def compute_pattern_loglik(
        self, values: Values, quadrature: Quadrature, model_data: ModelData | None = None
    ) -> np.ndarray:
        """Return the log-likelihood of each response pattern. `Plan.pattern` maps persons to these."""
        return quadrature.compute_loglik(self.build_integrand(values, model_data))

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """Return the log prior of each value in each draw, by reported variable with free values."""
        parts = self.measurement, self.distribution, self.effects, self.hyperpriors
        values = self.measurement.virtual_items.item_effects.remove_effects(
            values, self.effects.pack_values(values)
        )
        return {name: array for part in parts for name, array in part.compute_log_priors(values).items()}

    def draw_prior(self, shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return draws of every reported variable."""
        draws = self.hyperpriors.draw_values(shape, rng)
        graph = self.build_graph(None, StartingPoint(), with_priors=False)
        free_values = {p: np.zeros((*shape, p.free_count)) for p in self.parameters}
        values = draws
        # A prior that is conditional on the slopes needs their reported values.
        for is_conditional in sorted({p.depends_on_slope for p in self.parameters} | {False}):
            selected = [p for p in self.parameters if p.depends_on_slope == is_conditional]
            free_values |= {p: p.draw_free_values(shape, rng, values) for p in selected}
            values = graph.evaluate_outputs(np.concatenate([*free_values.values()], axis=-1)) | draws
        return values

    def resolve_symmetry(self, draws: Values, reference: Values | None = None) -> Values:
        """Reflect scales and reorder classes in `draws` to match `reference`, or a convention if None."""
        draws = self.distribution.resolve_symmetry(self.measurement, draws, reference)
        return reflect_draws(self.posterior_variables, draws, reference) if self._is_reflectable else draws

    def format_description(self) -> Iterator[str]:
        yield from self.measurement.format_description()
        for name in () if self.effects.is_general else self.measurement.virtual_items.designs:
            yield f"  {name} = {' + '.join(self.effects.format_terms(name))}"
        yield from self.distribution.format_description()
        yield from self.effects.format_description()
        yield from self.hyperpriors.format_description()

    @cached_property
    def _is_reflectable(self) -> bool:
        families = self.measurement.virtual_items.declared_families
        return all(map(is_built_in, set(families))) and is_reflectable(self.variables, self.parameters)

    def _build_model_data(self, data: Responses) -> ModelData:
        recoded = self.measurement.item_map.recode_responses(data)
        return ModelData(recoded, self.distribution.find_patterns(data))

    def _build_pymc_model(
        self, quadrature: Quadrature | None, with_priors: bool, inputs: Tensors
    ) -> pm.Model:
        with pm.Model(check_bounds=False, model=None) as pymc_model:
            for name, tensor in self.add_variables(quadrature, with_priors, inputs).items():
                pm.Deterministic(name, tensor)
        return pymc_model
