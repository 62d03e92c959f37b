"""The conversion of a user's trace of `Model.pymc` to the groups of `Fit.idata`."""

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import vectorize_graph

from bayesirt._backend import compile_graph
from bayesirt.core import SpecifiedModel
from bayesirt.core.labelled_draws import align_labels
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation.corrections import Corrections
from bayesirt.estimation.estimators import find_posterior_mode
from bayesirt.estimation.objective import Objective
from bayesirt.estimation.pymc_model import get_pymc_model
from bayesirt.estimation.user_trace import convert_user_trace
from bayesirt.parameters import Values

_STEP, _TOLERANCE, _MAX_ITERATIONS = 1e-5, 1e-6, 200


def convert_trace(model: SpecifiedModel, idata: xr.DataTree) -> xr.DataTree:
    """Add the fixed values to a trace, resolve its symmetries, and correct it as `Model.fit` would."""
    if model.has_user_graph:
        return convert_user_trace(model, idata)
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise ModelError(
            "`idata` must be a DataTree with a posterior, as pm.sample(model=model.pymc) returns it."
        )
    mode, trace = find_posterior_mode(model), idata["posterior"].to_dataset()
    labels = {
        name: variable.labels for name, variable in model.posterior_variables.items() if variable.is_free
    }
    indexes = {name: trace.indexes.get(labels[name].name, ()) for name in labels}
    if invalid := [name for name in labels if name not in trace or set(indexes[name]) != set(labels[name])]:
        raise ModelError(
            f"The trace lacks {format_labels(invalid)}, or has other labels. Was it sampled from this "
            "model's .pymc?"
        )

    def resolve_symmetry(draws: Values) -> Values:
        shape = trace.sizes["chain"], trace.sizes["draw"]
        constants = {name: np.broadcast_to(v, (*shape, len(v))) for name, v in mode.values.items()}
        resolved = model.resolve_symmetry({**constants, **draws}, mode.values)
        return {name: resolved[name] for name in draws}

    def build_posterior(draws: Values) -> xr.Dataset:
        return model.to_dataset(draws).assign_coords(trace[["chain", "draw"]].coords)

    groups = {name: child.to_dataset() for name, child in idata.children.items()}
    resolved = resolve_symmetry({name: align_labels(model, name, trace[name]).to_numpy() for name in labels})
    groups["posterior"] = build_posterior(resolved)
    if model.model_data.has_survey or model.measurement.has_uncertain_anchors:
        points = _find_graph_coordinates(model, resolved)
        result = Objective(model, "sampling", mode.quadrature, mode.start).find_mode(points.mean(axis=(0, 1)))
        groups["posterior_raw"] = groups["posterior"]
        groups["posterior"] = build_posterior(
            resolve_symmetry(model.select_varying_variables(Corrections(result).correct_draws(points)))
        )
    groups["constant_data"] = model.to_dataset(
        {name: values for name, values in mode.values.items() if name not in groups["posterior"]}
    )
    attributes = {"method": "pymc", **mode.quadrature.to_attributes()}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes), **groups})


def _find_graph_coordinates(model: SpecifiedModel, draws: Values) -> np.ndarray:
    """Return the points of the fitted graph at which it reports `draws`, by chain, draw and coordinate.

    The coordinates of `Model.pymc` are nearly linear in those, so a chord iteration inverts the map.
    """
    pymc_model, mode = get_pymc_model(model), find_posterior_mode(model)
    variables, graph = pymc_model.free_RVs, Objective(model, "map", mode.quadrature, mode.start).graph
    centre = np.concatenate([np.empty(0), *graph.start.values()])
    # The mode of a marginal likelihood has no random effects, and is then the start of the graph.
    centre = mode.mode.point if len(mode.mode.point) == len(centre) else centre
    if not variables:
        return np.empty((*next(iter(draws.values())).shape[:2], 0))
    coordinates = [
        transform.forward(x, *x.owner.inputs) if (transform := pymc_model.rvs_to_transforms[x]) else x
        for x in variables
    ]
    batches = {x: pt.tensor(shape=(None, *x.type.shape)) for x in variables}
    function = compile_graph([*batches.values()], vectorize_graph(coordinates, batches))

    def unconstrain(values: Values) -> np.ndarray:
        return np.hstack(function(*(values[x.name].reshape(-1, x.type.shape[0]) for x in variables)))

    def compute_coordinates(points: np.ndarray) -> np.ndarray:
        return unconstrain(graph.evaluate_outputs(points))

    origin, target = compute_coordinates(centre[None]), unconstrain(draws)
    inverse = np.linalg.pinv((compute_coordinates(centre + _STEP * np.eye(len(centre))) - origin) / _STEP)
    points, residuals, damping = np.tile(centre, (len(target), 1)), target - origin, np.ones(len(target))
    for _ in range(_MAX_ITERATIONS):
        norms = np.linalg.norm(residuals, axis=1)
        if not len(rows := np.flatnonzero(norms > _TOLERANCE)):
            break
        proposals = points[rows] + damping[rows, None] * residuals[rows] @ inverse
        new_residuals = target[rows] - compute_coordinates(proposals)
        is_better = np.linalg.norm(new_residuals, axis=1) < norms[rows]
        points[rows[is_better]], residuals[rows[is_better]] = proposals[is_better], new_residuals[is_better]
        damping[rows] = np.minimum(damping[rows] * np.where(is_better, 1.5, 0.4), 1)
    return points.reshape(*draws[variables[0].name].shape[:2], -1)
