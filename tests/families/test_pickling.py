import pickle
from dataclasses import replace

import pytest

import bayesirt as birt
from bayesirt.families import family_named, is_built_in


@pytest.mark.parametrize("name", [*birt.FAMILIES, "Rasch", "GRM", "RSM", "GRSM", "sequential", "nominal"])
def test_built_in_families_unpickle_to_themselves(name):
    family = family_named(name)
    for related_family in (family, family.monotone, family.binary, *family.simpler):
        assert pickle.loads(pickle.dumps(related_family)) is related_family


def test_modified_copy_of_a_built_in_family_unpickles_by_value():
    restored = pickle.loads(pickle.dumps(replace(family_named("3PL"), common=("guessing",))))
    assert restored.common == ("guessing",)
    assert not is_built_in(restored)
