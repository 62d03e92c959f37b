"""The weights of the levels of random effects in the multilevel pseudo-likelihood.

A level's weight is the mean weight of its persons, so their weights relative to it sum to their number: the
second scaling of Rabe-Hesketh & Skrondal (2006). Levels that no person column defines, such as items, have
weight 1. Vectors run over the levels of all random terms.
"""

import numpy as np
from scipy import sparse

from bayesirt.core import LatentVariableModel
from bayesirt.parameters import RandomEffect

#: The graph's input that multiplies each level's log density.
LEVEL_WEIGHT_INPUT = "random_effects.weight"


def compute_level_weights(model: LatentVariableModel) -> np.ndarray:
    model_data = model.model_data
    if not model_data.is_weighted:
        return np.ones(len(model.effects.random_effects.is_free))
    weights = build_averaging_matrix(model) @ model_data.weight
    return np.where(weights > 0, weights, 1)


def find_sampled_levels(model: LatentVariableModel) -> np.ndarray:
    """Return a mask of the levels within one sampling unit, whose variance the design includes."""
    assert model.data.design is not None
    members = build_averaging_matrix(model).tocoo()
    units = sparse.csr_array(
        (members.data, (members.row, model.data.design.unit[members.col])), members.shape
    )
    return np.diff(units.indptr) == 1


def build_averaging_matrix(model: LatentVariableModel) -> sparse.csr_array:
    """Return the matrix that averages over each level's persons with a positive weight: levels × persons."""

    def build_matrix() -> sparse.csr_array:
        members = {term: _find_members(model, term) for term in model.effects.random_terms}
        for block in model.effects.correlations:
            members |= dict.fromkeys(block.terms, sum(members[term] for term in block.terms))
        has_weight = sparse.diags_array((model.model_data.weight > 0) * 1.0)
        indicators = (sparse.vstack(list(members.values()), format="csr") @ has_weight > 0).astype(float)
        return (sparse.diags_array(1 / np.maximum(indicators.sum(axis=1), 1)) @ indicators).tocsr()

    return model.get_cached_value(build_averaging_matrix, build_matrix)


def _find_members(model: LatentVariableModel, term: RandomEffect) -> sparse.csr_array:
    """Return a matrix of levels × persons that is positive where a person belongs to a level."""
    person_count, measurement = model.data.n_persons, model.measurement
    shape = len(term.levels), person_count
    if term.target not in measurement.virtual_items.designs:
        levels = term.encode_levels(model.data.persons, "persons")
        return sparse.csr_array((np.ones(person_count), (levels, np.arange(person_count))), shape)
    if set(term.columns).isdisjoint(measurement.item_map.get_person_columns()):
        return sparse.csr_array(shape)
    design = measurement.virtual_items.designs[term.target][:, model.effects.slices[term]]
    cells = model.model_data.data.cells
    responses = sparse.csr_array(
        (np.ones(len(cells.item)), cells.item, cells.start), (person_count, design.shape[0])
    )
    return (responses @ abs(design)).T.tocsr()
