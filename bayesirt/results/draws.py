"""A model with its draws as arrays: the part of a fit that analyses read."""

from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from bayesirt.core import SpecifiedModel
from bayesirt.core.labelled_draws import check_variables, select_variables
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.latent import ModelData
from bayesirt.quadrature import Quadrature


class ModelDraws:
    """`raw` selects the draws before the corrections for a survey or for uncertain anchors."""

    def __init__(self, model: SpecifiedModel, idata: xr.DataTree) -> None:
        self.model, self.idata = model, idata

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "_idata": self.idata}

    @property
    def idata(self) -> xr.DataTree:
        return self._idata

    @idata.setter
    def idata(self, idata: xr.DataTree) -> None:
        """The draws and the sampler's statistics, as an `xarray.DataTree` for ArviZ."""
        check_variables(self.model, idata)
        self._idata = idata
        for name in ("point", "quadrature", "_values", "_raw_values"):
            self.__dict__.pop(name, None)

    @property
    def data(self) -> Responses:
        """The responses that the model was fitted to."""
        return self.model.data

    @property
    def method(self) -> str:
        """The estimation method, such as "nuts" or "ml"."""
        return self.idata.attrs["method"]

    @property
    def weighted(self) -> bool:
        """Whether the likelihood used sampling weights."""
        return bool(self.idata.attrs.get("weighted", self.model.model_data.is_weighted))

    @property
    def n_draws(self) -> int:
        """The number of draws in all chains together."""
        sizes = self.idata["posterior"].sizes
        return sizes.get("chain", 1) * sizes.get("draw", 1)

    @property
    def is_optimum(self) -> bool:
        return "optimum" in self.idata

    @cached_property
    def quadrature(self) -> Quadrature:
        """The rule under which the model was fitted."""
        return self.model.quadrature.restore_from_attributes(
            self.idata.attrs, self.model.build_integrand(self.point)
        )

    @cached_property
    def point(self) -> dict[str, np.ndarray]:
        """Each variable's optimum or posterior mean."""
        if self.is_optimum:
            return {
                name: v.to_numpy() for name, v in select_variables(self.model, self.idata, "optimum").items()
            }
        return {
            name: np.where((v == v[0]).all(axis=0), v[0], v.mean(axis=0)) for name, v in self._values.items()
        }

    def get_names(self, dimension: str | None = None) -> list[str]:
        """Return the reported variables, or those along one `dimension`."""
        return [name for name, v in self.model.variables.items() if dimension in (None, v.labels.name)]

    def get_values(self, name: str, raw: bool = False) -> np.ndarray:
        """Return a variable's draws by draw and label, with the chains concatenated."""
        return (self._raw_values if raw else self._values)[name]

    def get_draw(self, index: int, raw: bool = False) -> dict[str, np.ndarray]:
        return {name: self.get_values(name, raw)[index] for name in self._values}

    def select_draws(self, count: int, raw: bool = False) -> list[dict[str, np.ndarray]]:
        """Return `count` evenly spaced draws, or all if there are fewer."""
        count = min(count, self.n_draws)
        return [self.get_draw(int(index), raw) for index in (np.arange(count) + 0.5) * self.n_draws / count]

    def get_model_data(self, data: Responses | None) -> ModelData:
        """Return new persons, or by default those that were fitted."""
        if data is None and not self.data.n_persons:
            raise ModelError(
                "This fit was saved with persons=False. It can only score or check new persons, in the calls "
                "that take `data=`."
            )
        return self.model.get_model_data(data)

    @cached_property
    def _values(self) -> dict[str, np.ndarray]:
        return self._read_group("posterior")

    @cached_property
    def _raw_values(self) -> dict[str, np.ndarray]:
        if "posterior_raw" not in self.idata:
            return self._values
        estimates = {name: np.broadcast_to(v, (self.n_draws, len(v))) for name, v in self.point.items()}
        return estimates | self._read_group("posterior_raw")

    def _read_group(self, group: str) -> dict[str, np.ndarray]:
        variables = select_variables(self.model, self.idata, "constant_data")
        variables |= select_variables(self.model, self.idata, group)
        arrays = {name: variables[name].to_numpy() for name in self.model.variables if name in variables}
        return {
            name: np.broadcast_to(array.reshape(-1, array.shape[-1]), (self.n_draws, array.shape[-1]))
            for name, array in arrays.items()
        }
