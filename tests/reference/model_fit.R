# Writes model_fit.json: mirt's M2 and S-X2 on complete data.
# Run from the repository root: Rscript tests/reference/model_fit.R
suppressMessages(library(mirt))
read_dataset <- function(name) read.csv(file.path("bayesirt/datasets", paste0(name, ".csv.gz")))
fims <- read_dataset("fims")
timss <- read_dataset("timss")
verbal <- read_dataset("verbal_aggression")
scores <- list(
  fims = fims[grep("^M1", names(fims))],
  timss = timss[grep("^M0", names(timss))],
  verbal_aggression = verbal[grep("^S[1-4]", names(verbal))]
)
options <- list(quadpts = 121, TOL = 1e-7, verbose = FALSE, technical = list(NCYCLES = 5000, theta_lim = c(-8, 8)))

# In mirt 1.46.1, the analytic derivative of a "gpcm" item's expected score in its slope differs from finite
# differences. M2 is therefore computed with both.
differentiate_numerically <- function(x, Theta) {
  evaluate_shifted <- function(k, step) {
    x@par[k] <- x@par[k] + step
    expected.item(x, Theta, min = 0)
  }
  sapply(seq_along(x@par), function(k) (evaluate_shifted(k, 1e-5) - evaluate_shifted(k, -1e-5)) / 2e-5)
}

summarise_fit <- function(data, family, itemtype) {
  fit <- do.call(mirt, c(list(scores[[data]], 1, itemtype), options))
  m2 <- M2(fit, type = "C2", calcNull = FALSE, quadpts = 121, theta_lim = c(-8, 8))
  analytic_m2 <- m2$M2
  if (itemtype == "gpcm") {
    analytic_derivative <- mirt:::dP
    assignInNamespace("dP", differentiate_numerically, "mirt")
    m2 <- M2(fit, type = "C2", calcNull = FALSE, quadpts = 121, theta_lim = c(-8, 8))
    assignInNamespace("dP", analytic_derivative, "mirt")
  }
  items <- itemfit(fit, "S_X2", quadpts = 121, theta_lim = c(-8, 8))
  list(
    data = data, family = family, loglik = extract.mirt(fit, "logLik"),
    m2 = m2$M2, analytic_m2 = analytic_m2, df = m2$df, p = m2$p, rmsea = m2$RMSEA, srmsr = m2$SRMSR,
    s_x2 = items$S_X2, s_x2_df = items$df.S_X2, s_x2_p = items$p.S_X2
  )
}

results <- list(
  summarise_fit("fims", "Rasch", "Rasch"),
  summarise_fit("fims", "2PL", "2PL"),
  summarise_fit("timss", "GPCM", "gpcm"),
  summarise_fit("timss", "GRM", "graded"),
  summarise_fit("verbal_aggression", "GPCM", "gpcm")
)
jsonlite::write_json(
  list(program = paste("mirt", packageVersion("mirt")), fits = results),
  "tests/reference/model_fit.json", auto_unbox = TRUE, digits = I(8), pretty = TRUE
)
