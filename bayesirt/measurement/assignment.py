"""The assignment of families to items, and its validation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.families import Family, family_named, is_built_in
from bayesirt.labels import match_names
from bayesirt.measurement.anchors import Anchors
from bayesirt.measurement.columns import get_family_masks, get_parameter_name


def assign_families(family: Any, labels: pd.Index, anchors: Anchors | None) -> list[Family]:
    """Accepts a name, a `Family` or a mapping, whose later entries override. Anchors keep their family."""
    anchor_families = (
        dict(zip(anchors.table.index, anchors.families, strict=True)) if anchors and anchors.families else {}
    )
    if family is None:
        distinct = list(dict.fromkeys(anchor_families.values())) or [family_named("2PL")]
        family = distinct[0] if len(distinct) == 1 else {}
    if not isinstance(family, Mapping):
        by_item = dict.fromkeys(labels, family_named(family))
    else:
        try:
            by_item = {
                item: family_named(name)
                for key, name in family.items()
                for item in ([key] if key in labels else match_names(key, labels, "item"))
            }
        except DataError as error:
            raise ModelError(f"In `family`: {error}") from None
    by_item |= anchor_families
    if unassigned := [item for item in labels if item not in by_item]:
        raise ModelError(
            f'Items {format_labels(unassigned)} have no family. Name them in `family`, or start it with "*": '
            '"2PL".'
        )
    return [by_item[item] for item in labels]


def check_families(families: Sequence[Family], data: Responses) -> None:
    family_masks = get_family_masks(families)
    for family, family_mask in family_masks.items():
        for name in family.parameters:
            if name not in family.category_axes and (stem := get_parameter_name(name, family_masks)) != name:
                raise ModelError(
                    f"The parameter {name!r} of family {family.name!r} has the name of a column of {stem!r}, "
                    "which is in `by_category`. Rename one of them."
                )
        if not family.is_polytomous and (is_polytomous := family_mask & (data.max_score > 1)).any():
            raise ModelError(
                f"The {family.name} is for items scored 0 or 1, but "
                f'{format_labels(data.item_ids[is_polytomous])} give partial credit. Use "Rasch", "GPCM" or '
                '"GRM" for them, or data.dichotomise().'
            )
        if not is_built_in(family):
            _check_curve(family, int(data.max_score[family_mask].max()))


def _check_curve(family: Family, step_count: int) -> None:
    """Evaluate a user-defined curve once, because the kernel does not check the table's shape."""
    theta = np.tile(np.linspace(-2, 2, 5), (3, 1))
    values = family.build_probe_values(step_count, 3)
    try:
        table, expected_shape = family.evaluate(theta, values)[0], (step_count + 1, *theta.shape)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"The curve of family {family.name!r} fails on tensors. Write it with pymc.math, not SciPy."
        ) from error
    if table.shape != expected_shape or not np.allclose(logsumexp(table, axis=0), 0, atol=1e-6):
        raise ModelError(
            f"The curve of family {family.name!r} does not give probabilities of the scores 0 to "
            f"{step_count} that sum to one. Check it against returns={family.returns!r}."
        )
