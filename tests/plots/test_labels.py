"""Users' names and codes in the plots."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager

import bayesirt as birt
from bayesirt.plots.layout import shorten_labels
from tests.support import load_dataset

LONG_LABEL = "I feel confident when I solve problems with {} in my mathematics lessons at school"


def create_fit_table(labels, is_flagged=False):
    return pd.DataFrame({"infit": 1.0, "flag": is_flagged}, pd.Index(labels, name="item"))


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def test_curves_are_labelled_with_the_codes_of_the_file():
    frame = load_dataset("verbal_aggression").to_wide().iloc[:, :4].set_axis(list("abcd"), axis=1) + 1
    data = birt.Responses.from_wide(frame.assign(b=4 - frame["b"]), lowest=1, reverse="b")
    fit = birt.IRT(data, "GPCM").fit("ml", seed=1, draws=10)
    first, second = birt.plot_item_curves(fit, ["a", "b"]).axes
    assert get_legend_texts(first) == ["Code", "1", "2", "3"]
    assert get_legend_texts(second) == ["Code", "3", "2", "1"]
    assert get_legend_texts(birt.plot_wright_map(fit, items="a").axes[1]) == ["Code ≥ 2", "Code ≥ 3"]


def test_curves_of_mapped_codes_are_labelled_with_scores():
    frame = load_dataset("verbal_aggression").to_wide().iloc[:, :4].map({0: 70, 1: 10, 2: 20}.get)
    fit = birt.IRT(birt.Responses.from_wide(frame, key={"*": {70: 0, 10: 1, 20: 2}}), "GPCM").fit(
        "ml", seed=1, draws=10
    )
    assert get_legend_texts(birt.plot_item_curves(fit, frame.columns[0]).axes[0]) == ["Score", "0", "1", "2"]


def test_shortened_labels_remain_distinct():
    labels = [LONG_LABEL.format(topic) for topic in ("fractions", "decimals")]
    assert len(shorten_labels(labels[:1])[0]) == 40
    assert len(set(shorten_labels(labels))) == 2


def test_long_labels_enlarge_a_new_figure_but_not_the_figure_of_ax():
    table = create_fit_table([LONG_LABEL.format(number) for number in range(5)])
    figure = birt.plot_item_fit(table)
    figure.draw_without_rendering()
    assert figure.axes[0].get_window_extent().width / figure.dpi > 5
    user_figure, ax = plt.subplots(figsize=(4, 3))
    birt.plot_item_fit(table, ax=ax)
    assert user_figure.get_size_inches().tolist() == [4, 3]


def test_flagged_items_are_labelled_on_a_thinned_axis():
    is_flagged = np.arange(901) == 501
    ax = birt.plot_item_fit(create_fit_table(np.arange(901), is_flagged)).axes[0]
    assert "501" in [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.filterwarnings("error:Glyph")
def test_characters_outside_the_default_font_use_a_fallback():
    # matplotlib's STIX fonts have this mathematical letter, and DejaVu Sans does not.
    character = "\U0001d49c"
    assert not font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_char_index(ord(character))
    birt.plot_item_fit(create_fit_table([character, "b"])).canvas.draw()
