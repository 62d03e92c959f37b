"""Replication of a class solution in random halves or in an independent sample."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.data import Responses
from bayesirt.labels import factorize_groups
from bayesirt.latent.model_data import ModelData
from bayesirt.models.mixtures.degeneracy import find_degenerate_classes
from bayesirt.results import Fit
from bayesirt.scoring.conditioning import is_continuous

#: Two solutions replicate if their κ exceeds this, the lower bound of "substantial" agreement.
MIN_KAPPA = 0.6
_MAX_LEVEL_COUNT = 60


def split_persons_randomly(data: Responses, rng: np.random.Generator) -> tuple[Responses, Responses]:
    first = rng.permutation(data.n_persons) % 2 == 0
    return data.select(persons=first), data.select(persons=~first)


def compute_balance(first: Responses, second: Responses) -> pd.DataFrame:
    """Return unweighted tests of equality of two samples, in their scores and each common person column.

    Numeric columns use Welch's t and Cohen's d, and categorical columns Pearson's χ² and Cramér's V. The
    survey's columns, and categorical columns with many levels, such as schools, are skipped.
    """
    design_columns = [name for data in (first, second) if data.design for name in data.design.columns]
    names = [name for name in first.persons if name in second.persons and name not in design_columns]
    columns: dict[Any, pd.Series] = {
        "proportion of points": pd.Series(
            np.concatenate([_compute_score_proportions(first), _compute_score_proportions(second)])
        ),
        **pd.concat([first.persons[names], second.persons[names]], ignore_index=True),
    }
    sample_codes, rows = np.repeat([0, 1], [first.n_persons, second.n_persons]), {}
    for position, (name, column) in enumerate(columns.items()):
        sample_index, values = sample_codes[column.notna()], column.dropna()
        if np.bincount(sample_index, minlength=2).min() < 2 or values.nunique() < 2:
            continue
        if not position or is_continuous(values):
            first_values, second_values = (values[sample_index == k].to_numpy(float) for k in (0, 1))
            t, p = scipy.stats.ttest_ind(first_values, second_values, equal_var=False)
            rows[name] = (
                "t",
                t,
                p,
                (first_values.mean() - second_values.mean())
                / np.sqrt((first_values.var(ddof=1) + second_values.var(ddof=1)) / 2),
            )
        elif values.nunique() <= _MAX_LEVEL_COUNT:
            table = scipy.stats.contingency.crosstab(
                sample_index, factorize_groups(values.to_frame(), sort=False)[0]
            ).count
            test = scipy.stats.chi2_contingency(table, correction=False)
            rows[name] = "chi2", test.statistic, test.pvalue, np.sqrt(test.statistic / len(sample_index))
    index = pd.Index(list(rows), dtype=object, name="column")
    return pd.DataFrame(list(rows.values()), index, ["test", "statistic", "p", "effect_size"])


def compare_solutions(first: Fit, second: Fit, model_data: ModelData) -> dict[str, Any]:
    """Return the agreement of two fits in classifying `model_data`, and their largest difference in shares.

    κ counts the overlap of a person's two sets of class probabilities as agreement. Modal classes would
    change discontinuously whenever a cut crosses a raw score.
    """
    first_posterior, second_posterior = (
        compute_latent_posterior(fit, model_data).compute_class_probabilities() for fit in (first, second)
    )
    weight, class_count = model_data.plan.weight / model_data.plan.weight.sum(), first_posterior.shape[1]
    overlap, chance_agreement = (
        weight @ np.minimum(first_posterior, second_posterior).sum(axis=1),
        (weight @ first_posterior) @ (weight @ second_posterior),
    )
    kappa = (overlap - chance_agreement) / (1 - chance_agreement) if chance_agreement < 1 - 1e-9 else np.nan
    are_distinct = not any(find_degenerate_classes(fit).has_any for fit in (first, second))
    return {
        "replication_kappa": kappa,
        "replication_gap": np.abs(first.point["share"] - second.point["share"]).max(),
        "replicates": class_count == 1 or (are_distinct and kappa > MIN_KAPPA),
    }


def _compute_score_proportions(data: Responses) -> np.ndarray:
    cells = data.cells
    total_score, max_total = (
        np.bincount(cells.person, scores, data.n_persons)
        for scores in (cells.score, data.max_score[cells.item])
    )
    return total_score / np.where(max_total > 0, max_total, np.nan)
