"""The characteristic curves of a set of items, which may be of several families."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse

from bayesirt.families import Family
from bayesirt.families.coordinates import ASYMPTOTES
from bayesirt.families.curves import (
    UNREACHABLE_INTERCEPT,
    compute_linear_logit,
    compute_partial_credit,
    compute_partial_credit_slope,
)
from bayesirt.measurement.block import Block
from bayesirt.measurement.columns import (
    get_common_codes,
    get_family_masks,
    get_parameter_columns,
    get_parameter_name,
    get_sort_key,
    is_gap,
    is_step,
    list_columns,
)
from bayesirt.measurement.item_effects import ItemEffects
from bayesirt.parameters import (
    PARAMETER_SPECS,
    GraphContext,
    GraphDeclaration,
    Independent,
    Prior,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)

_MAX_DISTINCT_SLOPES = 3


@dataclass(frozen=True, eq=False)
class ItemCurves:
    """Each item's family, and by parameter column its fixed value, or NaN if that is free or absent."""

    labels: pd.Index
    max_score: np.ndarray
    families: Sequence[Family]
    #: The families as the user named them, before any was made monotone.
    declared_families: Sequence[Family]
    fixed_values: Values
    priors: Mapping[str, Prior]
    #: By column that is a linear predictor, the matrix from the model's effects to the items.
    designs: Mapping[str, sparse.csr_array] = field(default_factory=dict)
    #: See `ItemEffects`. By default, a column has a value for each item unless it is in `designs`.
    representatives: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: Whether the design of "intercept" holds effects on the difficulty.
    is_difficulty_predicted: bool = False

    @cached_property
    def item_effects(self) -> ItemEffects:
        has_columns = get_parameter_columns(self.families, self.max_score)
        has_item_values = ItemEffects(self.designs, self.representatives, {}, np.empty(0)).has_item_values
        # With `representatives`, the designs already determine which fixed values have effects.
        masks = {
            name: has_columns[name] if self.representatives or has_item_values(name) else self.is_free[name]
            for name in self.designs
            if name in has_columns
        }
        designs = {
            name: (sparse.diags_array(mask * 1.0) @ self.designs[name]).tocsr()
            for name, mask in masks.items()
        }
        difficulty_mask = np.zeros(len(self.labels))
        if self.is_difficulty_predicted:
            is_predicted = self.is_free["intercept"] | (np.diff(designs["intercept"].indptr) > 0)
            difficulty_mask[masks["intercept"] & (is_predicted | has_item_values("intercept"))] = 1
        specs = {
            column: family.kind(name)
            for family in dict.fromkeys(self.families if masks else ())
            for name in family.parameters
            for column in list_columns(family, name, self.score_count - 1)
        }
        return ItemEffects(designs, self.representatives, specs, difficulty_mask)

    @cached_property
    def score_count(self) -> int:
        return int(self.max_score.max()) + 1

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        blocks: list[Block] = []
        for family, family_mask in get_family_masks(self.families).items():
            is_reparameterised = family_mask & self._find_reparameterisable_items(family)
            if family.binary and self.max_score[family_mask].max() == 1:
                family = family.binary
            for mask in (is_reparameterised, family_mask & ~is_reparameterised):
                if mask.any():
                    settings = self.labels, self.max_score, self.fixed_values, self.priors, self.item_effects
                    suffix = f"_{len(blocks) + 1}" * bool(blocks)
                    blocks.append(
                        Block(family, np.flatnonzero(mask), *settings, mask is is_reparameterised, suffix)
                    )
        return tuple(blocks)

    @property
    def parameters(self) -> list[Independent]:
        return [parameter for block in self.blocks for parameter in block.parameters.values()]

    @cached_property
    def is_free(self) -> dict[str, np.ndarray]:
        """By parameter column, a mask of the items with a free value."""
        return {
            name: has_column & np.isnan(self.fixed_values[name])
            for name, has_column in get_parameter_columns(self.families, self.max_score).items()
        }

    @cached_property
    def parameter_names(self) -> dict[str, str]:
        """By parameter column, the name under which its families list it."""
        families = set(self.families)
        return {column: get_parameter_name(column, families) for column in self.is_free}

    @property
    def has_free_parameter(self) -> np.ndarray:
        """A mask of the items with any free value."""
        return np.any(list(self.is_free.values()), axis=0)

    @cached_property
    def is_nominal(self) -> np.ndarray:
        """A mask of the items whose scores have no order."""
        return np.array([family.nominal for family in self.families], bool)

    @cached_property
    def has_specific_parameter(self) -> np.ndarray:
        """A mask of the items with a free value that is not common to their family."""
        return self._find_free_items(lambda family: set(family.parameters) - set(family.common))

    @cached_property
    def has_free_thresholds(self) -> np.ndarray:
        """A mask of the items with a free value on a category axis."""
        return self._find_free_items(lambda family: family.category_axes)

    @cached_property
    def has_specific_thresholds(self) -> np.ndarray:
        """A mask of the items with such a value that is not common to their family."""
        return self._find_free_items(lambda family: set(family.category_axes) - set(family.common))

    @cached_property
    def has_fixed_location(self) -> np.ndarray:
        """A mask of the items whose intercept is fixed, or all of whose values are if they have none."""
        has_intercept = np.array(["intercept" in family.parameters for family in self.families], bool)
        return np.where(has_intercept, ~self.is_free.get("intercept", np.False_), ~self.has_free_parameter)

    def pool_category_counts(self, counts: np.ndarray) -> np.ndarray:
        """Return `counts` by item and score, summed over each set of items that share their thresholds."""
        pooled = counts.copy()
        for family, family_mask in get_family_masks(self.families).items():
            for max_score in np.unique(self.max_score[family_mask]) if family.has_shared_thresholds else ():
                if max_score > 1:
                    members = family_mask & (self.max_score == max_score)
                    pooled[members] = counts[members].sum(axis=0)
        return pooled

    @cached_property
    def ability_scale(self) -> float:
        """The typical SD of ability, which is below 1 if items with many categories have unit slopes."""
        max_score = self.max_score[[family.unit_slope for family in self.families]]
        return float(compute_partial_credit_slope(max_score.mean())) if len(max_score) else 1.0

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        """The reported columns, in the order of `Fit.items`."""
        with_steps = self.score_count > 2
        names = dict.fromkeys(
            name for block in self.blocks for name in block.list_reported_columns(with_steps)
        )
        return {name: self._describe_column(name) for name in sorted(names, key=get_sort_key)}

    @cached_property
    def slope_codes(self) -> np.ndarray | None:
        """Equal codes for items with equal slopes, if the sum scores on a few such sets are sufficient."""
        if self.item_effects.find_affected_items("slope").any():
            return None
        slope = np.empty(len(self.labels))
        for block in self.blocks:
            family, indices = block.family, block.item_indices
            if family.curve not in (compute_linear_logit, compute_partial_credit):
                return None
            if self.is_free["slope"][indices].any() and block.parameters["slope"].free_count != 1:
                return None
            slope[indices] = self.fixed_values["slope"][indices]
        codes = pd.factorize(slope)[0]
        return codes if codes.max() < _MAX_DISTINCT_SLOPES else None

    def find_varying_items(self, column: str) -> np.ndarray:
        """Return a mask of the items whose value in a reported column depends on a free parameter."""
        sources = {"difficulty": ["slope", "intercept"], "quadratic": ["quadratic", "bend"]}.get(
            column, [column]
        )
        if is_step(column):
            sources = ["slope", "intercept", *filter(is_gap, self.is_free)]
        if column == "intercept" and self.is_difficulty_predicted:
            sources = ["slope", "intercept"] if self.item_effects.designs["intercept"].nnz else sources
        masks = [
            self.is_free[name] | self.item_effects.find_affected_items(name)
            for name in sources
            if name in self.is_free
        ]
        return np.any(masks, axis=0)

    def with_families(self, families: Sequence[Family]) -> Self:
        """Return curves of other families, with the fixed values of the parameters that those have."""
        fixed_values = {
            name: np.where(has_column, self.fixed_values.get(name, np.nan), np.nan)
            for name, has_column in get_parameter_columns(families, self.max_score).items()
        }
        return replace(self, families=families, declared_families=families, fixed_values=fixed_values)

    def with_fixed_values(self, fixed_values: Values) -> Self:
        return replace(self, fixed_values={**self.fixed_values, **fixed_values})

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        # The kernel never reads a score above an item's `max_score`, so its row index is arbitrary.
        table_rows, row_count = np.zeros((self.score_count, len(self.labels)), int), 0
        base_values = self.item_effects.remove_effects(declaration.start.values, declaration.effects)
        for block in self.blocks:
            block.declare_inputs(declaration, base_values)
            shape = block.step_count + 1, len(block.item_indices)
            table_rows[: shape[0], block.item_indices] = row_count + np.arange(np.prod(shape)).reshape(shape)
            row_count += shape[0] * shape[1]
            declaration.add_inputs(f"block{block.suffix}", item_indices=block.item_indices)
        item_order = np.argsort(np.concatenate([block.item_indices for block in self.blocks]))
        declaration.cache_key.append(self.score_count)
        declaration.add_inputs("items", table_rows=table_rows.ravel(), order=item_order)

    def add_variables(self, context: GraphContext) -> list[dict[str, Tensor]]:
        """Add the free variables to the PyMC model in context, and return each block's arguments."""
        return [block.add_variables(context) for block in self.blocks]

    def build_arguments(self, columns: Tensors) -> list[dict[str, Tensor]]:
        """Return each block's arguments, from a tensor for each parameter column."""
        return [block.build_arguments(columns) for block in self.blocks]

    def build_log_table(self, context: GraphContext, arguments: Sequence[Tensors], theta: Tensor) -> Tensor:
        """Return the kernel's table. `theta` is a vector of nodes, or has a row of nodes for each item."""
        tables = []
        for block, block_arguments in zip(self.blocks, arguments, strict=True):
            rows = theta[None] if theta.ndim == 1 else theta
            if theta.ndim == 2 and len(self.blocks) > 1:
                rows = theta[context.inputs[f"block{block.suffix}.item_indices"]]
            table = block.family.log_probabilities(rows, block_arguments, block.step_counts)
            tables.append(table.reshape((-1, theta.shape[-1])))
        return tables[0] if len(tables) == 1 else pt.concatenate(tables)[context.inputs["items.table_rows"]]

    def reset_slopes(
        self, context: GraphContext, arguments: Sequence[Tensors], mask: Tensor
    ) -> list[Tensors]:
        """Return each block's arguments, with the slope 1 for the items where `mask` is 1."""
        return [
            {
                **tensors,
                "slope": pt.switch(
                    mask[context.inputs[f"block{block.suffix}.item_indices"]], 1, tensors["slope"]
                ),
            }
            if "slope" in tensors
            else tensors
            for block, tensors in zip(self.blocks, arguments, strict=True)
        ]

    def build_reported_columns(
        self, context: GraphContext, arguments: Sequence[Tensors]
    ) -> dict[str, Tensor]:
        """Return `variables`, with NaN where an item has no such parameter."""
        by_block = [
            block.build_reported_columns(block_arguments, self.score_count > 2)
            for block, block_arguments in zip(self.blocks, arguments, strict=True)
        ]
        if len(by_block) == 1:
            return {name: by_block[0][name] for name in self.variables}
        missing = [pt.full_like(next(iter(columns.values())), np.nan) for columns in by_block]
        return {
            name: pt.concatenate(
                [columns.get(name, default) for columns, default in zip(by_block, missing, strict=True)]
            )[context.inputs["items.order"]]
            for name in self.variables
        }

    def compute_log_probabilities(
        self, values: Values, theta: np.ndarray, order: int = 0, item: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Return log-probabilities (scores × items × abilities), then their first `order` derivatives in θ.

        `theta` has one row, or one for each item. `item` selects items by index, and may repeat them.
        """
        row_count = len(self.labels if item is None else item)
        theta = np.broadcast_to(theta, (row_count, np.shape(theta)[-1]))
        if len(self.blocks) == 1:
            arguments = self.blocks[0].read_arguments(values, slice(None) if item is None else item)
            return self.blocks[0].family.compute_log_probabilities(theta, arguments, order)
        item = np.arange(row_count) if item is None else item
        results = [
            np.full((self.score_count, *theta.shape), 0.0 if k else UNREACHABLE_INTERCEPT)
            for k in range(order + 1)
        ]
        for block in self.blocks:
            rows = np.flatnonzero(np.isin(item, block.item_indices))
            arguments = block.read_arguments(values, np.searchsorted(block.item_indices, item[rows]))
            for result, part in zip(
                results, block.family.compute_log_probabilities(theta[rows], arguments, order), strict=True
            ):
                result[: len(part), rows] = part
        return results

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        """Return the log prior of each item's value in each draw, by column with independent free values."""
        log_priors = {
            name: np.zeros(values[name].shape)
            for name, is_free in self.is_free.items()
            if is_free.any() and self.item_effects.has_item_values(name)
        }
        for block in self.blocks:
            for name, parameter in block.parameters.items():
                for k, column in enumerate(list_columns(block.family, name, block.step_count)):
                    if column in log_priors and k in parameter.category_indices:
                        indices = parameter.label_indices[selection := parameter.category_indices == k]
                        log_priors[column][..., indices] = parameter.compute_logp(
                            values[column][..., indices], selection, values
                        )
        return log_priors

    def format_description(self) -> Iterator[str]:
        for family in dict.fromkeys(block.family for block in self.blocks):
            blocks = [block for block in self.blocks if block.family is family]
            indices = np.concatenate([block.item_indices for block in blocks])
            yield f"{family.name} ({len(indices)} items){': ' * bool(family.equation)}{family.equation}"
            for name, parameter in blocks[0].parameters.items():
                free_count = sum(
                    int(is_free[indices].sum())
                    for column, is_free in self.is_free.items()
                    if self.parameter_names[column] == name
                )
                if not free_count:
                    yield f"  {name} is fixed"
                elif parameter.free_count:
                    note = ", common to the items" * (name in family.common)
                    if note and np.ptp(get_common_codes(family, name, self.max_score[indices])):
                        note += " with the same number of scores"
                    if name not in family.category_axes and free_count < len(indices):
                        note += f", fixed for {len(indices) - free_count} items"
                    yield f"  {name} ~ {parameter.prior.format_distribution(name)}{note}"

    def _describe_column(self, name: str) -> ReportedVariable:
        is_free = bool(self.find_varying_items(name).any())
        if name == "difficulty" or is_step(name):
            return ReportedVariable(self.labels, is_free, reflection_point=0.0, is_item_location=True)
        variable = ReportedVariable(
            self.labels, is_free, is_in_item_table=name != "bend" and not is_gap(name)
        )
        specs = PARAMETER_SPECS | {
            key: spec for block in self.blocks for key, spec in block.family.specs.items()
        }
        if (spec := specs.get(self.parameter_names.get(name, name))) is None:
            return variable
        point = np.nan if spec.reflection_point is None else spec.reflection_point
        return replace(variable, support=spec.support, reflection_point=point)

    def _find_free_items(self, list_names: Callable[[Family], Iterable[str]]) -> np.ndarray:
        mask = np.zeros(len(self.labels), bool)
        for family, family_mask in get_family_masks(self.families).items():
            for name in list_names(family):
                for column in list_columns(family, name, self.max_score[family_mask].max()):
                    mask |= family_mask & self.is_free[column]
        return mask

    def _find_reparameterisable_items(self, family: Family) -> np.ndarray:
        """Return a mask of the items whose parameters have the full range of the family's `Coordinates`."""
        has_restrictive_prior = any(
            # The lognormal density tends to 0 at its bound, so the sampler does not diverge there.
            (prior.distribution != "LogNormal" and prior.support != family.kind(name).support)
            # Only the coordinates of asymptotes follow a nested prior, and others would have a funnel.
            or (prior.is_nested_normal and family.coordinates is not ASYMPTOTES)
            for name, prior in self.priors.items()
            if name in family.parameters
        )
        if family.coordinates is None or has_restrictive_prior or self.designs:
            return np.zeros(len(self.labels), bool)
        nullable, fixed = family.coordinates.nullable_parameters, self.fixed_values
        return self._find_consistently_tied_items(family) & np.all(
            [np.isnan(fixed[name]) | ((fixed[name] == 0) & (name in nullable)) for name in family.parameters],
            axis=0,
        )

    def _find_consistently_tied_items(self, family: Family) -> np.ndarray:
        """Return a mask of the items that share either all or none of their parameters with any other."""
        if not self.representatives:
            return np.ones(len(self.labels), bool)
        representatives = np.array([self.representatives[name] for name in family.parameters])
        partly_shared = representatives[:, np.ptp(representatives, axis=0) > 0]
        return ~np.isin(representatives, partly_shared).any(axis=0)
