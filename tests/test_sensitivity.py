"""`sensitivity` against a differentiated linear solve, and against finite differences."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests import models, reference, sparse_models
from tests.test_storages import as_function, as_lists, as_scipy, uneven


def textbook_jacobians(P, R, discount, policy):
    """Those of V = (I - γ P)⁻¹ R under a table of probabilities, in NumPy."""
    inverse = np.linalg.inv(np.eye(len(P)) - discount * np.einsum("sa,sat->st", policy, P))
    values = inverse @ (policy * R).sum(-1)
    dR = inverse[..., None] * policy
    return discount * dR[..., None] * values, dR, (dR * (P @ values)).sum((1, 2))


def parts(found):
    return found.transitions, found.rewards, found.discount


def test_one_state():
    found = jm.sensitivity(jm.MRP([[1.0]], [1.0], 0.9))
    assert [x.shape for x in parts(found)] == [(1, 1, 1), (1, 1), (1,)]
    assert_allclose([x.item() for x in parts(found)], [90, 10, 100])


@pytest.mark.slow_except("float32-False")
@pytest.mark.parametrize("given", [False, True])
def test_jacobians_and_weighted_values_of_each_member(rng, dtype, given):
    P, R = models.full_rows(rng, 4, 4, (4,))
    policy, weights = rng.dirichlet(np.ones(4), 4) if given else None, rng.normal(size=(4, 4))
    mdp = jm.MDP(P[0], R, 0.9, minimize=True)
    whole, weighted = jm.sensitivity(mdp, policy), jm.sensitivity(mdp, policy, weights)
    close = {"rtol": 0, "atol": 1e-7 if dtype == np.float64 else 2e-3}
    for i in range(4):
        best = (R[i] - 0.9 * P[0] @ reference.optimal_values(P[0], -R[i], 0.9)).argmin(-1)
        exact = textbook_jacobians(P[0], R[i], 0.9, policy if given else np.eye(4)[best])
        for jacobian, gradient, expected in zip(parts(whole), parts(weighted), exact, strict=True):
            assert_allclose(jacobian[i], expected, **close)
            assert_allclose(gradient[i], np.tensordot(weights[i], expected, 1), **close)


@pytest.mark.slow
@pytest.mark.parametrize("mass", [1, 0.5])
def test_moving_mass_within_a_row_matches_finite_differences(rng, mass):
    laws, R = models.full_rows(rng, 5, 2)
    P, weights, terminal = mass * laws, rng.random(5), np.arange(5) == 4
    mdp = jm.MDP(P, R, 0.9, terminal=terminal, substochastic=mass < 1)
    found = jm.sensitivity(mdp, weights=weights, simplex=True, temperature=0.5).transitions
    for state, action, target in (0, 1, 4), (2, 0, 1), (4, 0, 0):
        change = np.zeros_like(P)
        change[state, action] = 1e-6 * (np.eye(5)[target] - laws[state, action])
        up, down = (
            reference.soft_values(P + x, R, 0.9, 0.5, terminal)[0] for x in (change, -change)
        )
        assert_allclose(
            found[state, action, target], float(weights @ (up - down) / 2e-6), atol=1e-6
        )


@pytest.mark.slow
@pytest.mark.usefixtures("never_stored")
@pytest.mark.parametrize("build", [as_lists, as_function, as_scipy])
def test_each_storage_has_its_own_layout(rng, build):
    lists = uneven(rng) if build is as_scipy else sparse_models.garnet(rng, 41, 3, 4)
    (P, R), weights, policy = lists.arrays(), rng.random(41), rng.dirichlet(np.ones(3), 41)
    found = jm.sensitivity(build(lists, np.array([0.5, 0.9])), policy, weights)
    dP, dR, dg = (np.tensordot(weights, x, 1) for x in textbook_jacobians(P, R, 0.9, policy))
    if build is as_function:
        # A function pays its reward on each event.
        dP += (dR * R)[..., None]
    if build is as_scipy:
        assert_allclose(found.transitions.toarray()[1].reshape(P.shape), dP * (P > 0), rtol=1e-7)
    else:
        assert_allclose(found.transitions[1], np.take_along_axis(dP, lists.next_states, -1), 1e-7)
    assert_allclose(found.rewards[1], dR, rtol=1e-7)
    assert_allclose(found.discount[1], dg, rtol=1e-7)


@pytest.mark.slow
def test_it_composes_and_failure_stays_with_its_member():
    def slope(discount):
        return jm.sensitivity(jm.MDP([[[1.0]]], [[1.0]], discount), weights=[1.0]).discount

    slopes, curvatures = jax.vmap(jax.value_and_grad(slope))(jnp.array([0.9, 1.5]))
    assert_allclose(slopes, [100, np.nan])
    assert_allclose(curvatures[0], 2000)


def test_what_cannot_fit_is_refused(rng, monkeypatch):
    mdp = sparse_models.ring(rng, 100_000).mdp(0.9)
    with pytest.raises(ValueError, match=r"20,000,000,000 numbers.*Pass weights"):
        jm.sensitivity(mdp)
    monkeypatch.setattr(importlib.import_module("jaxmdp.analysis.sensitivity"), "_MOST_ENTRIES", 1)
    P, R = models.full_rows(rng, 4, 4, (4,))
    found = jm.sensitivity(jm.MDP(P[0], R, 0.9, minimize=True), weights=np.ones((4, 4)))
    assert_allclose(found.rewards.sum((1, 2)), 40)
    with pytest.raises(ValueError, match="too many to hold"):
        _ = found.transitions


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_total_reward_of_sparse_lists_in_float32():
    mrp = jm.MRP(jm.Sparse([[0, 1], [1, 1]], [[0.5, 0.5], [1.0, 0.0]]), [1.0, 0.0], 1.0)
    assert_allclose(jm.sensitivity(mrp, weights=[1, 0]).rewards, [2, 0])
