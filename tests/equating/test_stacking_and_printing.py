"""Stacked occasions keep their response columns, and scales print in any encoding."""

import numpy as np

import bayesirt as birt
from tests.support import get_cached_fit, simulate_logistic_frame


def test_stacking_keeps_response_columns():
    rows = (
        simulate_logistic_frame(1, 40, 4)
        .rename_axis("person")
        .reset_index()
        .melt("person", None, "item", "score")
    )
    rows["position"] = np.random.default_rng(1).integers(1, 4, len(rows))
    data = birt.Responses.from_long(rows, response_columns="position")
    stacked = birt.stack_occasions({1: data, 2: data}, "wave")
    assert stacked.response_columns["position"].tolist() == 2 * data.response_columns["position"].tolist()


def test_scales_and_links_print_in_ascii():
    fit = get_cached_fit("lsat", "Rasch")
    for scale in (birt.reporting_scale(fit), birt.link(fit, fit)):
        assert str(scale).isascii() and "*theta" in str(scale)
