"""Latent classes: choosing their number, and simulations.

python -m benchmarks.classes {speed,level,recovery}
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.harness import Row, record_results, run_isolated, time_call
from benchmarks.workloads import create_workload, draw_booklet_mask, draw_responses

#: Sizes as in the samples of Feseker et al. (2021): persons, items, and each class's location and share.
SAMPLES = {
    "students": (13_897, 31, [-2.4, -0.9, 0.3, 1.7], [0.07, 0.30, 0.41, 0.22]),
    "adults": (3_145, 30, [-1.9, -0.2, 1.4], [0.16, 0.51, 0.33]),
}


def time_selection(seed: int) -> Row:
    import bayesirt as birt

    data = birt.Responses.from_wide(create_workload("classes", seed))
    seconds, found = time_call(lambda: birt.select_classes(data, seed=1, progressbar=False))
    return {"seconds": seconds, "chosen": found.chosen, "n_bootstraps": found.table["n_bootstraps"].sum()}


def measure_speed(seed: int) -> list[Row]:
    return [run_isolated(time_selection, seed)]


def simulate_sample(sample: str, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Responses, and each person's class."""
    n_persons, n_items, location, share = SAMPLES[sample]
    member = rng.choice(len(share), n_persons, p=share)
    probability = expit(np.take(location, member)[:, None] + rng.normal(1, 1, n_items))
    return draw_responses(rng, probability, draw_booklet_mask(rng, probability.shape, 1, 1)), member + 1


def compute_null_p_values(seed: int, k: int) -> tuple[float, float, float]:
    import bayesirt as birt
    from bayesirt.standards import ratios

    data = birt.Responses.from_wide(simulate_sample("adults", np.random.default_rng([seed, k]))[0])
    fewer = birt.MixtureRasch(data, 3)
    pair = fewer, fewer.replace(classes=4)
    return ratios.run_bootstrap_test(*pair, 99, 0.05, seed + k, None, False).p, *ratios.run_vlmr_test(*pair)


def measure_test_level(seed: int, n_sets: int = 300) -> list[Row]:
    """How often each test finds a fourth class among three."""
    p = [compute_null_p_values(seed, k) for k in range(n_sets)]
    return [
        {
            "test": test,
            "data_sets": n_sets,
            **{f"below_{a}": np.mean(p_values <= a) for a in (0.01, 0.05, 0.1)},
        }
        for test, p_values in zip(("bootstrap", "vlmr", "lmr"), np.transpose(p), strict=True)
    ]


def measure_recovery(seed: int, n_sets: int = 10) -> list[Row]:
    """The number of classes chosen, and the largest gap between class probabilities and hits, by tenths."""
    import bayesirt as birt

    rows = []
    for sample, (*_, share) in SAMPLES.items():
        chosen, predicted, hit = [], [], []
        for k in range(n_sets):
            frame, member = simulate_sample(sample, np.random.default_rng([seed, k]))
            data = birt.Responses.from_wide(frame)
            found = birt.select_classes(data, range(1, len(share) + 3), 99, loo=False, seed=k)
            probability = birt.classify(found.fits[len(share)]).iloc[:, : len(share)]
            chosen.append(found.chosen)
            predicted.append(probability.to_numpy().ravel())
            hit.append(np.ravel(member[:, None] == probability.columns.to_numpy(int)))
        pooled = pd.DataFrame({"said": np.concatenate(predicted), "hit": np.concatenate(hit)})
        bands = pooled.groupby(np.minimum(pooled["said"] * 10, 9).astype(int)).mean()
        gap = (bands["said"] - bands["hit"]).abs().max()
        rows.append({"sample": sample, "data_sets": n_sets, "right": chosen.count(len(share)), "gap": gap})
    return rows


def main() -> None:
    jobs = {"speed": measure_speed, "level": measure_test_level, "recovery": measure_recovery}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    record_results(f"classes_{options.job}", jobs[options.job](options.seed))


if __name__ == "__main__":
    main()
