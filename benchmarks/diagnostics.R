# Rscript diagnostics.R FILE checks: TAM's item fit, person fit, RMSD and Q3, without the 2PL's own time.
# Rscript diagnostics.R FILE {correlated,bifactor} DIMENSIONS: mirt at its defaults, so without errors.
arguments <- commandArgs(TRUE)
resp <- read.csv(arguments[1])
seconds <- function(work, times) min(replicate(times, system.time(capture.output(work()))[["elapsed"]]))

if (arguments[2] == "checks") {
  suppressMessages(library(TAM))
  fit <- tam.mml.2pl(resp, control = list(nodes = seq(-6, 6, length.out = 41), progress = FALSE))
  result <- list(
    item_fit = seconds(function() list(msq.itemfit(fit), IRT.itemfit(fit)), 2),
    person_fit = seconds(function() tam.personfit(fit), 2),
    q3 = seconds(function() dependence <<- tam.modelfit(fit, progress = FALSE), 1),
    mean_absolute_q3 = dependence$stat.MADaQ3$MADaQ3
  )
} else {
  suppressMessages(library(mirt))
  n <- as.integer(arguments[3])
  dimension <- rep(1:n, each = ncol(resp) / n)
  work <- switch(arguments[2],
    correlated = function() mirt(resp, mirt.model(diag(n)[dimension, ], COV = diag(n) == 0), verbose = FALSE),
    bifactor = function() bfactor(resp, dimension, verbose = FALSE)
  )
  result <- list(mirt = seconds(function() fit <<- work(), 1), mirt_loglik = extract.mirt(fit, "logLik"))
}
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = 8), "\n")
