# One job in one of R's packages.  Rscript estimators.R FILE PACKAGE JOB MODEL CORES
given <- as.list(setNames(commandArgs(TRUE), c("file", "package", "job", "model", "cores")))
suppressWarnings(suppressMessages(library(given$package, character.only = TRUE)))
frame <- read.csv(given$file)
scores <- frame[grep("^i[0-9]", names(frame))]
cores <- as.integer(given$cores)
set.seed(1)

quietly <- function(work) {
  capture.output(result <- suppressMessages(work))
  result
}
# The best of up to five calls, while they are quick.
timed <- function(work) {
  times <- c()
  while (length(times) < 5 && sum(times) < 5) {
    times <- c(times, system.time(result <- quietly(work()))[["elapsed"]])
  }
  list(row = list(seconds = min(times), first_call = times[1]), result = result)
}
moments <- function(values) c(mean(values), sd(values))
# Half the nodes of mirt's default, and still enough to agree.
# A long test needs more.
is_long_test <- max(rowSums(!is.na(scores))) > 1000
nodes <- seq(-5, 5, length.out = if (is_long_test) 151 else 31)

in_tam <- function() {
  fit_model <- if (given$model == "Rasch") tam.mml else tam.mml.2pl
  estimate <- function() fit_model(scores, control = list(nodes = nodes, progress = FALSE))
  if (given$job == "ml") {
    run <- timed(estimate)
    # TAM replaces a likelihood that underflows with 1e-203, so its value on a long test is far too high.
    loglik <- if (!is_long_test) list(loglik = -run$result$deviance / 2)
    return(c(run$row, loglik, list(answer = if (given$model == "2PL") run$result$B[, 2, 1])))
  }
  fit <- quietly(estimate())
  run <- timed(switch(given$job,
    wle = function() tam.wle(fit, progress = FALSE)$theta,
    values = function() moments(unlist(tam.pv(fit, nplausible = 10, normal.approx = TRUE)$pv[-1]))
  ))
  c(run$row, list(answer = run$result))
}

in_mirt <- function() {
  quietly(mirtCluster(omp_threads = cores))
  estimate <- function(errors) {
    mirt(scores, 1, sub("GRM", "graded", given$model), SE = errors, quadpts = length(nodes), verbose = FALSE,
         technical = list(theta_lim = range(nodes)))
  }
  if (given$job == "ml") {
    run <- timed(function() estimate(TRUE))
    slopes <- if (given$model == "2PL") coef(run$result, simplify = TRUE)$items[, "a1"] else numeric()
    return(c(run$row, list(loglik = extract.mirt(run$result, "logLik"), answer = slopes)))
  }
  fit <- quietly(estimate(FALSE))
  run <- timed(function() {
    if (given$job == "values") return(moments(unlist(fscores(fit, plausible.draws = 10, quadpts = length(nodes)))))
    fscores(fit, toupper(given$job), full.scores.SE = TRUE, quadpts = length(nodes))[, 1]
  })
  c(run$row, list(answer = run$result))
}

in_sirt <- function() {
  kind <- if (given$job == "mixture") "MLC1" else "LC"
  run <- timed(function() rasch.mirtlc(scores, Nclasses = 4, modeltype = kind, progress = FALSE))
  c(run$row, list(loglik = -run$result$deviance / 2))
}

crossed <- function() {
  cell <- which(!is.na(scores), arr.ind = TRUE)
  long <- data.frame(y = as.matrix(scores)[cell], pupil = cell[, 1], school = frame$school[cell[, 1]], item = cell[, 2])
  model <- y ~ 1 + (1 | pupil) + (1 | school) + (1 | item)
  run <- timed(switch(given$package,
    lme4 = function() VarCorr(glmer(model, long, binomial, glmerControl("nloptwrap", calc.derivs = FALSE))),
    glmmTMB = function() VarCorr(glmmTMB(model, long, binomial, control = glmmTMBControl(parallel = cores)))$cond
  ))
  c(run$row, list(answer = sqrt(unlist(run$result)[c("pupil", "school", "item")])))
}

row <- switch(given$package, TAM = in_tam(), mirt = in_mirt(), sirt = in_sirt(), crossed())
row$answer <- I(unname(head(as.numeric(row$answer), 8)))
cat("\n", jsonlite::toJSON(row, auto_unbox = TRUE, digits = NA), "\n", sep = "")
