"""Responses as an observed variable of a user's PyMC model."""

from bayesirt.models.item_responses.law import ItemResponsesLaw, ItemResponsesTerm, find_item_responses
from bayesirt.models.item_responses.variable import ItemResponses

__all__ = ["ItemResponses", "ItemResponsesLaw", "ItemResponsesTerm", "find_item_responses"]
