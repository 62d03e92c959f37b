"""Estimate a treatment's effect on change in a simulated pre-post trial with dropout.  python pre_post.py"""

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt

STUDENT_COUNT, TRUE_EFFECT = 1000, 0.4
rng = np.random.default_rng(1)
difficulty = pd.Series(np.linspace(-1.5, 2, 20), [f"q{number}" for number in range(1, 21)])
treated = pd.Series(np.arange(STUDENT_COUNT) % 2, name="treated")
initial = rng.normal(size=STUDENT_COUNT)
final = initial + 0.5 + TRUE_EFFECT * treated.to_numpy() + 0.6 * rng.normal(size=STUDENT_COUNT)


def administer_test(ability: np.ndarray, items: pd.Index) -> birt.Responses:
    probability = expit(1.4 * (ability[:, None] - difficulty[items].to_numpy()))
    frame = pd.DataFrame(rng.binomial(1, probability), columns=items).join(treated)
    return birt.Responses.from_wide(frame, list(items))


# The post-test is more difficult, and shares q6 to q15 with the pre-test. Low scorers drop out more often.
pre, post = administer_test(initial, difficulty.index[:15]), administer_test(final, difficulty.index[5:])
has_returned = rng.random(STUDENT_COUNT) < expit(0.3 * pre.to_wide().sum(axis=1).to_numpy() - 1)
data = birt.Responses.concat({"pre": pre, "post": post.select(persons=has_returned)}, "occasion")
print(f"Simulated data: {has_returned.sum()} of {STUDENT_COUNT} students took the post-test.", end="\n\n")

# With two occasions, linear growth is the unrestricted model, with coefficients on the change itself.
fit = birt.Longitudinal(data, "2PL", growth="linear", predictors="treated").fit("ml", seed=1)
print(fit.items()[["slope", "difficulty", "difficulty_sd"]].round(2), end="\n\n")

change = birt.estimate_change(fit)
print("Change in the control group (true mean 0.5 and SD 0.6), in SDs of the pre-test:")
print(change[["mean", "mean_sd", "sd", "sd_sd", "correlation"]].round(2), end="\n\n")

effects = fit.coefficients()
print(f"Effects of the treatment (true values 0 and {TRUE_EFFECT}):")
print(effects.round(2).to_string(), end="\n\n")

# The change of a student without a post-test is a prediction, with a wider interval.
scores = birt.score_change(fit)
print(scores.groupby("n_responses_second").head(3).round(2).to_string())
