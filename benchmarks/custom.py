"""A hand-written 2PL beside the built-in one, by effective draws per CPU second.  python -m benchmarks.custom

Each fit runs in a new process, after one that fills the compilation cache.
"""

import time

import arviz as az
import pymc as pm

import bayesirt as birt
from benchmarks.harness import Row, record_results, run_isolated


def build_custom_model(data: birt.Responses) -> birt.CustomModel:
    """Return the 2PL with the default priors of `IRT`."""
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        scale = pm.LogNormal("slope_scale", 0, 0.35)
        slope = pm.Normal("slope", scale, 0.75 * scale, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    return birt.CustomModel(pymc_model)


def measure_fit(model_name: str, dataset: str) -> Row:
    data, start_time = birt.datasets.load(dataset), time.process_time()
    model = build_custom_model(data) if model_name == "custom" else birt.IRT(data, "2PL")
    row: Row = {"model": model_name, "dataset": dataset}
    # The first fit includes building the model and loading its compiled graph.
    for call in ("first", "second"):
        fit = model.fit(seed=1, progressbar=False)
        seconds = time.process_time() - start_time
        ess = az.ess(fit.idata, var_names=["slope", "intercept"]).to_dataset().to_dataarray().min().item()
        row |= {f"{call}_cpu_seconds": seconds, f"{call}_ess_per_second": ess / seconds}
        start_time = time.process_time()
    return row


if __name__ == "__main__":
    rows = [run_isolated(measure_fit, name, "fims") for name in ("built-in", "custom") * 2]
    record_results("custom", rows[2:])
