"""All fixed and random effects of a model, as one vector. The terms are inputs of the graph."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse

from bayesirt._backend.sparse_dot import get_sparse_inputs, multiply_sparse_matrix
from bayesirt.parameters.effect_correlations import EffectCorrelation
from bayesirt.parameters.graph import GraphContext, GraphDeclaration, Tensor, Tensors, Values
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.random_effects import RandomEffects
from bayesirt.parameters.specs import PARAMETER_SPECS
from bayesirt.parameters.stack import ParameterStack
from bayesirt.parameters.terms import FixedEffect, RandomEffect
from bayesirt.parameters.variables import ReportedVariable

#: The graph's outputs, which `Effects.unpack_outputs` converts to reported variables.
_VECTOR_OUTPUT, SD_OUTPUT, _CORRELATION_OUTPUT = "effects.vector", "effects.sd", "effects.correlation"


@dataclass(frozen=True, eq=False)
class Effects:
    """The vector has the standardised coefficients of `fixed_terms`, then the effects of `random_terms`.

    Adjacent fixed terms whose coefficients have the same name are reported as one variable.
    """

    fixed_terms: Sequence[FixedEffect] = ()
    random_terms: Sequence[RandomEffect] = ()
    correlations: Sequence[EffectCorrelation] = ()
    #: The text of the formulas that the terms come from.
    formulas: Sequence[str] = ()
    #: By random term without a `level_table`, the matrix from the coefficients to its centres. Default 0.
    centres: Mapping[RandomEffect, sparse.csr_array] = field(default_factory=dict)

    @property
    def is_general(self) -> bool:
        """Whether the model uses the general graph that all formulas share."""
        return bool(self.formulas)

    @property
    def terms(self) -> list[FixedEffect | RandomEffect]:
        return [*self.fixed_terms, *self.random_terms]

    @property
    def parameters(self) -> list[Independent]:
        """In the order of the coordinates."""
        return [*self._coefficients.parameters, *self.random_effects.parameters]

    @cached_property
    def slices(self) -> dict[FixedEffect | RandomEffect, slice]:
        """Each term's part of the vector."""
        sizes = [len(term.scale) for term in self.fixed_terms] + [len(t.levels) for t in self.random_terms]
        limits = pairwise(np.cumsum([0, *sizes]).tolist())
        return {term: slice(*limit) for term, limit in zip(self.terms, limits, strict=True)}

    @property
    def coefficient_count(self) -> int:
        return len(self._scale)

    def get_terms(self, target: str) -> list[FixedEffect | RandomEffect]:
        return [term for term in self.terms if term.target == target]

    def build_design(self, target: str, table: pd.DataFrame, row_name: str) -> sparse.csr_array:
        """Return the matrix from the vector to the linear predictor of `target`, by row of `table`."""
        return self._build_design(self.terms, target, table, row_name)

    @cached_property
    def centre_design(self) -> sparse.csr_array:
        """The matrix that maps the coefficients to the centre of each random effect."""
        blocks = [sparse.csr_array((0, self.coefficient_count))]
        for term in self.random_terms:
            if term.level_table is not None and self.fixed_terms:
                blocks.append(self._build_design(self.fixed_terms, term.target, term.level_table, "levels"))
            else:
                blocks.append(
                    self.centres.get(term, sparse.csr_array((len(term.levels), self.coefficient_count)))
                )
        return sparse.vstack(blocks, format="csr")

    @cached_property
    def random_effects(self) -> RandomEffects:
        return RandomEffects(self.random_terms, self.correlations, self.centre_design, self.is_general)

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        variables = {term.sd.name: term.sd.describe_variable() for term in self.random_terms}
        variables |= {block.name: block.describe_variable() for block in self.correlations}
        for name, terms in self.terms_by_variable.items():
            first, *others = (term.coefficients for term in terms)
            variables[name] = replace(
                first.describe_variable(),
                labels=first.labels.append([other.labels for other in others]),
                is_free=any(term.coefficients.free_count for term in terms),
                reflection_point=np.concatenate(
                    [
                        np.full(len(t.scale), t.coefficients.describe_variable().reflection_point)
                        for t in terms
                    ]
                ),
            )
        for term in self.random_terms:
            if len(term.levels):
                is_free = bool(term.scores.free_count) or term.level_table is not None
                variables[term.name] = ReportedVariable(
                    term.levels,
                    is_free,
                    reflection_point=np.nan if term.reflection_point is None else term.reflection_point,
                )
        return variables

    def pack_values(self, values: Values, default: float = 0.0) -> np.ndarray:
        """Return the vector for each draw of the reported variables. Absent variables get `default`."""
        shape = np.broadcast_shapes(
            *(np.shape(values[name])[:-1] for name in self._variable_slices if name in values)
        )
        vector = np.empty(
            (*shape, self.coefficient_count + sum(len(term.levels) for term in self.random_terms))
        )
        for name, index in self._variable_slices.items():
            vector[..., index] = values.get(name, default)
        vector[..., : self.coefficient_count] *= self._scale
        return vector

    def pack_tensors(self, tensors: Tensors) -> Tensor:
        """As `pack_values`, for tensors."""
        scale = np.concatenate([self._scale, np.ones(len(self.random_effects.term_indices))])
        parts = [
            tensors[name] * scale[index] if name in tensors else np.zeros(len(scale[index]))
            for name, index in self._variable_slices.items()
        ]
        return pt.concatenate([np.empty(0), *parts])

    def find_variables(self, design: sparse.csr_array) -> list[str]:
        """Return the reported variables that have entries in `design`, whose columns follow the vector."""
        return [name for name, index in self._variable_slices.items() if design[:, index].count_nonzero()]

    def build_product(self, design: sparse.csr_array, tensors: Tensors) -> Tensor:
        """Return `design` times the vector. The result depends only on the variables that it must."""
        if not (names := self.find_variables(design)):
            return pt.zeros(design.shape[0])
        vector = self.pack_tensors({name: tensors[name] for name in names})
        return pt.specify_shape(multiply_sparse_matrix(vector, **get_sparse_inputs(design)), design.shape[0])

    def unpack_outputs(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the reported variables from the graph's `outputs`, which are arrays or tensors."""
        values = {
            term.sd.name: outputs[SD_OUTPUT][..., index : index + 1]
            for index, term in enumerate(self.random_terms)
        }
        limits = pairwise(np.cumsum([0, *(len(block.pairs) for block in self.correlations)]).tolist())
        for block, (start, end) in zip(self.correlations, limits, strict=True):
            values[block.name] = outputs[_CORRELATION_OUTPUT][..., start:end]
        for name, index in self._variable_slices.items():
            values[name] = outputs[_VECTOR_OUTPUT][..., index]
            if name in self.terms_by_variable:
                values[name] = values[name] / self._scale[index]
        return values

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        if not (self.terms or self.is_general):
            return
        values = declaration.start.values
        self._coefficients.declare_values(declaration, self._get_parameter_values(values))
        if self.random_terms or self.is_general:
            coefficients, effects = np.split(self.pack_values(values, np.nan), [self.coefficient_count])
            self.random_effects.declare_inputs(declaration, np.nan_to_num(coefficients), effects)

    def add_variables(self, context: GraphContext) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context, and return the graph's outputs."""
        if not (self.terms or self.is_general):
            return {}
        coefficients = self._coefficients.add_variable(context)
        if not (self.random_terms or self.is_general):
            return {_VECTOR_OUTPUT: coefficients}
        effects, sd, correlation = self.random_effects.add_variables(context, coefficients)
        outputs = {_VECTOR_OUTPUT: pt.concatenate([coefficients, effects]), SD_OUTPUT: sd}
        return outputs if correlation is None else outputs | {_CORRELATION_OUTPUT: correlation}

    def get_vector(self, outputs: Mapping[str, Tensor]) -> Tensor | None:
        return outputs.get(_VECTOR_OUTPUT)

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """The normal distribution of the random effects is part of the model, and is not included."""
        parameter_values = self._get_parameter_values(values)
        return {
            name: np.concatenate(
                [
                    p.compute_log_prior(v)
                    for p, v in parameter_values.items()
                    if p.name == name and v is not None
                ],
                axis=-1,
            )
            for name in dict.fromkeys(p.name for p in parameter_values if p.free_count)
        }

    def compute_variable_signs(self, factor_signs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the sign of each variable's values if several abilities are multiplied by `factor_signs`."""

        def get_sign(term: FixedEffect | RandomEffect) -> np.ndarray:
            is_reflected = term.target == "mean" and term.factor_index is not None
            return factor_signs[..., term.factor_index, None] if is_reflected else factor_signs[..., :1] ** 0

        signs = {term.name: get_sign(term) for term in self.random_terms}
        for name, terms in self.terms_by_variable.items():
            signs[name] = np.concatenate([get_sign(t).repeat(len(t.scale), axis=-1) for t in terms], axis=-1)
        for block in self.correlations:
            signs[block.name] = np.concatenate([get_sign(a) * get_sign(b) for a, b in block.pairs], axis=-1)
        return signs

    def format_terms(self, target: str) -> list[str]:
        terms = [term.format_term() for term in self.get_terms(target)]
        return ["effects"] if terms and self.is_general else terms

    def format_description(self) -> Iterator[str]:
        yield from self.formulas
        yield from dict.fromkeys(
            term.coefficients.format_prior(term.scale, term.prior_name) for term in self.fixed_terms
        )
        for effect in self.random_terms:
            factor = f" by {', '.join(map(str, effect.columns))}" * bool(effect.columns)
            level_count = f"{len(effect.levels):,} levels" if len(effect.levels) else "integrated out"
            yield f"{effect.name} ~ Normal(0, {effect.sd.name}){factor} ({level_count})"
            yield effect.sd.format_prior()
            if fixed_count := np.count_nonzero(~np.isnan(effect.fixed_values)):
                yield f"  fixed for {fixed_count} of the levels"
        for block in self.correlations:
            yield f"{block.name} ~ LKJ({block.concentration:g})"

    def _build_design(
        self, terms: Sequence[FixedEffect | RandomEffect], target: str, table: pd.DataFrame, row_name: str
    ) -> sparse.csr_array:
        blocks = [
            term.build_design(table, row_name)
            if term.target == target
            else sparse.csr_array((len(table), self.slices[term].stop - self.slices[term].start))
            for term in terms
        ]
        return (
            blocks[0]
            if len(blocks) == 1
            else sparse.hstack([sparse.csr_array((len(table), 0)), *blocks], format="csr")
        )

    def _get_parameter_values(self, values: Values) -> dict[Independent, np.ndarray | None]:
        """Return the standardised coefficients and the SDs, or None where `values` lacks them."""
        parameter_values: dict[Independent, np.ndarray | None] = {}
        for term in self.fixed_terms:
            name, index = term.coefficients.name, self.slices[term]
            offset = self._variable_slices[name].start
            parameter_values[term.coefficients] = (
                values[name][..., index.start - offset : index.stop - offset] * term.scale
                if name in values
                else None
            )
        return parameter_values | self.random_effects.get_parameter_values(values)

    @cached_property
    def terms_by_variable(self) -> dict[str, list[FixedEffect]]:
        names = dict.fromkeys(term.coefficients.name for term in self.fixed_terms)
        return {name: [term for term in self.fixed_terms if term.coefficients.name == name] for name in names}

    @cached_property
    def _variable_slices(self) -> dict[str, slice]:
        slices = {
            name: slice(self.slices[terms[0]].start, self.slices[terms[-1]].stop)
            for name, terms in self.terms_by_variable.items()
        }
        return slices | {term.name: self.slices[term] for term in self.random_terms if len(term.levels)}

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.concatenate([np.empty(0), *(term.scale for term in self.fixed_terms)])

    @cached_property
    def _coefficients(self) -> ParameterStack:
        return ParameterStack(
            "coefficient", [term.coefficients for term in self.fixed_terms], PARAMETER_SPECS["coefficient"]
        )
