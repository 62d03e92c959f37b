# The scaling study in TAM, for the 1PL and the 2PL.  Rscript study.R FILE REPLICATES
# The column `calibration` holds the calibration sample's weights. Only REPLICATES of the replicates are refitted.
suppressMessages(library(TAM))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
refitted <- as.integer(arguments[2])
items <- grep("^R[0-9]", names(data), value = TRUE)
replicates <- grep("^replicate", names(data), value = TRUE)
control <- list(nodes = seq(-7, 7, length.out = 41), progress = FALSE)
seconds <- c(calibration = 0, groups = 0, replicates = 0)
timed <- function(part, work) {
  begun <- proc.time()[["elapsed"]]
  force(work)
  seconds[part] <<- seconds[part] + proc.time()[["elapsed"]] - begun
  work
}

scale_country <- function(calibration, own) {
  asked <- which(colSums(!is.na(own[items])) > 0)
  held <- function(weights, ...) tam.mml(
    own[items[asked]], xsi.fixed = cbind(seq_along(asked), calibration$xsi$xsi[asked]),
    B = calibration$B[asked, , , drop = FALSE], pweights = weights, control = control, verbose = FALSE, ...
  )
  fit <- timed("groups", held(own$weight))
  timed("replicates", for (name in replicates[seq_len(refitted)]) {
    held(own[[name]], beta.inits = cbind(1, 1, fit$beta[1]), variance.inits = fit$variance)
  })
  c(mean = fit$beta[1], variance = fit$variance[1])
}

sample <- data[!is.na(data$calibration), ]
means <- lapply(list(`1PL` = tam.mml, `2PL` = tam.mml.2pl), function(estimate) {
  calibration <- timed("calibration", estimate(
    sample[items], pweights = sample$calibration, control = control, verbose = FALSE
  ))
  moments <- sapply(split(data, data$country), function(own) scale_country(calibration, own))
  centred <- moments["mean", ] - mean(moments["mean", ])
  as.list(500 + 100 * centred / sqrt(mean(moments["variance", ] + centred^2)))
})
seconds["replicates"] <- seconds["replicates"] * length(replicates) / refitted
cat("\n", jsonlite::toJSON(list(seconds = as.list(seconds), means = means), auto_unbox = TRUE, digits = NA), "\n", sep = "")
