import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesirt as birt
from tests.support import create_responses, get_cached_fit, load_dataset, simulate_logistic_frame


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda fit: fit.model.fit(draws=10**8), "GB.*at most 3,125,000"),
        (lambda fit: birt.plausible_values(fit, 10**6), "8.0 GB.*at most 500,000"),
        (lambda fit: birt.plausible_values(fit, True), "whole number"),
        (lambda fit: birt.compare({"a": fit}, draws=10), "at least 100"),
        (lambda fit: fit.items(ci_prob="95%"), "between 0 and 1"),
        (lambda fit: fit.model.simulate(5), "`parameters` takes"),
        (lambda fit: birt.Grid(-5, 5, 10**7), "integer from 2 to 100,000"),
        (
            lambda fit: birt.IRT(fit.data, birt.Family("a", lambda theta, slope: stats.norm.cdf(theta))),
            "pymc.math",
        ),
    ],
)
def test_invalid_and_oversized_requests_raise(invalid_call, message):
    with pytest.raises(birt.ModelError, match=message):
        invalid_call(get_cached_fit("lsat"))


def test_exceeding_the_parameter_limit_raises():
    data = birt.Responses.from_wide(pd.DataFrame(np.eye(2, 5200)))
    with pytest.raises(birt.ModelError, match="15,600 free parameters, and the limit is 10,000 with"):
        birt.Multidimensional(data, {"a": data.item_ids[::2], "b": data.item_ids[1::2]}, "bifactor").fit()


def test_small_reference_group_warns():
    data = create_responses(simulate_logistic_frame(1).assign(group=np.arange(600) >= 20))
    with pytest.warns(birt.FitWarning, match="rests on the 20 persons of False"):
        birt.IRT(data, "Rasch", groups="group").fit("ml")


def test_html_representation_escapes_labels():
    data = load_dataset("lsat").to_wide().set_axis(["<script>", "$a$", "=1+1", "a/b", "e"], axis=1)
    data = birt.Responses.from_wide(data.assign(**{"<i>": ["<u>", "v"] * 500}), keep="<i>")
    fit = birt.IRT(data, groups="<i>").fit("ml")
    for page in (fit._repr_html_(), fit.model._repr_html_()):
        assert "&lt;u&gt;" in page and "mathjax_ignore" in page
        assert not any(tag in page for tag in ("<script>", "<i>", "<u>"))
    assert f"{fit.items().loc['e', 'slope']:.3f}" in fit._repr_html_()
    assert "&lt;script&gt;" in data._repr_html_() and "<script>" not in data._repr_html_()


def test_draws_of_another_model_raise():
    for model in (birt.IRT(load_dataset("lsat"), "3PL"), birt.IRT(load_dataset("fims"))):
        with pytest.raises(birt.ModelError, match="another model's"):
            birt.Fit(model, get_cached_fit("lsat").idata)
