# Writes statistics.json from survey.csv.gz. Run it from the repository root.
suppressMessages({library(survey); library(mitools); library(jsonlite)})

directory <- "tests/survey/reference"
d <- read.csv(file.path(directory, "survey.csv.gz"))
# A second variable, and clusters that cross the sampling units, so that replicates change their means.
for (k in 1:5) d[[paste0("other", k)]] <- d[[paste0("pv", k)]] / 200 + d$value + sin(k * d$person)
d$room <- d$person %% 7
d$country <- ifelse(d$person %% 2 == 0, "A", "B")
scales <- c(brr = 1 / 16, fay = 1 / 4, jk2 = 1, jkn = 1 / 2, jk1 = 29 / 30)

pool_values <- function(analyse) {
  pooled <- MIcombine(lapply(1:5, function(k) analyse(paste0("pv", k), paste0("other", k))))
  list(estimate = I(unname(coef(pooled))), se = I(unname(sqrt(diag(as.matrix(vcov(pooled)))))),
       df = I(unname(pooled$df)))
}

replicate_statistic <- function(design, statistic) {
  pool_values(function(x, y) withReplicates(design, function(w, data) c(theta = statistic(data, w, x, y))))
}

compute_r_squared <- function(cluster) function(data, w, x, y) {
  summary(lm(data[[x]] ~ factor(data[[cluster]]), weights = w))$r.squared
}

compute_icc <- function(data, w, x, y) {
  # cov.wt's "unbiased" method divides by 1 - sum(w^2) / sum(w)^2.
  clusters <- Filter(function(rows) sum(w[rows]) > 0, split(seq_along(w), data$psu))
  within <- sapply(clusters, function(rows) cov.wt(data[rows, x, drop = FALSE], w[rows])$cov)
  within <- weighted.mean(within, sapply(clusters, function(rows) sum(w[rows])))
  1 - within / cov.wt(data[x], w, method = "ML")$cov[1]
}

compute_skewness <- function(data, w, x, y) {
  centred <- data[[x]] - weighted.mean(data[[x]], w)
  weighted.mean(centred^3, w) / weighted.mean(centred^2, w)^1.5
}

analyse_method <- function(name) {
  weights <- d[startsWith(names(d), paste0(name, "_"))]
  design <- svrepdesign(data = d, repweights = weights, weights = ~weight, type = "other", mse = TRUE,
                        scale = scales[[name]], rscales = rep(1, ncol(weights)), combined.weights = TRUE)
  list(
    correlation = replicate_statistic(design, function(data, w, x, y) cov.wt(data[c(x, y)], w, cor = TRUE)$cor[1, 2]),
    correlation_with_column = replicate_statistic(
      design, function(data, w, x, y) cov.wt(data[c(x, "value")], w, cor = TRUE)$cor[1, 2]),
    variance_share = replicate_statistic(design, compute_r_squared("psu")),
    variance_share_crossed = replicate_statistic(design, compute_r_squared("room")),
    icc = replicate_statistic(design, compute_icc),
    skewness = replicate_statistic(design, compute_skewness),
    paired_regression = pool_values(function(x, y) suppressWarnings(svyglm(reformulate(y, x), design))),
    mean_a = pool_values(function(x, y) svymean(reformulate(x), subset(design, country == "A"))),
    mean_b = pool_values(function(x, y) svymean(reformulate(x), subset(design, country == "B")))
  )
}

tool <- sprintf("survey %s, mitools %s, R %s", packageVersion("survey"), packageVersion("mitools"), getRversion())
results <- list(tool = tool, methods = sapply(names(scales), analyse_method, simplify = FALSE))
write_json(results, file.path(directory, "statistics.json"), auto_unbox = TRUE, digits = I(13), pretty = TRUE)
