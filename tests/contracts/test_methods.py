"""The estimation methods that each kind of model accepts, against methods.csv."""

from pathlib import Path

import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.estimation.estimators import select_estimator
from tests.contracts.models import ANALYSED_MODELS, FIT_OPTIONS

#: "yes": `fit` accepts the method. "no": it raises ModelError.
METHODS = pd.read_csv(Path(__file__).with_name("methods.csv"), index_col="method")


@pytest.mark.parametrize("model_name", ANALYSED_MODELS)
def test_model_accepts_exactly_the_declared_methods(model_name):
    model = ANALYSED_MODELS[model_name]()
    for method, outcome in METHODS[model_name].items():
        if outcome == "yes":
            # These are the checks of `fit`, without the cost of fitting.
            model._check_method(method)
            select_estimator(model).check_method(model, method)
        else:
            with pytest.raises(birt.ModelError, match=f'"{method}"'):
                model.fit(method, **FIT_OPTIONS)
