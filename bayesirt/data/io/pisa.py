"""PISA's public files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from bayesirt.aliases import ColumnSelector, Labels, ResponseCodes, ScoringKey
from bayesirt.data.codes import Code
from bayesirt.data.io.codebook import Codebook, Variable
from bayesirt.data.io.files import FileLike, open_table
from bayesirt.data.io.studies import (
    ReadOptions,
    StudyConfig,
    build_responses,
    compute_outcomes,
    link_items,
    mark_labelled_missing_codes,
)
from bayesirt.data.responses import Responses
from bayesirt.labels import convert_to_list, match_names
from bayesirt.survey import Survey

DOMAINS = {
    "M": "math",
    "R": "reading",
    "S": "science",
    "F": "financial",
    "X": "problem_solving",
    "G": "global_competence",
}
# Names with other suffixes are raw responses (R, RA to RZ) or attitude items.
ITEM_TO_2012 = re.compile(r"[PCD]?(?P<unit>(?P<domain>[MRSFX])A?\d\d[0-9A-Z])(?P<question>Q\d\d[ABE]?)[TD]?")
# Unit ids have the forms M033, MA101, M00G, M5002, RPML or, with an author prefix, ACERS001 and USAS001.
NAME_FROM_2015 = re.compile(
    r"(?P<prefix>[PCD]?)(?P<unit>(?:[A-Z]{3,4}(?=S\d{3}))?(?P<domain>[MRSFXG])(?:A?\d\d[0-9A-Z]\d?|PMB?L))"
    r"(?P<question>(?:Q|PC?|D)?\d+)(?P<suffix>[A-Z]*)"
)
# Without a variable label, the suffix C is ambiguous in paper forms: PM155Q04C is part C of a raw response.
SCORED_NAME = re.compile(r"[CD].*\d[ABEZ]?[SC]|P.*\d[ABEZ]?S")
SCORED_LABEL = re.compile(r"(?i)\((?:paper )?(?:scored|coded)(?: paper)? response\)")
RAW_LABEL = re.compile(r"(?i)\((?:paper )?raw\b")
CREDIT_LABEL = re.compile(r"(?i)\b(no|partial|full) credit")
# Matches items whose names have the letter suffix of an item part: R219Q01E, which is not in the total
# R219Q01, and the adapted paper forms from 2022 (PM411Q01A, PM192Q01AS), administered to other students than
# the original forms.
LETTERED_ITEM = re.compile(r"D?R219Q01EC?|P.*\dAS?|.*\dZS")
# These items have partial credit only in some cycles or modes, so their differently scored forms are not
# linked.
RESCORED_ITEMS = {"R055Q03", "R437Q07", "S634Q04"}


class ItemName(NamedTuple):
    """The fields of a column's name. `letter` distinguishes the parts or variants of a question."""

    unit: str
    domain: str | None = None
    question: str = ""
    letter: str = ""
    is_paper: bool = True


def read_pisa(
    cognitive: FileLike,
    students: FileLike | None,
    domain: str | Iterable[str] | None = None,
    *,
    countries: Labels | None = None,
    items: ColumnSelector | None = None,
    keep: ColumnSelector | None = None,
    not_reached: Literal["missing", "wrong"] = "missing",
    omitted: Literal["wrong", "missing"] = "wrong",
    missing: ResponseCodes = (),
    wrong: ResponseCodes = (),
    key: ScoringKey | None = None,
    trend_names: bool = False,
    weight_scaling: str = "total",
) -> Responses:
    """Read and score one cycle of PISA, with its weights and replicates.

    Parameters
    ----------
    cognitive, students : str, path or DataFile
        The file of item responses, scored or not, and the student questionnaire file, which has the weights.
        Pass fixed-width text and SAS data with their syntax, as ``DataFile(path, syntax)``. If `students` is
        None, the result has no survey.
    domain : {"math", "reading", "science", "financial", "problem_solving", "global_competence"} or list
        The domains whose items are read. By default, all.
    countries : code or list of codes, optional
        Values of CNT, such as "AUT". By default, all.
    items : name, list of names or glob, optional
        By default, all of the domain that were administered. Parts of an item that has a total are read
        only if named in full.
    keep : name, list of names or glob, optional
        Person columns of either file, such as ``["ESCS", "PV*MATH"]``, besides ids, booklet and weights.
    not_reached, omitted : {"missing", "wrong"}
        Whether such responses count as not administered, or score 0.
    missing, wrong : code or list of codes
        Codes to read as not administered, and as a score of 0, in the items whose labels or `key` give
        them no score.
    key : mapping or Series, optional
        From item or glob to the correct option, to ``{code: score}``, or to None to exclude it.
    trend_names : bool
        Use one item name in all cycles (PM033Q01 and CM033Q01S become M033Q01), which also merges an
        item's paper and computer forms.
    weight_scaling : {"total", "group", "equal"}
        As in `Survey`.

    Returns
    -------
    Responses
        With upper-case names, and ``label``, ``domain``, ``parts`` and ``unit`` in `items`.

    Raises
    ------
    DataError
        If the labels do not give every code a score, or the student file lacks a student who was tested.

    See Also
    --------
    Survey.pisa : The sampling design that is attached.
    estimate : Population statistics under that design.
    read_timss : Read TIMSS's files.

    Examples
    --------
    This writes a small file in the layout of the public cognitive file, and reads it:

    >>> import pandas as pd
    >>> import pyreadstat
    >>> frame = pd.DataFrame({"CNT": "AUT", "CNTSCHID": 1, "CNTSTUID": [1, 2, 3]})
    >>> frame = frame.assign(CM033Q01S=[1, 0, 1], CM474Q01S=[1, 0, 0])
    >>> labels = dict.fromkeys(["CM033Q01S", "CM474Q01S"], {0: "No credit", 1: "Full credit"})
    >>> pyreadstat.write_sav(frame, "cognitive.sav", variable_value_labels=labels)
    >>> birt.read_pisa("cognitive.sav", None, "math").to_wide()
    item     CM033Q01S  CM474Q01S
    person
    AUT/1/1        1.0        1.0
    AUT/1/2        0.0        0.0
    AUT/1/3        1.0        0.0
    """
    table = mark_labelled_missing_codes(open_table(cognitive))
    student_tables = [] if students is None else [mark_labelled_missing_codes(open_table(students))]
    is_from_2015 = "CNTSTUID" in table.codebook
    study = PISA_FROM_2015 if is_from_2015 else PISA_TO_2012
    options = ReadOptions(
        study, table.codebook, domain, items, keep, key, not_reached, omitted, missing, wrong
    )
    keys = {
        name: key
        for name, key in options.select_items().items()
        if is_from_2015 or key is not None or _is_credit_bearing(table.codebook[name])
    }
    id_columns = ["CNT", "CNTSCHID", "CNTSTUID"] if is_from_2015 else ["CNT", "SCHOOLID", "STIDSTD"]
    match_names(id_columns, table.codebook, f"id column of {table.name}")
    names = list(dict.fromkeys(name for file in [table, *student_tables] for name in file.codebook))
    survey = Survey.pisa(weight_scaling=weight_scaling) if student_tables else None
    person_columns = options.select_person_columns(
        names, survey.find_columns(names) if survey else [], list(keys)
    )

    frame = table.read_columns(
        id_columns, [name for name in person_columns if name in table.codebook], list(keys)
    )
    if countries is not None:
        country_codes = [str(country).upper() for country in convert_to_list(countries)]
        frame = frame[frame["CNT"].isin(match_names(country_codes, frame["CNT"].unique(), "country"))]
    outcome_tables = compute_outcomes(frame, table, keys, options)
    del frame
    parse_name = _parse_name_from_2015 if is_from_2015 else _parse_name_to_2012
    parsed = {name: parse_name(name) for name in outcome_tables.items.index}
    outcome_tables.items["unit"] = [fields.unit for fields in parsed.values()]
    if trend_names:
        max_scores = outcome_tables.items["max_score"]
        outcome_tables = link_items(
            outcome_tables, {name: _get_trend_name(parsed[name], max_scores[name]) for name in parsed}
        )
    return build_responses(outcome_tables, id_columns, person_columns, student_tables, options).with_survey(
        survey
    )


def _get_trend_name(fields: ItemName, max_score: int) -> str:
    name = fields.unit + fields.question + fields.letter
    return f"{name}_PARTIAL" if name in RESCORED_ITEMS and max_score > 1 else name


def _parse_name_to_2012(name: str) -> ItemName:
    match = ITEM_TO_2012.fullmatch(name)
    return ItemName(match["unit"], DOMAINS[match["domain"]], match["question"]) if match else ItemName(name)


def _parse_name_from_2015(name: str) -> ItemName:
    if not (match := NAME_FROM_2015.fullmatch(name)):
        return ItemName(name)
    # After a prefix, S (scored) or C (coded) precedes or follows the letter: CR545Q03SA, DR219Q01AC.
    letter = re.sub(r"^S|[SC]$", "", match["suffix"], count=1) if match["prefix"] else match["suffix"]
    is_paper = match["prefix"] in ("", "P")
    return ItemName(match["unit"], DOMAINS[match["domain"]], match["question"], letter, is_paper)


def _find_scored_columns_from_2015(codebook: Codebook) -> dict[str, str]:
    """Map each scored column to its item. A part is named as its same-mode total, plus a letter."""
    parsed = {
        name: _parse_name_from_2015(name) for name, variable in codebook.items() if _is_scored(name, variable)
    }
    totals = {fields: name for name, fields in parsed.items()}
    return {
        name: totals.get(fields._replace(letter=""), name)
        if fields.letter and not LETTERED_ITEM.fullmatch(name)
        else name
        for name, fields in parsed.items()
    }


def _is_scored(name: str, variable: Variable) -> bool:
    """Return whether the column is scored, by its variable label, or else by value labels or `name`."""
    if SCORED_LABEL.search(variable.label):
        return True
    return not RAW_LABEL.search(variable.label) and (
        any(map(CREDIT_LABEL.search, variable.value_labels.values()))
        or bool(NAME_FROM_2015.fullmatch(name) and SCORED_NAME.fullmatch(name))
    )


def _is_credit_bearing(variable: Variable) -> bool:
    """Return False for an attitude question, which has an item name but "No credit" on every value label."""
    labels = " ".join(variable.value_labels.values()).lower()
    return "no credit" not in labels or "full credit" in labels


def _score_codes(label: str, labels: Mapping[Code, str], response_codes: Sequence[Code]) -> dict[Code, int]:
    """Return each code's score from its value label: "No", "Partial" or "Full credit", or "Score 1".

    Scored files have "Score" labels on every item, so these apply only to `response_codes`.
    """
    credits = {
        code: match[1].lower() for code, text in labels.items() if (match := CREDIT_LABEL.search(text))
    }
    # In 2025, some items have two levels of partial credit.
    if SCORED_LABEL.search(label) and credits == {0: "no", 1: "partial", 2: "partial", 3: "full"}:
        return {score: score for score in range(4)}
    levels = ["no", "partial", "full"] if "partial" in credits.values() else ["no", "full"]
    scores = {code: levels.index(credit) for code, credit in credits.items()}
    for code, text in labels.items():
        if text.lower() in ("incorrect", "correct"):  # The value labels of item parts in PISA 2022.
            scores[code] = int(text.lower() == "correct")
        elif (match := re.fullmatch(r"(?i)score\W*(\d)", text)) and code in response_codes:
            scores[code] = int(match[1])
    return scores


PISA_TO_2012 = StudyConfig(
    lambda codebook: {name: name for name in codebook if ITEM_TO_2012.fullmatch(name)},
    lambda name: _parse_name_to_2012(name).domain,
    _score_codes,
    {".v": "not_asked", ".n": "not_asked", ".r": "not_reached", ".m": "omitted", ".i": "invalid"},
    ["BOOKID"],
    "Give a SAS file with its format file, as `DataFile(path, syntax)`. Those of 2000 and 2003 have no key.",
)
PISA_FROM_2015 = PISA_TO_2012._replace(
    find_scored_columns=_find_scored_columns_from_2015,
    get_domain=lambda name: _parse_name_from_2015(name).domain,
)
