"""Links, reporting scales and trends."""

from bayesirt.equating.joint import joint_ml
from bayesirt.equating.linking import Link, link
from bayesirt.equating.omissions import OmissionSensitivity, omission_sensitivity
from bayesirt.equating.published import convert_item_parameters
from bayesirt.equating.reporting import reporting_scale
from bayesirt.equating.scales import Scale
from bayesirt.equating.score_equating import equate_scores
from bayesirt.equating.stacking import comparable_persons, population_table, stack_occasions
from bayesirt.equating.trends import Trend, trend
from bayesirt.scoring.raw_scores import score_table

__all__ = [
    "Link",
    "OmissionSensitivity",
    "Scale",
    "Trend",
    "comparable_persons",
    "convert_item_parameters",
    "equate_scores",
    "joint_ml",
    "link",
    "omission_sensitivity",
    "population_table",
    "reporting_scale",
    "score_table",
    "stack_occasions",
    "trend",
]
