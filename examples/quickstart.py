"""Calibrate a real test, compare two countries on it, and plot the items.  python quickstart.py [FOLDER]"""

import sys
from pathlib import Path

import arviz as az

import bayesirt as birt

data = birt.datasets.load("fims")
print(data, data.credit, sep="\n", end="\n\n")

fit = birt.IRT(data, "2PL", groups="country").fit(seed=1)
print(fit, end="\n\n")

# Australia is the reference: its mean of 0 and SD of 1 set the scale.
print(az.summary(fit.idata, var_names=["mean", "sd", "slope"], coords={"group": ["JPN"]}), end="\n\n")
print(fit.items()[["slope", "slope_sd", "difficulty", "difficulty_sd"]].round(3), end="\n\n")

values = birt.plausible_values(fit, 10, seed=1)
print(birt.estimate(data, values, "mean", by="country")[["estimate", "se", "n"]].round(3), end="\n\n")

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
birt.plot_item_curves(fit).savefig(folder / "fims_item_curves.png", dpi=130)
print(f"The item curves are in {folder / 'fims_item_curves.png'}")
