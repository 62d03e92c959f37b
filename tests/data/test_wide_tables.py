"""Tables with many columns."""

import numpy as np
import pandas as pd
import pytest

from bayesirt.data import Responses, binary_table, item_checks
from bayesirt.errors import DataError


@pytest.mark.parametrize("missing_columns", [slice(0), slice(25, 40), slice(None)])
def test_binary_blocks_equal_the_scoring_of_each_column(missing_columns, monkeypatch):
    monkeypatch.setattr(binary_table, "_BLOCK_CELL_COUNT", 300)
    rng = np.random.default_rng(0)
    scores, is_missing = rng.integers(2, size=(30, 50)) * 1.0, rng.random((30, 50)) < 0.7
    scores[:, missing_columns][is_missing[:, missing_columns]] = np.nan
    frame = (
        pd.DataFrame(scores).add_prefix("i").assign(flag=rng.random(30) < 0.5, count=rng.integers(2, size=30))
    )
    actual, expected = Responses.from_wide(frame), Responses.from_wide(frame.astype(object))
    np.testing.assert_equal(tuple(binary_table.read_binary_cells(frame)), tuple(expected.cells))
    pd.testing.assert_frame_equal(actual.items, expected.items)


@pytest.mark.parametrize("value", [2, -1, 0.5, np.inf])
def test_other_value_is_not_read_as_binary(value):
    assert binary_table.read_binary_cells(pd.DataFrame([[0, 1, np.nan], [1, 0, value]])) is None


def test_total_is_found_among_more_columns_than_are_tested(monkeypatch):
    monkeypatch.setattr(item_checks, "MAX_SUM_CHECK_CELL_COUNT", 1)
    frame = pd.DataFrame(np.random.default_rng(0).integers(np.arange(90) % 2 + 2, size=(60, 90))).add_prefix(
        "i"
    )
    with pytest.raises(DataError, match="'subtotal': it is the sum of the columns"):
        Responses.from_wide(frame.assign(subtotal=frame.iloc[:, :3].sum(axis=1)))


@pytest.mark.filterwarnings("error")
def test_hundreds_of_item_columns_are_added_without_a_warning():
    data = Responses.from_wide(pd.DataFrame(np.eye(3)))
    table = pd.DataFrame(np.arange(600).reshape(3, -1), data.item_ids[::-1]).add_prefix("gap")
    assert data.with_items(table).items["gap199"].tolist() == [599, 399, 199]
