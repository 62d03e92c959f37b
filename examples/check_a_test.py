"""From a file of chosen options to a screened and checked calibration.  python check_a_test.py [FOLDER]

The responses are simulated, so that the faults are known: q05 has the wrong key, q09 is unrelated to ability,
q13 gives q14 away, q20 is harder in translation, and the first 15 pupils answered at random.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt


def write_raw_file(path: Path, n_pupils: int = 3000, n_items: int = 30) -> dict[str, str]:
    """Write each pupil's options, with "-" for omitted and a blank for not asked. Return the faulty key."""
    rng, items = np.random.default_rng(1), [f"q{k:02}" for k in range(1, n_items + 1)]
    translated = rng.random(n_pupils) < 0.4
    logit = rng.normal(-0.4 * translated, 1.3)[:, None] - rng.uniform(-2, 2, n_items)
    logit[:, 8], logit[:15] = 0, -1.1
    logit[:, 19] -= 0.9 * translated
    right = rng.random(logit.shape) < expit(logit)
    right[:, 13] = np.where(rng.random(n_pupils) < 0.35, right[:, 12], right[:, 13])

    options, correct = np.array(list("ABCD")), rng.integers(4, size=n_items)
    chosen = options[(correct + np.where(right, 0, rng.integers(1, 4, right.shape))) % 4]
    chosen[~right & (rng.random(right.shape) < 0.05)] = "-"
    chosen[0::2, -3:] = chosen[1::2, :3] = ""  # Two booklets.
    frame = pd.DataFrame(chosen, columns=items).assign(version=np.where(translated, "translated", "original"))
    frame.to_csv(path, index_label="pupil")
    correct[4] += 1
    return dict(zip(items, options[correct % 4].tolist(), strict=True))


def show(title: str, table: pd.DataFrame) -> None:
    print(title, table.round(2).to_string() if len(table) else "(none)", sep="\n", end="\n\n")


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
folder.mkdir(parents=True, exist_ok=True)
key = write_raw_file(folder / "simulated_options.csv")

data = birt.read_responses(folder / "simulated_options.csv", "q*", "pupil", key=key, wrong="-")
show("Before any fit:", data.describe().query("flag != ''")[["n", "proportion", "item_rest", "flag"]])

screening = birt.screen(birt.IRT(data, "Rasch", groups="version"), person_t=4, seed=1)
show(str(screening), screening.log)
fit = screening.calibration

items = birt.item_fit(fit, seed=1)
show("Items that still misfit:", items.query("flag")[["infit", "infit_p", "item_rest", "reason"]])

persons = birt.person_fit(fit, seed=1)
print(f"{persons['flag'].mean():.1%} of pupils are flagged; up to 5% would be by chance.", end="\n\n")

pairs = birt.q3(fit, seed=1)
show("Dependent pairs:", pairs.query("flag")[["n", "adjusted", "adjusted_sd", "p"]])

gaps = birt.dif(fit, "version", seed=1)
show("Harder or easier in translation:", gaps.query("flag")[["dif", "dif_lower", "dif_upper", "grade"]])

scores = birt.score_distribution(fit, "version", seed=1)
print(f"The reliability is {birt.reliability(fit):.2f}.")
birt.write_csv(birt.abilities(screening.fit, data=data), folder / "abilities.csv")

figures = {
    "screening": birt.plot_screening(screening).figure,
    "item_fit": birt.plot_item_fit(items),
    "item_curves": birt.plot_item_curves(screening.fit, ["q05", "q09", "q10", "q14"]),
    "person_fit": birt.plot_person_fit(persons).figure,
    "q3": birt.plot_q3(pairs).figure,
    "odds_ratios": birt.plot_odds_ratios(birt.odds_ratios(fit, seed=1)).figure,
    "residuals": birt.plot_residuals(birt.residuals(fit, kind="bivariate", draws=0)),
    "dif": birt.plot_dif(gaps),
    "scores": birt.plot_score_distribution(scores),
}
for name, figure in figures.items():
    figure.savefig(folder / f"check_{name}.png", dpi=130)
print(f"Every pupil's ability, and the figures, are in {folder}")
