"""The results of a scaling study, as tables."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from bayesirt.aliases import Label
from bayesirt.errors import ModelError, format_labels, suggest_name
from bayesirt.intervals import Interval
from bayesirt.parallel import limit_blas_threads, map_parallel
from bayesirt.results import Fit
from bayesirt.uncertainty.covariance import Estimates, compute_estimates
from bayesirt.uncertainty.densities import parse_percentile
from bayesirt.uncertainty.model_error import ModelWeights, build_error_table, normalise_weights
from bayesirt.uncertainty.scaling import Scaling


class ScalingStudy:
    """The result of `scaling_study`: the statistics of groups under several IRT models.

    A `statistic` is "mean", "sd" or a percentile such as "p10". Under each model the equally weighted
    groups have a pooled mean of 500 and SD of 100.

    Attributes
    ----------
    fits : dict
        Each model's calibration.
    failures : dict
        The exception of each model that failed. The tables exclude these models.
    dichotomised : list
        The partial-credit items that were scored 0 or 1.

    See Also
    --------
    scaling_study : Run a study.
    plot_model_error : Plot the models' deviations.
    plot_model_dendrogram : Cluster the models.

    References
    ----------
    Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
    based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

    Examples
    --------
    >>> data = birt.datasets.load("fims")
    >>> study = birt.scaling_study(data, "country", ["1PL", "2PL"], "ml", None, n_values=5, seed=1)
    >>> study.uncertainty("mean")[["composite", "range"]].round(0)
             composite  range
    country
    AUS          457.0    2.0
    JPN          543.0    2.0
    """

    def __init__(
        self,
        scalings: Mapping[Any, Scaling],
        failures: Mapping[Any, BaseException],
        *,
        columns: list[Any],
        dichotomised: list[Any],
        replication: str,
        seed: int,
    ) -> None:
        self.fits: dict[Any, Fit] = {name: scaling.fit for name, scaling in scalings.items()}
        self.failures, self.dichotomised = dict(failures), dichotomised
        self._scalings, self._columns, self._replication, self._seed = scalings, columns, replication, seed
        self._groups = next(iter(scalings.values())).groups
        self._models = pd.Index(list(scalings), name="model", tupleize_cols=False)
        self._estimate_cache: dict[str, Estimates] = {}

    def __repr__(self) -> str:
        fit, data = next(iter(self.fits.values())), self._groups.model_data.data
        lines = [
            f"Scaling study: {data.n_persons:,} persons in {len(self._groups.labels)} groups, "
            f"{data.n_items} items{', weighted' * self._groups.model_data.is_weighted}",
            f"Calibrated by {fit.method.upper()} on {fit.data.n_persons:,} persons: "
            f"{format_labels(self.fits, 20)}",
        ]
        lines += [f"Failed: {format_labels(self.failures, 20)}"] * bool(self.failures)
        lines += [f"Partial credit was scored 0 or 1 on {format_labels(self.dichotomised)}"] * bool(
            self.dichotomised
        )
        return "\n".join(lines)

    def criteria(self, *, count_boundary: bool = True) -> pd.DataFrame:
        """Compare the models' fit to the calibration sample by information criteria.

        Parameters
        ----------
        count_boundary : bool
            As in `Fit.criteria`.

        Returns
        -------
        DataFrame
            By model: the entries of `Fit.criteria`, and ``delta_ghp``, the excess of the Gilula-Haberman
            penalty over the best model's. An excess above 0.001 is notable.
        """
        rows = map_parallel(lambda fit: fit.criteria(count_boundary=count_boundary), list(self.fits.values()))
        table = pd.DataFrame(rows, self._models)
        return self._add_attrs(table.assign(delta_ghp=table["ghp"] - table["ghp"].min()))

    def by_model(self, statistic: str = "mean") -> pd.DataFrame:
        """Estimate a statistic of each group under each model.

        Parameters
        ----------
        statistic : str
            "mean", "sd", or a percentile such as "p10".

        Returns
        -------
        DataFrame
            On the reporting scale, with a row for each group and a column for each model.
        """
        values = self._get_estimates(statistic).values
        return self._add_attrs(pd.DataFrame(values, self._groups.labels, self._models), statistic=statistic)

    def standard_errors(self, statistic: str = "mean") -> pd.DataFrame:
        """Estimate the standard errors of `by_model`, conditional on each model.

        Parameters
        ----------
        statistic : str
            "mean", "sd", or a percentile such as "p10".

        Returns
        -------
        DataFrame
            In the shape of `by_model`. The errors include sampling, measurement and calibration.
        """
        errors = np.sqrt(self._get_estimates(statistic).covariance.diagonal(axis1=1, axis2=2))
        return self._add_attrs(pd.DataFrame(errors, self._groups.labels, self._models), statistic=statistic)

    def uncertainty(
        self, statistic: str = "mean", model_weights: ModelWeights = "paper", *, ci_prob: float | None = None
    ) -> pd.DataFrame:
        """Average a statistic over the models, with its standard error and its model error.

        Parameters
        ----------
        statistic : str
            "mean", "sd", or a percentile such as "p10".
        model_weights : "paper", "uniform" or mapping
            As in `model_error`.
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By group, the columns of `model_error`; ``composite_lower`` and ``composite_upper``, a t
            interval from the total error; and the number of persons ``n``.
        """
        if isinstance(model_weights, Mapping):
            model_weights = {
                name: weight for name, weight in model_weights.items() if name not in self.failures
            }
        weights, interval = normalise_weights(model_weights, self._models), Interval.from_probability(ci_prob)
        _, covariance, bias_covariance = self._get_estimates(statistic)
        table = build_error_table(
            self.by_model(statistic), weights, bias_covariance, covariance @ weights @ weights
        )
        # By Satterthwaite's rule, taking the model error as known.
        df = np.array([group.design.df for group in self._groups.members]) * (1 + table["er"] ** 2) ** 2
        half_width = stdtrit(df, interval.tails[1]) * table["te"]
        table["composite_lower"], table["composite_upper"] = (
            table["composite"] - half_width,
            table["composite"] + half_width,
        )
        table["n"] = [np.count_nonzero(group.design.weight) for group in self._groups.members]
        return self._add_attrs(table, statistic=statistic, ci_prob=interval.prob, ci_kind=interval.kind)

    def weight_sensitivity(
        self, statistic: str = "mean", schemes: Mapping[Any, ModelWeights] | None = None
    ) -> pd.DataFrame:
        """Show how the composite estimate and its errors depend on the weights of the models.

        Parameters
        ----------
        statistic : str
            "mean", "sd", or a percentile such as "p10".
        schemes : mapping, optional
            From a name to model weights, as in `model_error`. By default, "paper" and "uniform".

        Returns
        -------
        DataFrame
            By group: ``composite``, ``se`` and ``me_bc`` under each scheme. The columns are (scheme,
            quantity).
        """
        schemes = {"paper": "paper", "uniform": "uniform"} if schemes is None else schemes
        if not (isinstance(schemes, Mapping) and schemes):
            raise ModelError('`schemes` maps names to model weights, such as {"equal": "uniform"}.')
        tables = {
            name: self.uncertainty(statistic, weights)[["composite", "se", "me_bc"]]
            for name, weights in schemes.items()
        }
        return self._add_attrs(pd.concat(tables, axis=1, names=["scheme", None]), statistic=statistic)

    def plausible_values(self, model: Label) -> xr.DataArray:
        """Draw one model's plausible values on the reporting scale.

        They are conditioned on the groups alone, not on clusters. All models share their random numbers.
        For other analyses, use ``birt.plausible_values(study.fits[model], n, columns, data=data)``.

        Parameters
        ----------
        model : label
            One of the keys of `fits`.

        Returns
        -------
        DataArray
            With the dims (``person``, ``pv``).
        """
        if model not in self._scalings:
            raise ModelError(f"The study has no model {model!r}. {suggest_name(model, self._scalings)}")
        with limit_blas_threads():
            values = self._scalings[model].draw_plausible_values(self._seed)
        coords = {"person": self._groups.model_data.data.person_ids, "pv": np.arange(1, values.shape[1] + 1)}
        attrs = {
            "source": "plausible_values",
            "conditioned_on": json.dumps(self._columns),
            "clustered": 0,
            "weighted": int(self._groups.model_data.is_weighted),
        }
        return xr.DataArray(values, coords, ("person", "pv"), "ability", attrs)

    @cached_property
    def _reweighting_values(self) -> list[np.ndarray] | None:
        if self._replication == "refit":
            return None
        return map_parallel(lambda model: self.plausible_values(model).to_numpy(), list(self._scalings))

    def _get_estimates(self, statistic: str) -> Estimates:
        parse_percentile(statistic)
        if statistic not in self._estimate_cache:
            with limit_blas_threads():
                scalings = list(self._scalings.values())
                self._estimate_cache[statistic] = compute_estimates(
                    statistic, scalings, self._reweighting_values
                )
        return self._estimate_cache[statistic]

    def _add_attrs(self, table: pd.DataFrame, **attrs: Any) -> pd.DataFrame:
        table.attrs |= {
            "weighted": self._groups.model_data.is_weighted,
            "dichotomised": self.dichotomised,
            **attrs,
        }
        return table
