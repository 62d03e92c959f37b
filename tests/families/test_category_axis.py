"""Parameters with a value for each category, in the nominal family and in a user's."""

from functools import cache

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest

import bayesirt as birt
from tests.families.test_polytomous import get_verbal_scores, read_scores
from tests.support import get_cached_fit, load_dataset, load_reference

NORMAL = birt.Prior("Normal", mu=0, sigma=3)


def compute_adjacent_categories(theta, slope, easiness):
    logits = (slope * theta + easiness).cumsum(axis=0)
    return pt.special.log_softmax(pt.concatenate([pt.zeros_like(logits[:1]), logits]), axis=0)


def define_family(curve=compute_adjacent_categories, **options):
    defaults = {"returns": "log_probabilities", "by_category": ["easiness"], "priors": {"easiness": NORMAL}}
    return birt.Family("adjacent", curve, **defaults | options)


ADJACENT = define_family()


@cache
def get_mixed_data():
    """Return items with 2, 3 and 4 scores."""
    scores = get_verbal_scores()
    frame = scores.iloc[:, :6].assign(
        binary=scores.iloc[:, 6].clip(upper=1), long=scores.iloc[:, 7] + scores.iloc[:, 8].clip(upper=1)
    )
    return read_scores(frame).with_persons(
        load_dataset("verbal_aggression").persons[["male"]].set_axis(read_scores(frame).person_ids)
    )


@cache
def fit_mixed_data(family):
    return birt.IRT(get_mixed_data(), family).fit("ml", seed=1)


@cache
def get_permuted_data():
    """Return the verbal aggression data with arbitrary codes for all but the first four items."""
    rng, scores = np.random.default_rng(3), get_verbal_scores()
    return read_scores(
        scores.assign(**{item: rng.permutation(3)[scores[item]] for item in scores.columns[4:]}), max_score=2
    )


def get_loglik(model):
    return model.fit("ml", seed=1).criteria()["loglik"]


def test_user_family_equals_the_gpcm_on_items_with_different_numbers_of_scores():
    fit, expected = fit_mixed_data(ADJACENT), fit_mixed_data("GPCM")
    pd.testing.assert_series_equal(fit.criteria(), expected.criteria(), atol=0.01)
    items, expected_items = fit.items(), expected.items()
    for k in (1, 2, 3):
        np.testing.assert_allclose(
            -items[f"easiness{k}"] / items["slope"], expected_items[f"step{k}"], atol=0.01
        )
    np.testing.assert_allclose(birt.abilities(fit, "wle"), birt.abilities(expected, "wle"), atol=0.01)


def test_common_parameter_has_one_set_for_each_number_of_scores():
    model = birt.IRT(get_mixed_data(), define_family(common=["slope", "easiness"]))
    assert model.parameter_count == 1 + (1 + 2 + 3)


@pytest.mark.slow
def test_fixed_values_and_priors_reach_the_columns():
    model = birt.IRT(
        get_mixed_data(),
        ADJACENT,
        fixed={"easiness2": {"long": 0.25}},
        priors={"easiness": birt.Prior("Normal", mu=-1, sigma=0.001)},
    )
    fit = model.fit("map", seed=1)
    np.testing.assert_allclose(
        fit.items().loc["long", ["easiness1", "easiness2", "easiness3"]], [-1, 0.25, -1], atol=0.002
    )
    log_prior = fit.idata_with("log_prior", draws=2, seed=1, progressbar=False)["log_prior"]["easiness2"]
    assert (log_prior.sel(item=["binary", "long"]) == 0).all()
    assert (log_prior.sel(item="S1WantCurse") != 0).all()
    with pytest.raises(birt.ModelError, match="'binary' have no 'easiness2'"):
        model.replace(fixed={"easiness2": {"binary": 0}})


@pytest.mark.slow
def test_user_family_is_saved_simulated_and_anchored(tmp_path):
    fit = fit_mixed_data(ADJACENT)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(birt.load(tmp_path / "fit.nc", families=[ADJACENT]).items(), fit.items())
    np.testing.assert_allclose(
        fit.model.simulate(fit.items(), seed=1).items["true_easiness3"], fit.items()["easiness3"]
    )
    assert (fit.model.simulate(seed=1).category_counts[-2, 2:] == 0).all()
    for anchors in (fit, fit.items().iloc[3:]):
        anchored = birt.IRT(fit.data, ADJACENT, anchors=anchors).fit("ml", seed=1)
        np.testing.assert_allclose(anchored.population()[["mean", "sd"]], [[0, 1]], atol=0.01)


@pytest.mark.slow
def test_formula_applies_to_each_column():
    data = load_dataset("verbal_aggression")
    fit = birt.IRT(data, ADJACENT, formula="easiness ~ btype + mode").fit("ml", seed=1)
    assert list(fit.coefficients().index.unique(0)) == ["easiness1", "easiness2"]
    expected = birt.IRT(data, "GPCM", formula=["intercept ~ btype + mode", "gap ~ btype + mode"])
    assert fit.criteria()["loglik"] == pytest.approx(get_loglik(expected), abs=0.01)


@pytest.mark.parametrize("family", [ADJACENT, "nominal"], ids=["user", "nominal"])
def test_free_by_group_frees_each_column(family):
    name = "easiness" if family is ADJACENT else "category_intercept"
    invariant = birt.IRT(get_mixed_data(), family, groups="male")
    model = invariant.replace(free_by_group={name: ["long", "binary"]})
    assert model.parameter_count == invariant.parameter_count + 3 + 1
    if family is ADJACENT:
        expected = model.replace(family="GPCM", free_by_group={"intercept": ["long", "binary"]})
        assert get_loglik(model) == pytest.approx(get_loglik(expected), abs=0.01)


def test_nominal_fit_does_not_depend_on_the_codes():
    fit = birt.IRT(get_permuted_data(), "nominal").fit("ml", seed=1)
    assert fit.criteria()["loglik"] == pytest.approx(load_reference("verbal_nominal")["loglik"], abs=0.05)
    abilities = [
        birt.abilities(entry)["ability"] for entry in (fit, get_cached_fit("verbal_aggression", "nominal"))
    ]
    np.testing.assert_allclose(*np.abs(abilities), atol=0.01)


@pytest.mark.parametrize("ordered_family", ["GPCM", "PCM"])
def test_ordered_items_determine_the_direction(ordered_family):
    data, original = get_permuted_data(), load_dataset("verbal_aggression")
    family = {"*": "nominal"} | dict.fromkeys(data.item_ids[:4], ordered_family)
    fit, expected = (birt.IRT(entry, family).fit("ml", seed=1) for entry in (data, original))
    np.testing.assert_allclose(birt.abilities(fit)["ability"], birt.abilities(expected)["ability"], atol=0.01)
    assert (fit.items()["slope"].iloc[:4] > 0).all()


def test_keying_check_skips_only_the_nominal_items():
    scores = get_verbal_scores()
    data = read_scores(
        scores.assign(S1WantCurse=2 - scores["S1WantCurse"], S1DoCurse=2 - scores["S1DoCurse"])
    )
    with pytest.warns(birt.FitWarning, match="on the items 'S1DoCurse' correlate"):
        birt.IRT(data, {"*": "GPCM", "S1Want*": "nominal"}).check_data()


@pytest.mark.parametrize(
    "run_analysis",
    [
        *(birt.item_fit, birt.person_fit, birt.q3, birt.odds_ratios, birt.score_distribution),
        *(birt.score_table, birt.Bookmark, birt.plot_wright_map),
        lambda fit: birt.dif(fit, "male"),
        lambda fit: birt.link(fit, fit),
        lambda fit: birt.screen(fit.model),
        lambda fit: birt.reporting_scale(fit).items(),
    ],
)
def test_analyses_of_ordered_scores_refuse_nominal_items(run_analysis):
    with pytest.raises(birt.ModelError, match=r"needs ordered scores, but the items 'S1WantCurse'"):
        run_analysis(get_cached_fit("verbal_aggression", "nominal"))


def test_analyses_without_an_order_accept_nominal_items():
    fit, ordered = (get_cached_fit("verbal_aggression", family) for family in ("nominal", "GPCM"))
    options = {"seed": 1, "progressbar": False}
    for method in ("eap", "wle"):
        assert birt.abilities(fit, method)["ability"].corr(birt.abilities(ordered, method)["ability"]) > 0.98
    sd, expected_sd = (float(birt.plausible_values(entry, 5, **options).std()) for entry in (fit, ordered))
    assert sd == pytest.approx(expected_sd, abs=0.03)
    np.testing.assert_allclose(birt.item_curves(fit, [0.0])["probability"].groupby("item").sum(), 1)
    assert np.isfinite(birt.information(fit)).all(axis=None)
    assert len(birt.compare({"nominal": fit, "GPCM": ordered}, progressbar=False)) == 2
    assert birt.residuals(fit, draws=0, **options)["z"].abs().max() < 1


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (
            lambda: define_family(returns="logit"),
            'has `by_category`, so it needs returns="log_probabilities"',
        ),
        (lambda: define_family(by_category=["easyness"]), "Did you mean 'easiness'"),
        (lambda: define_family(by_category=["slope", "easiness"]), "cannot list 'slope' in `by_category`"),
        (
            lambda: birt.IRT(
                get_mixed_data(), define_family(lambda theta, slope, easiness: slope * theta + easiness)
            ),
            "does not give probabilities of the scores 0 to 3",
        ),
        (
            lambda: birt.IRT(
                get_mixed_data(),
                {
                    "binary": "1PGL",
                    "[Sl]*": define_family(
                        lambda theta, slope, alpha: compute_adjacent_categories(theta, slope, alpha),
                        by_category=["alpha"],
                        priors={"alpha": NORMAL},
                    ),
                },
            ),
            "'alpha1' of family '1PGL' has the name of a column of 'alpha'",
        ),
    ],
)
def test_invalid_category_axis_raises(construct, message):
    with pytest.raises(birt.ModelError, match=message):
        construct()


@pytest.mark.slow
def test_nuts_samples_nominal_items_with_different_numbers_of_scores():
    fit = birt.IRT(get_mixed_data(), "nominal").fit(seed=1, progressbar=False)
    difference = fit.items() - fit_mixed_data("nominal").items()
    assert (difference["category_slope1"].abs() < fit.items()["category_slope1_sd"]).all()


@pytest.mark.parametrize("prior_mean", [1, -1])
def test_prior_mean_of_a_new_slope_sets_the_direction_of_the_scale(prior_mean):
    def compute_log_probabilities(theta, step_slope, intercepts):
        logits = (step_slope * theta + intercepts).cumsum(axis=0)
        return pt.special.log_softmax(pt.concatenate([pt.zeros_like(logits[:1]), logits]), axis=0)

    family = birt.Family(
        "step slopes",
        compute_log_probabilities,
        returns="log_probabilities",
        by_category=["step_slope"],
        priors={"step_slope": birt.Prior("Normal", mu=prior_mean, sigma=1.5)},
    )
    items = birt.IRT(birt.datasets.load("verbal_aggression"), family).fit("ml", seed=1).items()
    assert (np.sign(items[["step_slope1", "step_slope2"]]) == prior_mean).all(axis=None)
