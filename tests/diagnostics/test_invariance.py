"""`compare_invariance_levels`, and `compare` on fits with virtual items."""

import numpy as np
import pytest

import bayesirt as birt
from bayesirt import compare_invariance_levels
from tests.diagnostics.simulation import (
    FIT_OPTIONS,
    create_dif_effects,
    fit_ml,
    simulate_clustered_sample,
    simulate_groups,
)
from tests.support import create_responses, load_dataset, load_reference

pytestmark = pytest.mark.filterwarnings("ignore:Pareto k is above")
POPULATIONS = [0, -0.6, 0.5], [1, 1.3, 0.8]


def compare_by_ml(model):
    return compare_invariance_levels(model, method="ml", draws=50, **FIT_OPTIONS)


def assert_matches_mirt(table, name):
    expected = load_reference(f"verbal_2pl_{name}")
    assert table.loc[name, "loglik"] == pytest.approx(expected["loglik"], abs=0.05)
    assert table.loc[name, "n_parameters"] == expected["n_parameters"]


def test_levels_match_mirt():
    model = birt.IRT(load_dataset("verbal_aggression").dichotomise("right"), "2PL", groups="male")
    table = compare_by_ml(model)
    assert sorted(table.index) == ["configural", "metric", "scalar"]
    for name in table.index:
        assert_matches_mirt(table, name)

    items = load_reference("verbal_2pl_partial")["free_items"]
    partial = model.replace(free_by_group={"slope": items, "difficulty": items})
    fits = {
        name: m.fit("ml", draws=50, **FIT_OPTIONS)
        for name, m in {"scalar": model, "partial": partial}.items()
    }
    table = birt.compare(fits, progressbar=False)
    assert_matches_mirt(table, "partial")
    assert table.loc["scalar", "elpd_diff"] == pytest.approx(-table["aic"].diff().iloc[1] / 2, abs=4)


@pytest.mark.parametrize(
    ("family", "has_metric_level"),
    [
        ("Rasch", False),
        pytest.param("RSM", False, marks=pytest.mark.slow),
        pytest.param("GRM", True, marks=pytest.mark.slow),
        pytest.param("GRSM", True, marks=pytest.mark.slow),
        pytest.param("1PL", False, marks=pytest.mark.slow),
    ],
)
def test_configural_model_equals_separate_fits(family, has_metric_level):
    data = load_dataset("verbal_aggression").select(items="S[12]Want*")
    data = data.dichotomise("right") if family == "1PL" else data
    table = compare_by_ml(birt.IRT(data, family, groups="male", reference=1))
    separate = sum(
        fit_ml(data.select(persons=data.person_ids[data.persons["male"] == code]), family).criteria()
        for code in (0, 1)
    )
    assert table.loc["configural", "loglik"] == pytest.approx(separate["loglik"], abs=0.05)
    assert table.loc["configural", "n_parameters"] == separate["n_parameters"]
    assert ("metric" in table.index) == has_metric_level


def test_planted_noninvariance_is_found_in_the_right_groups():
    difficulty_dif = create_dif_effects((3, 10), {(0, 0): 0.8, (2, 3): -0.8})
    frame = simulate_groups(
        3, 2000, *POPULATIONS, difficulty_dif, create_dif_effects((3, 10), {(1, 6): -0.8})
    )
    model = birt.IRT(create_responses(frame), "2PL", groups="group")
    table = compare_by_ml(model)
    assert table.index.tolist() == ["configural", "metric", "scalar"]
    free_by_group = table.attrs["free_by_group"]
    assert free_by_group == {"difficulty": {"a": ["q1"], "b": ["q7"], "c": ["q4"]}, "slope": {"b": ["q7"]}}
    assert table.attrs["items_to_free"].loc[("difficulty", "a", "q1"), "dif"] == pytest.approx(0.8, abs=0.15)

    partial = compare_by_ml(model.replace(free_by_group=free_by_group))
    assert partial["bic"].idxmin() == "scalar" and partial.attrs["items_to_free"].empty
    assert partial.attrs["free_by_group"] == free_by_group
    assert partial.loc["scalar", "n_parameters"] == table.loc["scalar", "n_parameters"] + 4
    assert partial.loc["configural", "loglik"] == pytest.approx(table.loc["configural", "loglik"], abs=0.05)


@pytest.mark.slow
def test_invariant_items_with_a_predictor_favour_the_scalar_model():
    frame = simulate_groups(2, 500, *POPULATIONS, np.zeros((3, 8))).assign(age=np.arange(1500) % 5)
    model = birt.IRT(create_responses(frame), "2PL", groups="group", formula="ability ~ age")
    table = compare_by_ml(model)
    assert table.index[0] == "scalar" and table.attrs["items_to_free"].empty
    assert table["n_parameters"].to_dict() == {"scalar": 21, "metric": 35, "configural": 49}
    assert model.replace(free_by_group=table.attrs["free_by_group"]).parameter_count == 21


@pytest.mark.slow
def test_clusters_are_not_mistaken_for_noninvariance():
    survey = birt.Survey(weight="weight", cluster="school")
    data = create_responses(simulate_clustered_sample(3, 40, 60), survey=survey)
    surveyed, ignored = (
        compare_by_ml(birt.IRT(d, "Rasch", groups="group")) for d in (data, data.with_survey(None))
    )
    assert surveyed.attrs["weighted"] and surveyed.attrs["items_to_free"].empty
    assert surveyed["dse"].max() > 1.3 * ignored["dse"].max()


def test_unsupported_models_are_refused():
    data = load_dataset("verbal_aggression")
    anchors = fit_ml(data).items().iloc[:3]
    for model, message in [
        (birt.IRT(data, "Rasch"), "needs a model with `groups`"),
        (birt.IRT(data, "Rasch", groups="male", anchors=anchors), "`anchors` or `fixed`"),
        (birt.IRT(data, "Rasch", groups="male", formula="difficulty ~ btype"), "'difficulty' has a formula"),
        (birt.IRT(data, "nominal", groups="male"), "needs ordered scores"),
        (birt.Crossed(data.dichotomise("right"), None), "not Crossed"),
        (data, "not Responses"),
    ]:
        with pytest.raises(birt.ModelError, match=message):
            compare_invariance_levels(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::bayesirt.errors.FitWarning")
def test_default_method_warns_of_nothing():
    model = birt.IRT(load_dataset("verbal_aggression").dichotomise("right"), "2PL", groups="male")
    table = compare_invariance_levels(model, **FIT_OPTIONS)
    assert table["n_unreliable"].sum() == 0
    assert "S2WantShout" in table.attrs["free_by_group"]["difficulty"][1]
    for name in table.index:
        assert_matches_mirt(table, name)


@pytest.mark.slow
def test_criteria_are_omitted_between_random_and_fixed_items():
    data = create_responses(simulate_groups(4, 200, *POPULATIONS, np.zeros((3, 8))))
    fits = {"fixed": fit_ml(data), "random": fit_ml(data, formula="difficulty ~ (1 | item)")}
    assert "aic" not in birt.compare(fits, draws=100, progressbar=False)
