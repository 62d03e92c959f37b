#include responses.stan
parameters {
  vector[n_persons] ability;
  vector<lower=0>[n_items] slope;
  vector[n_items] intercept;
}
model {
  ability ~ std_normal();
  slope ~ lognormal(0, 0.7);
  intercept ~ normal(0, 3);
  right ~ bernoulli_logit(fma(slope[item], ability[person], intercept[item]));
}
