# The peers of model_fit.py: Rscript model_fit.R FILE. Prints CPU seconds as JSON.
suppressMessages({library(mirt); library(TAM)})
choices <- read.csv(commandArgs(TRUE)[1])
scores <- 1 * (choices == 1)
fit <- mirt(scores, 1, "2PL", verbose = FALSE)
measure_cpu_time <- function(call) {
  min(replicate(3, sum(system.time(capture.output(call()))[c("user.self", "sys.self")])))
}
calls <- list(
  m2 = function() invisible(M2(fit, calcNull = FALSE)),
  s_x2 = function() invisible(itemfit(fit, "S_X2")),
  distractors = function() invisible(tam.ctt3(choices, rowSums(scores), progress = FALSE)),
  alpha = function() invisible(itemstats(scores))
)
cat(jsonlite::toJSON(lapply(calls, measure_cpu_time), auto_unbox = TRUE), "\n")
