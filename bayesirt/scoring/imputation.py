"""Plausible values: draws of each person's ability, each under another draw of the model."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.data import Responses
from bayesirt.labels import convert_to_list
from bayesirt.parallel import limit_blas_threads
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.by_dimension import is_multidimensional
from bayesirt.scoring.chains import generate_abilities
from bayesirt.scoring.conditioning import Conditioning, Draw
from bayesirt.scoring.joint_chains import generate_fitted_abilities, generate_joint_abilities
from bayesirt.scoring.joint_scores import get_factor_distribution
from bayesirt.survey.conditioning_checks import DRAW_COORDINATE, RESIDUAL_COORDINATES
from bayesirt.validation import validate_request_size

type DrawGenerator = Callable[[Fit, Conditioning, Iterable[Values], np.random.Generator], Iterator[Draw]]


def plausible_values(
    fit: Fit,
    n: int = 10,
    condition_on: ColumnSelector = (),
    *,
    data: Responses | None = None,
    seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Draw plausible values: multiple imputations of each person's ability, for use with `estimate`.

    Unlike point estimates, they give consistent estimates of a population's SD, percentiles and group
    differences. They are not scores for individuals.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    n : int
        The number of plausible values for each person.
    condition_on : name, list of names or glob
        Person columns that later analyses will use, beyond the model's own groups and predictors. There may
        be hundreds, of numbers or text, with missing values. List the most important ones first.
    data : Responses, optional
        New persons, on some or all of the fit's items.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataArray
        With the dims (``person``, ``pv``), on the scale of the item estimates. Its ``attrs`` and coordinates
        record the conditioning model, so that `estimate` can reject an analysis by a variable that was not
        conditioned on. Several abilities are drawn jointly, along a last dim ``dimension``.

    See Also
    --------
    estimate : Population statistics from the values.
    export_plausible_values : Write them to a file.
    abilities : Scores for individuals.

    Notes
    -----
    The items are fixed at one draw for each value, and a Gibbs sampler fits the distribution of ability
    given the columns, the sampling weights and the survey's clusters. Its mean and spread are regressions
    with learned shrinkage, and its shape is estimated. For new persons, the prior of that distribution is
    centred on the fit's population. A large group with nothing to condition on needs no Gibbs sampler: its
    distribution is drawn from the marginal likelihood.

    References
    ----------
    Mislevy, R. J. (1991). Randomization-based inference about latent variables from complex samples.
    *Psychometrika*, 56, 177-196.

    Rubin, D. B. (1987). *Multiple imputation for nonresponse in surveys*. Wiley.

    Examples
    --------
    >>> data = birt.datasets.load("pisa_math")
    >>> fit = birt.IRT(data, "Rasch").fit("ml", seed=1)
    >>> values = birt.plausible_values(fit, 5, condition_on="female", seed=1)
    >>> dict(values.sizes)
    {'person': 565, 'pv': 5}
    >>> birt.estimate(data, values, "mean", by="female")[["estimate", "se"]].round(1)
            estimate   se
    female
    0            0.1  0.1
    1           -0.1  0.1
    """
    generate = generate_joint_abilities if is_multidimensional(fit) else generate_abilities
    return impute_latent_values(fit, n, condition_on, data, seed, progressbar, generate)


def impute_latent_values(
    fit: Fit,
    n: int,
    condition_on: ColumnSelector,
    data: Responses | None,
    seed: Seed,
    progressbar: bool,
    generate: DrawGenerator,
) -> xr.DataArray:
    """Return `n` draws from `generate`, with the record of their conditioning that `estimate` checks."""
    model_data, distribution = validate_fit(fit).get_model_data(data), fit.model.distribution
    requested = model_data.data.columns(convert_to_list(() if condition_on is None else condition_on))
    grouping_columns = list(dict.fromkeys([*distribution.group_columns, *distribution.cluster_columns]))
    predictors = [*distribution.predictor_columns, *fit.model.measurement.item_map.get_person_columns()]
    columns = list(dict.fromkeys([*grouping_columns, *predictors, *requested]))
    conditioning = Conditioning(
        model_data,
        distribution.group_columns,
        _list_cluster_factors(fit),
        columns[len(grouping_columns) :],
        is_new=model_data is not fit.model.model_data,
    )
    rng, person_count, design = np.random.default_rng(seed), model_data.data.n_persons, model_data.data.design
    dimensions = _get_dimension_coordinates(fit)
    values = _allocate_values(n, person_count, dimensions)
    residuals, is_tested = np.zeros((2, *values.shape[1:])), model_data.response_counts > 0
    with limit_blas_threads():
        for index, draw in enumerate(
            generate(fit, conditioning, _select_draws(fit, n, rng, progressbar), rng)
        ):
            values[index] = draw.values
            residuals[0] += draw.residual
            residuals[1] += draw.residual**2 - 1
    residuals[:, ~is_tested] = 0
    residuals /= np.sqrt(np.sum(residuals**2, axis=1, keepdims=True) / max(int(is_tested.sum()), 1)) + 1e-12
    attrs = {
        "source": "plausible_values",
        "conditioned_on": json.dumps(
            [name if isinstance(name, int | float) else str(name) for name in columns]
        ),
        "cluster_columns": json.dumps(_get_cluster_columns(model_data.data)),
        "n_persons": person_count,
        "clustered": int(design is not None and design.clustered),
        "weighted": int(design is not None and design.weighted),
    }
    coords = {"person": model_data.data.person_ids, "pv": np.arange(1, n + 1)} | dimensions
    dims = tuple(coords)
    if dimensions:
        coords[DRAW_COORDINATE] = "dimension", np.full(values.shape[-1], zlib.crc32(values.data))
    for name, row in zip(RESIDUAL_COORDINATES, residuals, strict=True):
        coords[name] = ("person", *dimensions), row
    return xr.DataArray(values.swapaxes(0, 1), coords, dims, "ability", attrs)


def ability_draws(
    fit: Fit, n: int = 200, *, data: Responses | None = None, seed: Seed = None, progressbar: bool = True
) -> xr.DataArray:
    """Draw each person's ability from its posterior under the fitted model, for ArviZ.

    The draws are those that a sampler with a parameter for each person would give. For `estimate`, use
    `plausible_values` instead.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    n : int
        The number of draws.
    data : Responses, optional
        New persons, on some or all of the fit's items. By default, the fitted persons.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    DataArray
        With the dims (``chain``, ``draw``, ``person``), on the ability scale. Several abilities add a last
        dim ``dimension``.

    See Also
    --------
    abilities : Posterior means and SDs.
    plausible_values : Draws for statistics of groups.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> dict(birt.ability_draws(fit, 20, seed=1).sizes)
    {'chain': 1, 'draw': 20, 'person': 1000}
    """
    model_data, rng = validate_fit(fit).get_model_data(data), np.random.default_rng(seed)
    dimensions = _get_dimension_coordinates(fit)
    values = _allocate_values(n, model_data.data.n_persons, dimensions)
    with limit_blas_threads():
        draws = _select_draws(fit, n, rng, progressbar)
        if dimensions:
            rows = generate_fitted_abilities(fit, model_data, draws, rng)
        else:
            posterior = compute_latent_posterior(fit, model_data)
            rows = (posterior.with_draw(draw).draw_abilities(rng) for draw in draws)
        for index, row in enumerate(rows):
            values[index] = row
    coords = {"chain": [0], "draw": np.arange(n), "person": model_data.data.person_ids} | dimensions
    return xr.DataArray(values[None], coords, tuple(coords), "ability")


def _get_dimension_coordinates(fit: Fit) -> dict[str, Any]:
    """Return the labels of the dim "dimension", which a fit with one ability does not have."""
    if not is_multidimensional(fit):
        return {}
    return {"dimension": get_factor_distribution(fit).ability_labels.rename("dimension")}


def _allocate_values(n: int, person_count: int, dimensions: dict[str, Any]) -> np.ndarray:
    shape = person_count, *map(len, dimensions.values())
    return np.empty((validate_request_size("n", n, math.prod(shape)), *shape))


def _list_cluster_factors(fit: Fit) -> list[tuple[Any, ...]]:
    """Return the columns of each factor with random effects on the persons, with the most levels first."""
    terms = [t for t in fit.model.effects.random_terms if t.target in ("mean", "sd") and len(t.levels)]
    return list(dict.fromkeys(tuple(term.columns) for term in sorted(terms, key=lambda t: -len(t.levels))))


def _get_cluster_columns(data: Responses) -> list[str]:
    """Return the survey's cluster and stratum columns, as cluster labels are unique only by stratum."""
    survey = data.survey
    specs = [] if survey is None or survey.cluster is None else [survey.cluster, survey.stratum]
    names = {str(name) for spec in specs if spec is not None for name in convert_to_list(spec)}
    return sorted(names)


def _select_draws(fit: Fit, n: int, rng: np.random.Generator, progressbar: bool) -> Iterable[Values]:
    """Return `n` evenly spaced draws of `fit`, from a random offset."""
    positions = (np.arange(n) + rng.random()) * fit.n_draws / n
    return track_progress(
        [fit.get_draw(int(position)) for position in positions], "Drawing abilities", progressbar
    )
