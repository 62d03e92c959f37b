"""Standard setting: latent classes, Bookmark, and their agreement."""

from bayesirt.standards.bookmark import Bookmark
from bayesirt.standards.classification import class_draws, class_profiles, classes, classify
from bayesirt.standards.contingency import agreement
from bayesirt.standards.cut_scores import assess_cut_scores
from bayesirt.standards.selection import Selection, select_classes

__all__ = [
    "Bookmark",
    "Selection",
    "agreement",
    "assess_cut_scores",
    "class_draws",
    "class_profiles",
    "classes",
    "classify",
    "select_classes",
]
