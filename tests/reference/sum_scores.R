# Sum-score conversion tables by mirt.  Rscript tests/reference/sum_scores.R [REPOSITORY_ROOT]
suppressMessages(library(mirt))
root <- c(commandArgs(trailingOnly = TRUE), ".")[1]

read_scores <- function(name) {
  frame <- read.csv(file.path(root, "bayesirt/datasets", paste0(name, ".csv.gz")))
  frame[grep("^M", names(frame))]
}
compute_table <- function(model) {
  table <- fscores(
    model, method = "EAPsum", full.scores = FALSE, quadpts = 201, theta_lim = c(-8, 8), verbose = FALSE
  )
  list(ability = table$F1, ability_sd = table$SE_F1, share = table$expected / sum(table$expected))
}
fit_table <- function(name, type) {
  compute_table(mirt(
    read_scores(name), 1, type, quadpts = 61, TOL = 1e-6, technical = list(NCYCLES = 5000), verbose = FALSE
  ))
}

form <- jsonlite::fromJSON(file.path(root, "tests/reference/kolen_brennan_equating.json"))$true$x
set.seed(1)
scores <- simdata(1.7 * form$a, -1.7 * form$a * form$b, 500, "3PL", guess = form$c)
values <- mirt(scores, 1, "3PL", pars = "values")
values$value[values$name == "a1"] <- 1.7 * form$a
values$value[values$name == "d"] <- -1.7 * form$a * form$b
values$value[values$name == "g"] <- form$c
values$est <- FALSE

result <- list(
  program = paste("mirt", packageVersion("mirt")),
  call = "fscores(model, method = 'EAPsum', full.scores = FALSE, quadpts = 201, theta_lim = c(-8, 8))",
  fims_2PL = fit_table("fims", "2PL"),
  timss_GPCM = fit_table("timss", "gpcm"),
  timss_GRM = fit_table("timss", "graded"),
  kolen_brennan_3PL = compute_table(mirt(scores, 1, "3PL", pars = values, verbose = FALSE))
)
path <- file.path(root, "tests/reference/sum_score_tables.json")
jsonlite::write_json(result, path, auto_unbox = TRUE, digits = 8, pretty = TRUE)
