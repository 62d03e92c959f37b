import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from bayesirt.errors import DataError, ModelError
from bayesirt.uncertainty.model_error import PAPER_WEIGHTS, build_error_table, model_error

TABLE = pd.DataFrame({"2PL": [503.0, 480], "1PL": [500.0, 480.1], "3PL": [505.0, 480]}, ["B", "A"])
COVARIANCE = np.array([[[5, 4, 4.5], [4, 4, 3.8], [4.5, 3.8, 6]], np.eye(3) + 2])


@pytest.fixture(scope="module")
def paper_tables(reference_directory):
    return [
        pd.read_csv(reference_directory / f"paper_{name}.csv", index_col=[0, 1])
        for name in ("means", "uncertainty")
    ]


def test_model_error_matches_published_tables(paper_tables):
    means, published = paper_tables
    table = model_error(means, "paper")
    for column, tolerance in {"composite": 0.07, "range": 0.1001, "me": 0.025}.items():
        assert_allclose(table[column], published[column], atol=tolerance, rtol=0)
    assert table[["se", "me_bc", "er", "te"]].isna().all(axis=None)
    uniform = model_error(means.loc["reading"], "uniform")
    assert_allclose(uniform["composite"], published.loc["reading", "uniform_composite"], atol=0.06, rtol=0)


def test_error_ratios_and_total_errors_match_published_tables(paper_tables):
    means, published = paper_tables
    weights = np.array([PAPER_WEIGHTS[model] for model in means]) / 132
    # The covariances are not published: use the independent noise that reproduces the published correction.
    # The means are rounded to one decimal, so first rescale them to the published model error.
    means = means.mul(published["me"] / model_error(means)["me"], axis=0)
    bias = published["me"] ** 2 - published["me_bc"] ** 2
    noise = bias.to_numpy()[:, None, None] * np.eye(11) / (1 - weights @ weights)
    table = build_error_table(means, weights, noise, published["se"].to_numpy() ** 2)
    assert_allclose(table["er"], published["er"], atol=0.008, rtol=0)
    assert_allclose(table["te"], published["te"], atol=0.01, rtol=0)


def test_bias_correction_matches_definition():
    w, estimates = np.array([0.25, 0.5, 0.25]), TABLE.loc["B"].to_numpy()
    bias = sum(w[m] * (e - w) @ COVARIANCE[0] @ (e - w) for m, e in enumerate(np.eye(3)))
    table = model_error(TABLE, "paper", COVARIANCE)
    assert_allclose(table["me_bc"], [np.sqrt(w @ (estimates - w @ estimates) ** 2 - bias), 0])
    assert_allclose(table["se"] ** 2, [w @ matrix @ w for matrix in COVARIANCE])
    assert table.attrs["model_weights"] == {"2PL": 0.25, "1PL": 0.5, "3PL": 0.25}


def test_labelled_inputs_are_aligned_by_label():
    models = TABLE.columns
    frames = {
        g: pd.DataFrame(m, models, models).iloc[::-1] for g, m in zip("AB", COVARIANCE[::-1], strict=True)
    }
    for covariance in (frames, pd.concat(frames), {"A": COVARIANCE[1], "B": COVARIANCE[0]}):
        table = model_error(TABLE, {"1PL": 2, "3PL": 1, "2PL": 1}, covariance)
        assert_frame_equal(table, model_error(TABLE, "paper", COVARIANCE))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_weights": {"1PL": 1, "2PL": 1}}, ModelError, "no weight for '3PL'"),
        ({"model_weights": {"1PL": 1, "2PL": 1, "3pl": 1}}, ModelError, "Did you mean '3PL'"),
        ({"model_weights": {"1PL": 1, "2PL": 1, "3PL": -1}}, ModelError, "must be non-negative numbers"),
        ({"model_weights": "equal"}, ModelError, "'uniform'"),
        ({"by_model": TABLE.T}, ModelError, "models are the columns"),
        ({"by_model": TABLE.mask(TABLE > 504)}, DataError, "'3PL' has no number for the groups 'B'"),
        ({"covariance": COVARIANCE[:1]}, DataError, "each of the 2 groups"),
        ({"covariance": COVARIANCE[:, :2, :2]}, DataError, "3 models"),
        ({"covariance": -COVARIANCE}, DataError, "semi-definite"),
        ({"covariance": {"A": COVARIANCE[0]}}, DataError, "groups 'B'"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        model_error(**{"by_model": TABLE} | options)
