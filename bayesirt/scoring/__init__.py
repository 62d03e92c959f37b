"""Abilities, plausible values and information, from a fit's draws."""

from bayesirt.scoring.estimates import abilities, reliability
from bayesirt.scoring.imputation import ability_draws, plausible_values
from bayesirt.scoring.precision import information
from bayesirt.scoring.raw_scores import score_table

__all__ = ["abilities", "ability_draws", "information", "plausible_values", "reliability", "score_table"]
