"""Excluding misfitting items and persons from a calibration."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import Seed
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.data import Responses
from bayesirt.diagnostics.item_statistics import LOW_CORRELATION, compute_point_statistics, has_low_slope
from bayesirt.diagnostics.mean_squares import is_at_wle
from bayesirt.diagnostics.person_statistics import person_fit
from bayesirt.errors import ModelError, collect_warnings, format_labels, warn
from bayesirt.estimation.methods import validate_method
from bayesirt.models import IRT
from bayesirt.models.restriction import build_scoring_model, restrict_model, validate_restrictable_model
from bayesirt.progress import show_spinner
from bayesirt.results import Fit

_MIN_ITEM_COUNT = 3
_REVERSAL_Z = -2.5


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """The result of `screen`: the items and persons that were dropped, and the fits without them.

    Attributes
    ----------
    log : DataFrame
        A row for each item or person dropped: ``step``, ``kind`` ("item" or "person"), ``label``, and the
        violated ``statistic`` with its ``value`` at the time.
    items : DataFrame
        By item: ``infit_before``, ``infit_after`` (NaN if dropped) and ``dropped``.
    kept : Responses
        The responses without the dropped items and persons.
    calibration : Fit
        The fit of `kept`. Use it for linking.
    fit : Fit
        The fit of all items and the kept persons, with the kept items and the population fixed at
        `calibration`. Use it for scoring; ``abilities(fit, data=...)`` scores the dropped persons too.
    infit : (float, float)
        The range of infit within which items were kept.

    See Also
    --------
    screen : Run the screening.
    plot_screening : Plot the infit before and after.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("pisa_math"), "Rasch")
    >>> result = birt.screen(model, infit=(0.8, 1.1), method="ml", seed=1)
    >>> result.calibration.data.n_items, result.fit.data.n_items
    (8, 11)
    """

    log: pd.DataFrame
    items: pd.DataFrame
    kept: Responses
    calibration: Fit
    fit: Fit
    infit: tuple[float, float]

    def __repr__(self) -> str:
        dropped, person_count = self.items.index[self.items["dropped"]], (self.log["kind"] == "person").sum()
        names = f" ({format_labels(dropped)})" * bool(len(dropped))
        persons = f"{person_count:,} person" + "s" * int(person_count != 1)
        return f"<Screening: dropped {len(dropped)} of {len(self.items)} items{names} and {persons}>"


def screen(
    model: IRT,
    infit: tuple[float, float] = (0.77, 1.30),
    person_t: float | None = 5,
    *,
    item_rest: float | None = None,
    at: str = "posterior",
    method: str = "nuts",
    seed: Seed = None,
    progressbar: bool = True,
    **sampler_options: Any,
) -> Screening:
    """Remove misfitting items and persons from a calibration.

    The item with the worst fit is dropped and the model is refitted, until all items fit. Misfitting persons
    are then dropped, and the items are checked again.

    Parameters
    ----------
    model : IRT
        The model to screen, not yet fitted.
    infit : (float, float)
        Items within this range, ends included, are kept. The worst has the largest `abs(log(infit))`.
    person_t : float or None
        Persons with a larger outfit t are dropped. None keeps everyone.
    item_rest : float, optional
        The minimum item-rest correlation of an item. By default it is 0.2, and applies only to items whose
        estimated slope is clearly below half the median, because a free slope keeps a weak item's infit near
        1.
    at : {"posterior", "wle"}
        As in `item_fit`.
    method : {"nuts", "advi", "map", "ml"}
        For the final fits. Intermediate fits use ML, or ADVI for random effects that ML cannot estimate.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    progressbar : bool
        Whether to show a progress bar.
    **sampler_options
        For the final fits, as in `IRT.fit`.

    Returns
    -------
    Screening
        The log of what was dropped, a fit for linking and a fit for scoring.

    See Also
    --------
    Screening : The result.
    plot_screening : Plot it.
    item_fit : The item statistics.
    person_fit : The person statistics.

    References
    ----------
    Afrassa, T. M., & Keeves, J. P. (1997). Changes in students' mathematics achievement in Australian lower
    secondary schools over time: A Rasch analysis. Paper presented at the AARE conference.

    Examples
    --------
    >>> model = birt.IRT(birt.datasets.load("pisa_math"), "Rasch")
    >>> result = birt.screen(model, infit=(0.8, 1.1), method="ml", seed=1)
    >>> result.log.query("kind == 'item'")[["label", "statistic", "value"]].round(2)
         label statistic  value
    0  M423Q01     infit   1.14
    1  M564Q02     infit   1.12
    2  M564Q01     infit   1.12
    """
    model = validate_restrictable_model(model)
    check_ordered_scores(model, "`screen`")
    _check_arguments(infit, person_t, item_rest)
    is_at_wle(at)
    method, rng = validate_method(method), np.random.default_rng(seed)
    current_model, log, history = model, [], []
    with show_spinner("Screening", progressbar):
        while True:
            intermediate_fit = _fit_intermediate_model(current_model)
            history.append(table := compute_point_statistics(intermediate_fit, at))
            if violation := _find_worst_item(intermediate_fit, table, infit, item_rest):
                if current_model.data.n_items <= _MIN_ITEM_COUNT:
                    warn(
                        f"Only {len(table)} items are left, and {format_labels(violation[:1])} misfits. "
                        "Check the keys."
                    )
                    break
                log.append((len(history), "item", *violation))
                current_model = restrict_model(
                    model, current_model.data.drop(items=table.index == violation[0]), model.anchors
                )
                continue
            if person_t is None:
                break
            outfit_t = person_fit(intermediate_fit, at=at, draws=0)["outfit_t"]
            if not (is_misfit := outfit_t > person_t).any():
                break
            log += [
                (len(history), "person", person, "outfit_t", value)
                for person, value in outfit_t[is_misfit].items()
            ]
            current_model = restrict_model(model, current_model.data.drop(persons=is_misfit), model.anchors)

    kept_data, options = current_model.data, {"seed": rng, "progressbar": progressbar, **sampler_options}
    fit = calibration = current_model.fit(method, **options)
    if kept_data.n_items < model.data.n_items:
        data = model.data.select(persons=kept_data.person_ids)
        is_reversed = (history[0]["item_rest"] * np.sqrt(history[0]["n"]) < _REVERSAL_Z).to_numpy()
        with collect_warnings() as messages:
            fit = build_scoring_model(model, data, calibration, is_reversed).fit(method, **options)
        for message in messages:
            if "reverse-keyed" not in message:  # This warning is redundant for an item that was dropped.
                warn(message)
    items = pd.DataFrame({"infit_before": history[0]["infit"]}).assign(
        infit_after=history[-1]["infit"], dropped=~model.data.item_ids.isin(kept_data.item_ids)
    )
    steps = pd.DataFrame(log, columns=["step", "kind", "label", "statistic", "value"])
    items.attrs = steps.attrs = {"weighted": calibration.weighted, "at": at.lower()}
    return Screening(steps, items, kept_data, calibration, fit, (infit[0], infit[1]))


def find_misfitting_items(infit: pd.Series, bounds: tuple[float, float]) -> pd.Series:
    """Return the values of `infit` outside `bounds`, in decreasing order of |log(infit)|."""
    outside = infit[(infit < bounds[0]) | (infit > bounds[1])]
    return outside.sort_values(key=lambda values: -np.abs(np.log(values.clip(lower=1e-300))), kind="stable")


def _find_worst_item(
    fit: Fit, table: pd.DataFrame, infit: tuple[float, float], item_rest: float | None
) -> tuple[Any, str, float] | None:
    minimum = np.where(has_low_slope(fit), LOW_CORRELATION, -np.inf) if item_rest is None else item_rest
    low_correlations = table["item_rest"][table["item_rest"] < minimum]
    for violations in (find_misfitting_items(table["infit"], infit), low_correlations.sort_values()):
        if len(violations):
            return violations.index[0], violations.name, violations.iloc[0]
    return None


def _check_arguments(infit: tuple[float, float], person_t: float | None, item_rest: float | None) -> None:
    is_numeric_pair = np.shape(infit) == (2,) and all(isinstance(bound, Real) for bound in infit)
    if not (is_numeric_pair and 0 <= infit[0] < 1 < infit[1]):
        raise ModelError(f"`infit` must be a range around 1, such as (0.77, 1.30), not {infit!r}.")
    if person_t is not None and not (isinstance(person_t, Real) and float(person_t) > 0):
        raise ModelError(f"`person_t` must be above 0, or None to keep everyone, not {person_t!r}.")
    if item_rest is not None and not (isinstance(item_rest, Real) and -1 < float(item_rest) < 1):
        raise ModelError(f"`item_rest` must be a correlation, such as 0.2, not {item_rest!r}.")


def _fit_intermediate_model(model: IRT) -> Fit:
    """Fit by ML. Warnings concern the items being screened and are suppressed; the final fits emit theirs."""
    with collect_warnings():
        options: dict[str, Any] = {"seed": 0, "draws": 200, "chains": 1, "progressbar": False}
        try:
            return model.fit("ml", **options)
        except ModelError:
            if not model.effects.random_terms:
                raise
        return model.fit("advi", **options)
