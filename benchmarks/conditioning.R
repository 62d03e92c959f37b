# Ten plausible values in TAM, given a questionnaire.  Rscript conditioning.R FILE
# As in PISA, the regressors are sex, grade and the principal components that explain 80% of the variance.
suppressMessages(library(TAM))
data <- read.csv(commandArgs(trailingOnly = TRUE)[1], na.strings = "", stringsAsFactors = TRUE)
seconds <- c()
time_step <- function(step, expression) {
  seconds[step] <<- system.time(expression)[["elapsed"]]
  expression
}
encode_column <- function(column) {
  if (is.factor(column)) return(model.matrix(~ addNA(column, ifany = TRUE))[, -1])
  cbind(replace(column, is.na(column), mean(column, na.rm = TRUE)), if (anyNA(column)) is.na(column))
}

regressors <- time_step("components", {
  encoded <- scale(do.call(cbind, lapply(data[grep("^(index|q)_", names(data))], encode_column)))
  axes <- eigen(crossprod(encoded), symmetric = TRUE)
  count <- which(cumsum(axes$values) / sum(axes$values) >= 0.8)[1]
  cbind(model.matrix(~ sex + factor(grade), data)[, -1], scale(encoded %*% axes$vectors[, 1:count]))
})
calibration <- time_step("calibration", tam.mml.2pl(
  data[grep("^R[0-9]", names(data))], irtmodel = "GPCM", pweights = data$W_FSTUWT, verbose = FALSE
))
regression <- time_step("regression", tam.latreg(
  IRT.likelihood(calibration), Y = regressors, pweights = data$W_FSTUWT, verbose = FALSE
))
values <- time_step("values", tam.pv(regression, nplausible = 10, samp.regr = TRUE, verbose = FALSE))
sd <- mean(sapply(values$pv[-1], weighted_sd, w = data$W_FSTUWT))
result <- list(seconds = as.list(seconds), sd = sd, components = count)
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n", sep = "")
