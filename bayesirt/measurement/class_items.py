"""Items that have a separate Rasch curve in each latent class."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesirt.families import family_named
from bayesirt.measurement.columns import get_parameter_columns
from bayesirt.measurement.fixed_values import read_fixed_item_values
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.measurement.item_map import ItemMap
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Prior,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)

RASCH = family_named("Rasch")
#: The key in `ItemTensors.variables` of each class's location, which is a function of its items.
CLASS_LOCATION = "items.class_location"


@dataclass(frozen=True, eq=False)
class ClassItems(ItemMap, ABC):
    """Each item is one virtual item per class. θ has a row of deviations from each class's location."""

    item_labels: pd.Index
    max_score: np.ndarray
    class_count: int

    #: The name and support of the reported function of each virtual item's parameters.
    summary_name: ClassVar[str]
    summary_support: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    is_summary_item_location: ClassVar[bool] = False

    @property
    def copy_count(self) -> int:
        return self.class_count

    @property
    def has_one_curve(self) -> bool:
        return False

    def get_class_specific_columns(self) -> dict[str, np.ndarray]:
        """Return a mask of the items that have each parameter column that differs between classes."""
        masks = get_parameter_columns([RASCH] * len(self.item_labels), self.max_score)
        return {name: mask for name, mask in masks.items() if name != "slope"}

    def list_class_columns(self, name: str) -> list[str]:
        """Return the reported variables of the virtual items' column `name`, in the order of the classes."""
        return [f"{name}_class{index + 1}" for index in range(self.class_count)]

    def build_curves(self, fixed: Mapping[str, Any], priors: Mapping[str, Prior]) -> ItemCurves:
        """Return the virtual items. `fixed` has "slope" for all classes, and other columns by class."""
        families, names = [RASCH] * len(self.item_labels), list(self.get_class_specific_columns())
        by_class = [
            read_fixed_item_values(
                {"slope": fixed.get("slope"), **dict(zip(names, map(fixed.get, columns), strict=True))},
                families,
                self.item_labels,
                self.max_score,
            )
            for columns in zip(*map(self.list_class_columns, names), strict=True)
        ]
        labels = [f"{item}, class {k + 1}" for k in range(self.class_count) for item in self.item_labels]
        fixed_values = {name: np.concatenate([values[name] for values in by_class]) for name in by_class[0]}
        families, max_score = families * self.class_count, np.tile(self.max_score, self.class_count)
        return ItemCurves(pd.Index(labels), max_score, families, families, fixed_values, priors)

    def split_by_class(self, columns: Values) -> dict[str, np.ndarray]:
        """Convert columns of the virtual items to reported variables."""
        return {
            column: part
            for name, values in columns.items()
            for column, part in zip(
                self.list_class_columns(name), np.split(values, self.class_count, axis=-1), strict=True
            )
        }

    def stack_classes(self, values: Values, name: str) -> np.ndarray:
        """Return the column `name` as ... × classes × items."""
        return np.stack([values[column] for column in self.list_class_columns(name)], axis=-2)

    def permute_classes(self, values: Values, order: np.ndarray) -> dict[str, np.ndarray]:
        """Return the item variables with class ``order[..., k]`` as class k."""
        permuted: dict[str, np.ndarray] = {}
        for name in (*self.get_class_specific_columns(), self.summary_name):
            stacked = np.take_along_axis(self.stack_classes(values, name), order[..., None], axis=-2)
            permuted |= zip(self.list_class_columns(name), np.unstack(stacked, axis=-2), strict=True)
        return permuted

    def describe_variables(self, curves: ItemCurves) -> dict[str, ReportedVariable]:
        parameter = ReportedVariable(self.item_labels, is_free=True)
        summary = replace(
            parameter, support=self.summary_support, is_item_location=self.is_summary_item_location
        )
        sources = {name: (curves.is_free[name], parameter) for name in self.get_class_specific_columns()}
        sources[self.summary_name] = curves.has_free_parameter, summary
        return {
            column: replace(variable, is_free=bool(is_class_free.any()))
            for name, (is_free, variable) in sources.items()
            for column, is_class_free in self.split_by_class({name: is_free}).items()
        }

    def locate_columns(self, curves: ItemCurves) -> dict[str, tuple[str, np.ndarray]]:
        return {
            column: (name, rows)
            for name in self.get_class_specific_columns()
            for column, rows in self.split_by_class({name: np.arange(len(curves.labels))}).items()
        }

    def declare_inputs(self, declaration: GraphDeclaration, curves: ItemCurves) -> None:
        start = declaration.start
        if self.list_class_columns("intercept")[0] in start.values:
            start = replace(start, values=self.get_curve_values(curves, start.values))
        # The copy shares the declaration's key, inputs and initial values.
        curves.declare_inputs(replace(declaration, start=start))
        class_index = np.repeat(np.arange(self.class_count), len(self.item_labels))
        declaration.add_inputs("items", class_index=class_index, max_score=1.0 * curves.max_score)

    def build_reported_variables(
        self, context: GraphContext, curves: ItemCurves, arguments: Sequence[Tensors]
    ) -> dict[str, Tensor]:
        all_columns = curves.build_reported_columns(context, arguments)
        columns = {name: all_columns[name] for name in self.get_class_specific_columns()}
        location, columns[self.summary_name] = self._build_summaries(context, curves, arguments[0])
        return {CLASS_LOCATION: location} | {
            column: tensor.reshape((self.class_count, -1))[index]
            for name, tensor in columns.items()
            for index, column in enumerate(self.list_class_columns(name))
        }

    def build_log_table(
        self, context: GraphContext, curves: ItemCurves, arguments: Sequence[Tensors], theta: Tensor
    ) -> Tensor:
        table = curves.build_log_table(context, arguments, theta[context.inputs["items.class_index"]])
        return self._move_classes_to_columns(table, curves.score_count)

    def compute_log_table(self, curves: ItemCurves, values: Values, theta: np.ndarray) -> np.ndarray:
        theta = theta.repeat(len(self.item_labels), axis=0)
        table = curves.compute_log_probabilities(self.get_curve_values(curves, values), theta)[0]
        return self._move_classes_to_columns(table, curves.score_count)

    def get_curve_values(self, curves: ItemCurves, values: Values) -> Values:
        return {"slope": curves.fixed_values["slope"]} | {
            name: np.concatenate([values[column] for column in self.list_class_columns(name)], axis=-1)
            for name in self._filter_class_specific_names(curves.is_free)
        }

    def compute_log_priors(self, curves: ItemCurves, values: Values) -> dict[str, np.ndarray]:
        return self.split_by_class(curves.compute_log_priors(self.get_curve_values(curves, values)))

    def read_table(self, curves: ItemCurves, table: pd.DataFrame) -> dict[str, Any]:
        names = self._filter_class_specific_names(curves.is_free)
        columns = ["slope", *(column for name in names for column in self.list_class_columns(name))]
        return {column: table[column].dropna() for column in columns if column in table}

    def format_description(self, curves: ItemCurves) -> Iterator[str]:
        yield "P(k)/P(k − 1) = exp(slope·(θ − location) + intercept_k), with each class's own intercepts"
        # The first two lines are the family's equation and the fixed slope.
        yield from list(curves.format_description())[2:]

    @abstractmethod
    def _build_summaries(
        self, context: GraphContext, curves: ItemCurves, arguments: Tensors
    ) -> tuple[Tensor, Tensor]:
        """Return each class's location, and the variable `summary_name` by virtual item."""

    def _move_classes_to_columns[Table: (np.ndarray, Tensor)](self, table: Table, score_count: int) -> Table:
        """Convert (score, class, item) × node to (score, item) × (class, node), for an array or a tensor."""
        node_count = table.shape[-1]
        by_class = table.reshape((score_count, self.class_count, -1, node_count)).swapaxes(1, 2)
        return by_class.reshape((-1, self.class_count * node_count))

    @staticmethod
    def _filter_class_specific_names(names: Iterable[str]) -> list[str]:
        return [name for name in names if name != "slope"]


class ClassProbabilities(ClassItems):
    """Reports each expected score divided by `max_score`. A class's location is the logit of their mean."""

    summary_name, summary_support = "probability", (0, 1)

    def _build_summaries(
        self, context: GraphContext, curves: ItemCurves, arguments: Tensors
    ) -> tuple[Tensor, Tensor]:
        log_probabilities = curves.blocks[0].family.log_probabilities(pt.zeros((1, 1)), arguments)[..., 0]
        expected_score = pt.sum(np.arange(curves.score_count)[:, None] * pt.exp(log_probabilities), axis=0)
        probability = expected_score / context.inputs["items.max_score"]
        mean = pt.clip(probability.reshape((self.class_count, -1)).mean(axis=1), 1e-12, 1 - 1e-12)
        return pt.log(mean / (1 - mean)), probability


class ClassDifficulties(ClassItems):
    """Reports difficulties with mean 0 in each class, and the class's location on that scale."""

    summary_name, is_summary_item_location = "difficulty", True

    def _build_summaries(
        self, context: GraphContext, curves: ItemCurves, arguments: Tensors
    ) -> tuple[Tensor, Tensor]:
        easiness = (arguments["intercept"] / arguments["slope"]).reshape((self.class_count, -1))
        location = easiness.mean(axis=1)
        return location, location[:, None] - easiness
