"""Derivatives, against those of `jnp.linalg.solve` and against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference


def textbook(P, R, discount, policy):
    chain = jnp.einsum("sa,sat->st", policy, P)
    return jnp.linalg.solve(jnp.eye(len(R)) - discount * chain, (policy * R).sum(-1))


def solved(P, R, discount):
    return jm.solve(jm.MDP(P, R, discount)).values


def evaluated(P, R, discount, policy):
    return jm.evaluate(jm.MDP(P, R, discount), policy).values


def best_policy(P, R, discount):
    return np.eye(R.shape[-1])[
        (R + discount * P @ reference.optimal_values(P, R, discount)).argmax(-1)
    ]


def assert_trees_close(found, expected, relative=1e-8):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=0, atol=relative * np.abs(b).max())


@pytest.mark.slow_except("gpu-jacrev")
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_of_solve(rng, mapping, jacobian):
    args = *models.garnet(rng, 4, 3, 2), 0.95
    expected = jax.jacrev(textbook, (0, 1, 2))(*args, best_policy(*args))
    assert_trees_close(jax.jit(jacobian(solved, (0, 1, 2)))(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_of_evaluate(rng, jacobian):
    policy = rng.dirichlet(np.ones(3), 4)
    policy[0] = 1, 0, 0
    args = *models.garnet(rng, 4, 3, 2), 0.95, policy
    expected = jax.jacrev(textbook, (0, 1, 2, 3))(*args)
    assert_trees_close(jax.jit(jacobian(evaluated, (0, 1, 2, 3)))(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(rng, outer, inner):
    args = *models.full_rows(rng, 3, 2), 0.9, rng.dirichlet(np.ones(2), 3)

    def hessian(values):
        return jax.jit(outer(inner(lambda args: (values(*args) ** 2).sum())))(args)

    assert_trees_close(hessian(evaluated), hessian(textbook))


@pytest.mark.slow
def test_hessian_of_solve(rng):
    args = *models.full_rows(rng, 3, 2), 0.9
    policy = best_policy(*args)
    expected = jax.jit(jax.hessian(lambda args: textbook(*args, policy)[0]))(args)
    assert_trees_close(jax.jit(jax.hessian(lambda args: solved(*args)[0]))(args), expected)


@pytest.mark.core
@pytest.mark.slow_except("float64-16")
@pytest.mark.parametrize("states", [16, 289])
def test_gradients_however_the_chain_mixes(dtype, rng, states):
    P, R = models.assorted(rng, states)
    discounts, weights = np.full(6, 0.9999), rng.normal(size=states)

    def loss(R):
        solution = jm.solve(jm.MDP(P, R, discounts))
        return (solution.values @ weights.astype(dtype)).sum(), solution.policy

    grad, actions = jax.grad(loss, has_aux=True)(R)
    policy = np.eye(4)[actions]
    system = np.eye(states) - 0.9999 * np.einsum("bsa,bsat->bts", policy, P)
    expected = np.linalg.solve(system, weights.astype(dtype)[:, None]) * policy
    assert_trees_close(list(grad), list(expected), 1e-9 if dtype == np.float64 else 1e-5)


@pytest.mark.slow
def test_finite_differences_with_every_feature(rng):
    logits, paid = rng.normal(size=(5, 3, 5)), rng.normal(size=(2, 5, 3, 5))
    mask, terminal = np.arange(15).reshape(5, 3) % 4 != 0, np.arange(5) == 2
    args = logits, paid, np.array([[0.5], [0.9]])

    @jax.jit
    def loss(logits, paid, discount):
        P = jnp.where(mask[..., None], jax.nn.softmax(logits), jnp.nan)
        options = {"mask": mask, "terminal": terminal, "minimize": True}
        mdp = jm.MDP(P, discount=discount, transition_rewards=paid, **options)
        return jnp.sin(jm.solve(mdp, tol=1e-13).values).sum()

    for i, grad in enumerate(jax.grad(loss, (0, 1, 2))(*args)):
        step = 1e-6 * rng.normal(size=grad.shape)
        up, down = (loss(*args[:i], args[i] + d, *args[i + 1 :]) for d in (step, -step))
        assert_allclose((grad * step).sum(), (up - down) / 2, rtol=1e-6)


def test_tie_follows_the_returned_policy():
    P, R = np.ones((1, 2, 1)), np.ones((1, 2))
    action = jm.solve(jm.MDP(P, R, 0.5)).policy
    assert_allclose(jax.grad(lambda R: solved(P, R, 0.5)[0])(R), 2 * np.eye(2)[action])


@pytest.mark.slow
def test_gradient_through_the_induced_process(rng):
    args = *models.full_rows(rng, 3, 2), 0.9, rng.dirichlet(np.ones(2), 3)

    def value(P, R, discount, policy):
        return jm.evaluate(jm.induced_mrp(jm.MDP(P, R, discount), policy)).values

    found, expected = (jax.jit(jax.jacrev(f, (0, 1, 2, 3)))(*args) for f in (value, textbook))
    assert_trees_close(found, expected)


@pytest.mark.smoke
@pytest.mark.slow_except("gpu")
def test_failed_member_has_nan_gradients_and_spares_the_others(rng, mapping):
    P, R = models.full_rows(rng, 4, 2, (3,))
    expected = jax.grad(lambda *args: textbook(*args).sum(), (0, 1, 2))(
        P[0], R[0], 0.9, best_policy(P[0], R[0], 0.9)
    )
    P[1, 0, 0] = 0.6

    def loss(*args):
        solution = jm.solve(jm.MDP(*args), tol=np.array([1e-9, 1e-9, 1e-30]))
        return solution.values.sum(), solution

    grads, solution = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(P, R, np.full(3, 0.9))
    assert [jm.Status(s).name for s in solution.status.tolist()] == [
        "CONVERGED",
        "INVALID_INPUT",
        "PRECISION_LIMIT",
    ]
    assert_trees_close([grad[0] for grad in grads], expected)
    assert all(np.isnan(x[1:]).all() for x in (*grads, solution.values))
    assert_array_equal(solution.policy[1:], -1)


@pytest.mark.slow
def test_ignored_failure_does_not_spoil_a_shared_gradient():
    def loss(R):
        return solved(np.ones((1, 1, 1)), R, jnp.array([0.9, 2.0]) + 0 * R[0, 0])[0, 0]

    assert_allclose(jax.jit(jax.grad(loss))(np.ones((1, 1))), [[10]])
