"""The effects of a factor's levels, and the variances of random effects."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd

from bayesirt.diagnostics.centred_effects import (
    LevelEffects,
    centre_difficulties,
    centre_fixed_effects,
    get_parameter_label,
    iterate_factor_terms,
)
from bayesirt.errors import ModelError, suggest_name
from bayesirt.intervals import Interval
from bayesirt.models.multidimensional.marginals import has_simple_structure, select_dimension
from bayesirt.parameters import RandomEffect
from bayesirt.results import Fit, validate_fit
from bayesirt.scoring.joint_scores import get_factor_distribution

_UNCERTAINTY_SUFFIXES = ("", "_sd", "_lower", "_upper")


class _Term(NamedTuple):
    factor: str
    parameter: str
    compute_effects: Callable[[], pd.DataFrame]


def summarise_effects(fit: Fit, factor: str, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise the effect of each level of a factor in a formula, such as each rater's severity.

    Parameters
    ----------
    fit : Fit
        A fitted model.
    factor : str
        The factor as the formula names it, such as "rater" or "item:country". "item" gives the centred
        difficulties if the items have no random effect. With several abilities, these are centred within each
        dimension.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By ``level``: ``effect`` with its uncertainty, on the scale of the link of ``attrs["parameter"]``. By
        (``parameter``, ``level``) if the factor has several effects. Fixed effects sum to zero over all
        levels, the reference included, and are averaged over any factor that they interact with.

    Raises
    ------
    ModelError
        If the model has no such factor. The message lists those that it has.

    See Also
    --------
    plot_effects : Plot the effects.
    summarise_variances : The SDs of random effects.
    Fit.coefficients : The contrasts with the first level.

    Examples
    --------
    Shouting is harder to endorse than scolding or cursing:

    >>> data = birt.datasets.load("verbal_aggression").dichotomise("right")
    >>> fit = birt.IRT(data, "Rasch", formula="difficulty ~ btype + mode").fit("ml", seed=1)
    >>> birt.summarise_effects(fit, "btype")[["effect", "effect_sd"]].round(2)
           effect  effect_sd
    level
    curse   -0.98       0.04
    scold    0.02       0.04
    shout    0.96       0.04
    """
    terms = list(_iterate_terms(validate_fit(fit), Interval.from_probability(ci_prob)))
    tables: dict[str, pd.DataFrame] = {}
    for term in terms:
        if _split_factor(term.factor) == _split_factor(factor):
            tables[term.parameter + " (random)" * (term.parameter in tables)] = term.compute_effects()
    if not tables:
        known_factors = list(dict.fromkeys(term.factor for term in terms))
        raise ModelError(
            f"This fit has no factor {factor!r}. "
            + (
                suggest_name(factor, known_factors)
                if terms
                else "It has no factors, which a `formula` would add."
            )
            + " Terms with a numeric column are in fit.coefficients()." * ("coefficient" in fit.get_names())
        )
    (parameter, first), *others = tables.items()
    table = pd.concat(tables, names=["parameter"]) if others else first
    table.attrs = {**first.attrs, "factor": factor} | ({} if others else {"parameter": parameter})
    return table


def summarise_variances(fit: Fit, *, ci_prob: float | None = None) -> pd.DataFrame:
    """Summarise the SD of each random effect, and the correlations between the effects of one factor.

    Parameters
    ----------
    fit
        A fitted model, usually with random effects in its `formula`.
    ci_prob : float, optional
        The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

    Returns
    -------
    DataFrame
        By (``factor``, ``parameter``): ``sd`` on the scale of the parameter's link, and
        ``correlation_<parameter>`` with each other effect of the factor, all with their uncertainty. The last
        rows, for the factor "person", have the residual SD of ability in each group. With several abilities,
        each dimension's name replaces "ability".

    See Also
    --------
    summarise_effects : The effect of each level.
    variance_components : The shares of variance in a crossed model.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("pisa_math"), "Rasch", formula="ability ~ (1 | school)")
    >>> birt.summarise_variances(model.fit("ml", seed=1))[["sd"]].round(2)
                        sd
    factor parameter
    school ability    0.75
    person ability    0.92
    """
    model = validate_fit(fit).model
    if len(model.distribution.class_labels):
        raise ModelError("A mixture has no random effects. Its SDs, if any, are in fit.population().")

    def read_rows(name: str, column: str) -> list[dict[str, float]]:
        table = fit.build_table([name], ci_prob).set_axis([column + s for s in _UNCERTAINTY_SUFFIXES], axis=1)
        return table.to_dict("records")

    rows = {term: read_rows(term.sd.name, "sd")[0] for term in model.effects.random_terms}
    for block in model.effects.correlations:
        for term in block.terms:
            correlations = read_rows(block.name, f"correlation_{_get_effect_label(term)}")
            for pair, correlation in zip(block.pairs, correlations, strict=True):
                if term in pair:
                    rows[pair[0] if pair[1] is term else pair[1]] |= correlation
    index = [(_get_factor_names(term)[0], _get_effect_label(term)) for term in rows]
    sd = model.distribution.parameters.get("sd_pupil") or model.distribution.get_moment_parameter("sd")
    groups = model.distribution.design.labels
    abilities = (
        ["ability"] if model.measurement.loadings.is_unidimensional else get_factor_distribution(fit).factors
    )
    index += [
        ("person", f"{name}" + f": group[{group}]" * (len(groups) > 1))
        for group in groups
        for name in abilities
    ]
    table = pd.DataFrame(
        [*rows.values(), *read_rows(sd.name, "sd")],
        pd.MultiIndex.from_tuples(index, names=["factor", "parameter"]),
    )
    table.attrs = fit.build_table([sd.name], ci_prob).attrs
    return table


def _iterate_terms(fit: Fit, interval: Interval) -> Iterator[_Term]:
    def summarise_values(compute: Callable[[], LevelEffects]) -> pd.DataFrame:
        return _summarise_levels(fit, compute(), interval)

    def summarise_dimension(name: object) -> pd.DataFrame:
        return _summarise_levels(fit, centre_difficulties(select_dimension(fit, name)), interval)

    model = fit.model
    random_terms = [term for term in model.effects.random_terms if len(term.levels)]
    has_random_items = any("item" in _get_factor_names(term) for term in random_terms)
    has_item_term = "difficulty" in getattr(model.settings.get("formula"), "item_parameters", ())
    if "difficulty" in fit.get_names("item") and (has_item_term or not has_random_items):
        if model.measurement.loadings.is_unidimensional:
            yield _Term("item", "difficulty", partial(summarise_values, partial(centre_difficulties, fit)))
        for name in get_factor_distribution(fit).dimensions if has_simple_structure(model) else ():
            yield _Term("item", f"difficulty in {name}", partial(summarise_dimension, name))
    for fixed in {(term.coding.name, term.parameter): term for term in iterate_factor_terms(fit)}.values():
        compute = partial(centre_fixed_effects, fit, fixed)
        yield _Term(fixed.coding.name, fixed.parameter, partial(summarise_values, compute))
    for term in random_terms:
        for name in _get_factor_names(term):
            yield _Term(
                name, _get_effect_label(term), partial(_summarise_random_effects, fit, term, interval)
            )


def _summarise_random_effects(fit: Fit, term: RandomEffect, interval: Interval) -> pd.DataFrame:
    table = fit.build_table([term.name], interval.prob).rename_axis("level")
    return table.set_axis(["effect" + suffix for suffix in _UNCERTAINTY_SUFFIXES], axis=1)


def _summarise_levels(fit: Fit, effects: LevelEffects, interval: Interval) -> pd.DataFrame:
    columns = interval.summarise_draws("effect", effects.values[:, 1:].T, effects.is_ratio)
    if fit.is_optimum:
        columns = interval.summarise_normal("effect", effects.values[:, 0], columns["effect_sd"])
    return interval.build_table(
        columns, effects.levels.rename("level"), method=fit.method, weighted=fit.weighted
    )


def _get_factor_names(term: RandomEffect) -> list[str]:
    """Return the factor's name in a formula. A model without formulas also names it by its role."""
    names = [":".join(map(str, term.columns))] if term.columns else []
    return names if term.parameter_name else list(dict.fromkeys([str(term.levels.name), *names]))


def _get_effect_label(term: RandomEffect) -> str:
    return term.description if term.parameter_name else get_parameter_label("", term.target)


def _split_factor(factor: object) -> set[str]:
    return {name.strip().strip("`") for name in str(factor).split(":")}
