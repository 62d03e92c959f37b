"""A model that can be constructed again from its data and its arguments."""

import inspect
from abc import ABC, abstractmethod
from functools import cache, partial
from typing import Any, Self

from bayesirt.core.model import LatentVariableModel
from bayesirt.display import format_ascii, format_html
from bayesirt.latent import ModelData


class SpecifiedModel(LatentVariableModel, ABC):
    """Each constructor argument after `data` is an attribute of the same name, and is plain data."""

    def __repr__(self) -> str:
        data, weighted = self.data, ", weighted" * self.model_data.is_weighted
        title = f"{type(self).__name__}: {data.n_persons:,} persons, {data.n_items:,} items{weighted}"
        return "\n".join([title, *self.format_description()])

    __str__ = format_ascii

    def _repr_html_(self) -> str:
        return format_html(repr(self), {})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self.settings), (self.data,)

    @property
    def settings(self) -> dict[str, Any]:
        """The validated arguments, which a saved fit stores."""
        return {name: getattr(self, name) for name in list_setting_names(type(self))}

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return `settings` with any choice that depends on the number of persons made explicit."""
        return self.settings

    def replace(self, **changes: Any) -> Self:
        """Return the model with other arguments."""
        if "layout" in self.settings and changes.keys() & {
            "groups",
            "predictors",
            "school",
            "item_predictors",
        }:
            changes = {"layout": None} | changes
        arguments: dict[str, Any] = {"data": self.data, **self.settings, **changes}
        model = type(self)(**arguments)
        is_recoded = self.effects.is_general or changes.keys() & {"layout", "formula", "free_by_group"}
        if model.data is self.data and not is_recoded:
            model.get_cached_value(ModelData, lambda: self.model_data)
        return model

    def get_ml_model(self) -> Self:
        """Return the model that "ml" fits, which may omit a default constraint."""
        return self

    @abstractmethod
    def check_data(self) -> None: ...


@cache
def list_setting_names(model_class: type) -> list[str]:
    return [name for name in inspect.signature(model_class).parameters if name != "data"]
