from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse
from scipy.special import softmax

import bayesirt as birt
from bayesirt.equating.joint_hessian import StepHessian
from tests.equating.simulation import simulate_frames, simulate_surveys
from tests.support import create_responses, load_dataset, load_reference, simulate_logistic_frame


@cache
def fit_fims():
    return birt.joint_ml(load_dataset("fims"), seed=1)


def test_difficulties_match_tam():
    expected = pd.Series(load_reference("fims_rasch_jml")["extremes_dropped"]["difficulties_centred"])
    uncorrected = birt.joint_ml(load_dataset("fims"), shrink=False)
    assert uncorrected.items()["difficulty"].to_dict() == pytest.approx(expected.to_dict(), abs=1e-6)
    assert fit_fims().items()["difficulty"].to_dict() == pytest.approx(
        (expected * 13 / 14).to_dict(), abs=1e-6
    )


def test_the_population_is_that_of_the_score_table():
    ability = birt.score_table(fit_fims())["ability"][load_dataset("fims").to_wide().sum(axis=1).astype(int)]
    actual = fit_fims().population().loc["all"]
    assert actual[["mean", "sd"]].tolist() == pytest.approx([ability.mean(), ability.std(ddof=0)], abs=1e-5)
    assert actual["mean_sd"] == pytest.approx(ability.sem())


def test_weighted_partial_credit_on_booklets_solves_the_likelihood_equations():
    data = simulate_surveys(steps=2)
    fit = birt.joint_ml(data, shrink=False)
    persons, scores = birt.abilities(fit, "ml"), data.to_wide().to_numpy()
    steps = fit.items()[["step1", "step2"]].fillna(np.inf).to_numpy().T
    logits = np.cumsum(persons[["ability"]].to_numpy() - steps[:, None], axis=0)
    p = softmax(np.stack([0 * logits[0], *logits]), axis=0)
    weight = (data.design.weight * ~persons["extreme"].to_numpy())[:, None] * ~np.isnan(scores)
    for score in (1, 2):
        assert np.sum(weight * ((scores == score) - p[score]), axis=0) == pytest.approx(0, abs=0.05)
    assert fit.items()["difficulty"].mean() == pytest.approx(0, abs=1e-9)


def test_errors_agree_with_the_jackknife_of_refits():
    frame = simulate_frames(0, n_schools=30)[2000].iloc[:, 12:]
    actual = birt.joint_ml(create_responses(frame, survey=birt.Survey(cluster="school"))).items()[
        "difficulty_sd"
    ]
    refits = [
        birt.joint_ml(create_responses(frame[frame["school"] != k])).point["difficulty"] for k in range(30)
    ]
    # The sandwich estimator fixes each ability at its estimate, which is based on eight items.
    assert actual.to_numpy() == pytest.approx(np.sqrt(29 * np.var(refits, axis=0)), rel=0.05)


def test_anchors_at_the_estimates_reproduce_the_other_items():
    uncorrected = birt.joint_ml(load_dataset("timss"), shrink=False).items()
    columns = ["difficulty", "step1", "step2"]
    actual = birt.joint_ml(load_dataset("timss"), anchors=uncorrected[columns].iloc[:6] + 3).items()
    pd.testing.assert_frame_equal(actual[columns], uncorrected[columns] + 3, atol=1e-6)


def test_format_1_file_loads():
    saved = birt.load(Path(__file__).parents[1] / "saved" / "joint_format_1.nc")
    assert saved.method == "jml"
    pd.testing.assert_frame_equal(birt.score_table(saved), birt.score_table(fit_fims()), atol=1e-5)


def test_data_without_an_estimate_raise_data_error():
    frame = simulate_logistic_frame(1)
    with pytest.raises(birt.DataError, match="no estimate for the items 'q2'"):
        birt.joint_ml(create_responses(frame.assign(q2=1)))
    disconnected = pd.concat([frame.iloc[:300, :4], frame.iloc[300:, 4:]])
    with pytest.raises(birt.DataError, match=r"No person links.*q1.*q5"):
        birt.joint_ml(create_responses(disconnected))
    ordered = pd.DataFrame(
        [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]], columns=frame.columns[:4]
    )
    with pytest.raises(birt.DataError, match=r"every person with a correct response.*q[34]"):
        birt.joint_ml(create_responses(ordered))


@pytest.mark.parametrize(("row_count", "density"), [(4, 1.0), (4, 0.08), (90, 1.0), (90, 0.08)])
def test_structured_hessian_matches_the_dense_matrix(row_count, density):
    rng = np.random.default_rng(1)
    roots, is_free = rng.normal(size=(20, 3, 8)), rng.random((20, 3)) < 0.8
    coupling = sparse.random_array((row_count, 60), density=density, format="csr", rng=rng) / 90
    free, gradient, origin_weights = is_free.ravel(), rng.normal(size=60), rng.random((20, 3)) / 30
    matrix, expected = linalg.block_diag(*roots @ roots.mT) - coupling.T @ coupling, np.zeros((60, 60))
    expected[np.ix_(free, free)] = np.linalg.inv(matrix[np.ix_(free, free)])
    hessian = StepHessian.from_terms(roots @ roots.mT, coupling, is_free)
    np.testing.assert_allclose(hessian.solve_system(gradient).ravel(), expected @ gradient, atol=1e-4)

    covariance = hessian.compute_covariance()
    actual = covariance.multiply_rows(np.eye(60).reshape(60, 20, 3)).reshape(60, 60)
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    draws = covariance.draw_deviations(20_000, rng).reshape(-1, 60)
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.05 * expected.max())
    centring, axes = np.eye(60) - origin_weights.ravel(), covariance.list_axes(origin_weights)
    blocks = np.einsum("ijik->ijk", (centring @ expected @ centring.T).reshape(20, 3, 20, 3))
    np.testing.assert_allclose(np.einsum("aij,aik->ijk", axes, axes), blocks, atol=1e-12)


def test_items_with_many_categories_solve_the_likelihood_equations():
    rng = np.random.default_rng(1)
    scores = (rng.logistic(rng.normal(size=(600, 1)), size=(600, 5)).argsort(axis=0).argsort(axis=0)) // 20
    fit = birt.joint_ml(create_responses(pd.DataFrame(scores).add_prefix("q")), shrink=False)
    persons, steps = birt.abilities(fit, "ml"), fit.items()[[f"step{k}" for k in range(1, 30)]].to_numpy()
    logits = np.cumsum(persons["ability"].to_numpy()[:, None, None] - steps, axis=2)
    residuals = np.eye(30)[scores] - softmax(np.pad(logits, [(0, 0), (0, 0), (1, 0)]), axis=2)
    np.testing.assert_allclose(residuals[~persons["extreme"]].sum(axis=0), 0, atol=0.05)
