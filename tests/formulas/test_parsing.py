"""Formulas as records of terms."""

import pytest

import bayesirt as birt
from bayesirt.formulas import parse_formulas


@pytest.mark.parametrize(
    ("text", "fixed_terms", "random_terms"),
    [
        ("ability ~ a * b", [(), ("a",), ("b",), ("a", "b")], {}),
        ("ability ~ b:a + a + a:b - 1", [("a",), ("b", "a")], {}),
        ("ability ~ (a + b):c", [(), ("a", "c"), ("b", "c")], {}),
        ("ability ~ `a b` + (1 | c / d)", [(), ("a b",)], {("c",): ((),), ("c", "d"): ((),)}),
        ("ability ~ 0 + (x | g) + (0 + y | g)", [], {("g",): ((), ("x",), ("y",))}),
    ],
)
def test_operators_expand_as_in_r(text, fixed_terms, random_terms):
    (formula,) = parse_formulas(text)
    assert (formula.parameter, list(formula.fixed_terms)) == ("ability", fixed_terms)
    assert formula.random_terms == random_terms


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("ability ~ log(age)", "calls the function 'log'"),
        ("ability ~ np.log(age)", r"calls the function 'np\.log'"),
        ("ability ~ {age + 1}", "contains '{'"),
        ("ability ~ age ** 2", r"contains '\*\*'"),
        ("ability ~ age sex", "operator is missing before 'sex'"),
        ("ability ~ (1 || school)", "cannot be parsed"),
        ("ability ~ (age", "cannot be parsed"),
        ("ability ~ `age", "cannot be parsed"),
        ("ability ~", "cannot be parsed"),
        ("age + sex", "must begin with one parameter"),
        ("", "must begin with one parameter|cannot be parsed"),
        ("ability ~ " + "*".join("abcdefghijklm"), r"uses \* 12 times"),
        (["difficulty ~ a", "intercept ~ b"], "for the same parameter"),
        ({"ability": "age"}, "takes a string"),
    ],
)
def test_invalid_formula_is_refused(formula, message):
    with pytest.raises(birt.ModelError, match=message):
        parse_formulas(formula)


def test_function_in_formula_is_not_called(tmp_path):
    path = tmp_path / "created"
    with pytest.raises(birt.ModelError, match="calls the function 'open'"):
        parse_formulas(f"ability ~ open({str(path)!r}, 'w')")
    assert not path.exists()
