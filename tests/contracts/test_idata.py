"""Groups, variables and dims of `Fit.idata` by method, against recorded/idata.json."""

import pytest

from tests.contracts.models import MODELS, fit_model
from tests.contracts.records import describe_schema, find_schema, group_by_schema, read_record

METHODS = ["map", "ml", "advi", "nuts"]


def describe_idata(model_name, method):
    idata = fit_model(model_name, method).idata
    schema = describe_schema(idata) | {"attrs": sorted(idata.attrs)}
    if "sample_stats" in schema:
        # nutpie's version determines the other statistics.
        schema["sample_stats"] = [name for name in schema["sample_stats"] if name.startswith("diverging(")]
    return schema


def build_record():
    return {
        method: group_by_schema({name: describe_idata(name, method) for name in MODELS}) for method in METHODS
    }


@pytest.mark.parametrize(
    ("model_name", "method"),
    [
        pytest.param(name, method, marks=[] if name == "irt" and method != "nuts" else pytest.mark.slow)
        for name in MODELS
        for method in METHODS
    ],
)
def test_idata_schema_equals_the_record(model_name, method):
    assert describe_idata(model_name, method) == find_schema(read_record("idata")[method], model_name)
