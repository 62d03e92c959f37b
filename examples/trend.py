"""Did achievement change? The steps of Afrassa and Keeves (1997).  python trend.py [FOLDER] [METHOD]

The surveys are SIMULATED, so that the truth is known: the comparable population falls by 20 points from 1964
to 1978, and by 15 more to 1994, and a grade is worth 37. Item m07 is unrelated to ability, and m28 has become
much harder by 1994. Later surveys add a state and private schools, and the last renames its items.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt

MEANS = {1964: 0.0, 1978: -0.2, 1994: -0.35}
ITEMS = {1964: range(1, 31), 1978: range(4, 34), 1994: range(20, 50)}
STATES = {"A": 0.1, "B": 0.3, "C": -0.3, "D": -0.1, "E": 0.2}
CONTENT = np.array(["arithmetic", "algebra", "geometry"])
OMITTED = 9


def simulated_survey(year: int, rng: np.random.Generator) -> pd.DataFrame:
    """Thirty schools a state, with twenty pupils each."""
    states, item = list(STATES)[: 4 if year == 1964 else 5], np.array(ITEMS[year])
    schools = pd.DataFrame({"state": np.repeat(states, 30)}).rename_axis("school").reset_index()
    schools["sector"] = np.where((year > 1964) & (schools["school"] % 5 == 0), "private", "government")
    schools["weight"] = rng.uniform(20, 60, len(schools))
    level = schools["state"].map(STATES) + 0.5 * (schools["sector"] == "private")
    pupils = schools.assign(level=rng.normal(level, 0.3)).loc[schools.index.repeat(20)].reset_index(drop=True)
    pupils["grade"] = rng.choice([7, 8], len(pupils)) if year == 1994 else 8
    ability = rng.normal(MEANS[year] + pupils.pop("level") + 0.37 * (pupils["grade"] - 8), 0.9)

    difficulty = (
        1.5 * np.sin(2.4 * item) + rng.normal(0, 0.08, len(item)) + 0.9 * (year == 1994) * (item == 28)
    )
    logit = ability[:, None] + rng.normal(0, 0.45, (len(pupils), 3))[:, item % 3] - difficulty
    logit[:, item == 7] = 0
    right = rng.random(logit.shape) < expit(logit)
    answers = np.where(~right & (rng.random(right.shape) < 0.1), OMITTED, right)
    names = [f"{'T' if year == 1994 else 'm'}{k:02}" for k in item]
    return pd.DataFrame(answers, columns=names).join(pupils)


def stacked(**omissions: int) -> birt.Responses:
    survey = birt.Survey(weight="weight", cluster="school", stratum="state")
    parts = {
        year: birt.Responses.from_wide(frame, "[mT][0-9]*", survey=survey, **omissions)
        for year, frame in frames.items()
    }
    return birt.stack_occasions(parts, "year", rename={1994: lambda name: "m" + name[1:]})


def show(title: str, table: pd.DataFrame) -> None:
    print(title, table.round(2).to_string(), sep="\n", end="\n\n")


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
method = sys.argv[2] if len(sys.argv) > 2 else "nuts"
folder.mkdir(parents=True, exist_ok=True)
generator = np.random.default_rng(1)
frames = {year: simulated_survey(year, generator) for year in MEANS}
data = stacked(wrong=OMITTED)
print("All data here are simulated. The true changes are -20, -35 and -15.", end="\n\n")

show("Populations:", birt.population_table(data, "year", ["sector", "state"]))
comparable = birt.comparable_persons(data, "year", ["state", "sector", "grade"])

screening = birt.screen(birt.IRT(data, "Rasch", groups="year"), infit=(0.85, 1.15), method="ml", seed=1)
show(str(screening), screening.log)

first = screening.kept.split("year")[1964]
content = {
    name: [item for item in first.item_ids if CONTENT[int(item[1:]) % 3] == name] for name in CONTENT.tolist()
}
bifactor = birt.Multidimensional(first, content, "bifactor", family="Rasch").fit("ml", seed=1)
show(
    "The general factor's share in 1964; above 0.5, one scale will do:", birt.general_share(bifactor).head(1)
)

options = {"where": comparable, "items": screening.kept.item_ids, "seed": 1, "ci_prob": 0.95}
columns = ["change", "se", "se_sampling", "se_calibration", "se_link", "t", "p_decline"]
trials = {
    equating: birt.trend(data, "year", equating, method="ml", **options)
    for equating in ("concurrent", "anchor", "difference")
}
show("Three methods:", pd.concat({name: trial.changes[columns] for name, trial in trials.items()}))
drifted = trials["difference"].item_links[1994]
print(drifted, end="\n\n")

# The paper's chain, without the items that drifted.
options["items"] = options["items"].drop(drifted.flagged)
chain = {1978: "anchor", 1994: "difference"}
result = birt.trend(data, "year", chain, "state", method, "grade", link_by="state", **options)
show("Links:", result.links)
show("Link items' differences by state:", result.item_links[1994].table["difference"].unstack("group"))
show("Anchor values:", result.items().loc[1978].query("link")[["difficulty", "difficulty_sd"]].head())
show("Means:", result.means[["mean", "sd", "se", "n", "deff", "effective_n"]])
show("A year of learning:", result.grade_gains("grade"))
show("Changes:", result.changes[[*columns, "significant_at", "effect_size", "effect", "years"]])
show("Spread:", result.sds.loc["all"][["sd_earlier", "sd_later", "ratio", "t", "p"]])

scores = result.scales[1994].apply(birt.score_table(result.fits[1994]))
show("The top of the 1994 score table:", scores[["ability", "ability_sd", "increase", "extreme"]].tail(4))

sensitivity = birt.omission_sensitivity(data, stacked(missing=OMITTED), "year", method="ml", **options)
print("Omissions as wrong, or as missing:", sensitivity, sep="\n", end="\n\n")

figures = {
    "overall": birt.plot_trend(result),
    "states": birt.plot_group_means(result, [1964, 1994]),
    "changes": birt.plot_changes(result),
    "link": birt.plot_link(drifted),
}
for name, ax in figures.items():
    ax.figure.suptitle("Simulated data")
    ax.figure.savefig(folder / f"trend_{name}.png", dpi=130)
print(f"The figures are in {folder}")
