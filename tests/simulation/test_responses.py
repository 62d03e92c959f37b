"""`simulate_responses` against the families' formulas."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import bayesirt as birt
from tests.contracts.models import fit_model

ITEMS = pd.DataFrame({"slope": [0.8, 1.6], "difficulty": [-0.5, 1.0]}, index=["b", "a"])
PERSON_COUNT = 20_000


def compute_shares(data, item):
    return data.to_wide()[item].value_counts(normalize=True).sort_index()


def test_binary_scores_follow_the_curves_at_given_abilities():
    theta = np.repeat([-1.0, 1.5], PERSON_COUNT)
    items = ITEMS.assign(guessing=[0.25, 0.1], format=["open", "closed"])
    data = birt.simulate_responses("3PL", items, len(theta), mean=theta, sd=0, seed=1)
    slope, difficulty, guessing = items[["slope", "difficulty", "guessing"]].to_numpy().T
    expected = guessing + (1 - guessing) * expit(slope * (np.array([[-1.0], [1.5]]) - difficulty))
    np.testing.assert_allclose(data.to_wide().groupby(theta).mean(), expected, atol=0.01)
    assert data.items["format"].to_dict() == {"b": "open", "a": "closed"}
    np.testing.assert_allclose(data.items["true_intercept"], -slope * difficulty)


def test_steps_set_the_scores_of_each_family():
    items = {"slope": [1.3, 1.3, 2], "step1": [-1, -1, 0.2], "step2": [0.8, 0.8, np.nan], "item": list("xyz")}
    data = birt.simulate_responses({"*": "GPCM", "y": "GRM"}, items, PERSON_COUNT, mean=0.5, sd=0, seed=1)
    logits = 1.3 * (0.5 - np.array([-1, 0.8]))
    assert data.max_score.tolist() == [2, 2, 1]
    np.testing.assert_allclose(compute_shares(data, "x"), softmax([0, *logits.cumsum()]), atol=0.01)
    np.testing.assert_allclose(compute_shares(data, "y"), -np.diff([1, *expit(logits), 0]), atol=0.01)
    assert compute_shares(data, "z")[1] == pytest.approx(expit(0.6), abs=0.01)


def test_abilities_have_the_given_moments_and_a_seed_repeats_them():
    first, second = (
        birt.simulate_responses("Rasch", ITEMS[["difficulty"]], PERSON_COUNT, mean=1, sd=2, seed=1)
        for _ in range(2)
    )
    np.testing.assert_allclose(first.persons["true_ability"].agg(["mean", "std"]), [1, 2], atol=0.04)
    assert first.to_wide().equals(second.to_wide())


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["irt", "irt_3pl", "irt_grm", "grsm", "sequential", "nominal"])
def test_the_item_table_of_a_fit_gives_the_scores_that_the_fit_implies(model_name):
    fit = fit_model(model_name)
    data = birt.simulate_responses(fit.model.family, fit.items(), PERSON_COUNT, mean=0.3, sd=0, seed=1)
    expected = np.exp(fit.model.curves.compute_log_probabilities(fit.point, np.array([0.3]))[0][..., 0])
    np.testing.assert_allclose(data.category_counts / PERSON_COUNT, expected.T, atol=0.015)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"family": "3PL"}, "no number in the column 'guessing' for the items 'b', 'a'"),
        ({"items": ITEMS.assign(difficulty=[0, np.nan])}, "'intercept' .* for the items 'a'"),
        ({"items": ITEMS.assign(guessing=[0.2, 0])}, "items 'b' has no 'guessing'"),
        ({"items": ITEMS.assign(intercept=3.0)}, "disagree"),
        ({"items": ITEMS.assign(difficulty=np.inf)}, "difficulty"),
        ({"items": ITEMS.set_axis(["a", "a"])}, "one row for each item"),
        ({"items": [1, 2]}, "must be a table"),
        ({"items": {"a": [1.0], "b": [0.0]}}, "no column of parameters"),
        ({"family": "2pll"}, "2PL"),
        ({"n_persons": 0}, "`n_persons`"),
        ({"n_persons": 10**9}, "Lower `n_persons`"),
        ({"mean": [0, 1]}, "one for each of the 10 persons"),
        ({"sd": -1}, "must not be negative"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.simulate_responses(**{"family": "2PL", "items": ITEMS, "n_persons": 10} | arguments)
