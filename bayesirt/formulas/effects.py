"""The fixed and random effects of a formula's terms, with their names and default priors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.errors import ModelError
from bayesirt.formulas.coding import TermCoding
from bayesirt.formulas.design import FormulaDesign, RandomTerm
from bayesirt.parameters import Effects, FixedEffect, Independent, ParameterSpec, Prior, RandomEffect
from bayesirt.parameters.correlations import CORRELATION
from bayesirt.parameters.effect_correlations import EffectCorrelation
from bayesirt.parameters.settings import broadcast_to_labels

_POPULATION = pd.Index(["all"], name="population")
#: By link, the SD of the default priors of a coefficient and of an effect's SD.
_PRIOR_SDS = {"identity": (2.0, 2.5), "log": (0.5, 0.5), "logit": (1.0, 1.0)}
_ABILITY_PRIOR_SDS = 1.0, 1.5


@dataclass(frozen=True)
class Target:
    """A column of parameter values that a formula predicts. `name` is the left side or that column."""

    name: str
    column: str
    spec: ParameterSpec
    #: With several abilities, the index of the factor whose mean or SD this is.
    factor_index: int | None = None


@dataclass(frozen=True, eq=False)
class EffectsBuilder:
    """`targets` has the columns of each left side. A parameter with a category axis has several."""

    design: FormulaDesign
    targets: Mapping[str, Sequence[Target]]

    @property
    def prior_specs(self) -> list[tuple[str, ParameterSpec]]:
        """The names that `priors` accepts."""
        specs = []
        for target, coding in self._fixed_terms:
            spec = _get_coefficient_spec(target, coding)
            names = ["coefficient", *(f"{target.name}: {label}" for label in [coding.name, *coding.labels])]
            specs += [(name, spec) for name in names]
        specs += [(name, _get_sd_spec(target)) for name, (target, _) in self._random_terms.items()]
        return specs + [(f"correlation_{name}", CORRELATION) for name in self._correlated_factors]

    @property
    def fixable_names(self) -> list[str]:
        return [*["coefficient"] * bool(self._fixed_terms), *self._random_terms]

    def build_effects(self, fixed: Mapping[str, Any], priors: Mapping[str, Prior]) -> Effects:
        labels = pd.Index(
            [f"{t.name}: {label}" for t, coding in self._fixed_terms for label in coding.labels]
        )
        values = pd.Series(
            broadcast_to_labels("coefficient", fixed.get("coefficient"), labels, "predictor"), labels
        )
        fixed_effects = [
            effect
            for target, coding in self._fixed_terms
            for effect in _build_fixed_effects(target, coding, values, priors)
        ]
        random_effects = {
            name: _build_random_effect(name, target, term, fixed, priors)
            for name, (target, term) in self._random_terms.items()
        }
        correlations = [
            EffectCorrelation.from_priors(
                f"correlation_{factor}", [random_effects[name] for name in names], priors
            )
            for factor, names in self._correlated_factors.items()
        ]
        return Effects(fixed_effects, list(random_effects.values()), correlations, self.design.formulas)

    @cached_property
    def _fixed_terms(self) -> list[tuple[Target, TermCoding]]:
        return [
            (target, term.coding)
            for parameter, targets in self.targets.items()
            for target in targets
            for term in self.design.fixed_terms
            if term.parameter == parameter
        ]

    @cached_property
    def _random_terms(self) -> dict[str, tuple[Target, RandomTerm]]:
        """By the name of the SD, with the terms of each factor adjacent."""
        factors = list(dict.fromkeys(map(_get_factor_name, self.design.random_terms)))
        terms: dict[str, tuple[Target, RandomTerm]] = {}
        for term in sorted(self.design.random_terms, key=lambda term: factors.index(_get_factor_name(term))):
            for target in self.targets[term.parameter]:
                slope = term.coding.labels.tolist() if term.coding.columns else []
                name = _join_names(["sd", _get_factor_name(term), target.name, *slope])
                if name in terms:
                    raise ModelError(
                        f"Two random effects would have the name {name!r}. Rename a column or a level."
                    )
                terms[name] = target, term
        return terms

    @cached_property
    def _correlated_factors(self) -> dict[str, list[str]]:
        """The names of the SDs of each factor that has several."""
        names: dict[str, list[str]] = {}
        for name, (_, term) in self._random_terms.items():
            names.setdefault(_get_factor_name(term), []).append(name)
        for factor, members in names.items():
            for first, second in combinations(members, 2):
                if list(self._random_terms[first][1].levels) != list(self._random_terms[second][1].levels):
                    raise ModelError(
                        f"The factor {factor!r} has other levels in one formula than in another. Name its "
                        "columns in the same order, and leave out any level without responses."
                    )
        return {factor: members for factor, members in names.items() if len(members) > 1}


def _join_names(parts: Sequence[Any]) -> str:
    """Return a name that is valid for a variable in netCDF."""
    return "_".join(re.findall(r"\w+", " ".join(map(str, parts))))


def _get_factor_name(term: RandomTerm) -> str:
    return _join_names(term.factor) or "factor"


def _get_reflection_point(target: Target) -> float | None:
    """Effects change sign with the ability scale if their parameter does, except on the log scale."""
    is_reflected = target.name == "difficulty" or target.spec.reflection_point is not None
    return 0.0 if is_reflected and target.spec.link != "log" else None


def _get_prior_sds(target: Target) -> tuple[float, float]:
    return _ABILITY_PRIOR_SDS if target.column == "mean" else _PRIOR_SDS[target.spec.link]


def _get_coefficient_spec(target: Target, coding: TermCoding) -> ParameterSpec:
    """An intercept's prior is centred on the parameter's default start, on the scale of the link."""
    spec, mean, sd = target.spec, 0.0, _get_prior_sds(target)[0]
    if not coding.columns:
        start = {"identity": spec.start, "log": np.log(spec.start or 1), "logit": -2.0 * (spec.start < 0.5)}
        mean, sd = float(start[spec.link]), 3.0 if spec.link == "identity" else 1.0
    bound = 50 if spec.link == "identity" else 15
    prior = Prior("Normal", mu=mean, sigma=sd)
    return ParameterSpec(
        prior, mean, optimizer_bounds=(-bound, bound), reflection_point=_get_reflection_point(target)
    )


def _get_sd_spec(target: Target) -> ParameterSpec:
    sd = _get_prior_sds(target)[1]
    return ParameterSpec(Prior("HalfNormal", sigma=sd), sd / 3, (0, np.inf), (0, 20))


def _build_fixed_effects(
    target: Target, coding: TermCoding, fixed_values: pd.Series, priors: Mapping[str, Prior]
) -> list[FixedEffect]:
    """Return one effect, or one for each column if a prior names a single column of the term."""
    spec, prefix, effects = _get_coefficient_spec(target, coding), f"{target.name}: ", []
    is_split = any(prefix + label in priors for label in coding.labels)
    for part in coding.split_columns() if is_split else [coding]:
        labels = prefix + part.labels
        prior_name = labels[0] if labels[0] in priors else prefix + coding.name
        # A prior that names the term applies to the coefficient as reported.
        part = replace(part, unit=1.0) if prior_name in priors else part
        prior = (
            priors.get(prior_name) or (priors.get("coefficient") if coding.columns else None) or spec.prior
        )
        coefficients = Independent(
            "coefficient", spec, prior, fixed_values[labels].to_numpy() * part.unit, labels
        )
        name = labels[0] if is_split else prior_name
        effects.append(FixedEffect(target.column, part, coefficients, name, target.name, target.factor_index))
    return effects


def _build_random_effect(
    sd_name: str, target: Target, term: RandomTerm, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
) -> RandomEffect:
    fixed_sd = broadcast_to_labels(sd_name, fixed.get(sd_name), _POPULATION, "population")
    if fixed_sd[0] < 0:
        raise ModelError(f"The value given for {sd_name} must be zero or more.")
    levels = pd.Index(term.levels, name=f"{_get_factor_name(term)}_level")
    return RandomEffect(
        target.column,
        term.factor,
        levels,
        Independent.from_spec(sd_name, _get_sd_spec(target), priors, fixed_sd, _POPULATION),
        np.full(len(levels), np.nan),
        coding=replace(term.coding, unit=1.0) if term.coding.columns else None,
        stem=sd_name.removeprefix("sd_"),
        parameter_name=target.name,
        reflection_point=_get_reflection_point(target),
        factor_index=target.factor_index,
    )
