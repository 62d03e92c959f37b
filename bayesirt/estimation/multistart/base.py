"""The base class of the estimators of mixtures."""

from abc import abstractmethod
from functools import partial

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.objective import (
    Estimator,
    Objective,
    ObjectiveType,
    OptimizationResult,
    has_sparse_scores,
)
from bayesirt.inference import SamplerOptions
from bayesirt.parameters import StartingPoint, Values


class MixtureEstimator(Estimator):
    """The ML optimum is cached on the model, as the criteria and the likelihood ratio tests reuse it."""

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        optimize = partial(self._optimize_starts, model, objective_type)
        return model.get_cached_value(MixtureEstimator, optimize) if objective_type == "ml" else optimize()

    def find_dense_reason(self, model: LatentVariableModel) -> str:
        return "" if has_sparse_scores(model, model.quadrature) else "classes and this many categories"

    def get_sampler_options(self, model: LatentVariableModel) -> SamplerOptions:
        return SamplerOptions(tune=400, target_accept=0.9)

    @abstractmethod
    def _optimize_starts(
        self, model: LatentVariableModel, objective_type: ObjectiveType
    ) -> OptimizationResult:
        """Return the best optimum from several starts, which do not depend on the fit's seed."""


def create_objective(model: LatentVariableModel, objective_type: ObjectiveType, start: Values) -> Objective:
    return Objective(
        model,
        objective_type,
        model.quadrature,
        StartingPoint(start),
        uses_boundary=False,
        has_robust_errors=True,
    )
