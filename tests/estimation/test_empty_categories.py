"""An ML fit with an empty category must equal the fit in which that category does not exist."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import create_responses, simulate_logistic_frame

pytestmark = pytest.mark.filterwarnings("ignore:Nobody has the score", "ignore:Everyone has the same score")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(8)
    latent = 1.5 * rng.normal(size=(500, 1)) + rng.logistic(size=(500, 6))
    return pd.DataFrame((latent[..., None] > [-1.5, 0, 1.5]).sum(axis=-1)).add_prefix("q")


def fit_ml(frame, family, **options):
    return birt.IRT(create_responses(frame, **options), family).fit("ml", seed=1)


@pytest.mark.parametrize("family", ["Rasch", "GPCM", "GRM"])
@pytest.mark.parametrize(("shift", "max_score"), [(0, 4), (0, 6), (1, 4), (2, 6)])
def test_empty_outer_categories_change_no_estimate(frame, family, shift, max_score):
    expected = fit_ml(frame, family)
    actual = fit_ml(frame.assign(q0=frame["q0"] + shift), family, max_score={"q0": max_score})
    assert actual.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.01)
    items, reference = actual.items(), expected.items()
    pd.testing.assert_frame_equal(items[reference.columns][1:], reference[1:], atol=2e-3)
    for k in (1, 2, 3):
        for suffix in ("", "_sd"):
            assert items.loc["q0", f"step{k + shift}{suffix}"] == pytest.approx(
                reference.loc["q0", f"step{k}{suffix}"], abs=2e-3
            )
        assert actual.get_values(f"step{k + shift}")[:, 0].std() == pytest.approx(
            reference.loc["q0", f"step{k}_sd"], rel=0.15
        )
    assert items.loc["q0"].filter(regex=r"step\d_sd").count() == 3 and np.isnan(
        items.loc["q0", "difficulty_sd"]
    )
    pd.testing.assert_frame_equal(birt.abilities(actual), birt.abilities(expected), atol=2e-3)


def test_empty_inner_category_preserves_grm_standard_errors(frame):
    expected = fit_ml(frame, "GRM").items().loc["q0", ["step1_sd", "step2_sd", "step2_sd", "step3_sd"]]
    actual = fit_ml(frame.assign(q0=frame["q0"].replace({2: 3, 3: 4})), "GRM").items().loc["q0"]
    np.testing.assert_allclose(actual.filter(regex=r"step\d_sd"), expected, rtol=0.01)


def test_empty_inner_category_equals_a_gpcm_with_a_fixed_gap(frame):
    data = create_responses(frame.assign(q0=frame["q0"].replace({2: 3, 3: 4})))
    actual = birt.IRT(data, "GPCM").fit("ml").items().loc["q0"]
    expected = birt.IRT(data, "GPCM", fixed={"gap2": {"q0": -45}}).fit("ml").items().loc["q0"]
    np.testing.assert_allclose(
        *(row[["step1", "step4", "step1_sd", "step4_sd"]] for row in (actual, expected)), atol=2e-3
    )
    assert actual[["step2_sd", "step3_sd"]].isna().all()


@pytest.mark.parametrize(
    ("family", "score"), [("1PL", 1), ("2PL", 0), ("3PL", 0), ("1PCL", 1), ("GPCM", 1), ("GRM", 2)]
)
def test_constant_item_changes_no_other_estimate(family, score):
    frame = simulate_logistic_frame(9, 3000, guessing=0.2 * (family == "3PL"), slope=1.8)
    expected = fit_ml(frame, family)
    actual = fit_ml(frame.assign(q9=score), family, max_score={"q9": 3 if family[0] == "G" else 1})
    reference = expected.items()
    pd.testing.assert_frame_equal(actual.items()[reference.columns][:8], reference, atol=5e-3)
    assert np.isnan(actual.items().loc["q9", "intercept_sd"])
    for method in ("eap", "wle", "ml"):
        np.testing.assert_allclose(
            *(birt.abilities(fit, method)["ability"] for fit in (actual, expected)), atol=5e-3
        )


@pytest.mark.slow
def test_constant_item_preserves_the_general_share():
    frame = simulate_logistic_frame(10, 800, 9)
    frame[:] = np.where(np.repeat(np.random.default_rng(0).random((800, 3)), 3, axis=1) < 0.15, 1, frame)
    dimensions = {"a": "q[1-3]", "b": "q[4-6]", "c": "q[7-9]*"}
    expected, actual = (
        birt.general_share(
            birt.Multidimensional(create_responses(scores), dimensions, "bifactor").fit("ml", seed=1)
        )
        for scores in (frame, frame.assign(q90=1))
    )
    pd.testing.assert_frame_equal(actual, expected, atol=0.01)


def test_item_without_a_finite_estimate_is_excluded_from_the_anchors():
    frame = simulate_logistic_frame(11, 400, 9)
    first = fit_ml(frame.assign(q9=1), "Rasch")
    expected = birt.IRT(create_responses(frame), "Rasch", anchors=first.items()[:8]).fit("ml").point["mean"]
    for anchors in (first, first.items()):
        with pytest.warns(birt.FitWarning, match="anchors 'q9' had an empty category"):
            model = birt.IRT(create_responses(frame), "Rasch", anchors=anchors)
        assert model.fit("ml").point["mean"] == pytest.approx(expected, abs=1e-4)
