"""Tables, studies over countries and domains, their sensitivity analyses, and the figures."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit

import bayesirt as birt
from tests.support import create_responses, run_example
from tests.variance.support import FIT_OPTIONS, fit_austria, simulate_countries_frame


def simulate_unbalanced_frame():
    """A and B on paper, without q11 and q12; B also lacks q10. q3 gives partial credit."""
    frame = simulate_countries_frame(1)
    frame["mode"] = np.where(frame["country"] < "C", "paper", "computer")
    frame["q3"] += frame["q4"]
    frame.loc[frame["mode"] == "paper", ["q11", "q12"]] = np.nan
    frame.loc[frame["country"] == "B", "q10"] = np.nan
    return frame


@cache
def fit_study(domains=1):
    data = {
        "reading": create_responses(simulate_unbalanced_frame()),
        "$x$": create_responses(simulate_countries_frame(2)),
    }
    return birt.variance_study(dict([*data.items()][:domains]), partial="wrong", method="ml", **FIT_OPTIONS)


def fit_expected_item_variance(frame):
    fit = birt.Crossed(create_responses(frame), "school").fit("ml", **FIT_OPTIONS)
    return pytest.approx(fit.point["sd_item"][0] ** 2, rel=1e-3)


def test_components_are_computed_draw_by_draw():
    fit = fit_austria("nuts")
    pupil, school, item = (fit.get_values(f"sd_{level}")[:, 0] ** 2 for level in ("pupil", "school", "item"))
    table, ratio = birt.variance_components(fit, ci_prob=0.8), item / (pupil + school)
    assert table.index.tolist() == ["pupil", "school", "person", "item", "residual"]
    assert table.loc["item", "share"] == pytest.approx(np.mean(item / (pupil + school + item + np.pi**2 / 3)))
    assert table["share"].drop("person").sum() == pytest.approx(1)
    actual = table.loc["item", ["ratio_lower", "ratio", "ratio_upper"]]
    assert_allclose(actual, np.quantile(ratio, [0.1, 0.5, 0.9]))
    assert_allclose(birt.variance_draws(fit)["ratio"].sel(source="item").values.ravel(), ratio)
    assert_allclose(
        birt.success_probability(fit)["probability"], expit(fit.get_values("grand_intercept")).mean()
    )


def test_mapping_adds_index_levels_in_insertion_order():
    first_fit, second_fit = fit_austria(), fit_austria("ml", True)
    table = birt.variance_components(
        {"b": {2: first_fit, 1: second_fit}, "a": {2: second_fit}}, names=["country", "wave"]
    )
    assert table.index.names == ["country", "wave", "source"]
    assert table.index.droplevel("source").unique().tolist() == [("b", 2), ("b", 1), ("a", 2)]
    assert_frame_equal(table.loc["b", 1], birt.variance_components(second_fit))


def test_study_fits_each_country_separately():
    table = fit_study().estimates().droplevel("domain")
    assert table["n_schools"].tolist() == [20] * 4
    assert table["n_items"].tolist() == [10, 9, 12, 12]
    assert table.loc["C", "var_item"] == fit_expected_item_variance(
        simulate_unbalanced_frame().query("country == 'C'").eval("q3 = q3 // 2")
    )


def test_item_errors_are_shared_across_fits_but_school_errors_are_not():
    # One fit under four keys. Its item draws must be correlated across keys, and the other draws independent.
    fit = fit_austria("nuts")
    summary = birt.VarianceStudy(dict.fromkeys("ABCD", fit)).across_countries().loc["all"]
    single = birt.variance_components(fit)
    assert_allclose(summary["mean"], single["share"])
    assert_allclose(summary.loc["item", "mean_sd"], single.loc["item", "share_sd"], rtol=0.12)
    ratio = birt.VarianceStudy(dict.fromkeys("ABCD", fit)).across_countries("ratio").loc["all"]
    assert_allclose(ratio.loc["school", "mean_sd"], single.loc["school", "ratio_sd"] / 2, rtol=0.12)


def test_common_items_by_mode():
    result = birt.common_item_sensitivity(fit_study(), "mode")
    assert result.pool.loc["reading", "paper"].tolist() == [2, 10, 9, 0, 10]
    assert result.pool.loc["reading", "computer"].tolist() == [2, 12, 12, 2, 10]
    table = result.variants["common"].estimates().droplevel("domain")
    assert table["n_items"].tolist() == [9, 9, 12, 12]
    frame = (
        simulate_unbalanced_frame()
        .query("country == 'A'")
        .eval("q3 = q3 // 2")
        .drop(columns=["q10", "q11", "q12"])
    )
    assert table.loc["A", "var_item"] == fit_expected_item_variance(frame)
    change = result.components()["share_change"].xs("item", level="source").to_numpy()
    assert change[0] != 0
    assert_allclose(change[1:], 0, atol=1e-9)
    assert result.summary().loc[("common", "reading", "item"), "share_abs_change"] == pytest.approx(
        abs(change[0]) / 4
    )


def test_partial_credit_recodings():
    variants, frame = (
        birt.partial_credit_sensitivity(fit_study()).variants,
        simulate_unbalanced_frame().query("country == 'D'"),
    )
    expected = {"right": frame.assign(q3=frame["q3"].clip(0, 1)), "drop": frame.drop(columns="q3")}
    assert list(variants) == list(expected)
    for name, recoded in expected.items():
        assert variants[name].estimates().loc[("D", "reading"), "var_item"] == fit_expected_item_variance(
            recoded
        )


def test_failed_country_does_not_affect_other_fits():
    frame = simulate_countries_frame(3, (0.5, 0.5))
    frame.loc[frame["country"] == "B", "school"] = 1
    with pytest.warns(birt.FitWarning, match="'B'.*one school"):
        actual = birt.variance_study(create_responses(frame), method="ml", **FIT_OPTIONS)
    assert (list(actual.fits), list(actual.failures)) == ([("A", "all")], [("B", "all")])
    assert actual.across_countries()["sd"].isna().all()
    with pytest.raises(birt.DataError, match="No item gives partial credit"):
        birt.partial_credit_sensitivity(actual)
    with pytest.raises(birt.ModelError, match="the study has one"):
        actual.ranges()


def test_components_plot_sorts_by_ratio_and_marks_starred_countries():
    share_ax, ratio_ax = birt.plot_variance_components(fit_study(2), "$x$", starred=["A"]).axes
    share_ax.figure.canvas.draw()
    expected = fit_study(2).components()["ratio"].loc[:, "$x$", "item"].sort_values(ascending=False)
    assert [label.get_text() for label in share_ax.get_yticklabels()] == list(
        expected.index.str.replace("A", "A*")
    )
    assert_allclose(ratio_ax.lines[-1].get_xdata(), expected)
    assert_allclose([bar.get_x() + bar.get_width() for bar in share_ax.containers[-1]], 1)
    with pytest.raises(birt.ModelError, match="domain"):
        birt.plot_variance_components(fit_study(2))


def test_profile_and_success_plots():
    share = fit_study(2).components()["share"].xs("school", level="source").unstack()[fit_study(2).domains]
    mean_line, country_line = birt.plot_variance_profiles(fit_study(2), "school").axes[2].lines
    assert_allclose([mean_line.get_ydata(), country_line.get_ydata()], [share.mean(), share.loc["C"]])
    ax = birt.plot_success_probability(fit_study(2))
    order = [label.get_text() for label in ax.get_yticklabels()]
    assert_allclose(ax.lines[0].get_xdata(), fit_study(2).estimates()["probability"].loc[:, "reading"][order])


def test_design_plot_shows_each_response():
    frame = simulate_unbalanced_frame().query("country == 'A'").sample(frac=1, random_state=1)
    ax = birt.plot_crossed_design(create_responses(frame), "school", n_schools=2, n_pupils=3)
    assert len(ax.collections[-1].get_offsets()) == 2 * 3 * 10
    labels = [int(label.get_text()) for label in ax.texts[:8]]
    assert frame.loc[labels[2:], "school"].tolist() == np.repeat(labels[:2], 3).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("use_input_file", [False, True])
def test_example_script_runs(use_input_file, tmp_path, capsys):
    pd.concat(
        [simulate_unbalanced_frame(), simulate_countries_frame(2).filter(like="q").add_prefix("s")], axis=1
    ).to_csv(tmp_path / "in.csv")
    input_arguments = [
        str(tmp_path / "in.csv"),
        "--items",
        "one=q*",
        "--items",
        "two=sq*",
        "--partial",
        "wrong",
    ]
    arguments = [
        "--method",
        "ml",
        "--folder",
        str(tmp_path / "out"),
        *(input_arguments if use_input_file else ["--sensitivity"]),
    ]
    namespace = run_example("variance.py", *arguments)
    assert "var_pupil" in capsys.readouterr().out
    assert len(namespace["study"].fits) == (8 if use_input_file else 6)
    assert len(list((tmp_path / "out").glob("*.png"))) == (7 if use_input_file else 3)
