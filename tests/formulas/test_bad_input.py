"""Formulas and `free_by_group` that the data cannot support."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.formulas.verbal import OPTIONS, load_binary_responses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "ability ~ angr"}, "'angr', which is no person column. Did you mean 'anger'"),
        (
            {"formula": "difficulty ~ mod"},
            "'mod', which is no item, person or response column. Did you mean 'mode'",
        ),
        ({"formula": "ability ~ mode"}, "'mode'.*formula of an item parameter"),
        ({"formula": "ability ~ (mode | person)"}, "no person column"),
        ({"formula": "difficulty ~ (0 + item | male)"}, r"24 correlated effects.*\(1 \| column:male\)"),
        ({"formula": "guessing ~ mode"}, "'guessing', which is no parameter"),
        ({"formula": "difficulty ~ item + anger"}, "continuous person column 'anger'"),
        ({"formula": "difficulty ~ item + mode"}, r"'difficulty: mode\[want\]' are collinear"),
        (
            {"formula": ["ability ~ male", "difficulty ~ mode + male"]},
            "not identified.*'ability: male', 'difficulty: male'",
        ),
        ({"formula": "ability ~ male", "groups": "male"}, r"not identified.*'mean\[1\]', 'ability: male'"),
        ({"formula": ["sd ~ male", "slope ~ male"]}, "not identified.*'sd: male', 'slope: male'"),
        ({"formula": "slope ~ 1", "fixed": {"sd": None}}, "not identified.*'slope: Intercept'"),
        ({"formula": "slope ~ mode", "family": "Rasch"}, "'slope' has no effect"),
        ({"formula": "ability ~ male", "predictors": "anger"}, "Put the predictors in the formula"),
        (
            {"formula": "ability ~ male", "priors": {"ability: anger": birt.Prior("Normal", mu=0, sigma=1)}},
            "'ability: anger'",
        ),
        ({"free_by_group": {"slope": "S1*"}}, "needs `groups`"),
        ({"free_by_group": {"guessing": "S1*"}, "groups": "male"}, "'guessing', which is no item parameter"),
        ({"free_by_group": {"slope": "S9WantCurse"}, "groups": "male"}, "S9WantCurse"),
        ({"free_by_group": {"slope": {2: "S1*"}}, "groups": "male"}, "`free_by_group` for 'slope'"),
        ({"free_by_group": {"difficulty": "*"}, "groups": "male"}, r"not identified.*'mean\[1\]'"),
        ({"free_by_group": {"slope": "S1*"}, "groups": "male", "family": "Rasch"}, "frees the slope of 'S1"),
    ],
)
def test_model_is_refused_with_the_cause(options, message):
    with pytest.raises((birt.ModelError, birt.DataError), match=message):
        birt.IRT(load_binary_responses(), **options)


@pytest.mark.parametrize("rater_term", ["rater", "(1 | rater)"])
def test_unconnected_raters_are_refused_unless_assignment_is_declared_random(rater_term):
    rng = np.random.default_rng(1)
    rows = [
        (essay, criterion, "ABCD"[essay % 2 * 2 + k])
        for essay in range(60)
        for criterion in "xyz"
        for k in (0, 1)
    ]
    frame = pd.DataFrame(rows, columns=["essay", "criterion", "rater"]).assign(
        score=rng.integers(0, 2, len(rows))
    )
    data, formula = (
        birt.Responses.from_long(frame, "essay", ["criterion", "rater"], "score"),
        f"difficulty ~ criterion + {rater_term}",
    )
    with pytest.raises(birt.DataError, match=r"2 sets of levels of 'rater': \('A', 'B'\); \('C', 'D'\)"):
        birt.IRT(data, "Rasch", formula=formula)
    assert birt.IRT(data, "Rasch", formula=formula, fixed={"mean": 0}).parameter_count > 4


@pytest.mark.parametrize("method", ["ml", "map"])
def test_random_slopes_of_items_name_the_methods_that_work(method):
    with pytest.raises(birt.ModelError, match=r'sd_item_slope.*"nuts"'):
        birt.IRT(load_binary_responses(), formula="slope ~ (1 | item)").fit(method, **OPTIONS)
