"""The item responses in a user's PyMC model, and the settings of their parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels
from bayesirt.families import Family
from bayesirt.inference.user_graph import UserGraph
from bayesirt.labels import find_first_rows
from bayesirt.latent import PersonDesign
from bayesirt.measurement.columns import get_parameter_columns
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.models.item_responses import find_item_responses
from bayesirt.models.marginal import find_marginal_terms
from bayesirt.quadrature import Grid

_PROBE_SCALES = (0.3, 0.7, 1.0, 1.5)
_MIN_NODE_COUNT = 8


@dataclass(frozen=True, eq=False)
class ResponseTerm:
    """A snapshot of a model with one `ItemResponses` or `marginal_likelihood`.

    The graph's tensors are the parameter columns, "mean", "sd" and "is_valid". If `families` is None, they
    are "log_table" and "log_weights".
    """

    name: str
    graph: UserGraph
    data: Responses
    design: PersonDesign
    grid: Grid | None
    description: list[str]
    families: list[Family] | None = None
    #: Whether the mean, and the SD, are given by person.
    is_by_person: tuple[bool, bool] = (False, False)
    #: Whether the columns are by group and item.
    is_by_group: bool = False

    @classmethod
    def from_model(cls, pymc_model: pm.Model) -> ResponseTerm:
        if not isinstance(pymc_model, pm.Model):
            raise ModelError(f"CustomModel takes a pm.Model, not {type(pymc_model).__name__}.")
        terms, tables = find_item_responses(pymc_model), find_marginal_terms(pymc_model)
        if len(names := [str(term[0].name) for term in (*terms, *tables)]) != 1:
            variables = format_labels([variable.name for variable in pymc_model.basic_RVs]) or "no variables"
            raise ModelError(
                f"CustomModel takes one term of responses, but the model has {format_labels(names)}. Combine "
                "their data, and use `groups` or a mapping of families."
                if names
                else f"The PyMC model has {variables}, but no observed birt.ItemResponses. Add one inside it."
            )
        description = [line.strip() for line in pymc_model.str_repr().splitlines()]
        description = [line for line in description if line.partition(" ")[0] != names[0]]
        if terms:
            term, law = terms[0], terms[0].law
            tensors = {**term.columns, "mean": term.mean, "sd": term.sd}
            is_valid = law.is_valid([tensor.ravel() for tensor in tensors.values()], pt)
            return cls(
                names[0],
                UserGraph(pymc_model, term.variable, tensors | {"is_valid": is_valid}),
                term.data,
                law.design,
                law.grid,
                description,
                list(law.families),
                (law.levels[0] == "person", law.levels[1] == "person"),
                law.is_by_group,
            )
        table = tables[0]
        grid = _convert_to_grid(names[0], table.nodes)
        graph = UserGraph(
            pymc_model, table.variable, {"log_table": table.log_table, "log_weights": table.log_weights}
        )
        result = cls(names[0], graph, table.data, table.design, grid, description)
        result._check_table()
        return result

    @cached_property
    def probe_points(self) -> np.ndarray:
        """Unconstrained points, whose values show which parameters are constant or equal."""
        initial, rng = self.graph.initial_point, np.random.default_rng(0)
        return initial + np.array(_PROBE_SCALES)[:, None] * rng.normal(
            size=(len(_PROBE_SCALES), len(initial))
        )

    @cached_property
    def probes(self) -> dict[str, np.ndarray]:
        """Each tensor at `probe_points`, as a flat array."""
        results = [self.graph.evaluate_expressions(point)[0] for point in self.probe_points]
        return {name: np.array([result[name].ravel() for result in results]) for name in results[0]}

    def find_curve_indices(self, split: ItemSplit | None) -> np.ndarray | slice:
        """Return the index of each virtual item in a flat column."""
        if split is None:
            return slice(None)
        return self.design.encode_table(split.table) * self.data.n_items + split.item_indices

    def build_settings(self, data: Responses) -> dict[str, Any]:
        """Return the arguments of `CustomCalibration` for `data`, which has this term's items."""
        fixed = {name: np.full(len(self.design.groups), np.nan) for name in ("mean", "sd")}
        settings: dict[str, Any] = {"families": self.families, "fixed": fixed, "grid": self.grid}
        settings |= {"layout": self.design, "reference": None, "description": self.description}
        if self.families is None:
            return settings
        if any(self.is_by_person):
            by_mean, by_sd = self.is_by_person
            settings["moment_names"] = [
                "person_mean" if by_mean else "mean",
                "person_sd" if by_sd else "residual_sd",
            ]
        else:
            fixed["sd"][:] = self._find_constants("sd")
        if not self.is_by_person[0]:
            fixed["mean"][:] = self._find_constants("mean")
        if self.design.columns and not np.isnan(fixed["mean"]).all():
            settings["reference"] = self.design.groups[np.flatnonzero(~np.isnan(fixed["mean"]))[0]]
        split = ItemSplit.from_responses(data, self.design.columns, []) if self.is_by_group else None
        indices, masks = self.find_curve_indices(split), get_parameter_columns(self.families, data.max_score)
        for name, mask in masks.items():
            constants = self._find_constants(name).reshape(-1, data.n_items)
            fixed[name] = np.where(mask, constants, np.nan).ravel()[indices]
        if split is not None:
            settings["split"] = split
            settings["representatives"] = {
                name: _find_first_equal_columns(
                    np.vstack([split.item_indices, self.probes[name][:, indices]])
                )
                for name in masks
            }
        return settings

    def _find_constants(self, name: str) -> np.ndarray:
        """Return the values of a tensor that no free variable changes, and NaN for the others."""
        values = self.probes[name]
        is_constant = (values == values[0]).all(axis=0)
        return np.where(
            is_constant & ~(is_constant.all() & self.graph.is_tensor_free(name)), values[0], np.nan
        )

    def _check_table(self) -> None:
        data = self.data
        table = self.probes["log_table"][0].reshape(data.max_score.max() + 1, data.n_items, -1)
        has_score = np.arange(len(table))[:, None, None] <= data.max_score[:, None]
        totals = special.logsumexp(np.where(has_score, table, -np.inf), axis=0)
        if (is_invalid := (np.abs(totals) > 1e-6).any(axis=1)).any():
            raise ModelError(
                f"In `log_table` of {self.name!r}, the probabilities of the scores of the items "
                f"{format_labels(data.item_ids[is_invalid])} do not sum to 1."
            )


def _convert_to_grid(name: str, nodes: np.ndarray | None) -> Grid:
    if nodes is None:
        raise ModelError(
            f"CustomModel needs the abilities of {name!r}. Pass `nodes=` to marginal_likelihood."
        )
    spacing = np.diff(nodes)
    if (
        len(nodes) < _MIN_NODE_COUNT
        or spacing[0] <= 0
        or not np.allclose(spacing, spacing[0], rtol=1e-6, atol=0)
    ):
        raise ModelError(
            f"CustomModel needs at least {_MIN_NODE_COUNT} equally spaced, increasing `nodes` in {name!r}, "
            "such as np.linspace(-6, 6, 48)."
        )
    return Grid(float(nodes[0]), float(nodes[-1]), len(nodes))


def _find_first_equal_columns(matrix: np.ndarray) -> np.ndarray:
    codes = pd.MultiIndex.from_arrays(np.nan_to_num(matrix)).factorize()[0]
    return find_first_rows(codes)[codes]
