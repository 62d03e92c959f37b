"""Take TIMSS from raw answers to tables, an exported data file and a calibration report.

python assessment_cycle.py DIRECTORY    the IEA's grade 8 achievement files, bsa*m7.sav and bsa*m8.sav
python assessment_cycle.py              small SIMULATED files in the same layout

The files of 2019 (m7) are screened, calibrated and reported beside their official plausible values. A country
that also has a file of 2023 (m8) gets a trend. If it moved from paper to computer, that trend includes the
mode effect, which the official trend removes with data that are not in these files.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat

import bayesirt as birt

OFFICIAL_COLUMNS = {"math": "BSMMAT*", "science": "BSSSCI*"}
BENCHMARKS = {"Low": 400, "Intermediate": 475, "High": 550, "Advanced": 625}
CUTS = list(BENCHMARKS.values())
STATISTICS = ["mean", "sd", "p10", "p90"]
COUNTRY_NAMES = {372: "Ireland", 554: "New Zealand"}


def write_simulated_file(path: Path, country: int, mean: float, first_item: int, seed: int) -> None:
    """Simulate 40 schools of 20 pupils, with 12 items in each domain. Girls lead by 20 points.

    MP72003 is unrelated to ability. The columns of the official plausible values hold the true abilities.
    """
    rng, school, sex = np.random.default_rng(seed), np.arange(800) // 20, np.arange(800) % 2 + 1
    general = rng.normal(rng.normal(mean, 35, 40)[school] + 20 * (1.5 - sex), 75)
    columns = {"IDCNTRY": country, "IDSCHOOL": school, "IDSTUD": np.arange(800), "ITSEX": sex}
    columns |= {"TOTWGT": rng.uniform(10, 30, 40)[school], "JKZONE": school // 2 + 1, "JKREP": school % 2}
    labels = {}
    for prefix in ("BSMMAT", "BSSSCI"):
        ability = rng.normal(general, 35)
        columns |= {f"{prefix}0{k}": ability for k in range(1, 6)}
        for item in range(first_item, first_item + 12):
            name, key = f"{prefix[2]}P72{item:03}", item % 4
            logit = (name != "MP72003") * ((ability - 500) / 60 - 1.2 * np.sin(item))
            is_correct = rng.logistic(size=800) < logit
            columns[name] = 1 + np.where(is_correct, key, (key + rng.integers(1, 4, 800)) % 4)
            labels[name] = {1 + k: option + "*" * (k == key) for k, option in enumerate("ABCD")}
    pyreadstat.write_sav(pd.DataFrame(columns), path, variable_value_labels=labels)


def read_cycle(paths: list[Path]) -> birt.Responses:
    """Score the files, with one name for each item in all cycles and the same total weight by country."""
    keep = ["ITSEX", *OFFICIAL_COLUMNS.values()]
    data = birt.read_timss(paths, keep=keep, trend_names=True, weight_scaling="equal")
    country = data.persons["IDCNTRY"].map(lambda code: COUNTRY_NAMES.get(code, f"Country {code}"))
    sex = data.persons["ITSEX"].map({1: "girls", 2: "boys"})
    return data.with_persons(pd.DataFrame({"country": country, "sex": sex}))


def select_domain(data: birt.Responses, domain: str) -> birt.Responses:
    return data.select(items=data.items["domain"] == domain)


def save_table(name: str, title: str, table: pd.DataFrame) -> None:
    """Print `table`, and write it unrounded to `name`.csv."""
    table.to_csv(options.output / f"{name}.csv")
    print(title, table.round(2).to_string() if len(table) else "None.", sep="\n", end="\n\n")


def compare_estimates(statistic: str | list[str], **arguments: object) -> pd.DataFrame:
    """Estimate `statistic` from the drawn values and from the official ones."""
    sources = {"bayesirt": values, "official": OFFICIAL_COLUMNS}
    tables = {name: birt.estimate(data, source, statistic, **arguments) for name, source in sources.items()}
    return pd.concat({name: table[["estimate", "se"]] for name, table in tables.items()}, axis=1)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("directory", nargs="?", type=Path)
parser.add_argument("--output", type=Path, default=Path("output"), metavar="DIRECTORY")
parser.add_argument("--method", default="ml", choices=["ml", "map", "advi", "nuts"])
options = parser.parse_args()
if options.directory and not any(options.directory.glob("bsa*m7.sav", case_sensitive=False)):
    parser.error(f"{options.directory} has no file named bsa*m7.sav")
options.output.mkdir(parents=True, exist_ok=True)
if options.directory is None:
    print("All data are SIMULATED. The 'official' values are the true abilities.", end="\n\n")
    options.directory = options.output / "simulated"
    options.directory.mkdir(exist_ok=True)
    write_simulated_file(options.directory / "bsaaaam7.sav", country=1, mean=490, first_item=1, seed=1)
    write_simulated_file(options.directory / "bsabbbm7.sav", country=2, mean=520, first_item=1, seed=2)
    write_simulated_file(options.directory / "bsaaaam8.sav", country=1, mean=470, first_item=5, seed=3)
paths_2019, paths_2023 = (
    sorted(options.directory.glob(f"bsa*m{n}.sav", case_sensitive=False)) for n in (7, 8)
)

# 1. Read. The first country with a trend is the reference group, or else the first country.
responses = read_cycle(paths_2019)
countries_2019 = responses.split("country")
countries_2023 = read_cycle(paths_2023).split("country") if paths_2023 else {}
trend_countries = [country for country in countries_2019 if country in countries_2023]
reference = (trend_countries or list(countries_2019))[0]
print(responses, end="\n\n")

# 2. Screen the items of each domain. Pupils are kept, because dropping any would bias population statistics.
distractors = birt.analyse_distractors(responses)
save_table("distractors", "Options to review:", distractors[distractors["flag"]])
logs = {}
for domain in OFFICIAL_COLUMNS:
    model = birt.IRT(select_domain(responses, domain), "GPCM", groups="country")
    logs[domain] = birt.screen(model, person_t=None, method="ml", seed=1).log.set_index("label")
dropped = pd.concat(logs, names=["domain", "item"])[["statistic", "value"]]
save_table("screening", "Items dropped:", dropped)
data = responses.drop(items=dropped.index.unique("item"))

# 3. Calibrate both domains together, so that each informs the plausible values of the other.
model = birt.Multidimensional(data, "domain", family="GPCM", groups="country", reference=reference)
fit = model.fit(options.method, seed=1)

# 4. Draw joint plausible values. The countries, weights and schools are conditioned on without being named.
draws = birt.plausible_values(fit, 10, condition_on="sex", seed=1)

# 5. Give the reference country its official mean and SD. All other results are then free to differ.
reference_data = data.select(persons=data.persons["country"] == reference)
moments = birt.estimate(reference_data, OFFICIAL_COLUMNS, ["mean", "sd"])["estimate"].unstack()
scale = birt.reporting_scale(draws, mean=moments["mean"], sd=moments["sd"], data=reference_data)
values = scale.apply(draws)

# 6. Estimate. Standard errors include sampling, by the jackknife, and imputation.
means = compare_estimates(STATISTICS, by="country")
save_table("means", f"Means, SDs and percentiles, with the mean and SD of {reference} fixed:", means)
gaps = {}
for country in countries_2019:
    is_included = (data.persons["country"] == country) & data.persons["sex"].notna()
    gaps[country] = compare_estimates("mean", by="sex", against="boys", where=is_included).loc["girls"]
gender_gaps = pd.concat(gaps, names=["country"])
save_table("gender_gaps", "Girls minus boys:", gender_gaps)
save_table("correlations", "Correlations:", compare_estimates("correlation", by="country"))
levels = 100 * compare_estimates("shares", by="country", cuts=CUTS)
save_table("levels", "Percentages between the international benchmarks:", levels)

# 7. Link 2023 to 2019 through the common items, in each country and domain.
changes = {}
for country in trend_countries:
    cycles = {2019: countries_2019[country], 2023: countries_2023[country]}
    stacked = birt.stack_occasions(cycles, "year")
    for domain, columns in OFFICIAL_COLUMNS.items():
        domain_data = select_domain(stacked, domain)
        link_items = domain_data.item_ids.difference(dropped.index.unique("item"))
        trend = birt.trend(
            domain_data, "year", family="GPCM", items=link_items, method=options.method, seed=1
        )
        baseline = birt.estimate(cycles[2019], columns, ["mean", "sd"])["estimate"]
        trend = birt.reporting_scale(trend, mean=baseline["mean"], sd=baseline["sd"])
        trend = trend.report(statistics=STATISTICS, cuts=CUTS)
        official = pd.concat(
            birt.estimate(stacked, columns, statistic, by="year", against=2019, cuts=cuts).loc[2023]
            for statistic, cuts in [(STATISTICS, None), ("shares", CUTS)]
        )
        table = trend.changes.droplevel(["earlier", "later"])[["change", "se", "link_error"]]
        changes[country, domain] = table.assign(official=official["estimate"])
        for name, ax in {
            "trend": birt.plot_trend(trend),
            "link": birt.plot_link(trend.item_links[2023]),
        }.items():
            ax.figure.suptitle(f"{country}, {domain}")
            ax.figure.savefig(options.output / f"{name}_{country.replace(' ', '_')}_{domain}.png", dpi=130)
if changes:
    trends = pd.concat(changes, names=["country", "domain"])
    save_table("trends", "Changes from 2019 to 2023, including any mode effect:", trends)
else:
    print("No country has a file of 2023, so there is no trend.", end="\n\n")

# 8. Publish.
birt.export_plausible_values(values, data, options.output / "plausible_values.sav")
birt.write_report(
    fit, options.output / "report.html", title="TIMSS 2019, grade 8", scale=scale, cuts=BENCHMARKS
)
print(f"The tables, plots, plausible values and report are in {options.output}")
