"""The sections on the distribution of ability and the precision of its measurement."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.core.requirements import check_ordered_scores
from bayesirt.diagnostics import summarise_variances
from bayesirt.dimensions import dimension_correlations, dimension_table, general_share
from bayesirt.errors import ModelError
from bayesirt.plots import plot_information
from bayesirt.plots.svg import render_svg
from bayesirt.reports.analyses import Analyses
from bayesirt.reports.blocks import Block, Facts, Figure, Text, build_tables, format_number, merge_errors
from bayesirt.results import Fit
from bayesirt.results.cell_sizes import MIN_CELL_SIZE
from bayesirt.scoring import reliability
from bayesirt.standards import classes

_ITEMS_PER_MAP, _MAX_MAP_COUNT, _MAP_SIZE = 50, 12, (7.2, 4.2)


def describe_population(analyses: Analyses) -> Iterator[Block]:
    calibration, model = analyses.calibration, analyses.fit.model
    distribution, effects = model.distribution, model.effects
    sources: dict[str, Callable[[Fit], pd.DataFrame]] = {
        "Ability": partial(_tabulate_groups, analyses.fit),
        "Coefficients": Fit.coefficients,
        "Latent classes": lambda _: classes(analyses.fit),
        "Dimensions": dimension_table,
        "Correlations of the dimensions": dimension_correlations,
        "Share of the general factor": general_share,
    }
    if not model.measurement.loadings.is_unidimensional and not distribution.group_columns:
        del sources["Ability"]  # "Dimensions" has the same columns.
    if effects.random_terms:
        sources["Random effects"] = summarise_variances
    for caption, compute_table in sources.items():
        with suppress(ModelError):  # Each model has only some of these tables.
            yield from build_tables(merge_errors(compute_table(calibration)), caption=caption)
    if distribution.predictor_columns or (distribution.cluster_columns and effects.is_general):
        yield Text(
            "The means and SDs of ability are conditional on the model's predictors and random effects."
        )
    if distribution.group_columns or distribution.predictor_columns:
        yield Text(f"Any group or level of a predictor with fewer than {MIN_CELL_SIZE} persons is withheld.")


def tabulate_reliability(analyses: Analyses) -> Iterator[Block]:
    fit, attrs, values = analyses.fit, analyses.classical_statistics.attrs, dict[str, Any]()
    for method in ("eap", "wle"):
        with suppress(ModelError):
            result, label = reliability(fit, method), f"{method.upper()} reliability"
            by_dimension = isinstance(result, pd.Series) and {f"{label} of {k}": v for k, v in result.items()}
            values |= by_dimension or {label: result}
    with suppress(ModelError):
        check_ordered_scores(fit.model, "Alpha")
        values["Cronbach's alpha, unweighted"] = attrs["alpha"]
    yield Facts({name: format_number(value) for name, value in values.items() if np.isfinite(value)})


def draw_information(analyses: Analyses) -> Iterator[Block]:
    fit = analyses.fit
    caption = "The information of all items together, with its interval."
    if fit.data.n_responses < fit.data.n_persons * fit.data.n_items:
        caption += " Persons who answered only some of the items are measured less precisely."
    yield Figure(render_svg(partial(plot_information, fit), f"{analyses.id_salt}information"), caption)


def draw_wright_map(analyses: Analyses) -> Iterator[Block]:
    wright_map = analyses.wright_map
    count = len(wright_map.labels)
    if (page_count := math.ceil(count / _ITEMS_PER_MAP)) > _MAX_MAP_COUNT:
        raise ModelError(
            f"The fit has {count:,} distinct curves (maximum {_ITEMS_PER_MAP * _MAX_MAP_COUNT}). Draw a "
            "selection with `plot_wright_map(fit, items=...)`."
        )
    for columns in np.array_split(np.arange(count), page_count):
        start, stop = columns[0], columns[-1] + 1
        svg = render_svg(
            partial(wright_map.draw_figure, slice(start, stop), _MAP_SIZE), f"{analyses.id_salt}map {start}"
        )
        yield Figure(svg, f"Items {start + 1} to {stop} of {count}, with their Thurstonian thresholds.")


def _tabulate_groups(fit: Fit, calibration: Fit) -> pd.DataFrame:
    table, model = calibration.population(), fit.model
    if not model.distribution.group_columns:
        return table
    if fit.data.n_persons:
        codes, labels = fit.data.grouping(model.distribution.group_columns)
        counts = pd.Series(np.bincount(codes), labels)
        table.insert(0, "persons", counts.reindex(table.index.get_level_values("group")).to_numpy())
    return table.rename_axis(["/".join(map(str, model.distribution.group_columns)), *table.index.names[1:]])
