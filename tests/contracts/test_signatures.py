"""Parameter names, kinds and defaults of the public interface, against recorded/signatures.json."""

import inspect
from annotationlib import Format
from operator import attrgetter

import bayesirt as birt
from tests.contracts.records import read_record

MODEL_MEMBERS = "fit pymc prior_predictive simulate"
#: The supported methods and properties. Other members without a leading underscore are internal.
PUBLIC_MEMBERS = {
    **dict.fromkeys(["IRT", "Crossed", "MixtureRasch", "LatentClass"], MODEL_MEMBERS),
    "UnconstrainedMixtureRasch": MODEL_MEMBERS,
    "Longitudinal": MODEL_MEMBERS,
    "Multidimensional": f"{MODEL_MEMBERS} one_factor",
    "Bookmark": "accuracy below cuts impact low low_draws",
    "Curves": "of",
    "Fit": "coefficients criteria data grid idata idata_with items method n_draws population save weighted",
    "Grid": "nodes spacing",
    "Link": "apply draws flagged items population shift stretch summary",
    "Responses": "category_counts common_items concat describe dichotomise drop from_long from_wide item_ids "
    "items max_score n_items n_persons n_responses person_ids persons response_columns select split to_wide "
    "with_items with_persons with_scores with_survey",
    "Scale": "apply draws items population shift stretch",
    "ScalingStudy": "by_model criteria plausible_values standard_errors uncertainty weight_sensitivity",
    "Selection": "shares",
    "Survey": "pisa timss",
    "Trend": "fits grade_gains item_links items report scales separate_fits",
    "VarianceSensitivity": "components domain_correlations summary",
    "VarianceStudy": "across_countries components countries domain_correlations domains estimates "
    "from_estimates mean_ranges ranges rank_correlation success_correlations",
    "datasets": "load names",
}
#: Functions return these, so their constructors are internal.
RESULT_CLASSES = {"Link", "OmissionSensitivity", "Scale", "ScalingStudy", "Screening", "Selection", "Trend"}


def list_public_names():
    members = [f"{owner}.{name}" for owner, names in PUBLIC_MEMBERS.items() for name in names.split()]
    return sorted([*birt.__all__, *members])


def format_signature(public_name):
    """Return the signature without annotations, or the category of a name that has no public signature."""
    target = attrgetter(public_name)(birt)
    if not callable(target):
        return "attribute"
    if public_name in RESULT_CLASSES:
        return "class"
    if inspect.isclass(target) and issubclass(target, Exception):
        return f"subclass of {target.__base__.__name__}"
    parameters = inspect.signature(target, annotation_format=Format.STRING).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def build_record():
    return {name: format_signature(name) for name in list_public_names()}


def test_signatures_equal_the_record():
    assert build_record() == read_record("signatures")


def test_default_introspection_accepts_every_public_callable():
    for name in list_public_names():
        if format_signature(name).startswith("("):
            inspect.signature(attrgetter(name)(birt))
