"""TIMSS's public files."""

import copy
import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from bayesirt.aliases import ColumnSelector, Labels, ResponseCodes, ScoringKey
from bayesirt.data.codes import Code
from bayesirt.data.io.codebook import Codebook, Variable
from bayesirt.data.io.files import DataFile, FileLike, convert_to_data_file, open_table, validate_local_path
from bayesirt.data.io.studies import (
    OutcomeTables,
    ReadOptions,
    StudyConfig,
    build_responses,
    compute_outcomes,
    link_items,
    mark_labelled_missing_codes,
)
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import convert_to_list, match_names
from bayesirt.survey import Survey

ID_COLUMNS = ["IDCNTRY", "IDSTUD"]
DOMAINS = {"M": "math", "S": "science"}
# M052024, MP52024 or MQ82N07. In 1995, BSMMA01: population, student, domain, item type, cluster and number.
ITEM_NAME = re.compile(r"[MS][A-Z0-9]\d\d[A-Z0-9]\d\d[A-Z]{0,2}|[AB]S[MS][MSE][A-Z]\d\d[A-Z]?")
MODE_LETTER = re.compile(r"(?<=^[MS])[PE](?=\d{5})")
SCORED_LABEL = re.compile(r"(?i)[A-Z]\s*\*|(partially |in)?correct response")
KEY_IN_LABEL = re.compile(r"\(([A-F])\)\s*$")
# Matches file names such as bsaautm7: grade 8 (b), student achievement (sa), Austria (aut), cycle 7.
FILE_NAME = re.compile(r"(?i)([ab])sa\w{3}[mbz]?([1-9])")
FIRST_CYCLE_YEAR = 1995
OTHER_MISSING_CODE = 90
# Without value labels, a code above this maximum can be a missing code: 6 means "not reached".
MAX_UNLABELLED_OPTION = 5


def read_timss(
    achievement: FileLike | Iterable[FileLike],
    domain: str | Iterable[str] | None = None,
    *,
    students: FileLike | Iterable[FileLike] | None = None,
    grade: Labels | None = None,
    items: ColumnSelector | None = None,
    keep: ColumnSelector | None = None,
    not_reached: Literal["missing", "wrong"] = "missing",
    omitted: Literal["wrong", "missing"] = "wrong",
    missing: ResponseCodes = (),
    wrong: ResponseCodes = (),
    key: ScoringKey | None = None,
    trend_names: bool = False,
    cycle: int | None = None,
    weight_scaling: str = "total",
) -> Responses:
    """Read and score one grade of one cycle of TIMSS, with its weights and jackknife zones.

    Parameters
    ----------
    achievement : path, glob, DataFile or list of them
        The countries' achievement files, such as ``"bsa*m7.sav"``.
    domain : {"math", "science"}, optional
        The domain whose items are read. By default, both.
    students : path, glob, DataFile or list of them, optional
        The same countries' student context files, such as ``"bsg*m7.sav"``, for columns in `keep`.
    grade : code or list of codes, optional
        Values of IDGRADER: 1 is the lower grade and 2 the upper. Required if a country's file contains
        several grades, as in 1995.
    items : name, list of names or glob, optional
        By default, all of the domain that were administered. Parts of an item that has a total are read
        only if named in full.
    keep : name, list of names or glob, optional
        Person columns, such as ``["ITSEX", "BSMMAT*"]``, besides ids, booklet, weights and zones.
    not_reached, omitted : {"missing", "wrong"}
        Whether such responses count as not administered, or score 0.
    missing, wrong : code or list of codes
        Codes to read as not administered, and as a score of 0, in the items whose labels or `key` give
        them no score.
    key : mapping or Series, optional
        From item or glob to the correct option, to ``{code: score}``, or to None to exclude it.
        Needed for multiple-choice items whose labels give no key.
    trend_names : bool
        Use one item name in all cycles from 1999 (MP52024 and ME52024 become M052024), which merges an
        item's paper and computer forms and so links the countries of both modes.
    cycle : int, optional
        The year, which determines the replication rule. By default, it is taken from the files' names.
    weight_scaling : {"total", "group", "equal"}
        As in `Survey`.

    Returns
    -------
    Responses
        With upper-case names, and ``label``, ``domain`` and ``parts`` in `items`. Countries are
        independent samples.

    Raises
    ------
    DataError
        If a code has no score, or the files mix cycles, populations or, without `grade`, grades.

    See Also
    --------
    Survey.timss : The sampling design that is attached.
    estimate : Population statistics under that design.
    read_pisa : Read PISA's files.

    Examples
    --------
    This writes a small file in the layout of a public achievement file, where a star marks the key, and reads
    it:

    >>> import pandas as pd
    >>> import pyreadstat
    >>> frame = pd.DataFrame({"IDCNTRY": 40, "IDSTUD": [1, 2, 3, 4], "TOTWGT": 10.0})
    >>> frame = frame.assign(JKZONE=[1, 1, 2, 2], JKREP=[0, 1, 0, 1])
    >>> frame = frame.assign(MP52024=[2, 1, 2, 3], MP52058=[2, 3, 2, 1])
    >>> labels = dict.fromkeys(["MP52024", "MP52058"], {1: "A", 2: "B*", 3: "C"})
    >>> pyreadstat.write_sav(frame, "bsaautm7.sav", variable_value_labels=labels)
    >>> birt.read_timss("bsaautm7.sav", "math").to_wide()
    item    MP52024  MP52058
    person
    40/1        1.0      1.0
    40/2        0.0      0.0
    40/3        1.0      1.0
    40/4        0.0      0.0
    """
    files = _resolve_files(achievement)
    tables = [mark_labelled_missing_codes(open_table(file)) for file in files]
    student_tables = (
        []
        if students is None
        else [mark_labelled_missing_codes(open_table(file)) for file in _resolve_files(students)]
    )
    codebook = {name: variable for table in tables for name, variable in table.codebook.items()}
    options = ReadOptions(TIMSS, codebook, domain, items, keep, key, not_reached, omitted, missing, wrong)
    keys = options.select_items()
    names = list(dict.fromkeys([*codebook, *(name for table in student_tables for name in table.codebook)]))
    # JKINDIC is the name of JKREP in the first cycle.
    cluster = "JKINDIC" if "JKINDIC" in names and "JKREP" not in names else "JKREP"
    survey = Survey.timss(_infer_cycle_year(files, cycle), cluster=cluster, weight_scaling=weight_scaling)
    person_columns = options.select_person_columns(names, survey.find_columns(names), list(keys))

    parts = []
    for table in tables:
        match_names(ID_COLUMNS, table.codebook, f"id column of {table.name}")
        table_columns, item_columns = (
            [name for name in requested if name in table.codebook] for requested in (person_columns, keys)
        )
        parts.append(
            compute_outcomes(
                table.read_columns(ID_COLUMNS, table_columns, item_columns), table, keys, options
            )
        )
    by_item = pd.concat(part.items for part in parts).groupby(level=0, sort=False)
    item_table = by_item.first().assign(max_score=by_item["max_score"].max())
    outcome_tables = OutcomeTables(
        _select_grade(pd.concat([part.frame for part in parts], ignore_index=True), grade),
        item_table.loc[[name for name in keys if name in item_table.index]],
    )
    if trend_names:
        outcome_tables = link_items(
            outcome_tables, {name: MODE_LETTER.sub("0", name) for name in outcome_tables.items.index}
        )
    data = build_responses(outcome_tables, ID_COLUMNS, person_columns, student_tables, options)
    # Zones are numbered within countries, whose samples are independent.
    countries = {country: (survey, persons) for country, persons in data.persons.groupby("IDCNTRY")}
    return data.with_survey(Survey.stack(countries, "IDCNTRY") if len(countries) > 1 else survey)


def _resolve_files(spec: FileLike | Iterable[FileLike]) -> list[DataFile]:
    files = []
    for source in [spec] if isinstance(spec, pd.DataFrame) else convert_to_list(spec):
        file = convert_to_data_file(source)
        path = validate_local_path(file.path)
        if path.exists():
            files.append(file)
        elif matched_paths := sorted(glob.glob(str(path))):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            files += [copy.replace(file, path=match) for match in matched_paths]
        else:
            raise DataError(f"No file matches {path}.")
    if not files:
        raise DataError("The list of files is empty.")
    return files


def _infer_cycle_year(files: Sequence[DataFile], cycle: int | None) -> int:
    stems = [Path(file.path).stem for file in files]
    matches = [FILE_NAME.fullmatch(stem) for stem in stems]
    studies = {(match[1].lower(), int(match[2])): match[0] for match in matches if match}
    if len(studies) > 1:
        raise DataError(
            f"The files {format_labels(studies.values())} are of different grades or cycles. Read each "
            "separately, and stack them with `Responses.concat`."
        )
    if cycle is None and not all(matches):
        raise DataError(
            f"The names {format_labels(stems)} do not all encode the cycle. Pass its year as `cycle=`."
        )
    return FIRST_CYCLE_YEAR + 4 * (next(iter(studies))[1] - 1) if cycle is None else cycle


def _select_grade(persons: pd.DataFrame, grade: Labels) -> pd.DataFrame:
    """Select rows by IDGRADER, since countries number the same target grade differently in IDGRADE."""
    if "IDPOP" in persons and persons["IDPOP"].nunique() > 1:
        raise DataError(
            "The files are of different grades: IDPOP has the values "
            f"{format_labels(persons['IDPOP'].unique())}. Read each population separately."
        )
    if "IDGRADER" not in persons:
        if grade is not None:
            raise DataError("`grade=` selects by the column IDGRADER, which the files lack.")
        return persons
    grades = sorted(set(persons["IDGRADER"].dropna()))
    if grade is not None:
        selected = match_names(grade, grades, "value of IDGRADER (1 is the lower grade, 2 the upper)")
        return persons[persons["IDGRADER"].isin(selected)]
    grade_counts = persons.groupby("IDCNTRY")["IDGRADER"].nunique()
    if (grade_counts > 1).any():
        raise DataError(
            f"The countries {format_labels(grade_counts.index[grade_counts > 1])} have students of several "
            f"grades: IDGRADER has the values {format_labels(grades)}. Pass `grade=2` for the upper grade, "
            "`grade=1` for the lower, or `grade=[1, 2]` to pool them."
        )
    return persons


def _find_scored_columns(codebook: Codebook) -> dict[str, str]:
    """Map each scored column to its item.

    A total has its parts' name with the last letter removed or set to Z.
    """
    scored = [name for name, variable in codebook.items() if _is_scored(name, variable)]
    totals = {name.removesuffix("Z"): name for name in scored}
    return {name: totals.get(name[:-1], name) if "A" <= name[-1] < "Z" else name for name in scored}


def _is_scored(name: str, variable: Variable) -> bool:
    """Return whether a value label marks a correct response, or `name` is an item name (for SAS files)."""
    return any(map(SCORED_LABEL.fullmatch, variable.value_labels.values())) or bool(ITEM_NAME.fullmatch(name))


def _get_domain(name: str) -> str | None:
    return DOMAINS.get(name[2 if re.match(r"[AB]S.", name) else 0])


def _score_codes(label: str, labels: Mapping[Code, str], response_codes: Sequence[Code]) -> dict[Code, int]:
    """Score by the starred option, the tens digit (70 to 79 score 0), or the key in `label`."""
    if any("*" in text for text in labels.values()):
        return {code: int("*" in text) for code, text in labels.items()}
    codes = [code for code in [*labels, *response_codes] if isinstance(code, int)]
    scores: dict[Code, int] = {code: code // 10 % 7 for code in codes if 10 <= code < 40 or 70 <= code < 80}
    scores |= {OTHER_MISSING_CODE: 0} if scores else {}
    # For some items the code is the score. Only a value label distinguishes these from unscored option codes.
    if 0 in codes and any(re.search(r"(?i)correct|credit", text) for text in labels.values()):
        scores |= {code: code for code in codes if 0 <= code <= 3}
        scores |= {code: 0 for code, text in labels.items() if text.lower().startswith("incorrect")}
    if not scores and 0 not in codes and (key := KEY_IN_LABEL.search(label)):
        correct_option = ord(key[1]) - ord("A") + 1
        options = [code for code, text in labels.items() if re.fullmatch(r"(?i)(option )?[A-H]", text)]
        options = options or list(range(1, max(correct_option, MAX_UNLABELLED_OPTION) + 1))
        return {code: int(code == correct_option) for code in options}
    return scores


TIMSS = StudyConfig(
    _find_scored_columns,
    _get_domain,
    _score_codes,
    {".a": "not_asked", ".b": "not_asked", ".r": "not_reached", ".i": "invalid", "": "omitted"},
    ["IDSCHOOL", "IDCLASS", "IDBOOK", "IDPOP", "IDGRADER", "HOUWGT", "SENWGT"],
    "The SPSS files star the correct option; the study's item information lists it too.",
)
