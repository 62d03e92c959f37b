"""The public methods and the argument handling that all models share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesirt.aliases import ParameterValues, Seed
from bayesirt.core import SpecifiedModel
from bayesirt.core.data_items import PooledItems, get_item_split
from bayesirt.core.simulation import simulate_data
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels, warn
from bayesirt.estimation.methods import estimate_model, validate_method
from bayesirt.estimation.pymc_model import get_pymc_model
from bayesirt.measurement.fixed_values import check_location_columns
from bayesirt.parallel import limit_blas_threads, limit_cores
from bayesirt.parameters import ParameterSpec, Prior, Values
from bayesirt.parameters.settings import (
    broadcast_to_labels,
    check_known_names,
    copy_fixed_values,
    validate_priors,
)
from bayesirt.quadrature import Grid
from bayesirt.results import Fit
from bayesirt.results.arviz_groups import sample_prior_predictive
from bayesirt.validation import validate_integer


class Model(SpecifiedModel):
    """The base class of all models: an immutable specification, which `fit` estimates."""

    priors: dict[str, Prior]
    fixed: dict[str, Any]
    grid: Grid | None

    def fit(self, method: str = "nuts", *, seed: Seed = None, **sampler_options: Any) -> Fit:
        """Estimate the model.

        Parameters
        ----------
        method : {"nuts", "advi", "map", "ml"}
            "nuts" samples the posterior with the No-U-Turn Sampler. "advi" approximates it by a normal
            distribution, by variational inference. "map" finds the posterior mode, and "ml" the marginal
            maximum likelihood estimate, which uses no priors. "map" and "ml" draw from the normal
            approximation at the optimum. All but "nuts" return their ``chains`` × ``draws`` independent draws
            as one chain.
        seed : int or Generator, optional
            Seeds the random numbers, so that the result is reproducible.
        **sampler_options
            ``draws`` (for each chain), ``chains``, ``cores`` and ``progressbar``; for NUTS also ``tune``,
            ``target_accept``, ``max_treedepth``, and ``nuts``, a mapping that goes to `nutpie.sample`.

        Returns
        -------
        Fit
            The model with its draws. Every method gives draws, so the analyses accept any of them.

        Warns
        -----
        FitWarning
            If the data or the result give reason for doubt. The message says what to do.

        See Also
        --------
        Fit : The result.
        fit_many : Fit several models in parallel.
        compare : Compare fits.

        Notes
        -----
        The first fit of a family by "nuts" or "advi" compiles its graph, which is then cached on disk.

        References
        ----------
        Bock, R. D., & Aitkin, M. (1981). Marginal maximum likelihood estimation of item parameters:
        Application of an EM algorithm. *Psychometrika*, 46, 443-459.

        Hoffman, M. D., & Gelman, A. (2014). The No-U-Turn Sampler: Adaptively setting path lengths in
        Hamiltonian Monte Carlo. *Journal of Machine Learning Research*, 15, 1593-1623.

        Kucukelbir, A., Tran, D., Ranganath, R., Gelman, A., & Blei, D. M. (2017). Automatic differentiation
        variational inference. *Journal of Machine Learning Research*, 18(14), 1-45.

        Examples
        --------
        >>> model = birt.IRT(birt.datasets.load("lsat"), "2PL")
        >>> fit = model.fit("map", seed=1)
        >>> fit.method, fit.n_draws
        ('map', 1000)
        """
        self._check_method(method := validate_method(method))
        model = self.get_ml_model() if method == "ml" else self
        cores = sampler_options.get("cores")
        with limit_blas_threads(), limit_cores(validate_integer("cores", cores)) if cores else nullcontext():
            idata, messages = estimate_model(model, method, np.random.default_rng(seed), sampler_options)
        fit = Fit(model, idata)
        for message in [*messages, *model._check_fit(fit)]:
            warn(message)
        return fit

    @property
    def pymc(self) -> pm.Model:
        """The model as a `pymc.Model`, with the persons' abilities integrated out.

        ``birt.Fit(model, trace)`` wraps a trace that you sample from it.

        See Also
        --------
        CustomModel : Fit a PyMC model of your own.

        Examples
        --------
        >>> pymc_model = birt.IRT(birt.datasets.load("lsat"), "2PL").pymc
        >>> len(pymc_model.coords["item"])
        5
        """
        return get_pymc_model(self)

    def prior_predictive(self, draws: int | None = None, *, seed: Seed = None) -> xr.DataTree:
        """Draw parameters from the priors, and responses given those parameters.

        Parameters
        ----------
        draws : int, optional
            The number of draws. By default 500, or fewer if memory requires it.
        seed : int or Generator, optional
            Seeds the random numbers, so that the result is reproducible.

        Returns
        -------
        DataTree
            For ArviZ, with the groups ``prior``, ``prior_predictive`` and ``observed_data``. Responses lie
            along the dimension ``response``.

        See Also
        --------
        Prior : Specify a prior.
        IRT.simulate : Simulate one data set.

        Examples
        --------
        >>> prior = birt.IRT(birt.datasets.load("lsat"), "2PL").prior_predictive(20, seed=1)
        >>> prior["prior"]["slope"].shape
        (1, 20, 5)
        """
        return sample_prior_predictive(self, draws, np.random.default_rng(seed))

    def simulate(self, parameters: ParameterValues | Fit | None = None, *, seed: Seed = None) -> Responses:
        """Simulate the responses of new persons, with the same items, person columns and missing responses.

        Parameters
        ----------
        parameters : mapping, DataFrame, Dataset or Fit, optional
            Values in the form of `fixed`, a table like `Fit.items`, one draw, or a fit's estimates. Other
            parameters are drawn from their priors, except that the population of an `IRT` model is then
            standard normal. By default, all are drawn.
        seed : int or Generator, optional
            Seeds the random numbers, so that the result is reproducible.

        Returns
        -------
        Responses
            With the true values in the item columns ``true_slope``, ..., and in the person columns
            ``true_ability``, ``true_ability_<dimension>`` or ``true_class``.

        See Also
        --------
        simulate_responses : Simulate from an item table, without data.
        run_recovery_study : Simulate and fit repeatedly.

        Examples
        --------
        >>> model = birt.IRT(birt.datasets.load("lsat"), "2PL")
        >>> simulated = model.simulate({"slope": 1.5, "intercept": 0}, seed=1)
        >>> simulated.items["true_slope"].tolist()
        [1.5, 1.5, 1.5, 1.5, 1.5]
        """
        rng = np.random.default_rng(seed)
        return simulate_data(*self.draw_parameters(parameters, rng), rng)

    def draw_parameters(
        self, parameters: ParameterValues | Fit | None, rng: np.random.Generator
    ) -> tuple[Self, Values]:
        """Return the model and the values from which `simulate` draws responses."""
        if (values := self._read_complete_draw(parameters)) is not None:
            return self, values
        model = self if parameters is None else self.fix_parameters(parameters)
        return model, model.draw_prior((), rng)

    def fix_parameters(self, parameters: ParameterValues | Fit) -> Self:
        """Return this model with the values that `simulate` accepts added to `fixed`."""
        if isinstance(parameters, Fit):
            parameters = parameters.model.to_dataset(parameters.point)
        if isinstance(parameters, xr.Dataset | xr.DataTree):
            parameters = self._read_draw(parameters)
        elif isinstance(parameters, pd.DataFrame):
            parameters = self._read_table(parameters)
        elif not isinstance(parameters, Mapping):
            raise ModelError(
                "`parameters` takes a mapping like `fixed`, a table of items, one draw or a Fit."
            )
        fixed = copy_fixed_values(parameters)
        for name in fixed.keys() & self.fixed.keys() & self.measurement.variables.keys():
            if isinstance(fixed[name], Mapping):
                labels = self._get_fixable_item_ids()
                previous = broadcast_to_labels(name, self.fixed[name], labels, "item")
                has_parameter = self._fixable_items.get(name, True)
                fixed[name] = broadcast_to_labels(
                    name, fixed[name], labels, "item", np.where(has_parameter, previous, np.nan)
                )
        return self.replace(fixed=self.fixed | self._complete_fixed_values(fixed))

    def _set_common_arguments(
        self,
        priors: Mapping[str, Prior] | None,
        fixed: Mapping[str, Any] | None,
        grid: Grid | None,
        specs: Sequence[tuple[str, ParameterSpec]],
        fixable_items: Mapping[str, np.ndarray],
        fixable_names: Collection[str],
        nestable_names: Collection[str] = (),
    ) -> None:
        """`specs` lists what `priors` accepts. `fixed` accepts `fixable_names` and the item columns."""
        if not isinstance(grid, Grid | None):
            raise ModelError(f"`grid` must be a birt.Grid(lower, upper, size), not {grid!r}.")
        self.priors = validate_priors(priors, specs, nestable_names)
        self.fixed, self.grid = copy_fixed_values(fixed), grid
        self._fixable_items, self._fixable_names = fixable_items, [*fixable_items, *fixable_names]
        check_known_names(self.fixed, self._fixable_names, "fixed")

    def _get_fixable_item_ids(self) -> pd.Index:
        """Return the item labels that `fixed` accepts."""
        return self.data.item_ids

    def _check_method(self, method: str) -> None:
        """Raise if `method` cannot estimate this model."""

    def _check_fit(self, fit: Fit) -> Iterator[str]:
        """Yield warning messages about the estimates."""
        yield from ()

    def _complete_fixed_values(self, fixed: dict[str, Any]) -> dict[str, Any]:
        """Add the default values of a simulation to those that the user gave."""
        return fixed

    def _read_complete_draw(self, parameters: object) -> Values | None:
        """Return the values of a fit or a draw that determines this model's variables, and otherwise None."""
        draw = parameters.model.to_dataset(parameters.point) if isinstance(parameters, Fit) else parameters
        if not isinstance(draw, xr.Dataset | xr.DataTree):
            return None
        # A posterior lacks the constants, and `fixed` cannot express effects or values by virtual item.
        may_lack_constants = self.effects.is_general or get_item_split(self) is not None
        names = [n for n, v in self.variables.items() if n in draw or v.is_free or not may_lack_constants]
        if set(draw.data_vars) - set(self.hyperpriors.variables) != set(names) or not all(
            draw[name].ndim == 1 and self.get_labels(name).equals(draw[name].to_series().index)
            for name in names
        ):
            return None
        constants = self.draw_prior((), np.random.default_rng(0)) if len(names) < len(self.variables) else {}
        return constants | {name: draw[name].to_numpy() for name in names}

    def _read_draw(self, draw: xr.Dataset | xr.DataTree) -> dict[str, Any]:
        """Return the parameters of `draw` by label, without the variables that are functions of them."""
        if any(variable.ndim != 1 for variable in draw.data_vars.values()):
            raise ModelError("`parameters` must be a single draw, such as posterior.isel(chain=0, draw=0).")
        derived = {
            name
            for name, variable in self.posterior_variables.items()
            if name not in self._fixable_names or (variable.is_item_location and "intercept" in draw)
        }
        # A fit of a related model can have further levels or dimensions, but not further item parameters.
        derived |= {
            str(name)
            for name, v in draw.data_vars.items()
            if "item" not in v.dims and name not in self._fixable_names
        }
        derived |= {"quadratic"} if "bend" in draw else set()
        return {
            str(name): v.to_series().dropna() for name, v in draw.data_vars.items() if name not in derived
        }

    def _read_item_columns(self, table: pd.DataFrame) -> dict[str, Any]:
        return self.measurement.item_map.read_table(self.measurement.virtual_items, table)

    def _read_table(self, table: pd.DataFrame) -> dict[str, Any]:
        check_location_columns(table)
        measurement = self.measurement
        if (split := get_item_split(self)) is None:
            values = self._read_item_columns(table)
        elif table.index.nlevels > 1:
            raise ModelError(
                f"The table has several rows for each item, by {format_labels(split.columns)}. Pass the fit "
                "or one of its draws, or a table with one row for each item."
            )
        else:
            curves = PooledItems(self).curves
            columns = measurement.item_map.read_table(curves, table)
            values = {name: pd.Series(column, curves.labels).dropna() for name, column in columns.items()}
        values |= {name: table[name].dropna() for name in measurement.loadings.variables if name in table}
        if not (values := {name: column for name, column in values.items() if name in self._fixable_names}):
            raise ModelError("The table has no column of parameters, such as 'slope' or 'intercept'.")
        return values
