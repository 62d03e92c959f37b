from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import bayesirt as birt
from tests.equating.simulation import FIT_OPTIONS, simulate_frames
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    load_reference,
    simulate_logistic_data,
    simulate_logistic_frame,
)


def fit_ml(data, family="Rasch", **options):
    return birt.IRT(data, family, **options).fit("ml", **FIT_OPTIONS)


@cache
def fit_countries(family, name="fims"):
    return [fit_ml(part, family) for part in load_dataset(name).split("country").values()]


@pytest.mark.parametrize(
    ("method", "key"), [("mean", "mean_mean"), ("haebara", "haebara"), ("stocking-lord", "stocking_lord")]
)
def test_rasch_links_match_sirt(method, key):
    expected = -load_reference("fims_link_rasch")["shift"][key]
    on_sirt_grid = birt.link(*fit_countries("Rasch"), method, weights="flat", theta=np.linspace(-4, 4, 100))
    assert (on_sirt_grid.shift, on_sirt_grid.stretch) == pytest.approx((expected, 1), abs=5e-5)
    assert birt.link(*fit_countries("Rasch"), method, weights="flat").shift == pytest.approx(
        expected, abs=5e-4
    )


def test_random_link_errors_match_sirt():
    expected = load_reference("fims_link_rasch")
    assert birt.link(*fit_countries("Rasch")).error == pytest.approx(expected["linking_error"], abs=1e-5)
    jackknife = birt.link(*fit_countries("Rasch"), "stocking-lord", weights="flat", error="jackknife")
    assert jackknife.error == pytest.approx(expected["linking_error_jackknife"], abs=1e-4)


@pytest.mark.parametrize("weights", ["flat", "normal"])
@pytest.mark.parametrize("method", ["haebara", "stocking-lord"])
def test_2pl_links_match_tam(method, weights):
    expected = load_reference("fims_link_2pl")[f"{method.replace('-', '_')}_{weights}"]
    actual = birt.link(*fit_countries("2PL"), method, weights=weights)
    assert (actual.shift, actual.stretch) == pytest.approx((expected["mean"], expected["sd"]), abs=1e-4)


def test_mean_link_is_robust_to_a_near_zero_slope():
    # M1PTI21 has the difficulties -18 and 13, which would give a classical link shift of -1.6.
    actual, curve_link = birt.link(*fit_countries("2PL")), birt.link(*fit_countries("2PL"), "stocking-lord")
    assert (actual.shift, actual.stretch) == pytest.approx((curve_link.shift, curve_link.stretch), abs=0.03)
    inverse = birt.link(*fit_countries("2PL")[::-1])
    assert inverse.apply(actual.apply([-1, 2])) == pytest.approx([-1, 2])


def test_the_fixed_link_error_follows_its_formula():
    squares = sum(fit.items()["difficulty_sd"] ** 2 for fit in fit_countries("Rasch"))
    actual = birt.link(*fit_countries("Rasch"), error="fixed")
    assert actual.error == pytest.approx(np.sqrt(squares.sum()) / 14, rel=0.03)
    assert birt.link(*fit_countries("Rasch"), error=0.104).error == pytest.approx(0.104)


def test_draws_of_fits_with_one_seed_do_not_cancel():
    variance = sum(fit.get_values("difficulty").mean(axis=1).var() for fit in fit_countries("Rasch"))
    assert birt.link(*fit_countries("Rasch")).draws["shift"].std() == pytest.approx(
        np.sqrt(variance), rel=0.08
    )


def test_the_jackknife_drops_whole_testlets():
    items = load_dataset("fims").item_ids
    testlets = dict(zip(items[:12], np.arange(12) // 4, strict=True))
    dropped = [items[:4], items[4:8], items[8:12], items[12:13], items[13:]]
    shifts = [birt.link(*fit_countries("2PL"), items=items.drop(unit)).shift for unit in dropped]
    actual = birt.link(*fit_countries("2PL"), error="jackknife", testlets=testlets)
    assert actual.error == pytest.approx(np.sqrt(4 * np.var(shifts)))


@pytest.mark.parametrize("method", ["haebara", "stocking-lord"])
def test_partial_credit_link_matches_direct_minimization(method):
    load_reference_items, new_items = (fit.items() for fit in fit_countries("GPCM", "timss"))
    theta = np.linspace(-4, 4, 61)

    def compute_probabilities(items, abilities):
        steps = items[["step1", "step2"]].to_numpy().T[..., None]
        odds = np.nan_to_num(np.exp(np.cumsum(items[["slope"]].to_numpy() * (abilities - steps), axis=0)))
        return np.stack([np.ones_like(odds[0]), *odds]) / (1 + odds.sum(axis=0))

    def compute_loss(coefficients):
        difference = compute_probabilities(load_reference_items, theta) - compute_probabilities(
            new_items, (theta - coefficients[0]) / coefficients[1]
        )
        difference = difference if method == "haebara" else (difference[1] + 2 * difference[2]).sum(axis=0)
        return np.sum(difference**2 * np.exp(-(theta**2) / 2))

    actual = birt.link(*fit_countries("GPCM", "timss"), method)
    assert (actual.shift, actual.stretch) == pytest.approx(
        optimize.minimize(compute_loss, [0, 1]).x, abs=1e-4
    )


@cache
def fit_shifted_pair():
    """Fit two groups. The new one has mean 0.5 and SD 1.3, and its q3 intercept is one logit lower."""
    slope, intercept = np.linspace(0.8, 1.6, 12), np.tile([-1, 0, 1.0], 4)
    theta = np.random.default_rng(3).normal(0.5, 1.3, 4000)
    reference_fit = simulate_logistic_data(1, 4000, 12, slope=slope, intercept=intercept)
    new = simulate_logistic_data(
        2, 4000, 12, slope=slope, intercept=intercept - (np.arange(12) == 2), theta=theta
    )
    return fit_ml(reference_fit, "2PL"), fit_ml(new, "2PL")


@pytest.mark.parametrize("method", ["mean", "haebara", "stocking-lord"])
def test_the_drifting_item_is_flagged_and_the_rest_recover_the_scale(method):
    first = birt.link(*fit_shifted_pair(), method)
    assert first.flagged == ["q3"]
    assert first.table.loc["q3", "drift"] == pytest.approx(1, abs=0.2)
    actual = birt.link(*fit_shifted_pair(), method, items=~first.table["flag"]).summary(ci_prob=0.99)
    assert (actual["estimate_lower"] < [0.5, 1.3]).all() and (actual["estimate_upper"] > [0.5, 1.3]).all()
    assert (actual["se"] < 0.06).all()


def test_link_transforms_items_abilities_and_plausible_values():
    reference_fit, new = fit_shifted_pair()
    actual = birt.link(reference_fit, new, items=reference_fit.data.item_ids.drop("q3"))
    columns = ["slope", "intercept", "difficulty"]
    assert np.abs(actual.items()[columns] - reference_fit.items()[columns]).drop("q3").max(axis=None) < 0.25
    assert actual.population().loc["all", ["mean", "sd"]].tolist() == [actual.shift, actual.stretch]
    values = birt.plausible_values(new, 2, **FIT_OPTIONS)
    assert actual.apply(values).attrs == values.attrs
    assert birt.estimate(new.data, actual.apply(values))["estimate"].item() == pytest.approx(0.5, abs=0.08)
    before = birt.abilities(new)
    after = actual.apply(before)
    assert after["ability_sd"].to_numpy() == pytest.approx(actual.stretch * before["ability_sd"])
    assert after["n_responses"].equals(before["n_responses"])
    with pytest.raises(birt.ModelError, match=r"\.items\(\)"):
        actual.apply(new.items())


def test_link_by_state_equals_the_published_constant_formula():
    parts = [create_responses(frame) for frame in list(simulate_frames(0).values())[:2]]
    constants = []
    for state in "AB":
        reference_difficulty, new_difficulty = (
            fit_ml(part.split("state")[state]).items()["difficulty"] for part in parts
        )
        constants.append(
            (
                (new_difficulty - new_difficulty.mean())
                - (reference_difficulty - reference_difficulty.mean())
            ).mean()
        )
    fits = [fit_ml(part) for part in parts]
    reference_mean, new_mean = (fit.items()["difficulty"].mean() for fit in fits)
    actual = birt.link(*fits, by="state", **FIT_OPTIONS)
    assert actual.groups["shift"].to_numpy() == pytest.approx(reference_mean - new_mean - constants, abs=1e-4)
    assert actual.shift == pytest.approx(actual.groups["shift"].mean())
    by_item = actual.table["difference"].groupby("item").mean()
    assert actual.error == pytest.approx(by_item.std() / np.sqrt(12))


def test_curves_without_a_location_link_only_by_their_curves():
    data = simulate_logistic_data(1, 3000)
    fit = fit_ml(data, "3PLQ")
    assert birt.link(fit, fit, "haebara").shift == pytest.approx(0, abs=1e-9)
    with pytest.raises(birt.ModelError, match=r"'q1'.*haebara"):
        birt.link(fit, fit, "mean")
    assert birt.link(fit, fit).method == "stocking-lord"


def test_calibrations_without_persons_link(tmp_path):
    for k, fit in enumerate(fit_countries("Rasch")):
        fit.save(tmp_path / f"{k}.nc", persons=False)
    loaded = [birt.load(tmp_path / f"{k}.nc") for k in range(2)]
    assert birt.link(*loaded).error == birt.link(*fit_countries("Rasch")).error


def test_constant_item_is_excluded_from_the_link():
    with pytest.warns(birt.FitWarning):
        new = fit_ml(create_responses(simulate_logistic_frame(2).assign(q1=1)))
    with pytest.warns(birt.FitWarning, match=r"'q1'.*leaves them out"):
        assert abs(birt.link(fit_ml(simulate_logistic_data(1)), new).shift) < 0.2


def test_invalid_links_raise():
    rasch, frame = fit_countries("Rasch"), simulate_logistic_frame(2)
    with pytest.raises(birt.DataError, match=r"no item in common.*M1PTI1.*Q1"):
        birt.link(rasch[0], fit_ml(birt.Responses.from_wide(frame.rename(columns=str.upper))))
    with pytest.raises(birt.DataError, match=r"one item \('M1PTI2'\) links the reference fit and the new"):
        birt.link(*rasch, items="M1PTI2")
    assert birt.link(*rasch, items="M1PTI2", error="fixed").shift == pytest.approx(1.46, abs=0.001)
    with pytest.raises(birt.DataError, match="one testlet"):
        birt.link(*rasch, testlets=pd.Series("passage", load_dataset("fims").item_ids))
    with pytest.raises(birt.ModelError, match=r"M1PTI1.*Rasch in the reference fit and 2PL"):
        birt.link(rasch[0], fit_countries("2PL")[1])
    with pytest.raises(birt.ModelError, match="two Rasch fits"):
        birt.link(*fit_countries("2PL"), by="female")
    with pytest.raises(birt.ModelError, match="Did you mean 'haebara'"):
        birt.link(*rasch, "haebra")
    with pytest.raises(birt.ModelError, match="Unknown `error`"):
        birt.link(*rasch, error=-1)
    with pytest.raises(birt.ModelError, match="needs a Fit"):
        birt.link(get_cached_fit("lsat"), "lsat")

    reference_fit = fit_ml(simulate_logistic_data(1))
    with pytest.raises(birt.DataError, match=r"'q1' are scored differently.*max_score 1 and 2"):
        birt.link(reference_fit, fit_ml(create_responses(frame.assign(q1=frame["q1"] + frame["q2"]))))
    with pytest.raises(birt.DataError, match="new fit does not have the link items 'q1'"):
        birt.link(reference_fit, fit_ml(create_responses(frame.drop(columns="q1"))), items=["q1", "q2", "q3"])
    with pytest.warns(birt.FitWarning, match="reverse-keyed"):
        reversed_fit = fit_ml(create_responses(frame.assign(q4=1 - frame["q4"])))
    with pytest.raises(birt.DataError, match=r"'q4'.*reversed in the new fit"):
        birt.link(reference_fit, reversed_fit)


def simulate_drifted_fits(drift):
    """Fit two large samples of one population, so that only the items' `drift` affects their link."""
    intercept = np.linspace(1.2, -1.2, len(drift))
    return [fit_ml(simulate_logistic_data(k, 4000, len(drift), 1.0, intercept - k * drift)) for k in (0, 1)]


def test_linked_population_includes_the_link_error():
    link = birt.link(*simulate_drifted_fits(np.tile([0.4, -0.4], 5)))
    assert link.error == pytest.approx(0.4 / 3, rel=0.15)
    assert link.population()["mean_sd"].item() == pytest.approx(link.summary().loc["shift", "se"], rel=0.03)
    assert link.population()["mean"].item() == link.shift


def test_unequal_testlets_use_the_jackknife():
    fits = simulate_drifted_fits(np.r_[np.full(8, 0.5), 0, 0.1, -0.1])
    link = birt.link(*fits, testlets={f"q{k}": "passage" for k in range(1, 9)})
    difference = link.table["difference"].to_numpy()
    means = [np.delete(difference, unit).mean() for unit in (range(8), 8, 9, 10)]
    assert link.error == pytest.approx(np.sqrt(3 * np.var(means)), rel=1e-3)


@pytest.mark.slow
def test_default_method_compares_curves_that_have_asymptotes():
    fit = birt.IRT(simulate_logistic_data(2, 2000, guessing=0.2), "3PL").fit("map", **FIT_OPTIONS)
    assert birt.link(fit, fit).method == "stocking-lord"
    assert birt.link(*fit_countries("2PL")).method == "mean"


@pytest.mark.parametrize(
    "options",
    [
        {"method": "haebara"},
        {"method": "stocking-lord", "weights": "flat"},
        {"method": "haebara", "theta": np.repeat([-1.0, 1.0], 20)},
    ],
)
def test_reduced_quadrature_reproduces_the_draws_at_all_abilities(monkeypatch, options):
    actual = birt.link(*fit_countries("2PL"), **options)
    monkeypatch.setattr("bayesirt.equating.solver._REDUCED_NODE_COUNTS", ())
    expected = birt.link(*fit_countries("2PL"), **options)
    np.testing.assert_allclose(actual.summary(), expected.summary(), rtol=0.003)
    errors = abs(actual.draws - expected.draws).max() / expected.draws.std()
    assert errors.to_dataarray().max() < 0.05


@cache
def fit_long_pair(family):
    rng = np.random.default_rng(0)
    slope, intercept = rng.lognormal(0, 0.2, 90), rng.normal(size=90)
    return [
        fit_ml(
            simulate_logistic_data(
                k, 400, 90, slope=slope, intercept=intercept + rng.normal(0.4 * k, 0.2, 90)
            ),
            family,
        )
        for k in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Rasch", "2PL"])
@pytest.mark.parametrize("method", ["mean", "haebara", "stocking-lord"])
def test_jackknife_of_a_long_test_matches_the_exact_one(monkeypatch, family, method):
    errors = []
    for exact_count in (3, 90):
        monkeypatch.setattr("bayesirt.equating.solver._MAX_EXACT_TESTLET_COUNT", exact_count)
        errors.append(birt.link(*fit_long_pair(family), method, error="jackknife").summary()["error_random"])
    np.testing.assert_allclose(*errors, rtol=0.01)
