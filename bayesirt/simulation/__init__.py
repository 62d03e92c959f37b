"""Responses from an item table, and parameter recovery studies."""

from bayesirt.simulation.recovery import run_recovery_study
from bayesirt.simulation.responses import simulate_responses

__all__ = ["run_recovery_study", "simulate_responses"]
