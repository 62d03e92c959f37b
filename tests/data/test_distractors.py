"""Chosen options, distractor analysis and Cronbach's alpha."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal
from scipy.special import expit

import bayesirt as birt
from tests.data.io.test_studies import simulate_outcomes, write_timss_files
from tests.support import create_responses, simulate_logistic_frame

KEY = {f"q{number}": "ABCD"[number % 4] for number in range(1, 9)}


def simulate_choices(seed=1, person_count=800, missing_share=0.0):
    rng = np.random.default_rng(seed)
    is_correct = rng.random((person_count, 8)) < expit(rng.normal(0, 1.5, (person_count, 1)))
    offset = np.where(is_correct, 0, rng.integers(1, 4, is_correct.shape))
    frame = pd.DataFrame(np.array(list("ABCD"))[(np.arange(1, 9) + offset) % 4], columns=list(KEY))
    frame = frame.mask(rng.random(frame.shape) < 0.03, "omit").mask(rng.random(frame.shape) < missing_share)
    return frame.assign(group=np.arange(person_count) % 2)


def read_choices(frame, key=KEY):
    return create_responses(frame, key=key, wrong="omit")


def assert_same_analysis(data, expected):
    assert_frame_equal(birt.analyse_distractors(data), birt.analyse_distractors(expected))


def test_statistics_match_pandas():
    frame = simulate_choices()
    table, scores = birt.analyse_distractors(read_choices(frame)), frame[list(KEY)] == pd.Series(KEY)
    assert table.loc["q1"].index.tolist() == ["A", "B", "C", "D", "omit"]
    for (item, option), row in table.iterrows():
        is_chosen = frame[item] == option
        assert row["share"] == pytest.approx(is_chosen.mean())
        assert row["item_rest"] == pytest.approx(is_chosen.corr(scores.drop(columns=item).sum(axis=1)))
        assert row["is_key"] == (option == KEY[item])
    assert not table["flag"].any()


@pytest.mark.parametrize("wrong_key", ["A", "E"])
def test_wrong_key_points_to_the_true_one_under_missing_responses(wrong_key):
    data = read_choices(simulate_choices(missing_share=0.3), KEY | {"q2": wrong_key})
    table = birt.analyse_distractors(data)
    assert table.attrs["likely_keys"] == {"q2": "C"}
    assert table.query("flag").index.tolist() == sorted([("q2", wrong_key), ("q2", "C")])
    np.testing.assert_allclose(table.query("is_key")["item_rest"], data.describe()["item_rest"])


def test_options_follow_subsets_stacking_long_data_and_pickling():
    frame = simulate_choices(missing_share=0.2)
    data, items = read_choices(frame), ["q5", "q2", "q7"]
    subset = data.select(persons=data.person_ids[:300:-1], items=items)
    assert_same_analysis(
        subset, read_choices(frame.iloc[:300:-1][items], {item: KEY[item] for item in items})
    )
    assert_same_analysis(data.split("group")[1], read_choices(frame[1::2]))
    parts = {"a": read_choices(frame[:300]), "b": read_choices(frame.iloc[300:, ::-1])}
    assert_same_analysis(birt.Responses.concat(parts, "wave"), data)
    long = frame[list(KEY)].reset_index(names="person").melt("person", var_name="item", value_name="score")
    assert_same_analysis(birt.Responses.from_long(long, key=KEY, wrong="omit"), data)
    assert_same_analysis(pickle.loads(pickle.dumps(data)), data)
    mixed = birt.Responses.concat({"a": data, "b": data.with_scores(data.cells.score)}, "wave")
    assert_same_analysis(mixed, data)


def test_partial_credit_and_unkeyed_items():
    frame = simulate_choices().assign(q9=lambda table: (table["q1"] == "B") * 1)
    key = KEY | {"q3": {"D": 2, "a": 1, "B": 0, "C": 0}}
    table = birt.analyse_distractors(read_choices(frame, key))
    assert table.index.unique("item").tolist() == list(KEY)
    assert table.loc["q3", "is_key"].to_dict() == {
        "A": False,
        "B": False,
        "C": False,
        "D": True,
        "omit": False,
    }


def test_saving_keeps_only_the_options_of_the_saved_persons(tmp_path):
    frame = simulate_choices(person_count=300)
    frame.loc[0, "q1"], frame.loc[1, "q1"] = "excluded name", "included name"
    fit = birt.IRT(read_choices(frame).drop(persons=[0]), "Rasch").fit("ml", seed=1, progressbar=False)
    fit.save(tmp_path / "whole.nc")
    loaded = birt.load(tmp_path / "whole.nc").data
    assert_same_analysis(loaded, fit.data)
    assert set(loaded.chosen_options.table["label"]) == {*"ABCD", "omit", "included name"}
    fit.save(tmp_path / "calibration.nc", persons=False)
    assert birt.load(tmp_path / "calibration.nc").data.chosen_options is None


def test_timss_keeps_the_options_of_multiple_choice_items(tmp_path):
    frame = write_timss_files(tmp_path, simulate_outcomes(7))
    table = birt.analyse_distractors(birt.read_timss(tmp_path / "bsa*"))
    assert table.query("is_key").index.tolist() == [("ME72090", 2), ("SE72403C", 6)]
    expected = frame["ME72090"].value_counts().drop(6).rename({7: "invalid", 9: "omitted"})
    assert table.loc["ME72090", "n"].to_dict() == expected.to_dict()


def test_data_without_options_raise():
    data = read_choices(simulate_choices())
    with pytest.raises(birt.DataError, match="no chosen options"):
        birt.analyse_distractors(data.with_scores(data.cells.score))
    with pytest.raises(birt.DataError, match="must be Responses"):
        birt.analyse_distractors(simulate_choices())


def test_plot_shows_each_option_and_the_likely_key():
    frame, ax = simulate_choices().replace("D", "_$d$"), Figure().add_subplot()
    key = {item: option.replace("D", "_$d$") for item, option in KEY.items()}
    birt.plot_distractors(read_choices(frame, key | {"q2": "A"}), "q2", ax=ax)
    assert ax.get_title() == "q2\nlikely key: C"
    assert len(ax.get_legend().get_texts()) == 5
    np.testing.assert_allclose(np.sum([line.get_ydata() for line in ax.lines], axis=0), 1)
    (likely_key,) = (line for line in ax.lines if line.get_label() == "C")
    assert (np.diff(likely_key.get_ydata()) > 0).all()


def compute_textbook_alpha(frame):
    return frame.shape[1] / (frame.shape[1] - 1) * (1 - frame.var().sum() / frame.sum(axis=1).var())


def test_alpha_of_complete_data_and_of_booklets():
    frame = simulate_logistic_frame(1, 6000, 12)
    assert create_responses(frame).describe().attrs["alpha"] == pytest.approx(compute_textbook_alpha(frame))
    booklets = [frame.iloc[:3000, :8], frame.iloc[3000:, 4:]]
    expected = np.mean([compute_textbook_alpha(booklet) for booklet in booklets])
    assert create_responses(pd.concat(booklets)).describe().attrs["alpha"] == pytest.approx(
        expected, abs=0.003
    )
    assert np.isnan(create_responses(frame[["q1"]]).describe().attrs["alpha"])


def test_stacking_occasions_keeps_the_chosen_options():
    frame = simulate_choices()
    parts = {1: read_choices(frame[:400]), 2: read_choices(frame[400:])}
    assert_same_analysis(birt.stack_occasions(parts, "occasion"), read_choices(frame))
