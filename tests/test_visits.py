"""Occupancy and stationary distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests import models, reference
from tests.test_derivatives import assert_trees_close
from tests.test_total import loop_or_exit


def test_one_state():
    assert_allclose(jm.occupancy(jm.MDP([[[1]]], [[1]], 0.9), [0], [1]), [[10]])
    assert_allclose(jm.occupancy(jm.MRP([[1]], [1], 0.9), initial=[1]), [10])


def test_initial_state_index():
    mdp = jm.MDP([[[1]]], [[1]], 0.9)
    assert_allclose(jm.occupancy(mdp, [0], 0), [[10]])
    for index in -1, 1:
        with pytest.raises(ValueError, match=f"initial is state {index}, but states run from 0"):
            jm.occupancy(mdp, [0], index)


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "expected"), [(None, [0, 10]), (1, [[0, 1]])])
def test_traced_initial_state_out_of_range_gives_nan(horizon, expected):
    mrp = jm.MRP(np.eye(2), [1, 1], 0.9)
    visits = jax.vmap(lambda s: jm.occupancy(mrp, initial=s, horizon=horizon))(np.array([1, 2, -1]))
    assert_allclose(visits[0], expected)
    assert np.isnan(visits[1:]).all()


@pytest.mark.slow_except("0.9-None", "1.0-None")
@pytest.mark.parametrize(("discount", "horizon"), [(0.9, None), (1.0, None), (0.9, 4)])
def test_visits_and_their_derivatives(rng, discount, horizon):
    P, R = models.full_rows(rng, 4, 2)
    args, terminal = (P, discount, rng.dirichlet(np.ones(2), 4), rng.random(4)), np.arange(4) == 2

    def ours(P, discount, policy, initial):
        mdp = jm.MDP(P, R, discount, terminal=terminal)
        return jm.occupancy(mdp, policy, initial, horizon=horizon)

    def textbook(P, discount, policy, initial):
        policy = jnp.where(terminal[:, None], 0, policy)
        onward = discount * jnp.einsum("sa,sat->ts", policy, P)
        if horizon is None:
            return jnp.linalg.solve(jnp.eye(4) - onward, initial)[:, None] * policy
        laws = [jnp.linalg.matrix_power(onward, t) @ initial for t in range(horizon)]
        return jnp.stack(laws)[..., None] * policy[None]

    found, expected = ((f(*args), jax.jacrev(f, (0, 1, 2, 3))(*args)) for f in (ours, textbook))
    assert_trees_close(found, expected)


@pytest.mark.slow
def test_only_a_loop_that_is_reached_has_infinite_visits():
    mdp = loop_or_exit(1, 0)
    assert_allclose(jm.occupancy(mdp, [1, 0], [1, 0]), [[0, 1], [0, 0]])
    assert_allclose(jm.occupancy(mdp, [0, 0], [0, 1]), 0)
    with pytest.raises(ValueError, match="can reach state 0 and then returns to it for ever"):
        jm.occupancy(mdp, [0, 0], [1, 0])
    found = jax.vmap(lambda policy: jm.occupancy(mdp, policy, [1, 0]))(np.array([[0, 0], [1, 0]]))
    assert_allclose(found, [np.full((2, 2), np.nan), [[0, 1], [0, 0]]])


@pytest.mark.slow_except("float32-gpu")
def test_stationary_law_however_the_chain_mixes(dtype, mapping, rng):
    P, R = models.assorted(rng)
    P[-1] = np.roll(np.eye(16), 1, 1)[:, None]
    policy = rng.dirichlet(np.ones(4), 16)
    exact = reference.long_run_law((policy[..., None] * P).sum(-2))[:, 0].astype(float)
    found = jm.stationary_distribution(jm.MDP(P, R, 0.5), policy)
    assert_allclose(found, exact, rtol=0, atol=100 * np.finfo(dtype).eps)
    assert np.all(found >= 0)


@pytest.mark.slow
def test_derivatives_of_the_stationary_law(rng):
    args = rng.normal(size=(3, 2, 3)), rng.normal(size=(3, 2))

    def ours(P, policy):
        return jm.stationary_distribution(jm.MDP(P, np.zeros((3, 2)), 1), policy)

    def by_powers(P, policy):
        return jnp.linalg.matrix_power(jnp.einsum("sa,sat->st", policy, P), 256)[0]

    found, expected = (
        jax.jacrev(lambda args, f=f: f(*map(jax.nn.softmax, args)))(args) for f in (ours, by_powers)
    )
    assert_trees_close(found, expected)


def test_stationary_law_must_be_unique():
    ruin = [[0, 0.5, 0.5], [0, 1, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match="more than one closed class"):
        jm.stationary_distribution(jm.MRP(ruin, np.zeros(3), 1))
    ending = jm.MDP([[[0.5, 0.5]], [[np.nan, 0]]], [[0], [0]], 1, terminal=[False, True])
    assert_allclose(jm.stationary_distribution(ending, [[1.0], [0.0]]), [0, 1], atol=1e-15)
