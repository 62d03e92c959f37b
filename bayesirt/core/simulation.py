"""Simulated responses."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.core.model import LatentVariableModel
from bayesirt.data import Responses
from bayesirt.latent import LatentDraw
from bayesirt.parameters import Values

# The number of probabilities in one chunk of cells, so that it fits in the CPU cache.
_CHUNK_VALUE_COUNT = 1 << 17


def draw_scores(
    model: LatentVariableModel, values: Values, persons: LatentDraw, rng: np.random.Generator
) -> np.ndarray:
    """Return a score for each observed cell of the model's data."""

    def compute_log_probabilities(person: np.ndarray, item: np.ndarray) -> np.ndarray:
        class_index = None if persons.class_index is None else persons.class_index[person]
        return model.measurement.compute_response_log_probabilities(
            values, item, persons.abilities[..., person], class_index
        )

    return draw_cell_scores(model.model_data.data, compute_log_probabilities, rng)


def draw_cell_scores(
    data: Responses,
    compute_log_probabilities: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """`compute_log_probabilities` maps the person and item indices of cells to scores × cells."""
    cells, scores = data.cells, np.zeros(data.n_responses, np.int8)
    chunk_size = _CHUNK_VALUE_COUNT // (int(data.max_score.max()) + 1)
    for start in range(0, len(scores), chunk_size):
        stop = min(start + chunk_size, len(scores))
        first, last = np.searchsorted(cells.start, [start, stop - 1], side="right") - 1
        person = np.arange(first, last + 1).repeat(np.diff(cells.start[first : last + 2].clip(start, stop)))
        item = cells.item[start:stop]
        categories = draw_categories(compute_log_probabilities(person, item), rng)
        scores[start:stop] = np.minimum(categories, data.max_score[item])
    return scores


def draw_categories(log_probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a row index for each column of `log_probabilities`."""
    remaining = rng.random(log_probabilities.shape[1])
    categories = np.zeros(log_probabilities.shape[1], np.int8)
    for row in compute_exp(log_probabilities[:-1]):
        remaining -= row
        categories += remaining > 0
    return categories


def draw_persons(model: LatentVariableModel, values: Values, rng: np.random.Generator) -> LatentDraw:
    """Draw new persons with the covariates of the model's data."""
    return model.distribution.draw_persons(values, model.model_data.covariates, rng)


def simulate_data(
    model: LatentVariableModel, values: Values, rng: np.random.Generator, persons: LatentDraw | None = None
) -> Responses:
    """Return the model's data with scores under `values`, and the true values as further columns."""
    data, persons = model.data, persons or draw_persons(model, values, rng)
    item_values = {name: array for name, array in values.items() if _is_by_item(model.get_labels(name), data)}
    return (
        data.with_scores(draw_scores(model, values, persons, rng))
        .with_items(pd.DataFrame(item_values, data.item_ids).add_prefix("true_"))
        .with_persons(pd.DataFrame(persons.true_values, data.person_ids))
    )


def _is_by_item(labels: pd.Index, data: Responses) -> bool:
    return labels.name == "item" and labels.equals(data.item_ids)
