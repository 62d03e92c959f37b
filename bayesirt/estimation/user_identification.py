"""Whether the likelihood alone identifies the free variables of a user's graph."""

import numpy as np
from scipy import linalg

from bayesirt.core import LatentVariableModel
from bayesirt.latent import Normal
from bayesirt.parameters import StartingPoint, Values

_FINITE_DIFFERENCE_STEP, _MIN_SINGULAR_VALUE = 1e-4, 1e-6
_STANDARD_ABILITIES = np.linspace(-2, 2, 7)
# The Jacobian is dense. Above this size, only the Hessian at the optimum reveals unidentified coordinates.
_MAX_JACOBIAN_SIZE = 20_000_000


def find_unidentified_variables(model: LatentVariableModel) -> list[str]:
    """Return the free variables that can change without changing the curves or the standardised population.

    These include hyperparameters, and the variables that shift or stretch a scale that nothing fixes.
    """
    graph = model.build_graph(None, StartingPoint(), with_priors=False)
    point = np.concatenate([*graph.start.values()])
    point = point + np.random.default_rng(0).normal(0, 0.1, len(point))
    if len(point) * len(_compute_features(model, graph.evaluate_outputs(point))) > _MAX_JACOBIAN_SIZE:
        return []
    steps = _FINITE_DIFFERENCE_STEP * np.eye(len(point))
    upper, lower = (
        np.array([_compute_features(model, {n: v[k] for n, v in draws.items()}) for k in range(len(point))])
        for draws in map(graph.evaluate_outputs, (point + steps, point - steps))
    )
    jacobian = np.nan_to_num(upper - lower) / (2 * _FINITE_DIFFERENCE_STEP)
    norms = linalg.norm(jacobian, axis=1, keepdims=True)
    jacobian = np.divide(jacobian, norms, out=np.zeros_like(jacobian), where=norms > 1e-8)
    eigenvalues, eigenvectors = linalg.eigh(jacobian @ jacobian.T)
    is_unidentified = linalg.norm(eigenvectors[:, eigenvalues < _MIN_SINGULAR_VALUE**2], axis=1) > 1e-3
    return [name for name, index in model.get_user_graph().slices.items() if is_unidentified[index].any()]


def _compute_features(model: LatentVariableModel, values: Values) -> np.ndarray:
    """Return a vector that determines the likelihood, and is invariant to linear changes of the scale."""
    mean, sd = model.distribution.compute_moments(values, model.model_data.covariates)
    centre, unit = mean.mean(), sd.mean()
    theta = centre + unit * _STANDARD_ABILITIES
    if isinstance(model.distribution, Normal):
        population = [(mean - centre) / unit, sd / unit]
    else:
        # Tables are defined at their nodes.
        theta, _, log_weights = model.compute_node_table(values, model.model_data, model.quadrature)
        population = [np.exp(log_weights).ravel()]
    return np.concatenate([np.exp(model.measurement.compute_log_table(values, theta)).ravel(), *population])
