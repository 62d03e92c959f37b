"""Scored responses, with their person and item metadata."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.aliases import (
    ColumnSelector,
    ItemSelector,
    Label,
    Labels,
    PersonSelector,
    ResponseCodes,
    ScoringKey,
)
from bayesirt.data.cells import Cells, make_read_only
from bayesirt.data.classical import compute_item_statistics
from bayesirt.data.frames import get_survey_columns, parse_long_frame, parse_wide_frame
from bayesirt.data.options import ChosenOptions
from bayesirt.data.recoding import IS_REFLECTED, LOWEST_CODE, get_reflected_mask, shift_reflected_scores
from bayesirt.data.response_columns import concat_categorical
from bayesirt.data.score_codes import IS_MAPPED
from bayesirt.data.scoring import ResponseParts, ScoringOptions
from bayesirt.display import format_html
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import (
    check_no_missing_values,
    check_unique_labels,
    factorize_groups,
    find_indices,
    join_labels,
    match_names,
    normalize_labels,
)
from bayesirt.survey import Design, Survey
from bayesirt.validation import check_choice

type ByItem = int | Mapping[Any, int] | pd.Series | None


class Responses:
    """The scores of persons on items, with person columns, item columns and any sampling design.

    Every model takes its data in this form. Scores are whole numbers from 0 to the item's ``max_score``. Only
    the observed responses are stored, so booklet designs need no extra memory. The object is immutable: its
    methods return new objects.

    Build one with `from_wide`, `from_long` or `read_responses`. The constructor copies its
    arguments and does not validate them.

    Parameters
    ----------
    cells : Cells
        The observed scores.
    persons : DataFrame
        Indexed by person id.
    items : DataFrame
        Indexed by item, with an integer column ``max_score`` of at least 1.
    credit : str
        Who collected the data.
    code_counts : DataFrame, optional
        By item, how often each declared code occurred. Shown by `describe`.
    survey : Survey, optional
        How the persons were sampled. It names columns of `persons`.
    response_columns : DataFrame, optional
        Categorical columns with one row for each cell, in the order of `cells`.
    chosen_options : ChosenOptions, optional
        The option chosen in each cell of a keyed item, for `analyse_distractors`.

    See Also
    --------
    Responses.from_wide : Read a table with a column for each item.
    Responses.from_long : Read a table with a row for each response.
    read_responses : Read a file.
    datasets.load : Load a bundled data set.

    Examples
    --------
    >>> data = birt.datasets.load("timss")
    >>> data.n_persons, data.n_items
    (1769, 11)
    >>> data.select(persons=data.persons["country"] == "AUS").n_persons
    1050
    """

    cells: Cells
    credit: str
    survey: Survey | None
    chosen_options: ChosenOptions | None
    _persons: pd.DataFrame
    _items: pd.DataFrame
    _code_counts: pd.DataFrame | None
    _response_columns: pd.DataFrame

    def __init__(
        self,
        cells: Cells,
        persons: pd.DataFrame,
        items: pd.DataFrame,
        credit: str = "",
        *,
        code_counts: pd.DataFrame | None = None,
        survey: Survey | None = None,
        response_columns: pd.DataFrame | None = None,
        chosen_options: ChosenOptions | None = None,
    ) -> None:
        if response_columns is None or response_columns.columns.empty:
            response_columns = pd.DataFrame(index=pd.RangeIndex(len(cells.score)))
        self._initialize_fields(
            cells=cells.as_read_only(),
            credit=credit,
            survey=survey,
            chosen_options=chosen_options,
            _persons=_copy_table(persons).rename_axis("person"),
            _items=_copy_table(items).rename_axis("item"),
            _code_counts=None if code_counts is None else _copy_table(code_counts),
            _response_columns=response_columns.astype("category").reset_index(drop=True).copy(),
        )

    def _initialize_fields(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Responses are immutable: {name!r} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Responses are immutable: {name!r} cannot be deleted.")

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling calls the constructor, because unpickled arrays would otherwise be writeable.
        build = partial(
            type(self),
            code_counts=self._code_counts,
            survey=self.survey,
            response_columns=self._response_columns,
            chosen_options=self.chosen_options,
        )
        return build, (self.cells, self._persons, self._items, self.credit)

    def __repr__(self) -> str:
        columns = (
            f"; person columns {format_labels(self._persons.columns, 5)}" if self._persons.shape[1] else ""
        )
        survey = "" if self.survey is None else "; with a survey"
        return (
            f"<Responses: {self.n_persons:,} persons, {self.n_items:,} items, {self.n_responses:,} responses "
            f"scored 0-{self.max_score.max(initial=1)}{columns}{survey}>"
        )

    def _repr_html_(self) -> str:
        preview = self.select(persons=np.arange(self.n_persons) < 5)
        # The table shows only the first and last columns, and converting thousands takes seconds.
        is_shown = (np.arange(self.n_items) < 20) | (np.arange(self.n_items) >= self.n_items - 20)
        scores = preview.to_wide().loc[:, is_shown].astype("Int8")
        return format_html(repr(self)[1:-1], {"The first persons": scores})

    @classmethod
    def from_wide(
        cls,
        frame: pd.DataFrame,
        items: ColumnSelector | None = None,
        person: ColumnSelector | None = None,
        *,
        missing: ResponseCodes = (),
        wrong: ResponseCodes = (),
        key: ScoringKey | None = None,
        lowest: ByItem = None,
        max_score: ByItem = None,
        reverse: ColumnSelector | None = None,
        frequency: Label | None = None,
        item_table: pd.DataFrame | None = None,
        keep: ColumnSelector | None = None,
        survey: Survey | None = None,
    ) -> Self:
        """Read a table with a row for each person and a column for each item.

        Parameters
        ----------
        frame : DataFrame
            Scores are whole numbers from 0 to at most 100. A blank means not administered.
        items : name, list of names or glob, optional
            The item columns. By default, every column not in `person`, `keep` or `survey`.
        person : name or list of names, optional
            The id column; several are joined by "/". By default, the frame's index.
        missing, wrong : code or list of codes
            Codes to read as not administered, and as a score of 0.
        key : mapping or Series, optional
            From an item's name or a glob to the correct option, or to ``{code: score}``.
        lowest : int or mapping by item, optional
            The code of the lowest score, which is shifted to 0. It may be negative.
        max_score : int or mapping by item, optional
            The highest possible score, after any shift. By default, the highest that occurs, and the
            values are then checked against the other items for totals, group numbers and missing codes.
        reverse : name, list of names or glob, optional
            Reverse-keyed items, whose score x becomes ``max_score - x``.
        frequency : name, optional
            A column of counts. Each row becomes that many persons, with ids such as "17/1" and "17/2".
        item_table : DataFrame, optional
            Columns for `items`, indexed by item or with a column ``item``. May contain ``max_score``.
        keep : name, list of names or glob, optional
            The columns for `persons`. By default, all that are neither items nor the id.
        survey : Survey, optional
            How the persons were sampled. Its columns are always kept, and are never items.

        Returns
        -------
        Responses
            With persons and items in the order of the table.

        Raises
        ------
        DataError
            If ids repeat, a value cannot be a score or looks like an undeclared missing code, a row is not a
            person, a column is not an item, or the survey does not fit its columns.

        See Also
        --------
        Responses.from_long : Read a table with a row for each response.
        read_responses : Read a file.

        Examples
        --------
        Likert items coded from 1 to 3, of which the second is reverse-keyed:

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"id": ["ann", "bob", "cy"], "q1": [1, 2, 3], "q2": [3, 9, 1]})
        >>> data = birt.Responses.from_wide(frame, "q*", "id", missing=9, lowest=1, max_score=2, reverse="q2")
        >>> data.to_wide()
        item     q1   q2
        person
        ann     0.0  0.0
        bob     1.0  NaN
        cy      2.0  2.0
        """
        scoring = ScoringOptions(missing, wrong, key, lowest, max_score, reverse, item_table)
        return cls._from_parts(
            parse_wide_frame(frame, items, person, keep, survey, frequency, scoring), survey
        )

    @classmethod
    def from_long(
        cls,
        frame: pd.DataFrame,
        person: ColumnSelector = "person",
        item: ColumnSelector = "item",
        score: Label = "score",
        *,
        items: Labels | None = None,
        response_columns: ColumnSelector | None = None,
        missing: ResponseCodes = (),
        wrong: ResponseCodes = (),
        key: ScoringKey | None = None,
        lowest: ByItem = None,
        max_score: ByItem = None,
        reverse: ColumnSelector | None = None,
        frequency: Label | None = None,
        item_table: pd.DataFrame | None = None,
        keep: ColumnSelector | None = None,
        survey: Survey | None = None,
    ) -> Self:
        """Read a table with a row for each response.

        Other columns go to `persons` if they are constant within persons, or else to `items` if they are
        constant within items, or else to `response_columns` if they are categorical. The rest are dropped.

        Parameters
        ----------
        frame : DataFrame
            At most one row for each pair of person and item.
        person, item : name or list of names
            The id columns; several are joined by "/".
        score : name
            The column of scores or codes.
        items : label, list of labels or glob, optional
            The items to read. By default, all.
        response_columns : name, list of names or glob, optional
            The columns to keep for each response, as categoricals. By default, those that vary within
            persons and items and have a categorical dtype, or few distinct texts or whole numbers.
            Given `keep`, only those named here are kept.
        missing, wrong, key, lowest, max_score, reverse, frequency, item_table, keep, survey
            As in `from_wide`.

        Returns
        -------
        Responses
            With persons and items in the order in which they first appear.

        See Also
        --------
        Responses.from_wide : Read a table with a column for each item.
        read_responses : Read a file.

        Examples
        --------
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"person": [1, 1, 2, 2], "item": list("abab"), "score": [1, 1, 0, 0]})
        >>> birt.Responses.from_long(frame).to_wide()
        item      a    b
        person
        1       1.0  1.0
        2       0.0  0.0
        """
        scoring = ScoringOptions(missing, wrong, key, lowest, max_score, reverse, item_table)
        parts = parse_long_frame(
            frame, person, item, score, items, keep, survey, frequency, response_columns, scoring
        )
        return cls._from_parts(parts, survey)

    @classmethod
    def _from_parts(cls, parts: ResponseParts, survey: Survey | None) -> Self:
        return cls(
            parts.cells,
            parts.persons,
            parts.items,
            code_counts=parts.code_counts,
            survey=survey,
            response_columns=parts.response_columns,
            chosen_options=parts.chosen_options,
        )._validate_design()

    @classmethod
    def concat(cls, parts: Mapping[Any, Responses], name: str) -> Self:
        """Stack the persons of several occasions, matching items by label.

        Parameters
        ----------
        parts : mapping
            From each occasion's label to its `Responses`.
        name : str
            The new person column that contains the label, as a categorical in the order given.

        Returns
        -------
        Responses
            Ids are "label/id". An item has the highest of its ``max_score``, and otherwise the first value
            given in each item column. Surveys are stacked as independent samples, each with its own
            weights and replicates.

        See Also
        --------
        stack_occasions : The same for items whose names differ.
        trend : Compare stacked occasions.

        Examples
        --------
        >>> data = birt.datasets.load("lsat")
        >>> stacked = birt.Responses.concat({2015: data, 2018: data.drop(items="item5")}, "year")
        >>> stacked.n_persons, stacked.person_ids[0]
        (2000, '2015/1')
        """
        if not (
            isinstance(parts, Mapping)
            and parts
            and all(isinstance(part, Responses) for part in parts.values())
        ):
            raise DataError(
                "`concat` takes a mapping from labels to Responses, such as {2015: old, 2018: new}."
            )
        datasets = list(parts.values())
        if any(name in part._persons for part in datasets):
            raise DataError(f"There is already a person column {name!r}. Choose another `name`.")
        labels = normalize_labels(parts)
        survey = _stack_surveys(dict(zip(labels, datasets, strict=True)), name)
        occasion = np.repeat(np.arange(len(datasets)), [part.n_persons for part in datasets])
        ids = np.concatenate([part.person_ids.astype("str") for part in datasets])
        persons = pd.concat([part._persons for part in datasets], ignore_index=True)
        # Numeric labels sort by value; for other labels, the order given is chronological.
        is_ordered = not pd.api.types.is_numeric_dtype(labels)
        persons[name] = pd.Categorical.from_codes(occasion, labels, ordered=is_ordered)
        persons.index = join_labels(pd.DataFrame({"occasion": labels[occasion], "id": ids}))

        item_labels = normalize_labels(item for part in datasets for item in part.item_ids)
        by_item = pd.concat([part._items for part in datasets]).groupby(item_labels, sort=False)
        items = by_item.first().assign(max_score=by_item["max_score"].max())
        if IS_REFLECTED in items:
            items[IS_REFLECTED] = get_reflected_mask(items)
        indices = np.split(
            items.index.get_indexer(item_labels), np.cumsum([part.n_items for part in datasets])
        )
        datasets = [part.reindex_items(items, index) for part, index in zip(datasets, indices, strict=False)]
        cells = Cells.from_sparse(
            sparse.vstack([part.cells.to_sparse(len(items)) for part in datasets], "csr")
        )
        credit = "\n".join(dict.fromkeys(part.credit for part in datasets if part.credit))
        columns = concat_categorical([part._response_columns for part in datasets])
        options = ChosenOptions.concat_parts(
            [part.chosen_options for part in datasets], [part.n_responses for part in datasets]
        )
        return cls(
            cells, persons, items, credit, survey=survey, response_columns=columns, chosen_options=options
        )._validate_design()

    @property
    def persons(self) -> pd.DataFrame:
        """The person columns, indexed by id. A copy."""
        return self._persons.copy(deep=False)

    @property
    def items(self) -> pd.DataFrame:
        """``max_score`` and the item columns, indexed by item. A copy."""
        return self._items.copy(deep=False)

    @property
    def response_columns(self) -> pd.DataFrame:
        """Categorical columns such as position, with a row for each cell in the order of `cells`. A copy."""
        return self._response_columns.copy(deep=False)

    @property
    def person_ids(self) -> pd.Index:
        """The persons' labels."""
        return self._persons.index.view()

    @property
    def item_ids(self) -> pd.Index:
        """The items' labels."""
        return self._items.index.view()

    @property
    def n_persons(self) -> int:
        """The number of persons, with or without responses."""
        return len(self._persons)

    @property
    def n_items(self) -> int:
        """The number of items."""
        return len(self._items)

    @property
    def n_responses(self) -> int:
        """The number of observed cells."""
        return len(self.cells.score)

    @cached_property
    def max_score(self) -> np.ndarray:
        """Each item's highest possible score."""
        return make_read_only(self._items["max_score"].to_numpy())

    @cached_property
    def category_counts(self) -> np.ndarray:
        """How many persons have each score: items × (largest `max_score` + 1)."""
        width = self.max_score.max(initial=1) + 1
        counts, (_, item, score) = np.zeros(self.n_items * width, np.int64), self.cells
        # Chunks that fit in the cache take a quarter of the time.
        for start in range(0, len(item), size := max(2**15, len(counts))):
            chunk = slice(start, start + size)
            counts += np.bincount(item[chunk] * width + score[chunk], minlength=len(counts))
        return make_read_only(counts.reshape(self.n_items, width))

    @cached_property
    def design(self) -> Design | None:
        """The persons' weights and replicates, or None without a survey."""
        return None if self.survey is None else self.survey.design(self._persons)

    def with_survey(self, survey: Survey | None) -> Self:
        """Declare how the persons were sampled, or remove that declaration.

        Parameters
        ----------
        survey : Survey or None
            The design, which names person columns. None makes every later analysis unweighted.

        Returns
        -------
        Responses
            The same responses under `survey`.

        See Also
        --------
        Survey : The sampling design.

        Examples
        --------
        >>> data = birt.datasets.load("pisa_math")
        >>> data.with_survey(birt.Survey(cluster="school")).survey
        Survey(cluster='school')
        """
        get_survey_columns(survey, self._persons.columns)
        return self._replace(survey=survey)._validate_design()

    def with_persons(self, columns: pd.DataFrame | pd.Series) -> Self:
        """Add or replace person columns.

        Parameters
        ----------
        columns : DataFrame or named Series
            Indexed by person id, in any order. Rows of other persons are ignored.

        Returns
        -------
        Responses
            A copy with the new person columns.

        See Also
        --------
        Responses.with_items : Add item columns.

        Examples
        --------
        >>> data = birt.datasets.load("pisa_math")
        >>> data.with_persons((data.persons["hisei"] > 0).rename("high_status")).persons.columns.tolist()
        ['school', 'female', 'hisei', 'migra', 'high_status']
        """
        if isinstance(columns, pd.Series) and columns.name is not None:
            columns = columns.to_frame()
        if not isinstance(columns, pd.DataFrame):
            raise DataError(
                "`with_persons` takes a DataFrame, or a Series with a name, indexed by person id."
            )
        check_unique_labels(columns.columns, "Column names", "Give each column a unique name.")
        check_unique_labels(columns.index, "Person ids", "Give each person one row.")
        rows = columns.index.get_indexer(self.person_ids)
        if (rows < 0).any():
            raise DataError(
                f"The columns have no row for the persons {format_labels(self.person_ids[rows < 0])}. Index "
                "them by person id, as `.persons` is; `.reindex(data.person_ids)` adds missing values for "
                "them."
            )
        persons = _assign_columns(self._persons, columns.iloc[rows].set_axis(self.person_ids))
        return self._replace(_persons=persons)._validate_design()

    def with_items(self, table: pd.DataFrame) -> Self:
        """Add or replace item columns, such as the properties that a formula uses.

        Parameters
        ----------
        table : DataFrame
            Indexed by item. A column ``max_score`` can raise an item's maximum, but not lower it.

        Returns
        -------
        Responses
            A copy with the new item columns.

        See Also
        --------
        Responses.with_persons : Add person columns.

        Examples
        --------
        >>> import pandas as pd
        >>> data = birt.datasets.load("lsat")
        >>> table = pd.DataFrame({"part": ["A", "A", "B", "B", "B"]}, data.item_ids)
        >>> data.with_items(table).items.loc["item3", "part"]
        'B'
        """
        items = _assign_columns(self._items, table.reindex(self.item_ids))
        items["max_score"] = np.fmax(items["max_score"], self.max_score).astype(int)
        cells = shift_reflected_scores(self.cells, self._items, items["max_score"].to_numpy())
        return self._replace(cells=cells, _items=items)

    def with_scores(self, scores: np.ndarray) -> Self:
        """Return a copy with other `scores`, in the order of `cells`, and without the chosen options."""
        cells = self.cells._replace(score=scores).as_read_only()
        return self._replace(cells=cells, _code_counts=None, chosen_options=None)

    def with_options(self, chosen_options: ChosenOptions | None) -> Self:
        """Return a copy with other chosen options, or with none."""
        return self._replace(chosen_options=chosen_options)

    def reindex_items(self, items: pd.DataFrame, indices: np.ndarray) -> Self:
        """Return a copy with the item table `items`, whose row ``indices[i]`` is the current item i."""
        shifted = shift_reflected_scores(self.cells, self._items, items["max_score"].to_numpy()[indices])
        reindexed = shifted._replace(item=indices[self.cells.item])
        cells = Cells.from_sparse(reindexed.to_sparse(len(items)))
        fields = self._take_cell_fields(cells, lambda: np.lexsort((reindexed.item, reindexed.person)))
        items = _copy_table(items).rename_axis("item")
        return self._replace(cells=cells, _items=items, _code_counts=None, **fields)

    def columns(self, spec: ColumnSelector) -> list[Any]:
        """Return the person columns that a name, a list of names or a glob matches."""
        return match_names(spec, self._persons.columns, "person column")

    def grouping(self, spec: ColumnSelector) -> tuple[np.ndarray, pd.Index]:
        """Number the groups that person columns define.

        Parameters
        ----------
        spec : name, list of names or glob
            Several columns make one label, joined by "/".

        Returns
        -------
        codes : ndarray of int
            Each person's index in `labels`.
        labels : pandas.Index
            The groups that occur, in sorted or categorical order, column by column.
        """
        table = self._persons[self.columns(spec)]
        if not table.shape[1]:
            raise DataError("Name at least one person column to group by.")
        check_no_missing_values(table, "persons")
        return factorize_groups(table, sort=True)

    def select(self, *, persons: PersonSelector | None = None, items: ItemSelector | None = None) -> Self:
        """Keep some persons or items.

        Each item keeps its `max_score`. Under a survey, the selected persons remain a domain of the whole
        sample's design.

        Parameters
        ----------
        persons, items : label, list of labels or boolean mask, optional
            What to keep; by default, all. Labels are taken in the order given, and a Series of booleans is
            aligned by its index. `items` also accepts globs.

        Returns
        -------
        Responses
            The selected responses.

        See Also
        --------
        Responses.drop : Remove persons or items.
        Responses.split : Split the persons into groups.

        Examples
        --------
        >>> data = birt.datasets.load("timss")
        >>> data.select(persons=data.persons["country"] == "AUS", items="M032760*").item_ids.tolist()
        ['M032760A', 'M032760B', 'M032760C']
        """
        rows = None if persons is None else find_indices(persons, self.person_ids, "person")
        columns = None if items is None else find_indices(items, self.item_ids, "item")
        if columns is not None and not len(columns):
            raise DataError("The `items=` selection leaves no items.")
        return self._take_indices(rows, columns)

    def drop(self, *, items: ItemSelector | None = None, persons: PersonSelector | None = None) -> Self:
        """Remove some items or persons.

        Parameters
        ----------
        items, persons : label, list of labels or boolean mask, optional
            What to remove, specified as in `select`.

        Returns
        -------
        Responses
            The remaining responses.

        See Also
        --------
        Responses.select : Keep persons or items.

        Examples
        --------
        >>> birt.datasets.load("lsat").drop(items=["item1", "item5"]).item_ids.tolist()
        ['item2', 'item3', 'item4']
        """

        def get_remaining_ids(
            spec: ItemSelector | PersonSelector, ids: pd.Index, label_type: str
        ) -> pd.Index | None:
            return None if spec is None else ids.delete(find_indices(spec, ids, label_type))

        return self.select(
            persons=get_remaining_ids(persons, self.person_ids, "person"),
            items=get_remaining_ids(items, self.item_ids, "item"),
        )

    def split(self, by: ColumnSelector) -> dict[Any, Self]:
        """Return each group's responses, without the items that were not administered in that group.

        Parameters
        ----------
        by : name, list of names or glob
            The person columns that define the groups. Several columns form one label, joined by "/".

        Returns
        -------
        dict
            From group label to `Responses`.

        See Also
        --------
        Responses.concat : Stack several data sets.
        fit_many : Fit a model to each group in parallel.

        Examples
        --------
        >>> parts = birt.datasets.load("fims").split("country")
        >>> {country: part.n_persons for country, part in parts.items()}
        {'AUS': 4320, 'JPN': 2051}
        """
        codes, labels = self.grouping(by)
        parts = (self._take_indices(np.flatnonzero(codes == code), None) for code in range(len(labels)))
        return {
            label: part._take_indices(None, np.unique(part.cells.item))
            for label, part in zip(labels, parts, strict=True)
        }

    def common_items(self, by: ColumnSelector) -> Self:
        """Keep only the items that were administered in every group.

        Parameters
        ----------
        by : name, list of names or glob
            The person columns that define the groups.

        Returns
        -------
        Responses
            All persons' responses to the common items.

        See Also
        --------
        Responses.split : Split the persons into groups.
        link : Link two calibrations through common items.

        Examples
        --------
        >>> birt.datasets.load("pisa").common_items("country").n_items
        26
        """
        codes, labels = self.grouping(by)
        is_administered = np.zeros((len(labels), self.n_items), bool)
        is_administered[codes[self.cells.person], self.cells.item] = True
        if not (is_common := is_administered.all(axis=0)).any():
            raise DataError(f"No item was administered in all of the groups {format_labels(labels)}.")
        return self._take_indices(None, np.flatnonzero(is_common))

    def dichotomise(self, partial: Literal["wrong", "right", "drop"] = "wrong") -> Self:
        """Score every item 0 or 1.

        Parameters
        ----------
        partial : {"wrong", "right", "drop"}
            Count partial credit as 0, count it as 1, or drop the items that have it.

        Returns
        -------
        Responses
            A copy in which every item has a `max_score` of 1.

        See Also
        --------
        partial_credit_sensitivity : Compare the three recodings in a variance study.

        Examples
        --------
        >>> data = birt.datasets.load("timss")
        >>> data.n_items, data.dichotomise("drop").n_items
        (11, 7)
        """
        check_choice("partial", partial, ("wrong", "right", "drop"), DataError)
        if partial == "drop":
            return self.select(items=self.max_score == 1)
        min_correct_score = self.max_score[self.cells.item] if partial == "wrong" else 1
        cells = self.cells._replace(score=self.cells.score >= min_correct_score)
        items = self._items.drop(columns=[LOWEST_CODE, IS_REFLECTED, IS_MAPPED], errors="ignore").assign(
            max_score=1
        )
        return self._replace(cells=cells.as_read_only(), _items=items)

    def describe(self) -> pd.DataFrame:
        """Compute unweighted classical item statistics, and flag problems to resolve before a fit.

        Returns
        -------
        DataFrame
            ``n``, ``mean``, ``max_score``, ``proportion`` (of the maximum), ``item_rest`` (the correlation
            with the person's other scores), a count for each declared code, such as ``missing_9``, and
            ``flag``, which is empty for an item with no problem. Its ``attrs`` have ``n_without_responses``,
            ``without_responses`` (ids), ``n_zero_scores``, ``n_perfect_scores``,
            ``disconnected_subsets`` (lists of items; empty if all are linked) and Cronbach's ``alpha``, which
            under booklets is that of the average booklet.

        See Also
        --------
        analyse_distractors : Statistics by response option.
        item_fit : Item statistics under a fitted model.

        Notes
        -----
        Declared codes are counted on reading, so selecting or stacking persons drops their columns.

        References
        ----------
        Cronbach, L. J. (1951). Coefficient alpha and the internal structure of tests. *Psychometrika*, 16,
        297-334.

        Examples
        --------
        >>> table = birt.datasets.load("lsat").describe()
        >>> table[["n", "proportion", "item_rest"]].round(2)
                  n  proportion  item_rest
        item
        item1  1000        0.83       0.25
        item2  1000        0.66       0.25
        item3  1000        0.77       0.31
        item4  1000        0.61       0.22
        item5  1000        0.84       0.17
        >>> print(round(table.attrs["alpha"], 2))
        0.45
        """
        return compute_item_statistics(self, self._code_counts)

    def to_wide(self) -> pd.DataFrame:
        """Return the scores as a table with a row for each person and a column for each item.

        Returns
        -------
        DataFrame
            The scores as floats, with NaN where an item was not administered.

        See Also
        --------
        Responses.from_wide : Read such a table.

        Examples
        --------
        >>> birt.datasets.load("lsat").to_wide().tail(2)
        item    item1  item2  item3  item4  item5
        person
        999       1.0    1.0    1.0    1.0    1.0
        1000      1.0    1.0    1.0    1.0    1.0
        """
        table = np.full((self.n_persons, self.n_items), np.nan)
        table[self.cells.person, self.cells.item] = self.cells.score
        return pd.DataFrame(table, self.person_ids, self.item_ids, copy=False)

    @cached_property
    def _subset_survey(self) -> Survey | None:
        return None if self.survey is None else self.survey.prepare_for_subsets(self._persons)

    def _validate_design(self) -> Self:
        """Build the design eagerly, so that an invalid survey raises in the call that declares it."""
        _ = self.design
        return self

    def _replace(self, **fields: Any) -> Self:
        """Return a copy with other values of `fields`, sharing the remaining, immutable fields."""
        names = ["cells", "credit", "survey", "_persons", "_items", "_code_counts", "_response_columns"]
        names.append("chosen_options")
        if fields.keys().isdisjoint(["_persons", "survey"]) and "design" in self.__dict__:
            # The cached `design` remains valid.
            names.append("design")
        replaced = object.__new__(type(self))
        replaced._initialize_fields(**{name: getattr(self, name) for name in names} | fields)
        return replaced

    def _take_indices(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        table = self.cells.to_sparse(self.n_items)
        fields: dict[str, Any] = {}
        if rows is not None:
            table = table[rows]
            fields = {"_persons": self._persons.iloc[rows], "survey": self._subset_survey}
        if columns is not None:
            table = table[:, columns]
            fields["_items"] = self._items.iloc[columns]
        counts = self._code_counts if rows is None else None
        if counts is not None and columns is not None:
            counts = counts.iloc[columns]
        cells = Cells.from_sparse(table)

        def find_source_cells() -> np.ndarray:
            person = cells.person if rows is None else rows[cells.person]
            return self.cells.find_indices(person, cells.item if columns is None else columns[cells.item])

        fields |= self._take_cell_fields(cells, find_source_cells)
        return self._replace(cells=cells, _code_counts=counts, **fields)

    def _take_cell_fields(self, cells: Cells, find_source_cells: Callable[[], np.ndarray]) -> dict[str, Any]:
        """Return the fields with a value for each of the new `cells`, given their indices in `self.cells`."""
        if self._response_columns.columns.empty and self.chosen_options is None:
            return {"_response_columns": pd.DataFrame(index=pd.RangeIndex(len(cells.score)))}
        indices = find_source_cells()
        return {
            "_response_columns": self._response_columns.iloc[indices].reset_index(drop=True),
            "chosen_options": self.chosen_options and self.chosen_options.take_cells(indices),
        }


def _copy_table(table: pd.DataFrame) -> pd.DataFrame:
    """Copy `table` and its index, which `DataFrame.copy` shares.

    A frame built with ``copy=False`` would otherwise share the caller's arrays.
    """
    return table.copy().set_axis(table.index.copy(deep=True))


def _stack_surveys(parts: Mapping[Any, Responses], name: str) -> Survey | None:
    surveys = {label: (part.survey, part._persons) for label, part in parts.items() if part.survey}
    if surveys and (labels_without_survey := [label for label in parts if label not in surveys]):
        raise DataError(
            f"The occasions {format_labels(surveys)} have a survey, but "
            f"{format_labels(labels_without_survey)} have none. Declare one with "
            "`.with_survey(Survey(...))`, where `Survey()` is a simple random sample, or drop the others' "
            "with `.with_survey(None)`."
        )
    return Survey.stack(surveys, name) if surveys else None


def _assign_columns(table: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    """Add or replace columns in one step. `DataFrame.assign` warns about fragmentation above 100 columns."""
    order = list(dict.fromkeys([*table.columns, *added.columns]))
    return pd.concat([table.drop(columns=added.columns, errors="ignore"), added.copy()], axis=1)[order]
