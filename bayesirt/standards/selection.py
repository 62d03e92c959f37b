"""Choosing the number of classes of a constrained mixture Rasch model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, DaskClient, Seed
from bayesirt.batch import Fits, derive_seed, fit_many, get_root_entropy
from bayesirt.data import Responses
from bayesirt.diagnostics import compare
from bayesirt.errors import DataError, ModelError, collect_warnings, format_labels, warn
from bayesirt.labels import convert_to_list
from bayesirt.latent.model_data import align_items
from bayesirt.models.mixtures import MixtureRasch
from bayesirt.models.mixtures.degeneracy import find_degenerate_classes
from bayesirt.parallel import limit_blas_threads
from bayesirt.parameters import Prior
from bayesirt.results import Fit
from bayesirt.standards import ratios, split_half
from bayesirt.standards.classification import compute_classification_quality

_DEFAULT_ALPHA = 0.001
_COLUMNS = [
    *("available", "loglik", "n_parameters", "aic", "bic", "abic"),
    *(
        "lr",
        "design_effect",
        "vlmr_p",
        "lmr_p",
        "bootstrap_p",
        "n_bootstraps",
        "elpd",
        "elpd_diff",
        "dse",
        "pareto_k",
    ),
    *(
        "entropy",
        "min_acp",
        "min_share",
        "distinct",
        "replication_kappa",
        "replication_gap",
        "replicates",
        "note",
    ),
]
_BOOLEAN_COLUMNS = ["distinct", "replicates"]


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of `select_classes`: the fits with each number of classes, and the choice among them.

    Attributes
    ----------
    table : DataFrame
        By number of classes: the criteria; ``lr``, ``vlmr_p``, ``lmr_p`` (adjusted) and ``bootstrap_p``,
        against one class fewer; LOO as in `compare`; ``entropy``, ``min_acp`` and ``min_share``; whether the
        classes are ``distinct`` and the solution ``replicates``; and a ``note`` of any warning or failure.
        Under a survey, the criteria count each gain in log-likelihood divided by its ``design_effect``.
    chosen : int or None
        The selected number of classes, or None if no number that was tried passes the rules.
    reason : str
        The rules that determined the choice, in words.
    fits : mapping from the number of classes to Fit
        The fits. Those that failed have their exceptions in ``.failures``.
    replications : mapping from the number of classes to two Fits
        The fits of the two random halves, or of the data and the independent sample.
    balance : DataFrame or None
        By person column, a test of the difference between those two samples.

    See Also
    --------
    select_classes : Run the selection.
    plot_class_criteria : Plot the information criteria.

    Examples
    --------
    >>> data = birt.datasets.load("pisa_math")
    >>> selection = birt.select_classes(data, [1, 2, 3], 0, replication=False, loo=False, starts=2, seed=1)
    >>> selection.shares.round(2)
    class       1     2    3
    classes
    1        1.00   NaN  NaN
    2        0.61  0.39  NaN
    3        0.16  0.55  0.3
    """

    table: pd.DataFrame
    chosen: int | None
    reason: str
    fits: Fits
    replications: Mapping[int, tuple[Fit, Fit]]
    balance: pd.DataFrame | None

    def __repr__(self) -> str:
        columns = ["abic", "vlmr_p", "bootstrap_p", "entropy", "min_acp", "min_share", "replicates"]
        return f"{self.table[columns].round(3).to_string()}\n{self.reason}"

    @property
    def shares(self) -> pd.DataFrame:
        """Each class's share, by the number of classes."""
        rows = {
            k: pd.Series(fit.point["share"], fit.model.get_labels("share")) for k, fit in self.fits.items()
        }
        return pd.DataFrame(rows).T.rename_axis("classes")


def select_classes(
    data: Responses,
    classes: Iterable[int] = range(1, 8),
    bootstraps: int = 999,
    *,
    alpha: float | None = None,
    min_share: float = 0.05,
    min_acp: float = 0.7,
    replication: bool | Responses = True,
    loo: bool = True,
    method: str = "ml",
    starts: int = 20,
    predictors: ColumnSelector = (),
    priors: Mapping[str, Prior] | None = None,
    fixed: Mapping[str, Any] | None = None,
    seed: Seed = None,
    executor: Executor | DaskClient | None = None,
    progressbar: bool = True,
) -> Selection:
    """Choose the number of latent classes of `MixtureRasch`, by the rules of Feseker et al. (2021).

    The sample-size-adjusted BIC and the bootstrap likelihood ratio test each indicate a number of classes,
    and the smaller is an upper bound. The choice is the largest number up to that bound whose classes are
    distinct, large enough and well separated, and whose solution replicates.

    Parameters
    ----------
    data : Responses
        The scored responses.
    classes : iterable of int
        The numbers of classes to fit.
    bootstraps : int
        The maximum number of bootstrap samples for each test; 0 skips the test. A test stops once it cannot
        be significant.
    alpha : float, optional
        The test's level. By default 0.001, or the smallest level that `bootstraps` can reach.
    min_share, min_acp : float
        Each class needs at least this share, and an average class probability above this.
    replication : bool or Responses
        True fits two random halves, `Responses` give an independent sample on the same items, and False skips
        the check. Both fits must have distinct classes, and give the persons of `data` similar class
        probabilities, with a kappa above 0.6.
    loo : bool
        Add LOO, which does not enter the choice. It is left out where it is unreliable.
    method : {"ml", "nuts", "advi", "map"}
        For `fits`, and so for LOO and the classification. The criteria, tests and replication use ML.
    starts, predictors, priors, fixed
        As in `MixtureRasch`. Only item parameters can be fixed.
    seed : int or Generator, optional
        Seeds the random numbers, so that the result is reproducible.
    executor : concurrent.futures.Executor or distributed.Client, optional
        For the fits and the bootstraps. By default, threads. Results do not depend on it.
    progressbar : bool
        Whether to show a progress bar.

    Returns
    -------
    Selection
        The table of criteria and tests, the fits, and the chosen number of classes.

    Warns
    -----
    FitWarning
        For fits that failed, and for each warning of the chosen fit.

    See Also
    --------
    Selection : The result.
    MixtureRasch : The model.
    plot_class_criteria : Plot the information criteria.

    References
    ----------
    Feseker, T., Gnambs, T., & Artelt, C. (2021). Setting a standard for low reading proficiency: A comparison
    of the bookmark procedure and constrained mixture Rasch model. *PLOS ONE*, 16(11), e0257871.

    Lo, Y., Mendell, N. R., & Rubin, D. B. (2001). Testing the number of components in a normal mixture.
    *Biometrika*, 88, 767-778.

    Examples
    --------
    This skips the bootstrap test, the replication and LOO, which take most of the time:

    >>> data = birt.datasets.load("pisa_math")
    >>> selection = birt.select_classes(data, [1, 2, 3], 0, replication=False, loo=False, starts=2, seed=1)
    >>> selection.table[["abic", "min_share"]].round(1)
               abic  min_share
    classes
    1        8261.1        1.0
    2        7651.3        0.4
    3        7583.6        0.2
    >>> selection.chosen
    3
    """
    class_counts, level = _validate_class_counts(classes), _validate_alpha(alpha, bootstraps)
    for name, value in (("min_share", min_share), ("min_acp", min_acp)):
        if not (isinstance(value, Real) and 0 <= float(value) < 1):
            raise ModelError(f"`{name}` must be a proportion, such as 0.05, not {value!r}.")
    if not isinstance(replication, bool | Responses | None):
        raise ModelError(
            f"`replication` takes True, False or the Responses of another sample, not {replication!r}."
        )
    base_model = MixtureRasch(data, 1, predictors=predictors, starts=starts, priors=priors, fixed=fixed)
    if invalid_names := {"share", "location", "coefficient", "mean"} & set(base_model.fixed or {}):
        raise ModelError(
            "Only item parameters can be fixed for every number of classes, not "
            f"{format_labels(invalid_names)}."
        )
    if isinstance(replication, Responses):
        replication = align_items(replication, data)
    with collect_warnings():
        base_model.check_data()
    entropy, build_model = get_root_entropy(seed), cache(lambda k: base_model.replace(classes=k))
    options = {"seed": entropy, "executor": executor, "progressbar": progressbar}

    fits, notes = _fit_models(build_model, class_counts, method, options)
    rows: dict[int, dict[str, Any]] = {k: {"available": k in fits} for k in class_counts}
    with limit_blas_threads():
        for k, fit in fits.items():
            rows[k] |= _summarise_fit(fit)
            try:
                if k > 1:
                    rows[k].update(
                        _run_ratio_tests(build_model(k - 1), build_model(k), bootstraps, level, options)
                    )
            except (ArithmeticError, ValueError) as error:
                notes[k].append(f"The tests against {k - 1} are unavailable: {error}")
        for k, columns in _adjust_criteria(build_model, rows, list(fits)):
            rows[k] |= columns
        balance, pairs = None, {}
        if replication and fits:
            rng = np.random.default_rng(entropy)
            samples = (
                split_half.split_persons_randomly(data, rng) if replication is True else (data, replication)
            )
            balance = split_half.compute_balance(*samples)
            pairs = _fit_replications(base_model, samples, list(fits), notes, options)
            for k, fit_pair in pairs.items():
                rows[k] |= split_half.compare_solutions(*fit_pair, base_model.model_data)

    table = pd.DataFrame(list(rows.values()), pd.Index(class_counts, name="classes")).reindex(
        columns=_COLUMNS
    )
    table = table.astype(dict.fromkeys(_BOOLEAN_COLUMNS, "boolean")).assign(
        note=[" ".join(notes[k]) for k in class_counts]
    )
    if loo and fits:
        table.update(_compute_loo_table(fits, table["distinct"], progressbar))
    table.attrs = {"alpha": level, "method": method, "weighted": base_model.model_data.is_weighted}
    chosen, reason = _choose_class_count(table, min_share, min_acp, balance is not None)
    if fits.failures:
        causes = " ".join(f"{k}: {error}" for k, error in fits.failures.items())
        warn(
            f"The fits of {format_labels(fits.failures)} classes are unavailable; the others are kept. "
            f"{causes}"
        )
    for message in notes[chosen] if chosen else ():
        warn(message)
    return Selection(table, chosen, " ".join([reason, *_describe_imbalance(balance)]), fits, pairs, balance)


def _validate_class_counts(classes: int | Iterable[int]) -> list[int]:
    class_counts = convert_to_list(classes)
    if not class_counts or not all(isinstance(k, Integral) and int(k) > 0 for k in class_counts):
        raise ModelError(
            f"`classes` takes the numbers of classes to try, such as range(1, 8), not {classes!r}."
        )
    return sorted({int(k) for k in class_counts})


def _validate_alpha(alpha: float | None, bootstraps: int) -> float:
    if not (isinstance(bootstraps, Integral) and bootstraps >= 0):
        raise ModelError(f"`bootstraps` must be a whole number, or 0 to skip the test, not {bootstraps!r}.")
    min_alpha = 1 / (bootstraps + 1) if bootstraps else 0.0
    if alpha is None:
        return max(_DEFAULT_ALPHA, min_alpha)
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise ModelError(f"`alpha` must lie between 0 and 1, not {alpha!r}.")
    if alpha < min_alpha:
        raise ModelError(
            f"{bootstraps} bootstraps cannot reach the level {alpha:g}. "
            f"Use at least {np.ceil(1 / alpha - 1):.0f}."
        )
    return alpha


def _fit_models(
    build_model: Callable[..., MixtureRasch], class_counts: list[int], method: str, options: Mapping[str, Any]
) -> tuple[Fits, dict[int, list[str]]]:
    """Fit each ``build_model(k)`` and collect its errors and warnings, which are expected for large k."""
    models, failures = {}, {}
    for k in class_counts:
        try:
            models[k] = build_model(k)
        except (DataError, ModelError) as error:
            failures[k] = error
    with collect_warnings() as messages:
        fits = fit_many(models, method, **options)
    notes = {
        k: [message.removeprefix(f"{k}: ") for message in messages if message.startswith(f"{k}: ")]
        for k in class_counts
    }
    fits = Fits(fits, dict(sorted((fits.failures | failures).items())))
    return fits, notes | {k: [str(error)] for k, error in fits.failures.items()}


def _summarise_fit(fit: Fit) -> dict[str, Any]:
    _, acp, entropy = compute_classification_quality(fit)
    return {
        **fit.criteria(),
        "entropy": entropy,
        "min_acp": np.nan_to_num(acp).min(),
        "min_share": fit.point["share"].min(),
        "distinct": not find_degenerate_classes(fit).has_any,
    }


def _adjust_criteria(
    build_model: Callable[..., MixtureRasch], rows: Mapping[int, Mapping[str, Any]], class_counts: list[int]
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the criteria with each likelihood ratio of consecutive fits divided by its design effect."""
    excess = 0.0
    for null, alternative in pairwise(sorted(class_counts)):
        design_effect = ratios.compute_design_effect(build_model(null), build_model(alternative))
        excess += ratios.compute_likelihood_ratio(build_model(null), build_model(alternative)) * (
            1 - 1 / design_effect
        )
        criteria = {name: rows[alternative][name] + excess for name in ("aic", "bic", "abic")}
        yield alternative, criteria | {"design_effect": design_effect}


def _run_ratio_tests(
    null: MixtureRasch, alternative: MixtureRasch, bootstraps: int, level: float, options: Mapping[str, Any]
) -> Iterator[tuple[str, float]]:
    yield "lr", ratios.compute_likelihood_ratio(null, alternative)
    if bootstraps:
        seed, execution_options = (
            derive_seed(options["seed"], alternative.classes),
            (options["executor"], options["progressbar"]),
        )
        p, replicate_count = ratios.run_bootstrap_test(
            null, alternative, bootstraps, level, seed, *execution_options
        )
        yield from (("bootstrap_p", p), ("n_bootstraps", float(replicate_count)))
    yield from zip(("vlmr_p", "lmr_p"), ratios.run_vlmr_test(null, alternative), strict=True)


def _fit_replications(
    base_model: MixtureRasch,
    samples: tuple[Responses, Responses],
    class_counts: list[int],
    notes: dict[int, list[str]],
    options: Mapping[str, Any],
) -> dict[int, tuple[Fit, Fit]]:
    sample_fits = [
        _fit_models(
            lambda k, sample=sample: base_model.replace(data=sample, classes=k),
            class_counts,
            "ml",
            options,
        )[0]
        for sample in samples
    ]
    for k in class_counts:
        notes[k] += [
            f"It could not be replicated: {fits.failures[k]}" for fits in sample_fits if k not in fits
        ]
    return {
        k: (sample_fits[0][k], sample_fits[1][k])
        for k in class_counts
        if all(k in fits for fits in sample_fits)
    }


def _compute_loo_table(fits: Fits, distinct: pd.Series, progressbar: bool) -> pd.DataFrame:
    """Compare `fits` by LOO, omitting normal approximations with coincident classes, which are invalid."""
    usable_fits = {k: fit for k, fit in fits.items() if distinct[k] or fit.method == "nuts"}
    if not usable_fits:
        return pd.DataFrame()
    with collect_warnings():
        table = compare(usable_fits, criteria=False, progressbar=progressbar)
    table.loc[table["n_unreliable"] > 0, ["elpd", "elpd_diff", "dse"]] = np.nan
    return table


def _choose_class_count(
    table: pd.DataFrame, min_share: float, min_acp: float, replicated: bool
) -> tuple[int | None, str]:
    fitted, alpha = table[table["available"]], table.attrs["alpha"]
    if fitted.empty:
        return None, "No fit is available."
    max_class_count = int(fitted["abic"].idxmin())
    sentences = [f"The aBIC is lowest with {_format_class_count(max_class_count)}."]
    if len(p := fitted["bootstrap_p"].dropna()):
        supported = int(p.index[p > alpha].min() - 1 if (p > alpha).any() else p.index.max())
        sentences.append(f"The bootstrap test at {alpha:g} allows {_format_class_count(supported)}.")
        max_class_count = min(max_class_count, supported)
    for k in fitted.index[fitted.index <= max_class_count][::-1]:
        if not (violations := list(_describe_violations(fitted.loc[k], min_share, min_acp))):
            description = f"each class holds at least {100 * min_share:g}% and has an ACP above {min_acp:g}"
            if pd.notna(fitted["replicates"][k]):
                description += ", and the solution replicates"
            elif replicated:
                description += ", but the replication could not be fitted"
            sentences.append(
                f"With {k}, {description}. Chosen: {_format_class_count(k)}." if k > 1 else "Chosen: 1 class."
            )
            return int(k), " ".join(sentences)
        sentences.append(f"With {k}, {' and '.join(violations)}.")
    return None, " ".join([*sentences, "None of the numbers tried passes: try fewer classes."])


def _describe_violations(row: pd.Series, min_share: float, min_acp: float) -> Iterator[str]:
    if not row["distinct"]:
        yield "classes are empty or coincide"
    if row["min_share"] < min_share:
        yield f"the smallest class holds {row['min_share']:.1%}, below {100 * min_share:g}%"
    if row["min_acp"] <= min_acp:
        yield f"the lowest ACP is {row['min_acp']:.2f}, not above {min_acp:g}"
    if pd.notna(row["replicates"]) and not row["replicates"]:
        kappa = row["replication_kappa"]
        cause = (
            "one sample's classes are empty or coincide"
            if kappa > split_half.MIN_KAPPA
            else f"kappa = {kappa:.2f}"
        )
        yield f"the solution does not replicate ({cause})"


def _describe_imbalance(balance: pd.DataFrame | None) -> Iterator[str]:
    # A Bonferroni-corrected test at the level 0.01.
    if balance is not None and (is_imbalanced := balance["p"] * len(balance) < 0.01).any():
        yield f"The two samples of the replication differ in {format_labels(balance.index[is_imbalanced])}."


def _format_class_count(k: int) -> str:
    return f"{k} class{'es' * (k > 1)}"
