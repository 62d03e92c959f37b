"""Item families: each curve once, in PyTensor, with its priors and sampler coordinates."""

from bayesirt.families.catalogue import FAMILIES, family_named, is_built_in
from bayesirt.families.family import Family

__all__ = ["FAMILIES", "Family", "family_named", "is_built_in"]
