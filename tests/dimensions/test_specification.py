import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.dimensions.simulation import build_exchangeable_matrix, build_model, simulate_frame
from tests.support import load_dataset

FRAME, THREE_DIMENSIONS, _ = simulate_frame(1, 400, 4, build_exchangeable_matrix(3, 0.6))
TWO_DIMENSIONS = {"a": "a*", "rest": "[bc]*"}


def test_dimensions_keep_the_users_order():
    data = build_model(FRAME, THREE_DIMENSIONS).data
    area = pd.Series(list("zzzzxxxxyyyy"), data.item_ids, name="area")
    for column, order in ((area, "zxy"), (area.astype(pd.CategoricalDtype(list("yqzx"))), "yzx")):
        model = birt.Multidimensional(data.with_items(column.to_frame()), "area")
        assert list(model.dimensions) == list(order)
        assert model.dimensions["x"] == ["b1", "b2", "b3", "b4"]
    assert "dimensions (items): y (4), z (4), x (4)" in repr(model)


@pytest.mark.parametrize(
    ("dimensions", "structure", "options", "message"),
    [
        ({"a": "a1", "b": ["a[2-4]", "[bc]*"]}, "correlated", {}, "'a' have too few items"),
        (THREE_DIMENSIONS | {"d": []}, "higher-order", {}, "'d' have too few items"),
        ({"a": "a[12]", "b": "b*"}, "bifactor", {}, "'a' have too few items.*at least 3"),
        ({"a": "a1", "b": "b*"}, "nested", {"family": "Rasch"}, "'a' have too few items"),
        ({"a": "*"}, "correlated", {}, "2 or more dimensions"),
        ({"a": "*"}, "bifactor", {}, "confounded with the general"),
        (TWO_DIMENSIONS, "higher-order", {}, 'Use structure="correlated"'),
        (THREE_DIMENSIONS, "nested", {"family": "Rasch"}, "confounded with the general factor"),
        ({"a": "a*", "b": "b*"}, "correlated", {}, "'c1'.* are in no dimension"),
        (THREE_DIMENSIONS | {"d": ["a1", "b1"]}, "correlated", {}, "'a1', 'b1' are in several"),
        (THREE_DIMENSIONS | {"d": "x*"}, "correlated", {}, "In dimension 'd': No item matches"),
        ({"general": "a*"}, "bifactor", {}, "reserves the name 'general'"),
        ("area", "correlated", {}, "no item column 'area'"),
        (["a*", "b*"], "correlated", {}, "takes a mapping"),
        (THREE_DIMENSIONS, "higher order", {}, "Did you mean 'higher-order'"),
        (TWO_DIMENSIONS, "testlet", {}, "two testlets 'a', 'rest' do not identify"),
        (THREE_DIMENSIONS, "bifactor", {"family": "3PLQ"}, "no function of slope"),
        (THREE_DIMENSIONS, "correlated", {"nodes": 2.5}, "must be an integer"),
        (THREE_DIMENSIONS, "correlated", {"grid": birt.Grid(-4, 4, 21)}, "`nodes` instead"),
        (THREE_DIMENSIONS, "correlated", {"fixed": {"loading": 0.5}}, "does not have"),
        (THREE_DIMENSIONS, "correlated", {"fixed": {"sd": {"a": 0}}}, "above zero"),
        (THREE_DIMENSIONS, "correlated", {"fixed": {"correlation": 1}}, "below 1"),
        (THREE_DIMENSIONS, "correlated", {"fixed": {"correlation": -0.8}}, "check their matrix"),
        (
            THREE_DIMENSIONS,
            "correlated",
            {"fixed": {"correlation": {("b", "a"): 0.5}}},
            "'a/c', 'b/c' have no value",
        ),
        (THREE_DIMENSIONS, "correlated", {"priors": {"correlation": birt.Prior("Uniform")}}, "must be like"),
        (THREE_DIMENSIONS, "bifactor", {"fixed": {"specific_slope": {"a1": "x"}}}, "finite number"),
    ],
)
def test_invalid_specification_raises_model_error(dimensions, structure, options, message):
    with pytest.raises(birt.ModelError, match=message):
        build_model(FRAME, dimensions, structure, **options)


def test_a_fixed_slope_identifies_a_testlet_of_two():
    data = load_dataset("pisa_math")
    with pytest.raises(birt.ModelError, match="'M406', 'M496', 'M564', 'M603' have too few"):
        birt.Multidimensional(data, "testlet", "bifactor")
    model = birt.Multidimensional(
        data, {"t": "M496*"}, "bifactor", fixed={"specific_slope": {"M496Q01": 1.5}}
    )
    item = model.fit("ml", seed=1, progressbar=False).items().loc["M496Q02"]
    assert item["specific_slope_lower"] > 0


def test_ml_error_names_the_methods_that_support_two_specific_factors():
    with pytest.raises(birt.ModelError, match='"nuts", "advi" and "map" can'):
        build_model(FRAME, TWO_DIMENSIONS, "bifactor").fit("ml")


def test_booklets_must_link_the_dimensions():
    frame = FRAME.copy()
    frame.iloc[:200, :4] = frame.iloc[200:, 8:] = np.nan
    with pytest.raises(birt.DataError, match=r"both dimensions in 'a/c'.*higher-order"):
        build_model(frame, THREE_DIMENSIONS).fit("map")
    frame = FRAME.copy()
    frame.iloc[:, :4] = frame.iloc[:, :4].where(np.arange(400)[:, None] % 4 == np.arange(4))
    with pytest.raises(birt.DataError, match="Nobody took two items of the dimensions 'a'"):
        build_model(frame, THREE_DIMENSIONS).fit("map")


def build_pattern(*rows):
    return pd.DataFrame(rows, load_dataset("pisa_math").item_ids[: len(rows)], ["a", "b"])


@pytest.mark.parametrize(
    ("pattern", "structure", "message"),
    [
        (build_pattern(*[(1, 1)] * 6, *[(0, 1)] * 5), "correlated", "does not identify the dimensions 'b'"),
        (build_pattern(*[(1, 1)] * 11), "correlated", "does not identify the dimensions 'a', 'b'"),
        (build_pattern(*[(1, 0)] * 5, (1, 1), *[(0, 1)] * 5), "bifactor", "'M496Q02' are in several"),
        (
            build_pattern(*[(1, 0)] * 5, (0.7, 0), *[(0, 1)] * 5),
            "correlated",
            "other than 0 and 1.*'M496Q02'",
        ),
        (build_pattern(*[(1, 0)] * 5, *[(0, 1)] * 5), "correlated", "'M603Q02' are in no dimension"),
        (build_pattern((1, 0), (0, 1)).T, "correlated", "rows 'a', 'b', which are not items"),
    ],
)
def test_invalid_loading_pattern_names_its_cause(pattern, structure, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.Multidimensional(load_dataset("pisa_math"), pattern, structure)
