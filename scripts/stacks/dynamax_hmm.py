"""A hidden Markov model and a Kalman smoother, in dynamax."""

import jax.random as jr
from dynamax.hidden_markov_model import GaussianHMM
from dynamax.linear_gaussian_ssm import LinearGaussianSSM

k1, k2, k3 = jr.split(jr.PRNGKey(0), 3)
hmm = GaussianHMM(3, 2)
true, _ = hmm.initialize(k1)
states, em = hmm.sample(true, k2, 300)
params, props = hmm.initialize(k3)
params, lls = hmm.fit_em(params, props, em, num_iters=15, verbose=False)
z = hmm.most_likely_states(params, em)
lg = LinearGaussianSSM(2, 2)
p, pr = lg.initialize(k1)
post = lg.smoother(p, em)
print(float(lls[-1]), int(z.sum()))
