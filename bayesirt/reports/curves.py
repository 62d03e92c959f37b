"""The coordinates of the item characteristic curves, which the template draws.

A matplotlib panel for each of 300 items would take ten times the time and the space.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesirt.core.data_items import get_item_indices
from bayesirt.core.distinct_curves import label_distinct_curves
from bayesirt.data.score_codes import list_score_codes
from bayesirt.diagnostics import empirical_curves
from bayesirt.reports.analyses import Analyses
from bayesirt.reports.blocks import Block, Text, format_number
from bayesirt.reports.items import collect_flags
from bayesirt.results import Fit
from bayesirt.scoring.densities import build_ability_grid

_MAX_PANEL_COUNT, _GRID_STEP = 1000, 3
_MIN_BAND_SIZE, _TARGET_BAND_SIZE = 5, 40


class ScoreCurve(NamedTuple):
    """SVG path data, and the position of the label."""

    score: int
    label: str
    line: str
    dots: str
    label_position: tuple[int, int]


class Panel(NamedTuple):
    title: str
    flag: str
    curves: list[ScoreCurve]


@dataclass
class CurvePanels(Block):
    kind = "curves"
    width, height = 400, 240
    #: The label at each x coordinate.
    ticks: dict[int, str]
    panels: list[Panel]


def draw_item_curves(analyses: Analyses) -> Iterator[Block]:
    fit, model = analyses.fit, analyses.fit.model
    curve_indices = np.flatnonzero(~analyses.is_small_curve)
    theta = build_ability_grid(fit)[::_GRID_STEP]
    probabilities = np.exp(model.curves.compute_log_probabilities(fit.point, theta, item=curve_indices)[0])
    panel_codes, titles = pd.factorize(label_distinct_curves(model, fit.point, curve_indices))
    observed = _pool_observed_shares(fit, curve_indices, panel_codes) if fit.data.n_responses else {}
    flags = {item: "; ".join(filter(None, row)) for item, row in collect_flags(analyses).iterrows()}
    score_codes, panels = list_score_codes(fit.data.items), []

    def scale_x(abilities: np.ndarray) -> np.ndarray:
        return np.interp(abilities, theta[[0, -1]], [0, CurvePanels.width]).round().astype(int)

    def scale_y(shares: np.ndarray) -> np.ndarray:
        return (CurvePanels.height * (1 - shares)).round().astype(int)

    x, rows = scale_x(theta), np.unique(panel_codes, return_index=True)[1][:_MAX_PANEL_COUNT]
    for panel, (row, item) in enumerate(zip(rows, get_item_indices(model)[curve_indices[rows]], strict=True)):
        max_score, codes, curves = fit.data.max_score[item], score_codes[item], []
        for score in range(max_score + 1) if max_score > 1 else [1]:
            y = scale_y(probabilities[score, row])
            abilities, shares = observed.get((panel, score), np.empty((2, 0)))
            peak = 2 + y[2:-2].argmin()
            curve = ScoreCurve(
                score if max_score > 1 else 0,
                str(codes[score]) if codes else str(score) * int(max_score > 1),
                "M" + " ".join(map("{},{}".format, x, y, strict=True)),
                "".join(map("M{},{}h0".format, scale_x(abilities), scale_y(shares), strict=True)),
                (x[peak], y[peak]),
            )
            curves.append(curve)
        panels.append(Panel(str(titles[panel]), flags.get(fit.data.item_ids[item], ""), curves))
    step = max(round(np.ptp(theta) / 6), 1)
    ticks = step * np.arange(np.ceil(theta[0] / step), np.floor(theta[-1] / step) + 1)
    yield Text(
        "Lines are the probability of each score against ability, on the scale of the fit. A dichotomous "
        "item shows its higher score only."
        + " Dots are the observed shares in bands of ability."
        * bool(observed)
    )
    if len(titles) > len(panels):
        yield Text(f"These are the first {len(panels):,} of {len(titles):,} distinct curves.")
    yield CurvePanels(
        dict(zip(scale_x(ticks), (format_number(tick, 0) for tick in ticks), strict=True)), panels
    )


def _pool_observed_shares(
    fit: Fit, curve_indices: np.ndarray, panel_codes: np.ndarray
) -> dict[tuple[int, int], np.ndarray]:
    """Return a row of abilities and a row of shares by (panel, score), pooled over each panel's curves."""
    data = fit.model.model_data.data
    band_count = int(np.clip(np.median(fit.data.category_counts.sum(axis=1)) / _TARGET_BAND_SIZE, 3, 10))
    table = empirical_curves(fit, band_count).reset_index()
    table["panel"] = table["item"].map(pd.Series(panel_codes, data.item_ids[curve_indices]))
    table[["ability", "observed"]] = table[["ability", "observed"]].mul(table["n"], axis=0)
    sums = table.groupby(["panel", "score", "band"])[["ability", "observed", "n"]].sum()
    sums = sums[sums["n"] >= _MIN_BAND_SIZE]
    means = sums[["ability", "observed"]].to_numpy().T / sums["n"].to_numpy()
    return {key: means[:, rows] for key, rows in sums.groupby(["panel", "score"]).indices.items()}
