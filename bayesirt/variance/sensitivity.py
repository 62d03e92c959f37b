"""Sensitivity of the variance components to item selection and to the scoring of partial credit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, LabelAssignment
from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.variance.components import SOURCES, build_product_index
from bayesirt.variance.study import StudyConfig, validate_domains
from bayesirt.variance.summaries import DEFAULT_LABEL, VarianceStudy, compute_spearman_correlation


@dataclass(frozen=True, eq=False, repr=False)
class VarianceSensitivity:
    """A sensitivity analysis of a variance study: the main study and its variants.

    Variants reuse the same responses, so their errors are strongly correlated and a change has no interval.

    Attributes
    ----------
    main : VarianceStudy
        The original study.
    variants : mapping from names to VarianceStudy
        The studies that were refitted with other items or scores.
    pool : DataFrame or None
        The `item_pool`, after `common_item_sensitivity`.

    See Also
    --------
    common_item_sensitivity : Refit on the common items.
    partial_credit_sensitivity : Refit under other recodings.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"country": ["A", "B"], "intercept": 0, "var_pupil": 1, "var_school": 0.5})
    >>> main = birt.VarianceStudy.from_estimates(table.assign(var_item=[1.9, 2.1]))
    >>> variant = birt.VarianceStudy.from_estimates(table.assign(var_item=[1.5, 1.8]))
    >>> summary = birt.VarianceSensitivity(main, {"common": variant}).summary()
    >>> summary.xs("item", level="source")[["share", "share_change"]].round(2)
                    share  share_change
    variant domain
    common  all      0.26         -0.04
    """

    main: VarianceStudy
    variants: Mapping[Any, VarianceStudy]
    pool: pd.DataFrame | None = None

    def __repr__(self) -> str:
        return f"<VarianceSensitivity: {format_labels(self.variants)} against {self.main!r}>"

    def components(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Compare each variant's variance components with those of the main study.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By (variant, country, domain, source): the columns of `variance_components`, and ``share_change``
            and ``ratio_change``, the variant's value minus the main study's.
        """
        main, tables = self.main.components(), []
        for name, study in self.variants.items():
            table = study.components(ci_prob=ci_prob)
            for column in ("share", "ratio"):
                table[f"{column}_change"] = table[column] - main[column].reindex(table.index)
            tables.append(table.set_axis(build_product_index(pd.Index([name], name="variant"), table.index)))
        table = pd.concat(tables)
        return table.set_axis(build_product_index(table.index))

    def summary(self) -> pd.DataFrame:
        """Summarise the changes over the countries that a variant and the main study both have.

        Returns
        -------
        DataFrame
            By (variant, domain, source). ``share`` and ``ratio`` are the variant's means. Each has its
            ``_change`` from the main study, its mean ``_abs_change``, and the ``_rank_correlation`` of the
            two country rankings.
        """
        table = self.components().dropna(subset="share_change")
        rows: dict[Any, dict[str, float]] = {}
        for key, group_table in table.groupby(["variant", "domain", "source"], sort=False):
            row = rows.setdefault(key, {})
            for name in ("share", "ratio"):
                value, change = group_table[name].to_numpy(), group_table[f"{name}_change"].to_numpy()
                row |= {name: value.mean(), f"{name}_change": change.mean()}
                row[f"{name}_abs_change"] = np.abs(change).mean()
                row[f"{name}_rank_correlation"] = compute_spearman_correlation(
                    value[None], (value - change)[None]
                )[0]
        index = build_product_index(pd.Index(list(self.variants), name="variant"), self.main.domains, SOURCES)
        result = pd.DataFrame.from_dict(rows, orient="index").reindex(index)
        result.attrs["weighted"] = False
        return result

    def domain_correlations(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Compare each variant's correlations between domains with those of the main study.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By variant, the table of `VarianceStudy.domain_correlations`, with the ``change`` from the main
            study's correlation.
        """
        main = self.main.domain_correlations()["correlation"]
        tables = {name: study.domain_correlations(ci_prob=ci_prob) for name, study in self.variants.items()}
        table = pd.concat(
            {
                name: variant_table.assign(
                    change=variant_table["correlation"] - main.reindex(variant_table.index)
                )
                for name, variant_table in tables.items()
            },
            names=["variant"],
        )
        return table.set_axis(build_product_index(table.index))


def common_item_sensitivity(study: VarianceStudy, mode: LabelAssignment | None = None) -> VarianceSensitivity:
    """Refit the study on the items that were administered in every country of a mode.

    Parameters
    ----------
    study : VarianceStudy
        As `variance_study` returns it. Its method, seed, executor and `folder` are reused.
    mode : name of a person column, or a mapping by country, optional
        Such as paper or computer. By default all countries have one mode.

    Returns
    -------
    VarianceSensitivity
        With the variant "common", and the `item_pool` as ``.pool``.

    See Also
    --------
    item_pool : Count the common items.
    partial_credit_sensitivity : Another sensitivity analysis.
    variance_study : The main study.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> pisa = birt.datasets.load("pisa")
    >>> data = pisa.select(persons=pisa.persons["country"].isin(["JPN", "KOR"]))
    >>> study = birt.variance_study(data, method="ml", seed=1)
    >>> birt.common_item_sensitivity(study).summary().xs("item", level="source")[["share"]].round(2)
                    share
    variant domain
    common  all      0.25
    """
    config = _get_study_config(study)
    domains = config.recode_domains()
    item_subsets: dict[tuple[Any, Any], pd.Index] = {}
    for (domain, name), administered in _tabulate_administration(domains, config.by, mode).items():
        if (common := administered.all()).sum() < 2:
            raise DataError(
                f"Fewer than two items of the domain {domain!r} were given in all of "
                f"{format_labels(administered.index)}"
                + (". Name the countries that share a test with `mode=`." if mode is None else f" ({name}).")
            )
        item_subsets |= {(country, domain): administered.columns[common] for country in administered.index}
    variant = replace(config, item_subsets=item_subsets).fit_study()
    return VarianceSensitivity(study, {"common": variant}, item_pool(domains, config.by, mode))


def partial_credit_sensitivity(study: VarianceStudy) -> VarianceSensitivity:
    """Refit the study under the other two recodings of partial credit.

    Parameters
    ----------
    study : VarianceStudy
        From `variance_study`, on data that still have their partial credit.

    Returns
    -------
    VarianceSensitivity
        The variants are named as in `Responses.dichotomise`: "right" and "drop" for a study under "wrong".

    See Also
    --------
    Responses.dichotomise : The recodings.
    common_item_sensitivity : Another sensitivity analysis.
    variance_study : The main study.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Examples
    --------
    >>> data = birt.datasets.load("timss")
    >>> study = birt.variance_study(data, school=None, partial="wrong", method="ml", seed=1)
    >>> summary = birt.partial_credit_sensitivity(study).summary()
    >>> summary.xs("item", level="source")[["share", "share_change"]].round(2)
                    share  share_change
    variant domain
    right   all      0.15         -0.03
    drop    all      0.15         -0.03
    """
    config = _get_study_config(study)
    if all(data.max_score.max() == 1 for data in config.domains.values()):
        raise DataError(
            "No item gives partial credit, so every recoding is the same. Pass variance_study the original "
            'scores, with partial="wrong".'
        )
    other_recodings = [recoding for recoding in ("wrong", "right", "drop") if recoding != config.partial]
    return VarianceSensitivity(
        study, {recoding: replace(config, partial=recoding).fit_study() for recoding in other_recodings}
    )


def item_pool(
    data: Responses | Mapping[Any, Responses],
    by: ColumnSelector = "country",
    mode: LabelAssignment | None = None,
) -> pd.DataFrame:
    """Count the items administered in the countries of each mode.

    Parameters
    ----------
    data, by
        As in `variance_study`.
    mode : name or mapping, optional
        Each country's mode of administration, as in `common_item_sensitivity`.

    Returns
    -------
    DataFrame
        By (domain, mode): ``n_countries``; the ``total`` of items administered in any of them; those
        ``common`` to all of them; those ``unique`` to the mode; and those ``shared`` with another mode.

    See Also
    --------
    common_item_sensitivity : Refit a study on the common items.
    Responses.common_items : Select them.

    Examples
    --------
    >>> birt.item_pool(birt.datasets.load("pisa"), "country")
                 n_countries  total  common  unique  shared
    domain mode
    all    all             6     28      26      28       0
    """
    administered, rows = _tabulate_administration(validate_domains(data), by, mode), {}
    for (domain, name), table in administered.items():
        in_mode = table.any()
        in_other_modes = [
            other.any() for key, other in administered.items() if key[0] == domain and key[1] != name
        ]
        shared_count = np.sum(in_mode & np.any([*in_other_modes, in_mode & False], axis=0))
        rows[domain, name] = (
            len(table),
            in_mode.sum(),
            table.all().sum(),
            in_mode.sum() - shared_count,
            shared_count,
        )
    index = build_product_index(pd.MultiIndex.from_tuples(rows, names=["domain", "mode"]))
    return pd.DataFrame(rows.values(), index, ["n_countries", "total", "common", "unique", "shared"])


def _tabulate_administration(
    domains: Mapping[Any, Responses], by: ColumnSelector, mode: LabelAssignment
) -> dict[tuple[Any, Any], pd.DataFrame]:
    """Return a boolean countries × items table of administration for each (domain, mode)."""
    tables: dict[tuple[Any, Any], pd.DataFrame] = {}
    for domain, data in domains.items():
        codes, countries = data.grouping(by)
        administered = np.zeros((len(countries), data.n_items), bool)
        administered[codes[data.cells.person], data.cells.item] = True
        table = pd.DataFrame(administered, countries, data.item_ids)[administered.any(axis=1)]
        modes = _resolve_country_modes(data, codes, countries, mode).reindex(table.index)
        if modes.isna().any():
            raise DataError(
                f"`mode` has no value for the countries {format_labels(table.index[modes.isna()])}."
            )
        tables |= {(domain, name): mode_table for name, mode_table in table.groupby(modes, sort=False)}
    return tables


def _resolve_country_modes(
    data: Responses, codes: np.ndarray, countries: pd.Index, mode: LabelAssignment
) -> pd.Series:
    if mode is None or isinstance(mode, Mapping | pd.Series):
        return pd.Series(DEFAULT_LABEL, countries) if mode is None else pd.Series(mode)
    mode_codes, names = data.grouping(mode)
    by_country = pd.Series(names[mode_codes]).groupby(codes)
    if (has_multiple_modes := by_country.nunique().to_numpy() > 1).any():
        raise DataError(
            f"The countries {format_labels(countries[has_multiple_modes])} have several values of {mode!r}. "
            "Give each country one mode, or add that column to `by`."
        )
    return by_country.first().set_axis(countries)


def _get_study_config(study: VarianceStudy) -> StudyConfig:
    if getattr(study, "config", None) is None:
        raise ModelError("Refitting the models requires a `study` from birt.variance_study(data).")
    return study.config
