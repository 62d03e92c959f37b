"""The bundled data sets and their sources."""

from importlib.resources import as_file, files
from typing import Any, NamedTuple

import pandas as pd

from bayesirt.data import Responses, read_responses
from bayesirt.errors import DataError, suggest_name
from bayesirt.survey import Survey


class DatasetSpec(NamedTuple):
    """The file of a data set in long form has no `items` glob. `options` go to `read_responses`."""

    items: str | None
    credit: str
    item_table: str | None = None
    survey: Survey | None = None
    options: dict[str, Any] | None = None


CATALOGUE = {
    "lsat": DatasetSpec(
        "item*",
        "Law School Admission Test, section 7: 1,000 examinees, 5 items. "
        "Published by Bock & Lieberman (1970); taken from the R package mirt.",
    ),
    "fims": DatasetSpec(
        "M1*",
        "First International Mathematics Study: 6,371 pupils in Australia and Japan, 14 items. "
        "Collected by the IEA; taken from the R package TAM.",
    ),
    "timss": DatasetSpec(
        "M0*",
        "TIMSS 2011 mathematics: 1,769 pupils in Australia and Taiwan, 11 items, some scored 0-2. "
        "Collected by the IEA; taken from the R package TAM.",
    ),
    "pisa_math": DatasetSpec(
        "M*",
        "PISA 2009 mathematics: 565 pupils in Austrian schools, 11 items. "
        "Collected by the OECD; taken from the R package sirt.",
        "pisa_math_items.csv.gz",
    ),
    "pisa": DatasetSpec(
        "R*",
        "PISA 2006 reading: an excerpt of six countries, 28 items in booklets. "
        "Collected by the OECD; taken from the R package sirt. "
        "For AUT, DEU, FIN, JPN, KOR and NLD in turn, the sorted school numbers were permuted by one "
        "numpy.random.default_rng(2006), and whole schools were taken in that order until they held at least "
        "1,000 pupils. The weight and the 80 replicate weights (Fay factor 0.5) are unchanged: they sum to "
        "about 5,000 in each full national sample, not in the excerpt, which does not reproduce published "
        "results. School numbers repeat across countries.",
        survey=Survey(weight="weight", replicates="replicate*", fay=0.5),
    ),
    "verbal_aggression": DatasetSpec(
        "S*",
        "Verbal aggression questionnaire: 316 students, 24 items scored 0 (no), 1 (perhaps) or 2 (yes). "
        "Collected by Vansteelandt (2000) and published by De Boeck & Wilson (2004); "
        "taken from VerbAgg in the R package lme4 (GPL-2.0-or-later).",
        "verbal_aggression_items.csv.gz",
    ),
    "ratings": DatasetSpec(
        None,
        "Ratings of 178 students by 16 raters on 5 criteria, scored 0-3; most students have two raters. "
        "Published by Alexander Robitzsch; taken from data.ratings2 in the R package sirt "
        "(GPL-2.0-or-later) and reshaped to one row per score. sirt attributes the overlapping "
        "data.ratings1 to the 2009 Austrian survey of writing in German in grade 8.",
        # Six (criterion, rater) items have no score of 3, so the maximum cannot be inferred.
        options={"item": ["criterion", "rater"], "score": "score", "max_score": 3},
    ),
    "bfi": DatasetSpec(
        "??",
        "Big Five personality questionnaire: 2,800 respondents, 25 items of the International Personality "
        "Item Pool on a six-point scale, scored 0-5. Collected by William Revelle's SAPA project; taken from "
        "bfi in the R package psych (GPL-2.0-or-later). A1, C4, C5, E1, E2, O2 and O5 are reverse-keyed.",
        "bfi_items.csv.gz",
        options={"lowest": 1, "max_score": 5, "reverse": ["A1", "C4", "C5", "E1", "E2", "O2", "O5"]},
    ),
}


def names() -> list[str]:
    """List the bundled data sets.

    Returns
    -------
    list of str
        The names that `datasets.load` accepts.

    See Also
    --------
    datasets.load : Load one of them.

    Examples
    --------
    >>> birt.datasets.names()
    ['lsat', 'fims', 'timss', 'pisa_math', 'pisa', 'verbal_aggression', 'ratings', 'bfi']
    """
    return list(CATALOGUE)


def load(name: str) -> Responses:
    """Load a bundled data set.

    Parameters
    ----------
    name : {"lsat", "fims", "timss", "pisa_math", "pisa", "verbal_aggression", "ratings", "bfi"}
        "lsat" has five binary items of an admission test. "fims" and "timss" are mathematics tests in two
        countries, the second with partial credit. "pisa_math" has schools, covariates and testlets. "pisa"
        has six countries, booklets and replicate weights. "verbal_aggression" and "bfi" are questionnaires
        with item properties, and "ratings" has raters and criteria.

    Returns
    -------
    Responses
        Its ``credit`` says who collected the data and where they were taken from. "pisa" has its survey.

    See Also
    --------
    datasets.names : List the data sets.
    read_responses : Read your own file.

    Examples
    --------
    >>> birt.datasets.load("lsat")
    <Responses: 1,000 persons, 5 items, 5,000 responses scored 0-1>
    """
    if name not in names():
        raise DataError(f"There is no data set {name!r}. {suggest_name(name, CATALOGUE)}")
    spec = CATALOGUE[name]
    with as_file(files("bayesirt.datasets")) as data_directory:
        item_table = pd.read_csv(data_directory / spec.item_table) if spec.item_table else None
        path = data_directory / f"{name}.csv.gz"
        data = read_responses(path, spec.items, "person", item_table=item_table, **spec.options or {})
    return Responses(data.cells, data.persons, data.items, spec.credit, survey=spec.survey)
