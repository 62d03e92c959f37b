import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.equating.simulation import FIT_OPTIONS, simulate_frames, stack_frames


def build_responses(names, **columns):
    scores = pd.DataFrame(np.eye(4, len(names)), columns=names)
    return birt.Responses.from_wide(scores.assign(**columns), names)


def test_items_are_matched_by_their_new_names():
    parts = {
        1964: build_responses(["a", "b"]),
        1978: build_responses(["x", "c"]),
        1994: build_responses(["B", "C"]),
    }
    data = birt.stack_occasions(parts, "year", rename={1978: {"x": "b"}, 1994: str.lower})
    assert data.to_wide().count().to_dict() == {"a": 4, "b": 12, "c": 8}


def test_crosswalk_separates_unmapped_items_with_equal_names():
    parts = {year: build_responses(["q1", "q2", "q3"]) for year in (1964, 1978)}
    crosswalk = pd.DataFrame({"1964": ["q1", "q2"], "1978": ["q3", None]}, ["fractions", "angles"])
    wide = birt.stack_occasions(parts, "year", crosswalk=crosswalk).to_wide()
    assert wide.count().to_dict() == {"fractions": 8, "angles": 4, "1964/q3": 4, "1978/q1": 4, "1978/q2": 4}
    assert wide["fractions"].tolist() == [1, 0, 0, 0, 0, 0, 1, 0]


def test_invalid_stacking_arguments_raise():
    parts = {1964: build_responses(["a", "b"]), 1978: build_responses(["a", "c"])}
    with pytest.raises(birt.DataError, match="1978 has no item 'b'"):
        birt.stack_occasions(parts, "year", rename={1978: {"b": "a"}})
    with pytest.raises(birt.DataError, match=r"1978 occur more than once: 'a'"):
        birt.stack_occasions(parts, "year", rename={1978: {"c": "a"}})
    with pytest.raises(birt.DataError, match="no occasion '1987'"):
        birt.stack_occasions(parts, "year", rename={1987: {}})
    graded = parts[1978].with_items(pd.DataFrame({"max_score": [2]}, ["a"]))
    with pytest.raises(birt.DataError, match="'a' are scored differently in 1964 and 1978"):
        birt.stack_occasions(parts | {1978: graded}, "year")


def test_comparable_persons_are_in_cells_that_every_occasion_sampled():
    old = build_responses(["a"], state=list("AABB"), sector="state")
    new = build_responses(["a"], state=["A", "A", "C", None], sector=["state", "private", "state", "state"])
    data = birt.stack_occasions({1: old, 2: new}, "year")
    is_comparable = birt.comparable_persons(data, "year", ["state", "sector"])
    assert is_comparable.index[is_comparable].tolist() == ["1/0", "1/1", "2/0"]
    table = birt.population_table(data, "year", "sector")
    assert table["n"].to_dict() == {1: {"private": 0, "state": 4}, 2: {"private": 1, "state": 3}}
    assert table["share", 2].tolist() == [0.25, 0.75]
    with pytest.raises(birt.DataError, match="No value of 'year' occurs on all"):
        birt.comparable_persons(data, "year", "year")


def test_omissions_on_one_occasion_affect_the_change():
    by_year = {year: frame for year, frame in simulate_frames(0).items() if year < 2010}
    items = by_year[2005].filter(like="q")
    is_omitted = np.random.default_rng(1).random(items.shape) < 0.2
    by_year[2005][items.columns] = items.mask(is_omitted, 9)
    wrong, missing = stack_frames(by_year, wrong=9), stack_frames(by_year, missing=9)
    actual = birt.omission_sensitivity(wrong, missing, "year", method="ml", **FIT_OPTIONS)
    complete = (
        birt.trend(stack_frames(simulate_frames(0)), "year", method="ml", **FIT_OPTIONS)
        .changes["change"]
        .iloc[0]
    )
    assert actual.changes["change_missing"].item() == pytest.approx(complete, abs=4)
    assert actual.changes["difference"].item() > 40
    assert actual.occasions["omitted"].tolist() == pytest.approx([0, is_omitted.mean()])
    assert actual.items.loc[2005, "omitted"].to_numpy() == pytest.approx(is_omitted.mean(axis=0))
    with pytest.raises(birt.DataError, match="without some of its zeros"):
        birt.omission_sensitivity(missing, wrong, "year")
