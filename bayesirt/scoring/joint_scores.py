"""Each person's EAP on several abilities, from their joint posterior."""

import numpy as np
import pandas as pd

from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.intervals import Interval
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.measurement.dimension_assignment import count_responses
from bayesirt.parallel import limit_blas_threads
from bayesirt.progress import track_progress
from bayesirt.results import Fit

_DRAW_COUNT = 40


def get_factor_distribution(fit: object) -> MultivariateNormal:
    """Return the distribution of `fit`. Raise unless it is a fit with several abilities."""
    if not isinstance(fit, Fit) or not isinstance(fit.model.distribution, MultivariateNormal):
        actual = f"a fit of {type(fit.model).__name__}" if isinstance(fit, Fit) else type(fit).__name__
        raise ModelError(f"This needs a Fit of a Multidimensional model, not {actual}.")
    return fit.model.distribution


def compute_joint_scores(
    fit: Fit, data: Responses | None, ci_prob: float | None, progressbar: bool
) -> pd.DataFrame:
    """Return the table of `dimension_scores`."""
    distribution = get_factor_distribution(fit)
    model, model_data = fit.model, fit.get_model_data(data)
    interval = Interval(Interval.from_probability(ci_prob).prob, "eti")
    draws = [fit.point] if fit.is_optimum else fit.select_draws(_DRAW_COUNT)
    with limit_blas_threads():
        rule = fit.quadrature.refine_for_scoring(
            model.build_integrand(fit.point, model_data), model_data is not model.model_data
        )
        moments = (
            rule.compute_posterior_moments(model.build_integrand(values, model_data))
            for values in track_progress(draws, "Scoring", progressbar)
        )
        mean, mean_square = sum(moments, np.zeros(()))[:, model_data.plan.pattern] / len(draws)
    sd = np.sqrt(np.maximum(mean_square - mean**2, 0))
    columns = interval.summarise_normal("ability", mean.ravel(), sd.ravel())

    item_masks = distribution.factor_loadings.factor_mask
    if distribution.loading:
        # Every item measures the higher-order factor.
        item_masks = np.insert(item_masks, 0, True, axis=1)
    columns["n_responses"] = count_responses(model_data.data, item_masks).ravel()
    index = pd.MultiIndex.from_product(
        [model_data.data.person_ids, distribution.ability_labels], names=["person", "dimension"]
    )
    return interval.build_table(columns, index, method="eap", weighted=fit.weighted)
