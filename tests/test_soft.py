"""The soft Bellman equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference
from tests.reference import assert_certified
from tests.test_derivatives import assert_trees_close


@pytest.mark.smoke
@pytest.mark.parametrize("temperature", [1e-6, 0.1, 1e3])
def test_few_steps_at_any_temperature(dtype, rng, temperature):
    P, R = models.assorted(rng)
    mask, terminal = rng.random((16, 4)) < 0.7, np.zeros((6, 16), bool)
    mask[:, 1], terminal[::2, 5] = True, True
    mdp = jm.MDP(P, -R, 0.9999, mask=mask, terminal=terminal, minimize=True)
    solution = jm.solve(mdp, temperature=temperature)
    exact, logs = reference.soft_values(
        P, np.where(mask, R, -np.inf), 0.9999, temperature, terminal
    )
    assert_certified(solution, -exact)
    assert solution.steps.max() <= 25
    assert_array_equal(np.isfinite(solution.log_policy), np.broadcast_to(mask, R.shape))
    assert_allclose(np.sum(solution.policy, -1), 1, rtol=1e-6)
    used = mask & ~terminal[..., None]
    error = np.abs(np.asarray(solution.log_policy)[used] - logs[used]) * temperature
    assert error.max() <= 4 * float(solution.error_bound.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [
        jm.QIteration(),
        jm.ModifiedPolicyIteration(),
        jm.PolicyIteration(),
        jm.Krylov(),
        jm.PrioritizedSweeping(),
    ],
    ids=str,
)
def test_other_solvers(rng, solver):
    P, R = models.garnet(rng, 6, 3, 2)
    solution = jm.solve(jm.MDP(P, R, 0.99), solver, temperature=0.2)
    assert_certified(solution, reference.soft_values(P, R, 0.99, 0.2)[0])


@pytest.mark.slow
def test_policy_earns_its_value_with_and_without_a_discount(rng, mapping):
    P, R = models.full_rows(rng, 5, 3)
    terminal, discounts = np.arange(5) == 0, np.array([0.9, 1])
    mdp = jm.MDP(P, R, discounts, terminal=terminal)
    exact, _ = reference.soft_values(P, R, discounts, 0.5, terminal)
    solution = jm.solve(mdp, temperature=0.5)
    assert_certified(solution, exact)
    earned = jm.evaluate(mdp, solution.policy, temperature=0.5)
    assert np.all(
        reference.distance(earned.values, exact) <= 2 * solution.error_bound + earned.error_bound
    )


def test_log_probabilities_do_not_underflow(float32):
    solution = jm.solve(jm.MDP([[[1], [1]]], [[0, -500]], 0.5), temperature=0.5)
    assert_array_equal(solution.policy, [[1, 0]])
    assert_allclose(solution.log_policy, [[0, -1000]])


@pytest.mark.slow
def test_masked_action_gets_no_gradient():
    def loss(R):
        solution = jm.solve(jm.MDP([[[1], [1]]], R, 0, mask=[[True, False]]), temperature=1)
        return solution.values[0] + solution.policy.sum() + solution.log_policy[0, 0]

    assert_allclose(jax.grad(loss)(np.array([[1.0, 200]])), [[1, 0]])


@pytest.mark.slow
def test_two_orders_of_derivatives_of_values_and_policy(rng):
    args = *models.full_rows(rng, 3, 2), 0.6, 0.4

    def ours(P, R, discount, temperature):
        solution = jm.solve(jm.MDP(P, R, discount), temperature=temperature, tol=1e-13)
        return solution.values, solution.policy

    def unrolled(P, R, discount, temperature):
        def back_up(_, values):
            return temperature * jax.nn.logsumexp((R + discount * P @ values) / temperature, -1)

        values = jax.lax.fori_loop(0, 120, back_up, jnp.zeros(3))
        return values, jax.nn.softmax((R + discount * P @ values) / temperature)

    def derivatives(function):
        def loss(args):
            values, policy = function(*args)
            return jnp.sin(values).sum() + (policy[:, 0] ** 3).sum()

        return jax.grad(loss)(args), jax.hessian(loss)(args)

    assert_trees_close(derivatives(ours), derivatives(unrolled))


@pytest.mark.parametrize("temperature", [0, -1, np.inf, np.nan])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match=r"member 1: the temperature is .*, but must be positive"):
        jm.solve(jm.MDP([[[1], [1]]], [[0, 1]], 0.5), temperature=[1.0, temperature])
