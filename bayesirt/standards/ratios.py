"""Likelihood ratio tests of K classes against K − 1, whose statistic has no χ² distribution."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import integrate, linalg

from bayesirt.aliases import DaskClient
from bayesirt.batch import run_tasks
from bayesirt.core import LatentVariableModel
from bayesirt.diagnostics.groups import GroupData
from bayesirt.diagnostics.replication import draw_replicate
from bayesirt.estimation import find_optimum
from bayesirt.estimation.corrections import compute_pattern_scores
from bayesirt.estimation.multistart.rasch import get_rasch_problem
from bayesirt.estimation.multistart.search import Search, Solution
from bayesirt.estimation.multistart.weighted_scores import WeightedScores
from bayesirt.estimation.objective import OptimizationResult, has_sparse_scores
from bayesirt.estimation.sandwich import factorise_score_covariance
from bayesirt.estimation.sparsity import choose_matrix_format
from bayesirt.parallel import get_core_count
from bayesirt.quadrature import NodeTable

_BATCH_SIZE = 25
# The minimum number of exceedances before stopping, which limits the relative error of p to about 1/2.
_MIN_EXCEEDANCE_COUNT = 5
# Likelihood ratios that differ by less than the optimiser's tolerance are ties.
_TIE_TOLERANCE = 1e-3
# With more parameters, the weights of the VLMR test come from products with the sparse scores.
_MAX_DENSE_SIZE = 300
# Each batch has `_EIGENVALUE_COUNT` probes. The error of the estimated mean is then at most 0.06 SD.
_MAX_EXACT_ROW_COUNT, _EIGENVALUE_COUNT, _PROBE_BATCH_COUNT = 1000, 64, 4


def compute_likelihood_ratio(null: LatentVariableModel, alternative: LatentVariableModel) -> float:
    null_loglik, loglik = (get_rasch_problem(model).solution.loglik for model in (null, alternative))
    return max(2 * (loglik - null_loglik), 0.0)


def compute_design_effect(null: LatentVariableModel, alternative: LatentVariableModel) -> float:
    """Return the factor by which the survey's weights and clusters inflate the likelihood ratio, at least 1.

    This is Rao and Scott's correction, in the one direction in which `alternative` improves on `null`: the
    design effect of the mean of the persons' log-likelihood ratios. It needs no Hessian, which is singular
    where classes coincide.
    """
    model_data = alternative.model_data
    if not model_data.has_survey or compute_likelihood_ratio(null, alternative) < _TIE_TOLERANCE:
        return 1.0
    alternative_loglik, null_loglik = (
        optimum.model.compute_pattern_loglik(optimum.values, optimum.quadrature)[
            optimum.model.model_data.plan.pattern
        ]
        for optimum in (find_optimum(alternative, "ml"), find_optimum(null, "ml"))
    )
    deviation = alternative_loglik - null_loglik
    deviation -= np.average(deviation, weights=model_data.weight)
    return max(
        model_data.compute_total_covariance(deviation[:, None]).item() / (model_data.weight @ deviation**2),
        1.0,
    )


def run_vlmr_test(null: LatentVariableModel, alternative: LatentVariableModel) -> tuple[float, float]:
    """Return the p-values of Vuong, Lo, Mendell and Rubin's test, and of its adjusted form.

    The statistic is referred to a sum of χ²₁, weighted by the eigenvalues of diag(H_K⁻¹, −H_{K−1}⁻¹)·J. J is
    the covariance of both models' total scores, by the survey's design if there is one.
    """
    model_data, optima = alternative.model_data, [find_optimum(model, "ml") for model in (alternative, null)]
    ratio, added_parameter_count = (
        compute_likelihood_ratio(null, alternative),
        len(optima[0].mode.point) - len(optima[1].mode.point),
    )
    if ratio < _TIE_TOLERANCE:
        return 1.0, 1.0
    is_large = len(optima[0].mode.point) > _MAX_DENSE_SIZE and all(
        has_sparse_scores(optimum.model, optimum.quadrature) for optimum in optima
    )
    weights = _estimate_vlmr_weights(optima) if is_large else _compute_vlmr_weights(optima)
    adjusted = ratio / (1 + 1 / (added_parameter_count * math.log(model_data.weight.sum())))
    return compute_weighted_chi2_tail(ratio, weights), compute_weighted_chi2_tail(adjusted, weights)


def _compute_vlmr_weights(optima: list[OptimizationResult]) -> np.ndarray:
    model_data = optima[0].model.model_data
    # In these coordinates each model's information is the identity.
    score_blocks = [
        compute_pattern_scores(optimum, optimum.mode.normal)[optimum.model.model_data.plan.pattern]
        for optimum in optima
    ]
    scores, signs = np.hstack(score_blocks), np.repeat([1, -1], [block.shape[1] for block in score_blocks])
    score_covariance = (
        model_data.compute_total_covariance(scores)
        if model_data.has_survey
        else (scores.T * model_data.weight) @ scores
    )
    return linalg.eigvals(signs[:, None] * score_covariance).real


def _estimate_vlmr_weights(optima: list[OptimizationResult]) -> np.ndarray:
    """Return the eigenvalues of the equivalent matrix with a row for each pattern or survey replicate.

    With more than `_MAX_EXACT_ROW_COUNT` rows, only the largest are computed. The many others have a nearly
    normal sum, so they are replaced by two values that give it the mean and variance from random probes.
    """
    factors = [[*map(choose_matrix_format, factorise_score_covariance(x, x.mode.point))] for x in optima]

    def multiply_rows(vectors: np.ndarray) -> np.ndarray:
        alternative, null = (
            optimum.mode.normal.multiply_covariance(vectors @ left) @ right.T
            for optimum, (left, right) in zip(optima, factors, strict=True)
        )
        return alternative - null

    if (row_count := factors[0][0].shape[0]) <= _MAX_EXACT_ROW_COUNT:
        return linalg.eigvals(multiply_rows(np.eye(row_count))).real
    rng = np.random.default_rng(0)
    products = multiply_rows(multiply_rows(rng.standard_normal((_EIGENVALUE_COUNT, row_count))))
    basis = linalg.qr(products.T, mode="economic")[0].T
    products = multiply_rows(basis)
    largest = linalg.eigvals(products @ basis.T).real
    total, square_total = 0.0, np.vdot(multiply_rows(products), basis) - largest @ largest
    for _ in range(_PROBE_BATCH_COUNT):
        probes = rng.choice([-1.0, 1.0], basis.shape) / math.sqrt(_PROBE_BATCH_COUNT * len(basis))
        probes -= probes @ basis.T @ basis
        total += np.vdot(products := multiply_rows(probes), probes)
        square_total += np.vdot(multiply_rows(products), probes)
    count = len(optima[0].mode.point)
    mean, mean_square = total / (2 * count), square_total / (2 * count)
    deviation = math.sqrt(max(mean_square - mean**2, 0))
    return np.append(largest, np.repeat([mean - deviation, mean + deviation], count))


def compute_weighted_chi2_tail(x: float, weights: np.ndarray) -> float:
    """Return P(Σ weight·χ²₁ > x) for x > 0, within 1e-8, by Imhof's integral. Weights may be negative."""

    def evaluate_integrand(u: float, trig_function: Callable[[float], float], shift: float = 0.0) -> float:
        angle, amplitude = np.arctan(weights * u).sum() / 2, np.exp(-np.log1p((weights * u) ** 2).sum() / 4)
        return trig_function(angle - shift * u) * amplitude / u

    # Beyond the first period, QUADPACK's Fourier rule integrates the oscillation.
    split_point = min(4 * np.pi / x, 1 / np.abs(weights).max(initial=1e-9))
    options = {"wvar": x / 2, "epsabs": 1e-9, "full_output": True}
    total = integrate.quad(evaluate_integrand, 0, split_point, (np.sin, x / 2))[0]
    total += integrate.quad(evaluate_integrand, split_point, np.inf, (np.sin,), weight="cos", **options)[0]
    total -= integrate.quad(evaluate_integrand, split_point, np.inf, (np.cos,), weight="sin", **options)[0]
    return float(np.clip(0.5 + total / np.pi, 0, 1))


class BootstrapResult(NamedTuple):
    p: float
    replicate_count: int


@dataclass(frozen=True, eq=False)
class NullModel:
    """The model with fewer classes, as the arrays that a replicate needs."""

    group: GroupData
    tables: NodeTable
    scores: WeightedScores
    search: Search
    solution: Solution

    @classmethod
    def from_model(cls, model: LatentVariableModel) -> Self:
        optimum, model_data, problem = find_optimum(model, "ml"), model.model_data, get_rasch_problem(model)
        tables = model.compute_node_table(optimum.values, model_data, optimum.quadrature)
        return cls(
            GroupData.from_model_data(model_data), tables, problem.scores, problem.search, problem.solution
        )

    def draw_likelihood_ratio(self, rng: np.random.Generator) -> float:
        """Return the likelihood ratio of a replicate with the same missing cells, fitted from `solution`."""
        scores = draw_replicate(self.group, self.tables, rng).cells.score
        search = self.search.with_statistics(self.scores.compute_statistics(scores))
        null = search.refine_solution(self.solution)
        return max(2 * (search.add_class(null).loglik - null.loglik), 0.0)

    def find_exceedances(
        self, observed: float, seed: int, replicate_numbers: range, stop_count: int
    ) -> list[int]:
        """Return the first `stop_count` of `replicate_numbers` with a likelihood ratio ≥ `observed`."""
        exceedances: list[int] = []
        for number in replicate_numbers:
            if (
                len(exceedances) < stop_count
                and self.draw_likelihood_ratio(np.random.default_rng([seed, number]))
                >= observed - _TIE_TOLERANCE
            ):
                exceedances.append(number)
        return exceedances


def run_bootstrap_test(
    null: LatentVariableModel,
    alternative: LatentVariableModel,
    max_replicates: int,
    alpha: float,
    seed: int,
    executor: Executor | DaskClient | None,
    progressbar: bool,
) -> BootstrapResult:
    """Run Besag and Clifford's sequential test, which is valid at any level.

    It stops at the h-th replicate that reaches the observed ratio, and p is then h over the number run. h is
    large enough for that to exceed `alpha`. Replicates are counted in index order for any `executor`.
    """
    stop_count = max(int(alpha * max_replicates) + 1, _MIN_EXCEEDANCE_COUNT)
    # Replicates have the sampling weights but no clusters, so they include only Kish's design effect.
    weight = alternative.model_data.weight
    cluster_effect = max(compute_design_effect(null, alternative) * weight.sum() / (weight @ weight), 1.0)
    task = partial(
        NullModel.from_model(null).find_exceedances,
        compute_likelihood_ratio(null, alternative) / cluster_effect,
        seed,
    )
    batch_starts = range(1, max_replicates + 1, _BATCH_SIZE)
    tasks = {
        k: partial(task, range(start, min(start + _BATCH_SIZE, max_replicates + 1)), stop_count)
        for k, start in enumerate(batch_starts)
    }
    exceedances: list[int] = []
    pending_batches, next_batch = {}, 0
    description = f"Bootstrapping {len(alternative.distribution.class_labels)} classes"
    with closing(run_tasks(tasks, executor, get_core_count(), description, progressbar)) as outcomes:
        for batch, outcome in outcomes:
            if outcome.error is not None:
                raise outcome.error
            pending_batches[batch] = outcome.value
            while next_batch in pending_batches:
                exceedances, next_batch = exceedances + pending_batches.pop(next_batch), next_batch + 1
            if len(exceedances) >= stop_count:
                return BootstrapResult(stop_count / exceedances[stop_count - 1], exceedances[stop_count - 1])
    return BootstrapResult((len(exceedances) + 1) / (max_replicates + 1), max_replicates)
