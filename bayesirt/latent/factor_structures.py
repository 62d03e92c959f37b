"""The covariance structures of several abilities, and the labels and fixed values of their parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.labels import join_labels, normalize_labels
from bayesirt.latent.person_design import PersonDesign
from bayesirt.parameters import PARAMETER_SPECS, Prior
from bayesirt.parameters.correlations import CORRELATION
from bayesirt.parameters.settings import broadcast_to_labels

#: The labels of the general factor, and of the whole test in "general_share".
GENERAL, WHOLE_TEST = "general", "all"

FACTOR_SPECS = {
    "mean": PARAMETER_SPECS["mean"],
    # The gradient is degenerate at an SD of 0.
    "sd": replace(
        PARAMETER_SPECS["sd"], prior=Prior("Gamma", alpha=2, beta=1.5), optimizer_bounds=(0.01, 20)
    ),
    "correlation": CORRELATION,
    # Loadings of 0 are a saddle point.
    "loading": replace(CORRELATION, start=0.85),
}


class Structure(NamedTuple):
    parameter_names: tuple[str, ...]
    #: 1 if the items load on a general factor directly, which then precedes the dimensions. Otherwise 0.
    general_count: int
    #: The parameter with an item's slopes after its first, or None if those equal the first.
    further_slopes: str | None
    description: str


STRUCTURES = {
    "correlated": Structure(
        ("mean", "sd", "correlation"), 0, "cross_slope", "with correlations between the dimensions"
    ),
    "nested": Structure(
        ("mean", "sd", "correlation"),
        1,
        "specific_slope",
        "with correlations between the dimensions, but none with the general factor",
    ),
    "bifactor": Structure(("mean", "sd"), 1, "specific_slope", "all independent"),
    "testlet": Structure(("mean", "sd"), 1, None, "all independent"),
    "higher-order": Structure(
        ("mean", "sd", "loading"),
        0,
        "cross_slope",
        "with each correlation the product of two loadings on a general factor",
    ),
}


class GroupedLabels(NamedTuple):
    """The `entries` of a parameter, such as dimensions or pairs, for each group of `design`."""

    design: PersonDesign
    entries: pd.Index
    #: The dimension of the variable in a model without groups.
    name: str

    @property
    def index(self) -> pd.Index:
        """The index of the parameter's tables."""
        if not self.design.columns:
            return self.entries
        groups = self.design.labels.to_frame(index=False)
        return pd.MultiIndex.from_frame(groups.merge(self.entries.to_frame(index=False), "cross"))

    @property
    def labels(self) -> pd.Index:
        name = f"group_{self.name}" if self.design.columns else self.name
        return join_labels(self.index.to_frame(index=False)).rename(name)

    def read_fixed_values(self, name: str, spec: object, defaults: np.ndarray | float) -> np.ndarray:
        """A mapping's keys are labels, entries (pairs in either order), groups, or (group, entry)."""
        labels, index = self.labels, self.index
        if isinstance(spec, Mapping):
            selections: dict[Any, list[Any]] = {}
            for label, key in zip(labels, index, strict=True):
                levels = key if index.nlevels > 1 else (key,)
                group, entry = levels[: -self.entries.nlevels], levels[-self.entries.nlevels :]
                keys = (
                    [*group, *entry]
                    if len(entry) == 1
                    else [*group, entry, entry[::-1], "/".join(map(str, entry))]
                )
                for alias in {*keys, (*group, *entry), (*group, *entry[::-1])}:
                    selections.setdefault(alias, []).append(label)
            spec = {label: value for key, value in spec.items() for label in selections.get(key, [key])}
        return broadcast_to_labels(name, spec, labels, self.name, np.resize(defaults, len(labels)))


def list_pairs(dimensions: pd.Index) -> pd.MultiIndex:
    """Return the pairs of `dimensions`, in the order of "correlation"."""
    members = [dimensions[indices] for indices in np.triu_indices(len(dimensions), 1)]
    return pd.MultiIndex.from_arrays(members, names=["first", "second"])


def prepend_general_label(dimensions: pd.Index) -> pd.Index:
    return normalize_labels([GENERAL, *dimensions]).rename("dimension")
