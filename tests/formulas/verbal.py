"""The verbal aggression data, with the response columns of De Boeck et al. (2011)."""

from functools import cache

import bayesirt as birt
from tests.support import load_dataset

OPTIONS = {"seed": 1, "progressbar": False}


@cache
def load_binary_responses():
    data = load_dataset("verbal_aggression").dichotomise("right")
    wide = data.to_wide()
    long = (
        wide.stack().rename("score").reset_index().join(data.items, on="item").join(data.persons, on="person")
    )
    long["dif"] = ((long["male"] == 0) & (long["mode"] == "do") & (long["btype"] != "shout")) * 1
    previous = wide.shift(12, axis=1, fill_value=0).stack()
    long["dependence"] = previous.to_numpy(int)
    return birt.Responses.from_long(long.drop(columns="max_score"), "person", "item", "score")
