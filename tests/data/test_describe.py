import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from bayesirt import datasets
from bayesirt.data import Responses, find_connected_subsets


def test_statistics_of_complete_data_are_the_classical_ones():
    data = datasets.load("timss")
    wide, table = data.to_wide(), data.describe()
    assert table["n"].eq(1769).all()
    assert np.allclose(table["mean"], wide.mean())
    assert np.allclose(table["proportion"], wide.mean() / wide.max())
    assert np.allclose(table["item_rest"], [wide[q].corr(wide.sum(axis=1) - wide[q]) for q in wide])
    assert table["flag"].eq("").all()
    assert table.attrs["n_zero_scores"] == wide.eq(0).all(axis=1).sum()
    assert table.attrs["n_perfect_scores"] == wide.eq(wide.max()).all(axis=1).sum()
    assert table.attrs["disconnected_subsets"] == []


def test_item_rest_correlation_is_not_confounded_by_booklet_difficulty():
    rng = np.random.default_rng(1)
    difficulty = np.repeat([0, -1.5, 1.5], [1, 8, 8])
    table = (rng.normal(size=(8000, 1)) - difficulty + rng.logistic(size=(8000, 17)) > 0).astype(float)
    table[:4000, 1:9] = table[4000:, 9:] = np.nan
    wide = pd.DataFrame(table)
    within_booklet = np.mean(
        [part[0].corr(part.iloc[:, 1:].sum(axis=1)) for part in (wide[:4000], wide[4000:])]
    )
    assert Responses.from_wide(wide).describe().loc[0, "item_rest"] == pytest.approx(within_booklet, abs=0.01)


def test_flags():
    wide = datasets.load("lsat").to_wide()
    wide = wide.assign(item3=1 - wide["item3"], easy=1, hard=0, unasked=np.nan)
    flags = Responses.from_wide(wide).describe()["flag"]
    assert flags[flags != ""].to_dict() == {
        "item3": "negative item-rest correlation, so possibly reverse-keyed",
        "easy": "everyone scored 1",
        "hard": "everyone scored 0",
        "unasked": "nobody asked",
    }


def test_statistics_are_invariant_to_order_and_empty_persons(incomplete_scores):
    table = Responses.from_wide(incomplete_scores).describe()
    assert (
        table.attrs["without_responses"]
        == incomplete_scores.index[incomplete_scores.isna().all(axis=1)].tolist()
    )
    other = Responses.from_wide(incomplete_scores.dropna(how="all").iloc[::-1, ::-1]).describe()
    assert other.attrs["n_without_responses"] == 0
    assert_frame_equal(other[::-1], table)


def test_subsets_through_persons_and_through_groups():
    rows = [{"a": 0, "c": 0}, {}, {"b": 1}, {"c": 1, "d": 0}]
    data = Responses.from_wide(pd.DataFrame(rows, columns=["unasked", *"abcd"]))

    def list_subsets(codes=None):
        return [
            (items.tolist(), row_indices.tolist())
            for items, row_indices in find_connected_subsets(data, codes)
        ]

    assert list_subsets() == [([1, 3, 4], [0, 3]), ([2], [2])]
    assert list_subsets(np.array([2, 1, 0, 0])) == [([1, 2, 3, 4], [0, 2])]
    assert data.describe().attrs["disconnected_subsets"] == [["a", "c", "d"], ["b"]]
