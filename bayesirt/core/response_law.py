"""Responses as an observed PyMC variable: a table of scores with one log-probability for each person."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bayesirt._backend.python_op import PythonOp
from bayesirt._backend.random_variable import Law, build_random_variable
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.parameters import Tensor

#: The entry of the table for an item that a person did not take.
MISSING_SCORE = -1
# Beyond both limits, the table has a column for each position among a person's responses, not for each item.
_MAX_TABLE_SIZE, _MAX_ENTRIES_PER_RESPONSE = 10**8, 20


class ResponseLaw(Law):
    """The distribution of the scores in the observed cells of `data`, with the persons integrated out."""

    title, event_ndim = "ItemResponses", 1

    def __init__(self, name: str, data: Responses) -> None:
        self.name, self.data = name, data

    @abstractmethod
    def draw_scores(self, parameters: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Return a score for each cell, from new persons."""

    @abstractmethod
    def build_person_loglik(self, data: Responses, parameters: Sequence[Tensor]) -> Tensor:
        """Return each person's log-likelihood times their weight. `data` may have other scores."""

    def add_variable(
        self, parameters: Sequence[Tensor], dims: tuple[str, str] = ("person", "item")
    ) -> Tensor:
        """Add the observed variable to the PyMC model in context."""
        pymc_model, (person_dim, item_dim) = pm.modelcontext(None), dims
        columns = self.data.item_ids
        if not self._is_by_item:
            item_dim, columns = f"{item_dim}_position", pd.RangeIndex(self._shape[1])
        for dim, labels in ((person_dim, self.data.person_ids), (item_dim, columns)):
            if dim not in pymc_model.coords:
                pymc_model.add_coord(dim, labels)
        return pymc_model.register_rv(
            build_random_variable(self, parameters),
            self.name,
            observed=self._build_table(self.data.cells.score),
            dims=(person_dim, item_dim),
        )

    def build_draw(self, rng: Variable, parameters: Sequence[Tensor]) -> tuple[Variable, Tensor]:
        next_rng, seed = pt.random.integers(0, 2**62, rng=rng, return_next_rng=True)
        return next_rng, cast("Tensor", PythonOp(self._draw_table, "int8", self._shape)(seed, *parameters))

    def build_logp(self, value: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.build_person_loglik(self.read_responses(value), parameters)

    def read_responses(self, value: Tensor) -> Responses:
        """Return `data` with the scores of the observed table `value`, which `pm.observe` can replace."""
        if not isinstance(value, pt.TensorConstant):
            raise ModelError(f"The scores of {self.name!r} must be an array, not a symbolic variable.")
        table, data = value.data, self.data
        if table.shape == self._shape:
            scores = table[self._cell_indices]
        if table.shape != self._shape or np.count_nonzero(table != MISSING_SCORE) > len(scores):
            raise DataError(
                f"The scores of {self.name!r} must have the shape {self._shape}, and {MISSING_SCORE} "
                "wherever the model's data have no response. For other persons or items, create a new model."
            )
        if (is_invalid := (scores < 0) | (scores > data.max_score[data.cells.item])).any():
            items = data.item_ids[np.unique(data.cells.item[is_invalid])]
            raise DataError(
                f"In {self.name!r}, items {format_labels(items)} need a score from 0 to their `max_score` "
                "wherever the model's data have a response."
            )
        return data if np.array_equal(scores, data.cells.score) else data.with_scores(scores)

    def _draw_table(self, seed: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
        return self._build_table(self.draw_scores(parameters, np.random.default_rng(int(seed))))

    def _build_table(self, scores: np.ndarray) -> np.ndarray:
        table = np.full(self._shape, MISSING_SCORE, np.int8)
        table[self._cell_indices] = scores
        return table

    @property
    def _is_by_item(self) -> bool:
        max_size = max(_MAX_TABLE_SIZE, _MAX_ENTRIES_PER_RESPONSE * self.data.n_responses)
        return self.data.n_persons * self.data.n_items <= max_size

    @cached_property
    def _shape(self) -> tuple[int, int]:
        width = self.data.n_items if self._is_by_item else int(np.diff(self.data.cells.start).max())
        return self.data.n_persons, width

    @property
    def _cell_indices(self) -> tuple[np.ndarray, np.ndarray]:
        cells = self.data.cells
        person = cells.person
        return person, cells.item if self._is_by_item else np.arange(len(person)) - cells.start[person]


def build_pattern_weights(pattern: np.ndarray, weight: np.ndarray, factors: Tensor) -> Tensor:
    """Return by response pattern the sum of its persons' `weight` times `factors`."""
    return pt.zeros(int(pattern.max()) + 1)[pattern].inc(weight * factors)
