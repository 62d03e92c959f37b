"""A fitted model."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import ColumnSelector, Seed
from bayesirt.core import SpecifiedModel
from bayesirt.core.labelled_draws import select_variables
from bayesirt.display import format_ascii, format_html, remove_priors
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation import find_optimum
from bayesirt.estimation.criteria import compute_information_criteria, summarise_likelihood
from bayesirt.estimation.estimators import check_parameter_count
from bayesirt.estimation.from_trace import convert_trace
from bayesirt.intervals import Columns, Interval
from bayesirt.parallel import limit_blas_threads
from bayesirt.quadrature import Grid
from bayesirt.quadrature.grid import read_grid
from bayesirt.results.arviz_groups import add_groups, restore_group_dimension
from bayesirt.results.disclosure import remove_persons
from bayesirt.results.draws import ModelDraws
from bayesirt.storage.saving import write_fit


class Fit(ModelDraws):
    """A fitted model: its specification, its data and the draws of its parameters.

    `IRT.fit` and the same method of the other models return one, as does `load`. Every analysis takes it as
    its first argument. Construct one yourself only to wrap your own trace.

    Parameters
    ----------
    model : Model
        The model that was sampled.
    idata : xarray.DataTree
        The trace, as ``pm.sample(model=model.pymc)`` returns it.

    Attributes
    ----------
    idata : xarray.DataTree
        The draws, for ArviZ. ``posterior`` has the variables that vary, and ``constant_data`` those that are
        fixed. "nuts" adds ``sample_stats``. The other methods' independent draws form one chain, and "ml" and
        "map" add ``optimum`` and ``standard_error``. Where a survey or uncertain anchors correct the draws,
        ``posterior_raw`` keeps the uncorrected ones. Draws are matched by label. Variables that you add are
        saved, and otherwise ignored.

    See Also
    --------
    Fit.items : The item parameters.
    Fit.population : The distribution of ability.
    abilities : Score the persons.
    item_fit : Check the items.
    compare : Compare fits.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    >>> fit.items().loc["item1", ["slope", "slope_sd"]].round(2).to_dict()
    {'slope': 0.99, 'slope_sd': 0.18}
    >>> fit.idata["posterior"]["slope"].dims
    ('chain', 'draw', 'item')
    """

    def __init__(self, model: SpecifiedModel, idata: xr.DataTree) -> None:
        is_fit = "method" in getattr(idata, "attrs", ()) and "constant_data" in idata
        super().__init__(model, restore_group_dimension(idata) if is_fit else convert_trace(model, idata))

    def __repr__(self) -> str:
        description = repr(self._get_fitted_model())
        if self.method in ("ml", "jml"):
            description = remove_priors(description, [*self.model.hyperpriors.format_description()])
        return f"Fit by {self.method.upper()}, with {self.n_draws:,} draws\n{description}"

    __str__ = format_ascii

    def _repr_html_(self) -> str:
        dimensions = dict.fromkeys(variable.labels.name for variable in self.model.variables.values())
        tables = {
            f"By {name}": self.items() if name == "item" else self.build_table(self.get_names(name))
            for name in dimensions
        }
        summaries = {title: table.filter(regex="(?<!_lower)(?<!_upper)$") for title, table in tables.items()}
        return format_html(repr(self), summaries)

    @property
    def grid(self) -> Grid | None:
        """The quadrature nodes that the fit used, or None for a model without a `Grid`."""
        return read_grid(self.idata.attrs) if "grid" in self.idata.attrs else None

    def items(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the item parameters.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By item: ``slope`` (the discrimination) and ``intercept``, in η = slope·θ + intercept;
            ``difficulty``, which is −intercept/slope and larger for harder items; the family's other
            parameters; and for polytomous items the thresholds ``step1``, ``step2``, ... on the ability
            scale. The uncertainty of each is in the columns ending in ``_sd``, ``_lower`` and ``_upper``.

            Estimates are the optimum after "ml" and "map", and otherwise posterior means. Where slopes are
            free, difficulties and steps are ratios, so they get the posterior median instead.
            ``attrs["rests_on_prior"]`` lists the items on which everyone had the same score.

        See Also
        --------
        Fit.population : The distribution of ability.
        item_curves : The item characteristic curves.
        Scale.items : The parameters on a reporting scale.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("timss"), "GPCM").fit("ml", seed=1)
        >>> fit.items().loc[["M032166", "M032761"], ["slope", "difficulty", "step1", "step2"]].round(2)
                 slope  difficulty  step1  step2
        item
        M032166   1.11       -0.93  -0.93    NaN
        M032761   3.07        0.41   0.35   0.48
        """
        variables = self.model.variables
        table = self.build_table(
            [name for name in self.get_names("item") if variables[name].is_in_item_table], ci_prob
        )
        is_constant = np.count_nonzero(self.model.model_data.data.category_counts, axis=1) == 1
        is_constant &= self.model.measurement.virtual_items.item_effects.is_trivial
        table.attrs["rests_on_prior"] = table.index[
            is_constant & self.model.measurement.has_free_parameter
        ].tolist()
        if self.method == "ml":
            # The sign of such an item's slope is arbitrary, and so is that of its difficulty.
            locations = tuple(name for name, variable in variables.items() if variable.is_item_location)
            table.loc[table.attrs["rests_on_prior"], table.columns.str.startswith(locations)] = np.nan
        return self.model.measurement.item_map.format_table(table)

    def population(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the distribution of ability in each group.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By group, and with several abilities also by dimension: ``mean`` and ``sd`` on the ability scale,
            each with its uncertainty. A value that is fixed to identify the scale has an SD of 0.

            With predictors, ``sd`` is the residual SD. ``mean`` is then the mean at the first level of each
            text column, at 0 on each 0/1 column, and at the unweighted sample mean of every other numeric
            column.

        See Also
        --------
        Fit.coefficients : The effects of predictors.
        estimate : Other population statistics, from plausible values.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("fims"), "Rasch", groups="country").fit("ml", seed=1)
        >>> fit.population()[["mean", "mean_sd", "sd"]].round(2)
               mean  mean_sd    sd
        group
        AUS    0.00     0.00  0.81
        JPN    0.92     0.03  1.14
        """
        return self.build_table(
            self.get_names(self.model.distribution.population_dimension), ci_prob, "population"
        )

    def coefficients(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the regression coefficients of the model's predictors or formulas.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            By predictor: ``coefficient`` with its uncertainty. It is the change in ability for one unit of a
            numeric predictor, or the difference from the first level of a categorical one.

            With a `formula`, the rows are by ``parameter`` and ``term``, on the scale of that parameter's
            link: log for positive parameters, and logit for probabilities. With several abilities and no
            other terms, they are by ``dimension`` and ``predictor``.

        See Also
        --------
        summarise_effects : The effect of each level of a factor.
        summarise_variances : The SDs of random effects.

        Examples
        --------
        >>> model = birt.IRT(birt.datasets.load("pisa_math"), "Rasch", predictors=["female", "hisei"])
        >>> model.fit("ml", seed=1).coefficients()[["coefficient", "coefficient_sd"]].round(2)
                   coefficient  coefficient_sd
        predictor
        female           -0.25            0.11
        hisei             0.36            0.06
        """
        table, effects = (
            self.build_table(self.get_names("predictor"), ci_prob, "predictors"),
            self.model.effects,
        )
        if not any(term.parameter_name for term in effects.fixed_terms):
            return table
        rows = [(term.parameter_name, label) for term in effects.fixed_terms for label in term.coding.labels]  # type: ignore[union-attr]
        is_by_dimension = all(t.target == "mean" and t.factor_index is not None for t in effects.fixed_terms)
        names = ["dimension", "predictor"] if is_by_dimension else ["parameter", "term"]
        return table.set_axis(pd.MultiIndex.from_tuples(rows, names=names))

    def criteria(self, *, count_boundary: bool = True) -> pd.Series:
        """Compute the log-likelihood and the information criteria at the maximum likelihood estimate.

        After a method other than "ml", the first call finds that estimate.

        Parameters
        ----------
        count_boundary : bool
            Whether parameters that are estimated on a bound, such as guessing at 0, count as parameters.

        Returns
        -------
        Series
            ``loglik``, ``n_parameters``, ``aic``, ``bic``, the sample-size-adjusted ``abic``, and ``ghp``,
            the Gilula-Haberman penalty: the AIC divided by twice the number of responses. Smaller criteria
            are better. The sample size is the number of persons with responses.

        See Also
        --------
        compare : Compare fits by cross-validation and by these criteria.

        References
        ----------
        Akaike, H. (1974). A new look at the statistical model identification. *IEEE Transactions on Automatic
        Control*, 19, 716-723.

        Robitzsch, A. (2022). On the choice of the item response model for scaling PISA data: Model selection
        based on information criteria and quantifying model uncertainty. *Entropy*, 24(6), 760.

        Schwarz, G. (1978). Estimating the dimension of a model. *Annals of Statistics*, 6, 461-464.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
        >>> fit.criteria()[["loglik", "n_parameters", "aic", "bic"]].round(1).to_dict()
        {'loglik': -2658.8, 'n_parameters': 10.0, 'aic': 5337.6, 'bic': 5386.7}
        """
        if "loglik" not in self.idata.attrs:
            self.get_model_data(None)
            check_parameter_count(self.model)
            with limit_blas_threads():
                self.idata.attrs.update(
                    summarise_likelihood(find_optimum(self._get_fitted_model().get_ml_model(), "ml")).items()
                )
        criteria = compute_information_criteria(self.idata.attrs, count_boundary)
        criteria.attrs["weighted"] = self.weighted
        return criteria

    def idata_with(
        self,
        *groups: str,
        unit: Literal["person", "response"] = "person",
        draws: int | None = None,
        seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Return a thinned copy of `idata` with further groups for ArviZ.

        Parameters
        ----------
        *groups : {"log_likelihood", "log_prior", "prior", "prior_predictive", "posterior_predictive"}
            The log-likelihood has ability integrated out and no weights, and comes with the uncorrected
            draws. With a prior, the dimension ``group`` is named ``population``, because
            `arviz.plot_prior_posterior` reserves that name.
        unit : {"person", "response"}
            With "person", the log-likelihood is that of a person's responses, and the predictions are those
            of new persons. With "response", both are of each response given the person's other responses,
            as `arviz.loo_pit` and `arviz.loo_metrics` need.
        draws : int, optional
            The total number of draws. By default 1,000, or fewer if a group would exceed 25 million values.
        seed : int or Generator, optional
            Seeds the random numbers, so that the result is reproducible.
        progressbar : bool
            Whether to show a progress bar.

        Returns
        -------
        DataTree
            The fit's groups and the requested ones. The fit itself is unchanged.

        See Also
        --------
        compare : Cross-validation that uses the sampling weights.
        run_predictive_check : A posterior predictive check of any statistic.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
        >>> idata = fit.idata_with("log_likelihood", draws=100, seed=1)
        >>> dict(idata["log_likelihood"].sizes)
        {'chain': 1, 'draw': 100, 'person': 1000}
        """
        return add_groups(self, groups, unit, draws, np.random.default_rng(seed), progressbar)

    def save(self, path: str | PathLike[str], persons: bool | ColumnSelector = True) -> None:
        """Save the fit as one netCDF file.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced only once the new one is complete.
        persons : bool, or names of person columns
            True keeps the responses, the ids, and the columns that the model and the survey use. Names keep
            further columns. False keeps a calibration that can be shared, and can score new persons: it
            omits the persons, the schools, and groups and predictor levels of fewer than 10 persons.

        Raises
        ------
        ModelError
            With ``persons=False``, if an estimate that cannot be omitted would reveal one person's result.

        See Also
        --------
        load : Load a saved fit.

        Examples
        --------
        A calibration without person data can still score new persons:

        >>> fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
        >>> fit.save("calibration.nc", persons=False)
        >>> calibration = birt.load("calibration.nc")
        >>> calibration.data.n_persons, len(birt.abilities(calibration, data=fit.data))
        (0, 1000)
        """
        fit = remove_persons(self) if persons is False else self
        extra_columns = [] if isinstance(persons, bool) else self.data.columns(persons)
        write_fit(fit.model, fit.idata, fit.weighted, extra_columns, path)

    def build_table(
        self, names: Sequence[str], ci_prob: float | None = None, description: str = "such variables"
    ) -> pd.DataFrame:
        """Return variables along one dimension, with their uncertainty."""
        if not names:
            raise ModelError(
                f"This model has no {description}. It has {format_labels(self.get_names(), 20)}."
            )
        interval = Interval.from_probability(ci_prob)
        columns: Columns = {}
        errors = select_variables(self.model, self.idata, "standard_error", names) if self.is_optimum else {}
        for name in names:
            variable = self.model.variables[name]
            if self.is_optimum:
                columns |= interval.summarise_normal(
                    name, self.point[name], errors[name].to_numpy(), variable.support
                )
            else:
                is_ratio = variable.is_item_location and "slope" in self.idata["posterior"]
                columns |= interval.summarise_draws(name, self.get_values(name), is_ratio)
        index = variable.labels if variable.index is None else variable.index
        return interval.build_table(columns, index, method=self.method, weighted=self.weighted)

    def _get_fitted_model(self) -> SpecifiedModel:
        """Return the model without any weights that the fit ignored, as `Crossed` did in release 0.1.0."""
        if self.weighted or not self.model.model_data.is_weighted:
            return self.model
        return self.model.replace(data=self.data.with_survey(None))


def validate_fit(fit: object) -> Fit:
    if not isinstance(fit, Fit):
        raise ModelError(f"This needs a Fit, as model.fit() returns it, not {type(fit).__name__}.")
    return fit
