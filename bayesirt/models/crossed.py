"""The crossed model of pupils, schools and items."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.design_matrix import PredictorCoding
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation import find_optimum
from bayesirt.families import family_named
from bayesirt.labels import convert_to_list, match_names
from bayesirt.latent import Normal, PersonDesign
from bayesirt.latent.model_data import validate_responses
from bayesirt.latent.person_design import ALL_PERSONS
from bayesirt.measurement import ItemCurves, MeasurementModel
from bayesirt.measurement.fixed_values import read_fixed_item_values
from bayesirt.models import crossed_checks
from bayesirt.models.base import Model
from bayesirt.parameters import (
    PARAMETER_SPECS,
    Effects,
    FixedEffect,
    Independent,
    ParameterSpec,
    Prior,
    RandomEffect,
)
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.quadrature import Grid
from bayesirt.quadrature.interpolated_grid import build_initial_grid

_SPECS = {
    "grand_intercept": PARAMETER_SPECS["intercept"],
    "coefficient": replace(PARAMETER_SPECS["coefficient"], prior=Prior("Normal", mu=0, sigma=2)),
    "sd_pupil": PARAMETER_SPECS["sd"],
    "sd_school": ParameterSpec(Prior("HalfNormal", sigma=1.5), 0.5, (0, np.inf), (0, 20)),
    "sd_item": ParameterSpec(Prior("HalfNormal", sigma=2.5), 1.0, (0, np.inf), (0, 20)),
}
_SINGLE_GROUP = PersonDesign()


class Crossed(Model):
    """A Rasch model with random effects of pupils, schools and items, for decomposing their variance.

    The model is logit P(correct) = grand intercept + pupil + school + item, with independent normal effects.
    The item effect is an easiness, so larger values mean easier items.

    Pupils are nested in schools and crossed with items, as in Marcq & Braeken (2022). Declared weights
    enter a multilevel pseudo-likelihood, and `data.with_survey(None)` gives the paper's unweighted model.
    "ml" and "map" integrate the schools and the items out by Laplace's method.

    Parameters
    ----------
    data : Responses
        Scored 0 or 1: see `Responses.dichotomise`.
    school : name, list of names, or None
        The person columns that identify a school. None omits that level.
    predictors : name, list of names or glob
        Person columns that shift ability. They may be constant within schools.
    item_predictors : name, list of names or glob
        Item columns that shift easiness. For both kinds, numbers other than 0/1 are centred, and text gets
        contrasts with its first level.
    priors : mapping, optional
        A `Prior` for "sd_pupil", "sd_school", "sd_item", "grand_intercept" or "coefficient".
    fixed : mapping, optional
        Values for any of those, for "school_effect" by school, or for "intercept" or "difficulty" by item.
    grid : Grid, optional
        The quadrature nodes of ability. By default, the fewest that give an accurate likelihood.
    layout : PersonDesign, optional
        The schools and the coding of predictors. Omit it: it is derived from the data, or supplied by a saved
        fit.

    See Also
    --------
    variance_components : The variance of each source.
    variance_study : Fit the model in many countries.
    IRT : Other random effects, through a formula.

    References
    ----------
    Marcq, K., & Braeken, J. (2022). The blind side: Exploring item variance in PISA 2018 cognitive domains.
    *Assessment in Education: Principles, Policy & Practice*.

    Rabe-Hesketh, S., & Skrondal, A. (2006). Multilevel modelling of complex survey data. *Journal of the
    Royal Statistical Society A*, 169, 805-827.

    Examples
    --------
    >>> fit = birt.Crossed(birt.datasets.load("pisa_math"), "school").fit("ml", seed=1)
    >>> birt.variance_components(fit)[["variance", "share"]].round(2)
              variance  share
    source
    pupil         0.83   0.16
    school        0.57   0.11
    person        1.40   0.27
    item          0.42   0.08
    residual      3.29   0.64
    """

    def __init__(
        self,
        data: Responses,
        school: ColumnSelector | None,
        *,
        priors: Mapping[str, Prior] | None = None,
        fixed: Mapping[str, Any] | None = None,
        grid: Grid | None = None,
        predictors: ColumnSelector = (),
        item_predictors: ColumnSelector = (),
        layout: PersonDesign | None = None,
    ) -> None:
        data = validate_responses(data)
        crossed_checks.check_scores(data)
        self.layout = layout = layout or _build_layout(data, school, predictors)
        self.school, self.predictors = layout.columns or None, layout.predictors.columns
        self.item_predictors = match_names(
            _list_columns(item_predictors), data.items.columns, "item column", ["max_score"]
        )

        absent_names = ["sd_school"] * (not self.school)
        absent_names += ["coefficient"] * (not self.predictors and not self.item_predictors)
        specs = {name: spec for name, spec in _SPECS.items() if name not in absent_names}
        fixable_items = dict.fromkeys(["intercept", "difficulty"], np.ones(data.n_items, bool))
        fixable_names = [*specs, *["school_effect"] * bool(self.school)]
        self._set_common_arguments(priors, fixed, grid, list(specs.items()), fixable_items, fixable_names)

        families, item_table = [family_named("Rasch")] * data.n_items, data.items[self.item_predictors]
        fixed_values = read_fixed_item_values(self.fixed, families, data.item_ids, data.max_score)
        effects = Effects(
            self._build_fixed_terms(item_table),
            self._build_random_terms(data.item_ids, item_table, fixed_values["intercept"]),
        )
        designs = {"intercept": effects.build_design("intercept", item_table, "items")}
        curves = ItemCurves(data.item_ids, data.max_score, families, families, fixed_values, {}, designs)
        mean = Independent.from_spec("mean", PARAMETER_SPECS["mean"], {}, np.zeros(1), _SINGLE_GROUP.labels)
        super().__init__(
            data,
            MeasurementModel(curves),
            Normal(_SINGLE_GROUP, mean, self._build_scalar_parameter("sd_pupil"), effects),
            grid or build_initial_grid(data),
            effects,
            is_quadrature_fixed=grid is not None,
        )

    def check_data(self) -> None:
        crossed_checks.check_responses(self.data)
        if not self.layout.groups:
            raise ModelError("`layout` has no schools, as it was saved with persons=False. Omit `layout`.")
        if self.curves.has_free_parameter.any():
            crossed_checks.check_item_selection(self.data, self._estimate_person_sd)

    def _estimate_person_sd(self) -> float:
        """Return the ML estimate of the SD of ability, without schools or person predictors."""
        item_names = "intercept", "difficulty", "sd_item"
        fixed: dict[str, Any] = {name: self.fixed[name] for name in item_names if name in self.fixed}
        model = Crossed(self.data.with_survey(None), None, item_predictors=self.item_predictors, fixed=fixed)
        return float(find_optimum(model, "ml").values["sd_pupil"][0])

    def _build_scalar_parameter(self, name: str) -> Independent:
        spec, labels = _SPECS[name], _SINGLE_GROUP.labels
        values = broadcast_to_labels(name, self.fixed.get(name), labels, "group")
        if values[0] < spec.support[0] or (name == "sd_pupil" and values[0] == 0):
            valid_range = "above zero" if name == "sd_pupil" else "zero or more"
            raise ModelError(f"The value given for {name} must be {valid_range}.")
        return Independent.from_spec(name, spec, self.priors, values, labels)

    def _build_fixed_terms(self, item_table: pd.DataFrame) -> list[FixedEffect]:
        person_coding, item_coding = self.layout.predictors, PredictorCoding.from_table(item_table, "items")
        labels = person_coding.labels.append(item_coding.labels)
        if not labels.is_unique:
            raise ModelError(
                f"{format_labels(labels[labels.duplicated()])} names a predictor of both the persons "
                "and the items. Rename one of the columns."
            )
        values = broadcast_to_labels("coefficient", self.fixed.get("coefficient"), labels, "predictor")
        return [FixedEffect("intercept", None, self._build_scalar_parameter("grand_intercept"))] + [
            FixedEffect.from_coding(
                target, coding, _SPECS["coefficient"], self.priors, values[labels.isin(coding.labels)]
            )
            for target, coding in (("mean", person_coding), ("intercept", item_coding))
            if coding.columns
        ]

    def _build_random_terms(
        self, item_ids: pd.Index, item_table: pd.DataFrame, fixed_intercepts: np.ndarray
    ) -> list[RandomEffect]:
        item_sd = self._build_scalar_parameter("sd_item")
        item_term = RandomEffect("intercept", [], item_ids, item_sd, fixed_intercepts, item_table)
        if not self.school:
            return [item_term]
        schools, school_sd = self.layout.labels.rename("school"), self._build_scalar_parameter("sd_school")
        values = broadcast_to_labels("school_effect", self.fixed.get("school_effect"), schools, "school")
        return [RandomEffect("mean", self.school, schools, school_sd, values), item_term]

    def _read_table(self, table: pd.DataFrame) -> dict[str, Any]:
        """Convert `table` to the form of `fixed`. It may be indexed by item, group, predictor or school."""
        names = [name for name in self._fixable_names if name in table and name not in self._fixable_items]
        return {name: table[name] for name in names} or super()._read_table(table)


def _build_layout(data: Responses, school: ColumnSelector | None, predictors: ColumnSelector) -> PersonDesign:
    columns = [] if school is None else crossed_checks.resolve_school_columns(data, school)
    schools = [ALL_PERSONS] if school is None else crossed_checks.validate_schools(data, columns).tolist()
    table = data.persons[data.columns(_list_columns(predictors))]
    return PersonDesign(columns, schools, PredictorCoding.from_table(table))


def _list_columns(selector: ColumnSelector | None) -> list[Any]:
    return convert_to_list(() if selector is None else selector)
