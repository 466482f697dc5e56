"""A huge reward that a state cannot reach, or avoids, changes neither its value nor its action."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests import models, reference, sparse_models
from tests.test_known_answers import SOLVERS, name

RELATIVE_TOLERANCE = {"float64": 1e-9, "float32": 1e-5}


def add_trap(P, R, reward):
    """Add an absorbing last state that has this reward, and a last action that leads to it.

    If the reward is positive, the action's own cost outweighs it.
    """
    *batch, states, actions = R.shape
    new_P = np.zeros((*batch, states + 1, actions + 1, states + 1))
    new_P[..., :-1, :-1, :-1], new_P[..., -1, :, -1], new_P[..., :, -1, -1] = P, 1, 1
    new_R = np.pad(R, [(0, 0)] * len(batch) + [(0, 1), (0, 1)])
    new_R[..., :-1, -1], new_R[..., -1, :] = -1e5 * max(reward, 0) - 1e7, reward
    return new_P, new_R


def assert_accurate(values, expected):
    """The values are within the default tolerance of the model without a trap."""
    tolerance = RELATIVE_TOLERANCE[values.dtype.name] * np.abs(expected).max(-1)
    assert np.all(reference.distance(values, expected) <= tolerance)


@pytest.mark.slow_except("float32-cpu")
@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    exponent=st.integers(1, 30),
    sign=st.sampled_from([-1, 1]),
    discount=st.sampled_from([0.3, 0.9, 0.99, 0.9999]),
    has_terminal_states=st.booleans(),
)
def test_trap_changes_no_other_state(
    dtype, mapping, seed, exponent, sign, discount, has_terminal_states
):
    rng = np.random.default_rng(seed)
    P, R = models.assorted(rng)
    terminal = (rng.random((6, 17)) < 0.2) & (np.arange(17) < 16) & has_terminal_states
    reward = sign * 10.0 ** (exponent * (1 if dtype == np.float32 else 9))
    solution = jm.solve(jm.MDP(*add_trap(P, R, reward), discount, terminal=terminal))
    clean = P, R, discount
    expected = reference.optimal_values(*clean, terminal[:, :-1])
    assert_accurate(solution.values[:, :-1], expected)
    trap_error = reference.distance(
        solution.values[:, -1:], reward / (1 - reference.WIDE(discount))
    )
    assert np.all(trap_error <= solution.error_bound)
    policy = np.where(terminal, 0, solution.policy)[:, :-1]
    assert_accurate(
        reference.policy_values(*clean, policy, terminal[:, :-1]).astype(dtype), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_trap_with_every_solver(float32, solver):
    mdp = jm.MDP(np.eye(2)[:, None], [[1.0], [-1e6]], 0.99)
    assert_allclose(jm.solve(mdp, solver).values, [100, -1e8], rtol=1e-5)


@pytest.mark.slow
def test_trap_with_a_temperature_a_policy_and_a_horizon(dtype, mapping, rng):
    P, R = models.assorted(rng)
    mdp = jm.MDP(*add_trap(P, R, -1e25), 0.99)
    soft = jm.solve(mdp, temperature=0.5)
    assert_accurate(soft.values[:, :-1], reference.soft_values(P, R, 0.99, 0.5)[0])
    policy = rng.integers(4, size=17)
    expected = reference.policy_values(P, R, 0.99, policy[:-1])
    assert_accurate(jm.evaluate(mdp, policy).values[:, :-1], expected)
    expected = reference.backward_induction([(P, R)] * 40, 0.99, np.zeros(16))
    assert_accurate(jm.solve(mdp, horizon=40).values[:, 0, :-1], expected[0])


@pytest.mark.slow
def test_derivatives_beside_a_trap(float32):
    def compute_first_value(P, discount):
        return jm.solve(jm.MDP(P, [[1.0], [-1e6]], discount)).values[0]

    arguments = np.eye(2, dtype=np.float32)[:, None], 0.99
    for differentiate in jax.grad, jax.jacfwd:
        by_transition, by_discount = differentiate(compute_first_value, (0, 1))(*arguments)
        assert_allclose([by_transition[0, 0, 0], by_discount], [9900, 10000], rtol=1e-4)


@pytest.mark.slow
def test_forward_derivative_of_a_sparse_model_beside_a_trap(dtype, rng):
    lists = sparse_models.garnet(rng, 300, 2, 3)
    next_states = np.concatenate([lists.next_states, np.full((1, 2, 3), 300)])
    probs = np.concatenate([lists.probs, lists.probs[:1]])
    transitions = jm.Sparse(next_states, probs)
    R = np.concatenate([lists.rewards, [[-1e20, -1e20]]]).astype(dtype)
    values, change = jax.jvp(lambda R: jm.solve(jm.MDP(transitions, R, 0.99)).values, (R,), (R,))
    expected = reference.optimal_values(lists.dense(), R[:-1], 0.99)
    assert_accurate(values[:-1], expected)
    assert_accurate(change[:-1], expected)


@pytest.mark.slow
def test_growth_model_with_a_penalty_for_infeasible_choices(dtype, mapping):
    capital = np.linspace(0, 2, 200)
    consumption = (capital**0.36 + 0.9 * capital)[:, None] - capital
    R = np.where(consumption > 0, np.log(np.maximum(consumption, 1e-300)), -1e10)
    expected = np.zeros(200)
    for _ in range(1500):
        expected = (R + 0.96 * expected).max(-1)
    next_states = np.broadcast_to(np.arange(200)[:, None], (200, 200, 1))
    solution = jm.solve(jm.MDP(jm.Sparse(next_states, np.ones((200, 200, 1))), R, 0.96))
    assert_allclose(expected[100], 0.508, atol=5e-4)
    assert_accurate(solution.values[1:], expected[1:])
    assert np.all(np.asarray(solution.policy)[1:] == (R + 0.96 * expected).argmax(-1)[1:])


def test_bound_covers_a_subnormal_reward():
    solution = jm.solve(jm.MDP([[[1.0]]], [[1e-310]], 1 - 1e-12), strict=False)
    assert abs(float(solution.values[0]) - 1e-298) <= float(solution.error_bound)
