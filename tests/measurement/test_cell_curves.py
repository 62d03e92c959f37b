"""The probabilities of cells that are grouped by item."""

import numpy as np
import pytest

from bayesirt.core.simulation import draw_cell_scores
from bayesirt.measurement import cell_curves
from tests.support import create_responses, get_cached_fit, simulate_logistic_frame


@pytest.mark.parametrize("cell_count", [0, 5, 999])
def test_grouped_cells_have_the_probabilities_of_single_cells(cell_count, monkeypatch):
    monkeypatch.setattr(cell_curves, "_MIN_SCORE_COUNT", 2)
    fit, rng = get_cached_fit("timss", "GPCM"), np.random.default_rng(1)
    theta, item = rng.normal(size=(cell_count, 1)), rng.choice([1, 2, 2, 2, 7], cell_count)
    expected = fit.model.curves.compute_log_probabilities(fit.point, theta, item=item)[0][..., 0]
    actual = cell_curves.compute_cell_log_probabilities(fit.model.curves, fit.point, theta, item)
    np.testing.assert_allclose(actual, expected)


def test_chunks_of_cells_have_their_persons(monkeypatch):
    monkeypatch.setattr("bayesirt.core.simulation._CHUNK_VALUE_COUNT", 14)
    frame = simulate_logistic_frame(1, 80, 4)
    data = create_responses(frame.mask(np.random.default_rng(1).random(frame.shape) < 0.5))

    def compute_log_probabilities(person, item):
        return np.where(np.arange(2)[:, None] == (person + item) % 2, 0, -np.inf)

    actual = draw_cell_scores(data, compute_log_probabilities, np.random.default_rng(1))
    np.testing.assert_array_equal(actual, (data.cells.person + data.cells.item) % 2)
