"""The conversion of a trace of a user's PyMC model to the groups of `Fit.idata`."""

import numpy as np
import xarray as xr

from bayesirt.core import LatentVariableModel
from bayesirt.core.labelled_draws import align_labels
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation.corrections import Corrections
from bayesirt.estimation.estimators import find_optimum
from bayesirt.inference.user_graph import USER_PREFIX
from bayesirt.parameters import StartingPoint


def convert_user_trace(model: LatentVariableModel, idata: xr.DataTree) -> xr.DataTree:
    """Add the reported variables to a trace, and correct it for a survey as `Model.fit` would."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise ModelError("`idata` must be a DataTree with a posterior, as pm.sample returns it.")
    graph, trace = model.get_user_graph(), idata["posterior"].to_dataset()
    if missing := [name for name in graph.slices if name not in trace]:
        raise ModelError(
            f"These draws are another model's, or incomplete: they lack {format_labels(missing)}."
        )
    values = {
        name: align_labels(model, USER_PREFIX + name, trace[name]).to_numpy()
        for name in graph.variables
        if name in trace
    }
    output_graph = model.build_graph(None, StartingPoint(), with_priors=False)
    draws = output_graph.evaluate_outputs(graph.compute_coordinates(values, None))
    for name, array in values.items():
        if not np.allclose(array, draws[USER_PREFIX + name], rtol=1e-5, atol=1e-6, equal_nan=True):
            raise ModelError(
                f"These draws are another model's, or predate a pm.set_data: {name!r} has values that this "
                "model does not give."
            )
    groups = {name: child.to_dataset() for name, child in idata.children.items()}
    quadrature, varying = model.quadrature, model.select_varying_variables(draws)
    estimates = {name: array.mean(axis=(0, 1)) for name, array in draws.items()}
    if not model.is_quadrature_fixed:
        quadrature = quadrature.refine_nodes(model.build_integrand(estimates))
    groups["posterior"] = model.to_dataset(varying).assign_coords(trace[["chain", "draw"]].coords)
    if model.model_data.has_survey:
        result = find_optimum(model, "sampling")
        corrected = Corrections(result).correct_draws(
            graph.compute_coordinates(values, result.start.prior_sites)
        )
        groups["posterior_raw"] = groups["posterior"]
        groups["posterior"] = model.to_dataset({name: corrected[name] for name in varying}).assign_coords(
            trace[["chain", "draw"]].coords
        )
    groups["constant_data"] = model.to_dataset({n: v[0, 0] for n, v in draws.items() if n not in varying})
    attributes = {"method": "pymc", **quadrature.to_attributes()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **groups})
