"""bayesirt beside each installed peer, on the same simulated data and cores.

A peer's result is kept, and serves again for the same seed on the same kind of machine.
"""

import argparse
import os
from typing import Any

import numpy as np
import pandas as pd
from llvmlite.binding import get_host_cpu_name

from benchmarks.contests import CONTESTS, Contest
from benchmarks.harness import RESULTS, Row, run_isolated
from benchmarks.peers import PEERS
from benchmarks.workloads import WORKLOADS

OURS = "bayesirt"
RUNS = RESULTS / "runs.csv"
_KEY = ["machine", "seed", "job", "workload", "program"]
_MEASURES = [
    "seconds",
    "timeout",
    "first_call",
    "later_call",
    "peak_gb",
    "chains",
    "least_ess",
    "rhat",
    "loglik",
    "answer",
]


def run_bayesirt(*arguments: Any) -> Row:
    from benchmarks.ours import run_job

    return run_job(*arguments)


def read_stored_runs() -> dict[tuple, Row]:
    rows = pd.read_csv(RUNS, dtype={"answer": str}).to_dict("records") if RUNS.exists() else []
    return {tuple(row[key] for key in _KEY): row for row in rows}


def compare_runs(contest: Contest, ours: pd.Series, theirs: pd.Series) -> Row:
    """The ratio is of effective draws a second between two samplers, and otherwise of seconds."""
    answers = [np.array(row.fillna("")["answer"].split(), float) for row in (ours, theirs)]
    difference, surplus = np.abs(np.subtract(*answers)).max(initial=0), ours["loglik"] - theirs["loglik"]
    # A peer with fewer chains than cores is credited with the chains that the idle cores could have run.
    credit = max(int(theirs["machine"].split()[-1]) / theirs["chains"], 1)
    draws = 1 if np.isnan(theirs["least_ess"]) else ours["least_ess"] / (credit * theirs["least_ess"])
    return {
        "job": ours["job"],
        "workload": ours["workload"],
        "peer": theirs["program"],
        "seconds": ours["seconds"],
        "peer_seconds": theirs["seconds"],
        "ratio": draws * theirs["seconds"] / ours["seconds"],
        "gb": ours["peak_gb"],
        "peer_gb": theirs["peak_gb"],
        "difference": difference,
        "loglik_surplus": surplus,
        # A peer's coarser grid can put its likelihood a little too high.
        "agree": difference <= contest.tolerance and not surplus < -0.5,
    }


def compute_ratios(runs: dict[tuple, Row], machine: str, seed: int) -> pd.DataFrame:
    table = pd.DataFrame(runs.values()).reindex(columns=[*_KEY, *_MEASURES]).set_index(_KEY, drop=False)
    return pd.DataFrame(
        compare_runs(contest, table.loc[ours], table.loc[theirs])
        for job, contest in CONTESTS.items()
        for name, peers in contest.entries.items()
        for peer in peers
        if (ours := (machine, seed, job, name, OURS)) in runs
        and (theirs := (machine, seed, contest.rival or job, name, peer)) in runs
        and pd.notna(table.loc[theirs, "seconds"])
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=CONTESTS, default=CONTESTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--programs", nargs="+", choices=[OURS, *PEERS], default=[OURS, *PEERS])
    add("--seed", type=int, default=1)
    add("--peer-chains", type=int, default=4, help="fewer take less time, for about the same draws a second")
    add("--timeout", type=float, help="the seconds after which a peer is recorded as unfinished")
    add("--again", action="store_true", help="run the peers even where a result is kept")
    options = parser.parse_args()
    machine, runs = f"{get_host_cpu_name()} x {os.process_cpu_count()}", read_stored_runs()
    present = [name for name in options.programs if name == OURS or PEERS[name].is_installed()]
    if absent := set(options.programs) - set(present):
        print("Not installed:", ", ".join(sorted(absent)))

    done = set() if options.again else set(runs)
    for job in options.jobs:
        contest = CONTESTS[job]
        for name in filter(contest.entries.__contains__, options.workloads):
            for program in filter(present.__contains__, [OURS, *contest.entries[name]]):
                key = machine, options.seed, job if program == OURS else contest.rival or job, name, program
                if program == OURS:
                    row = run_isolated(run_bayesirt, job, name, options.seed)
                elif key not in done:
                    row = run_isolated(
                        PEERS[program].run,
                        key[2],
                        name,
                        options.seed,
                        options.peer_chains,
                        timeout=options.timeout,
                    )
                else:
                    continue
                runs = read_stored_runs() | {key: dict(zip(_KEY, key, strict=True)) | row}
                done.add(key)
                pd.DataFrame(runs.values(), columns=[*_KEY, *_MEASURES]).to_csv(
                    RUNS, index=False, float_format="%.9g"
                )

    table = compute_ratios(runs, machine, options.seed)
    table.to_csv(RESULTS / "ratios.csv", index=False, float_format="%.4g")
    print(table.round(3).to_string(index=False))
    if len(table) and not table["agree"].all():
        raise SystemExit("Some answers differ.")
