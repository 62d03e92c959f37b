"""`select_classes` and `agreement` under a survey's weights and clusters."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import bayesirt as birt
from bayesirt.standards import ratios
from tests.standards.simulation import compute_log_joint, simulate_class_frame
from tests.support import create_responses

FIT_OPTIONS = {"seed": 1, "progressbar": False}
CLUSTERED = birt.Survey(cluster="school")


def simulate_copies(seed, copy_count, person_count=400):
    """Two classes, and schools of `copy_count` identical persons, so the design effect is `copy_count`."""
    frame = simulate_class_frame(seed, person_count, 12, location=[-1, 1], share=[0.5, 0.5])
    return create_responses(
        frame.assign(school=frame.index).loc[frame.index.repeat(copy_count)].reset_index(drop=True)
    )


def test_class_selection_is_invariant_to_clustered_duplicates():
    options = {"loo": False, "replication": False, "starts": 5, **FIT_OPTIONS}
    copies = simulate_copies(3, 25)
    single, ignored, declared = (
        birt.select_classes(data, [1, 2, 3], 19, **options).table
        for data in (simulate_copies(3, 1), copies, copies.with_survey(CLUSTERED))
    )
    assert ignored["abic"].idxmin() == 3 and ignored["bootstrap_p"][3] == 0.05
    assert declared["abic"].idxmin() == 2 and declared["bootstrap_p"][3] > 0.05
    np.testing.assert_allclose(declared["design_effect"][1:], 25, rtol=0.01)
    np.testing.assert_allclose(declared["aic"].diff(), single["aic"].diff(), rtol=0.01, atol=0.05)


def test_design_effect_of_weights():
    weight = np.random.default_rng(2).lognormal(0, 0.7, 900)
    data = create_responses(simulate_class_frame(4, 900, 12).assign(w=weight)).with_survey(
        birt.Survey(weight="w")
    )
    null, alternative = (birt.MixtureRasch(data, count).fit("ml", **FIT_OPTIONS) for count in (2, 3))
    ratio = logsumexp(compute_log_joint(alternative), axis=1) - logsumexp(compute_log_joint(null), axis=1)
    squares = (ratio - np.average(ratio, weights=weight)) ** 2
    expected = weight**2 @ squares / (weight @ squares) / weight.mean()
    assert ratios.compute_design_effect(null.model, alternative.model) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_bootstrap_keeps_its_level_in_clustered_samples():
    rejection_count = 0
    for seed in range(60):
        null = birt.MixtureRasch(simulate_copies(seed, 5).with_survey(CLUSTERED), 2, starts=4)
        rejection_count += (
            ratios.run_bootstrap_test(null, null.replace(classes=3), 39, 0.05, seed, None, False).p <= 0.05
        )
    assert rejection_count <= 8


def test_agreement_is_invariant_to_clustered_duplicates():
    single, copies = simulate_copies(5, 1), simulate_copies(5, 6).with_survey(CLUSTERED)
    expected, actual = (
        birt.agreement(data.persons["truth"] == 1, (data.to_wide().sum(axis=1) < 6)[::-1], data=data)
        for data in (single, copies)
    )
    np.testing.assert_allclose(actual["kappa":"mcnemar"], expected["kappa":"mcnemar"], rtol=0.01, atol=1e-9)


def test_agreement_errors_match_a_jackknife_of_schools():
    rng, school = np.random.default_rng(6), np.arange(3000) // 20
    ability = rng.normal(size=150)[school] + rng.normal(size=3000)
    low = pd.Series(ability < -0.5)
    reference = pd.Series(ability + rng.normal(size=150)[school] < -0.3)
    weight = rng.uniform(1, 3, 150)[school] * (1 + low)
    data = create_responses(simulate_class_frame(6, 3000, 4).assign(school=school, w=weight))
    data = data.with_survey(birt.Survey(weight="w", cluster="school"))
    low, reference, weight = (values.set_axis(data.person_ids) for values in (low, reference, weight))
    actual = birt.agreement(low[::-1], reference, data=data)
    replicates = pd.DataFrame(
        [birt.agreement(low, reference, weights=weight * (school != index)) for index in range(150)]
    )
    for name in ("kappa", "low_share", "sensitivity", "specificity", "dis_low"):
        assert actual[name] == pytest.approx(birt.agreement(low, reference, weights=weight)[name])
        assert actual[f"{name}_sd"] == pytest.approx(np.sqrt(149 * replicates[name].var(ddof=0)), rel=0.04)


def test_agreement_needs_the_survey_of_its_classifications():
    data = simulate_copies(7, 3, 150).with_survey(CLUSTERED)
    mixture = birt.MixtureRasch(data, 2).fit("ml", **FIT_OPTIONS)
    bookmark, truth = (
        birt.Bookmark(birt.IRT(data, "Rasch").fit("ml", **FIT_OPTIONS)),
        data.persons["truth"] == 1,
    )
    for low in (
        birt.classify(mixture)["modal"] == 1,
        birt.class_draws(mixture, 3, **FIT_OPTIONS) == 1,
        bookmark.low(0),
        bookmark.below(0) > 0.5,
        bookmark.low_draws(0, 3, **FIT_OPTIONS),
    ):
        with pytest.raises(birt.DataError, match="`data=`"):
            birt.agreement(truth, low)
        assert birt.agreement(truth, low, data=data)["kappa"] > 0.5
    with pytest.raises(birt.DataError, match="not both"):
        birt.agreement(truth, truth, data=data, weights=np.ones(450))
    with pytest.raises(birt.DataError, match="lacks the classified persons"):
        birt.agreement(truth, truth, data=data.select(persons=np.arange(450) > 5))
    with pytest.raises(birt.DataError, match="9 persons without ids"):
        birt.agreement(truth[:9].to_numpy(), truth[:9].to_numpy(), data=data)
    with pytest.raises(birt.DataError, match="one sampling unit"):
        birt.agreement(truth[:3], truth[:3], data=data)
