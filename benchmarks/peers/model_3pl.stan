#include responses.stan
parameters {
  vector[n_persons] ability;
  vector<lower=0>[n_items] slope;
  vector[n_items] intercept;
  vector<lower=0, upper=1>[n_items] guessing;
}
model {
  vector[n_items] span = 1 - guessing;
  ability ~ std_normal();
  slope ~ lognormal(0, 0.7);
  intercept ~ normal(0, 3);
  guessing ~ beta(2, 10);
  right ~ bernoulli(guessing[item] + span[item] .* inv_logit(fma(slope[item], ability[person], intercept[item])));
}
