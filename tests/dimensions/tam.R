# Writes tam.json. Run from the repository's root: Rscript tests/dimensions/tam.R
# The data are the bundled PISA 2009 excerpt; bayesirt.datasets gives its credit.
library(TAM)

table <- read.csv("bayesirt/datasets/pisa_math.csv.gz")
responses <- table[grep("^M[0-9]", names(table))]
pattern <- cbind(rep(1:0, c(6, 5)), rep(0:1, c(6, 5)))
predictors <- cbind(female = table$female, hisei = table$hisei - mean(table$hisei))
control <- list(nodes = seq(-6, 6, length.out = 61), conv = 1e-7, convD = 1e-8, maxiter = 5000, progress = FALSE)
fit <- tam.mml(responses, Y = predictors, Q = pattern, control = control)
jsonlite::write_json(
  list(
    version = as.character(packageVersion("TAM")), loglik = -fit$deviance / 2, n_parameters = fit$ic$np,
    difficulty = fit$xsi$xsi, coefficients = unname(fit$beta[-1, ]), covariance = unname(fit$variance),
    scores = unname(as.matrix(fit$person[1:10, c("EAP.Dim1", "EAP.Dim2", "SD.EAP.Dim1", "SD.EAP.Dim2")]))
  ),
  "tests/dimensions/tam.json", digits = 6, auto_unbox = TRUE
)
