"""The log-likelihood of located classes from its sufficient statistics, and Newton's method on it.

In a class at θ, a person with the weighted score r = Σ slope·score has the log-likelihood
r·θ − Σ log Z_i(θ) over their items, plus the log odds of their scores, which are the same in all classes.

A point has the free item parameters, then a row for each class: its location, and the coefficients of its
log odds. There is no reference class and no centring, so the Hessian is singular and needs damping.
Its entries between items are never stored, so a step costs time in proportion to the responses.
"""

from typing import NamedTuple

import numpy as np

from bayesirt._backend import compile_callee, compile_helper, compile_kernel

_MIN_DAMPING, _MAX_STEP_LENGTH, _MAX_ITERATIONS = 1e-7, 2.0, 600
# Conjugate gradients stop at this ratio of the squared norms of the residual and the gradient.
_RESIDUAL_TOLERANCE, _MAX_PRODUCT_COUNT = 1e-6, 100
# Reassociation lets the compiler vectorise the sums.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


class SufficientStatistics(NamedTuple):
    """Booklet b has the items ``item[item_start[b]:item_start[b + 1]]``, and cells from ``cell_start[b]``.

    A cell has the persons, of total `weight`, with one weighted `score` and one covariate `pattern`, which is
    a row of `design`. The first column of `design` is 1. `counts` has the weight of each item's scores.
    """

    item_start: np.ndarray
    item: np.ndarray
    cell_start: np.ndarray
    score: np.ndarray
    pattern: np.ndarray
    weight: np.ndarray
    design: np.ndarray
    counts: np.ndarray


class LinearItems(NamedTuple):
    """At θ = 0, the log odds of item i's scores are ``offset[i]`` plus Σ parameter·`effect`.

    The item's parameters have the indices from ``parameter_start[i]`` up to ``parameter_start[i + 1]``.
    """

    slope: np.ndarray
    offset: np.ndarray
    parameter_start: np.ndarray
    effect: np.ndarray


class Derivatives(NamedTuple):
    """The `gradient`, and the negative Hessian as an arrowhead matrix plus a term between the items.

    The arrowhead matrix has each item's block and the classes' rows. Its row j is
    ``arrowhead[row_start[j]:row_start[j + 1]]``, which ends at the diagonal. The other term is the sum of
    E·`size_precision`[b]·Eᵀ over the booklets b, where E has the rows of `expected` for the booklet's items.
    """

    gradient: np.ndarray
    row_start: np.ndarray
    arrowhead: np.ndarray
    #: The expected `effect` of each item parameter in each class.
    expected: np.ndarray
    #: By booklet, minus the posterior covariance of the classes' sizes.
    size_precision: np.ndarray


@compile_kernel(**_OPTIONS)
def run_levenberg_marquardt(
    statistics: SufficientStatistics, items: LinearItems, point: np.ndarray, tolerance: float
) -> tuple[float, tuple]:
    """Move `point`, in place, to the nearest optimum. Return the log-likelihood and its `Derivatives`."""
    size, damping = len(point), 1.0
    derivatives = _allocate_derivatives(statistics, items, size)
    trial_derivatives = _allocate_derivatives(statistics, items, size)
    step, trial, cholesky_factor = np.empty(size), np.empty(size), np.empty(len(derivatives.arrowhead))
    value = _evaluate_loglik(statistics, items, point, derivatives)
    for _ in range(_MAX_ITERATIONS):
        if not (
            _factorize_arrowhead(derivatives.row_start, derivatives.arrowhead, damping, cholesky_factor)
            and _run_conjugate_gradients(statistics, items, derivatives, cholesky_factor, step)
        ):
            damping *= 4
            continue
        newton_decrement, step_length = 0.0, _MAX_STEP_LENGTH
        for j in range(size):
            newton_decrement += derivatives.gradient[j] * step[j]
            step_length = max(step_length, abs(step[j]))
        if newton_decrement * (1 + damping) < tolerance:
            break
        for j in range(size):
            trial[j] = point[j] + step[j] * _MAX_STEP_LENGTH / step_length
        trial_value = _evaluate_loglik(statistics, items, trial, trial_derivatives)
        if trial_value > value:
            value, damping = trial_value, max(damping / 4, _MIN_DAMPING)
            derivatives, trial_derivatives = trial_derivatives, derivatives
            for j in range(size):
                point[j] = trial[j]
        else:
            damping = max(8 * damping, newton_decrement / step_length**2 / 8)
    # numba crashes if Ctrl-C is pending while it returns a named tuple to Python.
    return value, derivatives[:]


@compile_callee(**_OPTIONS)
def _allocate_derivatives(statistics: SufficientStatistics, items: LinearItems, size: int) -> Derivatives:
    free_count, row_start = len(items.effect), np.zeros(size + 1, np.int64)
    class_count = (size - free_count) // (statistics.design.shape[1] + 1)
    for i in range(len(items.slope)):
        for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
            row_start[j + 1] = row_start[j] + j + 1 - items.parameter_start[i]
    for j in range(free_count, size):
        row_start[j + 1] = row_start[j] + j + 1
    booklet_count = len(statistics.cell_start) - 1 if free_count else 0
    return Derivatives(
        np.empty(size),
        row_start,
        np.empty(row_start[size]),
        np.empty((free_count, class_count)),
        np.empty((booklet_count, class_count, class_count)),
    )


@compile_helper(**_OPTIONS)
def _factorize_arrowhead(
    row_start: np.ndarray, matrix: np.ndarray, damping: float, factor: np.ndarray
) -> bool:
    """Write the Cholesky `factor` of `matrix` plus `damping`·I. Return False unless positive definite."""
    for j in range(len(row_start) - 1):
        for entry in range(row_start[j], row_start[j + 1]):
            k = j + 1 + entry - row_start[j + 1]
            diagonal, residual = row_start[k + 1] - 1, matrix[entry]
            count = min(entry - row_start[j], diagonal - row_start[k])
            for c in range(count):
                residual -= factor[np.uintp(entry - count + c)] * factor[np.uintp(diagonal - count + c)]
            if k < j:
                factor[entry] = residual / factor[diagonal]
            elif residual + damping > 0:
                factor[entry] = np.sqrt(residual + damping)
            else:
                return False
    return True


@compile_helper(**_OPTIONS)
def _solve_arrowhead(
    row_start: np.ndarray, factor: np.ndarray, right_side: np.ndarray, result: np.ndarray
) -> float:
    """Write the `result` for the Cholesky `factor`, and return its product with `right_side`."""
    product = 0.0
    for j in range(len(result)):
        count, residual = row_start[j + 1] - row_start[j] - 1, right_side[j]
        for c in range(count):
            residual -= factor[np.uintp(row_start[j] + c)] * result[np.uintp(j - count + c)]
        result[j] = residual / factor[row_start[j] + count]
        product += result[j] ** 2
    for j in range(len(result) - 1, -1, -1):
        count = row_start[j + 1] - row_start[j] - 1
        result[j] = value = result[j] / factor[row_start[j] + count]
        for c in range(count):
            result[np.uintp(j - count + c)] -= factor[np.uintp(row_start[j] + c)] * value
    return product


@compile_callee(**_OPTIONS)
def _run_conjugate_gradients(
    statistics: SufficientStatistics,
    items: LinearItems,
    derivatives: Derivatives,
    factor: np.ndarray,
    step: np.ndarray,
) -> bool:
    """Write the Newton `step`, preconditioned by the `factor` of the damped arrowhead matrix.

    Return False at a direction of negative curvature.
    """
    size, row_start = len(step), derivatives.row_start
    if not len(items.effect):
        _solve_arrowhead(row_start, factor, derivatives.gradient, step)
        return True
    residual, preconditioned, product = np.empty(size), np.empty(size), np.empty(size)
    # The product of the arrowhead matrix with `direction` follows from the residuals.
    direction, arrowhead_product = np.zeros(size), np.zeros(size)
    for j in range(size):
        step[j], residual[j] = 0.0, derivatives.gradient[j]
    initial_norm = previous_norm = norm = _solve_arrowhead(row_start, factor, residual, preconditioned)
    for _ in range(_MAX_PRODUCT_COUNT):
        if norm <= _RESIDUAL_TOLERANCE * initial_norm:
            break
        for j in range(size):
            direction[j] = preconditioned[j] + norm / previous_norm * direction[j]
            product[j] = arrowhead_product[j] = residual[j] + norm / previous_norm * arrowhead_product[j]
        _add_between_item_product(statistics, items, derivatives, direction, product)
        curvature = 0.0
        for j in range(size):
            curvature += direction[j] * product[j]
        if curvature <= 0:
            return False
        for j in range(size):
            step[j] += norm / curvature * direction[j]
            residual[j] -= norm / curvature * product[j]
        previous_norm, norm = norm, _solve_arrowhead(row_start, factor, residual, preconditioned)
    return True


@compile_callee(**_OPTIONS)
def _add_between_item_product(
    statistics: SufficientStatistics,
    items: LinearItems,
    derivatives: Derivatives,
    vector: np.ndarray,
    result: np.ndarray,
) -> None:
    """Add the product of the negative Hessian's term between the items with `vector` to `result`."""
    expected, size_precision = derivatives.expected, derivatives.size_precision
    item_count, class_count = len(items.slope), expected.shape[1]
    item_inputs, item_outputs = np.zeros((class_count, item_count)), np.zeros((class_count, item_count))
    booklet_inputs = np.empty(class_count)
    for i in range(item_count):
        for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
            for g in range(class_count):
                item_inputs[g, i] += expected[j, g] * vector[j]
    for b in range(len(size_precision)):
        booklet = statistics.item[statistics.item_start[b] : statistics.item_start[b + 1]]
        for g in range(class_count):
            total = 0.0
            for i in booklet:
                total += item_inputs[g, np.uintp(i)]
            booklet_inputs[g] = total
        for g in range(class_count):
            total = 0.0
            for h in range(class_count):
                total += size_precision[b, g, h] * booklet_inputs[h]
            for i in booklet:
                item_outputs[g, np.uintp(i)] += total
    for i in range(item_count):
        for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
            for g in range(class_count):
                result[j] += expected[j, g] * item_outputs[g, i]


@compile_helper(**_OPTIONS)
def _apply_softmax(terms: np.ndarray) -> float:
    """Replace `terms` by their softmax, and return their log-sum-exp."""
    maximum, total = terms[0], 0.0
    for k in range(1, len(terms)):
        maximum = max(maximum, terms[k])
    for k in range(len(terms)):
        terms[k] = np.exp(terms[k] - maximum)
        total += terms[k]
    for k in range(len(terms)):
        terms[k] /= total
    return maximum + np.log(total)


@compile_helper(**_OPTIONS)
def _add_logsumexp_derivatives(
    weight: float, share: np.ndarray, derivatives: np.ndarray, gradient: np.ndarray, precision: np.ndarray
) -> None:
    """Add the derivatives of weight·log Σ exp(a_g), where a_g is linear in the parameters of class g.

    `derivatives` has those of each a_g, and is overwritten.
    """
    width = len(derivatives) // len(share)
    for g in range(len(share)):
        for j in range(np.uintp(g * width), np.uintp((g + 1) * width)):
            for k in range(np.uintp(g * width), np.uintp((g + 1) * width)):
                precision[j, k] -= weight * share[g] * derivatives[j] * derivatives[k]
        for j in range(np.uintp(g * width), np.uintp((g + 1) * width)):
            derivatives[j] *= share[g]
    for j in range(len(derivatives)):
        term = weight * derivatives[j]
        gradient[j] += term
        for k in range(len(derivatives)):
            precision[j, k] += term * derivatives[k]


@compile_callee(**_OPTIONS)
def _evaluate_loglik(
    statistics: SufficientStatistics, items: LinearItems, point: np.ndarray, result: Derivatives
) -> float:
    """Return the log-likelihood, and write its derivatives to `result`."""
    gradient, row_start, arrowhead, expected, size_precision = result
    (item_count, score_count), free_count, width = (
        items.offset.shape,
        len(items.effect),
        statistics.design.shape[1] + 1,
    )
    size = len(point) - free_count
    class_count, value = size // width, 0.0
    gradient[:] = 0.0
    arrowhead[:] = 0.0
    expected[:] = 0.0

    # By item and class: each score's probability, and log Z with its two derivatives.
    probability, moments = (
        np.empty((item_count, class_count, score_count)),
        np.empty((item_count, class_count, 3)),
    )
    log_odds = np.empty(score_count)
    for i in range(item_count):
        for s in range(score_count):
            log_odds[s] = items.offset[i, s]
            for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
                log_odds[s] += point[j] * items.effect[j, s]
                gradient[j] += statistics.counts[i, s] * items.effect[j, s]
            value += statistics.counts[i, s] * log_odds[s]
        for g in range(class_count):
            for s in range(score_count):
                probability[i, g, s] = log_odds[s] + items.slope[i] * s * point[free_count + g * width]
            moments[i, g, 0], mean, second_moment = _apply_softmax(probability[i, g]), 0.0, 0.0
            for s in range(score_count):
                mean += probability[i, g, s] * items.slope[i] * s
                second_moment += probability[i, g, s] * (items.slope[i] * s) ** 2
                for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
                    expected[j, g] += probability[i, g, s] * items.effect[j, s]
            moments[i, g, 1], moments[i, g, 2] = mean, second_moment - mean**2

    class_gradient, class_precision = np.zeros(size), np.zeros((size, size))
    booklet_gradient, booklet_precision = np.empty(size), np.empty((size, size))
    share, derivatives, booklet_moments = np.empty(class_count), np.empty(size), np.empty((class_count, 3))
    respondent_count, pattern_weight = np.zeros((item_count, class_count)), np.zeros(len(statistics.design))
    # By item, the derivatives of `respondent_count` in the classes' parameters.
    count_derivatives = np.zeros((item_count if free_count else 0, class_count, size))
    for b in range(len(statistics.cell_start) - 1):
        booklet = statistics.item[statistics.item_start[b] : statistics.item_start[b + 1]]
        for g in range(class_count):
            log_sum = mean = variance = 0.0
            for i in booklet:
                log_sum += moments[np.uintp(i), g, 0]
                mean += moments[np.uintp(i), g, 1]
                variance += moments[np.uintp(i), g, 2]
            booklet_moments[g, 0], booklet_moments[g, 1], booklet_moments[g, 2] = log_sum, mean, variance
        booklet_gradient[:] = 0.0
        booklet_precision[:] = 0.0
        for cell in range(statistics.cell_start[b], statistics.cell_start[b + 1]):
            score, pattern, weight = statistics.score[cell], statistics.pattern[cell], statistics.weight[cell]
            _compute_class_log_odds(statistics.design[pattern], point[free_count:], share, derivatives)
            for g in range(class_count):
                share[g] += score * point[free_count + g * width] - booklet_moments[g, 0]
                derivatives[g * width] = score - booklet_moments[g, 1]
            value += weight * _apply_softmax(share)
            _add_logsumexp_derivatives(weight, share, derivatives, booklet_gradient, booklet_precision)
            pattern_weight[pattern] += weight
        for j in range(size):
            class_gradient[j] += booklet_gradient[j]
            for k in range(j + 1):
                class_precision[j, k] += booklet_precision[j, k]
        # The first derivative in a class's log-odds intercept is its expected size, and the second
        # derivatives are the derivatives of that size.
        for g in range(class_count):
            class_precision[g * width, g * width] += booklet_gradient[g * width + 1] * booklet_moments[g, 2]
        for g in range(class_count if free_count else 0):
            for h in range(class_count):
                size_precision[b, g, h] = booklet_precision[g * width + 1, h * width + 1]
            for i in booklet:
                respondent_count[np.uintp(i), g] += booklet_gradient[g * width + 1]
                for k in range(size):
                    count_derivatives[np.uintp(i), g, k] -= booklet_precision[g * width + 1, k]

    for pattern in range(len(statistics.design)):
        _compute_class_log_odds(statistics.design[pattern], point[free_count:], share, derivatives)
        value -= pattern_weight[pattern] * _apply_softmax(share)
        _add_logsumexp_derivatives(
            -pattern_weight[pattern], share, derivatives, class_gradient, class_precision
        )

    class_rows, deviation = row_start[free_count:], np.empty(score_count)
    for i in range(item_count):
        for j in range(items.parameter_start[i], items.parameter_start[i + 1]):
            deviation[:] = 0.0
            for g in range(class_count):
                gradient[j] -= respondent_count[i, g] * expected[j, g]
                covariance = 0.0
                for s in range(score_count):
                    term = (
                        respondent_count[i, g] * probability[i, g, s] * (items.effect[j, s] - expected[j, g])
                    )
                    deviation[s] += term
                    covariance += term * s
                arrowhead[class_rows[g * width] + j] += covariance * items.slope[i]
                for k in range(size):
                    arrowhead[class_rows[k] + j] += expected[j, g] * count_derivatives[i, g, k]
            for k in range(items.parameter_start[i], j + 1):
                covariance = 0.0
                for s in range(score_count):
                    covariance += deviation[s] * items.effect[k, s]
                arrowhead[row_start[j + 1] - 1 - j + k] = covariance
    for j in range(size):
        gradient[free_count + j] = class_gradient[j]
        for k in range(j + 1):
            arrowhead[class_rows[j] + free_count + k] = class_precision[j, k]
    return value


@compile_helper(**_OPTIONS)
def _compute_class_log_odds(
    row: np.ndarray, classes: np.ndarray, result: np.ndarray, derivatives: np.ndarray
) -> None:
    """Write each class's log odds for one design `row`, and their derivatives in its parameters."""
    width = len(row) + 1
    for g in range(len(result)):
        result[g], derivatives[g * width] = 0.0, 0.0
        for c in range(len(row)):
            result[g] += row[c] * classes[g * width + c + 1]
            derivatives[g * width + c + 1] = row[c]
