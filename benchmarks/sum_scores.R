# Sum-score statistics from mirt, at the estimates only.  Rscript sum_scores.R FILE CUT
suppressMessages(library(mirt))
arguments <- commandArgs(trailingOnly = TRUE)
scores <- read.csv(arguments[1])
cut <- as.integer(arguments[2])
fit <- mirt(scores, 1, "2PL", TOL = 1e-5, verbose = FALSE)
forms <- list(x = seq(1, ncol(scores), 2), y = seq(2, ncol(scores), 2))
nodes <- matrix(seq(-6, 6, length.out = 61))
weights <- as.vector(dnorm(nodes) / sum(dnorm(nodes)))

measure_cpu_time <- function(compute) {
  values <- compute()
  list(values = values, seconds = sum(system.time(for (k in 1:50) compute())[1:2]) / 50)
}
# Nodes by sum scores, for binary items.
compute_distribution <- function(items) {
  correct <- probtrace(fit, nodes)[, 2 * items]
  distribution <- matrix(1, length(nodes))
  for (k in seq_along(items)) {
    distribution <- cbind(distribution * (1 - correct[, k]), 0) + cbind(0, distribution * correct[, k])
  }
  distribution
}
equate_true_scores <- function() {
  theta <- matrix(seq(-8, 8, length.out = 401))
  curves <- lapply(forms, function(items) expected.test(fit, theta, which.items = items))
  c(0, approx(curves$x, curves$y, seq_len(length(forms$x) - 1))$y, length(forms$y))
}
equate_observed_scores <- function() {
  shares <- lapply(forms, function(items) colSums(weights * compute_distribution(items)))
  approx(c(0, cumsum(shares$y)), seq(-0.5, length(forms$y) + 0.5), cumsum(shares$x) - shares$x / 2)$y
}
compute_consistency <- function() {
  passing <- rowSums(compute_distribution(seq_along(scores))[, -seq_len(cut)])
  sum(weights * (passing^2 + (1 - passing)^2))
}
compute_table <- function() fscores(fit, method = "EAPsum", full.scores = FALSE, verbose = FALSE)$F1

calls <- list(
  score_table = compute_table, true = equate_true_scores, observed = equate_observed_scores,
  consistency = compute_consistency
)
cat("\n", jsonlite::toJSON(lapply(calls, measure_cpu_time), auto_unbox = TRUE, digits = 8), "\n", sep = "")
