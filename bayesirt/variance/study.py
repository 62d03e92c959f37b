"""One crossed model for each country and domain."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesirt.aliases import ColumnSelector, DaskClient, Seed
from bayesirt.batch import OutputDirectory, fit_many, get_root_entropy, prepare_output_directory
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, warn
from bayesirt.latent.model_data import validate_responses
from bayesirt.models.crossed import Crossed
from bayesirt.models.crossed_checks import check_scores
from bayesirt.variance.summaries import DEFAULT_LABEL, VarianceStudy

_MODEL_OPTION_NAMES = ("predictors", "item_predictors", "priors", "fixed", "grid")


def variance_study(
    data: Responses | Mapping[Any, Responses],
    by: ColumnSelector = "country",
    school: ColumnSelector | None = "school",
    *,
    partial: str | None = None,
    method: str = "nuts",
    seed: Seed = None,
    executor: Executor | DaskClient | None = None,
    folder: OutputDirectory = None,
    progressbar: bool = True,
    **options: Any,
) -> VarianceStudy:
    """Fit `Crossed` to each country in each domain, as Marcq & Braeken (2022) do.

    As in the paper, a declared survey is not used. For weighted estimates, pass fits to `VarianceStudy`.

    Parameters
    ----------
    data : Responses, or a mapping from domains to Responses
        The responses of all countries, in one domain or in several.
    by : name or list of names
        The person columns that give the country.
    school : name, list of names, or None
        As for `Crossed`. Labels may repeat across countries.
    partial : {"wrong", "right", "drop"}, optional
        How to recode partial credit, which must be stated if there is any. The paper's is "wrong".
    method, seed, executor, folder, progressbar
        As for `fit_many`.
    **options
        ``predictors``, ``item_predictors``, ``priors``, ``fixed`` and ``grid`` go to `Crossed`, and the rest
        to the sampler.

    Returns
    -------
    VarianceStudy
        A country whose model cannot be built or fitted is excluded with a warning, and is in ``.failures``.

    See Also
    --------
    VarianceStudy : The result.
    Crossed : The model.
    plot_variance_components : Plot the shares by country.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> pisa = birt.datasets.load("pisa")
    >>> data = pisa.select(persons=pisa.persons["country"].isin(["AUT", "FIN"]))
    >>> study = birt.variance_study(data, method="ml", seed=1)
    >>> study.components().xs("school", level="source")[["share"]].round(2)
                    share
    country domain
    AUT     all      0.15
    FIN     all      0.01
    """
    model_options = {name: options.pop(name) for name in _MODEL_OPTION_NAMES if name in options}
    seed = get_root_entropy(seed, prepare_output_directory(folder))
    options |= {"method": method, "executor": executor, "folder": folder, "progressbar": progressbar}
    return StudyConfig(
        validate_domains(data), by, partial, seed, {"school": school, **model_options}, options
    ).fit_study()


def validate_domains(data: Responses | Mapping[Any, Responses]) -> dict[Any, Responses]:
    domains = data if isinstance(data, Mapping) else {DEFAULT_LABEL: data}
    if not domains:
        raise DataError('`data` contains no domain. Pass Responses, or a mapping such as {"reading": data}.')
    return {domain: validate_responses(responses) for domain, responses in domains.items()}


@dataclass(frozen=True, eq=False)
class StudyConfig:
    """The inputs of a study. `item_subsets` optionally restricts the items of each (country, domain)."""

    domains: Mapping[Any, Responses]
    by: Any
    partial: Any
    seed: int
    model_options: Mapping[str, Any]
    fit_options: Mapping[str, Any]
    item_subsets: Mapping[tuple[Any, Any], Any] | None = None

    def fit_study(self) -> VarianceStudy:
        models, model_errors = {}, {}
        for key, subset in self._split_responses().items():
            try:
                models[key] = Crossed(subset, **self.model_options)
            except (DataError, ModelError) as error:
                model_errors[key] = error
        if not models:
            raise next(iter(model_errors.values()))
        for key, cause in model_errors.items():
            warn(f"{key} is excluded; see `.failures`. {cause}")
        fits = fit_many(models, seed=self.seed, **self.fit_options)
        if not fits:
            raise next(iter(fits.failures.values()))
        study = VarianceStudy(fits, seed=self.seed)
        study.config, study.failures = self, model_errors | fits.failures
        return study

    def recode_domains(self) -> dict[Any, Responses]:
        """Recode partial credit, and drop the survey, as the paper's model is unweighted."""
        domains = {domain: data.with_survey(None) for domain, data in self.domains.items()}
        if self.partial is not None:
            return {domain: data.dichotomise(self.partial) for domain, data in domains.items()}
        for data in domains.values():
            try:
                check_scores(data)
            except DataError as error:
                raise DataError(
                    f'{error} Or pass the recoding as `partial`, as in partial="wrong".'
                ) from None
        return domains

    def _split_responses(self) -> dict[tuple[Any, Any], Responses]:
        """Split the responses by country, then domain, omitting combinations without responses."""
        subsets_by_domain = {domain: data.split(self.by) for domain, data in self.recode_domains().items()}
        countries = dict.fromkeys(country for subsets in subsets_by_domain.values() for country in subsets)
        subsets = {
            (country, domain): by_country[country]
            for country in countries
            for domain, by_country in subsets_by_domain.items()
            if country in by_country and by_country[country].n_responses
        }
        if not subsets:
            raise DataError("There are no responses to fit.")
        if self.item_subsets is None:
            return subsets
        return {
            key: subset.select(items=np.asarray(subset.item_ids.isin(self.item_subsets[key])))
            for key, subset in subsets.items()
        }
