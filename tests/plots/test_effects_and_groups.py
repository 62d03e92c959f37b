"""`plot_effects`, and item curves by group."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import expit

import bayesirt as birt
from bayesirt import plot_effects, summarise_effects
from tests.diagnostics.simulation import (
    create_dif_effects,
    fit_ml,
    simulate_clustered_sample,
    simulate_groups,
)
from tests.support import create_responses, load_dataset

LABELS = {"a": r"$\notacommand$", "b": "_hidden"}


def simulate_frame():
    frame = simulate_groups(1, 3000, [0, -1], [1, 1], create_dif_effects((2, 10), {(1, 0): 1.0}))
    return frame.assign(group=frame["group"].map(LABELS))


def test_caterpillar_has_sorted_labelled_levels_in_each_panel():
    data = load_dataset("verbal_aggression").dichotomise("right")
    data = data.with_items(data.items[["btype"]].replace({"curse": LABELS["a"]}))
    fit = fit_ml(data, "2PL", formula=["difficulty ~ btype", "slope ~ btype"])
    figure, table = plot_effects(fit, "btype"), summarise_effects(fit, "btype")
    figure.canvas.draw()
    for ax, parameter in zip(figure.axes, ("difficulty", "slope"), strict=True):
        expected = table.loc[parameter, "effect"].sort_values()
        np.testing.assert_allclose(ax.collections[1].get_offsets()[:, 0], expected)
        assert [t.get_text().replace(r"\$", "$") for t in ax.get_yticklabels()] == expected.index.tolist()
    with pytest.raises(birt.ModelError, match="one parameter"):
        plot_effects(fit, "btype", ax=plt.subplots()[1])


def test_caterpillar_of_many_levels_labels_the_extremes():
    fit = birt.Crossed(create_responses(simulate_clustered_sample(2, 300, 5)), "school").fit(
        "ml", seed=1, draws=50
    )
    figure, levels = (
        plot_effects(fit, "school"),
        summarise_effects(fit, "school")["effect"].sort_values().index,
    )
    assert {text.get_text() for text in figure.axes[0].texts} == set(map(str, [*levels[:5], *levels[-5:]]))
    assert figure.get_figheight() <= 8


def test_freed_item_has_a_curve_for_each_group():
    fit = fit_ml(simulate_frame(), "2PL", groups="group", free_by_group={"difficulty": ["q1"]})
    figure = birt.plot_item_curves(fit)
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == fit.data.item_ids.tolist()
    assert len(figure.legends[0].get_texts()) == 3
    assert [len(ax.lines) for ax in figure.axes[:2]] == [4, 3]
    lines, items = figure.axes[0].lines, fit.items().xs("q1", level="item")
    for curve, points, (_, row) in zip(lines[:2], lines[2:], items.iterrows(), strict=True):
        # A band has 300 persons, so two standard errors are up to 0.058.
        for line, tolerance in ((curve, 1e-9), (points, 0.058)):
            theta, score = line.get_data()
            np.testing.assert_allclose(score, expit(row["slope"] * theta + row["intercept"]), atol=tolerance)
    labels = [label.get_text() for label in birt.plot_wright_map(fit).axes[1].get_xticklabels()]
    assert len(labels) == 11 and "q2" in labels and "q1" not in labels


def test_observed_curves_show_dif_but_not_a_difference_in_ability():
    fit = fit_ml(simulate_frame(), "2PL")
    differences = []
    for ax in birt.plot_item_curves(fit, ["q1", "q6"], by="group").axes:
        _, first, second = (line.get_data() for line in ax.lines)
        differences.append(np.interp(0, *first) - np.interp(0, *second))
    assert differences[0] > 0.15 and abs(differences[1]) < 0.05


def test_dif_plot_names_the_parameter_and_the_baseline():
    table = birt.dif(fit_ml(simulate_frame()), "group", parameter="slope", against="pooled", draws=0)
    assert [ax.get_xlabel() for ax in birt.plot_dif(table).axes] == ["Steeper than in all groups pooled"] * 2


def test_dif_plot_names_the_column_and_the_groups():
    frame = simulate_frame().rename(columns={"group": "sex"})
    table = birt.dif(
        fit_ml(frame.replace({"sex": dict(zip(LABELS.values(), (1, 2), strict=True))})), "sex", draws=0
    )
    (ax,) = birt.plot_dif(table).axes
    assert (ax.get_title(), ax.get_xlabel()) == ("sex = 2", "Harder than in sex = 1")
