import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import create_responses


@pytest.mark.parametrize("shares_items", [True, False])
def test_mean_item_share_sd_accounts_for_shared_items(shares_items):
    """With the same 30 items, additional countries do not reduce the item sampling error."""
    rng, fits = np.random.default_rng(1), {}
    easiness = rng.normal(size=(6, 30))
    for country in range(6):
        logit = rng.normal(size=(500, 1)) + easiness[0 if shares_items else country]
        frame = pd.DataFrame(1 * (logit > rng.logistic(size=logit.shape)))
        data = create_responses(frame.add_prefix("q" if shares_items else f"q{country}_"))
        fits[country] = birt.Crossed(data, None).fit("ml", seed=1)
    study = birt.VarianceStudy(fits)
    single_country_sd = study.components().xs("item", level="source")["share_sd"].mean()
    actual = study.across_countries().loc[("all", "item"), "mean_sd"]
    assert actual == pytest.approx(
        single_country_sd if shares_items else single_country_sd / np.sqrt(6), rel=0.15
    )
