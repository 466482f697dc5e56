"""Small cases that other solvers get wrong."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference
from tests.reference import assert_certified

LOOP = np.ones((1, 1, 1))
SOLVERS = [
    jm.Auto(),
    jm.ValueIteration(),
    jm.QIteration(),
    jm.GaussSeidel(),
    jm.PrioritizedSweeping(),
    jm.PolicyIteration(),
    jm.ModifiedPolicyIteration(),
]


def name(solver):
    return type(solver).__name__


@pytest.mark.slow
def test_policy_iteration_ends_at_ties(dtype, rng):
    chain, rewards = models.full_rows(rng, 7, 1)
    order = rng.permutation(7)
    P, R = np.zeros((15, 2, 15)), np.zeros((15, 2))
    P[1:8, :, 1:8], R[1:8] = chain, rewards
    P[8:, :, 8:], R[8:] = chain[order][..., order], rewards[order]
    P[0, 0, 1 + order[0]] = P[0, 1, 8] = 1
    solution = jm.solve(jm.MDP(P, R, 0.99), jm.PolicyIteration())
    assert_certified(solution, reference.optimal_values(P, R, 0.99))
    assert solution.steps <= 5


def test_span_stop_keeps_the_level():
    mdp = jm.MDP(np.full((2, 1, 2), 0.5), [[0], [1]], 0.99)
    assert_allclose(jm.solve(mdp, jm.ValueIteration()).values, [49.5, 50.5], rtol=1e-9)


@pytest.mark.parametrize(("reward", "discount", "value"), [(1, 0.9, 10), (0, 0.9, 0), (3, 0.0, 3)])
def test_zero_span(dtype, rng, reward, discount, value):
    P, _ = models.full_rows(rng, 3, 2)
    solution = jm.solve(jm.MDP(P, np.full((3, 2), reward), discount))
    assert_allclose(solution.values, value, rtol=4 * np.finfo(dtype).eps)


def test_discount_zero_gives_the_best_reward(dtype, rng):
    P, R = models.full_rows(rng, 3, 2)
    solution = jm.solve(jm.MDP(P, R, 0))
    assert_certified(solution, R.max(-1))
    assert_array_equal(solution.policy, R.argmax(-1))


@pytest.mark.core
@pytest.mark.parametrize("solver", SOLVERS, ids=name)
@pytest.mark.parametrize(("discount", "value"), [(0.999, 1e3), (0.99999999, 1e8)])
def test_no_step_cap_or_float32_stall(dtype, solver, discount, value):
    solution = jm.solve(jm.MDP(LOOP, [[1]], discount), solver)
    assert_certified(solution, 1 / (1 - np.array([discount], reference.WIDE)))
    assert_allclose(solution.values, value, rtol=1e-6)


def test_unavailable_action():
    solution = jm.solve(jm.MDP([[[1], [0]]], [[-1, 0]], 0.9, mask=[[True, False]]))
    assert_allclose(solution.values, [-10])
    assert_array_equal(solution.policy, [0])


@pytest.mark.parametrize("policy", [None, np.array([[1.0, 0.0]])], ids=["solve", "evaluate"])
def test_minus_infinity_leaves_no_nan(policy):
    def value(P, R, discount):
        mdp = jm.MDP(P, R, discount)
        return (jm.solve(mdp) if policy is None else jm.evaluate(mdp, policy)).values[0]

    found, grads = jax.value_and_grad(value, (0, 1, 2))(
        np.ones((1, 2, 1)), np.array([[1, -np.inf]]), 0.9
    )
    assert_allclose(found, 10)
    expected = np.array([[[90.0], [0]]]), np.array([[10.0, 0]]), 100.0
    chex.assert_trees_all_close(grads, expected, rtol=1e-7)


def test_direction():
    mrp = jm.MRP(np.roll(np.eye(3), 1, 1), [1, 0, 0], 0.5)
    assert_allclose(jm.evaluate(mrp).values, np.array([8, 2, 4]) / 7, rtol=1e-9)


@pytest.mark.slow_except("gpu")
def test_batch_states_and_actions_of_equal_size(rng, mapping):
    P, R = models.full_rows(rng, 3, 3, (3,))
    discounts = np.array([0.5, 0.9, 0.99])
    one_by_one = [reference.optimal_values(*args) for args in zip(P, R, discounts, strict=True)]
    assert_certified(jm.solve(jm.MDP(P, R, discounts), jm.PolicyIteration()), np.stack(one_by_one))


@pytest.mark.parametrize("convert", [lambda x: x, np.array, jax.numpy.array])
def test_lists_and_integers(dtype, convert):
    solution = jm.solve(jm.MDP(convert([[[1]]]), convert([[2]]), 0.5))
    assert solution.values.dtype == dtype
    assert_allclose(solution.values, [4])


def test_terminal_state_pays_nothing():
    mdp = jm.MDP([[[0, 1]], [[0, 1]]], [[1], [5]], 0.9, terminal=[False, True])
    assert_allclose(jm.solve(mdp).values, [1, 0], rtol=1e-9)


@pytest.mark.slow_except("jacfwd")
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_derivatives_of_one_state(jacobian):
    def value(P, R, discount):
        return jm.solve(jm.MDP(P, R, discount)).values[0]

    args = LOOP, np.ones((1, 1)), 0.9
    assert_allclose([d.item() for d in jacobian(value, (0, 1, 2))(*args)], [90, 10, 100])
    assert_allclose(jacobian(jacobian(value, 2), 2)(*args), 2000)
