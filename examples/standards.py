"""Say who is low by latent classes and by Bookmark, and compare the two (Feseker, Gnambs & Artelt, 2021).

python standards.py                       the bundled FIMS data, with MADE-UP bookmarks
python standards.py reading.csv --items "re*" --placements panel.csv

The placements have a row for each bookmark: panelist, round, and item or page.
"""

import argparse
from pathlib import Path

import pandas as pd

import bayesirt as birt

# No panel ever met: these pages only show how the procedure runs.
MADE_UP = {1: [2, 4, 3, 1, 5, 3, 2, 4, 3, 6, 2], 2: [3, 3, 3, 2, 4, 3, 2, 4, 3, 4, 2], 3: [3] * 11}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("file", nargs="?", help="a row for each person, in any format that read_responses takes")
parser.add_argument("--items", metavar="GLOB")
parser.add_argument("--missing", type=int, nargs="*", default=[], help="codes that mean not asked")
parser.add_argument("--placements", type=Path, help="a CSV file")
parser.add_argument("--method", default="ml", choices=["ml", "nuts", "advi", "map"])
parser.add_argument("--bootstraps", type=int, default=999)
parser.add_argument("--folder", type=Path, default=Path("output"))
options = parser.parse_args()


def show(title: str, table: pd.DataFrame | pd.Series) -> None:
    print(title, table.round(3).to_string(), sep="\n", end="\n\n")


if options.file is None:
    data = birt.datasets.load("fims")
    print(data.credit, end="\n\n")
elif options.items and options.placements:
    data = birt.read_responses(options.file, options.items, missing=options.missing)
else:
    parser.error("a file of your own needs --items and --placements")
if options.placements:
    placements = pd.read_csv(options.placements)
else:
    print("The bookmarks are MADE UP: no panel set them, and the cut means nothing.", end="\n\n")
    placements = pd.DataFrame(MADE_UP).rename_axis("panelist").reset_index()
    placements = placements.melt("panelist", var_name="round", value_name="page")

# As in the paper, each step of a partial credit item counts half.
fixed = {"slope": dict.fromkeys(data.item_ids[data.max_score > 1], 0.5)}
rasch = birt.IRT(data, "Rasch", fixed=fixed).fit(options.method, seed=1)
wle = birt.abilities(rasch, "wle")["ability"]

bookmark = birt.Bookmark(rasch, rp=0.67)
show("The ordered booklet:", bookmark.impact().join(bookmark.booklet["page"])[["page", "cut", "share_wle"]])
cuts = bookmark.cuts(placements)
show("Cuts by round:", cuts[["cut", "se_panel", "se_items", "share_below", "share_wle"]])
# Of several levels in the last round, the lowest says who is low.
cut = cuts.loc[[cuts.index.get_level_values("round")[-1]]].sort_values("cut").iloc[0]
show("Classifying by the last cut:", bookmark.accuracy(cut, seed=1))

selection = birt.select_classes(data, bootstraps=options.bootstraps, fixed=fixed, seed=1)
show("Numbers of classes:", selection.table.drop(columns="note").T.astype(float))
show("Shares:", selection.shares)
show("Balance of the halves:", selection.balance)
print(selection.reason, end="\n\n")
if selection.chosen == 1:
    raise SystemExit("With one class, there is no low class to compare.")

mixture = selection.fits[selection.chosen].model.fit(options.method, seed=1)
fits = {"Rasch": rasch, "Classes": mixture}
classes, modal = birt.classes(mixture), birt.classify(mixture)["modal"]
columns = ["share", "share_sd", "location", "location_sd", "acp", "cut", "cut_sd"]
show(f"Classes (entropy {classes.attrs['entropy']:.2f}):", classes[columns])
items = {name: fit.items()[["difficulty", "difficulty_sd"]] for name, fit in fits.items()}
show("Items:", pd.concat(items, axis=1))
show("WLE by class:", wle.groupby(modal).describe())

low, reference = modal == 1, bookmark.low(cut)
show(
    "The 2×2 table:", pd.crosstab(low.rename("lowest class"), reference.rename("below the cut"), margins=True)
)
measures = {
    "as assigned": birt.agreement(low, reference, ci_prob=0.95),
    "over draws": birt.agreement(
        birt.class_draws(mixture, 100, seed=1) == 1, bookmark.low_draws(cut, 100, seed=2), ci_prob=0.95
    ),
}
show("Agreement, with Bookmark as the reference:", pd.DataFrame(measures))

options.folder.mkdir(parents=True, exist_ok=True)
figures = {
    "criteria": birt.plot_class_criteria(selection).figure,
    "profiles": birt.plot_class_profiles(mixture).figure,
    "scores": birt.plot_class_scores(mixture, wle, cut),
    "residuals": birt.plot_model_residuals(fits),
    "difficulties": birt.plot_difficulties(fits).figure,
}
for name, figure in figures.items():
    figure.savefig(options.folder / f"standards_{name}.png", dpi=130)
print(f"The figures are in {options.folder}")
