"""Files written in the layouts of PISA, TIMSS and the Item Response Warehouse, from known outcomes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal
from scipy.linalg import hadamard

from bayesirt.data import DataFile, Responses, read_irw, read_pisa, read_timss
from bayesirt.errors import DataError, FitWarning
from bayesirt.survey import Survey, estimate
from tests.data.io.writers import build_sas_syntax, write_fixed_width

NAN = np.nan
PERSON_COUNT = 160
NOT_ADMINISTERED, NOT_REACHED, OMITTED, INVALID = -1, -2, -3, -4


def simulate_outcomes(seed, maxima=(1, 2, 1, 1, 1)):
    rng = np.random.default_rng(seed)
    probability = rng.beta(2, 2, PERSON_COUNT)
    scores = np.column_stack([rng.binomial(max_score, probability) for max_score in maxima])
    nonresponse_types = rng.choice([NOT_ADMINISTERED, NOT_REACHED, OMITTED, INVALID], scores.shape)
    return np.where(rng.random(scores.shape) < 0.3, nonresponse_types, scores)


def score_outcomes(outcomes, not_reached="missing", omitted="wrong"):
    missing_outcomes = [
        NOT_ADMINISTERED,
        *[NOT_REACHED] * (not_reached == "missing"),
        *[OMITTED] * (omitted == "missing"),
    ]
    return np.where(np.isin(outcomes, missing_outcomes), NAN, np.maximum(outcomes, 0))


def encode_outcomes(outcomes, by_item):
    """Each outcome as one of its item's codes, cycling through them by row."""
    return pd.DataFrame(
        {
            name: [codes[outcome][row % len(codes[outcome])] for row, outcome in enumerate(column)]
            for (name, codes), column in zip(by_item.items(), outcomes.T, strict=True)
        }
    )


def create_student_table(ids, replicate):
    school = np.arange(PERSON_COUNT) % 80 // 4
    weight = 10.0 + school + np.arange(PERSON_COUNT) // 80
    signs = hadamard(128)[1 + school // 2, :80] * np.where(school % 2, 1, -1)[:, None]
    replicates = {f"{replicate}{r + 1}": weight * (1 + signs[:, r] / 2) for r in range(80)}
    escs = np.where(np.arange(PERSON_COUNT) % 9, np.arange(PERSON_COUNT) / 100 - 0.8, 9999).round(2)
    values = np.random.default_rng(0).normal(500, 100, PERSON_COUNT).round(2)
    return ids.join(pd.DataFrame({"ESCS": escs, "PV1MATH": values, "W_FSTUWT": weight} | replicates))


COUNTRY = np.repeat(["AUT", "FIN"], 80)
OLD_IDS = pd.DataFrame(
    {
        "CNT": COUNTRY,
        "SCHOOLID": [f"{n % 80 // 4 + 1:05}" for n in range(PERSON_COUNT)],
        "StIDStd": [f"{n % 80 + 1:05}" for n in range(PERSON_COUNT)],
    }
)
NEW_IDS = pd.DataFrame(
    {
        "CNT": COUNTRY,
        "CNTSCHID": 4e6 + np.arange(PERSON_COUNT) // 4,
        "CNTSTUID": 4e6 + np.arange(PERSON_COUNT),
    }
)
OLD_NAMES = ["M033Q01", "M155Q02D", "M034Q01T", "R102Q04A", "S256Q01"]
NEW_NAMES = ["CM033Q01S", "DM155Q02C", "CMA125Q01S", "DR055Q03C", "DS256Q01C"]
CREDIT = ["No credit", "Full credit"], ["No credit", "Partial credit", "Full credit"]


def create_credit_labels(codes):
    names = CREDIT[2 in codes]
    return {code: f"{code} - {names[score]}" for score in codes if score >= 0 for code in codes[score]}


def write_pisa_to_2012(directory, outcomes, dialect="spss", raw=False, credits=True):
    if raw:
        nonresponse_codes = {NOT_ADMINISTERED: ["7"], NOT_REACHED: ["r"], OMITTED: ["9"], INVALID: ["8"]}
        response_codes = [
            {0: "123", 1: "4"},
            {0: "AB", 1: "GH", 2: "O"},
            {0: "012", 1: "3"},
            {0: "0", 1: "1"},
        ]
        codes = {
            name: nonresponse_codes | item_codes
            for name, item_codes in zip(OLD_NAMES, [*response_codes, {0: "134", 1: "2"}], strict=True)
        }
        shared_labels = {"7": "N/A", "8": "M/R", "9": "Missing", "r": "Not reached"}
        labels = {
            name: shared_labels | (create_credit_labels(item_codes) if credits else {})
            for name, item_codes in codes.items()
        }
        labels["M155Q02R"], labels["R111Q06A"] = {"1": "Full credit"}, {"1": "No credit"}
    else:
        item_codes = {
            NOT_ADMINISTERED: "7",
            NOT_REACHED: "8",
            OMITTED: "0",
            INVALID: "0",
            0: "0",
            1: "1",
            2: "2",
        }
        codes = dict.fromkeys(OLD_NAMES, item_codes)
        shared_labels = {"0": "Score 0", "1": "Score 1", "2": "Score=2", "7": "N/A", "8": "Unreached"}
        labels = dict.fromkeys(codes, shared_labels)
    frame = OLD_IDS.assign(BOOKID=3).join(encode_outcomes(outcomes, codes)).assign(S408QNA="9", M155Q02R="1")
    frame = frame.assign(R111Q06A="1") if raw and credits else frame
    labels = {name: labels[name] for name in labels if name in frame}
    students = create_student_table(OLD_IDS.rename(columns=str.upper), "W_FSTR")[::-1]
    return (
        write_fixed_width(
            frame, directory / "cognitive.txt", dialect, labels, {name: ["7"] for name in codes}
        ),
        write_fixed_width(students, directory / "students.txt", dialect, missing={"ESCS": [9997, 9999]}),
    )


def write_pisa_from_2015(directory, outcomes, suffix="sav", paper=False):
    one_digit_codes = {NOT_ADMINISTERED: [NAN, 5, 7], NOT_REACHED: [6], OMITTED: [9], INVALID: [8]}
    two_digit_codes = {kind: [code + 90 for code in codes] for kind, codes in one_digit_codes.items()}
    response_codes = [
        one_digit_codes | {0: [0], 1: [1]},
        two_digit_codes | {0: [1, 2], 1: [11, 12], 2: [21]},
        two_digit_codes | {0: [0], 1: [11, 12]},
        one_digit_codes | {0: [0, 1], 1: [2]},
        one_digit_codes | {0: [0], 1: [1, 2]},
    ]
    codes = dict(zip(NEW_NAMES, response_codes, strict=True))
    nonresponse_labels = ["Valid Skip", "Not Reached", "Not Applicable", "Invalid", "No Response"]
    missing_codes = {
        name: range(item_codes[NOT_REACHED][0] - 1, item_codes[OMITTED][0] + 1)
        for name, item_codes in codes.items()
    }
    labels = {
        name: create_credit_labels(codes[name])
        | dict(zip(missing_codes[name], nonresponse_labels, strict=True))
        for name in codes
    }
    frame = NEW_IDS.assign(BOOKID=3.0).join(encode_outcomes(outcomes, codes))
    frame = frame.assign(CM033Q01T=5123.0, CM033Q01A=2.0, CM033Q01VS=1.0, DM192Q01RC=3.0, CR570Q04SC=1.0)
    frame["PM033Q01S"], labels["PM033Q01S"] = NAN, labels["CM033Q01S"]
    if paper:
        frame["PM033Q01S"] = frame["CM033Q01S"].where(frame["CNT"] == "FIN")
        frame["CM033Q01S"] = frame["CM033Q01S"].where(frame["CNT"] != "FIN")
    students = create_student_table(NEW_IDS, "W_FSTURWT")[::-1]
    paths = directory / f"CY08MSP_STU_COG.{suffix}", directory / f"CY08MSP_STU_QQQ.{suffix}"
    if suffix.lower() == "sav":
        ranges = {
            name: [{"lo": min(item_codes), "hi": max(item_codes)}]
            for name, item_codes in missing_codes.items()
        }
        pyreadstat.write_sav(
            frame,
            paths[0],
            variable_value_labels=labels,
            missing_ranges=ranges,
            column_labels={"CM033Q01S": "A room"},
        )
        pyreadstat.write_sav(students, paths[1], missing_ranges={"ESCS": [9999]})
        return paths
    for name in codes:
        frame[name] = frame[name].astype(object).replace(dict(zip(missing_codes[name], "VRNIM", strict=True)))
        labels[name] |= {".": "Missing", ".R": "Not Reached", ".M": "No Response"}
    pyreadstat.write_sas7bdat(frame, paths[0], missing_user_values={name: list("VRNIM") for name in codes})
    students["ESCS"] = students["ESCS"].astype(object).replace({9999: "M"})
    pyreadstat.write_sas7bdat(students, paths[1], missing_user_values={"ESCS": ["M"]})
    (directory / "formats.sas").write_text(build_sas_syntax({}, labels, {}))
    return DataFile(paths[0], directory / "formats.sas"), paths[1]


LAYOUTS = {
    "scored text": (write_pisa_to_2012, {}),
    "scored text with SAS syntax": (write_pisa_to_2012, {"dialect": "sas"}),
    "unscored text": (write_pisa_to_2012, {"raw": True}),
    "unscored text with SAS syntax": (write_pisa_to_2012, {"raw": True, "dialect": "sas"}),
    "SPSS": (write_pisa_from_2015, {}),
    "SAS": (write_pisa_from_2015, {"suffix": "sas7bdat"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pisa_recovers_outcomes_and_design(tmp_path, layout):
    outcomes = simulate_outcomes(1)
    writer, options = LAYOUTS[layout]
    files = writer(tmp_path, outcomes, **options)
    data = read_pisa(*files, keep=["escs", "PV*MATH"])
    assert data.item_ids.tolist() == (OLD_NAMES if writer is write_pisa_to_2012 else NEW_NAMES)
    assert data.max_score.tolist() == [1, 2, 1, 1, 1]
    assert data.items["domain"].tolist() == ["math"] * 3 + ["reading", "science"]
    np.testing.assert_array_equal(data.to_wide(), score_outcomes(outcomes))
    np.testing.assert_array_equal(
        data.describe()["missing_not_reached"], (outcomes == NOT_REACHED).sum(axis=0)
    )
    np.testing.assert_array_equal(
        read_pisa(*files, not_reached="wrong").to_wide(), score_outcomes(outcomes, "wrong")
    )
    if layout.startswith("scored"):
        with pytest.raises(DataError, match="no code for omitted"):
            read_pisa(*files, omitted="missing")
    else:
        np.testing.assert_array_equal(
            read_pisa(*files, omitted="missing").to_wide(), score_outcomes(outcomes, omitted="missing")
        )

    truth = create_student_table(OLD_IDS, "R")
    np.testing.assert_array_equal(data.persons["ESCS"], truth["ESCS"].replace(9999, NAN))
    means = [np.average(truth["PV1MATH"], weights=truth[name]) for name in truth.loc[:, "W_FSTUWT":]]
    error = np.sqrt(((np.array(means[1:]) - means[0]) ** 2).sum() / 20)
    np.testing.assert_allclose(estimate(data, "PV1MATH", "mean")[["estimate", "se"]], [[means[0], error]])


def test_pisa_subsets(tmp_path):
    outcomes = simulate_outcomes(2)
    files = write_pisa_from_2015(tmp_path, outcomes, paper=True)
    data = read_pisa(*files, "math", countries="aut", weight_scaling="equal")
    np.testing.assert_array_equal(data.to_wide(), score_outcomes(outcomes)[:80, :3])
    assert data.survey == Survey.pisa(weight_scaling="equal")
    assert data.items.loc["CM033Q01S", ["label", "unit"]].tolist() == ["A room", "M033"]
    assert data.persons.columns[:5].tolist() == ["CNT", "CNTSCHID", "CNTSTUID", "BOOKID", "W_FSTUWT"]
    subset = read_pisa(files[0], None, items="cm*", key={"CMA125Q01S": None})
    assert (subset.item_ids.tolist(), subset.survey) == (["CM033Q01S"], None)


def test_trend_names_link_cycles_and_modes(tmp_path):
    outcomes = simulate_outcomes(3)
    old = read_pisa(*write_pisa_to_2012(tmp_path, outcomes), trend_names=True)
    new = read_pisa(*write_pisa_from_2015(tmp_path, outcomes, paper=True), trend_names=True)
    np.testing.assert_array_equal(new.to_wide(), score_outcomes(outcomes))
    both = Responses.concat({2009: old, 2022: new}, "cycle")
    assert both.common_items("cycle").item_ids.tolist() == ["M033Q01", "M155Q02", "S256Q01"]
    assert both.design.n_replicates == 160
    with pytest.raises(DataError, match="differ in their highest score"):
        key = {"PM033Q01S": {0: 0, 1: 2}}
        read_pisa(*write_pisa_from_2015(tmp_path, outcomes, paper=True), trend_names=True, key=key)


def test_pisa_without_credit_labels_needs_a_key(tmp_path):
    outcomes = simulate_outcomes(4)
    files = write_pisa_to_2012(tmp_path, outcomes, raw=True, credits=False)
    with pytest.raises(DataError, match=r"'M033Q01': no label says.*key=.*'M155Q02D', 'M034Q01T'"):
        read_pisa(*files, "math")
    key = {"m033q01": 4, "M155Q02D": {"A": 0, "B": 0, "G": 1, "H": 1, "O": 2}, "M034Q01T": 3, "S256Q01": 2}
    np.testing.assert_array_equal(
        read_pisa(*files, "math", key=key).to_wide(), score_outcomes(outcomes)[:, :3]
    )


def test_student_file_may_omit_only_students_without_responses(tmp_path):
    outcomes = simulate_outcomes(5)
    outcomes[-3:, :3], outcomes[-3:, 3] = NOT_ADMINISTERED, 1
    files = write_pisa_to_2012(tmp_path, outcomes)
    files[1].path.write_bytes(b"".join(files[1].path.read_bytes().splitlines(True)[3:]))
    assert read_pisa(*files, "math").n_persons == PERSON_COUNT - 3
    with pytest.raises(DataError, match="no row for 'FIN/00020/00078'"):
        read_pisa(*files, "reading")


def test_invalid_pisa_input_raises(tmp_path):
    outcomes = simulate_outcomes(6)
    (tmp_path / "raw").mkdir()
    raw, _ = write_pisa_to_2012(tmp_path / "raw", outcomes, raw=True, credits=False)
    cognitive, students = write_pisa_to_2012(tmp_path, outcomes)
    sas, sas_students = write_pisa_from_2015(tmp_path, outcomes, "sas7bdat")
    for files, options, message in [
        (
            (DataFile(raw.path, cognitive.syntax), students),
            {},
            "labels give no score for .*belongs to the data",
        ),
        ((sas.path, sas_students), {}, "format file"),
        ((students, cognitive), {}, "No column is named like an item"),
        ((cognitive.path, students), {}, "syntax"),
        ((cognitive, students), {"domain": "maths"}, "Did you mean 'math'"),
        ((cognitive, students), {"countries": ["AUT", "AUS"]}, "No country matches 'AUS'"),
        ((cognitive, students), {"not_reached": "zero"}, "'missing' or 'wrong'"),
        ((cognitive, students), {"key": {"*": None}}, "leave no item"),
        ((cognitive, students), {"keep": "ESC"}, "Did you mean 'ESCS'"),
        ((cognitive, students), {"key": {"M033Q02": 1}}, "No item for `key=` matches"),
    ]:
        with pytest.raises(DataError, match=message):
            read_pisa(*files, **options)


TIMSS_NAMES = ["ME72090", "ME72055", "M041300Z", "SE72403C", "SQ82T03A"]


def write_timss_files(directory, outcomes, suffix="sav", cycle=7, zones=10):
    one_digit_codes = {NOT_ADMINISTERED: [NAN], NOT_REACHED: [6], OMITTED: [9], INVALID: [7]}
    two_digit_codes = {NOT_ADMINISTERED: [NAN], NOT_REACHED: [96], OMITTED: [99], INVALID: [90]}
    response_codes = [
        one_digit_codes | {0: [1, 3, 4], 1: [2]},
        two_digit_codes | {0: [70, 79], 1: [10, 11], 2: [20]},
        two_digit_codes | {0: [79], 1: [10, 19]},
        two_digit_codes | {0: [1, 2, 3, 4, 5], 1: [6]},
        one_digit_codes | {0: [0], 1: [1]},
    ]
    codes, labels = dict(zip(TIMSS_NAMES, response_codes, strict=True)), {}
    for name, item_codes in codes.items():
        score_by_code = {code: score for score in item_codes if score >= 0 for code in item_codes[score]}
        if name in ("ME72090", "SE72403C"):
            labels[name] = {code: "ABCDEF"[code - 1] + "*" * score for code, score in score_by_code.items()}
        else:
            labels[name] = {
                code: f"{'' if score else 'IN'}CORRECT RESPONSE" for code, score in score_by_code.items()
            }
        labels[name] |= {
            item_codes[NOT_REACHED][0]: "NOT REACHED",
            item_codes[OMITTED][0]: "Omitted or invalid",
        }
        labels[name][item_codes[INVALID][0]] = "INVALID RESPONSE"
    row = np.arange(PERSON_COUNT)
    ids = pd.DataFrame(
        {"IDCNTRY": np.repeat([40, 246], 80), "IDSTUD": 10101 + row % 80, "IDSCHOOL": row % 80 // 4}
    )
    design = {"TOTWGT": 5.0 + row % 7, "JKZONE": row // 2 % zones + 1, "JKREP": row % 2}
    frame = ids.assign(**design, BSMMAT01=np.random.default_rng(1).normal(500, 100, PERSON_COUNT))
    frame = frame.join(encode_outcomes(outcomes, codes)).assign(ME72055A=1, M041300A=10, ME72090_S=31)
    labels |= {"ME72055A": {1: "A*", 2: "B"}}
    for country, part in zip(["aut", "fin"], [frame[:80], frame[80:]], strict=True):
        path = directory / f"bsa{country}m{cycle}.{suffix}"
        if suffix == "sav":
            pyreadstat.write_sav(
                part.rename(columns=str.lower) if country == "fin" else part,
                path,
                variable_value_labels=labels | {name.lower(): by_code for name, by_code in labels.items()},
            )
        else:
            for name, item_codes in codes.items():
                letters = {
                    item_codes[NOT_REACHED][0]: "R",
                    item_codes[OMITTED][0]: NAN,
                    item_codes[INVALID][0]: NAN,
                }
                part = part.assign(
                    **{name: [letters.get(code, code) if code == code else "A" for code in part[name]]}
                )
            pyreadstat.write_sas7bdat(part, path, missing_user_values={name: list("AR") for name in codes})
        context = part[["IDCNTRY", "IDSTUD"]].assign(BSBG04=part["IDSTUD"] % 2 * 8 + 1)[::-1]
        pyreadstat.write_sav(
            context,
            directory / f"bsg{country}m{cycle}.sav",
            variable_value_labels={"BSBG04": {9: "Omitted or invalid"}},
        )
    return frame


@pytest.mark.parametrize("suffix", ["sav", "sas7bdat"])
@pytest.mark.parametrize("not_reached", ["missing", "wrong"])
def test_timss_recovers_outcomes(tmp_path, suffix, not_reached):
    outcomes = simulate_outcomes(7)
    frame = write_timss_files(tmp_path, outcomes, suffix)
    key = {"ME72090": 2, "SE72403C": 6, "SQ82T03A": 1} if suffix != "sav" else None
    data = read_timss(
        tmp_path / "bsa*", students=tmp_path / "bsg*", keep="BSBG04", key=key, not_reached=not_reached
    )
    assert data.item_ids.tolist() == TIMSS_NAMES
    assert data.max_score.tolist() == [1, 2, 1, 1, 1]
    assert data.person_ids[[0, 80]].tolist() == ["40/10101", "246/10101"]
    np.testing.assert_array_equal(data.to_wide(), score_outcomes(outcomes, not_reached))
    np.testing.assert_array_equal(data.persons["BSBG04"], np.where(frame["IDSTUD"] % 2, NAN, 1))


@pytest.mark.parametrize(("cycle", "factors"), [(5, [(0, 2)]), (7, [(0, 2), (2, 0)])])
def test_timss_standard_errors_depend_on_the_cycle_with_independent_countries(tmp_path, cycle, factors):
    frame = write_timss_files(tmp_path, simulate_outcomes(8), cycle=cycle)
    variances = []
    for _, part in frame.groupby("IDCNTRY"):
        value, weight, zone = part["BSMMAT01"], part["TOTWGT"], part["JKZONE"]
        means = [
            np.average(value, weights=weight * np.where(zone == z, np.take(by_half, part["JKREP"]), 1))
            for z in zone.unique()
            for by_half in factors
        ]
        variances.append(((np.array(means) - np.average(value, weights=weight)) ** 2).sum() / len(factors))
    data = read_timss(sorted(tmp_path.glob("bsa*")), "math", keep="BSMMAT*")
    np.testing.assert_allclose(estimate(data, "BSMMAT01", "mean", by="IDCNTRY")["se"] ** 2, variances)
    difference = estimate(data, "BSMMAT01", "mean", by="IDCNTRY", against=40)
    np.testing.assert_allclose(difference["se"] ** 2, [sum(variances)])


def test_timss_takes_the_number_of_zones_from_the_data(tmp_path):
    frame = pd.DataFrame({"IDCNTRY": 40, "IDSTUD": range(250), "TOTWGT": 1.5, "ME72002": [10, 79] * 125})
    frame = frame.assign(JKZONE=frame["IDSTUD"] // 2 + 1, JKREP=frame["IDSTUD"] % 2)
    pyreadstat.write_sav(frame, tmp_path / "bsaautm8.sav")
    assert read_timss(tmp_path / "bsaautm8.sav").design.n_replicates == 250


def test_timss_countries_may_differ_in_items(tmp_path):
    outcomes = simulate_outcomes(9)
    frame = write_timss_files(tmp_path, outcomes)
    pyreadstat.write_sav(frame[:80].drop(columns=["ME72090", "ME72055A"]), tmp_path / "bsaautm7.sav")
    outcomes[:80, 0] = NOT_ADMINISTERED
    key = {
        name: {10: 1, 11: 1, 19: 1, 20: max_score, 70: 0, 79: 0, 90: 0, 96: None, 99: 0}
        for name, max_score in [("ME72055", 2), ("M041300Z", 1)]
    }
    data = read_timss(tmp_path / "bsa*", "math", key=key).select(items=TIMSS_NAMES[:3])
    np.testing.assert_array_equal(data.to_wide(), score_outcomes(outcomes)[:, :3])
    assert read_timss(tmp_path / "bsafinm7.sav", items="ME72055A").item_ids.tolist() == ["ME72055A"]


def test_invalid_timss_input_raises(tmp_path):
    for suffix, cycle in [("sav", 6), ("sav", 7), ("sas7bdat", 7)]:
        write_timss_files(tmp_path, simulate_outcomes(0), suffix, cycle)
    (tmp_path / "bsafinm6.sav").rename(tmp_path / "finland.sav")
    assert read_timss(tmp_path / "finland.sav", cycle=2011).survey == Survey.timss(2011)
    for pattern, message in {
        "bsaaut*.sav": "different grades or cycles",
        "finland.sav": "cycle=",
        "bsaautm7.sas7bdat": "'ME72090': no label says.*key=",
        "asa*": "No file matches",
        "bsgautm7.sav": "named like an item",
    }.items():
        with pytest.raises(DataError, match=message):
            read_timss(tmp_path / pattern)


def create_irw_table():
    rows = pd.MultiIndex.from_product([["a", "b", "c"], [1, 2], ["x", "y"]], names=["id", "wave", "item"])
    frame = rows.to_frame(index=False).assign(
        resp=[1, 2, 3, 3, 2, 1, 2, 2, 3, NAN, 1, 2], rt=np.arange(12) / 3
    )
    return frame.assign(cov_age=np.repeat([9, 8, 7], 4), item_family=["f", "g"] * 6)


@pytest.mark.parametrize("as_file", [False, True])
def test_irw_wave_selection_and_covariates(tmp_path, as_file):
    source = create_irw_table()
    if as_file:
        source.to_csv(source := tmp_path / "table.csv", na_rep="NA", index=False)
    with pytest.raises(DataError, match=r"'wave': 1, 2.*where=\{'wave': 1\}.*person=\['id', 'wave'\]"):
        read_irw(source)
    with pytest.warns(FitWarning, match="start at 1"):
        data = read_irw(source, where={"wave": "2"})
    np.testing.assert_array_equal(data.to_wide(), [[2, 2], [1, 1], [0, 1]])
    assert data.persons["cov_age"].tolist() == [9, 8, 7]
    assert data.items["item_family"].tolist() == ["f", "g"]
    waves = read_irw(source, person=["id", "wave"], lowest=1)
    assert (waves.n_persons, waves.n_responses) == (6, 11)
    with pytest.raises(DataError, match="No value of 'wave' matches 3"):
        read_irw(source, where={"wave": 3})


def test_irw_varying_covariates_warn():
    frame = create_irw_table().assign(cov_mood=range(12))
    frame.loc[0, "cov_age"] = NAN
    with pytest.warns(FitWarning, match="'cov_mood' vary"):
        assert read_irw(frame, where={"wave": 1}, lowest=1).persons["cov_age"].tolist() == [9, 8, 7]


def test_irw_never_pools_or_averages_occasions():
    frame = create_irw_table()
    with pytest.raises(DataError, match="'wave'"):
        read_irw(frame[(frame["wave"] == 1) == (frame["item"] == "x")])
    rated = frame.rename(columns={"wave": "rater"})
    with pytest.raises(DataError, match="'rater'"):
        read_irw(rated)
    assert read_irw(rated, item=["item", "rater"], lowest=1).n_items == 4
    with pytest.raises(DataError, match="more than one row"):
        read_irw(frame.drop(columns="wave"))
    with pytest.raises(DataError, match="whole numbers"):
        read_irw(frame.assign(resp=frame["rt"]), where={"wave": 1})
    binary = frame.assign(resp=frame["resp"] % 2)
    assert_frame_equal(
        read_irw(binary, where={"wave": 1}).to_wide(),
        binary[binary["wave"] == 1].pivot(index="id", columns="item", values="resp"),
        check_names=False,
    )


@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")  # Three items give imprecise estimates.
def test_documentation_examples_run_with_the_public_file_names(tmp_path, monkeypatch):
    docs = Path(__file__).parents[3] / "docs"
    page = "\n".join((docs / name).read_text(encoding="utf-8") for name in ("files.md", "studies.md"))
    monkeypatch.chdir(tmp_path)
    outcomes = simulate_outcomes(10)
    write_pisa_from_2015(tmp_path, outcomes, "SAV")
    names = [("INT_COG09_S_DEC11", "INT_COG09_S_SPSS_DEC11"), ("INT_STQ09_DEC11", "INT_STQ09_SPSS_DEC11")]
    for file, (data, syntax) in zip(write_pisa_to_2012(tmp_path, outcomes), names, strict=True):
        file.path.rename(f"{data}.txt")
        file.syntax.rename(f"{syntax}.sps")
    for cycle in (7, 8):
        write_timss_files(tmp_path, outcomes, cycle=cycle)
    create_irw_table().to_csv("table.csv", index=False)
    namespace = {}
    exec(
        "\n".join(["import bayesirt as birt", *re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)]),
        namespace,
    )
    assert namespace["means"].index.tolist() == ["AUT", "FIN"]
    assert (
        namespace["scoring"].n_responses - namespace["calibration"].n_responses
        == (outcomes[:, :3] == NOT_REACHED).sum()
    )
