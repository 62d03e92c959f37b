"""The tables and figures of Robitzsch (2022), for the bundled PISA excerpt or for a file of yours.

The file has a row for each pupil, with item scores, the group, and weights. Fits are kept in FOLDER/fits, so
a run that was stopped goes on where it was.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayesirt as birt

STATISTICS = ("mean", "sd", "p10", "p90")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path("output"))
    add("--file", type=Path, help="by default, six countries of PISA 2006 reading")
    add("--items", nargs="+", help="the file's item columns, by name or glob")
    add("--missing", nargs="+", default=(), help="codes that mean not asked")
    add("--wrong", nargs="+", default=(), help="codes that count as a score of 0")
    add("--groups", nargs="+", default="country")
    add("--survey", choices=["pisa", "timss"], help="use the official columns of weights")
    add("--weight", help="or else name the weight, and the replicates or the cluster")
    add("--replicates", help="a glob; needs --fay")
    add("--fay", type=float)
    add("--cluster", nargs="+")
    add("--families", nargs="+", default=birt.FAMILIES, choices=birt.FAMILIES)
    add("--method", default="nuts", choices=["nuts", "advi", "map", "ml"])
    return parser.parse_args()


def read(options: argparse.Namespace) -> birt.Responses:
    if options.file is None:
        return birt.datasets.load("pisa")
    design = {
        name: given
        for name in ("weight", "replicates", "fay", "cluster")
        if (given := getattr(options, name)) is not None
    }
    survey = getattr(birt.Survey, options.survey) if options.survey else birt.Survey
    return birt.read_responses(
        options.file, options.items, missing=options.missing, wrong=options.wrong, survey=survey(**design)
    )


def tables_of(study: birt.ScalingStudy) -> dict[str, pd.DataFrame]:
    uncertainty = {statistic: study.uncertainty(statistic, ci_prob=0.95) for statistic in STATISTICS}
    means, composite = study.by_model("mean"), uncertainty["mean"][["composite", "range", "me_bc"]]
    departures = means.sub(composite["composite"], axis=0).abs() > 1
    criteria = study.criteria()[["n_parameters", "aic", "bic", "delta_ghp"]]
    summaries = {
        statistic: table[["se", "me", "me_bc", "er", "te"]].agg(["mean", "min", "max"])
        for statistic, table in uncertainty.items()
    }
    return {
        "criteria": criteria.assign(groups_departing=departures.sum()),
        "means_by_model": composite.join(means).assign(models_departing=departures.sum(axis=1)),
        **{f"uncertainty_{statistic}": table for statistic, table in uncertainty.items()},
        "uncertainty_summary": pd.concat(summaries, names=["statistic", "over_groups"]),
        "weight_sensitivity": pd.concat(
            {statistic: study.weight_sensitivity(statistic) for statistic in STATISTICS}, names=["statistic"]
        ),
    }


def figures_of(study: birt.ScalingStudy) -> dict:
    links = {family: birt.Curves.of(family, slope=1, intercept=0) for family in ("1PL", "1PCL", "1PLL")}
    four = birt.Curves.of("4PL", slope=1, intercept=0, guessing=0.25, slipping=0.1)
    skewed = {
        f"δ = {d}": birt.Curves.of("3PLRH", slope=1, intercept=0, heterogeneity=d) for d in (-0.5, 0, 0.5)
    }
    figures = {
        "link_functions": birt.plot_optimal_weights(links, theta=np.linspace(-2.5, 2.5, 101)),
        "projections": birt.plot_projection(four, ["2PL", "3PL"]),
        "heterogeneity": birt.plot_optimal_weights(skewed),
        "model_error": birt.plot_model_error(study).figure,
    }
    if len(study.fits) > 1:
        figures["dendrogram"] = birt.plot_model_dendrogram(study).figure
    return figures


def main() -> None:
    options = arguments()
    data = read(options)
    study = birt.scaling_study(
        data, options.groups, options.families, options.method, seed=1, folder=options.folder / "fits"
    )
    print(data.credit or options.file, study, sep="\n", end="\n\n")
    for name, table in tables_of(study).items():
        birt.write_csv(table, options.folder / f"{name}.csv")
        print(name, table.round(4 if name == "criteria" else 1).to_string(), sep="\n", end="\n\n")
    for name, figure in figures_of(study).items():
        figure.savefig(options.folder / f"{name}.png", dpi=130)
    print(f"The tables and figures are in {options.folder}")


if __name__ == "__main__":
    main()
