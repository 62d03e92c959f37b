import numpy as np
import pytest

import bayesirt as birt
from tests.equating.simulation import FIT_OPTIONS, get_cached_trend, simulate_frames, stack_frames
from tests.support import load_reference, run_example


def test_plotted_values_equal_the_tables():
    actual = get_cached_trend().report(by="state")
    overall = birt.plot_trend(actual).containers[0].lines[0]
    assert overall.get_ydata().tolist() == actual.means.loc["all", "mean"].tolist()
    (last,) = birt.plot_group_means(actual, 2010).containers
    assert last.lines[0].get_xdata().tolist() == actual.means.xs(2010, level=1)["mean"].tolist()
    ax = birt.plot_changes(actual)
    assert ax.get_yticklabels()[4].get_text() == "A: 2000 to 2010"
    assert ax.containers[0].lines[0].get_xdata().tolist() == actual.changes["change"].tolist()
    link = actual.item_links[2005]
    assert birt.plot_link(link).collections[-1].get_offsets()[:, 0].tolist() == link.table["drift"].tolist()
    with pytest.raises(birt.ModelError, match="no occasion 2011"):
        birt.plot_group_means(actual, [2000, 2011])


def test_labels_are_rendered_literally():
    data = stack_frames(dict(zip([r"$\nosuch$", "_b", "c"], simulate_frames(0).values(), strict=True)))
    actual = birt.trend(data, "year", "difference", method="ml", **FIT_OPTIONS)
    for plot in (birt.plot_trend, birt.plot_group_means, birt.plot_changes):
        plot(actual).figure.canvas.draw()
    assert len(birt.plot_group_means(actual).get_legend().get_texts()) == 3


def test_fims_example_matches_sirt(tmp_path):
    link = run_example("link_fims.py", tmp_path)["link"]
    assert link.shift == pytest.approx(-load_reference("fims_link_rasch")["shift"]["mean_mean"], abs=1e-4)


@pytest.mark.slow
def test_trend_example_recovers_the_simulated_effects(tmp_path):
    namespace = run_example("trend.py", tmp_path)
    changes = namespace["result"].changes.loc["all"]
    assert (np.abs(changes["change"] - [-20, -35, -15]) < 2 * changes["se"]).all()
    assert namespace["screening"].log["label"].tolist() == ["m07"]
    assert namespace["drifted"].flagged == ["m28"]
