import numpy as np
import pytest

import bayesirt as birt
from tests.support import get_cached_fit, load_reference

CASES = pytest.mark.parametrize(("name", "groups"), [("fims_rasch", None), ("fims_rasch_groups", "country")])


@CASES
@pytest.mark.parametrize("at", ["posterior", "wle"])
def test_mean_squares_and_t_values_match_tam(name, groups, at):
    table = birt.item_fit(get_cached_fit("fims", "Rasch", groups=groups), at=at, draws=0)
    for item, expected in load_reference(name)["diagnostics"]["item_fit"][at]["items"].items():
        for column, value in expected.items():
            assert table.loc[item, column] == pytest.approx(
                value, abs=5e-3 if column.endswith("_t") else 1e-4
            )


@CASES
def test_q3_matches_tam(name, groups):
    table = birt.q3(get_cached_fit("fims", "Rasch", groups=groups), draws=0)
    expected, pairs = load_reference(name)["diagnostics"]["q3"], np.triu_indices(14, 1)
    np.testing.assert_allclose(table["q3"], np.array(expected["q3"], float)[pairs], atol=2e-5)
    np.testing.assert_allclose(table["adjusted"], np.array(expected["aq3"], float)[pairs], atol=2e-5)
    assert table.attrs["mean_absolute"] == pytest.approx(expected["mean_abs_aq3"], abs=1e-5)


@CASES
def test_reliabilities_match_tam(name, groups):
    fit, expected = get_cached_fit("fims", "Rasch", groups=groups), load_reference(name)
    assert birt.reliability(fit) == pytest.approx(expected["eap_reliability"], abs=1e-4)
    assert birt.reliability(fit, "wle") == pytest.approx(
        expected["diagnostics"]["wle"]["reliability"], abs=1e-4
    )
