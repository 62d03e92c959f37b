"""The distribution of each response, given the same person's other responses."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from bayesirt._backend import compile_kernel
from bayesirt._backend.elementary import exp
from bayesirt._backend.ufuncs import compute_exp
from bayesirt.core.simulation import draw_categories
from bayesirt.data import Cells, Responses
from bayesirt.latent import ModelData
from bayesirt.parameters import Values
from bayesirt.progress import track_progress
from bayesirt.quadrature import Grid
from bayesirt.results.draws import ModelDraws

_CHUNK_CELL_COUNT = 1 << 23
# A smaller term does not change a sum in double precision.
_MAX_LOG_RATIO = 40


def predict_each_response(
    fit: ModelDraws, draws: Sequence[Values], rng: np.random.Generator, progressbar: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the conditional log-probability of each observed score, and a predicted score: draws × cells.

    A score's probability is proportional to the marginal likelihood of the person's pattern with that score
    in the cell. This needs only `Quadrature.compute_loglik`, so it holds for every model. That takes time
    quadratic in the test's length, so a grid instead divides each response out of the person's posterior.
    """
    model_data, cells = fit.model.model_data, fit.model.model_data.data.cells
    loglik = np.empty((len(draws), len(cells.score)))
    predictions = np.empty(loglik.shape, np.int8)
    if isinstance(fit.quadrature, Grid):
        for index in track_progress(range(len(draws)), "Predicting responses", progressbar):
            nodes, log_table, log_weights = fit.model.compute_node_table(
                draws[index], model_data, fit.quadrature
            )
            log_table = np.ascontiguousarray(log_table).reshape(-1, model_data.data.n_items, len(nodes))
            prior = np.ascontiguousarray(log_weights), model_data.covariates.codes.astype(np.int64)
            loglik[index], scores = _predict_from_nodes(
                *cells, log_table, compute_exp(log_table), *prior, rng
            )
            predictions[index] = np.minimum(scores, model_data.data.max_score[cells.item])
        return loglik, predictions
    chunks = _split_cells(model_data)

    def iterate_steps() -> Iterator[tuple[np.ndarray, ModelData, np.ndarray, int]]:
        for chunk in chunks:
            variants, is_score = _build_variants(model_data, chunk)
            yield from ((chunk, variants, is_score, index) for index in range(len(draws)))

    steps = iterate_steps()
    for _ in track_progress(range(len(chunks) * len(draws)), "Predicting responses", progressbar):
        chunk, variants, is_score, index = next(steps)
        pattern_loglik = fit.model.compute_pattern_loglik(draws[index], fit.quadrature, variants)
        log_probabilities = np.full(is_score.shape, -np.inf)
        log_probabilities[is_score] = pattern_loglik[variants.plan.pattern]
        log_probabilities = log_softmax(log_probabilities, axis=0)
        loglik[index, chunk] = log_probabilities[cells.score[chunk], np.arange(len(chunk))]
        predictions[index, chunk] = np.minimum(
            draw_categories(log_probabilities, rng), model_data.data.max_score[cells.item[chunk]]
        )
    return loglik, predictions


@compile_kernel(fastmath={"reassoc", "contract"})
def _predict_from_nodes(
    start: np.ndarray,
    item: np.ndarray,
    score: np.ndarray,
    log_table: np.ndarray,
    table: np.ndarray,
    log_weights: np.ndarray,
    prior_index: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return one draw of `predict_each_response`. The tables are scores × items × nodes."""
    loglik, predictions = np.empty(len(item)), np.zeros(len(item), np.int8)
    for person in range(len(prior_index)):
        joint, min_term = log_weights[prior_index[person]].copy(), np.zeros(table.shape[2])
        for cell in range(start[person], start[person + 1]):
            terms = log_table[score[cell], item[cell]]
            for node in range(len(joint)):
                joint[node] += terms[node]
                min_term[node] = min(min_term[node], terms[node])
        # The other nodes are negligible whichever response is removed.
        lower, upper, threshold = 0, len(joint), joint.max() - _MAX_LOG_RATIO
        while joint[lower] - min_term[lower] < threshold:
            lower += 1
        while joint[upper - 1] - min_term[upper - 1] < threshold:
            upper -= 1
        joint, rest = joint[lower:upper], joint[lower:upper].copy()
        log_marginal = _exponentiate_in_place(rest)
        for cell in range(start[person], start[person + 1]):
            terms = log_table[score[cell], item[cell], lower:]
            for node in range(len(joint)):
                rest[node] = joint[node] - terms[node]
            loglik[cell], remainder = log_marginal - _exponentiate_in_place(rest), rng.random()
            for k in range(len(table) - 1):
                probability = table[k, item[cell], lower:]
                for node in range(len(joint)):
                    remainder -= rest[node] * probability[node]
                if remainder <= 0:
                    break
                predictions[cell] += 1
    return loglik, predictions


@compile_kernel(fastmath={"reassoc", "contract", "nnan", "nsz"}, error_model="numpy")
def _exponentiate_in_place(values: np.ndarray) -> float:
    """Replace `values` by their softmax, and return their log-sum-exp."""
    maximum, total = -np.inf, 0.0
    for k in range(len(values)):
        maximum = values[k] if values[k] > maximum else maximum
    for k in range(len(values)):
        values[k] = exp(max(values[k] - maximum, -2 * _MAX_LOG_RATIO))
        total += values[k]
    for k in range(len(values)):
        values[k] *= 1 / total
    return maximum + np.log(total)


def _split_cells(model_data: ModelData) -> list[np.ndarray]:
    """Return chunks of cell indices whose variants have about `_CHUNK_CELL_COUNT` cells in all."""
    data, counts = model_data.data, model_data.response_counts
    sizes = counts.repeat(counts) * (data.max_score[data.cells.item] + 1)
    boundaries = np.flatnonzero(np.diff(sizes.cumsum() // _CHUNK_CELL_COUNT)) + 1
    return np.split(np.arange(len(sizes)), boundaries)


def _build_variants(model_data: ModelData, cell_indices: np.ndarray) -> tuple[ModelData, np.ndarray]:
    """Return a copy of the person for each score of each cell, and the scores × cells mask of those."""
    data, cells = model_data.data, model_data.data.cells
    max_score = data.max_score[cells.item[cell_indices]]
    is_score = np.arange(max_score.max() + 1)[:, None] <= max_score
    score, column = np.nonzero(is_score)
    changed_cell = cell_indices[column]
    person = np.searchsorted(cells.start, changed_cell, side="right") - 1
    counts = model_data.response_counts[person]
    start = np.cumulative_sum(counts, include_initial=True)
    offset = cells.start[person] - start[:-1]
    source = offset.repeat(counts) + np.arange(start[-1])
    scores = cells.score[source]
    scores[changed_cell - offset] = score
    variants = Responses(
        Cells(start, cells.item[source], scores), pd.DataFrame(index=pd.RangeIndex(len(person))), data.items
    )
    return ModelData(variants, model_data.covariates.select_persons(person)), is_score
