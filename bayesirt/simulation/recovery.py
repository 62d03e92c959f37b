"""Parameter recovery and simulation-based calibration."""

from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import DaskClient, ParameterValues, Seed
from bayesirt.batch import choose_thread_count, derive_seed, get_root_entropy, run_tasks
from bayesirt.batch.tasks import TaskResult
from bayesirt.core.labelled_draws import select_hyperparameters
from bayesirt.core.simulation import simulate_data
from bayesirt.errors import ModelError, format_labels, warn
from bayesirt.estimation.methods import validate_method
from bayesirt.intervals import Interval
from bayesirt.models.base import Model
from bayesirt.parameters import Values
from bayesirt.results import Fit
from bayesirt.validation import validate_integer

# Ranks are computed among this many evenly spaced draws, which are then about independent.
_RANK_DRAW_COUNT = 99
# A larger share of replications with a FitWarning is reported by a warning of the study.
_MAX_WARNING_SHARE = 0.1
_INDEX_NAMES = ["parameter", "label"]


def run_recovery_study(
    model: Model,
    parameters: ParameterValues | Fit | None,
    n_replications: int,
    method: str = "nuts",
    *,
    executor: Executor | DaskClient | None = None,
    seed: Seed = None,
    ci_prob: float | None = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> pd.DataFrame:
    """Run a parameter recovery study or simulation-based calibration: simulate and fit a model repeatedly.

    Parameters
    ----------
    model : Model
        Its data give the number of persons, their columns and the missing responses.
    parameters : mapping, DataFrame, Dataset, Fit or None
        The true values, as in ``model.simulate``. Any others are drawn anew in each replication. None draws
        all from the priors, for simulation-based calibration.
    n_replications : int
        The number of data sets to simulate and fit, at least 2.
    method, executor, seed, progressbar, **sampler_options
        As in `fit_many`.
    ci_prob : float, optional
        The probability of the intervals whose coverage is counted.

    Returns
    -------
    DataFrame
        By (``parameter``, ``label``), without fixed values: ``true``; ``bias``, ``rmse`` and ``coverage``,
        each with its Monte Carlo standard error in ``_mcse``; ``mean_sd``, the root mean square of the
        reported SDs; and ``n`` and ``n_intervals``, the replications with an estimate and with an interval.

        With ``parameters=None``, by (``parameter``, ``label``, ``replication``): ``true``, ``estimate`` with
        its uncertainty, and ``rank``, the number of ``attrs["max_rank"]`` draws below the true value.

        ``attrs["failures"]`` and ``attrs["warnings"]`` have the messages by replication.

        Errors are on each parameter's own scale. The coverage should be near `ci_prob`, and the ranks should
        be uniform.

    Warns
    -----
    FitWarning
        If a replication failed, or if more than 10% of them had warnings.

    See Also
    --------
    plot_recovery : Plot the result.
    IRT.simulate : Simulate one data set.
    simulate_responses : Simulate without data.

    References
    ----------
    Morris, T. P., White, I. R., & Crowther, M. J. (2019). Using simulation studies to evaluate statistical
    methods. *Statistics in Medicine*, 38, 2074-2102.

    Talts, S., Betancourt, M., Simpson, D., Vehtari, A., & Gelman, A. (2018). Validating Bayesian inference
    algorithms with simulation-based calibration. arXiv:1804.06788.

    Examples
    --------
    A real study needs hundreds of replications.

    >>> model = birt.IRT(birt.datasets.load("lsat"), "Rasch")
    >>> table = birt.run_recovery_study(model, model.fit("ml", seed=1), 5, "ml", seed=1)
    >>> table.loc["difficulty", ["true", "n"]].round(2)
           true  n
    label
    item1 -1.87  5
    item2 -0.79  5
    item3 -1.46  5
    item4 -0.52  5
    item5 -1.99  5
    """
    if not isinstance(model, Model):
        raise ModelError(f"`model` must be a model such as birt.IRT(data), not {type(model).__name__}.")
    if not model.data.n_responses:
        raise ModelError("`model` has no responses, whose persons and items the replications would copy.")
    count, method = validate_integer("n_replications", n_replications, 2), validate_method(method)
    interval, entropy = Interval.from_probability(ci_prob), get_root_entropy(seed)
    thread_count = choose_thread_count(method, sampler_options)
    replicate = partial(
        _run_replication, model, parameters is None, _list_names(parameters), method, interval
    )
    generators = [np.random.default_rng(derive_seed(entropy, index)) for index in range(count)]
    # The true values are drawn in this thread, because drawing from a user's graph is not thread-safe.
    tasks = {
        index: partial(replicate, sampler_options, *model.draw_parameters(parameters, rng), rng)
        for index, rng in enumerate(generators)
    }
    with closing(run_tasks(tasks, executor, thread_count, "Replicating", progressbar)) as completed:
        results = dict(sorted(completed, key=lambda pair: pair[0]))

    messages = _report_messages(results)
    values = {index: result.value for index, result in results.items() if result.error is None}
    rows = pd.concat({index: table for index, (table, _) in values.items()}, names=["replication"])
    # A fixed value has an SD of 0, and a parameter that an item lacks has no true value.
    is_estimated = (rows["estimate_sd"] != 0) & np.isfinite(rows["true"])
    rows = rows[is_estimated.groupby(_INDEX_NAMES, sort=False).transform("any")]
    if rows.empty:
        raise ModelError("`model` has no free parameters to recover.")
    attrs = {"ci_prob": interval.prob, "ci_kind": interval.kind, "method": method, "n_replications": count}
    if parameters is None:
        order = np.argsort(rows.groupby(_INDEX_NAMES, sort=False).ngroup().to_numpy(), stable=True)
        table = rows.iloc[order].reorder_levels([*_INDEX_NAMES, "replication"])
        attrs["max_rank"] = min(max_rank for _, max_rank in values.values())
    else:
        table = _summarise_errors(rows)
    table.attrs = attrs | messages
    return table


def _run_replication(
    model: Model,
    is_prior_draw: bool,
    given_names: Collection[Any],
    method: str,
    interval: Interval,
    options: Mapping[str, Any],
    generating_model: Model,
    true_values: Values,
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, int]:
    """Return the true value, the estimate and the rank of each parameter, and the largest possible rank."""
    data = simulate_data(generating_model, true_values, rng)
    fit = model.replace(data=data).fit(method, seed=rng, **{**options, "progressbar": False})
    # The fit may have chosen another direction of the scale, or another order of the classes.
    true_values = model.resolve_symmetry(true_values, fit.point)
    hyperparameters = select_hyperparameters(fit.model, fit.idata, "posterior")
    if fit.method == "ml" and not model.has_user_graph:
        hyperparameters = {}
    rank_indices = np.unique(np.linspace(0, fit.n_draws - 1, _RANK_DRAW_COUNT).round().astype(int))
    tables: dict[str, pd.DataFrame] = {}
    for name in filter(true_values.__contains__, [*fit.get_names(), *hyperparameters]):
        stored_name, coords = fit.model.get_stored_variable(name)
        if name not in hyperparameters:
            draws, table = fit.get_values(name), fit.build_table([name], interval.prob)
        elif stored_name not in tables and (is_prior_draw or stored_name in given_names):
            draws = hyperparameters[name].to_numpy().reshape(fit.n_draws, -1)
            table = pd.DataFrame(interval.summarise_draws(name, draws))
        else:
            continue
        labels = [x[0] if len(x) == 1 else "/".join(map(str, x)) or "all" for x in product(*coords.values())]
        table = table.set_axis([f"estimate{suffix}" for suffix in ("", "_sd", "_lower", "_upper")], axis=1)
        table.insert(0, "true", true_values[name])
        table["rank"] = (draws[rank_indices] < true_values[name]).sum(axis=0)
        tables[stored_name] = table.set_axis(pd.Index(labels, dtype=object, tupleize_cols=False))
    return pd.concat(tables, names=_INDEX_NAMES), len(rank_indices)


def _list_names(parameters: object) -> Collection[Any]:
    """Return the variables that `parameters` sets. Other hyperparameters did not generate the true values."""
    if isinstance(parameters, xr.Dataset | xr.DataTree):
        return list(parameters.data_vars)
    return list(parameters) if isinstance(parameters, Mapping) else ()


def _report_messages(results: Mapping[int, TaskResult]) -> dict[str, dict[int, Any]]:
    """Return the failures and the warnings by replication. Raise if all replications failed."""
    errors = {index: result.error for index, result in results.items() if result.error is not None}
    failures = {index: f"{type(error).__name__}: {error}" for index, error in errors.items()}
    warnings = {index: list(result.warnings) for index, result in results.items() if result.warnings}
    if len(failures) == len(results):
        raise ModelError(f"All {len(results)} replications failed, the first by {failures[0]}") from errors[0]
    if failures:
        warn(
            f"{len(failures)} of {len(results)} replications failed ({format_labels(failures)}), so the "
            f'results omit them; see attrs["failures"]. The first is {next(iter(failures.values()))}'
        )
    if len(warnings) > _MAX_WARNING_SHARE * len(results):
        warn(
            f"{len(warnings)} of {len(results)} replications had warnings, and are included; see "
            f'attrs["warnings"]. The first is: {next(iter(warnings.values()))[0]}'
        )
    return {"failures": failures, "warnings": warnings}


def _summarise_errors(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the performance over the replications, with its Monte Carlo standard errors."""
    true, error = rows["true"], rows["estimate"] - rows["true"]
    lower, upper, error = rows["estimate_lower"], rows["estimate_upper"], error.where(np.isfinite(error))
    terms = {
        "true": true,
        "error": error,
        "square": error**2,
        "is_covered": true.between(lower, upper).astype(float).where(lower.notna() & upper.notna()),
        "variance": rows["estimate_sd"] ** 2,
    }
    groups = pd.DataFrame(terms).groupby(_INDEX_NAMES, sort=False)
    mean, mcse, count = groups.mean(), groups.sem(), groups.count()
    rmse = np.sqrt(mean["square"])
    # The binomial error at a coverage of 0 or 1 would be 0, so two successes and two failures are added.
    coverage = (mean["is_covered"] * count["is_covered"] + 2) / (count["is_covered"] + 4)
    return pd.DataFrame(
        {
            "true": mean["true"],
            "bias": mean["error"],
            "bias_mcse": mcse["error"],
            "rmse": rmse,
            "rmse_mcse": mcse["square"] / (2 * rmse),
            "mean_sd": np.sqrt(mean["variance"]),
            "coverage": mean["is_covered"],
            "coverage_mcse": np.sqrt(coverage * (1 - coverage) / (count["is_covered"] + 4)),
            "n": count["error"],
            "n_intervals": count["is_covered"],
        }
    )
