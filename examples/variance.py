"""Split each country's response variance between pupils, schools and items (Marcq & Braeken, 2022).

python variance.py                                      the bundled PISA excerpt
python variance.py pisa.csv --items reading=R* --items science=S* --country CNT --school CNTSCHID

Fits are kept in the output folder, so a run that was stopped goes on where it was.
"""

import argparse
from pathlib import Path

import pandas as pd

import bayesirt as birt


def show(title: str, table: pd.DataFrame, digits: int = 3) -> None:
    print(title, table.round(digits).to_string(), sep="\n", end="\n\n")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("file", nargs="?", help="a row for each pupil, in any format that read_responses takes")
parser.add_argument("--items", action="append", metavar="[DOMAIN=]GLOB", help="once for each domain")
parser.add_argument("--country", default="country")
parser.add_argument("--school", default="school")
parser.add_argument("--missing", type=int, nargs="*", default=[], help="codes that mean not asked")
parser.add_argument("--wrong", type=int, nargs="*", default=[], help="codes that mean a score of 0")
parser.add_argument("--partial", choices=["wrong", "right", "drop"], help="how to count partial credit")
parser.add_argument("--method", default="nuts", choices=["nuts", "advi", "map", "ml"])
parser.add_argument("--sensitivity", action="store_true", help="refit on common items, and other recodings")
parser.add_argument("--folder", type=Path, default=Path("output"))
options = parser.parse_args()

if options.file is None:
    domains = {"reading": birt.datasets.load("pisa")}
    print(domains["reading"].credit, end="\n\n")
elif not options.items:
    parser.error("name the item columns with --items")
else:
    reading = {"keep": [options.country, options.school], "missing": options.missing, "wrong": options.wrong}
    domains = {
        name or glob: birt.read_responses(options.file, glob, **reading)
        for name, _, glob in (given.rpartition("=") for given in options.items)
    }

# This splits each domain by country, and hands a Crossed model of each part to fit_many.
study = birt.variance_study(
    domains,
    options.country,
    options.school,
    partial=options.partial,
    method=options.method,
    seed=1,
    folder=options.folder / "variance_fits",
)

counts = ["n_responses", "n_pupils", "n_schools", "n_items"]
show("Estimates:", study.estimates()[[*counts, "intercept", "var_pupil", "var_school", "var_item"]], 2)
item = study.components().xs("item", level="source")
show("Items:", item[["share", "ratio", "ratio_lower", "ratio_upper"]], 2)
shares = study.across_countries()[["mean", "mean_lower", "mean_upper", "sd", "min", "max"]]
show("Shares across countries:", shares)
if len(study.domains) > 1:
    show("Shares in two domains:", study.domain_correlations(), 2)
    show("Mean range of a share over the domains:", study.mean_ranges())

if options.sensitivity:
    changes = ["share", "share_abs_change", "ratio", "ratio_rank_correlation"]
    common = birt.common_item_sensitivity(study)
    show("Item pool:", common.pool)
    show("On the common items:", common.summary()[changes])
    if any(data.max_score.max() > 1 for data in domains.values()):
        show("Under other recodings:", birt.partial_credit_sensitivity(study).summary()[changes])

figures = {"success": birt.plot_success_probability(study).figure}
for number, domain in enumerate(study.domains, 1):
    figures[f"components_{number}"] = birt.plot_variance_components(study, domain)
for source in ("pupil", "school", "item") if len(study.domains) > 1 else ():
    figures[f"profiles_{source}"] = birt.plot_variance_profiles(study, source)
first = next(iter(study.fits.values()))
figures["design"] = birt.plot_crossed_design(first.data, options.school).figure
for name, figure in figures.items():
    figure.savefig(options.folder / f"variance_{name}.png", dpi=130)
print(f"The figures and the fits are in {options.folder}")
