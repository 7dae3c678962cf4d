"""The giants, each with the first edit that `compilefarm explain` advises.

Each gives a function, its arguments, and what turns its result back into the giant's.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from giants import arm, branches, copula, decoder, integrator, ising, kinetics, leaves, recursion, stencil
from jax import lax
from jax.scipy.stats import norm


def same(result):
    return result


def scanned_arm(size):
    axes = np.random.default_rng(size).normal(size=(size, 3, 3)).astype(np.float32)

    def joint(frame, given):
        angle, generator = given
        frame = frame @ (jnp.eye(3) + jnp.sin(angle) * generator + (1 - jnp.cos(angle)) * generator @ generator)
        return frame, frame @ jnp.ones(3)

    def tip(angles):
        return lax.scan(joint, jnp.eye(3), (angles, (axes - axes.transpose(0, 2, 1)) / 4))[1].sum(0)

    return jax.jacfwd(tip), arm.job(size)[1], same


def branches_in_a_row(size):
    def refine(carried, flag):
        x, goes_on = carried[0], carried[1] & flag
        return (jnp.where(goes_on, x + jnp.sin(x) / 8, x), goes_on), None

    return jax.grad(lambda x, flags: lax.scan(refine, (x, True), flags)[0][0].sum()), branches.job(size)[1], same


def mapped_copula(size):
    def evaluate(theta, observed, controls):
        (rate, spread, rho), observed = theta.reshape(size, 3).T, jnp.array(observed)
        mean, rho = jnp.exp(-rate * controls["time"]), 0.3 * rho
        score = norm.ppf(norm.cdf(observed, mean, spread))
        link = rho * score * jnp.pad(score[:-1], (1, 0)) / (1 - rho**2) - 0.5 * jnp.log1p(-(rho**2))
        return jnp.sum(norm.logpdf(observed, mean, spread) + link)

    return jax.hessian(evaluate), copula.job(size)[1], same


def scanned_decoder(size):
    def block(x, layer):
        mixed = (decoder.normalise(x, layer["first"]) @ layer["qkv"]).reshape(2, decoder.LENGTH, 3 * decoder.HEADS, -1)
        x = x + jax.nn.dot_product_attention(*jnp.split(mixed, 3, 2), is_causal=True).reshape(x.shape) @ layer["out"]
        return x + jax.nn.gelu(decoder.normalise(x, layer["second"]) @ layer["up"]) @ layer["down"], None

    def unstacked(result):
        return result[0], [{name: value[at] for name, value in result[1].items()} for at in range(size)]

    layers, x = decoder.job(size)[1]
    stacked = jax.tree.map(lambda *each: np.stack(each), *layers)
    return jax.value_and_grad(lambda layers, x: jnp.mean(lax.scan(block, x, layers)[0] ** 2)), (stacked, x), unstacked


def rolled_integrator(size):
    def slope(u, knobs):
        left, right = jnp.roll(u, 1), jnp.roll(u, -1)
        return knobs[0] * (left - 2 * u + right) - knobs[1] * u * (right - left) + knobs[2] * jnp.tanh(u)

    def misfit(knobs, u):
        return jnp.mean(lax.fori_loop(0, size, lambda _, u: u + 0.1 * slope(u + 0.05 * slope(u, knobs), knobs), u) ** 2)

    return jax.value_and_grad(misfit), integrator.job(size)[1], same


def rolled_ising(size, sites=10):
    groups = [(i,) for i in range(sites)] + list(itertools.combinations(range(sites), 2))
    couplings = np.random.default_rng(0).normal(size=len(groups)).astype(np.float32) / 4

    def energy(spins):
        return jnp.sum(couplings * jnp.array([ising.product_of(group, spins) for group in groups]))

    def sample(spins, thresholds):
        def move(step, spins):
            proposal = spins.at[step % sites].multiply(-1)
            return jnp.where(thresholds[step] < jnp.exp(energy(spins) - energy(proposal)), proposal, spins)

        return lax.fori_loop(0, size, move, spins)

    return sample, ising.job(size)[1], same


def grouped_kinetics(size, species=30):
    rng = np.random.default_rng(0)
    takes, gives = np.zeros((2, size, species), np.float32)
    inhibitors, kinds = np.zeros((2, size), int)
    for at in range(size):
        takes[at, rng.choice(species, rng.integers(1, 4), replace=False)] = 1
        gives[at, outputs := rng.choice(species, 2, replace=False)] = 1
        inhibitors[at], kinds[at] = outputs[0], rng.integers(3)

    def change(amounts, constants):
        rate, saturation = constants.reshape(size, 2).T
        factors = jnp.where(kinds[:, None] > 0, amounts / (saturation[:, None] + amounts), amounts)
        rate = rate * jnp.exp(jnp.sum(takes * jnp.log(factors), 1))
        return jnp.where(kinds == 2, rate / (1 + (amounts[inhibitors] / saturation) ** 2), rate) @ (gives - takes)

    return jax.jacrev(change), kinetics.job(size)[1], same


def stacked_leaves(size):
    clip, lamb = optax.clip_by_global_norm(1.0), optax.lamb(1e-3, weight_decay=0.01)
    params, _, grads = leaves.job(size)[1]

    def stacked(tree):
        return np.stack([np.pad(leaf.ravel(), (0, 40 * 28 - leaf.size)) for leaf in tree.values()])

    def step(params, state, grads):
        updates, state = jax.vmap(lamb.update)(clip.update(grads, ())[0], state, params)
        return optax.apply_updates(params, updates), state

    def unstacked(result):
        adam = result[1][0]
        new, *moments = (
            [row[: leaf.size].reshape(leaf.shape) for row, leaf in zip(np.array(each), params.values(), strict=True)]
            for each in (result[0], adam.mu, adam.nu)
        )
        return new, adam.count[0], moments

    return step, (stacked(params), jax.vmap(lamb.init)(stacked(params)), stacked(grads)), unstacked


def recursion_passed_on(size):
    def top(x):
        before, last = jnp.ones_like(x), x
        for degree in range(2, size + 1):
            before, last = last, ((2 * degree - 1) * x * last - (degree - 1) * before) / degree
        return last

    return top, recursion.job(size)[1], same


def rolled_stencil(size):
    step = stencil.job(1)[0]
    return lambda field: lax.fori_loop(0, size, lambda _, field: step(field), field), stencil.job(size)[1], same


MENDED = {
    "arm": scanned_arm,
    "branches": branches_in_a_row,
    "copula": mapped_copula,
    "decoder": scanned_decoder,
    "integrator": rolled_integrator,
    "ising": rolled_ising,
    "kinetics": grouped_kinetics,
    "leaves": stacked_leaves,
    "recursion": recursion_passed_on,
    "stencil": rolled_stencil,
}
