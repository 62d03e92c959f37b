"""Every analysis on every kind of model, against support.csv and recorded/analyses.json."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import pandas as pd
import pytest

import bayesirt as birt
from tests.contracts.analyses import ANALYSES
from tests.contracts.models import ANALYSED_MODELS, fit_model, ignore_fit_warnings
from tests.contracts.records import describe_schema, find_schema, group_by_schema, read_record

#: "yes": the analysis returns a result. "no": it raises ModelError.
SUPPORT = pd.read_csv(Path(__file__).with_name("support.csv"), index_col="analysis")
QUICK_MODELS = ["irt", "crossed", "mixture_rasch", "correlated", "partial_invariance"]
SLOW_ANALYSES = ["Bookmark", "run_recovery_study", "write_report"]


def run_analysis(analysis_name, fit):
    with ignore_fit_warnings():
        return ANALYSES[analysis_name](fit)


def select_marks(analysis_name, model_name):
    is_quick = model_name in QUICK_MODELS and analysis_name not in SLOW_ANALYSES
    return [] if is_quick else [pytest.mark.slow]


def list_cases(outcome):
    return [
        pytest.param(analysis_name, model_name, marks=select_marks(analysis_name, model_name))
        for model_name, column in SUPPORT.items()
        for analysis_name in column.index[column == outcome]
    ]


def build_record():
    return {
        analysis_name: group_by_schema(
            {
                model_name: describe_schema(run_analysis(analysis_name, fit_model(model_name)))
                for model_name in row.index[row == "yes"]
            }
        )
        for analysis_name, row in SUPPORT.iterrows()
    }


@pytest.mark.parametrize(("analysis_name", "model_name"), list_cases("yes"))
def test_supported_analysis_returns_the_recorded_schema(analysis_name, model_name):
    schema = describe_schema(run_analysis(analysis_name, fit_model(model_name)))
    assert schema == find_schema(read_record("analyses")[analysis_name], model_name)


@pytest.mark.parametrize(("analysis_name", "model_name"), list_cases("no"))
def test_unsupported_analysis_raises_model_error(analysis_name, model_name):
    fit = fit_model(model_name)
    with pytest.raises(birt.ModelError):
        run_analysis(analysis_name, fit)


def test_support_table_declares_every_combination():
    assert sorted(SUPPORT.index) == sorted(ANALYSES)
    assert list(SUPPORT.columns) == list(ANALYSED_MODELS)
    assert SUPPORT.isin(["yes", "no"]).all(axis=None)
    # A row without "yes" could be an invalid call that raises ModelError for every model.
    assert (SUPPORT == "yes").any(axis=1).all()


def test_every_function_that_takes_a_fit_or_a_model_is_an_analysis():
    for name in birt.__all__:
        if inspect.isfunction(function := getattr(birt, name)):
            parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
            # An estimator may take a fit as `anchors`, which does not make it an analysis of that fit.
            annotations = [
                str(parameter.annotation) for parameter in parameters if parameter.name != "anchors"
            ]
            if any(re.search(r"\b(Fit|Model|IRT|Sources?)\b", annotation) for annotation in annotations):
                assert name in ANALYSES
