#include responses.stan
parameters {
  vector[n_persons] pupil_score;
  vector[n_schools] school_score;
  vector[n_items] intercept;
  real grand;
  vector<lower=0>[3] sd;
}
model {
  vector[n_persons] ability = sd[1] * pupil_score + sd[2] * school_score[school];
  pupil_score ~ std_normal();
  school_score ~ std_normal();
  intercept ~ normal(grand, sd[3]);
  grand ~ normal(0, 3);
  sd ~ normal(0, 2);
  right ~ bernoulli_logit(ability[person] + intercept[item]);
}
