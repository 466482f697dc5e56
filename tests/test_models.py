"""The ways to give a model, and the errors for giving a bad one."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference
from tests.reference import assert_certified


@pytest.fixture
def arrays(rng):
    return models.full_rows(rng, 2, 3, (4,))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.6, 0.6], "sum to 1.2, not 1"),
        ([1.5, -0.5], r"sum to 1, and that of next state 1 is negative \(-0.5\)"),
        ([np.nan, 1], "sum to nan, and that of next state 0 is not finite"),
        ([0, 0], "sum to 0, not 1. If the row is unused"),
        ([0.5, 0.50002], "sum to 1.00002"),
    ],
)
def test_bad_row(dtype, arrays, row, message):
    P, R = arrays
    P[3, 1, 2] = row
    with pytest.raises(ValueError, match=f"member 3, state 1, action 2: .*{message}"):
        jm.MDP(P, R, 0.9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.ones((3, 2, 2)) / 2}, r"\[\.\.\., S, A, S\].*np.swapaxes\(P, -3, -2\)"),
        ({"transitions": np.eye(2)}, "use MRP"),
        ({"transitions": [[[1]], [[1, 0]]]}, "transitions must be a rectangular array"),
        ({"transitions": np.ones((2, 0, 2))}, "needs a state and an action"),
        ({"rewards": np.ones(2)}, r"\[\.\.\., 2, 3\], not \[2\].*state_rewards="),
        ({"rewards": np.ones((5, 2, 3))}, r"do not broadcast: transitions \[4\], rewards \[5\]"),
        ({"rewards": np.ones((2, 3), complex)}, "real numbers"),
        ({"rewards": [[0, 0, 0], [0, np.nan, 0]]}, "state 1, action 1: the reward is nan"),
        ({"rewards": [[0, 0, np.inf], [0, 0, 0]]}, "state 0, action 2: the reward is inf"),
        ({"rewards": None}, "exactly one of"),
        ({"state_rewards": [1, 2]}, "exactly one of"),
        ({"discount": [0.9, 1.5, 0.9, 0.9]}, "member 1: the discount is 1.5"),
        ({"discount": -0.1}, "the discount is -0.1"),
        ({"discount": np.nan}, "the discount is nan"),
        ({"discount": "0.9"}, "discount must be an array of real numbers"),
        ({"mask": [[1, 1, 1], [0, 0, 0]]}, "state 1: no action is available"),
        ({"mask": [[1, 2, 1], [1, 1, 1]]}, "only true and false"),
        ({"terminal": [1]}, "one true or false per entry"),
    ],
)
def test_bad_model(arrays, changes, message):
    with pytest.raises(ValueError, match=message):
        jm.MDP(**{"transitions": arrays[0], "rewards": arrays[1], "discount": 0.9} | changes)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 3], "state 1: the policy's action is 3, but actions run from 0 to 2"),
        ([-1, 0], "state 0: the policy's action is -1"),
        ([2**32, 0], "state 0: the policy's action is"),
        ([0, 2], "state 1, action 2: the policy chooses this action, which is not available"),
        ([[1.0, 0, 0], [0.6, 0.6, 0]], "state 1: the policy's probabilities sum to 1.2"),
        ([[1.0, 0, 0], [0.5, 0, 0.5]], "state 1, action 2: the policy chooses"),
        ([0.0, 1.0], "Integers are read as actions"),
    ],
)
@pytest.mark.parametrize("use", [jm.evaluate, jm.induced_mrp])
def test_bad_policy(arrays, use, policy, message):
    with pytest.raises(ValueError, match=message):
        use(jm.MDP(*arrays, 0.9, mask=[[1, 1, 1], [1, 1, 0]]), policy)


def test_row_that_makes_values_grow_without_end():
    with pytest.raises(ValueError, match="times the discount is not below 1"):
        jm.MDP([[[1.000009]]], [[1]], 0.999999, substochastic=True)


@pytest.mark.slow_except("3")
@pytest.mark.parametrize("states", [3, 1000])
def test_rounded_rows_sum_to_one(float32, rng, states):
    P = np.ones((3, 3), np.float32) if states == 3 else rng.random((states, states), np.float32)
    P /= P.sum(-1, keepdims=True)
    solution = jm.evaluate(jm.MRP(P, np.ones(states), 0.9999))
    assert_allclose(solution.values, 1e4, rtol=1e-6)


@pytest.mark.slow_except("float32")
def test_substochastic_row_is_solved_as_given(dtype):
    solution = jm.solve(jm.MDP([[[0.999995]]], [[1]], 0.9999, substochastic=True))
    assert_allclose(solution.values, 1 / (1 - 0.9999 * 0.999995), rtol=1e-5)


@pytest.mark.slow_except("float32")
def test_unused_rows_may_hold_anything(dtype, rng):
    P, R = models.full_rows(rng, 5, 3)
    mask, terminal = np.arange(15).reshape(5, 3) % 4 != 0, np.arange(5) == 2
    exact = reference.optimal_values(P, np.where(mask, R, -np.inf), 0.99, terminal)
    mask[2] = False
    P[~mask], R[~mask] = np.nan, np.nan
    assert_certified(jm.solve(jm.MDP(P, R, 0.99, mask=mask, terminal=terminal)), exact)


@pytest.mark.slow
def test_costs(rng):
    P, costs = models.assorted(rng)
    costs[..., 0, 1] = np.inf
    exact = -reference.optimal_values(P, -costs, 0.99)
    mdp = jm.MDP(P, costs, 0.99, minimize=True)
    solution = jm.solve(mdp)
    assert_certified(solution, exact)
    assert_certified(jm.evaluate(mdp, solution.policy), exact)


@pytest.mark.core
@pytest.mark.slow
def test_rewards_on_states_and_transitions(dtype, rng):
    P, R = models.assorted(rng)
    exact = reference.optimal_values(P, R[..., :1], 0.9999)
    assert_certified(jm.solve(jm.MDP(P, discount=0.9999, state_rewards=R[..., 0])), exact)
    paid = rng.normal(size=P.shape)
    exact = reference.optimal_values(P, (P.astype(reference.WIDE) * paid).sum(-1), 0.9999)
    paid[P == 0] = -np.inf
    assert_certified(jm.solve(jm.MDP(P, discount=0.9999, transition_rewards=paid)), exact)


def test_later_changes_to_numpy_arrays_do_not_reach_the_model(arrays):
    P, R = arrays
    mdp, before = jm.MDP(P, R, 0.9), (P.copy(), R.copy())
    P[:], R[:] = 0, 0
    assert_array_equal(mdp.transitions, before[0])
    assert_array_equal(mdp.rewards, before[1])


def test_model_is_an_immutable_pytree(arrays):
    mdp = jm.MDP(*arrays, 0.9)
    with pytest.raises(AttributeError):
        mdp.rewards = arrays[1]
    assert isinstance(jax.tree.map(lambda _: None, mdp), jm.MDP)
    assert_array_equal(pickle.loads(pickle.dumps(mdp)).rewards, arrays[1])
    assert repr(mdp) == "MDP(states=2, actions=3, batch=(4,), discount=0.9, dense, float64)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "expected"),
    [(("float32", "float32"), "float32"), (("float32", "float64"), "float64")],
)
def test_dtypes_follow_jax(arrays, given, expected):
    with jax.numpy_dtype_promotion("standard"):
        P, R = map(jnp.asarray, arrays, given)
        assert jm.solve(jm.MDP(P, R, 0.9)).values.dtype == expected


def to_big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


def test_big_endian_arrays(dtype):
    P, R, next_states = np.full((2, 1, 2), 0.5), np.array([[1.0], [2]]), np.array([[[0, 1]]] * 2)
    for convert in (lambda P, _: P), (lambda P, indices: jm.Sparse(indices, P)):
        arguments = convert(P, next_states), R, np.array(0.9)
        mdp = jm.MDP(*jax.tree.map(to_big_endian, arguments))
        jax.tree.map(assert_array_equal, mdp, jm.MDP(*arguments))


def test_big_endian_function_parameters():
    rewards = to_big_endian(np.array([1.0, 2]))
    mdp = jm.MDP.from_function(lambda R, s, a, e: (1.0, s, R[s]), 2, 1, 1, 0.9, rewards)
    assert_array_equal(mdp.rewards, [[1], [2]])
