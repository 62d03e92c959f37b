data {
  int<lower=1> n, n_persons, n_items, n_schools;
  array[n] int<lower=1> person, item;
  array[n] int<lower=0, upper=1> right;
  array[n_persons] int<lower=1> school;
}
