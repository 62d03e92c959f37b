import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.core.administration import may_be_adaptive
from bayesirt.estimation import find_optimum
from tests.estimation.adaptive_simulation import simulate_adaptive_test, simulate_multistage_test
from tests.support import create_responses, load_dataset

# From the proportions correct alone, the optimiser ends at an SD near 0.3 on these data.
DIFFICULTY = np.linspace(-3.5, 3.5, 120)
TRUE_SD = 1.6


@pytest.fixture(scope="module")
def adaptive_data():
    return simulate_adaptive_test(1, 2500, DIFFICULTY, 16, TRUE_SD)


def compute_logit_sd(values):
    return values["sd"][0] * np.median(values["slope"])


@pytest.mark.parametrize("objective_type", ["ml", "map"])
@pytest.mark.parametrize("family", ["Rasch", "1PL", pytest.param("2PL", marks=pytest.mark.slow)])
def test_optimum_is_at_least_that_from_the_true_initial_values(adaptive_data, family, objective_type):
    result = find_optimum(birt.IRT(adaptive_data, family), objective_type)
    scale = {"sd": np.array([TRUE_SD])} if family == "Rasch" else {"slope": np.full(120, TRUE_SD)}
    true_start = result.with_start_values({"intercept": -DIFFICULTY, **scale}).density.start
    reference_point = result.find_approximate_mode(true_start)
    assert result.mode.value > result.density(reference_point)[0] - 0.01
    if objective_type == "ml":
        assert compute_logit_sd(result.values) == pytest.approx(TRUE_SD, rel=0.2)


@pytest.mark.parametrize("method", ["advi", pytest.param("nuts", marks=pytest.mark.slow)])
def test_posterior_is_centred_on_the_global_mode_without_a_warning(adaptive_data, method):
    model = birt.IRT(adaptive_data, "Rasch")
    population = model.fit(method, seed=1, progressbar=False).population()
    assert population["sd"].item() == pytest.approx(find_optimum(model, "map").values["sd"][0], abs=0.06)
    assert population["sd"].item() == pytest.approx(TRUE_SD, rel=0.2)


@pytest.mark.slow
def test_group_sds_are_recovered_with_partial_credit_items():
    data = simulate_adaptive_test(4, 1500, np.linspace(-3, 3, 40), 7, 1.4, steps=(-0.5, 0.5))
    data = data.with_persons(pd.DataFrame({"sex": np.arange(1500) % 2}, data.person_ids))
    np.testing.assert_allclose(
        find_optimum(birt.IRT(data, "Rasch", groups="sex"), "ml").values["sd"], 1.4, rtol=0.15
    )


@pytest.mark.slow
def test_sd_is_recovered_with_anchors_and_a_family_without_a_slope(adaptive_data):
    unit = birt.Family("unit", lambda theta, intercept: theta + intercept, returns="logit")
    anchors = pd.DataFrame({"slope": 1.0, "difficulty": DIFFICULTY}, adaptive_data.item_ids)[58:62]
    family = {"*": unit, **dict.fromkeys(anchors.index, "2PL")}
    assert find_optimum(birt.IRT(adaptive_data, family, anchors=anchors), "ml").values["sd"] == pytest.approx(
        TRUE_SD, rel=0.15
    )


def test_reversed_item_is_detected_in_a_multistage_test():
    frame = simulate_multistage_test(5, 3000, 4, 3).to_wide()
    with pytest.warns(birt.FitWarning, match="items 'q6' correlate with"):
        birt.IRT(create_responses(frame.assign(q6=1 - frame["q6"])), "Rasch").check_data()


@pytest.mark.parametrize("name", ["pisa", "timss", "fims", "lsat"])
def test_fixed_forms_are_not_classified_as_adaptive(name):
    assert not may_be_adaptive(load_dataset(name))


@pytest.mark.parametrize("method", ["ml", "nuts"])
def test_random_item_effects_raise_on_adaptive_data(adaptive_data, method):
    with pytest.raises(birt.ModelError, match="chosen by their difficulty"):
        birt.Crossed(adaptive_data, None).fit(method)


@pytest.mark.slow
def test_random_item_effects_are_accepted_where_they_stay_accurate(adaptive_data):
    multistage = birt.Crossed(simulate_multistage_test(6, 2500, 5, 3), None)
    fixed_item_model = birt.Crossed(adaptive_data, None, fixed={"difficulty": DIFFICULTY})
    for model, expected in ((multistage, 1.3), (fixed_item_model, TRUE_SD)):
        assert model.fit("ml", seed=1).point["sd_pupil"][0] == pytest.approx(expected, rel=0.1)


def test_sparse_random_design_is_not_classified_as_adaptive():
    rng = np.random.default_rng(7)
    logit = rng.normal(0, 0.6, (300, 1)) + rng.normal(size=250)
    frame = pd.DataFrame(1.0 * (logit > rng.logistic(size=logit.shape))).mask(rng.random(logit.shape) > 0.04)
    birt.Crossed(create_responses(frame.add_prefix("q")), None).check_data()
