"""The sensitivity of a trend to the scoring of omitted responses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import Label, Seed
from bayesirt.data import Responses
from bayesirt.diagnostics import item_fit
from bayesirt.diagnostics.screening import find_misfitting_items
from bayesirt.equating.trends import Trend, trend
from bayesirt.errors import DataError
from bayesirt.latent.model_data import validate_responses


@dataclass(frozen=True, eq=False, repr=False)
class OmissionSensitivity:
    """The result of `omission_sensitivity`: one trend under two scorings of omitted responses.

    Column names end in the scoring, ``_wrong`` or ``_missing``.

    Attributes
    ----------
    changes : DataFrame
        In the rows of `Trend.changes`: each scoring's ``change`` and ``se``, and missing minus
        wrong as ``difference``.
    occasions : DataFrame
        The proportion of responses ``omitted``, each scoring's ``mean`` and number of ``misfits``, and the
        ``correlation`` of the two sets of difficulties.
    items : DataFrame
        By (``occasion``, ``item``): ``omitted``, and each scoring's ``difficulty`` and ``infit``.
    trends : dict
        The `Trend` under "wrong" and under "missing".

    See Also
    --------
    omission_sensitivity : Run the comparison.
    Trend : The result under each scoring.

    Examples
    --------
    >>> scores = birt.datasets.load("pisa_math").to_wide().assign(year=[2015] * 300 + [2018] * 265)
    >>> scores.iloc[300::4, 0] = 9
    >>> as_wrong = birt.Responses.from_wide(scores, "M*", wrong=9)
    >>> as_missing = birt.Responses.from_wide(scores, "M*", missing=9)
    >>> result = birt.omission_sensitivity(as_wrong, as_missing, "year", method="ml", seed=1)
    >>> result.occasions[["omitted", "correlation"]].round(2)
              omitted  correlation
    occasion
    2015         0.00         0.99
    2018         0.02         0.99
    """

    changes: pd.DataFrame
    occasions: pd.DataFrame
    items: pd.DataFrame
    trends: dict[str, Trend]

    def __repr__(self) -> str:
        return f"{self.changes.round(1).to_string()}\n\n{self.occasions.round(3).to_string()}"


def omission_sensitivity(
    as_wrong: Responses,
    as_missing: Responses,
    occasion: Label,
    *,
    infit: tuple[float, float] = (0.77, 1.30),
    seed: Seed = None,
    **options: Any,
) -> OmissionSensitivity:
    """Compare a trend with omissions scored as wrong to the same trend with them ignored.

    Parameters
    ----------
    as_wrong, as_missing : Responses
        The same files, read with the omission code in ``wrong=`` and in ``missing=``.
    occasion : name
        The person column of occasions.
    infit : (float, float)
        Items outside this range, in their occasion's separate calibration, count as misfits.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    **options
        As in `trend`.

    Returns
    -------
    OmissionSensitivity
        The changes, the occasions and the items under both scorings.

    See Also
    --------
    OmissionSensitivity : The result.
    trend : The analysis that is repeated.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Examples
    --------
    Here the code 9 marks omissions, which occur only in the second year:

    >>> scores = birt.datasets.load("pisa_math").to_wide().assign(year=[2015] * 300 + [2018] * 265)
    >>> scores.iloc[300::4, 0] = 9
    >>> as_wrong = birt.Responses.from_wide(scores, "M*", wrong=9)
    >>> as_missing = birt.Responses.from_wide(scores, "M*", missing=9)
    >>> result = birt.omission_sensitivity(as_wrong, as_missing, "year", method="ml", seed=1)
    >>> result.changes[["change_wrong", "change_missing"]].round(1)
                   change_wrong  change_missing
    earlier later
    2015    2018          -18.3           -12.7
    """
    _check_same_responses(validate_responses(as_wrong), validate_responses(as_missing))
    entropy = np.random.default_rng(seed).integers(2**63)
    trends = {
        name: trend(data, occasion, seed=int(entropy), **options)
        for name, data in (("wrong", as_wrong), ("missing", as_missing))
    }
    items = _join_scorings({name: _build_item_table(result) for name, result in trends.items()})
    administered_counts, response_counts = items.pop("n_wrong"), items.pop("n_missing").fillna(0)
    items.insert(0, "omitted", 1 - response_counts / administered_counts)

    def group_by_occasion(
        table: pd.DataFrame | pd.Series,
    ) -> pd.api.typing.DataFrameGroupBy | pd.api.typing.SeriesGroupBy:
        return table.groupby(level="occasion", sort=False)

    occasions = pd.DataFrame(
        {
            "omitted": 1
            - group_by_occasion(response_counts).sum() / group_by_occasion(administered_counts).sum()
        }
    )
    for name, result in trends.items():
        occasions[f"mean_{name}"] = group_by_occasion(result.means["mean"]).first()
        occasions[f"misfits_{name}"] = group_by_occasion(items[f"infit_{name}"]).agg(
            lambda values: len(find_misfitting_items(values, infit))
        )
    occasions["correlation"] = group_by_occasion(items).apply(
        lambda values: values["difficulty_wrong"].corr(values["difficulty_missing"])
    )
    changes = _join_scorings({name: result.changes[["change", "se"]] for name, result in trends.items()})
    changes["difference"] = changes["change_missing"] - changes["change_wrong"]
    return OmissionSensitivity(changes, occasions, items, trends)


def _build_item_table(result: Trend) -> pd.DataFrame:
    fits = {
        label: item_fit(fit, at="wle" if fit.method == "jml" else "posterior", draws=0)[["n", "infit"]]
        for label, fit in result.separate_fits.items()
    }
    return result.items()[["difficulty"]].join(pd.concat(fits, names=["occasion"]))


def _join_scorings(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    wrong, missing = (table.add_suffix(f"_{name}") for name, table in tables.items())
    return wrong.join(missing)


def _check_same_responses(as_wrong: Responses, as_missing: Responses) -> None:
    remedy = "Read the same files twice, with the omission code first in `wrong=` and then in `missing=`."
    if not (
        as_wrong.person_ids.equals(as_missing.person_ids) and as_wrong.item_ids.equals(as_missing.item_ids)
    ):
        raise DataError(f"The two data sets have different persons or items. {remedy}")
    full, partial = (
        data.cells._replace(score=data.cells.score + np.int64(1)).to_sparse(data.n_items)
        for data in (as_wrong, as_missing)
    )
    omitted = full - partial
    if not 0 < omitted.nnz == full.nnz - partial.nnz or np.any(omitted.data != 1):
        raise DataError(f"`as_missing` must be `as_wrong` without some of its zeros. {remedy}")
