"""The declaration of a sampling design: column names and a replication method."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Self

import pandas as pd

from bayesirt.errors import DataError, format_labels, suggest_name
from bayesirt.survey.design import Design
from bayesirt.survey.design_builder import build_design, iterate_occasions
from bayesirt.survey.sampling_units import build_unit_index
from bayesirt.survey.schemes import ZONE_METHODS
from bayesirt.survey.specification import SurveySpec

LAST_CYCLE_WITH_ONE_REPLICATE = 2011


@dataclass(frozen=True, repr=False)
class Survey(SurveySpec):
    """A sampling design, declared by column names and a replication method.

    A survey contains no data. Attach it to responses with `Responses.with_survey`, or with ``survey=`` when
    reading them. Models then weight the likelihood, and standard errors allow for the clusters and strata.

    Parameters
    ----------
    weight : name, optional
        The person column of sampling weights.
    replicates : list of names or glob, optional
        Supplied replicate weights: full weights, not multipliers. They require `fay`, `scale` or `method`.
    fay : float, optional
        Fay's ρ: a replicate multiplies the weights by ρ or 2 − ρ. Half samples have 0.
    scale : float or list of floats, optional
        For supplied replicates, the c in Var = Σ c·(replicate's estimate − estimate)².
    cluster, stratum : name or list of names, optional
        The person columns of the primary sampling units, such as schools, and of their strata. Clusters in
        different strata are different, whatever their labels. Without `cluster` or `replicates`, persons are
        the sampling units.
    method : {"jackknife", "half-sample", "fay", "bootstrap", "zones", "zones-once"}, optional
        The replication method. By default "fay" if `fay` is given, and otherwise "jackknife". "zones" and
        "zones-once" are TIMSS's jackknife rules.
    weight_scaling : {"total", "group", "equal"}
        In a likelihood, the weights sum to the number of persons: overall, within each group, or overall
        with the same total in each group.
    n_replicates : int, optional
        The number of bootstrap replicates to build: 500 by default.
    seed : int
        Seeds the bootstrap, and the random assignment of persons to jackknife groups.
    roster, occasion, parts
        Internal fields, which are set when responses are selected or stacked.

    See Also
    --------
    Responses.with_survey : Attach a survey to responses.
    estimate : Population statistics under a survey.
    Survey.pisa : PISA's design.
    Survey.timss : The design of TIMSS and PIRLS.

    References
    ----------
    Judkins, D. R. (1990). Fay's method for variance estimation. *Journal of Official Statistics*, 6, 223-239.

    Wolter, K. M. (2007). *Introduction to variance estimation* (2nd ed.). Springer.

    Examples
    --------
    Sampling whole schools inflates the variance of a mean by the design effect:

    >>> data = birt.datasets.load("pisa_math").with_survey(birt.Survey(cluster="school"))
    >>> birt.estimate(data, "hisei")[["se", "deff"]].round(2)
             se  deff
    group
    all    0.08  3.37
    """

    def __repr__(self) -> str:
        field_values = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        arguments = (
            f"{name}={value!r}" for name, value in field_values.items() if value != getattr(Survey, name)
        )
        return f"Survey({', '.join(arguments)})"

    @classmethod
    def pisa(cls, **changes: Any) -> Self:
        """Return PISA's design: W_FSTUWT, and W_FSTR1-80 or W_FSTURWT1-80 with Fay's ρ = 0.5.

        Parameters
        ----------
        **changes
            Fields to override, such as ``weight_scaling="equal"``.

        Returns
        -------
        Survey
            Balanced repeated replication with 80 supplied replicate weights.

        See Also
        --------
        read_pisa : Read PISA's files with this design.

        Examples
        --------
        >>> birt.Survey.pisa()
        Survey(weight='W_FSTUWT', replicates='W_FST*R*[0-9]', fay=0.5)
        """
        defaults: dict[str, Any] = {"weight": "W_FSTUWT", "replicates": "W_FST*R*[0-9]", "fay": 0.5}
        return cls(**defaults | changes)

    @classmethod
    def timss(cls, cycle: int = 2023, **changes: Any) -> Self:
        """Return the design of TIMSS and PIRLS: TOTWGT, with replicates built from JKZONE and JKREP.

        Parameters
        ----------
        cycle : int
            The year. Up to 2011 a zone gives one replicate, and the sampling variance is that of the
            first plausible value. Later it gives two, and all plausible values are used.
        **changes
            Fields to override, such as ``weight="HOUWGT"``.

        Returns
        -------
        Survey
            A jackknife over the study's zones.

        See Also
        --------
        read_timss : Read TIMSS's files with this design.

        Examples
        --------
        >>> birt.Survey.timss(2019)
        Survey(weight='TOTWGT', cluster='JKREP', stratum='JKZONE', method='zones')
        """
        if not isinstance(cycle, Integral) or cycle < 1995:
            raise DataError(f"`cycle` is the year of the study, such as 2019, not {cycle!r}.")
        method = "zones-once" if cycle <= LAST_CYCLE_WITH_ONE_REPLICATE else "zones"
        defaults: dict[str, Any] = {
            "weight": "TOTWGT",
            "cluster": "JKREP",
            "stratum": "JKZONE",
            "method": method,
        }
        return cls(**defaults | changes)

    @classmethod
    def stack(cls, parts: Mapping[Any, tuple[Survey, pd.DataFrame]], occasion: str) -> Self:
        """Combine the surveys of independent samples in one table, each with separate replicates.

        Parameters
        ----------
        parts : mapping
            From each occasion's label to its survey and its persons.
        occasion : str
            The column of the stacked table that contains those labels.
        """
        if len(scalings := {survey.weight_scaling for survey, _ in parts.values()}) > 1:
            raise DataError(
                f"The occasions differ in `weight_scaling`: {format_labels(sorted(scalings))}. Use one value."
            )
        labelled_parts = tuple(
            (str(label), survey._expand_globs(persons.columns)) for label, (survey, persons) in parts.items()
        )
        return cls(weight_scaling=scalings.pop(), occasion=occasion, parts=labelled_parts)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        serialized = {
            dataclass_field.name: getattr(self, dataclass_field.name) for dataclass_field in fields(self)
        }
        return serialized | {"parts": [[label, part.to_dict()] for label, part in self.parts]}

    @classmethod
    def from_dict(cls, serialized: Mapping[str, Any]) -> Self:
        """Deserialize the output of `to_dict`."""
        names = [dataclass_field.name for dataclass_field in fields(cls)]
        if unknown := [name for name in serialized if name not in names]:
            raise DataError(
                f"A Survey has no field {format_labels(unknown)}. {suggest_name(unknown[0], names)}"
            )
        parts = tuple((label, cls.from_dict(part)) for label, part in serialized.get("parts", ()))
        return cls(**{**serialized, "parts": parts})

    def design(self, persons: pd.DataFrame) -> Design:
        """Check the survey against a table of persons, and build their weights and replicates.

        Raises
        ------
        DataError
            If a column is absent or unusable, or a stratum has one cluster.
        """
        return build_design(self, persons)

    def prepare_for_subsets(self, persons: pd.DataFrame) -> Survey:
        """Return a survey under which any subset of `persons` is a domain of their design.

        `roster` lists the sample's clusters, because clusters absent from a subset contribute to its
        variance.
        """
        if self.parts:
            occasions = iterate_occasions(self, persons)
            parts = tuple(
                (label, part.prepare_for_subsets(persons.iloc[rows])) for label, part, rows in occasions
            )
            return copy.replace(self, parts=parts)
        if self.roster is not None:
            return self
        if self.replicates is not None or self.resolved_method in ZONE_METHODS:
            # The replicate weights are a function of each person's columns, so no unit list is required.
            return copy.replace(self, roster=())
        columns = self.get_role_columns(persons.columns)
        return copy.replace(self, roster=build_unit_index(persons, columns.stratum, columns.cluster))

    def _expand_globs(self, names: Iterable[Any]) -> Survey:
        """Expand globs against `names`, because once stacked they could match another occasion's columns."""
        roles = self.get_role_columns(names)._asdict()
        return copy.replace(self, **{role: columns for role, columns in roles.items() if columns})
