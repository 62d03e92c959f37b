import numpy as np
import pytest

from bayesirt import datasets
from bayesirt.errors import DataError

SHAPES = {
    "lsat": (1000, 5),
    "fims": (6371, 14),
    "timss": (1769, 11),
    "pisa_math": (565, 11),
    "pisa": (6068, 28),
    "verbal_aggression": (316, 24),
    "ratings": (178, 80),
    "bfi": (2800, 25),
}


@pytest.mark.parametrize("name", datasets.names())
def test_size_and_credit(name):
    data = datasets.load(name)
    assert (data.n_persons, data.n_items) == SHAPES[name]
    assert "R package" in data.select(persons=data.person_ids[:2]).credit


def test_contents():
    assert np.allclose(datasets.load("lsat").to_wide().mean(), [0.828, 0.658, 0.772, 0.606, 0.843])
    assert "weight" not in datasets.load("timss").persons
    assert datasets.load("pisa_math").items.loc["M406Q01", "testlet"] == "M406"
    pisa = datasets.load("pisa")
    assert pisa.grouping("country")[1].tolist() == ["AUT", "DEU", "FIN", "JPN", "KOR", "NLD"]
    assert len(pisa.columns("replicate*")) == 80


def test_verbal_aggression_matches_lme4():
    data = datasets.load("verbal_aggression")
    assert np.bincount(data.to_wide().to_numpy(int).ravel()).tolist() == [3973, 2081, 1530]
    assert data.persons.columns.tolist() == ["anger", "male"]
    assert data.persons["male"].sum() == 73
    assert data.items.groupby(["btype", "situ", "mode"]).size().tolist() == [2] * 12
    assert data.items.loc["S3DoScold", ["btype", "situ", "mode"]].tolist() == ["scold", "self", "do"]


def test_ratings_match_sirt():
    data = datasets.load("ratings")
    assert data.items[["criterion", "rater"]].nunique().tolist() == [5, 16]
    assert data.items.loc["k2/R03", ["criterion", "rater"]].tolist() == ["k2", "R03"]
    scores = data.to_wide()
    assert scores.count().sum() == 615 * 5
    assert scores.filter(like="k1/").stack().value_counts().sort_index().tolist() == [111, 218, 175, 111]


def test_ratings_share_one_maximum_score():
    data = datasets.load("ratings")
    assert data.to_wide().max().min() == 2
    assert set(data.max_score) == {3}


def test_bfi_reflects_its_reverse_keyed_items():
    data = datasets.load("bfi")
    # psych has the codes 2, 4, 3, 4, 4 for this person.
    assert data.to_wide().loc[61617, "A1":"A5"].tolist() == [4, 3, 2, 3, 3]
    assert data.persons.columns.tolist() == ["gender", "education", "age"]
    assert data.items.groupby("scale").size().tolist() == [5] * 5
    for _, items in data.items.groupby("scale"):
        assert data.select(items=items.index).describe()["item_rest"].min() > 0.2


def test_unknown_name():
    with pytest.raises(DataError, match=r"Did you mean 'timss'.*'lsat'"):
        datasets.load("tims")
