"""Partial credit, missing values, weights and a predictor combined, against dense arithmetic."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

import bayesirt as birt
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml
from tests.support import get_cached_fit, load_dataset


@cache
def build_reference():
    rng, source = np.random.default_rng(0), load_dataset("timss")
    frame = source.to_wide().iloc[::3].copy()
    is_even_row = np.arange(len(frame)) % 2 == 0
    frame.iloc[is_even_row, 0] = frame.iloc[~is_even_row, 1] = frame.iloc[5] = np.nan
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    observed_scores, weight = frame.to_numpy(), rng.uniform(0.3, 3, len(frame))
    frame = frame.assign(w=weight, age=rng.normal(size=len(frame)), half=is_even_row)
    data = birt.Responses.from_wide(frame, "M0*", survey=birt.Survey(weight="w"))
    fit = fit_ml(data, "GPCM", predictors="age", groups="half")

    nodes, items, scores = fit.grid.nodes, fit.items(), np.arange(3)[:, None, None]

    def compute_curves(theta):
        steps = items[["step1", "step2"]].fillna(1e3).to_numpy().T[..., None]
        logits = np.cumsum(items["slope"].to_numpy()[:, None] * (theta - steps), axis=0)
        return softmax(np.concatenate([0 * logits[:1], logits]), axis=0)

    mean, sd = (
        values[fit.model.model_data.covariates.codes]
        for values in fit.model.distribution.compute_moments(fit.point, fit.model.model_data.covariates)
    )
    prior, probability = (
        softmax(-0.5 * ((nodes - mean[:, None]) / sd[:, None]) ** 2, axis=1),
        compute_curves(nodes),
    )
    score_indicators = 1.0 * (observed_scores == scores)
    posterior = softmax(
        np.log(prior) + np.einsum("spi,siq->pq", score_indicators, np.log(probability + 1e-300)), axis=1
    )
    expected = (scores * probability).sum(axis=0)
    variance = (scores**2 * probability).sum(axis=0) - expected**2
    return SimpleNamespace(**locals(), is_administered=~np.isnan(observed_scores))


def test_item_statistics():
    reference = build_reference()
    table = birt.item_fit(reference.fit, "half", draws=0).loc[True]
    assert table["n"].iloc[0] == 0 and table.iloc[0].drop("n").isna().all()
    for i in range(1, reference.data.n_items):
        person_mask, max_score = (
            reference.is_administered[:, i] & reference.is_even_row,
            reference.data.max_score[i],
        )
        mass, observed_scores = (
            reference.weight[person_mask, None] * reference.posterior[person_mask],
            reference.observed_scores[person_mask, i],
        )
        square, density = (
            (observed_scores[:, None] - reference.expected[i]) ** 2,
            mass.sum(axis=0) / mass.sum(),
        )
        observed = reference.score_indicators[:, person_mask, i] @ mass / mass.sum(axis=0)
        expected = {
            "infit": (mass * square).sum() / (mass * reference.variance[i]).sum(),
            "outfit": (mass * square / reference.variance[i]).sum() / mass.sum(),
            "rmsd": np.sqrt(
                ((observed - reference.probability[:, i]) ** 2 @ density).sum() / (max_score + 1)
            ),
            "md": np.arange(3) @ (observed - reference.probability[:, i]) @ density / max_score,
        }
        assert table.iloc[i][list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)


def test_item_rest_matches_describe():
    data = build_reference().data.with_survey(None)
    np.testing.assert_allclose(
        birt.item_fit(fit_ml(data), draws=0)["item_rest"], data.describe()["item_rest"]
    )


def test_person_statistics():
    reference = build_reference()
    square, has_responses = (
        np.nan_to_num((reference.observed_scores[..., None] - reference.expected) ** 2),
        reference.is_administered.any(axis=1),
    )
    table = birt.person_fit(reference.fit, draws=0)
    infit = (square.sum(axis=1) * reference.posterior).sum(axis=1)[has_responses] / (
        reference.is_administered @ reference.variance * reference.posterior
    ).sum(axis=1)[has_responses]
    outfit = ((square / reference.variance).sum(axis=1) * reference.posterior).sum(axis=1)[
        has_responses
    ] / reference.is_administered.sum(axis=1)[has_responses]
    np.testing.assert_allclose(table[has_responses][["infit", "outfit"]].T, [infit, outfit], rtol=1e-5)
    assert table["n"].iloc[5] == 0 and table.iloc[5].drop("n").isna().all()


def test_statistics_at_the_wle():
    reference = build_reference()
    probability = reference.compute_curves(birt.abilities(reference.fit, "wle")["ability"].to_numpy())
    expected = (reference.scores * probability).sum(axis=0)
    residual, variance = (
        reference.observed_scores - expected.T,
        ((reference.scores**2 * probability).sum(axis=0) - expected**2).T,
    )
    has_responses = reference.is_administered.any(axis=1)
    outfit = birt.person_fit(reference.fit, at="wle")["outfit"][has_responses]
    np.testing.assert_allclose(outfit, np.nanmean((residual**2 / variance)[has_responses], axis=1), rtol=1e-6)
    has_both = reference.is_administered[:, 0] & reference.is_administered[:, 2]
    assert birt.q3(reference.fit, at="wle")["q3"].iloc[1] == pytest.approx(
        compute_weighted_correlation(residual[has_both][:, [0, 2]], reference.weight[has_both])
    )


def compute_weighted_correlation(columns, weight):
    covariance = np.cov(columns.T, aweights=weight)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def test_pair_statistics():
    reference = build_reference()
    q3, cells = (
        birt.q3(reference.fit, draws=0),
        birt.residuals(reference.fit, kind="bivariate", draws=0).sort_index(),
    )
    residual, labels = (
        reference.observed_scores - reference.posterior @ reference.expected.T,
        reference.data.item_ids,
    )
    for i, j in list(zip(*np.triu_indices(len(labels), 1), strict=True))[1:]:
        has_both, pair = (
            reference.is_administered[:, i] & reference.is_administered[:, j],
            (labels[i], labels[j]),
        )
        weight, shape = (
            reference.weight[has_both],
            np.s_[: reference.data.max_score[i] + 1, : reference.data.max_score[j] + 1],
        )
        assert q3.loc[pair, "n"] == has_both.sum()
        assert q3.loc[pair, "q3"] == pytest.approx(
            compute_weighted_correlation(residual[has_both][:, [i, j]], weight), abs=1e-6
        )
        observed = (
            (reference.score_indicators[:, has_both, i] * weight)
            @ reference.score_indicators[:, has_both, j].T
            / weight.sum()
        )[shape].ravel()
        share = (
            (reference.probability[:, i] * (weight @ reference.prior[has_both]))
            @ reference.probability[:, j].T
            / weight.sum()
        )[shape].ravel()
        z = (observed - share) / np.sqrt(share * (1 - share) * (weight @ weight) / weight.sum() ** 2)
        np.testing.assert_allclose(
            cells.loc[pair, ["observed", "expected", "z"]].T, [observed, share, z], atol=1e-6
        )


def test_univariate_residuals():
    reference = build_reference()
    table = birt.residuals(reference.fit, draws=0)
    for i, item in enumerate(reference.data.item_ids):
        weight = (
            reference.weight
            * reference.is_administered[:, i]
            / (reference.weight @ reference.is_administered[:, i])
        )
        expected = np.array(
            [
                reference.score_indicators[:, :, i] @ weight,
                reference.probability[:, i] @ (weight @ reference.prior),
            ]
        )[:, : reference.data.max_score[i] + 1]
        np.testing.assert_allclose(table.loc[item, ["observed", "expected"]].T, expected, atol=1e-9)


@pytest.mark.parametrize(
    "check",
    [birt.q3, birt.odds_ratios, lambda fit, **options: birt.residuals(fit, kind="bivariate", **options)],
)
def test_pair_without_common_respondents_has_zero_count_and_nan(check):
    row = check(build_reference().fit, draws=40, **FIT_OPTIONS).iloc[0]
    assert row["n"] == 0 and not row["flag"] and row.drop(["n", "flag"]).isna().all()


def test_replicated_totals_follow_the_exact_distribution():
    reference = build_reference()
    by_total = np.ones((1, *reference.prior.shape))
    for i in range(reference.data.n_items):
        probability = np.where(
            reference.is_administered[:, i, None], reference.probability[:, i, None], reference.scores == 0
        )
        by_total = sum(np.pad(by_total * probability[k], [(k, 2 - k), (0, 0), (0, 0)]) for k in range(3))
    weight = reference.weight * reference.is_administered.any(axis=1)
    table = birt.score_distribution(reference.fit, **FIT_OPTIONS)
    exact = (by_total * reference.prior).sum(axis=2) @ weight / weight.sum()
    np.testing.assert_allclose(table["expected"], exact[: len(table)], atol=0.005)
    np.testing.assert_allclose(
        table["observed"],
        np.bincount(np.nansum(reference.observed_scores, axis=1).astype(int), weight, len(table))
        / weight.sum(),
    )


def test_odds_ratio_matches_contingency_table():
    fit = get_cached_fit("lsat")
    observed_scores = fit.data.to_wide().to_numpy(int)
    n00, n01, n10, n11 = np.bincount(2 * observed_scores[:, 0] + observed_scores[:, 1]) + 0.5
    assert birt.odds_ratios(fit, draws=40, **FIT_OPTIONS)["observed"].iloc[0] == pytest.approx(
        np.log(n00 * n11 / (n01 * n10))
    )


def test_unmodelled_group_matches_anchored_fit():
    fit = get_cached_fit("fims", "2PL")
    anchored = birt.IRT(fit.data, anchors=fit.items(), groups="country").fit("ml", **FIT_OPTIONS)
    actual, expected = (
        birt.item_fit(current_fit, "country", draws=0)[["infit", "rmsd", "md"]]
        for current_fit in (fit, anchored)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)
