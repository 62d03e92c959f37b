"""Summaries and scores of a fit with several abilities."""

from bayesirt.dimensions.change import estimate_change, estimate_growth, score_change
from bayesirt.dimensions.scores import dimension_scores
from bayesirt.dimensions.summaries import (
    dimension_correlations,
    dimension_table,
    general_share,
    summarise_slopes,
)
from bayesirt.models.multidimensional.marginals import select_dimension

__all__ = [
    "dimension_correlations",
    "dimension_scores",
    "dimension_table",
    "estimate_change",
    "estimate_growth",
    "general_share",
    "score_change",
    "select_dimension",
    "summarise_slopes",
]
