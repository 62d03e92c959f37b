"""The choice of an estimator for a model."""

from bayesirt.core import LatentVariableModel, SpecifiedModel
from bayesirt.estimation.joint import Joint
from bayesirt.estimation.laplace import FormulaLaplace, Laplace
from bayesirt.estimation.multistart import MultiStart, RaschMultiStart
from bayesirt.estimation.node_placement import NodePlacement
from bayesirt.estimation.objective import Estimator, ObjectiveType, OptimizationResult
from bayesirt.estimation.site_iteration import SiteIteration
from bayesirt.estimation.user_graph import UserGraphEstimator
from bayesirt.quadrature import Quadrature
from bayesirt.validation import check_parameter_limit

#: The first that supports a model is used.
ESTIMATORS: tuple[Estimator, ...] = (
    UserGraphEstimator(),
    Laplace(),
    RaschMultiStart(),
    MultiStart(),
    NodePlacement(),
    FormulaLaplace(),
    SiteIteration(),
    Joint(),
)


def select_estimator(model: LatentVariableModel) -> Estimator:
    return next(estimator for estimator in ESTIMATORS if estimator.supports_model(model))


def check_parameter_count(model: LatentVariableModel) -> None:
    check_parameter_limit(model.parameter_count, select_estimator(model).find_dense_reason(model))


def find_optimum(
    model: LatentVariableModel, objective_type: ObjectiveType, quadrature: Quadrature | None = None
) -> OptimizationResult:
    """Return the optimum and its Hessian, under `quadrature` or else under a rule that is accurate there."""
    if quadrature is not None:
        model = model.replace_parts(quadrature=quadrature, is_quadrature_fixed=True)
    return select_estimator(model).find_optimum(model, objective_type)


def find_posterior_mode(model: SpecifiedModel) -> OptimizationResult:
    """Return the MAP estimate, which defines the quadrature rule and the coordinates of `Model.pymc`."""

    def run_optimizer() -> OptimizationResult:
        check_parameter_count(model)
        model.check_data()
        estimator = select_estimator(model)
        # The sites of the joint mode define the sampler's coordinates.
        return (SiteIteration() if isinstance(estimator, FormulaLaplace) else estimator).find_optimum(
            model, "map"
        )

    return model.get_cached_value(find_posterior_mode, run_optimizer)
