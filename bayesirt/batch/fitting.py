"""Fitting many models in parallel."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from bayesirt.aliases import DaskClient, Label, Seed
from bayesirt.batch.cache import (
    OutputDirectory,
    attach_model_data,
    compute_fingerprint,
    load_result,
    prepare_output_directory,
    save_result,
)
from bayesirt.batch.keys import build_cache_path, derive_seed, get_root_entropy
from bayesirt.batch.tasks import report_results, run_tasks
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.estimation.methods import validate_method
from bayesirt.inference import SamplerOptions
from bayesirt.models.base import Model
from bayesirt.parallel import get_core_count
from bayesirt.results import Fit


class Fits(Mapping[Any, Fit]):
    """Fits by name. `failures` has the exception of each model that failed."""

    def __init__(self, fits: Mapping[Any, Fit], failures: Mapping[Any, BaseException]) -> None:
        self._fits, self.failures = dict(fits), dict(failures)

    def __getitem__(self, name: Label) -> Fit:
        if name in self.failures:
            raise KeyError(f"The fit of {name!r} failed: {self.failures[name]!r}") from self.failures[name]
        return self._fits[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        failed = f"; failed: {format_labels(self.failures)}" if self.failures else ""
        return f"<Fits: {format_labels(self, 20) or 'none'}{failed}>"


def fit_many(
    models: Mapping[Any, Model],
    method: str = "nuts",
    *,
    seed: Seed = None,
    executor: Executor | DaskClient | None = None,
    folder: OutputDirectory = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> Fits:
    """Fit several models in parallel.

    Parameters
    ----------
    models : mapping
        From a name to a model that has not been fitted.
    method : {"nuts", "advi", "map", "ml"}
        The estimation method, as in `IRT.fit`.
    seed : int or Generator, optional
        Each fit's seed is derived from `seed` and its name, independently of the order and the executor.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Where the fits run. By default, on as many threads as the cores allow. On an executor each fit takes
        one core, unless ``cores`` is set.
    folder : path, optional
        Each fit is saved in this directory on completion, and is loaded by any later call with the same
        data, model, method, seed and options. Without a `seed`, a generated seed is stored there.
    **sampler_options
        As in `IRT.fit`.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    mapping from names to Fit
        In the order given. Models that failed are omitted, and their exceptions are in ``.failures``.

    Warns
    -----
    FitWarning
        For each warning of each fit, under the model's name, and for the models that failed.

    See Also
    --------
    IRT.fit : Fit one model.
    compare : Compare the fits.

    Examples
    --------
    >>> data = birt.datasets.load("lsat")
    >>> fits = birt.fit_many({family: birt.IRT(data, family) for family in ["Rasch", "2PL"]}, "ml", seed=1)
    >>> {family: round(float(fit.criteria()["aic"]), 1) for family, fit in fits.items()}
    {'Rasch': 5341.8, '2PL': 5337.6}
    """
    if not isinstance(models, Mapping):
        raise ModelError(f"`models` must be a mapping such as {{name: model}}, not {type(models).__name__}.")
    if invalid_names := [name for name, model in models.items() if not callable(getattr(model, "fit", None))]:
        raise ModelError(
            f"{format_labels(invalid_names)} must be models, such as birt.IRT(data), not yet fitted."
        )
    method = validate_method(method)
    thread_count, folder = choose_thread_count(method, sampler_options), prepare_output_directory(folder)
    entropy = get_root_entropy(seed, folder)
    options = sampler_options | {"progressbar": False}

    paths: dict[Any, Path] = {}
    if folder is not None:
        settings = [
            method,
            entropy,
            {name: value for name, value in sampler_options.items() if name != "cores"},
        ]
        paths = {
            name: build_cache_path(folder, name, [compute_fingerprint(model), settings], ".nc")
            for name, model in models.items()
        }
    results = {
        name: cached_result
        for name, path in paths.items()
        if (cached_result := load_result(path, models[name]))
    }
    tasks = {
        name: partial(model.fit, method, seed=derive_seed(entropy, name), **options)
        for name, model in models.items()
        if name not in results
    }
    with closing(run_tasks(tasks, executor, thread_count, "Fitting", progressbar)) as completed:
        for name, result in completed:
            if result.error is None:
                result = result._replace(value=attach_model_data(models[name], result.value))
            results[name] = save_result(result, paths[name]) if paths and result.error is None else result
    return Fits(*report_results({name: results[name] for name in models}))


def choose_thread_count(method: str, sampler_options: Mapping[str, Any]) -> int:
    """Validate `sampler_options`, and return how many fits the cores can run at once."""
    options, core_count = _validate_options(sampler_options), get_core_count()
    return max(1, core_count // (options.cores or options.chains)) if method == "nuts" else core_count


def _validate_options(options: Mapping[str, Any]) -> SamplerOptions:
    valid_names = [field.name for field in fields(SamplerOptions)]
    for name in options:
        if name not in valid_names:
            raise ModelError(
                f"Unknown option {name!r}. {suggest_name(name, [*valid_names, 'executor', 'folder'])}"
            )
    return SamplerOptions(**{name: value for name, value in options.items() if value is not None})
