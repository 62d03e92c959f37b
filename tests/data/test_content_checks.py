"""Rows that are not persons, columns that are not items, and missing codes above the top score."""

import numpy as np
import pandas as pd
import pytest

from bayesirt.data import Responses, read_responses
from bayesirt.data.score_sample import ScoreSample
from bayesirt.errors import DataError, FitWarning


def simulate_scores(person_count, category_counts, slope=1.4, threshold_scale=1.0, seed=0):
    """Graded responses. A `threshold_scale` that varies by person gives an extreme response style."""
    rng = np.random.default_rng(seed)
    latent = slope * rng.normal(size=(person_count, 1)) + rng.normal(0, 0.7, len(category_counts))
    latent += rng.logistic(size=latent.shape)
    columns = {
        f"q{index}": (latent[:, [index]] > threshold_scale * np.linspace(-3, 3, count + 1)[1:-1]).sum(axis=1)
        for index, count in enumerate(category_counts)
    }
    return pd.DataFrame(columns)


def write_lines(tmp_path, lines):
    (path := tmp_path / "data.csv").write_text("\n".join(lines))
    return path


DERIVED_COLUMNS = {
    "total": lambda scores: scores.sum(axis=1),
    "adjacent subtotal": lambda scores: scores.iloc[:, 2:6].sum(axis=1),
    "interleaved subtotal": lambda scores: scores.iloc[:, ::3].sum(axis=1),
    "total with a reversed item": lambda scores: scores.iloc[:, 1:8].sum(axis=1) + 1 - scores["q0"],
    "total with a dropped item": lambda scores: scores.sum(axis=1) + scores.index % 2,
    "pass or fail": lambda scores: scores.sum(axis=1) >= 6,
    "grade with 0 as the best": lambda scores: np.digitize(scores.sum(axis=1), [8, 5, 3]),
    "sorted class": lambda scores: scores.index // 200,
    "shuffled class": lambda scores: np.random.default_rng(5).integers(0, 9, len(scores)),
    "booklet": lambda scores: scores.index % 7,
}


@pytest.mark.parametrize("name", DERIVED_COLUMNS)
def test_non_item_column_raises_unless_declared(name):
    frame = simulate_scores(600, [2] * 10)
    frame["extra"] = DERIVED_COLUMNS[name](frame)
    with pytest.raises(
        DataError, match=r"^Item 'extra'.*(sum|total|grade|class number).*items=.*max_score=`.$"
    ):
        Responses.from_wide(frame)
    assert Responses.from_wide(frame, "q*").persons.columns.tolist() == ["extra"]
    assert Responses.from_wide(frame, max_score={"extra": 12}).n_items == 11


def test_total_of_a_small_class_with_blanks():
    frame = simulate_scores(18, [2, 2, 3, 2]).mask(np.eye(18, 4, dtype=bool))
    with pytest.raises(DataError, match="'Punkte': it is the sum of the columns 'q0', 'q1', 'q2', 'q3'"):
        Responses.from_wide(frame.assign(Punkte=frame.sum(axis=1)))


def test_total_in_long_data():
    frame = simulate_scores(80, [2] * 5)
    rows = frame.assign(all=frame.sum(axis=1)).rename_axis("person").reset_index().melt("person")
    with pytest.raises(DataError, match="'all': it is the sum"):
        Responses.from_long(rows, "person", "variable", "value")


@pytest.mark.parametrize("category_count", [2, 3, 5])
@pytest.mark.parametrize("mechanism", ["random", "by person", "not reached"])
def test_missing_code_above_the_top_score(category_count, mechanism):
    rng = np.random.default_rng(category_count)
    frame = simulate_scores(1500, [category_count] * 10, seed=category_count)
    is_missing = {
        "random": rng.random(frame.shape) < 0.08,
        "by person": rng.logistic(size=frame.shape) < rng.normal(-3, 1.5, (len(frame), 1)),
        "not reached": np.arange(10) >= rng.integers(4, 25, (len(frame), 1)),
    }[mechanism]
    coded = frame.mask(is_missing, category_count)
    for options in ({}, {"reverse": "q[5-9]"}):
        with pytest.warns(FitWarning, match=f"{category_count} looks like a missing code.*missing="):
            Responses.from_wide(coded, **options)
    assert Responses.from_wide(coded, missing=category_count).n_responses == (~is_missing).sum()
    assert Responses.from_wide(coded, max_score=category_count).n_responses == frame.size


def test_missing_code_on_one_item_is_named_on_the_scale_given():
    frame = simulate_scores(900, [4] * 8) + 1
    frame.loc[::9, "q3"] = 5
    with pytest.warns(FitWarning, match=r"^Item 'q3': 5 looks like a missing code.*max_score=`.$"):
        Responses.from_wide(frame, lowest=1)


def test_two_missing_codes():
    frame = simulate_scores(1200, [2] * 12)
    draws = np.random.default_rng(3).random(frame.shape)
    with pytest.warns(FitWarning, match="2, 3 looks like a missing code"):
        Responses.from_wide(frame.mask(draws < 0.12, 2).mask(draws < 0.06, 3))


def test_missing_code_below_the_scale():
    frame = simulate_scores(1200, [5] * 9, seed=4) + 1
    coded = frame.mask(np.random.default_rng(4).random(frame.shape) < 0.05, 0)
    with pytest.warns(FitWarning, match="0 looks like a missing code"):
        Responses.from_wide(coded)
    assert Responses.from_wide(coded, missing=0, lowest=1).max_score.tolist() == [4] * 9


def test_unordered_categories_are_read_with_a_warning():
    frame = simulate_scores(1500, [3] * 8, seed=6)
    frame["q2"] = frame["q2"].map({0: 0, 1: 2, 2: 1})
    with pytest.warns(FitWarning, match="'q2': 2 looks like a missing code, but is read as a score"):
        np.testing.assert_array_equal(Responses.from_wide(frame).to_wide(), frame)


def test_rows_sorted_by_a_weak_item_are_read_with_a_warning():
    frame = simulate_scores(300, [4] * 8, np.r_[0.1, [1.5] * 7], seed=7).sort_values("q0", kind="stable")
    with pytest.warns(FitWarning, match="'q0': its values form runs.*read as an item"):
        np.testing.assert_array_equal(Responses.from_wide(frame).to_wide(), frame)


def test_numbered_header_within_the_scale_is_read_with_a_warning(tmp_path):
    frame = simulate_scores(40, [5] * 4).set_axis([1, 2, 3, 4], axis=1)
    path = write_lines(tmp_path, [frame.to_csv(index=False)])
    with pytest.warns(FitWarning, match="read as column names"):
        np.testing.assert_array_equal(read_responses(path).to_wide(), frame)


def test_second_header_row_above_one_item(tmp_path):
    rows = [f"R_{number},{'ABC'[number % 3]}" for number in range(30)]
    path = write_lines(tmp_path, ["id,q", "Response ID,Which way?", *rows])
    with pytest.raises(DataError, match=r"Row 'Response ID' \(1 of 31\).*header_rows="):
        read_responses(path, "q", "id", key={"q": "A"})


def test_rest_score_moments_equal_those_of_a_dense_table():
    frame = simulate_scores(200, [3] * 6, 2).mask(np.random.default_rng(8).random((200, 6)) < 0.3)
    data = Responses.from_wide(frame, max_score=2)
    rest = ScoreSample(data.cells, data.max_score, np.ones(6, bool)).compute_rest_scores()
    standardised = (frame - frame.mean()) / frame.std(ddof=0)
    expected = standardised.drop(columns="q1").mean(axis=1)
    np.testing.assert_allclose(rest.sums[1], expected.groupby(frame["q1"]).sum())
    np.testing.assert_allclose(rest.squares[1], (expected**2).groupby(frame["q1"]).sum())


def add_long_item(frame, rng):
    proportion = (frame.sum(axis=1) + 1) / (frame.shape[1] + 2)
    return frame.assign(essay=rng.binomial(6, proportion))


VALID_TABLES = {
    "mixed formats": lambda n, rng: simulate_scores(n, [2] * 6 + [3, 3, 4], seed=rng),
    "Likert": lambda n, rng: simulate_scores(n, [5] * 12, seed=rng),
    "half reverse-keyed": lambda n, rng: simulate_scores(n, [4] * 10, np.tile([1.5, -1.5], 5), seed=rng),
    "extreme responding": lambda n, rng: simulate_scores(
        n, [5] * 10, threshold_scale=rng.lognormal(0, 0.6, (n, 1)), seed=rng
    ),
    "extreme responding on three points": lambda n, rng: simulate_scores(
        n, [3] * 10, threshold_scale=rng.lognormal(0, 0.5, (n, 1)), seed=rng
    ),
    "extreme responding with reverse-keyed items": lambda n, rng: simulate_scores(
        n, [6] * 12, np.tile([1, -1], 6), rng.lognormal(0, 0.6, (n, 1)), rng
    ).floordiv(2),
    "noise": lambda n, rng: pd.DataFrame(rng.integers(0, 3, (n, 40))),
    "near Guttman": lambda n, rng: simulate_scores(n, [2] * 6 + [3] * 3, 9, seed=rng),
    "sorted patterns": lambda n, rng: simulate_scores(n, [2, 2, 3, 2], seed=rng).sort_values(
        ["q0", "q1", "q2"]
    ),
    "repeated patterns": lambda n, rng: simulate_scores(n, [2] * 5 + [3], seed=rng).loc[
        np.arange(n).repeat(2)
    ],
}


@pytest.mark.parametrize("name", VALID_TABLES)
@pytest.mark.parametrize("person_count", [5, 24, 150, 2500])
def test_valid_table_is_read(name, person_count):
    for seed in range(3):
        frame = VALID_TABLES[name](person_count, np.random.default_rng(seed)).reset_index(drop=True)
        np.testing.assert_array_equal(Responses.from_wide(frame).to_wide(), frame)


@pytest.mark.parametrize("person_count", [150, 2500])
def test_long_item_is_read_also_if_rows_are_sorted_by_it(person_count):
    frame = add_long_item(simulate_scores(person_count, [2] * 12), np.random.default_rng(1))
    for table in (frame, frame.sort_values("essay")):
        assert Responses.from_wide(table).items.loc["essay", "max_score"] == 6


def test_missing_code_and_one_based_scale_are_detected_in_small_samples():
    frame = simulate_scores(20, [2] * 8)
    with pytest.raises(DataError, match="'q1': 9 looks like a missing code"):
        Responses.from_wide(frame.assign(q1=[9, *frame["q1"][1:]], essay=np.arange(20) % 11))
    with pytest.raises(DataError, match="lowest=1"):
        Responses.from_wide((simulate_scores(20, [4] * 8) + 1).assign(female=np.arange(20) % 2))
    with pytest.raises(DataError, match=r"^Item 'id'"):
        Responses.from_wide(frame[:4].assign(id=[1, 2, 3, 4]))


CLASS_SCORES = pd.DataFrame(
    [[1, 0, 1, 2], [1, 1, 0, 0], [0, 1, 1, 1], [1, 1, 0, 2], [1, 0, 1, 0], [0, 1, 0, 2], [1, 0, 0, 1]],
    [f"s{number}" for number in range(7)],
    ["q1", "q2", "q3", "q4"],
)


@pytest.mark.parametrize(
    "summary",
    [
        CLASS_SCORES.sum(),
        CLASS_SCORES.mean(),
        CLASS_SCORES.count(),
        (100 * CLASS_SCORES.mean()).round(),
        CLASS_SCORES.max(),
        CLASS_SCORES.median(),
        np.nan,
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_summary_row_with_any_label_raises(summary, is_first):
    row = pd.DataFrame([pd.Series(summary, CLASS_SCORES.columns)], ["Yhteensä"])
    with pytest.raises(DataError, match=r"Row 'Yhteensä' \(. of 8\) is not a person"):
        Responses.from_wide(pd.concat([row, CLASS_SCORES] if is_first else [CLASS_SCORES, row]))


@pytest.mark.parametrize("options", [{}, {"max_score": 10}])
def test_subtotal_rows_without_a_label(options):
    parts = [
        CLASS_SCORES[:4],
        CLASS_SCORES[:4].sum().to_frame().T,
        CLASS_SCORES[4:],
        CLASS_SCORES[4:].sum().to_frame().T,
    ]
    with pytest.raises(DataError, match=r"Row 4 \(5 of 9\).*sums of other rows"):
        Responses.from_wide(pd.concat(parts, ignore_index=True), **options)


def test_several_summary_rows_below_a_large_table():
    frame = simulate_scores(400, [2] * 6)
    with pytest.raises(DataError, match=r"Row 'sum'.*the rows 'mean', 'std'"):
        Responses.from_wide(pd.concat([frame, frame.agg(["sum", "mean", "std"])]))


@pytest.mark.parametrize("options", [list("ABCD"), list("1234"), ["north", "south", "east", "west"]])
@pytest.mark.parametrize("labels", [["Which way?", "And then?", "Why not?"], ["Response"] * 3])
def test_second_header_row(tmp_path, options, labels):
    answers = np.random.default_rng(0).choice(options, (80, 3))
    rows = [f"{number},{number + 0.5},{','.join(row)}" for number, row in enumerate(answers)]
    path = write_lines(tmp_path, ["id,w,q1,q2,q3", f"Id 0,Weight,{','.join(labels)}", *rows])
    with pytest.raises(DataError, match=r"Row 'Id 0' \(1 of 81\).*header_rows="):
        read_responses(path, "q*", "id", key={"q*": options[0]})
    data = read_responses(path, "q*", "id", key={"q*": options[0]}, header_rows=2)
    np.testing.assert_array_equal(data.to_wide(), answers == options[0])
    assert data.persons["w"].tolist() == [number + 0.5 for number in range(80)]


@pytest.mark.parametrize(("row", "index"), [("id,q1,q2", 70), ("KEY,A,B", 0), ("Correct,51,48", 150)])
def test_other_rows_among_options(tmp_path, row, index):
    rows = [f"{number},{'ABC'[number % 3]},{'AB'[number % 2]}" for number in range(150)]
    path = write_lines(tmp_path, ["id,q1,q2", *rows[:index], row, *rows[index:]])
    with pytest.raises(DataError, match=rf"Row '{row.split(',')[0]}' \({index + 1} of 151\)"):
        read_responses(path, person="id", key={"q1": "A", "q2": "B"})


def test_unusual_persons_are_read():
    guest = pd.concat([CLASS_SCORES, pd.DataFrame([[0, 1, 1, 2]], ["guest"], CLASS_SCORES.columns)])
    assert Responses.from_wide(guest).n_persons == 8
    named = CLASS_SCORES.set_axis(["Max", "Ann", "Bo", "Cy", "Di", "Ed", "Flo"]).astype(float)
    named.loc["Max"], named.loc["Flo"] = CLASS_SCORES.max(), np.nan
    assert Responses.from_wide(named).n_persons == 7
    typed = pd.DataFrame({"q1": ["Pariss", "Paris", "Lyon", "Paris"], "q2": ["Rom", "Milan", "Rome", "Rome"]})
    assert Responses.from_wide(typed, key={"q1": "Paris", "q2": "Rome"}).n_persons == 4


def test_second_header_row_of_a_long_file(tmp_path):
    rows = [f"{person},q{item},{'AB'[person * item % 2]}" for person in range(9) for item in range(3)]
    path = write_lines(tmp_path, ["person,item,score", "Pupil,Question,Answer", *rows])
    with pytest.raises(DataError, match=r"Row 'Pupil' .* is not a person"):
        read_responses(path, item="item", score="score", key={"*": "A"})


def test_spreadsheet_error_is_not_a_wrong_option():
    with pytest.raises(DataError, match=r"'#ref!' is a spreadsheet error"):
        Responses.from_wide(pd.DataFrame({"q": ["A", "#REF!", "B"]}), key={"q": "A"})


def test_row_of_maxima_among_names():
    frame = CLASS_SCORES.set_axis(["Max points", "Ann", "Bo", "Cy", "Di", "Ed", "Flo"])
    frame.loc["Max points"] = CLASS_SCORES.max()
    with pytest.raises(DataError, match=r"Row 'Max points'.*each item's maximum"):
        Responses.from_wide(frame)
