# Rscript family_trend.R FILE {trend,link}
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
measure_cpu_time <- function(expression) {
  times <- system.time(capture.output(estimate <- expression))
  list(seconds = times[["user.self"]] + times[["sys.self"]], estimate = estimate)
}

# One concurrent calibration and its plausible values, without any replicate or link error.
compute_p10_change <- function() {
  fit <- TAM::tam.mml.2pl(
    data[grep("^i[0-9]", names(data))], irtmodel = "GPCM", group = data$occasion, pweights = data$weight,
    control = list(nodes = seq(-6, 6, length.out = 41)), verbose = FALSE
  )
  values <- as.matrix(TAM::tam.pv(fit, nplausible = 5, verbose = FALSE)$pv[-1])
  by_occasion <- sapply(1:2, function(occasion) {
    rows <- data$occasion == occasion
    weights <- rep(data$weight[rows], 5)
    c(TAM::weighted_quantile(c(values[rows, ]), weights, 0.1), TAM::weighted_sd(c(values[rows, ]), weights))
  })
  unname(100 * diff(by_occasion[1, ]) / by_occasion[2, 1])
}

# The link, and its jackknife over the items.
compute_shift <- function(link_items) {
  for (item in unique(data$item)) link_items(data[data$item != item, ])
  link_items(data)
}

if (arguments[2] == "trend") {
  invisible(loadNamespace("TAM"))
  result <- measure_cpu_time(compute_p10_change())
} else {
  invisible(loadNamespace("sirt"))
  result <- list(
    mean = measure_cpu_time(compute_shift(function(x) sirt::linking.haberman(x, progress = FALSE)$transf.personpars$B_theta[2])),
    haebara = measure_cpu_time(compute_shift(function(x) sirt::linking.haebara(x)$pars$mu[2]))
  )
}
cat("\n", jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA), "\n", sep = "")
