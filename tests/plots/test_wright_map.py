"""The Wright map against closed forms, root finding and known abilities."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import expit, logit, softmax

import bayesirt as birt
from tests.support import create_responses, get_cached_fit, simulate_logistic_frame


def read_thresholds(figure, legend_label="Score ≥ 1"):
    ax = figure.axes[1]
    labels = np.array([label.get_text() for label in ax.get_xticklabels()])
    (line,) = (line for line in ax.lines if line.get_label() == legend_label)
    return pd.Series(line.get_ydata(), labels[line.get_xdata()])


@cache
def fit_bimodal_sample():
    """100 items. The first 200 persons are 3 logits above the others, and have thrice their weight."""
    is_high = np.arange(400) < 200
    theta = np.where(is_high, 1.5, -1.5) + 0.4 * np.random.default_rng(1).normal(size=400)
    frame = simulate_logistic_frame(2, 400, 100, slope=1, theta=theta).assign(weight=1 + 2 * is_high)
    return birt.IRT(create_responses(frame, survey=birt.Survey("weight")), "Rasch").fit(
        "ml", seed=1, draws=10
    )


def test_partial_credit_thresholds_solve_the_cumulative_probabilities():
    fit = get_cached_fit("timss", "GPCM")
    figure, items = birt.plot_wright_map(fit, rp=0.62), fit.items()

    def compute_gap(theta, item, score):
        logits = np.cumsum([0, *(item["slope"] * (theta - item[["step1", "step2"]]))])
        return softmax(logits)[score:].sum() - 0.62

    polytomous_items = items[fit.data.max_score == 2]
    assert len(read_thresholds(figure, "Score ≥ 2")) == len(polytomous_items) > 0
    for label, item in polytomous_items.iterrows():
        for score in (1, 2):
            expected = optimize.brentq(compute_gap, -9, 9, (item, score))
            assert read_thresholds(figure, f"Score ≥ {score}")[label] == pytest.approx(expected, abs=1e-3)


def test_thresholds_intervals_and_levels_are_on_the_reporting_scale():
    fit, cuts = get_cached_fit("fims"), {"Basic": 400, "High": 625}
    scale = birt.reporting_scale(fit)
    figure, items = birt.plot_wright_map(fit, scale=scale, cuts=cuts), scale.items()
    actual = read_thresholds(figure)
    np.testing.assert_allclose(actual, items["difficulty"][actual.index])
    lower = [segment[0, 1] for segment in figure.axes[1].collections[0].get_segments()]
    errors = (lower - items["difficulty_lower"][actual.index]) / items["difficulty_sd"][actual.index]
    assert errors.abs().max() < 0.5
    density, theta = figure.axes[0].lines[0].get_data()
    assert np.average(theta, weights=density) == pytest.approx(500, abs=0.5)
    assert [text.get_text() for text in figure.axes[1].texts] == ["Basic: 400", "High: 625"]


def test_persons_have_their_weighted_distribution_and_not_the_fitted_normal():
    density, theta = birt.plot_wright_map(fit_bimodal_sample()).axes[0].lines[0].get_data()
    # The weighted mean, 0.75, is the origin of the fit's scale.
    low, middle, high = np.interp(np.array([-1.5, 0, 1.5]) - 0.75, theta, density)
    assert middle < 0.1 * low < high
    assert density[theta > -0.75].sum() / density.sum() == pytest.approx(0.75, abs=0.01)


def test_100_items_fit_a_landscape_page_without_overlapping_labels():
    figure = birt.plot_wright_map(fit_bimodal_sample(), cuts=[-1, 1])
    figure.draw_without_rendering()
    labels = figure.axes[1].get_xticklabels()
    spacing = np.diff(figure.axes[1].transData.transform([(0, 0), (1, 0)])[:, 0]) * 72 / figure.dpi
    assert len(labels) == 100 and 5.5 <= labels[0].get_fontsize() <= spacing
    assert (figure.get_size_inches() <= [11, 8.27]).all()


@pytest.mark.parametrize(("large_count", "expected"), [(1, ["All"]), (2, ["0", "1"]), (7, ["All"])])
def test_density_of_a_small_group_cannot_be_recovered(large_count, expected):
    frame = simulate_logistic_frame(1, 700, 4).assign(group=[99, *(np.arange(699) % large_count)])
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        fit = birt.IRT(create_responses(frame), "Rasch", groups="group").fit("map", seed=1, draws=10)
    assert [line.get_label() for line in birt.plot_wright_map(fit).axes[0].lines] == expected


def test_guessing_and_decreasing_curves():
    fixed = {"slope": [1, 1, -1, 1], "intercept": [0] * 4, "guessing": [0.2, 0.6, 0, 0]}
    data = create_responses(simulate_logistic_frame(1, 200, 4, slope=fixed["slope"]))
    figure = birt.plot_wright_map(birt.IRT(data, "3PL", fixed=fixed).fit("ml", seed=1, draws=10))
    assert expit(read_thresholds(figure)["q1"]) == pytest.approx(0.3 / 0.8, abs=1e-4)
    assert read_thresholds(figure)["q4"] == pytest.approx(logit(0.5), abs=1e-4)
    assert read_thresholds(figure, "Below the range").index.tolist() == ["q2"]
    assert read_thresholds(figure, "Decreasing curve").index.tolist() == ["q3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": [1, 0]}, "increasing order"),
        ({"cuts": {"a": "high"}}, "finite numbers"),
        ({"cuts": [400, 500]}, "Pass the `scale`"),
        ({"scale": (500, 100)}, "must be a Scale"),
        ({"rp": 50}, "between 0 and 1"),
        ({"items": []}, "no items"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.plot_wright_map(get_cached_fit("lsat"), **options)
