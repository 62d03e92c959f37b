"""Fit five correlated personality scales to Likert items.  python questionnaire.py [OUTPUT_DIRECTORY]"""

import sys
from pathlib import Path

import bayesirt as birt

# The codes 1 to 6 were read with lowest=1, and the seven negatively worded items with reverse=[...].
data = birt.datasets.load("bfi")
print(data, data.credit, sep="\n", end="\n\n")

model = birt.Multidimensional(data, "scale", family="GRM", predictors=["gender", "age"])
fit = model.fit("ml", seed=1)
print(fit.items()[["slope", "slope_sd"]].round(2), end="\n\n")

# Unlike those of sum scores, these correlations are not attenuated by measurement error.
correlations = birt.dimension_correlations(fit)
print(correlations[["correlation", "correlation_sd"]].round(2), end="\n\n")

# Gender is 1 for men and 2 for women, so its coefficient is women minus men, in residual SDs.
coefficients = fit.coefficients()
print(coefficients[["coefficient", "coefficient_sd"]].round(3), end="\n\n")

print(birt.abilities(fit)[["ability", "ability_sd"]].head(5).round(2), end="\n\n")

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "output")
output_directory.mkdir(parents=True, exist_ok=True)
birt.plot_item_curves(fit, "N*").savefig(path := output_directory / "bfi_neuroticism.png", dpi=130)
print(f"The curves of the neuroticism items are in {path}")
