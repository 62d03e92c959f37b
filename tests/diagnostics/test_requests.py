import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayesirt as birt
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml, simulate_two_groups
from tests.support import create_responses, get_cached_fit, load_dataset

CHECK_OPTIONS = {"draws": 40, **FIT_OPTIONS}
CHECKS = {
    "item_fit": partial(birt.item_fit, by="group"),
    "person_fit": birt.person_fit,
    "q3": birt.q3,
    "residuals": partial(birt.residuals, by="group", kind="bivariate"),
    "dif": partial(birt.dif, by="group"),
    "score_distribution": partial(birt.score_distribution, by="group"),
    "odds_ratios": birt.odds_ratios,
}


def simulate_small_frame():
    return simulate_two_groups(1, np.zeros(6), 150)


@pytest.mark.parametrize("name", CHECKS)
def test_seeded_result_is_invariant_to_weight_scale(name):
    frame = simulate_small_frame().assign(w=np.tile([0, 1.0, 2.5], 100))
    first, second = (
        CHECKS[name](
            fit_ml(create_responses(frame.assign(w=frame["w"] * k), survey=birt.Survey(weight="w"))),
            **CHECK_OPTIONS,
        )
        for k in (1, 1024)
    )
    pd.testing.assert_frame_equal(first, second)
    assert first.attrs["weighted"]


@pytest.mark.parametrize("name", CHECKS)
def test_plots_print_labels_literally(name):
    frame = simulate_small_frame().rename(columns={"q1": r"q$\bad$"}).replace({"group": {"a": r"$\worse$"}})
    table, plot = CHECKS[name](fit_ml(frame), **CHECK_OPTIONS), getattr(birt, f"plot_{name}")
    plot_result = plot(table)
    figure = plot_result if isinstance(plot_result, Figure) else plot_result.figure
    figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].has_data()
    with pytest.raises(birt.ModelError, match=name):
        plot(frame)


def test_the_screening_plot_shows_every_item():
    result = birt.screen(birt.IRT(load_dataset("lsat"), "Rasch"), method="ml", **FIT_OPTIONS)
    assert [label.get_text() for label in birt.plot_screening(result).get_yticklabels()] == list(
        result.items.index
    )


@pytest.mark.parametrize("check", [birt.item_fit, birt.residuals, birt.dif, birt.score_distribution])
def test_grouping_with_one_level_raises(check):
    with pytest.raises(birt.DataError, match="'school' has the single value"):
        check(fit_ml(simulate_small_frame().assign(school="x")), "school")


def test_item_not_administered_to_group_has_nan():
    frame = simulate_small_frame()
    frame.loc[frame["group"] == "b", "q2"] = frame.loc[frame["group"] == "a", "q3"] = np.nan
    fit = fit_ml(frame)
    table = birt.dif(fit, "group", **CHECK_OPTIONS).loc["b"]
    assert table.loc[["q2", "q3"], ["n", "n_reference"]].to_numpy().tolist() == [[0, 150], [150, 0]]
    assert table.loc[["q2", "q3"]].select_dtypes(float).isna().all(axis=None)
    assert table.drop(["q2", "q3"]).notna().all(axis=None)
    for check in (birt.item_fit, birt.residuals):
        rows = check(fit, "group", **CHECK_OPTIONS).loc["b"].loc[["q2"]]
        assert rows.select_dtypes(float).isna().all(axis=None) and not rows[["n", "flag"]].any(axis=None)


def test_too_few_common_items_for_dif():
    frame = simulate_small_frame()
    frame.loc[frame["group"] == "b", ["q1", "q2"]] = frame.loc[frame["group"] == "a", ["q5", "q6"]] = np.nan
    with pytest.warns(birt.FitWarning, match="too few items"):
        assert birt.dif(fit := fit_ml(frame), "group", **CHECK_OPTIONS)["dif"].isna().all()
    assert birt.dif(fit, "group", anchors="q3", **CHECK_OPTIONS)["dif"].notna().sum() == 2


def test_small_group_with_constant_score_is_not_flagged():
    frame = simulate_small_frame().assign(group=["z"] * 4 + ["a"] * 296)
    frame.loc[:3, "q1"] = 1
    table = birt.dif(fit_ml(frame, "2PL"), "group", **CHECK_OPTIONS)
    assert np.isfinite(table["dif_sd"]).all() and not table["flag"].any()


@pytest.mark.parametrize("family", ["1PCL", "3PL", "GRM"])
def test_other_families(family):
    fit = get_cached_fit("timss" if family == "GRM" else "fims", family)
    for table in (
        birt.item_fit(fit, **CHECK_OPTIONS),
        birt.dif(fit, "country", **CHECK_OPTIONS),
        birt.person_fit(fit, **CHECK_OPTIONS),
    ):
        assert np.isfinite(table.select_dtypes(float)).all(axis=None)


def test_new_persons_against_a_saved_calibration(tmp_path):
    fit = get_cached_fit("lsat")
    fit.save(tmp_path / "items.nc", persons=False)
    loaded = birt.load(tmp_path / "items.nc")
    for check in (birt.item_fit, birt.person_fit):
        np.testing.assert_allclose(
            check(loaded, data=fit.data, draws=0)["infit"], check(fit, draws=0)["infit"], atol=1e-3
        )
        with pytest.raises(birt.ModelError, match="data="):
            check(loaded)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(birt.item_fit, draws=5), "at least 40"),
        (partial(birt.odds_ratios, draws=0), "at least 40"),
        (partial(birt.q3, at="eap"), "posterior"),
        (partial(birt.residuals, kind="pairs"), "bivariate"),
        (partial(birt.dif, by="country", reference="NZL"), "not a group"),
        (birt.screen, "takes a model"),
        (lambda fit: birt.person_fit(fit.model), "needs a Fit"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(birt.ModelError, match=message):
        call(get_cached_fit("fims", "Rasch"))
