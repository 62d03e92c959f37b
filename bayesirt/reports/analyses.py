"""The results that several sections share, and the limits on what a report discloses."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bayesirt.aliases import Label, Seed
from bayesirt.data import analyse_distractors
from bayesirt.diagnostics import item_fit, q3
from bayesirt.diagnostics.dependence import LARGE_Q3
from bayesirt.diagnostics.replication import SIGNIFICANCE_LEVEL
from bayesirt.dimensions import select_dimension
from bayesirt.equating import Scale
from bayesirt.equating.scales import select_dimension_scale
from bayesirt.errors import DataError, ModelError
from bayesirt.plots.wright_map import LevelCuts, WrightMap
from bayesirt.results import Fit
from bayesirt.results.cell_sizes import MIN_CELL_SIZE
from bayesirt.results.disclosure import remove_persons
from bayesirt.scoring.joint_scores import get_factor_distribution

SMALL_ITEM_REASON = f"fewer than {MIN_CELL_SIZE} responses, so its statistics are withheld"


@dataclass(frozen=True, eq=False)
class Analyses:
    """Each property raises a `ModelError` or a `DataError` if the fit does not support it."""

    fit: Fit
    scale: Scale | None
    cuts: LevelCuts | None
    seed: Seed
    #: Distinguishes the element ids of the figures of different dimensions.
    id_salt: str = ""

    def check_responses(self) -> None:
        if not self.fit.data.n_responses:
            raise DataError("The fit has no responses, as it was saved with persons=False.")
        if np.count_nonzero(self.fit.model.model_data.weight) < MIN_CELL_SIZE:
            raise DataError(f"Fewer than {MIN_CELL_SIZE} persons have responses.")

    @cached_property
    def dimensions(self) -> dict[Label, Analyses]:
        """The analyses of each dimension's marginal fit, without the items that have cross-loadings."""
        names = get_factor_distribution(self.fit).dimensions
        return {
            name: replace(
                self,
                fit=select_dimension(self.fit, name),
                scale=select_dimension_scale(self.scale, name),
                id_salt=f"{name}: ",
            )
            for name in names
        }

    @cached_property
    def small_items(self) -> pd.Index:
        """The items whose statistics could disclose a person's response."""
        return self.fit.data.item_ids[_find_small_cells(self.fit.data.category_counts)]

    @cached_property
    def is_small_curve(self) -> np.ndarray:
        """As `small_items`, as a mask of the curves, of which an item can have one for each group."""
        is_small = _find_small_cells(self.fit.model.model_data.data.category_counts)
        if is_small.all():
            raise DataError(f"Every item curve has fewer than {MIN_CELL_SIZE} responses.")
        return is_small

    def drop_small_items(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[~table.index.get_level_values("item").isin(self.small_items)]

    @cached_property
    def calibration(self) -> Fit:
        """The fit without persons, schools, small groups and rare levels of predictors."""
        try:
            draws = remove_persons(self.fit)
        except ModelError:
            # The original message can name the persons or their rare values.
            raise ModelError(
                "These estimates could reveal individual results. `fit.save(path, persons=False)` names the "
                "cause."
            ) from None
        return Fit(draws.model, draws.idata)

    @cached_property
    def classical_statistics(self) -> pd.DataFrame:
        self.check_responses()
        return self.fit.data.describe()

    @cached_property
    def item_fit(self) -> pd.DataFrame:
        self.check_responses()
        table = item_fit(self.fit, seed=self.seed, progressbar=False)
        return self.drop_small_items(table.set_axis(table.index.get_level_values("item")))

    @cached_property
    def distractors(self) -> pd.DataFrame:
        self.check_responses()
        return self.drop_small_items(analyse_distractors(self.fit.data))

    @cached_property
    def item_pairs(self) -> pd.DataFrame:
        """Q3 by pair, most significant first. Fisher's z replaces replicates, which are slow for pairs."""
        self.check_responses()
        pairs = q3(self.fit, draws=0, progressbar=False).query(f"n >= {MIN_CELL_SIZE}").dropna()
        size = pairs["adjusted"].abs()
        z = np.arctanh(size.clip(upper=0.999)) * np.sqrt(pairs["n"] - 3)
        is_flagged = (size > LARGE_Q3) & (2 * ndtr(-z) * len(pairs) < SIGNIFICANCE_LEVEL)
        return pairs.assign(flag=is_flagged).iloc[np.lexsort([-z, ~is_flagged])]

    @cached_property
    def wright_map(self) -> WrightMap:
        self.fit.model.measurement.check_unidimensional()
        scale = select_dimension_scale(self.scale, None)
        return WrightMap(self.fit, np.flatnonzero(~self.is_small_curve), scale, self.cuts, 0.5, None)


def _find_small_cells(category_counts: np.ndarray) -> np.ndarray:
    counts = category_counts.sum(axis=1)
    return (counts > 0) & (counts < MIN_CELL_SIZE)
