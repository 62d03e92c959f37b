"""Tables of the Item Response Warehouse."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bayesirt.aliases import ColumnSelector, Labels
from bayesirt.data.codes import MISSING_TOKENS, Code, normalize_code, parse_declared_codes
from bayesirt.data.frames import resolve_long_columns
from bayesirt.data.io.files import FileLike, open_table
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels, warn
from bayesirt.labels import match_names

OCCASION_PREFIXES = ("wave", "rater", "trial")


def read_irw(
    table: FileLike | pd.DataFrame,
    *,
    where: Mapping[str, Any] | None = None,
    person: ColumnSelector = "id",
    item: ColumnSelector = "item",
    **options: Any,
) -> Responses:
    """Read a table of the Item Response Warehouse, which is long and has the columns id, item and resp.

    Parameters
    ----------
    table : str, path, DataFile or DataFrame
        A file that you downloaded, or a table that the Warehouse's client fetched.
    where : mapping, optional
        From a column to the value, or list of values, that selects the rows to read, such as ``{"wave": 1}``.
    person, item : name or list of names
        The id columns. ``person=["id", "wave"]`` treats each person's waves as separate persons, and
        ``item=["item", "rater"]`` treats each pair of item and rater as an item.
    **options
        As in `Responses.from_long`. Without `lowest`, `key` and `max_score`, a table whose responses start
        at 1, or on a scale such as -2 to 2, is shifted to start at 0, with a warning.

    Returns
    -------
    Responses
        With ``cov_*`` and ``treat`` in `persons`, and ``itemcov_*`` and ``item_family`` in `items`.

    Raises
    ------
    DataError
        If a person has several waves, or several responses to an item, and the call does not choose.

    See Also
    --------
    Responses.from_long : Read any long table.
    read_responses : Read any file.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"id": [1, 1, 2, 2], "item": ["a", "b", "a", "b"], "resp": [1, 1, 0, 0]})
    >>> birt.read_irw(table)
    <Responses: 2 persons, 2 items, 4 responses scored 0-1>
    """
    if isinstance(table, pd.DataFrame):
        frame = table
        ids, item_ids, _ = resolve_long_columns(frame.columns, person, item, "resp")
    else:
        file = open_table(table, ["id", "item", "resp"])
        ids, item_ids, _ = resolve_long_columns(file.codebook, person, item, "resp")
        frame = file.read_columns(
            ids + item_ids, [name for name in file.codebook if name != "resp"], ["resp"]
        )
    # `codes` is collected before filtering by `where`, so that all waves have the same score range.
    codes = set(map(normalize_code, frame["resp"].unique())) - MISSING_TOKENS
    codes -= parse_declared_codes(options.get("missing"), options.get("wrong")).keys()
    for name, values in (where or {}).items():
        frame = frame[_match_values(frame[match_names(name, frame.columns, "column")[0]], values)]
    _check_single_occasion(frame, ids, item_ids)
    is_declared = any(options.get(option) is not None for option in ("lowest", "key", "max_score"))
    if lowest := 0 if is_declared else _infer_lowest_code(codes):
        options["lowest"] = lowest
    data = Responses.from_long(_fill_covariates(frame, ids), ids, item_ids, "resp", **options)
    if lowest:
        warn(
            f"The responses start at {lowest}, so they were shifted to start at 0. "
            f"Pass `lowest={lowest}` to confirm that."
        )
    return data


def _infer_lowest_code(codes: set[Code]) -> int:
    """Return the lowest code, or 0 if ambiguous: a single -1 or an outlying -9 can be a missing code."""
    integer_codes = sorted(code for code in codes if isinstance(code, int))
    if integer_codes[:2] == [1, 2]:
        return 1
    if not integer_codes or integer_codes[0] >= 0:
        return 0
    is_contiguous = set(range(integer_codes[0], integer_codes[-1])) - {0} <= codes
    return integer_codes[0] if is_contiguous and (integer_codes[0] < -1 or integer_codes[-1] == 1) else 0


def _match_values(column: pd.Series, values: Labels) -> pd.Series:
    value_by_code = {normalize_code(value): value for value in column.dropna().unique()}
    selected_codes = match_names(
        list(map(normalize_code, pd.Series(values))), value_by_code, f"value of {column.name!r}"
    )
    return column.isin([value_by_code[code] for code in selected_codes])


def _fill_covariates(frame: pd.DataFrame, ids: list[str]) -> pd.DataFrame:
    """Fill ``cov_*`` within persons, since a partly blank column would count as varying and be dropped."""
    names = [name for name in frame.columns if str(name).startswith("cov_") and name not in ids]
    by_person = frame.groupby(ids, sort=False)
    if varying := [name for name in names if (by_person[name].nunique() > 1).any()]:
        warn(f"The covariates {format_labels(varying)} vary within a person, so they are not person columns.")
    return frame.assign(**{name: by_person[name].transform("first") for name in names if name not in varying})


def _check_single_occasion(frame: pd.DataFrame, ids: list[str], item_ids: list[str]) -> None:
    """Raise for repeated occasions. Waves are not pooled even on different items, as ability can change."""
    for name in frame.columns:
        if str(name).startswith(OCCASION_PREFIXES) and name not in ids + item_ids:
            key_columns = ids if name == "wave" else ids + item_ids
            if frame[[*key_columns, name]].drop_duplicates().duplicated(key_columns).any():
                values = frame[name].dropna().unique().tolist()
                raise DataError(
                    f"A person has responses under several values of {name!r}: {format_labels(values)}. "
                    f"Choose one, as in `where={{{name!r}: {values[0]!r}}}`, or separate them with "
                    f"`person={[*ids, name]}` or `item={[*item_ids, name]}`."
                )
