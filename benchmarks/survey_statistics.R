# The CPU seconds and results of R's survey package, for survey_statistics.py.
suppressMessages({library(survey); library(mitools); library(jsonlite)})

d <- read.csv(commandArgs(TRUE)[1])
create_design <- function() {
  svrepdesign(data = d, weights = ~W_FSTUWT, repweights = "W_FSTR[0-9]+", type = "Fay", rho = 0.5, mse = TRUE)
}
pool_values <- function(analyse) {
  pooled <- MIcombine(lapply(1:5, function(k) analyse(paste0("PV", k, c("READ", "MATH", "SCIE")))))
  c(coef(pooled)[[1]], sqrt(as.matrix(vcov(pooled))[1, 1]))
}
replicate_statistic <- function(statistic) pool_values(function(names) {
  columns <- as.matrix(d[names])
  withReplicates(design, function(w, data) statistic(columns, w))
})
school <- as.integer(factor(d$SCHOOLID))

analyses <- list(
  correlation = function() replicate_statistic(function(x, w) cov.wt(x[, 1:2], w, cor = TRUE)$cor[1, 2]),
  dimensions = function() replicate_statistic(function(x, w) cov.wt(x, w, cor = TRUE)$cor[c(2, 3, 6)]),
  variance_share = function() replicate_statistic(function(x, w) {
    centred <- x[, 1] - sum(w * x[, 1]) / sum(w)
    totals <- rowsum(cbind(w, w * centred), school)
    sum(totals[, 2]^2 / totals[, 1]) / sum(w * centred^2)
  }),
  user_function = function() replicate_statistic(function(x, w) sum(w * abs(x[, 1] - sum(w * x[, 1]) / sum(w))) / sum(w)),
  statistic_list = function() {
    result <- pool_values(function(names) svymean(reformulate(names[1]), design))
    pool_values(function(names) svyvar(reformulate(names[1]), design))
    lapply(1:5, function(k) {
      svyquantile(reformulate(paste0("PV", k, "READ")), design, c(0.1, 0.9), interval.type = "quantile")
    })
    result
  },
  paired_regression = function() pool_values(function(names) svyglm(reformulate(names[2], names[1]), design)),
  link_error = function() {
    result <- pool_values(function(names) svymean(reformulate(names[1]), design))
    c(result[1], sqrt(result[2]^2 + 4.5^2))
  }
)

measure_cpu_time <- function(run) {
  seconds <- min(replicate(3, sum(system.time(result <<- run())[1:2])))
  list(seconds = seconds, result = result)
}
declaration <- measure_cpu_time(create_design)
design <- declaration$result
cat(toJSON(c(lapply(analyses, measure_cpu_time), design_seconds = declaration$seconds), auto_unbox = TRUE, digits = NA), "\n")
