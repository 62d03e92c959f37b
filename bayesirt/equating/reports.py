"""The tables of a trend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from bayesirt.aliases import Label
from bayesirt.data.order import find_adjacent_grades
from bayesirt.equating.chain import Chain
from bayesirt.equating.contrasts import (
    MEAN,
    SD,
    ContrastEstimates,
    classify_effect_size,
    compute_significance,
    compute_years_of_learning,
)
from bayesirt.equating.occasions import Occasions
from bayesirt.equating.requests import StatisticSelection
from bayesirt.errors import DataError, ModelError, format_labels, warn
from bayesirt.intervals import Interval
from bayesirt.labels import check_no_missing_values, factorize_groups, find_mask_indices
from bayesirt.survey import Design, Survey
from bayesirt.validation import check_choice

_CALIBRATION_ERRORS = ("items", "persons")
_SCALED_ERROR_COLUMNS = ["se", "se_sampling", "se_calibration", "se_link", "link_error"]


@dataclass(frozen=True, eq=False)
class ReportOptions:
    """The reporting options of `trend`, for the scale `centre` + `unit`·θ."""

    occasions: Occasions
    by: Any
    where: Any
    grade_gain: Any
    grade_effect_size: float | None
    calibration_error: str
    ci_prob: float | None
    statistics: Any = None
    cuts: Any = None
    centre: float = 500.0
    unit: float = 100.0

    def __post_init__(self) -> None:
        check_choice("calibration_error", self.calibration_error, _CALIBRATION_ERRORS)
        if self.grade_gain is not None and self.grade_effect_size is not None:
            raise ModelError(
                "`grade_gain` and `grade_effect_size` both define a year of learning. Pass only one."
            )
        if isinstance(self.grade_gain, str):
            self.get_grade_pairs(self.grade_gain)
        else:
            for name in ("grade_gain", "grade_effect_size"):
                gain = getattr(self, name)
                if gain is not None and not (isinstance(gain, Real) and 0 < float(gain) < np.inf):
                    raise ModelError(f"`{name}` must be a year's gain, above 0, not {gain!r}.")
        _ = self.interval, self.groups, self.selection

    @cached_property
    def selection(self) -> StatisticSelection:
        return StatisticSelection.from_options(self.statistics, self.cuts)

    @property
    def has_statistic_level(self) -> bool:
        return self.statistics is not None or self.cuts is not None

    @cached_property
    def interval(self) -> Interval:
        return Interval(Interval.from_probability(self.ci_prob).prob, "eti")

    @cached_property
    def design(self) -> Design:
        data = self.occasions.data
        return data.design or Survey().design(data.persons)

    @cached_property
    def groups(self) -> dict[Any, list[np.ndarray]]:
        """The person indices of each group on each occasion on which it has any, the overall group first."""
        data, labels, rows = self.occasions.data, self.occasions.labels, self._eligible_rows
        if self.where is not None:
            if pd.api.types.infer_dtype(self.where if np.ndim(self.where) == 1 else []) != "boolean":
                raise DataError(
                    "`where=` takes True or False for each person, as `comparable_persons` gives."
                )
            rows = np.intersect1d(rows, find_mask_indices(self.where, data.person_ids, "person"))
        if len(overall := self._split_by_occasion(rows)) < 2:
            raise DataError(
                f"Fewer than two of the occasions {format_labels(labels)} have selected persons with "
                "responses and a positive weight."
            )
        if self.by is None:
            return {"all": overall}
        table = data.persons[data.columns(self.by)].iloc[rows]
        check_no_missing_values(table, "persons")
        codes, names = factorize_groups(table, sort=True)
        groups = {name: self._split_by_occasion(rows[codes == code]) for code, name in enumerate(names)}
        if incomplete_groups := [name for name, subsets in groups.items() if len(subsets) < len(overall)]:
            warn(
                f"The groups {format_labels(incomplete_groups)} were not sampled on every occasion, so the "
                "overall change compares different populations. Pass where=comparable_persons(...)."
            )
        return {"overall" if "all" in groups else "all": overall} | groups

    def get_grade_pairs(self, column: Label) -> dict[tuple[Any, Any, Any], list[np.ndarray]]:
        """Return the person indices of each pair of adjacent grades in `column`, by occasion."""
        data, pairs = self.occasions.data, {}
        grade = data.persons[data.columns([column])[0]]
        rows = self._eligible_rows[grade.notna().to_numpy()[self._eligible_rows]]
        codes, labels, adjacent = find_adjacent_grades(grade.iloc[rows])
        for (occasion_index, occasion), (lower, upper) in product(enumerate(self.occasions.labels), adjacent):
            subsets = [
                rows[(codes == code) & (self.occasions.occasion_codes[rows] == occasion_index)]
                for code in (lower, upper)
            ]
            if all(map(len, subsets)):
                pairs[occasion, labels[lower], labels[upper]] = subsets
        if not pairs:
            raise DataError(
                f"No occasion tested two adjacent values of {column!r}, so no annual gain is defined."
            )
        return pairs

    @cached_property
    def _eligible_rows(self) -> np.ndarray:
        return np.flatnonzero((self.design.weight > 0) & (np.diff(self.occasions.data.cells.start) > 0))

    def _split_by_occasion(self, rows: np.ndarray) -> list[np.ndarray]:
        occasion_codes = self.occasions.occasion_codes[rows]
        return [rows[occasion_codes == occasion_index] for occasion_index in np.unique(occasion_codes)]


@dataclass(frozen=True, eq=False)
class Report:
    """Builds the tables of a trend. `estimates` has one entry for each of `request.groups`."""

    chain: Chain
    request: ReportOptions
    estimates: Sequence[ContrastEstimates]

    @classmethod
    def from_chain(cls, chain: Chain, request: ReportOptions) -> Self:
        use_item_draws = request.calibration_error == "items"
        selection = request.selection
        cuts = ((selection.cuts - request.centre) / request.unit).tolist()
        estimates = [
            ContrastEstimates.from_subsets(
                chain, request.design, subsets, use_item_draws, selection.quantile_levels, cuts
            )
            for subsets in request.groups.values()
        ]
        for masks, problem in (
            (
                [entry.df == 0 for entry in estimates],
                "are all in one sampling unit, so there is no standard error",
            ),
            (
                [~entry.is_identified for entry in estimates],
                "do not determine a mean and an SD, so the errors are too small",
            ),
        ):
            cases = [
                f"{group} in {chain.occasions.labels[occasion_index]}"
                for group, entry, mask in zip(request.groups, estimates, masks, strict=True)
                for occasion_index in entry.occasion_codes[mask]
            ]
            if cases:
                warn(f"The persons of {format_labels(cases)} {problem}. Merge small groups.")
        return cls(chain, request, estimates)

    def build_means_table(self) -> pd.DataFrame:
        rows, (centre, unit) = {}, (self.request.centre, self.request.unit)
        response_counts = np.diff(self.chain.occasions.data.cells.start)
        for group, (estimates, subsets) in enumerate(
            zip(self.estimates, self.request.groups.values(), strict=True)
        ):
            for k, persons in enumerate(subsets):
                errors = self._compute_errors(estimates, MEAN, k)
                deff = (
                    estimates.sampling[MEAN, k, k] / (estimates.simple_variance[k] or np.nan)
                    if estimates.df[k]
                    else np.nan
                )
                rows[group, 0, estimates.occasion_codes[k]] = {
                    "mean": centre + unit * estimates.value[k, MEAN],
                    **errors,
                    "sd": unit * estimates.value[k, SD],
                    "sd_se": unit * estimates.compute_errors(SD, k)["se"],
                    "n": len(persons),
                    "deff": deff,
                    "effective_n": len(persons) / (deff or np.nan),
                    "n_items": response_counts[persons].mean(),
                }
        return self._build_table(rows, ["occasion"], "mean").drop(columns="link_error")

    def build_estimates_table(self) -> pd.DataFrame:
        request, rows = self.request, {}
        statistics = request.selection.indices
        for (group, estimates), (code, statistic) in product(
            enumerate(self.estimates), enumerate(statistics.values())
        ):
            centre = request.centre * (statistic != SD and not request.selection.is_share(statistic))
            for k, occasion in enumerate(estimates.occasion_codes):
                rows[group, code, occasion] = {
                    "estimate": centre + self._get_unit(statistic) * estimates.value[k, statistic],
                    **self._compute_errors(estimates, statistic, k),
                }
        table = self._build_table(rows, ["occasion"], "estimate", list(statistics))
        is_share = table.index.isin(request.selection.band_labels, "statistic")
        bounds = ["estimate_lower", "estimate_upper"]
        table.loc[is_share, bounds] = table.loc[is_share, bounds].clip(0, 1)
        return table

    def build_changes_table(self) -> pd.DataFrame:
        request, gain = self.request, self.request.grade_gain
        if isinstance(gain, str):
            gains = self.build_grade_gains_table(gain)
            if not (gain := np.average(gains["gain"], weights=gains["se"].fillna(np.inf) ** -2 + 1e-300)) > 0:
                raise DataError(
                    f"The mean gain between adjacent values of {request.grade_gain!r} is {gain:.1f}, but "
                    "`grade_gain` must be above 0."
                )
        statistics = request.selection.indices
        table = self._build_differences_table(
            list(statistics.values()), "change", list(statistics) if request.has_statistic_level else None
        )
        effect_size = np.array(
            [
                estimates.compute_effect_size(later, earlier) if statistic == MEAN else np.nan
                for estimates, statistic, earlier, later in self._list_pairs(
                    list(statistics.values())
                ).values()
            ]
        )
        is_mean = pd.Series(~np.isnan(effect_size), table.index)
        table = table.assign(
            p_decline=stdtr(table["df"], -table["t"]),
            effect_size=effect_size,
            effect=pd.Series(classify_effect_size(effect_size), table.index).where(is_mean),
            years=compute_years_of_learning(
                table["change"].where(is_mean), effect_size, gain, request.grade_effect_size
            ),
        )
        effect_size_formula = request.grade_effect_size and f"effect_size / {request.grade_effect_size:g}"
        table.attrs |= {"grade_gain": gain, "years": f"change / {gain:.4g}" if gain else effect_size_formula}
        return table

    def build_sds_table(self) -> pd.DataFrame:
        table = self._build_differences_table([SD], "difference")
        if self.chain.is_rasch:
            table = table.drop(columns=["se_link", "link_error"])
        pairs = self._list_pairs([SD]).values()
        sds = self.request.unit * np.array([estimates.value[pair, SD] for estimates, _, *pair in pairs])
        for k, name in enumerate(("sd_earlier", "sd_later")):
            table.insert(k, name, sds[:, k])
        return table.assign(ratio=sds[:, 1] / sds[:, 0])

    def build_grade_gains_table(self, column: Label) -> pd.DataFrame:
        request, rows = self.request, {}
        for key, subsets in request.get_grade_pairs(column).items():
            estimates = ContrastEstimates.from_subsets(
                self.chain, request.design, subsets, request.calibration_error == "items"
            )
            rows[key] = {
                "gain": request.unit * np.diff(estimates.value[:, MEAN])[0],
                "se": request.unit * estimates.compute_errors(MEAN, 1, 0)["se"],
                "effect_size": estimates.compute_effect_size(1, 0),
            }
        return pd.DataFrame.from_dict(rows, "index").rename_axis(["occasion", "lower", "upper"])

    def _list_pairs(self, statistics: list[int]) -> dict[tuple, tuple[ContrastEstimates, int, int, int]]:
        """Return (estimates, statistic, earlier subset, later subset), keyed as `_build_table` requires."""
        return {
            (group, code, *estimates.occasion_codes[list(pair)]): (estimates, statistic, *pair)
            for group, estimates in enumerate(self.estimates)
            for code, statistic in enumerate(statistics)
            for pair in combinations(range(len(estimates.occasion_codes)), 2)
        }

    def _build_differences_table(
        self, statistics: list[int], name: str, statistic_labels: list[str] | None = None
    ) -> pd.DataFrame:
        rows = {
            key: {
                name: self._get_unit(statistic)
                * (estimates.value[later, statistic] - estimates.value[earlier, statistic]),
                **self._compute_errors(estimates, statistic, later, earlier),
            }
            for key, (estimates, statistic, earlier, later) in self._list_pairs(statistics).items()
        }
        table = self._build_table(rows, ["earlier", "later"], name, statistic_labels)
        return table.assign(**compute_significance(table[name] / table["se"], table["df"]))

    def _get_unit(self, statistic: int) -> float:
        return 1.0 if self.request.selection.is_share(statistic) else self.request.unit

    def _compute_errors(
        self, estimates: ContrastEstimates, statistic: int, later: int, earlier: int | None = None
    ) -> dict[str, float]:
        errors = estimates.compute_errors(statistic, later, earlier)
        return errors | {name: self._get_unit(statistic) * errors[name] for name in _SCALED_ERROR_COLUMNS}

    def _build_table(
        self,
        rows: dict[Any, dict],
        occasion_levels: list[str],
        name: str,
        statistic_labels: list[str] | None = None,
    ) -> pd.DataFrame:
        """Build a table from `rows`, keyed by the indices of the group, the statistic and the occasions.

        Column `name` gets a t interval.
        """
        request, labels = self.request, self.chain.occasions.labels
        levels = [
            pd.Index(list(request.groups), tupleize_cols=False),
            statistic_labels or [""],
            *[labels] * len(occasion_levels),
        ]
        index = pd.MultiIndex(levels, np.array(list(rows)).T, names=["group", "statistic", *occasion_levels])
        unused_levels = ["group"] * (request.by is None) + ["statistic"] * (statistic_labels is None)
        frame = pd.DataFrame(rows.values())
        half_width = frame["se"] * stdtrit(frame["df"], request.interval.tails[1])
        frame.insert(2, f"{name}_lower", frame[name] - half_width)
        frame.insert(3, f"{name}_upper", frame[name] + half_width)
        return request.interval.build_table(
            {column: values.to_numpy() for column, values in frame.items()},
            index.droplevel(unused_levels),
            weighted=request.design.weighted,
            centre=request.centre,
            unit=request.unit,
            band_labels=request.selection.band_labels,
        )
