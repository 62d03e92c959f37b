"""The sections on the model, the sample and the list of items."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayesirt.core.data_items import get_item_indices
from bayesirt.data.recoding import IS_REFLECTED, LOWEST_CODE
from bayesirt.data.score_codes import IS_MAPPED, list_score_codes
from bayesirt.errors import format_labels
from bayesirt.reports.analyses import Analyses
from bayesirt.reports.blocks import Block, Facts, Preformatted, Text, build_tables


def describe_model(analyses: Analyses) -> Iterator[Block]:
    yield Preformatted(repr(analyses.fit))


def describe_sample(analyses: Analyses) -> Iterator[Block]:
    attrs, fit, data = analyses.classical_statistics.attrs, analyses.fit, analyses.fit.data
    booklets = {items.tobytes() for items in np.split(data.cells.item, data.cells.start[1:-1])} - {b""}
    lengths = np.diff(data.cells.start)
    facts = {
        "Persons": f"{data.n_persons:,}",
        "Persons without responses": f"{attrs['n_without_responses']:,}",
        "Persons with a zero score": f"{attrs['n_zero_scores']:,}",
        "Persons with a perfect score": f"{attrs['n_perfect_scores']:,}",
        "Items": f"{data.n_items:,}, of which {np.sum(data.max_score > 1):,} are polytomous",
        "Responses": f"{data.n_responses:,}, or {data.n_responses / data.n_persons / data.n_items:.0%} of "
        "all combinations of persons and items",
        "Responses per person": _format_range(lengths[lengths > 0]),
        "Responses per item": _format_range(data.category_counts.sum(axis=1)),
        "Distinct sets of answered items": f"{len(booklets):,}",
        "Sampling weights": "used" if fit.weighted else "not used",
    }
    if (design := data.design) is not None:
        facts["Survey"] = (
            f"{len(np.unique(design.unit)):,} sampling units, {design.n_replicates:,} replicates"
        )
    if subsets := attrs["disconnected_subsets"]:
        facts["Item sets without common persons"] = "; ".join(format_labels(items, 3) for items in subsets)
    yield Facts(facts)
    if data.credit:
        yield Text(data.credit)


def list_items(analyses: Analyses) -> Iterator[Block]:
    model, items = analyses.fit.model, analyses.fit.data.items
    families = dict(zip(get_item_indices(model), model.measurement.virtual_items.families, strict=False))
    columns = {
        "Family": [families[k].name if k in families else "" for k in range(len(items))],
        "Scores": [f"0 to {max_score}" for max_score in items["max_score"]],
        "Codes": [f"{codes[0]} to {codes[-1]}" if codes else "" for codes in list_score_codes(items)],
    }
    item_columns = items.drop(columns=["max_score", LOWEST_CODE, IS_REFLECTED, IS_MAPPED], errors="ignore")
    # As text, so that years and codes keep their digits.
    texts = item_columns.astype(object).where(item_columns.notna(), "").map(_format_cell)
    yield from build_tables(pd.concat([pd.DataFrame(columns, items.index), texts], axis=1))


def _format_cell(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _format_range(counts: np.ndarray) -> str:
    if not np.ptp(counts):
        return f"{counts[0]:,}"
    return f"{counts.min():,} to {counts.max():,}, with a median of {np.median(counts):,.0f}"
