"""The README's plot, from the kept ratios.  python -m benchmarks.figure"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks.harness import RESULTS

JOBS = {
    "nuts": "NUTS, effective draws a second",
    "converged": "Posterior beside a point estimate",
    "ml": "ML with standard errors",
    "wle": "WLE scores",
    "eap": "EAP scores",
    "values": "Ten plausible values",
}


def main() -> None:
    table = pd.read_csv(RESULTS / "ratios.csv")
    fastest = table.loc[table.groupby(["job", "workload"], sort=False)["ratio"].idxmin()]
    figure, ax = plt.subplots(figsize=(8, 6.2), layout="constrained")
    labels: list[str] = []
    for job, title in JOBS.items():
        labels.append(title)
        for row in fastest[fastest["job"] == job].itertuples():
            colour, times = "C0" if row.ratio > 1 else "C3", float(f"{row.ratio:.2g}")
            ax.barh(len(labels), row.ratio - 1, left=1, color=colour)
            place = max(row.ratio, 1), len(labels)
            ax.annotate(f"{times:,g}× {row.peer}", place, (4, 0), textcoords="offset points", va="center")
            labels.append(row.workload)
    ax.set_yticks(range(len(labels)), labels)
    for label in ax.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in JOBS.values() else "normal")
    ax.set(xscale="log", xlim=(0.1, 100 * fastest["ratio"].max()), ylim=(len(labels) - 0.4, -0.6))
    ax.set_xlabel("Times as fast as the fastest peer")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
