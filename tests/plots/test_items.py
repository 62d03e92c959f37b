import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import expit

import bayesirt as birt
from tests.support import get_cached_fit, simulate_logistic_frame


def test_item_curves_show_the_model_and_the_data():
    fit, ax = get_cached_fit("fims"), plt.subplots()[1]
    birt.plot_item_curves(fit, "M1PTI2", ax=ax)
    (theta, curve), (observed_theta, observed) = (line.get_data() for line in ax.lines)
    slope, intercept = fit.items().loc["M1PTI2", ["slope", "intercept"]]
    np.testing.assert_allclose(curve, expit(slope * theta + intercept))
    np.testing.assert_allclose(observed, expit(slope * observed_theta + intercept), atol=0.03)


def test_empirical_curves_sum_to_the_category_counts():
    fit = get_cached_fit("timss", "GPCM")
    table = birt.empirical_curves(fit)
    counts = (table["observed"] * table["n"]).groupby(["item", "score"], sort=False).sum()
    np.testing.assert_allclose(counts, fit.data.category_counts[fit.data.category_counts > 0])
    assert (table["observed"] - table["expected"]).abs().mean() < 0.02


def test_information_and_wright_map_draw_the_tables():
    fit = get_cached_fit("timss", "Rasch", groups="country")
    theta, information = birt.plot_information(fit).lines[0].get_data()
    np.testing.assert_allclose(information, birt.information(fit, theta)["information"])
    persons, items = birt.plot_wright_map(fit).axes
    assert [label.get_text() for label in items.get_xticklabels()] == fit.items()[
        "difficulty"
    ].sort_values().index.tolist()
    assert [line.get_label() for line in persons.lines] == ["AUS", "TWN"]
    with pytest.raises(birt.ModelError, match="one item"):
        birt.plot_item_curves(fit, ax=items)


def test_labels_are_not_parsed_as_mathtext():
    labels = [r"$\notacommand$", "_hidden", "a$b", "<c>"]
    fit = birt.IRT(
        birt.Responses.from_wide(simulate_logistic_frame(1, n_items=4).set_axis(labels, axis=1)), "Rasch"
    ).fit("ml")
    ax = birt.plot_information(fit, by_item=True)
    for figure in (birt.plot_item_curves(fit), birt.plot_wright_map(fit), ax.figure):
        figure.canvas.draw()
    assert len(ax.get_legend().get_texts()) == 4
