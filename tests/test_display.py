"""The printed descriptions of models and fits."""

import pytest

import bayesirt as birt
from bayesirt.display import remove_priors
from tests.contracts.models import ignore_fit_warnings
from tests.saved.fixtures import DIRECTORY, PROBIT
from tests.support import create_responses, simulate_logistic_frame


def test_printed_models_and_fits_are_ascii():
    data = create_responses(simulate_logistic_frame(1))
    assert all(str(birt.IRT(data, family)).isascii() for family in birt.FAMILIES)
    assert all(str(birt.load(path, PROBIT)).isascii() for path in DIRECTORY.glob("*.nc"))


def test_printed_labels_are_unchanged():
    data = create_responses(simulate_logistic_frame(1).assign(city=["θ · Αθήνα", "Ωρωπός"] * 300))
    assert "'θ · Αθήνα'" in str(birt.IRT(data, groups="city", reference="θ · Αθήνα"))


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*_format_1.nc")), ids=lambda path: path.stem)
def test_fit_displays_priors_unless_it_is_by_ml(path):
    fit = birt.load(path, PROBIT)
    for text in (repr(fit), str(fit), fit._repr_html_()):
        has_priors = any(marker in text for marker in ("sigma=", "alpha=", "Dirichlet", "LKJ"))
        assert has_priors == (fit.method not in ("ml", "jml"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("  mean ~ Normal(mu=0, sigma=2), = 0 for 'a ~ B(1)'", "  mean is estimated, = 0 for 'a ~ B(1)'"),
        (
            "  (1 + partial correlation)/2 ~ Beta(alpha=2, beta=2), as LKJ",
            "  partial correlation is estimated",
        ),
        ("correlation_item ~ LKJ(2)", "correlation_item is estimated"),
        ("school_effect ~ Normal(0, sd_school) by school (12 levels)", None),
        ("difficulty ~ C(format)", None),
    ],
)
def test_removing_priors_keeps_fixed_values_formulas_and_random_effects(line, expected):
    assert remove_priors(line) == (expected or line)


@pytest.mark.parametrize(
    ("family", "priors"),
    [
        ("3PL", {}),
        ("2PL", {"slope": birt.Prior("LogNormal", sigma=birt.Prior("HalfNormal", sigma=0.5))}),
        ("2PL", {"intercept": birt.Prior("Normal", mu={"q1 (a)": 1, "*": 0})}),
    ],
)
def test_fit_by_ml_displays_no_nested_prior(family, priors):
    data = create_responses(simulate_logistic_frame(1, guessing=0.2).rename(columns={"q1": "q1 (a)"}))
    with ignore_fit_warnings():
        text = repr(birt.IRT(data, family, priors=priors).fit("ml", draws=10, seed=1, progressbar=False))
    assert [line for line in text.splitlines() if "~" in line] == ["θ ~ Normal(mean, sd)"]
    assert "  slope is estimated\n" in text and "_mean" not in text
