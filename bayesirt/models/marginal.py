"""Responses as a term of a PyMC model, with the persons integrated out."""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorLike

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels
from bayesirt.latent import PersonDesign
from bayesirt.latent.model_data import build_plan, validate_responses
from bayesirt.parameters import Tensor
from bayesirt.quadrature.base import build_node_sum

_TAG = "bayesirt_responses"


class MarginalTerm(NamedTuple):
    """A `marginal_likelihood` of a PyMC model, with the kernel's present table and normalised weights."""

    variable: Tensor
    data: Responses
    design: PersonDesign
    nodes: np.ndarray | None
    log_table: Tensor
    log_weights: Tensor


def marginal_likelihood(
    name: str,
    data: Responses,
    *,
    log_weights: TensorLike,
    logit: TensorLike | None = None,
    log_table: TensorLike | None = None,
    groups: ColumnSelector | None = None,
    nodes: ArrayLike | None = None,
) -> Tensor:
    """Add the marginal likelihood of the responses to the `pm.Model` in context, by quadrature over ability.

    You supply the item curves and the density of ability at nodes of your choice, so both can have any form.

    Parameters
    ----------
    name : str
        The name of the `pm.Potential` that is added.
    data : Responses
        The potential ignores sampling weights. `CustomModel` uses them.
    log_weights : tensor, (nodes,) or (groups, nodes)
        The log density of ability at the nodes, up to a constant: each row is rescaled to sum to one.
    logit : tensor, (items, nodes)
        The logit of a correct response. For items scored 0 or 1.
    log_table : tensor, (scores, items, nodes)
        Instead of `logit`, the log-probability of each score from 0 to the highest in the test.
    groups : name, list of names or glob, optional
        Person columns. The rows of `log_weights` follow the labels of ``data.grouping(groups)``.
    nodes : array, (nodes,), optional
        The abilities at the quadrature nodes. `CustomModel` requires them, equally spaced and increasing.

    Returns
    -------
    TensorVariable
        The log-likelihood, summed over the persons. It has a gradient, but no second derivative.

    See Also
    --------
    ItemResponses : An observed variable that chooses its own nodes.
    CustomModel : Fit and analyse such a model.

    References
    ----------
    Bock, R. D., & Aitkin, M. (1981). Marginal maximum likelihood estimation of item parameters: Application
    of an EM algorithm. *Psychometrika*, 46, 443-459.

    Examples
    --------
    The Rasch model with a standard normal ability:

    >>> import numpy as np
    >>> import pymc as pm
    >>> data, nodes = birt.datasets.load("lsat"), np.linspace(-6, 6, 48)
    >>> with pm.Model(coords={"item": data.item_ids}) as pymc_model:
    ...     logit = nodes + pm.Normal("easiness", 0, 3, dims="item")[:, None]
    ...     loglik = birt.marginal_likelihood("responses", data, logit=logit, log_weights=-(nodes**2) / 2)
    >>> pymc_model.potentials
    [responses]
    """
    validate_responses(data)
    if (logit is None) == (log_table is None):
        raise ModelError("Give either `logit` or `log_table`.")
    codes, labels = (np.zeros(data.n_persons, int), [None]) if groups is None else data.grouping(groups)
    if logit is not None:
        if data.max_score.max() > 1:
            raise ModelError(
                f"Items {format_labels(data.item_ids[data.max_score > 1])} give partial credit: use "
                "`log_table`."
            )
        log_table = pt.stack([-pt.softplus(logit), -pt.softplus(-pt.as_tensor(logit))])
    log_table, log_weights = pt.as_tensor(log_table), pt.atleast_2d(log_weights)  # type: ignore[arg-type]
    shapes = [
        tuple(shape.tolist()) for shape in pm.draw([log_table.shape, log_weights.shape], mode="FAST_COMPILE")
    ]
    node_count = shapes[1][-1]
    expected_shapes = [(int(data.max_score.max()) + 1, data.n_items, node_count), (len(labels), node_count)]
    if shapes != expected_shapes:
        raise ModelError(
            f"The table needs the shape (scores, items, nodes) = {expected_shapes[0]} and the weights "
            f"(groups, nodes) = {expected_shapes[1]}, not {shapes[0]} and {shapes[1]}."
        )
    # The kernel checks no bounds, and `pm.set_data` could change the shapes.
    log_table, log_weights = (
        pt.specify_shape(log_table, expected_shapes[0]),
        pt.specify_shape(log_weights, expected_shapes[1]),
    )
    plan = [
        pytensor.shared(array, f"{name}.plan.{key}") for key, array in build_plan(data, codes).arrays.items()
    ]
    if nodes is not None and np.shape(nodes := np.array(nodes, float)) != (node_count,):
        raise ModelError(f"`nodes` of {name!r} must have the shape {(node_count,)}, not {np.shape(nodes)}.")
    loglik = build_node_sum(
        log_table.reshape((-1, node_count)),  # type: ignore[union-attr]
        pt.special.log_softmax(log_weights, axis=1),
        plan,
    )
    # PyTensor copies the tag whenever PyMC clones the model.
    setattr(loglik.owner.tag, _TAG, (data, PersonDesign.from_responses(data, groups, None), nodes))
    return pm.Potential(name, loglik)


def find_marginal_terms(pymc_model: pm.Model) -> list[MarginalTerm]:
    """Return the potentials that `marginal_likelihood` added."""
    nodes = {potential: potential.owner for potential in pymc_model.potentials if potential.owner}
    return [
        MarginalTerm(potential, *getattr(node.tag, _TAG), *node.inputs[:2])
        for potential, node in nodes.items()
        if hasattr(node.tag, _TAG)
    ]
