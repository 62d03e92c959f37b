"""Links and scales with a constant item or an empty category equal those without that item."""

from functools import cache

import numpy as np
import pytest

import bayesirt as birt
from tests.equating.simulation import FIT_OPTIONS, simulate_frames, stack_frames

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Everyone has the same score|Nobody has the score|does not occur)"
)
DEGENERATE_ITEMS = ["q12", "q13"]


@cache
def simulate_occasions():
    """Simulate data in which the middle score of q12 is unobserved and every response to q13 is correct."""
    by_year = simulate_frames(41, steps=2)
    return stack_frames(
        {year: by_year[year].replace({"q12": {1: 2}}).assign(q13=1) for year in (2000, 2005)}, None
    )


@pytest.mark.parametrize("method", ["ml", "map"])
def test_saved_calibrations_give_the_same_link_and_scale(method, tmp_path):
    fits, loaded = [], []
    for year, part in simulate_occasions().split("year").items():
        fits.append(birt.IRT(part, "Rasch").fit(method, **FIT_OPTIONS))
        fits[-1].save(tmp_path / f"{year}.nc", persons=False)
        loaded.append(birt.load(tmp_path / f"{year}.nc"))
    expected, actual = birt.link(*fits), birt.link(*loaded)
    assert (
        actual.table.index.equals(expected.table.index)
        and not actual.table.index.isin(DEGENERATE_ITEMS).any()
    )
    assert (actual.shift, actual.error) == pytest.approx((expected.shift, expected.error))
    assert birt.reporting_scale(loaded[0]).shift == pytest.approx(birt.reporting_scale(fits[0]).shift)


@pytest.mark.parametrize("equating", ["concurrent", "anchor", "difference"])
def test_trend_equals_that_without_the_items(equating):
    data = simulate_occasions()
    actual, expected = (
        birt.trend(responses, "year", equating, method="ml", **FIT_OPTIONS)
        for responses in (data, data.drop(items=DEGENERATE_ITEMS))
    )
    np.testing.assert_allclose(actual.means["mean"], expected.means["mean"], atol=2.5)
    np.testing.assert_allclose(actual.changes["se"], expected.changes["se"], rtol=0.1)
    items = actual.items()
    assert items.xs("q13", level="item")["difficulty"].isna().all()
    assert items.drop(DEGENERATE_ITEMS, level="item")["difficulty_sd"].between(1, 20).all()


# Every item has an empty category, whose gap has a skewed posterior.
@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
def test_item_origin_needs_one_complete_item():
    data = birt.Responses.from_wide(simulate_frames(42)[2000], "q*", max_score=2)
    with pytest.raises(birt.DataError, match="Every item"):
        birt.reporting_scale(birt.IRT(data, "Rasch").fit("map", **FIT_OPTIONS))
