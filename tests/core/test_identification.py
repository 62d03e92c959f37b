import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    simulate_logistic_data,
    simulate_logistic_frame,
)


@pytest.mark.parametrize("method", ["ml", "nuts"])
@pytest.mark.parametrize(
    ("family", "item_count", "message"),
    [("Rasch", 1, "2 free.*only 1 "), ("3PL", 3, "9 free.*only 7 "), ("4PL", 4, "16 free.*only 15 ")],
)
def test_more_parameters_than_degrees_of_freedom_raise(family, item_count, message, method):
    with pytest.raises(birt.ModelError, match=message):
        birt.IRT(simulate_logistic_data(1, 500, item_count), family).fit(method)


@pytest.mark.parametrize(
    ("family", "item_count", "fixed"), [("Rasch", 2, {}), ("2PL", 3, {}), ("3PL", 3, {"guessing": 0.1})]
)
def test_just_identified_models_are_accepted(family, item_count, fixed):
    birt.IRT(simulate_logistic_data(1, 500, item_count), family, fixed=fixed).check_data()


def test_booklets_count_each_shared_moment_once():
    frame = simulate_logistic_frame(2, 900, 3)
    frame.iloc[:450, 0] = frame.iloc[450:, 2] = np.nan
    with pytest.raises(birt.ModelError, match=r"6 free.*only 5 "):
        birt.IRT(create_responses(frame)).check_data()


def test_a_disconnected_pair_of_items_is_named():
    frame = simulate_logistic_frame(3, 800, 10)
    frame.iloc[:400, :2] = frame.iloc[400:, 2:] = np.nan
    with pytest.raises(birt.ModelError, match="'q1', 'q2' have 4 free"):
        birt.IRT(create_responses(frame), fixed={"mean": 0}).check_data()


@pytest.mark.parametrize("person_count", [1, 12])
def test_few_persons_can_be_scored_but_not_anchored(person_count):
    fit, data = get_cached_fit("fims"), load_dataset("fims")
    subset = data.select(persons=np.arange(data.n_persons) < person_count)
    with pytest.raises(birt.DataError, match=rf"these {person_count} persons.*data=\.\.\."):
        birt.IRT(subset, anchors=fit).fit()
    expected = birt.abilities(fit)["ability"][:person_count]
    fixed_population_fit = birt.IRT(subset, anchors=fit.items(), fixed={"mean": 0, "sd": 1}).fit("ml")
    for table in (birt.abilities(fit, data=subset), birt.abilities(fixed_population_fit)):
        np.testing.assert_allclose(table["ability"], expected, atol=1e-3)


def test_a_small_anchored_group_is_named():
    frame = simulate_logistic_frame(4, 200)
    anchors = pd.DataFrame({name: frame.attrs[name] for name in ("slope", "intercept")}, frame.columns)
    data = create_responses(frame.assign(track=np.where(frame.index < 2, "rare", "usual")))
    with pytest.raises(birt.DataError, match="groups 'rare' have fewer than 5"):
        birt.IRT(data, groups="track", anchors=anchors).fit("ml")


@pytest.mark.parametrize("column", ["slope", "intercept", "difficulty", "step2"])
def test_conflicting_columns_raise(column):
    fit = get_cached_fit("timss", "GPCM")
    table = fit.items()
    item = table["step2"].dropna().index[0]
    table.loc[item, column] += 0.7
    with pytest.raises(birt.ModelError, match=f"disagree for the items '{item}'"):
        birt.IRT(fit.data, "GPCM", anchors=table)
    with pytest.raises(birt.ModelError, match="disagree"):
        fit.model.simulate(table)


@pytest.mark.parametrize(("name", "family", "method"), [("timss", "GRM", "ml"), ("lsat", "2PL", "nuts")])
def test_rounded_tables_and_posterior_summaries_do_not_conflict(name, family, method):
    table = get_cached_fit(name, family, method).items()
    for anchors in (table, table.round(2), table[["slope", "intercept", "difficulty"]].rename(columns=str)):
        if family != "GRM" or "step1" in anchors:
            birt.IRT(load_dataset(name), family, anchors=anchors)
