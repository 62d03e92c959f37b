"""The sections on convergence and on the fit of the model as a whole."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr

from bayesirt.diagnostics import assess_model_fit, score_distribution
from bayesirt.diagnostics.dependence import LARGE_Q3
from bayesirt.inference.convergence import MAX_RHAT, MIN_ESS, Convergence
from bayesirt.plots import plot_score_distribution
from bayesirt.plots.svg import render_svg
from bayesirt.reports.analyses import Analyses
from bayesirt.reports.blocks import Block, Facts, Figure, Text, build_tables, format_number, format_p_value
from bayesirt.results import Fit

_MAX_PARETO_K = 0.7
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 10, 100
_METHOD_NAMES = {
    "nuts": "No-U-turn sampler",
    "pymc": "A PyMC trace",
    "advi": "Variational inference",
    "map": "Posterior mode",
    "ml": "Marginal maximum likelihood",
    "jml": "Joint maximum likelihood",
}
_CRITERION_NAMES = {"loglik": "Log-likelihood", "aic": "AIC", "bic": "BIC"}


def describe_estimation(analyses: Analyses) -> Iterator[Block]:
    fit, attrs = analyses.fit, analyses.fit.idata.attrs
    facts = {
        "Method": _METHOD_NAMES.get(fit.method, fit.method),
        "Free parameters": f"{fit.model.parameter_count:,}",
    }
    if "loglik" in attrs:  # Otherwise the criteria would need another fit.
        criteria = fit.criteria()
        facts["Free parameters"] = format_number(criteria["n_parameters"], 0)
        facts |= {label: format_number(criteria[name], 1) for name, label in _CRITERION_NAMES.items()}
    if "pareto_k" in attrs:
        facts["Pareto k of the normal approximation"] = format_number(attrs["pareto_k"], 2)
    if convergence := _diagnose_chains(fit):
        facts |= {
            "Chains": f"{fit.idata['posterior'].sizes['chain']}, with {fit.n_draws:,} draws in all",
            "Largest R-hat": format_number(convergence.rhat.max()),
            "Smallest effective sample size": format_number(convergence.ess.min(), 0),
        }
        if "sample_stats" in fit.idata:
            facts["Divergences"] = f"{convergence.divergences:,}"
    yield Facts(facts)
    if attrs.get("pareto_k", 0) > _MAX_PARETO_K:
        yield Text(f"A Pareto k above {_MAX_PARETO_K} can mean that the intervals are inaccurate.")


def list_estimation_problems(fit: Fit) -> Iterator[str]:
    """Yield messages without labels, because those of groups and random effects can identify persons."""
    if convergence := _diagnose_chains(fit):
        if convergence.divergences:
            yield f"{convergence.divergences:,} draws diverged."
        if count := (convergence.rhat > MAX_RHAT).sum():
            yield f"R-hat is above {MAX_RHAT} for {count:,} of the parameters."
        if count := (convergence.ess < MIN_ESS).sum():
            yield f"The effective sample size is below {MIN_ESS} for {count:,} of the parameters."


def describe_model_fit(analyses: Analyses) -> Iterator[Block]:
    analyses.check_responses()
    statistics = assess_model_fit(analyses.fit)
    yield Facts(
        {
            "M2": format_number(statistics["m2"], 1),
            "Degrees of freedom": format_number(statistics["df"], 0),
            "p": format_p_value(statistics["p"]),
            "RMSEA": format_number(statistics["rmsea"]),
            "SRMSR": format_number(statistics["srmsr"]),
        }
    )


def tabulate_local_dependence(analyses: Analyses) -> Iterator[Block]:
    pairs = analyses.item_pairs.rename_axis(["First item", "Second item"])
    table = pairs.head(np.clip(flag_count := pairs["flag"].sum(), _MIN_PAIR_COUNT, _MAX_PAIR_COUNT))
    yield Text(
        f"Flagged pairs: {flag_count:,} of {len(pairs):,}. A pair is flagged if its adjusted Q3 is beyond "
        f"±{LARGE_Q3} and significant after a Bonferroni correction. The most significant are listed."
    )
    headers = {"n": "Persons", "q3": "Q3", "adjusted": "Adjusted Q3", "flag": "Flag"}
    yield from build_tables(table, headers, is_flagged=table["flag"])


def draw_score_distribution(analyses: Analyses) -> Iterator[Block]:
    analyses.check_responses()
    table = score_distribution(analyses.fit, seed=analyses.seed, progressbar=False)
    svg = render_svg(partial(plot_score_distribution, table), f"{analyses.id_salt}scores")
    yield Figure(svg, "The observed distribution of total scores, over the model's predictive interval.")


def _diagnose_chains(fit: Fit) -> Convergence | None:
    """Return the diagnostics of the draws before any correction, or None unless they are Markov chains."""
    if fit.is_optimum or fit.method == "advi":
        return None
    posterior = fit.idata["posterior_raw" if "posterior_raw" in fit.idata else "posterior"].to_dataset()
    if not (names := [name for name in fit.get_names() if name in posterior]):
        return None
    # A user's own trace need not have these statistics.
    statistics = xr.Dataset({"diverging": 0, "reached_max_treedepth": 0})
    if "sample_stats" in fit.idata:
        statistics = statistics.assign(fit.idata["sample_stats"].to_dataset().data_vars)
    return Convergence.from_posterior(posterior[names].transpose("chain", "draw", ...), statistics)
