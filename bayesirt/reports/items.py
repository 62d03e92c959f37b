"""The tables by item, and their flags."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.core.data_items import get_item_indices
from bayesirt.data.score_codes import list_score_codes
from bayesirt.diagnostics.item_statistics import DEFAULT_INFIT_RANGE, LARGE_RMSD
from bayesirt.dimensions import summarise_slopes
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.measurement.columns import is_gap
from bayesirt.reports.analyses import SMALL_ITEM_REASON, Analyses
from bayesirt.reports.blocks import Block, Text, build_tables, format_number, format_p_value, merge_errors
from bayesirt.reports.diagnostics import list_estimation_problems

_CLASSICAL_HEADERS = {
    "n": "Responses",
    "mean": "Mean score",
    "proportion": "Mean / maximum",
    "item_rest": "Item-rest correlation",
    "shares": "Shares by score or code",
}
_FIT_HEADERS = {
    "infit": "Infit",
    "infit_t": "Infit t",
    "outfit": "Outfit",
    "outfit_t": "Outfit t",
    "rmsd": "RMSD",
    "md": "Mean deviation",
    "s_x2": "S-X²",
    "s_x2_df": "df",
    "s_x2_p": "p",
    "reason": "Flag",
}
_DISTRACTOR_HEADERS = {
    "is_key": "Key",
    "n": "Responses",
    "share": "Share",
    "item_rest": "Correlation with the rest score",
    "reason": "Flag",
}


def collect_flags(analyses: Analyses) -> pd.DataFrame:
    """Return the reasons by flagged item, with a column for each check that the fit supports."""
    flags = {"Data": pd.Series(SMALL_ITEM_REASON, analyses.small_items)}
    with suppress(DataError, ModelError):
        flags["Data"] = flags["Data"].combine_first(_select_classical_statistics(analyses)["flag"])
    with suppress(DataError, ModelError):
        flags["Item fit"] = analyses.item_fit["reason"]
    with suppress(DataError, ModelError):
        options = analyses.distractors.query("flag").reset_index("option")
        reasons = "option " + options["option"].astype("str") + ": " + options["reason"]
        flags["Distractors"] = reasons.groupby(level="item").agg("; ".join)
    with suppress(DataError, ModelError):
        flags["Local dependence"] = _list_dependent_items(analyses)
    item_ids = analyses.fit.data.item_ids
    table = pd.DataFrame({name: reasons.reindex(item_ids) for name, reasons in flags.items()}).fillna("")
    return table[(table != "").any(axis=1)]


def list_flags(analyses: Analyses) -> Iterator[Block]:
    yield from (Text(f"Estimation: {problem}") for problem in list_estimation_problems(analyses.fit))
    analyses.check_responses()
    flags = collect_flags(analyses)
    checks = ", ".join(name.lower() for name in flags)
    yield Text(f"Flagged items: {len(flags):,} of {analyses.fit.data.n_items:,}. Checks made: {checks}.")
    if len(flags):
        yield from build_tables(flags)


def tabulate_classical_statistics(analyses: Analyses) -> Iterator[Block]:
    table, data = _select_classical_statistics(analyses), analyses.fit.data
    if data.max_score.max() > 1:
        rows = zip(data.category_counts, data.max_score, list_score_codes(data.items), strict=True)
        shares = [_format_shares(counts[: max_score + 1], codes) for counts, max_score, codes in rows]
        table = table.assign(shares=pd.Series(shares, data.item_ids))
    else:
        table = table.drop(columns="proportion")
    code_headers = {
        name: name.replace("_", ": ", 1).replace("_", " ").capitalize()
        for name in table.filter(regex="^(missing|wrong)_")
        if table[name].any()
    }
    yield Text("These statistics are unweighted.")
    yield from build_tables(
        table, _CLASSICAL_HEADERS | code_headers | {"flag": "Flag"}, is_flagged=table["flag"] != ""
    )


def tabulate_parameters(analyses: Analyses) -> Iterator[Block]:
    fit, is_small = analyses.fit, pd.DataFrame({"is_small": analyses.is_small_curve})
    is_small = fit.model.measurement.item_map.format_table(is_small)
    table = merge_errors(fit.items()[~is_small["is_small"].to_numpy()])
    error = "standard errors" if fit.is_optimum else "posterior SDs"
    yield Text(f"Estimates on the scale of the fit, with {error} in parentheses. Fixed values have none.")
    yield from build_tables(table[[name for name in table if not is_gap(name)]])
    if "cross_slope" in fit.get_names():
        slopes = summarise_slopes(fit)
        is_shown = slopes.index.get_level_values("item").duplicated(keep=False)
        is_shown &= ~slopes.index.isin(fit.model.get_labels("slope")[analyses.is_small_curve], level="item")
        yield from build_tables(merge_errors(slopes[is_shown]), caption="Items with cross-loadings")


def tabulate_item_fit(analyses: Analyses) -> Iterator[Block]:
    table = analyses.item_fit
    yield Text(
        f"An item is flagged if its infit is outside {DEFAULT_INFIT_RANGE[0]} to {DEFAULT_INFIT_RANGE[1]}, "
        f"its RMSD is above {LARGE_RMSD}, or it discriminates weakly or in reverse, and this is significant."
    )
    if "s_x2" in table:
        table = table.assign(
            s_x2_df=table["s_x2_df"].map(partial(format_number, decimals=0)),
            s_x2_p=table["s_x2_p"].map(format_p_value),
        )
    yield from build_tables(table, _FIT_HEADERS, is_flagged=table["flag"])


def tabulate_distractors(analyses: Analyses) -> Iterator[Block]:
    table = analyses.distractors.rename_axis(["item", "Option"])
    yield from build_tables(table, _DISTRACTOR_HEADERS, is_flagged=table["flag"])


def _list_dependent_items(analyses: Analyses) -> pd.Series:
    model, pairs = analyses.fit.model, analyses.item_pairs.query("flag").index
    item_by_curve = dict(
        zip(model.model_data.data.item_ids, model.data.item_ids[get_item_indices(model)], strict=True)
    )
    partners: dict[Any, list[Any]] = {}
    for pair in pairs:
        for curve, other in (pair, pair[::-1]):
            partners.setdefault(item_by_curve[curve], []).append(other)
    return pd.Series(
        {item: f"with {format_labels(others, 3)}" for item, others in partners.items()}, dtype="str"
    )


def _select_classical_statistics(analyses: Analyses) -> pd.DataFrame:
    table, curves = analyses.drop_small_items(analyses.classical_statistics), analyses.fit.model.measurement
    if curves.virtual_items.is_nominal.any():
        # Nominal scores have no order, and therefore no mean or correlation.
        flag = table["flag"].str.replace(r"(; )?negative item-rest.*", "", regex=True)
        return table.drop(columns=["mean", "proportion", "item_rest"]).assign(flag=flag)
    return table


def _format_shares(counts: np.ndarray, codes: list[int] | None) -> str:
    pairs = sorted(zip(codes or range(len(counts)), counts / max(counts.sum(), 1), strict=True))
    return ", ".join(f"{code}:\N{NO-BREAK SPACE}{share:.0%}" for code, share in pairs)
