"""Running an analysis of one ability on each dimension of a fit with several."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, cast

import numpy as np
import pandas as pd

from bayesirt.aliases import ItemSelector, Label
from bayesirt.core.data_items import find_curve_indices
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.labels import find_indices
from bayesirt.latent.model_data import align_items
from bayesirt.models.multidimensional.marginals import list_dimension_items, select_dimension
from bayesirt.results import Fit


def is_multidimensional(fit: object) -> bool:
    return isinstance(fit, Fit) and not fit.model.measurement.loadings.is_unidimensional


def run_by_dimension[F: Callable[..., Any]](analysis: F) -> F:
    """Decorate a function of `fit` so that, for several abilities, it returns `analyse_dimensions`."""

    @wraps(analysis)
    def run_analysis(*arguments: Any, **options: Any) -> object:
        if not is_multidimensional(arguments[0] if arguments else options.get("fit")):
            return analysis(*arguments, **options)
        signature = inspect.signature(analysis, annotation_format=Format.STRING)
        return analyse_dimensions(analysis, **signature.bind(*arguments, **options).arguments)

    return cast(F, run_analysis)


def analyse_dimensions(analysis: Callable[..., Any], fit: Fit, **options: Any) -> pd.DataFrame:
    """Concatenate the results on each dimension's marginal fit.

    The options `items`, `anchors` and `data` are restricted to the dimension's items. A dimension with none
    of `items`, or without responses in `data`, is omitted.
    """
    items, anchors, data = map(options.get, ("items", "anchors", "data"))
    data = None if data is None or data is fit.data else align_items(data, fit.data)
    if anchors is not None:
        anchors = fit.data.item_ids[find_indices(anchors, fit.data.item_ids, "item")]
    results = {}
    for name, labels in list_dimension_items(fit.model, find_curve_indices(fit.model, items)).items():
        marginal, changes = select_dimension(fit, name), dict[str, Any]()
        item_ids = marginal.data.item_ids
        if items is not None:
            changes["items"] = labels
        if anchors is not None:
            changes["anchors"] = anchors[anchors.isin(item_ids)].tolist() or None
        if "data" in options:
            changes["data"] = None if data is None else data.select(items=item_ids)
            if data is not None and data.n_responses and not changes["data"].n_responses:
                continue
        try:
            results[name] = analysis(marginal, **options | changes)
        except (DataError, ModelError) as error:
            raise type(error)(f"In dimension {format_labels([name])}: {error}") from None
    if not results:
        raise DataError("The `items=` selection leaves no items.")
    return _concatenate_results(results)


def resolve_dimension(fit: Fit, dimension: Label | None, items: ItemSelector | None) -> Fit:
    """Return the marginal fit of `dimension`, or of the one dimension that has all `items`."""
    dimension = find_dimension(fit, dimension, items)
    return fit if dimension is None else select_dimension(fit, dimension)


def find_dimension(fit: Fit, dimension: Label | None, items: ItemSelector | None) -> Label | None:
    """Return `dimension`, or the one dimension that has all `items`. A unidimensional fit gives None."""
    if dimension is None and is_multidimensional(fit):
        dimension, *others = list_dimension_items(fit.model, find_curve_indices(fit.model, items)) or [None]
        if others:
            raise ModelError(
                f"The items measure the dimensions {format_labels([dimension, *others])}, which have "
                f"separate scales. Choose one, as in dimension={dimension!r}."
            )
    return dimension


def _concatenate_results(results: Mapping[Label, Any]) -> pd.DataFrame:
    """Add the level ``dimension``: after ``person``, and otherwise first. Unequal attrs become mappings."""
    first = next(iter(results.values()))
    if not isinstance(first, pd.DataFrame):
        table = pd.DataFrame(list(results.values()), pd.Index(list(results), name="dimension"))
    else:
        table = pd.concat(results, names=["dimension"])
    if table.index.names == ["dimension", "person"]:
        table = table.swaplevel().iloc[np.arange(len(table)).reshape(len(results), -1).T.ravel()]
    for key, value in first.attrs.items():
        values = {name: result.attrs.get(key) for name, result in results.items()}
        table.attrs[key] = value if all(np.array_equal(v, value) for v in values.values()) else values
    return table
