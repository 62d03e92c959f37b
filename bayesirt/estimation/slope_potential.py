"""The part of Laplace's determinant by which random difficulties depend on the size of the slopes.

The information on a difficulty is proportional to the squared slope, but a `GaussianSite` is constant. The
joint mode would therefore raise all slopes and shrink the difficulties, without limit if the items outnumber
the persons. This potential serves only the mode, and is not part of the posterior.
"""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesirt.core import LatentVariableModel
from bayesirt.inference import ModelGraph
from bayesirt.parameters import Tensors
from bayesirt.parameters.effects import SD_OUTPUT
from bayesirt.parameters.graph import MODE_SWITCH, GraphContext


def add_slope_potential(graph: ModelGraph, model: LatentVariableModel, site_slopes: np.ndarray) -> ModelGraph:
    """Return `graph`, with the potential if it applies. The graph's sites were measured at `site_slopes`."""
    effects = model.effects.random_effects
    is_on_intercept = np.array([term.target == "intercept" for term in effects.terms])
    items = np.flatnonzero(
        model.measurement.virtual_items.item_effects.difficulty_mask * np.nan_to_num(site_slopes)
    )
    if not (is_on_intercept.any() and len(items) and model.variables["slope"].is_free):
        return graph

    def build_model(inputs: Tensors) -> pm.Model:
        context = GraphContext(inputs, with_priors=True)
        levels, sites = context.get_inputs("random_effects"), context.get_inputs("site_slopes")
        with graph.build(inputs) as pymc_model:
            variance = (sites["is_on_intercept"] * pymc_model[SD_OUTPUT] ** 2)[levels["term_index"]]
            ratio = pt.sqr(pymc_model["slope"][sites["items"]]).sum() / sites["square_sum"]
            precision = variance * levels["information"]
            changes = pt.log1p(ratio * precision) - pt.log1p(precision)
            pm.Potential("slope_determinant", -inputs[MODE_SWITCH] * pt.sum(levels["weight"] * changes) / 2)
        return pymc_model

    data = {
        "site_slopes.is_on_intercept": is_on_intercept * 1.0,
        "site_slopes.items": items,
        "site_slopes.square_sum": np.array(np.sum(site_slopes[items] ** 2)),
        MODE_SWITCH: np.array(0.0),
    }
    return replace(graph.with_data(data), cache_key=(graph.cache_key, __name__), build=build_model)


def has_slope_potential(graph: ModelGraph) -> bool:
    return "site_slopes.items" in graph.data
