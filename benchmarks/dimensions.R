# Five dimensions of the bfi questionnaire by a peer, without standard errors.
# Usage: Rscript dimensions.R DATA.csv {mhrm,tam}. TAM has no graded model, so it fits the GPCM.
arguments <- commandArgs(trailingOnly = TRUE)
responses <- read.csv(arguments[1])
set.seed(1)
if (arguments[2] == "tam") {
  control <- list(snodes = 1500, progress = FALSE)
  pattern <- diag(5)[rep(1:5, each = 5), ]
  time <- system.time(fit <- TAM::tam.mml.2pl(responses, Q = pattern, irtmodel = "GPCM", control = control))
  correlation <- cov2cor(fit$variance)
} else {
  model <- mirt::mirt.model("A = 1-5\nC = 6-10\nE = 11-15\nN = 16-20\nO = 21-25\nCOV = A*C*E*N*O")
  time <- system.time(fit <- mirt::mirt(
    responses, model, "graded", method = toupper(arguments[2]), calcNull = FALSE, draws = 1, verbose = FALSE
  ))
  correlation <- mirt::coef(fit, simplify = TRUE)$cov
}
cat(jsonlite::toJSON(list(seconds = sum(time[1:2]), correlation = correlation[3, 1]), auto_unbox = TRUE), "\n")
