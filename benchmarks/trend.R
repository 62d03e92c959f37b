# The three equatings in TAM.  Rscript trend.R FILE REPLICATES
# Only REPLICATES of each occasion's 75 jackknife replicates are refitted, and their time is scaled up.
suppressMessages(library(TAM))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
refitted <- as.integer(arguments[2])
items <- grep("^i[0-9]", names(data), value = TRUE)
occasions <- lapply(split(data, data$occasion), function(own) own[colSums(!is.na(own)) > 0])
answers <- function(own) own[intersect(items, names(own))]
difficulty <- function(fit) setNames(fit$xsi$xsi, rownames(fit$xsi))
seconds <- function(work) system.time(work)[["elapsed"]]
rasch <- function(own, weight = own$weight, ...) tam.mml(
  answers(own), pweights = weight, control = list(nodes = seq(-6, 6, length.out = 41)), verbose = FALSE, ...
)
anchored <- function(own, values, ...) {
  place <- match(names(values), names(answers(own)))
  rasch(own, xsi.fixed = cbind(place, values)[!is.na(place), ], ...)
}

links <- items[rowSums(sapply(occasions, function(own) items %in% names(own))) > 1]
calibration <- list(
  concurrent = seconds(together <- rasch(data, group = data$occasion)),
  anchor = seconds({
    values <- difficulty(rasch(data[c(links, "weight")], group = data$occasion))
    held <- lapply(occasions, anchored, values)
  }),
  difference = seconds(alone <- lapply(occasions, rasch))
)
shift <- function(k) {
  old <- difficulty(alone[[k]])
  mean(old - difficulty(alone[[k + 1]])[names(old)], na.rm = TRUE)
}
change <- list(
  concurrent = 100 * together$beta[3],
  anchor = 100 * (held[[3]]$beta[1] - held[[1]]$beta[1]),
  difference = 100 * (shift(1) + shift(2))
)

# Each refit holds the items, and starts from the full sample's mean and variance.
replicates <- seconds(for (k in seq_along(occasions)) for (zone in seq_len(refitted) - 1) {
  own <- occasions[[k]]
  anchored(
    own, difficulty(alone[[k]]), weight = own$weight * ifelse(own$zone == zone, 2 * own$half, 1),
    variance.inits = alone[[k]]$variance
  )
}) * (max(data$zone) + 1) / refitted
result <- list(calibration = calibration, replicates = replicates, change = change)
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n", sep = "")
