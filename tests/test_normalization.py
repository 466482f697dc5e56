"""Rows within 1e-5 of 1 give the results of their normalized model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from jaxmdp.models.policy import as_policy
from jaxmdp.models.processes import unwrap
from tests import models, reference, sparse_models
from tests.reference import assert_certified
from tests.test_derivatives import assert_trees_close, evaluated, textbook
from tests.test_storages import as_function, as_scipy, uneven

THIRDS = np.full((3, 1, 3), 0.333333)


def perturb_row_sums(rng, probs):
    return probs * (1 + rng.uniform(-9e-6, 9e-6, (*probs.shape[:-1], 1)))


def normalize(probs):
    probs = probs.astype(reference.WIDE)
    return probs / probs.sum(-1, keepdims=True)


@pytest.mark.slow
def test_truncated_thirds(float32):
    P = np.stack([THIRDS, np.full_like(THIRDS, 0.333336), np.full_like(THIRDS, 0.3333333333)])
    mdp = jm.MDP(P, np.ones((3, 1)), [[0.9999], [0.9999999], [1]])
    solution = jm.solve(mdp, strict=False)
    assert_allclose(solution.values[:2, :, 0], [[1e4] * 3, [1e7] * 3], rtol=1e-6)
    assert solution.converged[:2].all()
    assert (solution.status[2] == jm.Status.UNBOUNDED).all()


@pytest.mark.slow
def test_traced_rows_of_transitions_and_policy(float32, rng):
    P, R = models.full_rows(rng, 3, 2)
    probs = P, rng.dirichlet(np.ones(2), 3)
    P, policy = (perturb_row_sums(rng, x).astype(np.float32) for x in probs)
    solution = jax.jit(lambda P, policy: jm.evaluate(jm.MDP(P, R, 0.999999), policy))(P, policy)
    exact = reference.policy_values(normalize(P), R, 0.999999, normalize(policy))
    assert_certified(solution, exact)


@pytest.mark.slow
def test_derivatives_are_those_of_the_normalized_entries(rng):
    P, R = models.full_rows(rng, 3, 2)
    policy = rng.dirichlet(np.ones(2), 3)
    arguments = perturb_row_sums(rng, P), R, 0.9999, perturb_row_sums(rng, policy)
    expected = jax.jit(jax.jacfwd(textbook, (0, 3)))(P, R, 0.9999, policy)
    assert_trees_close(jax.jit(jax.jacfwd(evaluated, (0, 3)))(*arguments), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("never_stored")
@pytest.mark.parametrize("build", [as_function, as_scipy])
def test_every_storage_applies_the_row_scale(rng, build):
    lists = uneven(rng) if build is as_scipy else sparse_models.garnet(rng, 41, 3, 4)
    (P, R), values = lists.arrays(), rng.random(41)
    mdp = build(lists._replace(probs=perturb_row_sums(rng, lists.probs)), 0.9)
    assert_allclose(jm.q_values(mdp, values), R + 0.9 * P @ values, rtol=1e-11)

    @jax.jit
    def compute_row_sums(transitions, *policies):
        ones, (pattern, probs) = jax.numpy.ones(41), transitions.rows().whole()
        chains = [transitions.chain(policy, ones, float).apply(ones) for policy in policies]
        followed = [transitions.follow(policy).expect(ones) for policy in policies]
        return chains, followed, pattern.row_sums(probs)

    policies = rng.integers(3, size=41), rng.dirichlet(np.ones(3), 41)
    policies = [as_policy(x, 41, 3, np.dtype(float)) for x in policies]
    for row_sums in jax.tree.leaves(compute_row_sums(unwrap(mdp).transitions, *policies)):
        assert_allclose(row_sums, 1, rtol=1e-11)


def test_transition_rewards_are_averaged_over_normalized_rows():
    def average(rewards):
        return jm.MDP(THIRDS, discount=0.9, transition_rewards=rewards).rewards[0, 0]

    mean, gradient = jax.jit(jax.value_and_grad(average))(np.full((3, 1, 3), 6.0))
    assert_allclose([mean, gradient[0, 0, 0]], [6, 1 / 3], rtol=1e-12)


def test_only_models_that_need_it_have_a_row_scale():
    normalized, truncated = (jm.MDP(P, np.ones((3, 1)), 0.9) for P in (THIRDS / 0.999999, THIRDS))
    assert unwrap(normalized).transitions.row_scale is None
    assert unwrap(truncated).transitions.probs is truncated.transitions
    assert jax.tree.structure(normalized) == jax.tree.structure(truncated)
