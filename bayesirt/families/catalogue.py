"""The built-in families. In the equations, η = slope·θ + intercept and Ψ is the logistic function."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, SupportsIndex

from bayesirt.errors import ModelError, suggest_name
from bayesirt.families import coordinates, curves
from bayesirt.families.family import Family
from bayesirt.parameters import ParameterSpec, Prior

#: The names of the eleven families for binary items that Robitzsch (2022) compares, in the paper's order.
#: `IRT` accepts each as its `family`, and `scaling_study` compares all of them by default.
FAMILIES = ("1PL", "1PCL", "1PLL", "1PGL", "2PL", "4PGL", "3PL", "4PL", "3PLQ", "4PLQ", "3PLRH")

_BEND_EQUATION = ", quadratic = slope·(2·bend − 1)/6"

_THRESHOLD_GAP = ParameterSpec(
    Prior("Normal", mu=0, sigma=3), 1.0, optimizer_bounds=(-50, 50), reflection_point=0.0
)
# The initial slope is small, so that any anchors or ordered items determine the direction of the scale.
_CATEGORY_SLOPE = ParameterSpec(
    Prior("Normal", mu=0, sigma=3), 0.1, optimizer_bounds=(-20, 20), reflection_point=0.0
)
_CATEGORY_INTERCEPT = ParameterSpec(Prior("Normal", mu=0, sigma=5), 0.0, optimizer_bounds=(-50, 50))


class _BuiltInFamily(Family):
    """Families are compared by identity, so a built-in one must unpickle to itself in any process."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        for built_in in _CATALOGUE:
            if self in (related_families := list(_iterate_related_families(built_in))):
                return _get_built_in_family, (built_in.name, related_families.index(self))
        # A user's modified copy, from `dataclasses.replace`.
        return super().__reduce_ex__(protocol)


_TWO_PL = _BuiltInFamily("2PL", curves.compute_linear_logit, returns="logit", equation="P = Ψ(η)")
_ONE_PL = replace(_TWO_PL, name="1PL", common=("slope",))
_CLOGLOG = _BuiltInFamily(
    "1PCL",
    curves.compute_cloglog,
    returns="log_probabilities",
    common=("slope",),
    equation="P = 1 − exp(−exp(η))",
)
_STUKEL = _BuiltInFamily(
    "4PGL",
    curves.compute_stukel_logit,
    returns="logit",
    equation="P = Ψ(S(η; alpha1, alpha2)), S Stukel's link",
)
_THREE_PL = _BuiltInFamily(
    "3PL",
    curves.compute_3pl,
    returns="log_probabilities",
    equation="P = guessing + (1 − guessing)·Ψ(η)",
    coordinates=coordinates.ASYMPTOTES,
    simpler=(_TWO_PL,),
)
_QUADRATIC = replace(
    _TWO_PL,
    name="3PLQ",
    curve=curves.compute_quadratic_logit,
    equation="P = Ψ(η + quadratic·θ²)",
    simpler=(_TWO_PL,),
)
_QUADRATIC_THREE_PL = replace(
    _THREE_PL,
    name="4PLQ",
    curve=curves.compute_4plq,
    equation="P = guessing + (1 − guessing)·Ψ(η + quadratic·θ²)",
    coordinates=None,
    simpler=(_THREE_PL, _QUADRATIC),
)
_GPCM = _BuiltInFamily(
    "GPCM",
    curves.compute_partial_credit,
    returns="log_probabilities",
    equation="P(k)/P(k − 1) = exp(slope·(θ − step_k))",
    binary=_TWO_PL,
)
_RASCH = replace(_GPCM, name="Rasch", unit_slope=True, binary=replace(_TWO_PL, name="Rasch", unit_slope=True))

_CATALOGUE = (
    _ONE_PL,
    _CLOGLOG,
    replace(_CLOGLOG, name="1PLL", curve=curves.compute_loglog, equation="P = exp(−exp(−η))"),
    replace(_STUKEL, name="1PGL", common=("slope", "alpha1", "alpha2")),
    _TWO_PL,
    replace(_STUKEL, coordinates=coordinates.STUKEL, simpler=(_TWO_PL,)),
    _THREE_PL,
    replace(
        _THREE_PL,
        name="4PL",
        curve=curves.compute_4pl,
        equation="P = guessing + (1 − guessing − slipping)·Ψ(η)",
        simpler=(_THREE_PL,),
    ),
    replace(
        _QUADRATIC,
        monotone=replace(
            _QUADRATIC, curve=curves.compute_monotone_logit, equation=_QUADRATIC.equation + _BEND_EQUATION
        ),
    ),
    replace(
        _QUADRATIC_THREE_PL,
        monotone=replace(
            _QUADRATIC_THREE_PL,
            curve=curves.compute_monotone_4plq,
            equation=_QUADRATIC_THREE_PL.equation + _BEND_EQUATION,
            coordinates=coordinates.ASYMPTOTES,
        ),
    ),
    replace(
        _TWO_PL,
        name="3PLRH",
        curve=curves.compute_heterogeneous_logit,
        equation="P = Ψ(η·√(1 + exp(−heterogeneity·θ)))",
        coordinates=coordinates.HETEROGENEOUS,
        simpler=(_TWO_PL,),
    ),
    _RASCH,
    _GPCM,
    replace(
        _GPCM,
        name="GRM",
        curve=curves.compute_graded_response,
        equation="P(≥ k) = Ψ(slope·(θ − step_k))",
        ordered=True,
    ),
    replace(
        _RASCH, name="RSM", common=("gap",), equation="P(k)/P(k − 1) = exp(θ − difficulty − threshold_k)"
    ),
    replace(
        _GPCM,
        name="GRSM",
        common=("threshold_gap",),
        equation="P(k)/P(k − 1) = exp(slope·(θ − difficulty − threshold_k))",
        gap_name="threshold_gap",
        specs={"threshold_gap": _THRESHOLD_GAP},
    ),
    replace(
        _GPCM,
        name="sequential",
        curve=curves.compute_sequential_response,
        equation="P(≥ k)/P(≥ k − 1) = Ψ(slope·(θ − step_k))",
    ),
    _BuiltInFamily(
        "nominal",
        curves.compute_nominal_response,
        returns="log_probabilities",
        by_category=("category_slope", "category_intercept"),
        nominal=True,
        equation="P(k)/P(0) = exp(category_slope_k·θ + category_intercept_k)",
        specs={"category_slope": _CATEGORY_SLOPE, "category_intercept": _CATEGORY_INTERCEPT},
    ),
)
_BY_NAME = {family.name.casefold(): family for family in _CATALOGUE} | {"pcm": _RASCH}


def family_named(name: str | Family) -> Family:
    """Return the built-in family `name` (case-insensitive). A `Family` is returned unchanged."""
    if isinstance(name, Family):
        return name
    if (family := _BY_NAME.get(str(name).casefold())) is None:
        names = [*(family.name for family in _CATALOGUE), "PCM"]
        raise ModelError(f"Unknown family {name!r}. {suggest_name(name, names)}")
    return family


def is_built_in(family: Family) -> bool:
    return any(family in (built_in, built_in.monotone) for built_in in _CATALOGUE)


def _iterate_related_families(family: Family) -> Iterator[Family]:
    yield family
    for related_family in filter(None, (*family.simpler, family.binary, family.monotone)):
        yield from _iterate_related_families(related_family)


def _get_built_in_family(name: str, index: int) -> Family:
    return list(_iterate_related_families(family_named(name)))[index]
