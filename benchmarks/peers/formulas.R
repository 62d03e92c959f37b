# Formula models in brms and TAM. Run from the repository root, with CMDSTAN set for brms.
#   Rscript benchmarks/peers/formulas.R brms OUTPUT_DIRECTORY [MODEL ...]   writes verbal_brms_MODEL.json
#   Rscript benchmarks/peers/formulas.R facets CSV_PATH                     simulates the file if it is absent
# brms writes the Stan code and CmdStan runs it, as conda-forge's rstan does not compile models.
CHAIN_COUNT <- 2
WARMUP_COUNT <- 500
DRAW_COUNT <- 1000

read_verbal_aggression <- function() {
  wide <- read.csv("bayesirt/datasets/verbal_aggression.csv.gz")
  items <- read.csv("bayesirt/datasets/verbal_aggression_items.csv.gz")
  long <- merge(wide[c("person", "anger", "male")], items, by = NULL)
  score <- unlist(wide[items$item], use.names = FALSE)
  transform(long, item = factor(item, items$item), y = as.integer(score > 0), category = score + 1L, anger20 = anger - 20)
}

get_brms_models <- function() {
  sd_prior <- prior(normal(0, 3), class = "sd")
  coefficient_prior <- prior(normal(0, 5), class = "b")
  threshold_prior <- prior(normal(0, 5), class = "Intercept")
  binary <- function(formula, priors = sd_prior + coefficient_prior) list(formula = formula, family = bernoulli(), prior = priors)
  graded <- function(formula, priors) list(formula = formula, family = cumulative(), prior = priors + sd_prior + threshold_prior)
  explanatory_formula <- category ~ anger20 + male + btype + situ + mode + (1 | item) + (1 | person)
  list(
    hierarchical_1pl = binary(bf(y ~ 0 + Intercept + (1 | item) + (1 | person))),
    hierarchical_2pl = binary(
      bf(y ~ exp(logslope) * eta, eta ~ 1 + (1 | i | item) + (1 | person), logslope ~ 1 + (1 | i | item), nl = TRUE),
      prior(normal(0, 5), class = "b", nlpar = "eta") + prior(normal(0, 1), class = "b", nlpar = "logslope") +
        prior(constant(1), class = "sd", group = "person", nlpar = "eta") +
        prior(normal(0, 3), class = "sd", group = "item", nlpar = "eta") +
        prior(normal(0, 1), class = "sd", group = "item", nlpar = "logslope") + prior(lkj(1), class = "cor")
    ),
    covariates_1pl = binary(bf(y ~ 0 + Intercept + anger20 + male + btype + situ + mode + mode:male + (1 | item) + (1 | person))),
    hierarchical_graded = graded(bf(category ~ 1 + (1 | item) + (1 | person)), empty_prior()),
    explanatory_graded = graded(bf(explanatory_formula, center = FALSE), coefficient_prior),
    # For timing: brms centres the predictors by default, so the threshold prior applies at their means.
    explanatory_graded_centered = graded(bf(explanatory_formula), coefficient_prior)
  )
}

run_cmdstan <- function(model, data, path) {
  arguments <- list(model$formula, data = data, family = model$family, prior = model$prior)
  writeLines(do.call(stancode, arguments), paste0(path, ".stan"))
  format_value <- function(value) if (length(value) > 1 || is.matrix(value)) unname(value) else jsonlite::unbox(value[[1]])
  jsonlite::write_json(lapply(unclass(do.call(standata, arguments)), format_value), paste0(path, "_data.json"), digits = NA)
  time_command <- function(command, options) {
    system.time(stopifnot(system2(command, options, stdout = FALSE, stderr = paste0(path, ".log")) == 0))[["user.child"]]
  }
  list(
    compile_cpu_seconds = time_command("make", c("-s", "-C", Sys.getenv("CMDSTAN"), path)),
    sampling_cpu_seconds = time_command(path, c(
      sprintf("sample num_chains=%d num_warmup=%d num_samples=%d random seed=1", CHAIN_COUNT, WARMUP_COUNT, DRAW_COUNT),
      sprintf("data file=%s_data.json output file=%s.csv", path, path)
    ))
  )
}

# Maps the numbered columns of Stan's CSV files to names. Unmapped columns keep theirs.
get_parameter_names <- function(model, data) {
  fit <- do.call(brm, c(model, list(data = data, empty = TRUE)))
  format_suffix <- function(nlpar) ifelse(nzchar(nlpar), paste0("_", nlpar), "")
  stan_data <- standata(fit)
  coefficients <- lapply(grep("^X", names(stan_data), value = TRUE), function(name) {
    prefix <- sub("^X", "b", name)
    terms <- colnames(stan_data[[name]])
    setNames(sprintf("%s_%s", prefix, terms), sprintf("%s.%d", prefix, seq_along(terms)))
  })
  random_effects <- lapply(seq_len(nrow(fit$ranef)), function(row) with(as.list(fit$ranef[row, ]), {
    levels <- levels(factor(data[[group]]))
    setNames(
      c(sprintf("sd_%s%s", group, format_suffix(nlpar)), sprintf("cor_%s", group), sprintf("r_%s%s.%s", group, format_suffix(nlpar), levels)),
      c(sprintf("sd_%d.%d", id, cn), sprintf("cor_%d.1", id), sprintf("r_%d%s_%d.%d", id, format_suffix(nlpar), cn, seq_along(levels)))
    )
  }))
  unlist(c(coefficients, random_effects))
}

convert_to_draws <- function(chains, parameter_names) {
  posterior::bind_draws(lapply(chains, function(chain) {
    names(chain) <- ifelse(names(chain) %in% names(parameter_names), parameter_names[names(chain)], names(chain))
    posterior::as_draws_array(chain)
  }), along = "chain")
}

summarise_posterior <- function(draws, pattern) {
  selected <- posterior::subset_draws(draws, pattern, regex = TRUE)
  table <- as.data.frame(posterior::summarise_draws(selected, "mean", "sd", "mcse_mean", "mcse_sd", "ess_bulk", "rhat"))
  table <- table[table$sd > 0, ]
  lapply(split(table[-1], factor(table$variable, table$variable)), as.list)
}

write_brms_result <- function(model, data, path, timing) {
  chains <- lapply(sprintf("%s_%d.csv", path, seq_len(CHAIN_COUNT)), read.csv, comment.char = "#")
  draws <- convert_to_draws(chains, get_parameter_names(model, data))
  parameters <- summarise_posterior(draws, "^(b|sd|cor)_")
  priors <- as.data.frame(model$prior)[c("prior", "class", "group", "nlpar")]
  result <- list(
    data = "verbal_aggression",
    tool = sprintf("brms %s, CmdStan %s, R %s", packageVersion("brms"), get_cmdstan_version(path), getRversion()),
    call = I(vapply(c(model$formula$formula, model$formula$pforms), deparse1, "", USE.NAMES = FALSE)),
    family = model$family$family,
    parameterisation = paste(
      if (model$family$family == "bernoulli") "y = (score > 0); logit P(y = 1) = predictor;" else "logit P(score >= k) = predictor - b_Intercept.k;",
      "coefficients are easiness effects; baselines are curse, other and do; anger20 = anger - 20; SD priors are truncated at 0"
    ),
    priors = priors,
    stan_priors = I(trimws(grep("lprior +[+-]=|^ +- [0-9]+ \\*", readLines(paste0(path, ".stan")), value = TRUE))),
    centered_predictors = any(grepl("means_X", readLines(paste0(path, ".stan")))),
    sampling = c(timing, list(
      chains = CHAIN_COUNT, warmup = WARMUP_COUNT, draws = DRAW_COUNT,
      divergences = sum(sapply(chains, function(chain) sum(chain$divergent__))),
      min_ess_bulk = min(sapply(parameters, `[[`, "ess_bulk")), max_rhat = max(sapply(parameters, `[[`, "rhat"))
    )),
    parameters = parameters,
    item_effects = summarise_posterior(draws, "^r_item")
  )
  jsonlite::write_json(result, paste0(path, ".json"), auto_unbox = TRUE, digits = I(5), pretty = 1)
}

get_cmdstan_version <- function(path) {
  paste(sub(".*= ", "", grep("stan_version", readLines(paste0(path, "_1.csv"), 5), value = TRUE)), collapse = ".")
}

run_brms_models <- function(output_directory, model_names) {
  suppressMessages(library(brms))
  models <- get_brms_models()
  data <- read_verbal_aggression()
  for (name in if (length(model_names)) model_names else names(models)) {
    path <- file.path(normalizePath(output_directory), paste0("verbal_brms_", name))
    timing <- run_cmdstan(models[[name]], data, path)
    cat(name, jsonlite::toJSON(timing, auto_unbox = TRUE), "\n")
    write_brms_result(models[[name]], data, path, timing)
  }
}

# A rating scale model with 5 scores, in long form: essay, criterion, rater, score.
simulate_ratings <- function(essay_count = 2000, criterion_count = 4, rater_count = 20) {
  set.seed(1)
  pairs <- data.frame(essay = rep(seq_len(essay_count), each = 2), rater = c(replicate(essay_count, sample(rater_count, 2))))
  long <- merge(data.frame(criterion = seq_len(criterion_count)), pairs, by = NULL)
  location <- rnorm(essay_count, 0, 1.2)[long$essay] - seq(-0.6, 0.6, length.out = criterion_count)[long$criterion] -
    rnorm(rater_count, 0, 0.5)[long$rater]
  weights <- exp(outer(location, 0:4) - rep(cumsum(c(0, -1.8, -0.6, 0.6, 1.8)), each = nrow(long)))
  data.frame(essay = long$essay, criterion = paste0("c", long$criterion), rater = sprintf("r%02d", long$rater),
             score = apply(weights, 1, function(row) sample(0:4, 1, prob = row)))
}

time_tam_facets <- function(csv_path) {
  suppressMessages(library(TAM))
  if (!file.exists(csv_path)) write.csv(simulate_ratings(), csv_path, row.names = FALSE, quote = FALSE)
  wide <- reshape(read.csv(csv_path), direction = "wide", idvar = c("essay", "rater"), timevar = "criterion")
  # 21 nodes is TAM's default; the fit with 41 shows its quadrature error.
  for (node_count in c(21, 41)) {
    timing <- system.time(capture.output(fit <- tam.mml.mfr(
      wide[grep("^score", names(wide))], facets = wide["rater"], pid = wide$essay, formulaA = ~ item + rater + step,
      control = list(nodes = seq(-6, 6, length.out = node_count), progress = FALSE)
    )))
    cat(jsonlite::toJSON(list(
      tool = paste("TAM", packageVersion("TAM")), nodes = node_count, cpu_seconds = timing[["user.self"]],
      iterations = fit$iter, loglik = -fit$deviance / 2, n_parameters = fit$ic$np, sd = sqrt(fit$variance[1])
    ), auto_unbox = TRUE, digits = 4), "\n")
  }
}

if (sys.nframe() == 0) {
  arguments <- commandArgs(TRUE)
  switch(arguments[1],
    brms = run_brms_models(arguments[2], arguments[-(1:2)]),
    facets = time_tam_facets(arguments[2]),
    stop("The first argument must be 'brms' or 'facets'.")
  )
}
