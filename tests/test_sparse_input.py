"""Reading and checking sparse and function-defined models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.models.sparse import PackedMatrix, as_given
from tests import sparse_models

NEXT, PROBS = np.array([[[0, 1]], [[1, 1]]]), np.full((2, 1, 2), 0.5)
REWARDS = np.array([[0.0], [1.0]])


@pytest.mark.parametrize("stray", [2, -1, 2**32])
@pytest.mark.parametrize("prob", [0.5, 0.0])
def test_successor_out_of_range(dtype, stray, prob):
    next_states, probs = np.stack([NEXT] * 3), np.broadcast_to([1 - prob, prob], (2, 1, 2))
    next_states[2, 1, 0, 1] = stray
    with pytest.raises(ValueError, match=r"member 2, state 1, action 0: a next state is .* 0 to 1"):
        jm.MDP(jm.Sparse(next_states, probs), REWARDS, 0.9)


@pytest.mark.slow
def test_successor_out_of_range_under_jit():
    solve = jax.jit(lambda to: jm.solve(jm.MDP(jm.Sparse(to, PROBS), REWARDS, 0.5)).values)
    assert_allclose(solve(np.stack([NEXT, NEXT + 1])), [[2 / 3, 2], [np.nan, np.nan]])


@pytest.mark.slow
def test_unused_rows_may_hold_anything():
    next_states = np.concatenate([NEXT, np.full_like(NEXT, -7)], 1)
    probs = np.concatenate([PROBS, np.full_like(PROBS, np.nan)], 1)

    def values(probs):
        mdp = jm.MDP(jm.Sparse(next_states, probs), np.hstack([REWARDS, REWARDS - np.inf]), 0.5)
        return jm.solve(mdp).values[0]

    value, grad = jax.value_and_grad(values)(probs)
    assert_allclose(value, 2 / 3)
    assert_allclose(grad[0], [[4 / 9, 4 / 3], [0, 0]], rtol=1e-8)


@pytest.mark.parametrize(
    ("transitions", "message"),
    [
        (jm.Sparse(NEXT * 1.0, PROBS), "must be integers"),
        (jm.Sparse(NEXT[:, 0], PROBS[:, 0]), r"\[\.\.\., S, A, K\]"),
        (jm.Sparse(NEXT, PROBS[..., :1]), r"probs must have shape"),
        (jm.Sparse(NEXT, 1.2 * PROBS), r"state 0, action 0: .* sum to 1\.2"),
        (jm.Sparse(NEXT, PROBS * [3, -1]), r"next state 1 is negative"),
        (scipy.sparse.csr_array((2, 2)), r"state 0, action 0: .* sum to 0"),
        (scipy.sparse.eye_array(3, 2), r"\[S \* A, S\].*not \[3, 2\]"),
    ],
)
def test_bad_transitions(transitions, message):
    with pytest.raises(ValueError, match=message):
        jm.MDP(transitions, REWARDS, 0.9)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda _, s, a, e: (0.5, s + e, 1.0), "state 4, action 0: a next state is 5"),
        (lambda _, s, a, e: (0.6, s, 1.0), r"state 0, action 0: .* sum to 1\.2"),
        (lambda _, s, a, e: (0.5, s, jnp.where(s == 3, jnp.nan, 0)), "state 3, .* reward is nan"),
        (lambda _, s, a, e: (0.5, 1.0, 1.0), "next_state must be an integer"),
        (lambda _, s, a, e: (0.5, s), "three scalars"),
        (lambda _, s, a, e: (jnp.ones(2), s, 1.0), "three scalars"),
    ],
)
@pytest.mark.parametrize("stored", [True, False])
def test_bad_function(request, step, message, stored):
    if not stored:
        request.getfixturevalue("never_stored")
    with pytest.raises(ValueError, match=message):
        jm.MDP.from_function(step, 5, 2, 2, 0.9)


@pytest.mark.parametrize(("states", "message"), [(0, "positive integer"), (2**31, "the limit")])
def test_bad_count(states, message):
    with pytest.raises(ValueError, match=message):
        jm.MDP.from_function(lambda _, s, a, e: (1, s, 0), states, 2, 1, 0.9)


@pytest.mark.parametrize("form", ["lists", "csc_matrix", "coo_array", "lil_array"])
def test_reward_process(form):
    cycle = np.roll(np.eye(3, dtype=int), 1, 1)
    lists = jm.Sparse([[1], [2], [0]], [[1], [1], [1]])
    mrp = jm.MRP(lists if form == "lists" else getattr(scipy.sparse, form)(cycle), [1, 0, 0], 0.5)
    assert_allclose(jm.evaluate(mrp).values, np.array([8, 2, 4]) / 7)


@given(st.integers(0, 2**32), st.integers(1, 30), st.integers(1, 4))
def test_packing_keeps_every_entry(seed, states, actions):
    rng = np.random.default_rng(seed)
    shape = states * actions, states
    dense = rng.random(shape) * (rng.random(shape) < rng.random((shape[0], 1)) ** 6)
    pattern, probs = PackedMatrix.of(scipy.sparse.csr_array(dense)).lists().read()
    back = as_given(pattern, probs, True)
    if isinstance(back, jm.Sparse):
        back = sparse_models.Lists.of(np.asarray(back.next_states), probs, 0).matrix()
    assert_array_equal(back.toarray(), dense)


@pytest.mark.slow
@pytest.mark.parametrize("reset", [False, True])
def test_ring_of_a_million_states_is_stored_in_proportion_to_its_entries(dtype, reset):
    states, discount = 10**6, 0.9
    rows, columns = np.arange(states), (np.arange(states) + 1) % states
    probs = np.ones(states)
    if reset:
        rows, columns = np.r_[rows[1:], 0 * rows], np.r_[columns[1:], rows]
        probs = np.r_[probs[1:], probs / states]
    matrix = scipy.sparse.coo_array((probs, (rows, columns)))
    mdp = jm.MDP(matrix, np.eye(states, 1), discount)
    assert sum(leaf.size for leaf in jax.tree.leaves(mdp)) <= 4 * matrix.nnz + 3 * states
    # Each other state is worth V(0) times the discount to the power of its distance from 0.
    first = 1 / (1 - reset * discount / (1 - discount) / states)
    solution = jm.solve(mdp)
    exact = first * discount ** (-np.arange(states) % states)
    assert np.abs(np.asarray(solution.values) - exact).max() <= solution.error_bound.item() + 1e-15


@pytest.mark.parametrize("stored", [True, False])
def test_function_is_read_anew_for_each_model(request, stored):
    if not stored:
        request.getfixturevalue("never_stored")
    table = np.zeros(2)

    def step(_, state, action, event):
        return event == 0, state, price + jnp.asarray(table)[state]

    for price, extra in (1.0, 0), (5.0, 0), (5.0, 2):
        table[1] = extra
        rewards = jm.MDP.from_function(step, 2, 1, 2, 0.5).rewards
        assert_array_equal(rewards[:, 0], price + table)


@pytest.mark.parametrize("index_type", ["int8", "uint64"])
def test_boolean_probabilities_and_any_integers(float32, index_type):
    next_states = np.arange(40, dtype=index_type)[:, None]
    mrp = jm.MRP(jm.Sparse(next_states, jnp.ones((40, 1), bool)), jnp.arange(40) == 0, 0.5)
    assert_array_equal(mrp.rewards, np.eye(40)[0])
    assert_array_equal(mrp.transitions.next_states, next_states)


def test_sparse_forms_that_are_not_taken():
    eye = scipy.sparse.eye_array(2)
    for transitions, rewards in ([eye], REWARDS), (eye, eye), (BCOO.fromdense(jnp.eye(2)), REWARDS):
        with pytest.raises(ValueError, match="cannot be given in this sparse form"):
            jm.MDP(transitions, rewards, 0.5)
    twice = scipy.sparse.coo_array(([1.0, 1.0], ([0, 0], [0, 0])), (2, 2))
    with pytest.raises(ValueError, match="repeats an entry"):
        jm.MDP(eye, discount=0.5, transition_rewards=twice)


def test_an_infinite_reward_that_cannot_happen_does_not_forbid_a_long_row():
    rows, columns = np.r_[0, 0, 0, 1:400], np.r_[0, 1, 2, np.arange(1, 400) // 2]
    probs, paid = (
        scipy.sparse.csr_array((entries, (rows, columns)), (400, 200))
        for entries in (np.r_[0, 0.5, 0.5, np.ones(399)], np.r_[-np.inf, 5, 5, np.zeros(399)])
    )
    assert jm.MDP(probs, discount=0.9, transition_rewards=paid).rewards[0].tolist() == [5, 0]
