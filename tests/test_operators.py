import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference

P = np.array([[[0.5, 0.5], [0, 1]], [[1, 0], [0, 1]]])
R = np.array([[5.0, 10], [-1, 2]])
V = np.array([20.0, 4])
Q = np.array([[11.0, 12], [9, 4]])
MIXED = np.array([[0.25, 0.75], [1, 0]])


def test_values_worked_by_hand():
    mdp = jm.MDP(P, R, 0.5)
    assert_allclose(jm.q_values(mdp, V), Q)
    assert_array_equal(jm.greedy(mdp, V), [1, 0])
    assert_allclose(jm.bellman_optimality(mdp, V), [12, 9])
    assert_allclose(jm.bellman_expectation(mdp, [0, 1], V), [11, 4])
    assert_allclose(jm.bellman_expectation(mdp, MIXED, V), [11.75, 9])
    assert_allclose(jm.bellman_optimality_q(mdp, Q), [[10.25, 14.5], [5, 6.5]])
    assert_allclose(jm.bellman_expectation_q(mdp, [0, 1], Q), [[8.75, 12], [4.5, 4]])


def test_costs_masks_and_terminal_states():
    mdp = jm.MDP(P, R, 0.5, mask=[[True, False], [True, True]], minimize=True)
    assert_allclose(jm.q_values(mdp, V), [[11, np.inf], [9, 4]])
    assert_array_equal(jm.greedy(mdp, V), [0, 1])
    assert_allclose(jm.bellman_optimality_q(mdp, [[2, -99], [8, 6]]), [[7, np.inf], [0, 5]])
    assert_allclose(jm.q_values(jm.MDP(P, R, 0.5, terminal=[0, 1]), V), [[10, 10], [0, 0]])


def test_greedy_takes_the_first_of_a_tie():
    assert_array_equal(jm.greedy(jm.MDP(P, np.zeros((2, 2)), 0.5), [0, 0]), [0, 0])


def test_gradient_at_a_tie_is_that_of_the_greedy_action():
    grad = jax.grad(lambda R: jm.bellman_optimality(jm.MDP(P, R, 0.5), [0, 0]).sum())(R * 0)
    assert_array_equal(grad, [[1, 0], [1, 0]])


def test_induced_process():
    mrp = jm.induced_mrp(jm.MDP(P, R, 0.5), MIXED)
    assert_allclose(mrp.transitions, [[0.125, 0.875], [1, 0]])
    assert_allclose(mrp.rewards, [8.75, -1])


@pytest.mark.slow
@pytest.mark.parametrize("stochastic", [False, True])
def test_induced_process_has_the_values_of_its_policy(dtype, rng, stochastic):
    P, R = models.assorted(rng)
    terminal = np.arange(16) == 3
    policy = rng.dirichlet(np.ones(4), 16) if stochastic else rng.integers(4, size=16)
    mrp = jm.induced_mrp(jm.MDP(P, R, 0.9999), policy)
    reference.assert_certified(jm.evaluate(mrp), reference.policy_values(P, R, 0.9999, policy))
    mrp = jm.induced_mrp(jm.MDP(P, R, 0.9, terminal=terminal, minimize=True), policy)
    exact = reference.policy_values(P, R, 0.9, policy, terminal)
    reference.assert_certified(jm.evaluate(mrp), exact)


def test_batch_axes_broadcast(rng):
    P, R = models.full_rows(rng, 3, 3, (3,))
    v, discount = rng.normal(size=(2, 1, 3)), np.array([0.1, 0.5, 0.9])
    expected = R + discount[:, None, None] * np.einsum("bsat,kt->kbsa", P, v[:, 0])
    assert_allclose(jm.q_values(jm.MDP(P, R, discount), v), expected)


@pytest.mark.parametrize(
    ("operator", "shape", "has_policy"),
    [
        (jm.bellman_optimality, (16,), False),
        (jm.bellman_expectation, (16,), True),
        (jm.bellman_optimality_q, (16, 4), False),
        (jm.bellman_expectation_q, (16, 4), True),
    ],
)
@given(seed=st.integers(0, 2**32), discount=st.floats(0, 0.9999))
def test_contraction_and_monotonicity(operator, shape, has_policy, seed, discount):
    rng = np.random.default_rng(seed)
    args = jm.MDP(*models.assorted(rng), discount), rng.dirichlet(np.ones(4), 16)
    x, y = rng.normal(size=(2, *shape))
    Tx, Ty, T_max = (np.array(operator(*args[: 1 + has_policy], z)) for z in (x, y, np.fmax(x, y)))
    assert np.abs(Tx - Ty).max() <= discount * np.abs(x - y).max() + 1e-14
    assert np.all(T_max >= np.maximum(Tx, Ty) - 1e-14)
