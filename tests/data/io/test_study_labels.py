"""Small files with the names, labels and codes of PISA 2015 to 2025 and TIMSS 1995 to 2023."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from scipy.special import expit

import bayesirt as birt
from bayesirt.data.io import fixed_width
from bayesirt.errors import DataError
from tests.data.io import writers

NAN = np.nan
BINARY = {0: "0 - No credit", 1: "1 - Full credit"}
PARTIAL = {0: "0 - No credit", 1: "1 - Partial credit", 2: "2 - Full credit"}
OPTIONS = {1: "A", 2: "B", 3: "C", 4: "D"}
STARRED = OPTIONS | {2: "B*", 6: "Not reached", 9: "Omitted or invalid"}
CONSTRUCTED = {10: "Correct response", 79: "Incorrect response", 96: "Not reached", 99: "Omitted or invalid"}


def write_columns(path, persons, columns):
    """`columns` maps each name to its variable label, value labels and values."""
    frame = pd.DataFrame(persons | {name: values for name, (_, _, values) in columns.items()})
    pyreadstat.write_sav(
        frame,
        path,
        column_labels={name: label for name, (label, _, _) in columns.items()},
        variable_value_labels={name: labels for name, (_, labels, _) in columns.items() if labels},
    )
    return path


def write_pisa(directory, columns):
    row_count = len(next(iter(columns.values()))[2])
    persons = {"CNT": "AUT", "CNTSCHID": 1, "CNTSTUID": range(row_count)}
    return write_columns(directory / "cognitive.sav", persons, columns)


def write_timss(path, columns, **overrides):
    row = np.arange(len(next(iter(columns.values()))[2]))
    design = {"TOTWGT": 2.0, "JKZONE": row // 2 % 20 + 1, "JKREP": row % 2}
    persons = {"IDCNTRY": 40, "IDSTUD": row} | design | overrides
    return write_columns(path, {name: value for name, value in persons.items() if value is not None}, columns)


def assert_scores(data, expected):
    assert data.item_ids.tolist() == list(expected)
    np.testing.assert_array_equal(data.to_wide().T, list(expected.values()))


PISA_ITEMS = {
    "math": {
        "CM033Q01S": "Scored Response",
        "PM155Q02": "Coded Paper Response",
        "PM411Q01": "Coded Paper Response",
        "PM411Q01A": "Coded Paper Response",
        "PM192Q01S": "Paper Scored Response",
        "PM192Q01AS": "Paper Scored Response",
        "PM5124Q1A": "Coded Paper Response",
        "PM600PC04": "Coded Paper Response",
        "PMA101Q01C": "Paper Coded Response",
        "CM919Q01zS": "Scored Response",
    },
    "reading": {
        "DR219Q01C": "Coded Response",
        "DR219Q01EC": "Coded Response",
        "PR219Q01S": "Paper Scored Response",
        "R219Q01E": "Coded Paper Response",
        "DR404Q10AC": "Coded Response",
        "DR404Q10BC": "Coded Response",
        "CR545Q03S": "Scored Response",
        "PRPMBL005": "Coded Paper Response",
        "PR930D004S": "Scored Response",
    },
    "science": {
        "S304Q03a": "Coded Paper Response",
        "DS646Q04C": "All Rows Correct",
        "CACERS001Q01S": "Scored Response",
        "CFRAS001Q01S": "Scored Response",
        "PPSES006Q03": "Paper Coded Response",
    },
    "global_competence": {"CG129Q03S": "Scored Response"},
}
PISA_PARTS = {
    "DR219Q01C": ["DR219Q01AC", "DR219Q01CC"],
    "PR219Q01S": ["R219Q01A", "R219Q01C", "R219Q01D"],
    "CR545Q03S": ["CR545Q03SA", "CR545Q03SC"],
    "CG129Q03S": ["CG129Q03aS", "CG129Q03cS"],
}


def test_pisa_items_are_the_scored_columns_excluding_parts(tmp_path):
    tags = {name: tag for items in PISA_ITEMS.values() for name, tag in items.items()}
    tags |= {part: "Scored Response" for parts in PISA_PARTS.values() for part in parts}
    columns = {name: (f"Unit - Q01 ({tag})", BINARY, [0, 1]) for name, tag in tags.items()} | {
        "CR545Q03SA": ("Part A (Scored Response)", {0: "Incorrect", 1: "Correct"}, [1, 0]),
        "PM155Q04C": ("Q04 (Raw Paper Response)", OPTIONS, [1, 2]),
        "PMA101Q01": ("Q01 (Raw Paper Response)", {"A": "0 - No credit", "O": "2 - Full credit"}, ["A", "O"]),
        "CS646Q04W": ("Q04 (All Rows Correct)", {0: "Incorrect", 1: "Correct"}, [0, 1]),
        "CM033Q01TT": ("Q01 (Total Timing)", None, [5123, 871]),
        "CM192Q01S": ("Q01 (Scored Response)", {7: "Not Applicable"}, [7, NAN]),
    }
    path = write_pisa(tmp_path, columns)
    for domain, items in PISA_ITEMS.items():
        assert birt.read_pisa(path, None, domain).item_ids.tolist() == [name.upper() for name in items]
    parts = birt.read_pisa(path, None).items["parts"]
    assert parts[parts != ""].to_dict() == {total: " ".join(p).upper() for total, p in PISA_PARTS.items()}
    assert_scores(birt.read_pisa(path, None, items="CR545*"), {"CR545Q03S": [0, 1]})
    assert_scores(birt.read_pisa(path, None, items="CR545Q03SA"), {"CR545Q03SA": [1, 0]})
    data = birt.read_pisa(path, None, "math", key={"PM155Q02": 0, "P*": None, "*ZS": None})
    assert_scores(data, {"CM033Q01S": [0, 1], "PM155Q02": [1, 0]})


def test_scored_column_of_unknown_domain_is_read_or_reported(tmp_path):
    path = write_pisa(tmp_path, dict.fromkeys(["CM033Q01S", "LDW01"], ("(Scored Response)", BINARY, [0, 1])))
    assert birt.read_pisa(path, None).item_ids.tolist() == ["CM033Q01S", "LDW01"]
    with pytest.raises(DataError, match="'LDW01' have no known domain"):
        birt.read_pisa(path, None, "math")
    assert birt.read_pisa(path, None, "math", key={"LDW01": None}).n_items == 1


def test_pisa_2025_text_codes(tmp_path):
    labels = {"0": "0 - No credit", "1": "1 - Partial credit", "2": "2 - Partial credit"}
    labels |= {"3": "3 - Full credit", "7": "Not Applicable", "r": "Not Reached", "t": "Technical Issue"}
    path = write_pisa(tmp_path, {"DACERS035Q04C": ("(Coded Response)", labels, [*"01237rt", ""])})
    data = birt.read_pisa(path, None, not_reached="wrong")
    assert_scores(data, {"DACERS035Q04C": [0, 1, 2, 3, NAN, 0, NAN, NAN]})
    assert data.describe()["missing_technical_issue"].tolist() == [1]
    assert_scores(birt.read_pisa(path, None, wrong="t"), {"DACERS035Q04C": [0, 1, 2, 3, NAN, NAN, 0, NAN]})


def test_pisa_trend_names_keep_differently_scored_forms_separate(tmp_path):
    computer, paper = [0, 1, NAN, NAN], [NAN, NAN, 1, 0]
    columns = {
        "DR219Q01C": ("(Coded Response)", BINARY, computer),
        "PR219Q01S": ("(Paper Scored Response)", BINARY, paper),
        "CM192Q01S": ("(Scored Response)", BINARY, computer),
        "PM192Q01AS": ("(Paper Scored Response)", PARTIAL, paper),
        "DR055Q03C": ("(Coded Response)", PARTIAL | {1: "1 - No credit"}, [1, 2, NAN, NAN]),
        "R055Q03": ("(Coded Paper Response)", PARTIAL, paper),
    }
    expected = {"R219Q01": [0, 1, 1, 0], "M192Q01": computer, "M192Q01A": paper}
    expected |= {"R055Q03": computer, "R055Q03_PARTIAL": paper}
    assert_scores(birt.read_pisa(write_pisa(tmp_path, columns), None, trend_names=True), expected)


def test_pisa_declared_codes(tmp_path):
    path = write_pisa(tmp_path, {"CM033Q01S": ("(Scored Response)", BINARY, [0, 1, 3, 4, 4])})
    with pytest.raises(DataError, match=r"'CM033Q01S'.*no score for 3, 4.*`missing=`.*`wrong=`"):
        birt.read_pisa(path, None)
    data = birt.read_pisa(path, None, missing=3, wrong=[4])
    assert_scores(data, {"CM033Q01S": [0, 1, NAN, 0, 0]})
    assert data.describe()[["missing_code_3", "wrong_code_4"]].to_numpy().tolist() == [[1, 2]]
    with pytest.raises(DataError, match="in both"):
        birt.read_pisa(path, None, missing=3, wrong=[3, 4])


def test_declared_code_keeps_its_score_where_it_is_an_option(tmp_path):
    columns = {
        "ME72188": ("", STARRED, [1, 2, 5, 8]),
        "ME82727": ("", OPTIONS | {5: "E*"}, [1, 2, 5, 8]),
        "ME82728": ("", None, [1, 2, 5, 8]),
    }
    path = write_timss(tmp_path / "bsaautm8.sav", columns)
    data = birt.read_timss(path, missing=5, wrong=8, key={"ME82728": 5})
    assert_scores(data, {"ME72188": [0, 1, NAN, 0], "ME82727": [0, 0, 1, 0], "ME82728": [0, 0, 1, 0]})


def test_timss_2023_items(tmp_path):
    scores = {0: "Incorrect response", 1: "Correct response", 7: "Incorrect response", 6: "Not reached"}
    columns = {
        "MQ82N07": ("Total length", scores, [0, 1, 7, 6]),
        "SE82200AA": ("State - 110C", STARRED, [1, 2, 2, 2]),
        "SE82200AB": ("State - 25C", STARRED, [1, 2, 2, 2]),
        "SE82200A": ("State (DERIVED)", CONSTRUCTED, [79, 10, 99, 96]),
        "SE82200B": ("Changes", CONSTRUCTED, [10, 10, 79, NAN]),
        "ME82NUM": ("NONRESPONSE INDICATOR", {0: "At least one missing", 1: "Answered all"}, [0, 1, 1, 0]),
        "ME72055_S": ("TIME ON SCREEN (A)", None, [31, 12, 10, 79]),
        "MNEW1": ("An item with an unforeseen name", STARRED, [2, 3, 9, 6]),
    }
    data = birt.read_timss(write_timss(tmp_path / "bsanzlm8.sav", columns))
    expected = {"MQ82N07": [0, 1, 0, NAN], "SE82200A": [0, 1, 0, NAN], "SE82200B": [1, 1, 0, NAN]}
    assert_scores(data, expected | {"MNEW1": [1, 0, 0, NAN]})
    assert data.items["parts"].tolist() == ["", "SE82200AA SE82200AB", "", ""]


def test_key_in_the_variable_label_is_not_used_over_a_star_or_for_a_part(tmp_path):
    columns = {
        "MP52024": ("STARRED (A)", STARRED, [1, 2]),
        "MP52125": ("UNSTARRED (A)", None, [1, 2]),
        "SE62101A": ("PART (B)", None, [1, 2]),
        "SE62101": ("TOTAL (DERIVED) (1)", None, [79, 10]),
    }
    path = write_timss(tmp_path / "bsanzlm7.sav", columns)
    assert_scores(birt.read_timss(path), {"MP52024": [0, 1], "MP52125": [1, 0], "SE62101": [0, 1]})
    with pytest.raises(DataError, match="'SE62101A': no label says"):
        birt.read_timss(path, items="SE62101A")


@pytest.mark.parametrize(
    ("file_name", "cycle", "names", "cluster"),
    [
        ("BSAAUT1.sav", 1995, ["BSMMA01", "BSSET02A"], "JKINDIC"),
        ("bsaautm2.sav", 1999, ["M012001", "S022160"], "JKREP"),
    ],
)
def test_first_timss_cycles(tmp_path, file_name, cycle, names, cluster):
    short_codes = {6: "n. reach.", 7: "not interpretable", 8: "n. admin.", 9: "missing"}
    long_codes = {96: "n.rea.", 90: "crossed out, not interpretable", 98: "not admin.", 99: "missing"}
    columns = {
        names[0]: ("SHADED FRACTION (C)", OPTIONS | short_codes, [3, 1, 4, 3, 6, 7, 8, 9]),
        names[1]: ("EXPLAIN (B)", long_codes, [30, 21, 19, 76, 96, 90, 98, 99]),
        "BSMMAT01": ("PLAUSIBLE VALUE", None, np.arange(8) + 500),
    }
    path = write_timss(tmp_path / file_name, columns, **{"JKREP": None} | {cluster: np.arange(8) % 2})
    data = birt.read_timss(path)
    assert_scores(data, {names[0]: [1, 0, 0, 1, NAN, 0, NAN, 0], names[1]: [3, 2, 1, 0, NAN, 0, NAN, 0]})
    assert data.items["domain"].tolist() == ["math", "science"]
    assert data.describe()[["missing_not_reached", "wrong_invalid", "wrong_omitted"]].eq(1).all(axis=None)
    assert data.survey == birt.Survey.timss(cycle, cluster=cluster)


def test_grades_are_pooled_only_on_request(tmp_path):
    columns = {"BSMMA01": ("", STARRED, [1, 1, 1, 6, 2, 2, 6, 6])}
    path = write_timss(tmp_path / "bsaautm1.sav", columns, IDGRADER=np.repeat([1, 2], 4))
    with pytest.raises(DataError, match=r"countries 40 have students of several grades.*grade=2"):
        birt.read_timss(path)
    upper = birt.read_timss(path, grade=2)
    assert_scores(upper, {"BSMMA01": [1, 1, NAN, NAN]})
    assert upper.describe()["missing_not_reached"].tolist() == [2]
    assert birt.read_timss(path, grade=[1, 2]).persons["IDGRADER"].tolist() == [1] * 4 + [2] * 4
    with pytest.raises(DataError, match=r"IDGRADER.*matches 8"):
        birt.read_timss(path, grade=8)

    paths = [write_timss(tmp_path / f"pop{n}.sav", columns, IDCNTRY=n, IDPOP=n) for n in (1, 2)]
    with pytest.raises(DataError, match="different grades"):
        birt.read_timss(paths, cycle=1995)
    with pytest.raises(DataError, match="which the files lack"):
        birt.read_timss(paths[0], cycle=1995, grade=2)


def test_timss_trend_names_link_modes_and_cycles(tmp_path):
    rng = np.random.default_rng(5)
    difficulty = np.linspace(-1.5, 1.5, 12)
    numbers = [f"520{n:02}" for n in range(12)]
    expected_scores, mean_abilities = [], []
    for stem, country, prefix, mean in [
        ("autm7", 40, "MP", 0),
        ("finm7", 246, "ME", 0.8),
        ("autm6", 40, "M0", 0),
    ]:
        ability = rng.normal(mean, 1, 1000)
        is_correct = rng.random((1000, 12)) < expit(ability[:, None] - difficulty)
        columns = {
            f"{p}{number}": ("", STARRED, np.full(1000, NAN)) for p in ("MP", "ME") for number in numbers
        }
        columns |= {prefix + n: ("", STARRED, 1 + is_correct[:, i]) for i, n in enumerate(numbers)}
        write_timss(tmp_path / f"bsa{stem}.sav", columns, IDCNTRY=country)
        expected_scores.append(is_correct)
        mean_abilities.append(ability.mean())
    assert birt.read_timss(tmp_path / "bsa*m7.sav").n_items == 24
    data = birt.read_timss(birt.DataFile(tmp_path / "bsa*m7.sav", encoding="latin1"), trend_names=True)
    assert data.item_ids.tolist() == [f"M0{number}" for number in numbers]
    np.testing.assert_array_equal(data.to_wide(), np.vstack(expected_scores[:2]))
    earlier = birt.read_timss(tmp_path / "bsaautm6.sav", trend_names=True)
    assert birt.Responses.concat({2015: earlier, 2019: data}, "cycle").common_items("cycle").n_items == 12
    fit = birt.IRT(data.with_survey(None), "Rasch", groups="IDCNTRY").fit("ml", seed=1)
    means = birt.abilities(fit)["ability"].groupby(data.persons["IDCNTRY"]).mean()
    assert means[246] - means[40] == pytest.approx(mean_abilities[1] - mean_abilities[0], abs=0.1)


@pytest.mark.parametrize("suffix", ["sav", "sas7bdat"])
@pytest.mark.parametrize("encoding", [None, "ascii", "latin-1"])
def test_undecodable_labelled_file_error_suggests_encoding(tmp_path, suffix, encoding):
    path = writers.write_table(pd.DataFrame({"id": ["JosQ", "Ann"], "q": [0, 1]}), tmp_path, suffix)
    path.write_bytes(path.read_bytes().replace(b"JosQ", b"J\xe9sa"))
    with pytest.raises(DataError, match=r"`encoding=`.*'latin1'"):
        birt.read_responses(path, "q", "id", encoding=encoding)
    assert birt.read_responses(path, "q", "id", encoding="latin1").person_ids.tolist() == ["Jésa", "Ann"]


def test_fixed_width_file_is_closed_after_an_error(tmp_path, monkeypatch):
    file = writers.write_fixed_width(pd.DataFrame({"id": [1, 2], "q": [0, 1]}), tmp_path / "data.txt")
    file.path.write_bytes(b"10\nx1\n")
    stream = file.path.open("rb")
    monkeypatch.setattr(fixed_width, "open_decompressed", lambda path: stream)
    with pytest.raises(DataError, match="must contain numbers") as error:
        birt.read_responses(file, "q", "id")
    assert error.tb and stream.closed
