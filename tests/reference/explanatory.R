# Writes the reference values of the explanatory, rater and invariance models. Run from the repository root:
#   Rscript tests/reference/explanatory.R [REGEX]    REGEX selects the output files by name
suppressMessages({library(TAM); library(mirt); library(lme4)})
QUADRATURE_TOLERANCE <- 0.005
TAM_CONTROL <- list(conv = 1e-7, convD = 1e-8, convM = 1e-8, Msteps = 10, maxiter = 4000, progress = FALSE)
TAM_NODES <- seq(-10, 10, length.out = 161)
MIRT_NODES <- seq(-8, 8, length.out = 121)
FREE_ITEMS <- c("S2WantShout", "S2DoCurse", "S2DoScold", "S3DoCurse")

read_dataset <- function(name) read.csv(sprintf("bayesirt/datasets/%s.csv.gz", name))
persons <- read_dataset("verbal_aggression")
items <- read_dataset("verbal_aggression_items")
scores <- as.matrix(persons[items$item])
binary_scores <- (scores > 0) + 0
long <- transform(merge(persons[c("person", "anger", "male")], items, by = NULL), item = factor(item, items$item), y = c(binary_scores))
long$dif <- with(long, as.numeric(male == 0 & mode == "do" & btype != "shout"))
# Items 13 to 24 are the "do" versions of items 1 to 12.
long$dependence <- c(0 * binary_scores[, 1:12], binary_scores[, 1:12])

format_tool <- function(package) sprintf("%s %s, R %s", package, packageVersion(package), getRversion())
format_estimates <- function(estimates, errors) Map(function(estimate, se) list(estimate = estimate, se = se), estimates, errors)
double_nodes <- function(nodes) seq(min(nodes), max(nodes), length.out = 2 * length(nodes) - 1)

# `probabilities` has a row per (item, score), with the item varying fastest, and a column per node.
integrate_ability <- function(responses, probabilities, nodes, mean, sd) {
  score_values <- seq_len(nrow(probabilities) / ncol(responses)) - 1
  indicators <- do.call(cbind, lapply(score_values, function(score) !is.na(responses) & responses == score))
  deviations <- outer(-rep_len(mean, nrow(responses)), nodes, "+")
  joint <- exp(indicators %*% log(pmax(probabilities, 1e-300))) * dnorm(deviations, 0, sd) * diff(nodes[1:2])
  list(loglik = sum(log(rowSums(joint))), posterior = joint / rowSums(joint), indicators = indicators, deviations = deviations)
}

# Recomputing from the stated equations checks both the parameterisation and the quadrature.
verify_loglik <- function(loglik, compute_loglik, nodes) {
  recomputed <- compute_loglik(double_nodes(nodes))
  if (abs(recomputed - loglik) > QUADRATURE_TOLERANCE) stop("loglik ", loglik, " differs from the recomputed ", recomputed)
  list(
    quadrature = sprintf("%d equally spaced nodes on [%g, %g]; loglik_recomputed halves the spacing", length(nodes), min(nodes), max(nodes)),
    loglik = loglik, loglik_recomputed = recomputed
  )
}

# ---- TAM: models with slope 1 ----

# TAM's standard errors ignore the covariances of the estimates, so these come from the observed information.
summarise_tam <- function(fit, predictors = matrix(0, nrow(fit$resp), 0)) {
  stopifnot(fit$iter < TAM_CONTROL$maxiter)
  responses <- replace(as.matrix(fit$resp), fit$resp.ind == 0, NA)
  design <- matrix(fit$A, ncol = dim(fit$A)[3])
  item_index <- rep(seq_len(ncol(responses)), dim(fit$A)[2])
  row_scores <- rep(seq_len(dim(fit$A)[2]) - 1, each = ncol(responses))
  estimates <- c(setNames(fit$xsi$xsi, dimnames(fit$A)[[3]]), setNames(fit$beta[-1], colnames(predictors)), sd = sqrt(fit$variance[1]))
  evaluate_model <- function(values, nodes = TAM_NODES) {
    weights <- exp(outer(row_scores, nodes) + c(design %*% values[seq_len(ncol(design))]))
    probabilities <- weights / rowsum(weights, item_index)[item_index, ]
    sd <- values[["sd"]]
    result <- integrate_ability(responses, probabilities, nodes, predictors %*% values[colnames(predictors)], sd)
    counts <- crossprod(result$indicators, result$posterior)
    list(loglik = result$loglik, gradient = c(
      crossprod(design, rowSums(counts - rowsum(counts, item_index)[item_index, ] * probabilities)),
      crossprod(predictors, rowSums(result$posterior * result$deviations)) / sd^2,
      sum(result$posterior * (result$deviations^2 / sd^3 - 1 / sd))
    ))
  }
  gradient <- evaluate_model(estimates)$gradient
  covariance <- solve(-optimHess(estimates, function(values) evaluate_model(values)$loglik,
                                 function(values) evaluate_model(values)$gradient, control = list(ndeps = rep(1e-5, length(estimates)))))
  c(
    list(tool = format_tool("TAM"), standard_errors = "observed information at TAM's estimates", n_persons = nrow(responses)),
    list(convergence = list(control = TAM_CONTROL, iterations = fit$iter, newton_decrement = sum(gradient * covariance %*% gradient) / 2)),
    verify_loglik(-fit$deviance / 2, function(nodes) evaluate_model(estimates, nodes)$loglik, TAM_NODES),
    list(n_parameters = length(estimates), parameters = format_estimates(estimates, sqrt(diag(covariance))))
  )
}

# `step_designs[[k]]` maps the parameters to each item's step k, in log[P(k) / P(k - 1)] = theta - step_k.
fit_tam <- function(responses, step_designs, predictors = matrix(0, nrow(responses), 0)) {
  cumulative <- Reduce(`+`, step_designs, 0 * step_designs[[1]], accumulate = TRUE)
  colnames(responses) <- paste0("i", seq_len(ncol(responses)))
  design <- -aperm(simplify2array(cumulative), c(1, 3, 2))
  dimnames(design) <- list(colnames(responses), NULL, colnames(step_designs[[1]]))
  fit <- tam.mml(responses, A = design, Y = if (ncol(predictors)) predictors, xsi.inits = cbind(seq_len(dim(design)[3]), 0),
                 control = c(TAM_CONTROL, list(nodes = TAM_NODES)), verbose = FALSE)
  summarise_tam(fit, predictors)
}

# An item with several design rows, as under DIF, becomes a column of responses for each.
fit_binary_tam <- function(difficulty_formula, predictor_names = character()) {
  design <- model.matrix(difficulty_formula, long)
  keys <- paste(long$item, apply(design, 1, paste, collapse = " "))
  responses <- matrix(NA, nrow(persons), length(unique(keys)))
  responses[cbind(match(long$person, persons$person), match(keys, unique(keys)))] <- long$y
  c(
    list(call = sprintf("tam.mml(binary_scores, A = design of %s, Y = [%s], control = TIGHT)", deparse1(difficulty_formula), toString(predictor_names)),
         parameterisation = "logit P(score > 0) = theta - design %*% parameters; theta ~ N(Y %*% parameters, sd^2); baselines are curse, other and do"),
    fit_tam(responses, list(design[!duplicated(keys), ]), as.matrix(persons[predictor_names]))
  )
}

fit_rating_scale <- function() {
  item_design <- `colnames<-`(diag(nrow(items)), items$item)
  c(
    list(call = "tam.mml(scores, A = design of item + step, control = TIGHT)",
         parameterisation = "log[P(k)/P(k - 1)] = theta - difficulty_i - threshold_k; threshold2 = -threshold1; theta ~ N(0, sd^2)"),
    fit_tam(scores, list(cbind(item_design, threshold1 = 1), cbind(item_design, threshold1 = -1)))
  )
}

fit_partial_credit <- function() {
  design <- `colnames<-`(diag(2 * nrow(items)), paste0(items$item, rep(c(".step1", ".step2"), each = nrow(items))))
  c(
    list(call = "tam.mml(scores, A = design of item:step, control = TIGHT)",
         parameterisation = "log[P(k)/P(k - 1)] = theta - step_ik; theta ~ N(0, sd^2)"),
    fit_tam(scores, list(head(design, nrow(items)), tail(design, nrow(items))))
  )
}

fit_facets <- function() {
  wide <- reshape(read_dataset("ratings"), direction = "wide", idvar = c("person", "rater"), timevar = "criterion")
  names(wide) <- sub("score.", "", names(wide), fixed = TRUE)
  capture.output(fit <- tam.mml.mfr(wide[-(1:2)], facets = wide["rater"], pid = wide$person, formulaA = ~ item + rater + step,
                                    control = c(TAM_CONTROL, list(nodes = TAM_NODES)), verbose = FALSE))
  c(
    list(call = "tam.mml.mfr(criteria, facets = rater, pid = person, formulaA = ~ item + rater + step, control = TIGHT)",
         parameterisation = "log[P(k)/P(k - 1)] = theta - criterion_c - rater_r - step_k; raters and steps each sum to 0; theta ~ N(0, sd^2)"),
    summarise_tam(fit),
    list(effects = as.list(setNames(fit$xsi.facets$xsi, fit$xsi.facets$parameter)))
  )
}

# ---- mirt: models with item slopes or groups ----

normalise_logits <- function(logits) exp(logits) / rowSums(exp(logits))
compute_binary_probabilities <- function(values, theta) normalise_logits(cbind(0, values[["a1"]] * theta + values[["d"]]))

compute_grsm_probabilities <- function(values, theta) {
  location <- c(theta) - values[[2]]
  normalise_logits(values[[1]] * cbind(0, location - values[[3]], 2 * location))
}

compute_nominal_probabilities <- function(values, theta) {
  normalise_logits(cbind(0, values[["ak1"]] * theta + values[["d1"]], values[["ak2"]] * theta + values[["d2"]]))
}

compute_sequential_probabilities <- function(values, theta) {
  first <- plogis(values[["a1"]] * theta + values[["d1"]])
  second <- plogis(values[["a1"]] * theta + values[["d2"]])
  cbind(1 - first, first * (1 - second), first * second)
}

fit_mirt <- function(call, parameterisation, compute_probabilities) {
  control <- list(TOL = 1e-7, quadpts = length(MIRT_NODES), SE = TRUE, verbose = FALSE,
                  technical = list(theta_lim = range(MIRT_NODES), NCYCLES = 5000))
  fit <- eval(as.call(c(as.list(call), control)), parent.frame())
  stopifnot(extract.mirt(fit, "converged"))
  tables <- coef(fit, printSE = TRUE)
  groups <- as.character(persons$male)
  if (extract.mirt(fit, "ngroups") == 1) {
    tables <- list(all = tables)
    groups[] <- "all"
  }
  responses <- extract.mirt(fit, "data")
  compute_loglik <- function(nodes) sum(sapply(names(tables), function(group) {
    curves <- sapply(tables[[group]][items$item], function(table) compute_probabilities(table["par", ], nodes), simplify = "array")
    moments <- tables[[group]]$GroupPars["par", ]
    integrate_ability(responses[groups == group, ], matrix(aperm(curves), ncol = length(nodes)), nodes, moments[1], sqrt(moments[2]))$loglik
  }))
  # Parameters without a standard error are fixed, and are omitted.
  format_table <- function(table) format_estimates(table["par", ], table["SE", ])[!is.na(table["SE", ])]
  c(
    list(call = deparse1(call), parameterisation = parameterisation, tool = format_tool("mirt"),
         standard_errors = "observed information (Oakes)", n_persons = nrow(responses),
         convergence = list(control = control, iterations = extract.mirt(fit, "iterations"), is_maximum = extract.mirt(fit, "secondordertest"))),
    verify_loglik(extract.mirt(fit, "logLik"), compute_loglik, MIRT_NODES),
    list(n_parameters = extract.mirt(fit, "nest"), groups = lapply(tables, function(group) lapply(group, format_table)))
  )
}

# mirt's "grsm" and "grsmIRT" are graded (cumulative-logit) models, so a custom item type is needed.
fit_grsm <- function() {
  # mirt's numerical derivatives take minutes. `item@dat` holds the expected counts by node and score.
  compute_gradient <- function(values, item, theta) {
    residuals <- item@dat - rowSums(item@dat) * compute_grsm_probabilities(values, theta)
    score_residuals <- c(residuals %*% 0:2)
    c(sum(score_residuals * (c(theta) - values[[2]])) - values[[3]] * sum(residuals[, 2]),
      -values[[1]] * sum(score_residuals), -values[[1]] * sum(residuals[, 2]))
  }
  item_type <- createItem(
    "slope_rsm", c(slope = 1, difficulty = 0, threshold1 = 0), rep(TRUE, 3),
    P = function(par, Theta, ncat) compute_grsm_probabilities(par, Theta),
    gr = function(x, Theta) compute_gradient(x@par, x, Theta),
    hss = function(x, Theta) optimHess(x@par, function(values) NA, function(values) compute_gradient(values, x, Theta))
  )
  fit_mirt(
    quote(mirt(scores, 1, "slope_rsm", customItems = list(slope_rsm = item_type), constrain = list(3 * seq_len(ncol(scores))))),
    "log[P(k)/P(k - 1)] = slope_i*(theta - difficulty_i - threshold_k); threshold2 = -threshold1; theta ~ N(0, 1)",
    compute_grsm_probabilities
  )
}

fit_nominal <- function() {
  start_values <- mirt(scores, 1, "nominal", pars = "values")
  start_values[start_values$name == "a1", c("value", "est")] <- list(1, FALSE)
  start_values$est[start_values$name == "ak2"] <- TRUE
  fit_mirt(quote(mirt(scores, 1, "nominal", pars = start_values)),
           "log[P(k)/P(0)] = ak_k*theta + d_k (start_values fixes a1 = 1 and frees ak2); theta ~ N(0, 1)", compute_nominal_probabilities)
}

fit_two_groups <- function(invariance, itemtype = "2PL") {
  fit_mirt(
    bquote(multipleGroup(binary_scores, 1, factor(persons$male), itemtype = .(itemtype), invariance = .(invariance))),
    "logit P(score > 0) = a1*theta + d; theta ~ N(MEAN_1, COV_11) by male; where omitted, MEAN_1 = 0, COV_11 = 1 and a1 = 1",
    compute_binary_probabilities
  )
}

# ---- lme4: the analyses of De Boeck et al. (2011) ----

fit_glmer <- function(formula) {
  control <- glmerControl("bobyqa", optCtrl = list(maxfun = 1e5), tolPwrss = 1e-10)
  fit <- glmer(formula, long, binomial, control)
  variances <- as.data.frame(VarCorr(fit))
  list(
    call = sprintf("glmer(%s, long, binomial)", deparse1(formula)),
    parameterisation = "logit P(score > 0) = predictor, so coefficients are easiness effects; baselines are curse, other and do",
    tool = format_tool("lme4"), quadrature = "Laplace approximation for every random effect, including persons",
    convergence = list(code = fit@optinfo$conv$opt, messages = I(as.character(fit@optinfo$conv$lme4$messages))),
    n_persons = nrow(persons), loglik = c(logLik(fit)), n_parameters = attr(logLik(fit), "df"),
    parameters = format_estimates(fixef(fit), sqrt(diag(as.matrix(vcov(fit))))),
    random_effects = with(variances, data.frame(factor = sub("\\.[0-9]+$", "", grp), term = var1, correlated_term = var2, sd_or_correlation = sdcor))
  )
}

MODELS <- alist(
  verbal_rasch = fit_binary_tam(~ 0 + item),
  verbal_lltm = fit_binary_tam(~ btype + situ + mode),
  verbal_lltm_dif = fit_binary_tam(~ btype + situ + mode + I((mode == "want") * male), "male"),
  verbal_regression = fit_binary_tam(~ 0 + item, c("anger", "male")),
  verbal_dif = fit_binary_tam(~ 0 + item + dif, "male"),
  verbal_dependence = fit_binary_tam(~ 0 + item + dependence),
  verbal_rsm = fit_rating_scale(),
  verbal_pcm = fit_partial_credit(),
  ratings_facets = fit_facets(),
  verbal_grsm = fit_grsm(),
  verbal_nominal = fit_nominal(),
  verbal_sequential = fit_mirt(quote(mirt(scores, 1, "sequential")),
                               "logit P(score >= k | score >= k - 1) = a1*theta + d_k; theta ~ N(0, 1)", compute_sequential_probabilities),
  verbal_rasch_groups = fit_two_groups(c("slopes", "intercepts", "free_means", "free_var"), "Rasch"),
  verbal_2pl_configural = fit_two_groups(""),
  verbal_2pl_metric = fit_two_groups(c("slopes", "free_var")),
  verbal_2pl_scalar = fit_two_groups(c("slopes", "intercepts", "free_means", "free_var")),
  verbal_2pl_partial = c(fit_two_groups(c(setdiff(items$item, FREE_ITEMS), "free_means", "free_var")), list(free_items = FREE_ITEMS)),
  verbal_glmer_lltm = fit_glmer(y ~ btype + situ + mode + (1 | person)),
  verbal_glmer_lltm_residuals = fit_glmer(y ~ btype + situ + mode + (1 | person) + (1 | item)),
  verbal_glmer_random_items = fit_glmer(y ~ 1 + (1 | person) + (1 | item)),
  verbal_glmer_item_variance = fit_glmer(y ~ btype + situ + mode + (1 | person) + (0 + dummy(mode, "do") | item) + (0 + dummy(mode, "want") | item)),
  verbal_glmer_rasch = fit_glmer(y ~ 0 + item + (1 | person)),
  verbal_glmer_regression = fit_glmer(y ~ 0 + item + I((anger - 20) / 5) + male + (1 | person)),
  verbal_glmer_dif = fit_glmer(y ~ 0 + item + dif + male + (1 | person)),
  verbal_glmer_multilevel = fit_glmer(y ~ 0 + item + (1 | person) + (1 | male))
)

if (sys.nframe() == 0) {
  for (name in grep(c(commandArgs(TRUE), "")[1], names(MODELS), value = TRUE)) {
    result <- c(list(data = if (startsWith(name, "verbal")) "verbal_aggression" else "ratings"), eval(MODELS[[name]]))
    jsonlite::write_json(result, sprintf("tests/reference/%s.json", name), auto_unbox = TRUE, digits = I(10), pretty = 1)
    cat(name, format(result$loglik, nsmall = 4), result$n_parameters, "\n")
  }
}
