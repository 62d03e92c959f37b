"""R-hat and the effective sample size of Vehtari et al. (2021), vectorised over quantities.

The results equal ArviZ's, whose loop over the quantities would take as long as sampling. `draws` has shape
(quantity, chain, draw).
"""

import numpy as np
from scipy import fft, special


def compute_rhat_and_ess(draws: np.ndarray, ci_prob: float) -> np.ndarray:
    """Return two rows: the rank-normalised split R-hat, and the minimum of the bulk and tail ESS.

    The tail ESS is that of the limits of the equal-tailed interval of probability `ci_prob`.
    """
    split_draws = _split_chains(draws)
    scores, folded = (
        _compute_normal_scores(split_draws),
        np.abs(split_draws - np.median(split_draws, axis=(1, 2), keepdims=True)),
    )
    quantiles = np.quantile(draws, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=(1, 2), keepdims=True)
    tail_ess = [_compute_ess(split_draws <= quantile) for quantile in quantiles]
    rhat = np.maximum(_compute_rhat(scores), _compute_rhat(_compute_normal_scores(folded)))
    return np.array([rhat, np.min([_compute_ess(scores), *tail_ess], axis=0)])


def _split_chains(draws: np.ndarray) -> np.ndarray:
    half_length = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half_length], draws[..., -half_length:]], axis=1)


def _compute_normal_scores(draws: np.ndarray) -> np.ndarray:
    """Return Blom's scores of the ranks. Tied draws get their mean rank."""
    rows = draws.reshape(len(draws), -1)
    draw_count, order = rows.shape[1], np.argsort(rows) + np.arange(0, rows.size, rows.shape[1])[:, None]
    tie_starts = np.flatnonzero(np.diff(rows.ravel()[order], prepend=np.nan) != 0)
    tie_counts = np.diff(tie_starts, append=rows.size)
    score_by_half_rank = special.ndtri((np.arange(2 * draw_count + 1) / 2 - 3 / 8) / (draw_count + 1 / 4))
    scores = np.empty(rows.size)
    scores[order.ravel()] = score_by_half_rank[2 * (tie_starts % draw_count) + tie_counts + 1].repeat(
        tie_counts
    )
    return scores.reshape(draws.shape)


def _compute_rhat(draws: np.ndarray) -> np.ndarray:
    draw_count, within_variance = draws.shape[-1], draws.var(axis=-1, ddof=1).mean(axis=-1)
    return np.sqrt(draws.mean(axis=-1).var(axis=-1, ddof=1) / within_variance + (draw_count - 1) / draw_count)


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """Return the ESS by Geyer's initial monotone sequence of sums of adjacent autocorrelations."""
    draw_count, means, total_draw_count = draws.shape[-1], draws.mean(axis=-1, keepdims=True), draws[0].size
    fft_length = fft.next_fast_len(2 * draw_count, real=True)
    spectrum = fft.rfft(draws - means, fft_length)
    covariance = (
        fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), fft_length)[:, :draw_count] / draw_count
    )
    total_variance = covariance[:, :1] + means.var(axis=1, ddof=1)
    correlation = 1 - (covariance[:, :1] * draw_count / (draw_count - 1) - covariance) / total_variance
    correlation[:, 0] = 1
    even, odd = (correlation[:, k::2][:, : (draw_count - 1) // 2] for k in (0, 1))
    is_included = np.logical_and.accumulate((pair_sums := even + odd)[:, :-1] > 0, axis=1)
    cutoff_index = np.arange(len(draws)), is_included.sum(axis=1)
    autocorrelation_time = (
        2 * np.sum(np.minimum.accumulate(pair_sums[:, :-1], axis=1) * is_included, axis=1) - 1
    )
    autocorrelation_time += even[cutoff_index] * ((even[cutoff_index] > 0) | (pair_sums[cutoff_index] >= 0))
    return np.where(
        total_variance[:, 0] > 0,
        total_draw_count / np.maximum(autocorrelation_time, 1 / np.log10(total_draw_count)),
        total_draw_count,
    )
