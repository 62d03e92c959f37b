"""The efficiency of `pm.sample` on `model.pymc`, against the graph that `fit` samples.

    python -m benchmarks.pymc_model [case ...]

That graph has joint coordinates and no observed variable. Both runs use PyMC's default sampler.
"""

import sys
import time

import arviz as az
import pymc as pm
import pytensor
import pytensor.tensor as pt

import bayesirt as birt
from bayesirt.estimation.estimators import find_posterior_mode

CASES = {
    "Rasch": lambda: birt.IRT(birt.datasets.load("fims"), "Rasch"),
    "2PL": lambda: birt.IRT(birt.datasets.load("fims"), "2PL", groups="country"),
    "3PL": lambda: birt.IRT(birt.datasets.load("fims"), "3PL"),
    "4PGL": lambda: birt.IRT(birt.datasets.load("fims"), "4PGL"),
    "crossed": lambda: birt.Crossed(birt.datasets.load("pisa_math"), "school"),
    "mixture": lambda: birt.MixtureRasch(birt.datasets.load("fims"), 3),
}


def build_fitted_graph(model: birt.IRT) -> pm.Model:
    mode = find_posterior_mode(model)
    inputs = {
        name: pytensor.shared(value, name) if name.startswith("plan.") else pt.constant(value)
        for name, value in model.build_graph(mode.quadrature, mode.start, with_priors=True).data.items()
    }
    with pm.Model() as pymc_model:
        for name, tensor in model.derive_variables(
            model.add_variables(mode.quadrature, True, inputs)
        ).items():
            if model.posterior_variables[name].is_free:
                pm.Deterministic(name, tensor)
    return pymc_model


def main() -> None:
    print("case graph cpu_seconds sampling_seconds gradients divergences min_ess median_ess")
    for case in sys.argv[1:] or CASES:
        model = CASES[case]()
        names = [variable.name for variable in model.pymc.free_RVs]
        for label, pymc_model in (("pymc", model.pymc), ("fitted", build_fitted_graph(model))):
            started = time.process_time()
            trace = pm.sample(
                model=pymc_model,
                chains=2,
                cores=1,
                random_seed=1,
                progressbar=False,
                compute_convergence_checks=False,
            )
            seconds, statistics = time.process_time() - started, trace["sample_stats"]
            posterior = trace["posterior"].to_dataset()[names]
            ess = az.ess(posterior.where(posterior.std(("chain", "draw")) > 1e-9)).to_stacked_array(
                "value", []
            )
            counts = [int(statistics[name].sum()) for name in ("n_steps", "diverging")]
            sampling_seconds = float(trace["posterior"].attrs.get("sampling_time", "nan"))
            results = f"{seconds:.0f} {sampling_seconds:.1f}", *counts, int(ess.min()), int(ess.median())
            print(case, label, *results, flush=True)


if __name__ == "__main__":
    main()
