"""The groups of a DataTree that ArviZ's checks read."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from bayesirt.core import LatentVariableModel
from bayesirt.core.labelled_draws import select_hyperparameters
from bayesirt.core.simulation import draw_persons, draw_scores
from bayesirt.data import Responses
from bayesirt.errors import ModelError, suggest_name
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.results.draws import ModelDraws
from bayesirt.results.response_predictions import predict_each_response
from bayesirt.validation import check_choice, validate_request_size

_GROUPS = ("log_likelihood", "log_prior", "prior", "prior_predictive", "posterior_predictive")
_MAX_DEFAULT_VALUE_COUNT = 25_000_000
# ArviZ stacks the prior and the posterior along a new dimension "group", so such a tree needs another name.
_GROUP_DIMENSIONS = "group", "population"


def sample_prior_predictive(
    model: LatentVariableModel, draws: int | None, rng: np.random.Generator
) -> xr.DataTree:
    draw_count = _choose_draw_count(draws, 500, model.data.n_responses)
    prior = model.draw_prior((1, draw_count), rng)
    prior_draws = [{name: values[0, index] for name, values in prior.items()} for index in range(draw_count)]
    groups = {
        "prior": model.to_dataset(model.select_varying_variables(prior)),
        "prior_predictive": _predict_responses(model, prior_draws, 1, rng, False),
    }
    return xr.DataTree.from_dict(groups | {"observed_data": _build_observed_data(model.data)})


def add_groups(
    fit: ModelDraws,
    names: Sequence[str],
    unit: str,
    draws: int | None,
    rng: np.random.Generator,
    progressbar: bool,
) -> xr.DataTree:
    """Implement `Fit.idata_with`."""
    check_choice("unit", unit, ("person", "response"))
    for name in names:
        if name not in _GROUPS:
            raise ModelError(f"Unknown group {name!r}. {suggest_name(name, _GROUPS)}")
    model, data, raw = fit.model, fit.data, "log_likelihood" in names
    has_predictions = any(name.endswith("predictive") for name in names)
    if raw or has_predictions:
        fit.get_model_data(None)
    is_by_response = unit == "response" and (raw or "posterior_predictive" in names)
    values_per_draw = data.n_responses if has_predictions or is_by_response else data.n_persons if raw else 1
    draw_count = min(_choose_draw_count(draws, 1000, values_per_draw), fit.n_draws)
    chain_count = fit.idata["posterior"].sizes.get("chain", 1)
    chain_length, thinned_length = fit.n_draws // chain_count, max(draw_count // chain_count, 1)
    chain_indices = np.arange(thinned_length) * chain_length // thinned_length
    indices = (np.arange(chain_count)[:, None] * chain_length + chain_indices).ravel()
    thinned_draws = [fit.get_draw(index, raw) for index in indices]

    groups = {name: child.to_dataset() for name, child in fit.idata.children.items()}
    if "posterior_raw" in groups and raw:
        groups["posterior"] = groups.pop("posterior_raw")
    groups = {
        name: group.isel(draw=chain_indices).assign_coords(draw=np.arange(thinned_length))
        if group.sizes.get("draw") == chain_length
        else group
        for name, group in groups.items()
    }
    if is_by_response:
        arrays = predict_each_response(fit, thinned_draws, rng, progressbar)
        groups["observed_data"] = observed = _build_observed_data(data)
        for name, array in zip(("log_likelihood", "posterior_predictive"), arrays, strict=True):
            if name in names:
                groups[name] = _stack_draws(array, chain_count, "response").assign_coords(observed.coords)
    elif raw:
        has_responses = model.model_data.response_counts > 0
        pattern = model.model_data.plan.pattern[has_responses]
        loglik = [
            model.compute_pattern_loglik(draw, fit.quadrature)[pattern]
            for draw in track_progress(thinned_draws, "Log-likelihood", progressbar)
        ]
        groups["log_likelihood"] = _stack_draws(loglik, chain_count, "person").assign_coords(
            person=data.person_ids[has_responses]
        )
    if "log_prior" in names:
        values = {
            name: fit.get_values(name, raw)[indices].reshape(chain_count, thinned_length, -1)
            for name in fit.get_names()
        }
        source = "posterior_raw" if raw and "posterior_raw" in fit.idata else "posterior"
        for name, variable in select_hyperparameters(model, fit.idata, source).items():
            values[name] = variable.to_numpy().reshape(fit.n_draws, -1)[indices]
            values[name] = values[name].reshape(chain_count, thinned_length, -1)
        groups["log_prior"] = model.to_dataset(model.compute_log_priors(values))
    if "prior_predictive" in names:
        prior_groups = sample_prior_predictive(model, draw_count, rng).children
        groups |= {name: group.to_dataset() for name, group in prior_groups.items()}
    elif "prior" in names:
        groups["prior"] = model.to_dataset(
            model.select_varying_variables(model.draw_prior((1, draw_count), rng))
        )
    if "posterior_predictive" in names and not is_by_response:
        groups["posterior_predictive"] = _predict_responses(
            model, thinned_draws, chain_count, rng, progressbar
        )
        groups["observed_data"] = _build_observed_data(data)
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=fit.idata.attrs), **groups})
    return _rename_dimension(tree, *_GROUP_DIMENSIONS) if "prior" in tree else tree


def restore_group_dimension(idata: xr.DataTree) -> xr.DataTree:
    """Undo the renaming in a tree from `add_groups`."""
    return _rename_dimension(idata, *reversed(_GROUP_DIMENSIONS)) if "prior" in idata else idata


def _rename_dimension(tree: xr.DataTree, old_name: str, new_name: str) -> xr.DataTree:
    """Rename a dimension in all groups, unless a user's graph already uses `new_name`."""
    if any(new_name in node.variables or new_name in node.dims for node in tree.subtree):
        return tree
    return tree.map_over_datasets(
        lambda group: group.rename({old_name: new_name}) if old_name in group.dims else group
    )


def _choose_draw_count(requested: int | None, default: int, values_per_draw: int) -> int:
    if requested is None:
        return max(min(default, _MAX_DEFAULT_VALUE_COUNT // max(values_per_draw, 1)), 20)
    return validate_request_size("draws", requested, values_per_draw)


def _predict_responses(
    model: LatentVariableModel,
    draws: Sequence[Values],
    chain_count: int,
    rng: np.random.Generator,
    progressbar: bool,
) -> xr.Dataset:
    scores = [
        draw_scores(model, draw, draw_persons(model, draw, rng), rng)
        for draw in track_progress(draws, "Simulating responses", progressbar)
    ]
    return _stack_draws(scores, chain_count, "response").assign_coords(
        _build_observed_data(model.data).coords
    )


def _stack_draws(rows: Sequence[np.ndarray] | np.ndarray, chain_count: int, dimension: str) -> xr.Dataset:
    values = np.reshape(rows, (chain_count, len(rows) // chain_count, -1))
    coords = {"chain": np.arange(chain_count), "draw": np.arange(values.shape[1])}
    return xr.Dataset({"responses": (("chain", "draw", dimension), values)}, coords)


def _build_observed_data(data: Responses) -> xr.Dataset:
    cells = data.cells
    coords = {
        "response": np.arange(data.n_responses),
        "person": ("response", data.person_ids.to_numpy()[cells.person]),
        "item": ("response", data.item_ids.to_numpy()[cells.item]),
    }
    return xr.Dataset({"responses": ("response", np.array(cells.score))}, coords)
