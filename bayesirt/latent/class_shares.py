"""The shares of latent classes, as a multinomial logistic regression on person predictors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import sparse
from scipy.special import log_softmax, softmax

from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.person_design import CovariatePatterns, PersonDesign
from bayesirt.parameters import (
    PARAMETER_SPECS,
    GraphContext,
    GraphDeclaration,
    Independent,
    ParameterSpec,
    Prior,
    ReportedVariable,
    StartingPoint,
    Tensor,
    Values,
)
from bayesirt.parameters.dirichlet import DirichletLogOdds
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.parameters.sources import ParameterSource

SHARE_SPEC = ParameterSpec(Prior("Beta", alpha=4, beta=4), 0.0, optimizer_bounds=(-40, 40))
#: The key of the log shares, patterns × classes, in the result of `ClassShares.add_variables`.
PATTERN_LOG_SHARES = "pattern.log_shares"


@dataclass(frozen=True, eq=False)
class ClassShares:
    """P(class k) ∝ base_share[k]·exp(predictors · coefficient[k]), with the first class as the reference.

    The variable "share" is the mean of that over the fitted persons. Without `coefficients` it equals
    "base_share", which is then not reported.
    """

    design: PersonDesign
    log_odds: DirichletLogOdds
    #: The coefficients of the standardised predictors, by non-reference class and by predictor.
    coefficients: Independent | None

    @classmethod
    def from_settings(
        cls, design: PersonDesign, class_count: int, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
    ) -> Self:
        labels, coding = pd.Index(np.arange(1, class_count + 1), name="class"), design.predictors
        prior = priors.get("share", SHARE_SPEC.prior)
        settings = dict(prior.settings)
        if (
            prior.distribution != "Beta"
            or "alpha" not in settings
            or settings["alpha"] != settings.get("beta")
        ):
            raise ModelError(
                'The prior for "share" must be like Prior("Beta", alpha=4, beta=4): Dirichlet(4).'
            )
        share = read_class_values("share", fixed, labels)
        if (share <= 0).any() or abs(share.sum() - 1) > 1e-3:
            raise ModelError(f"The shares must be above 0 and sum to 1, unlike {share.tolist()}.")
        log_odds = DirichletLogOdds(
            "share", SHARE_SPEC, prior, np.append(0, np.log(share[1:] / share[0])), labels
        )
        if not coding.columns or class_count == 1:
            return cls(design, log_odds, None)
        terms = pd.Index(
            [f"{term}: class {label}" for label in labels[1:] for term in coding.labels],
            dtype="str",
            name="predictor",
        )
        values = broadcast_to_labels("coefficient", fixed.get("coefficient"), terms, "predictor")
        values *= np.tile(coding.scale, class_count - 1)
        spec = PARAMETER_SPECS["coefficient"]
        return cls(design, log_odds, Independent.from_spec("coefficient", spec, priors, values, terms))

    @property
    def labels(self) -> pd.Index:
        return self.log_odds.labels

    @property
    def parameters(self) -> dict[str, Independent]:
        return {"share": self.log_odds} | ({"coefficient": self.coefficients} if self.coefficients else {})

    @property
    def base_name(self) -> str:
        """The reported variable that has the softmax of `log_odds`."""
        return "base_share" if self.coefficients else "share"

    @property
    def has_free_value(self) -> bool:
        return any(parameter.free_count for parameter in self.parameters.values())

    @property
    def has_fixed_value(self) -> bool:
        """Whether any value is fixed, other than the reference class's log odds."""
        return sum(len(p.fixed_values) - p.free_count for p in self.parameters.values()) > 1

    def describe_variables(self) -> dict[str, ReportedVariable]:
        variables = {"share": ReportedVariable(self.labels, self.has_free_value, (0, 1))}
        if self.coefficients:
            variables["base_share"] = ReportedVariable(self.labels, bool(self.log_odds.free_count), (0, 1))
            variables["coefficient"] = self.coefficients.describe_variable()
        return variables

    def find_patterns(self, data: Responses) -> CovariatePatterns:
        coding = self.design.predictors
        return self.design.find_patterns(
            data,
            coding.columns,
            lambda table: {"share": sparse.csr_array(coding.build_matrix(table))} if coding.columns else {},
        )

    def get_parameter_values(self, values: Values) -> dict[str, np.ndarray]:
        """Return the values of `parameters`, from the reported variables."""
        log_share = np.log(np.maximum(values[self.base_name], 1e-300))
        parameter_values = {"share": log_share - log_share[..., :1]}
        if self.coefficients:
            parameter_values["coefficient"] = values["coefficient"] * self._scale
        return parameter_values

    def convert_coefficients(self, coefficients: np.ndarray) -> dict[str, np.ndarray]:
        """Return the reported variables for classes × (log odds, standardised coefficients...).

        The rows of `coefficients` need no reference class.
        """
        values = {self.base_name: softmax(coefficients[:, 0])}
        if self.coefficients:
            values["coefficient"] = (coefficients[1:, 1:] - coefficients[0, 1:]).ravel() / self._scale
        return values

    def permute_coefficients(self, coefficients: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Return the variable "coefficient" with class ``order[..., k]`` as class k."""
        rows = np.insert(coefficients.reshape(*order.shape[:-1], len(self.labels) - 1, -1), 0, 0.0, axis=-2)
        rows = np.take_along_axis(rows, order[..., None], axis=-2)
        return (rows[..., 1:, :] - rows[..., :1, :]).reshape(coefficients.shape)

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        """Add the inputs other than those of `parameters`."""
        if self.design.predictors.columns:
            matrix = build_predictor_matrix(model_data.covariates)
            weight = np.bincount(model_data.covariates.codes, model_data.weight, len(matrix)) + 1e-300
            declaration.add_inputs("shares", matrix=matrix, weight=weight / weight.sum(), scale=self._scale)

    def add_variables(self, context: GraphContext) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context. Return those reported, and the log shares."""
        log_odds, inputs = self.log_odds.add_variable(context), context.get_inputs("shares")
        log_share = pt.special.log_softmax(log_odds, axis=0)
        if not self.coefficients:
            # A model with one class and predictors still needs a row for each pattern.
            rows = log_share + pt.zeros_like(inputs["weight"])[:, None] if inputs else log_share[None]
            return {"share": pt.exp(log_share), PATTERN_LOG_SHARES: rows}
        coefficients, matrix = self.coefficients.add_variable(context), inputs["matrix"]
        by_class = pt.concatenate([pt.zeros(matrix.shape[1]), coefficients]).reshape((-1, matrix.shape[1]))
        rows = pt.special.log_softmax(log_odds + matrix @ by_class.T, axis=1)
        return {
            "share": inputs["weight"] @ pt.exp(rows),
            "base_share": pt.exp(log_share),
            "coefficient": coefficients / inputs["scale"],
            PATTERN_LOG_SHARES: rows,
        }

    def list_sources(self, start: StartingPoint) -> list[ParameterSource]:
        sources, scale = (
            [ParameterSource.from_parameters(self.base_name, [self.log_odds], start)],
            self._scale,
        )
        if self.coefficients:
            conversions = (lambda x, _: x / scale), (lambda x, _: x * scale)
            sources.append(
                ParameterSource.from_parameters("coefficient", [self.coefficients], start, *conversions)
            )
        return sources

    def compute_log_shares(self, values: Values, covariates: CovariatePatterns) -> np.ndarray:
        """Return patterns × classes."""
        parameter_values, class_count = self.get_parameter_values(values), len(self.labels)
        shift = np.zeros((len(covariates.group), class_count))
        if self.coefficients:
            by_class = parameter_values["coefficient"].reshape(class_count - 1, -1)
            shift[:, 1:] = covariates.designs["share"] @ by_class.T
        return log_softmax(parameter_values["share"] + shift, axis=1)

    def format_equation(self) -> str:
        terms, count = ", ".join(self.design.predictors.labels), len(self.labels)
        equation = f"∝ base_share·exp(coefficient·({terms}))" if self.coefficients else "= share"
        return f"{count} class{'es' * (count > 1)}: P(class) {equation}"

    @property
    def _scale(self) -> np.ndarray:
        return np.tile(np.array(self.design.predictors.scale, float), len(self.labels) - 1)


def build_predictor_matrix(covariates: CovariatePatterns) -> np.ndarray:
    """Return the standardised predictors of the shares as a dense matrix, with a row for each pattern."""
    design = covariates.designs.get("share")
    return np.empty((len(covariates.group), 0)) if design is None else design.toarray()


def read_class_values(name: str, fixed: Mapping[str, Any], labels: pd.Index) -> np.ndarray:
    """Return the values of `name` in `fixed` by class, which must be all numbers or all NaN."""
    values = broadcast_to_labels(name, fixed.get(name), labels, "class")
    if 0 < np.isnan(values).sum() < len(labels):
        raise ModelError(f"`fixed` must give the {name} of all {len(labels)} classes, or of none.")
    return values
