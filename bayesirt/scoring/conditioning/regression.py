"""Gibbs sampling of a weighted additive regression whose terms are shrunk by learned scales.

A term has one effect per level, times a multiplier per person. That covers categorical columns, slopes,
interactions and cluster effects without a design matrix. A term's effects are Normal(0, scale²).
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bayesirt._backend import compile_kernel

# The prior of log(scale) is constant within each of these bins. The unit is the SD of the response.
BIN_COUNT, MIN_LOG_SCALE, BIN_WIDTH = 6, float(np.log(0.0015)), float(np.log(10) / 2)
# A sweep updates at most this many main effects, and this many of the later blocks' terms, in rotation.
_MAX_MAIN_UPDATES, _MAX_OTHER_UPDATES = 64, 24
# At these sweeps of the burn-in, the rotating terms with the largest scales are chosen for every sweep.
_PROMOTION_SWEEPS, _PROMOTED_COUNT = (18, 36), 10
_METROPOLIS_STEPS, _BANK_COUNT = 4, 4
_DIRICHLET_CONCENTRATION = np.array([1, 0.5, 0.5, 0.5, 0.5, 0.25])
_MAX_PRIOR_VARIANCE = 0.25
# The prior probabilities of the scale bins, for `Block.UNSHRUNK` and `Block.INDEPENDENT`.
_FIXED_BIN_PROBABILITIES = np.array([[0] * 4 + [0.85, 0.15], [1 / BIN_COUNT] * BIN_COUNT])
_FIRST_LEARNED_BLOCK = len(_FIXED_BIN_PROBABILITIES)


class Block(IntEnum):
    """Terms that share a prior for their scales.

    For `COMPONENT` and later blocks, that prior is estimated.
    """

    UNSHRUNK = 0
    INDEPENDENT = 1
    COMPONENT = 2
    MAIN = 3
    NONLINEAR = 4
    INTERACTION = 5


class Term(NamedTuple):
    """A term with each person's level in `codes` (None for one level) and `multiplier` (None for 1)."""

    block: Block
    codes: np.ndarray | None = None
    multiplier: np.ndarray | None = None


class PackedTerms(NamedTuple):
    """Terms as the kernels read them. Term 0 is the intercept, and a row index of -1 stands for None.

    The levels of term t are ``start[t]:start[t + 1]``. `power` is each level's exponent in the
    pseudo-likelihood: dividing the weights by it makes them sum to the level's effective sample size.
    """

    codes: np.ndarray
    multipliers: np.ndarray
    code_row: np.ndarray
    multiplier_row: np.ndarray
    start: np.ndarray
    power: np.ndarray


def pack_terms(terms: Sequence[Term], weight: np.ndarray, person_count: int) -> PackedTerms:
    """Pack the terms after an intercept. `weight` covers the leading persons, who have responses."""
    terms = [Term(Block.UNSHRUNK), *terms]
    tables, rows = [], []
    for field, dtype in (("codes", np.uint32), ("multiplier", np.float32)):
        arrays = [getattr(term, field) for term in terms]
        is_present = np.array([array is not None for array in arrays])
        table = np.array([array for array in arrays if array is not None], dtype)
        tables.append(table.reshape(-1, person_count))
        rows.append(np.where(is_present, is_present.cumsum() - 1, -1))
    sizes = [1 if term.codes is None else int(term.codes.max()) + 1 for term in terms]
    start = np.cumulative_sum(sizes, include_initial=True)
    packed = PackedTerms(tables[0], tables[1], rows[0], rows[1], start, np.ones(start[-1]))
    total, squared_total = (_sum_all_terms(packed, values) for values in (weight, weight**2))
    np.divide(squared_total, total, out=packed.power, where=total > 0)
    return packed


class Regression:
    """The state of one regression's chain. `fitted` covers the persons who have responses."""

    def __init__(self, terms: Sequence[Term], weight: np.ndarray, person_count: int) -> None:
        self._terms, self._person_count = pack_terms(terms, weight, person_count), person_count
        self._block = np.array([Block.UNSHRUNK, *(term.block for term in terms)], np.int64)
        self._log_scale = np.where(self._block < Block.COMPONENT, np.log(0.3), MIN_LOG_SCALE + BIN_WIDTH / 2)
        self._effects = np.zeros(self._terms.start[-1])
        self._concentration = _compute_concentration(np.bincount(self._block, minlength=len(Block)))
        # Unshrunk terms may be strongly correlated, and single-site updates then need a second pass.
        unshrunk = np.flatnonzero(self._block == Block.UNSHRUNK)
        self._regular = np.concatenate(
            [unshrunk[: len(unshrunk) * (len(unshrunk) > 2)], np.flatnonzero(self._block < Block.MAIN)]
        )
        self._rotations = [
            (terms, max(-(-len(terms) // limit), 1))
            for terms, limit in [
                (np.flatnonzero(self._block == Block.MAIN), _MAX_MAIN_UPDATES),
                (np.flatnonzero(self._block > Block.MAIN), _MAX_OTHER_UPDATES),
            ]
        ]
        self._sweep_count, self._promoted = 0, np.empty(0, np.int64)
        self.fitted = np.zeros(len(weight))

    @property
    def intercept(self) -> float:
        return float(self._effects[0])

    @property
    def effects(self) -> np.ndarray:
        """The effects of the terms' levels in order, without the intercept."""
        return self._effects[1:]

    def set_multipliers(self, multipliers: Sequence[np.ndarray]) -> None:
        """Replace the terms' multipliers by the concatenated rows of `multipliers`."""
        np.concatenate(multipliers, out=self._terms.multipliers)
        self.fitted = _sum_effects(self._terms, self._effects, len(self.fitted))

    def run_sweep(self, residual: np.ndarray, precision: np.ndarray, rng: np.random.Generator) -> None:
        """Run one sweep. `residual` is the response minus `fitted`, and `precision` includes the weights."""
        rotating = [terms[self._sweep_count % period :: period] for terms, period in self._rotations]
        if self._sweep_count in _PROMOTION_SWEEPS:
            candidates = np.concatenate(
                [terms[: len(terms) * (period > 1)] for terms, period in self._rotations]
            )
            self._promoted = candidates[np.argsort(-self._log_scale[candidates])[:_PROMOTED_COUNT]]
        schedule = np.concatenate([self._regular, self._promoted, *rotating])
        self._sweep_count += 1
        remaining = residual.copy()
        state = self._log_scale, self._effects, remaining
        _update_terms(self._terms, schedule, self._block, self._concentration, *state, precision, rng)
        self.fitted += residual - remaining

    def predict_values(self) -> np.ndarray:
        """Return the fitted values of all persons, with or without responses."""
        return _sum_effects(self._terms, self._effects, self._person_count)


def _compute_concentration(term_count: np.ndarray) -> np.ndarray:
    """Return the Dirichlet concentration by block and bin.

    It decreases for large scales as `term_count` increases, so that a block's total variance is bounded.
    """
    variance = np.exp(2 * (MIN_LOG_SCALE + BIN_WIDTH * (np.arange(BIN_COUNT) + 0.5)))
    total_variance = np.outer(term_count[Block.COMPONENT :], variance)
    learned = _DIRICHLET_CONCENTRATION / np.maximum(total_variance / _MAX_PRIOR_VARIANCE, 1)
    return np.vstack([_FIXED_BIN_PROBABILITIES, learned])


@compile_kernel(error_model="numpy")
def _update_terms(
    terms: PackedTerms,
    schedule: np.ndarray,
    block: np.ndarray,
    concentration: np.ndarray,
    log_scale: np.ndarray,
    effects: np.ndarray,
    residual: np.ndarray,
    precision: np.ndarray,
    rng: np.random.Generator,
) -> None:
    # The learned bin probabilities are integrated out, which leaves a Pólya urn for each block.
    urn = concentration.copy()
    for term in range(len(block)):
        _update_bin_count(urn, block[term], log_scale[term], 1)
    for term in schedule:
        _update_bin_count(urn, block[term], log_scale[term], -1)
        levels = slice(terms.start[term], terms.start[term + 1])
        current, power = effects[levels], terms.power[levels]
        information, score = _sum_by_level(terms, term, precision, residual)
        # A categorical term is confounded with the intercept, so the two are drawn together.
        is_joint = terms.code_row[term] >= 0 and terms.multiplier_row[term] < 0
        intercept = effects[0] if is_joint else 0.0
        intercept_precision = np.exp(-2 * log_scale[0]) if is_joint else 1e300
        for level in range(len(current)):
            score[level] = (score[level] + information[level] * (current[level] + intercept)) / power[level]
            information[level] /= power[level]

        # Metropolis steps on the scale with the effects integrated out, alternately global and local.
        accepted = -np.inf
        mean = variance = 0.0
        for step in range(_METROPOLIS_STEPS + 1):
            if step % 2:
                proposal = MIN_LOG_SCALE + BIN_COUNT * BIN_WIDTH * rng.random()
            else:
                proposal = log_scale[term] + (step > 0) * (rng.random() - 0.5) * 5 / np.sqrt(len(current))
            position = (proposal - MIN_LOG_SCALE) / BIN_WIDTH
            if 0 <= position < BIN_COUNT:
                value, proposed_mean, proposed_variance = _integrate_effects(
                    np.exp(2 * proposal), information, score, power, intercept_precision
                )
                value += np.log(max(urn[block[term], int(position)], 1e-300))
                if np.log(rng.random()) < value - accepted:
                    accepted, log_scale[term], mean, variance = (
                        value,
                        proposal,
                        proposed_mean,
                        proposed_variance,
                    )

        _update_bin_count(urn, block[term], log_scale[term], 1)
        drawn_intercept = mean + np.sqrt(variance) * rng.standard_normal()
        prior_precision, change = np.exp(-2 * log_scale[term]), np.empty(len(current))
        for level in range(len(current)):
            variance = 1 / (information[level] + prior_precision)
            drawn = variance * (score[level] - information[level] * drawn_intercept)
            drawn += np.sqrt(variance) * rng.standard_normal()
            change[level] = current[level] + intercept - drawn - drawn_intercept
            current[level] = drawn
        if is_joint:
            effects[0] = drawn_intercept
        _add_effects(terms, term, change, residual)


@compile_kernel()
def _update_bin_count(urn: np.ndarray, block: int, log_scale: float, change: int) -> None:
    if block >= _FIRST_LEARNED_BLOCK:
        urn[block, int((log_scale - MIN_LOG_SCALE) / BIN_WIDTH)] += change


@compile_kernel(error_model="numpy")
def _integrate_effects(
    variance: float, information: np.ndarray, score: np.ndarray, power: np.ndarray, intercept_precision: float
) -> tuple[float, float, float]:
    """Return the log marginal likelihood of a term's `variance`, and the intercept's conditional moments."""
    value, intercept_score = 0.0, 0.0
    for level in range(len(score)):
        factor = 1 / (1 + information[level] * variance)
        value += power[level] * (np.log(factor) + score[level] ** 2 * variance * factor)
        intercept_score += power[level] * score[level] * factor
        intercept_precision += power[level] * information[level] * factor
    mean = intercept_score / intercept_precision
    return (value + intercept_score * mean - np.log(intercept_precision)) / 2, mean, 1 / intercept_precision


@compile_kernel(fastmath={"reassoc", "contract"})
def _sum_by_level(
    terms: PackedTerms, term: int, precision: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of precision·multiplier² and of precision·multiplier·residual, by level of `term`."""
    size = terms.start[term + 1] - terms.start[term]
    information, score = np.zeros(size), np.zeros(size)
    code_row, multiplier_row = terms.code_row[term], terms.multiplier_row[term]
    if code_row < 0:
        information_sum = score_sum = 0.0
        for person in range(len(residual)):
            multiplier = 1.0 if multiplier_row < 0 else terms.multipliers[multiplier_row, person]
            information_sum += precision[person] * multiplier * multiplier
            score_sum += precision[person] * multiplier * residual[person]
        information[0], score[0] = information_sum, score_sum
    else:
        # Separate sums for consecutive persons, to avoid a dependency chain of additions.
        codes, sums = terms.codes[code_row], np.zeros(size * 2 * _BANK_COUNT)
        for person in range(len(residual)):
            multiplier = 1.0 if multiplier_row < 0 else terms.multipliers[multiplier_row, person]
            index = np.uintp(2 * (codes[person] * _BANK_COUNT + person % _BANK_COUNT))
            sums[index] += precision[person] * multiplier * multiplier
            sums[index + np.uintp(1)] += precision[person] * multiplier * residual[person]
        for bank in range(size * _BANK_COUNT):
            information[bank // _BANK_COUNT] += sums[2 * bank]
            score[bank // _BANK_COUNT] += sums[2 * bank + 1]
    return information, score


@compile_kernel()
def _add_effects(terms: PackedTerms, term: int, effects: np.ndarray, total: np.ndarray) -> None:
    code_row, multiplier_row, single = terms.code_row[term], terms.multiplier_row[term], effects[0]
    for person in range(len(total)):
        effect = single if code_row < 0 else effects[terms.codes[code_row, person]]
        total[person] += effect if multiplier_row < 0 else effect * terms.multipliers[multiplier_row, person]


@compile_kernel()
def _sum_effects(terms: PackedTerms, effects: np.ndarray, person_count: int) -> np.ndarray:
    total = np.zeros(person_count)
    for term in range(len(terms.code_row)):
        _add_effects(terms, term, effects[terms.start[term] : terms.start[term + 1]], total)
    return total


@compile_kernel()
def _sum_all_terms(terms: PackedTerms, weight: np.ndarray) -> np.ndarray:
    """Return the sum of weight·multiplier² for each level of each term."""
    sums = np.zeros(terms.start[-1])
    for term in range(len(terms.code_row)):
        by_level = _sum_by_level(terms, term, weight, weight)[0]
        for level in range(len(by_level)):
            sums[terms.start[term] + level] = by_level[level]
    return sums
