"""The models as tutorials write them, with a parameter for each person, in PyMC and in Stan."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.contests import DRAWS, get_model_name, summarise_sampling
from benchmarks.harness import Row, time_call
from benchmarks.workloads import create_workload

#: What the ESS is taken over.
_KEPT = {
    "2PL": ["slope", "intercept"],
    "3PL": ["slope", "intercept", "guessing"],
    "crossed": ["sd", "grand", "intercept", "school_score"],
}


def _convert_to_long(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    scores = frame.filter(regex=r"^i\d").to_numpy()
    person, item = np.nonzero(~np.isnan(scores))
    school = pd.factorize(frame.get("school", np.zeros(len(frame))))[0]
    return {"person": person, "item": item, "school": school, "right": scores[person, item].astype(int)}


def run_pymc(_job: str, name: str, seed: int, chains: int) -> Row:
    """On nutpie, the fastest of PyMC's samplers here. Building and compiling the model are not timed."""
    import pymc as pm

    kind, (person, item, school, right) = (
        get_model_name(name),
        _convert_to_long(create_workload(name, seed)).values(),
    )
    n_items = int(item.max()) + 1
    with pm.Model() as model:
        ability = pm.Normal("ability", shape=len(school))
        if kind == "crossed":
            sd, grand = pm.HalfNormal("sd", 2, shape=3), pm.Normal("grand", 0, 3)
            of_school = pm.Normal("school_score", shape=int(school.max()) + 1)[school]
            intercept = pm.Normal("intercept", grand, sd[2], shape=n_items)
            logit = (sd[0] * ability + sd[1] * of_school)[person] + intercept[item]
        else:
            slope = pm.LogNormal("slope", 0, 0.7, shape=n_items)
            logit = slope[item] * ability[person] + pm.Normal("intercept", 0, 3, shape=n_items)[item]
        if kind == "3PL":
            asymptote = pm.Beta("guessing", 2, 10, shape=n_items)[item]
            pm.Bernoulli("right", asymptote + (1 - asymptote) * pm.math.sigmoid(logit), observed=right)
        else:
            pm.Bernoulli("right", logit_p=logit, observed=right)
    options = {"chains": chains, "cores": os.process_cpu_count(), "random_seed": 1, "progressbar": False}
    tree = pm.sample(DRAWS, model=model, nuts_sampler="nutpie", var_names=_KEPT[kind], **options)
    seconds = tree["posterior"].attrs["sampling_time"]
    return summarise_sampling(seconds, tree["posterior"].to_dataset(), _KEPT[kind])


def run_stan(_job: str, name: str, seed: int, chains: int) -> Row:
    """With stanc's optimiser, no range checks and native instructions. Compiling is not timed."""
    import arviz as az
    from cmdstanpy import CmdStanModel

    kind, long = get_model_name(name), _convert_to_long(create_workload(name, seed))
    sizes = {f"n_{key}s": int(long[key].max()) + 1 for key in ("person", "item", "school")}
    data = (
        {key: column + (key != "right") for key, column in long.items()} | sizes | {"n": len(long["right"])}
    )
    with tempfile.TemporaryDirectory() as folder:
        for source in Path(__file__).parent.glob("*.stan"):
            shutil.copy(source, folder)
        model = CmdStanModel(
            stan_file=Path(folder, f"model_{kind.lower()}.stan"),
            stanc_options={"O1": True},
            cpp_options={"STAN_NO_RANGE_CHECKS": True, "CXXFLAGS_OPTIM": "-march=native"},
        )
        options = {"chains": chains, "parallel_chains": os.process_cpu_count(), "show_progress": False}
        seconds, fit = time_call(
            lambda: model.sample(
                data, iter_warmup=400, iter_sampling=DRAWS, seed=1, output_dir=folder, **options
            )
        )
        draws = {key: fit.stan_variable(key).reshape(chains, DRAWS, -1) for key in _KEPT[kind]}
    return summarise_sampling(
        seconds, az.from_dict({"posterior": draws})["posterior"].to_dataset(), _KEPT[kind]
    )
