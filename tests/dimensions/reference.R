# Writes reference.json. Run from the repository's root: Rscript tests/dimensions/reference.R
# The data are the bundled PISA 2009 and TIMSS 2011 excerpts; bayesirt.datasets gives their credit.
library(mirt)

responses <- function(name, pattern) {
  table <- read.csv(sprintf("bayesirt/datasets/%s.csv.gz", name))
  table[grep(pattern, names(table))]
}
values <- function(fit) {
  estimates <- coef(fit, simplify = TRUE)
  list(
    loglik = extract.mirt(fit, "logLik"), n_parameters = extract.mirt(fit, "nest"),
    converged = extract.mirt(fit, "converged"),
    items = as.list(as.data.frame(estimates$items)), covariance = unname(estimates$cov)
  )
}
tight <- list(NCYCLES = 5000)
pisa <- responses("pisa_math", "^M[0-9]")
timss <- responses("timss", "^M0")

halves <- mirt(pisa, mirt.model("A = 1-6\nB = 7-11\nCOV = A*B"), "2PL",
               quadpts = 41, TOL = 1e-6, technical = tight, verbose = FALSE)
scores <- fscores(halves, full.scores.SE = TRUE, quadpts = 61)

testlet <- c(NA, 1, 1, NA, 2, 2, 3, 3, NA, 4, 4)
start <- bfactor(pisa, testlet, pars = "values")
slopes <- grepl("^a[0-9]", start$name) & start$est
start$value[slopes] <- 1
start$est[slopes] <- FALSE
start$est[start$name %in% sprintf("COV_%d%d", 1:5, 1:5)] <- TRUE
testlets <- bfactor(pisa, testlet, pars = start, quadpts = 31, TOL = 1e-5, technical = tight, verbose = FALSE)

bifactor <- bfactor(pisa, c(1, 1, 1, NA, NA, NA, NA, NA, NA, NA, NA), quadpts = 41, TOL = 1e-6,
                    technical = tight, verbose = FALSE)

partial <- mirt(timss, mirt.model("A = 1-5\nB = 6-11\nCOV = A*B"), "gpcm",
                quadpts = 61, TOL = 1e-5, technical = tight, verbose = FALSE)

jsonlite::write_json(
  list(
    program = paste("mirt", packageVersion("mirt")),
    pisa_halves = c(values(halves), list(scores = unname(scores[1:10, ]))),
    pisa_testlets = values(testlets), pisa_bifactor = values(bifactor), timss_halves = values(partial)
  ),
  "tests/dimensions/reference.json", digits = 6, auto_unbox = TRUE, pretty = TRUE
)
