"""Japan on Australia's scale, in the First International Mathematics Study.  python link_fims.py [FOLDER]

These are real data. The 14 items work very differently in the two countries, so the gap depends far more on
which items were asked than on which pupils answered.
"""

import sys
from pathlib import Path

import pandas as pd

import bayesirt as birt

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
data = birt.datasets.load("fims")
print(data.credit, end="\n\n")

links = {}
for family in ("Rasch", "2PL"):
    australia, japan = (birt.IRT(part, family).fit("ml", seed=1) for part in data.split("country").values())
    for method in ("mean", "haebara", "stocking-lord"):
        links[family, method] = birt.link(australia, japan, method)

table = pd.DataFrame({key: link.summary(ci_prob=0.95).loc["shift"] for key, link in links.items()}).T
table["stretch"] = [link.stretch for link in links.values()]
print("Japan's mean on Australia's scale:", table.round(2).to_string(), sep="\n", end="\n\n")

link = links["Rasch", "mean"]
print(link, link.table.round(2).to_string(), sep="\n", end="\n\n")
birt.plot_link(link).figure.savefig(folder / "fims_link.png", dpi=130)
print(f"The figure is in {folder}")
