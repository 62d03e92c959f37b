"""Time and peak memory of reading a simulated PISA cycle: 300 items, 10% observed, 80 replicate weights.

    python -m benchmarks.reading FOLDER PUPILS [FORMAT ...]

Each format is written to FOLDER, unless it is there already, and read in a process of its own.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
from pyarrow import csv
from scipy.linalg import hadamard

from bayesirt.data import DataFile, read_pisa, read_responses
from bayesirt.survey import Survey

FORMATS = ["txt", "sav", "csv", "parquet"]
IDS = ["CNT", "SCHOOLID", "STIDSTD"]
ITEMS = [f"M{n:03}Q01" for n in range(300)]
LABELS = {0: "Score 0", 1: "Score 1", 7: "N/A", 8: "Not reached"}


def simulate_tables(n: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The cognitive and the student table."""
    rng, row = np.random.default_rng(1), np.arange(n)
    ids = pd.DataFrame({"CNT": row // 7500, "SCHOOLID": row // 30, "STIDSTD": row}).map("{:06}".format)
    booklet = rng.integers(0, 10, n)
    answers = np.array([0, 1, 8], np.int8)
    items = {
        name: np.where(booklet == i // 30, rng.choice(answers, n, p=[0.48, 0.5, 0.02]), np.int8(7))
        for i, name in enumerate(ITEMS)
    }
    weight, signs = rng.uniform(5, 500, n).round(4), hadamard(128)[row // 60 % 80 + 1, :80]
    factors = 1 + signs.T * np.where(row // 30 % 2, 0.5, -0.5)
    replicates = {f"W_FSTR{r + 1}": (weight * factor).round(4) for r, factor in enumerate(factors)}
    return ids.join(pd.DataFrame(items)), ids.join(pd.DataFrame({"W_FSTUWT": weight} | replicates))


def write_text(frame: pd.DataFrame, path: Path) -> None:
    """Fixed-width text, with its SPSS syntax."""
    formats = {name: "%6s" if name in IDS else "%1d" if name in ITEMS else "%9.4f" for name in frame}
    line = "".join(formats.values()) + "\n"
    with path.open("w") as file:
        file.writelines(line % row for row in frame.itertuples(index=False, name=None))
    syntax, stop = ["DATA LIST /"], 0
    for name, format_ in formats.items():
        start, stop = stop + 1, stop + int(format_[1])
        syntax.append(f"{name} {start}-{stop} {'(A)' if name in IDS else ''}")
    labels = " ".join(f"{code} '{label}'" for code, label in LABELS.items())
    path.with_suffix(".sps").write_text(
        "\n".join([*syntax, ".", f"VAL LAB {ITEMS[0]} TO {ITEMS[-1]} {labels}."])
    )


def get_paths(folder: Path, n: int, suffix: str) -> list[Path]:
    return [folder / f"{stem}_{n}.{suffix}" for stem in ("cognitive", "students")]


def write_files(folder: Path, n: int, suffix: str) -> None:
    for frame, path in zip(simulate_tables(n), get_paths(folder, n, suffix), strict=True):
        match suffix:
            case "txt":
                write_text(frame, path)
            case "sav":
                labels = dict.fromkeys(frame.columns.intersection(ITEMS), LABELS)
                pyreadstat.write_sav(frame, path, variable_value_labels=labels, row_compress=True)
            case "csv":
                csv.write_csv(pa.table(frame), path)
            case "parquet":
                frame.to_parquet(path)


def read_files(folder: Path, n: int, suffix: str) -> str:
    files = [
        DataFile(p, p.with_suffix(".sps") if suffix == "txt" else None) for p in get_paths(folder, n, suffix)
    ]
    start = time.perf_counter()
    if suffix in ("txt", "sav"):
        data = read_pisa(files[0], files[1])
    else:
        data = read_responses(files[0], "M*", IDS, missing=[7, 8], person_file=files[1], survey=Survey.pisa())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{suffix}: {data.n_persons:,} pupils, {data.n_responses:,} responses, {seconds:.1f} s, {peak:.2f} GB"
    )


if __name__ == "__main__":
    folder, n = Path(sys.argv[1]), int(sys.argv[2])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for suffix in sys.argv[3:] or FORMATS:
            if not all(path.exists() for path in get_paths(folder, n, suffix)):
                pool.submit(write_files, folder, n, suffix).result()
            print(pool.submit(read_files, folder, n, suffix).result(), flush=True)
