# Writes mirt.json: two occasions as two factors, with equality constraints on the shared items.
# Usage: Rscript mirt.R panel.csv mirt.json, where panel.csv is simulate_frame(years=(0, 3)) of panels.py.
library(mirt)
paths <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(paths[1])[c("student", "wave", paste0("q", 1:8))]
wide <- reshape(rows, direction = "wide", idvar = "student", timevar = "wave")
scores <- wide[c(paste0("q", 1:7, ".0"), paste0("q", 2:8, ".3"))]
equal <- c(sprintf("(%d, %d, a1, a2)", 2:7, 8:13), sprintf("(%d, %d, d)", 2:7, 8:13))
model <- mirt.model(paste0(
  "pre = 1-7\npost = 8-14\nCOV = pre*post, post*post\nMEAN = post\nCONSTRAIN = ", paste(equal, collapse = ", ")
))
fit <- mirt(scores, model, "2PL", quadpts = 41, TOL = 1e-6, SE = TRUE, verbose = FALSE,
            technical = list(NCYCLES = 3000))
estimates <- coef(fit, simplify = TRUE)
items <- estimates$items[c(1:7, 14), ]
values <- list(
  loglik = logLik(fit), slope = items[, "a1"] + items[, "a2"], intercept = items[, "d"],
  mean = estimates$means[2], mean_se = coef(fit, printSE = TRUE)$GroupPars["SE", "MEAN_2"],
  covariance = estimates$cov[2, 1], variance = estimates$cov[2, 2]
)
entries <- sprintf(' "%s": [%s]', names(values), sapply(values, function(x) toString(round(x, 4))))
writeLines(c("{", paste(entries, collapse = ",\n"), "}"), paths[2])
