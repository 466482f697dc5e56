"""Finite horizons."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference
from tests.test_derivatives import assert_trees_close

H = 7


def assert_stages_certified(solution, exact):
    """`exact` is [H + 1, ..., S]."""
    exact = np.moveaxis(exact, 0, -2)
    flat = dataclasses.replace(solution, values=solution.values.reshape(*exact.shape[:-2], -1))
    reference.assert_certified(flat, exact.reshape(flat.values.shape))


@pytest.mark.smoke
@pytest.mark.slow_except("float64-cpu-1", "float64-cpu-0.9", "float32-gpu-1", "float32-gpu-0.9")
@pytest.mark.parametrize("discount", [1, 0.9])
def test_values_and_policy_of_each_stage(dtype, mapping, rng, discount):
    P, R = models.assorted(rng)
    final = rng.normal(size=16)
    mdp = jm.MDP(P, R, discount)
    solution = jm.solve(mdp, horizon=H, terminal_values=final)
    exact = reference.backward_induction([(P, R)] * H, discount, final)
    assert solution.policy.shape == (6, H, 16)
    assert_stages_certified(solution, exact)
    earned = jm.evaluate(mdp, solution.policy, horizon=H, terminal_values=final)
    assert_allclose(earned.values, solution.values, rtol=0, atol=3 * earned.error_bound.max())


@pytest.mark.parametrize("varying", ["rewards", "transitions"])
def test_time_varying_costs_with_masks_and_terminal_states(rng, varying):
    P, R = models.full_rows(rng, 4, 3, (2, H))
    P, R = (P[0, 0], R) if varying == "rewards" else (P, R[0, 0])
    mask, terminal = np.arange(12).reshape(4, 3) % 5 > 0, np.arange(4) == 1
    mdp = jm.MDP(P, R, 0.95, mask=mask, terminal=terminal, minimize=True)
    solution = jm.solve(mdp, horizon=H, time_varying=True, terminal_values=np.ones(4))
    P = np.broadcast_to(np.where(terminal[:, None, None], 0, P), (2, H, 4, 3, 4))
    R = np.broadcast_to(np.where(terminal[:, None], 0, np.where(mask, -R, -np.inf)), (2, H, 4, 3))
    stages = [(P[:, t], R[:, t]) for t in range(H)]
    assert_stages_certified(solution, -reference.backward_induction(stages, 0.95, -1.0 * ~terminal))


@pytest.mark.slow_except("stages1")
@pytest.mark.parametrize("stages", [(), (H,), (2, 1)])
def test_stochastic_policies(rng, stages):
    P, R = models.full_rows(rng, 4, 3)
    policy = rng.dirichlet(np.ones(3), (*stages, 4))
    solution = jm.evaluate(jm.MDP(P, R, 1), policy, horizon=H)
    each = np.moveaxis(np.broadcast_to(policy, (*stages[:-1], H, 4, 3)), -3, 0).astype(
        reference.WIDE
    )
    chains = [
        ((p[..., None] * P).sum(-2, keepdims=True), (p * R).sum(-1, keepdims=True)) for p in each
    ]
    assert_stages_certified(solution, reference.backward_induction(chains, 1, np.zeros(4)))


@pytest.mark.core
def test_first_stage_of_a_long_horizon(dtype):
    mdp = jm.MDP([[[0.1, 0.9]], [[0.7, 0.3]]], [[1.1], [0.3]], 1)
    solution = jm.solve(mdp, horizon=10**6, first_stage_only=True)
    # The law is (7, 9) / 16, and the second eigenvalue -0.6.
    exact = 10**6 * reference.WIDE(0.65) + np.array([0.45, -0.35]) / 1.6
    reference.assert_certified(solution, exact)
    assert solution.policy.shape == (2,)


def test_no_stages():
    mdp = jm.MDP([[[1]]], [[1]], 1)
    solution = jm.solve(mdp, horizon=0, terminal_values=[3])
    assert_array_equal(solution.values, [[3]])
    assert solution.policy.shape == (0, 1)

    def value(final):
        return jm.evaluate(mdp, solution.policy, horizon=0, terminal_values=final).values.sum()

    assert_array_equal(jax.grad(value)(np.ones(1)), [1])
    assert jm.occupancy(mdp, solution.policy, [1], horizon=0).shape == (0, 1, 1)


def unrolled(P, R, discount, final, temperature):
    values, logs = [final], []
    for rewards in R[::-1]:
        q = rewards + discount * P @ values[-1]
        best = (
            q.max(-1)
            if temperature is None
            else temperature * jax.nn.logsumexp(q / temperature, -1)
        )
        values.append(best)
        logs.append(None if temperature is None else (q - best[:, None]) / temperature)
    return jnp.stack(values[::-1]), None if temperature is None else jnp.stack(logs[::-1])


@pytest.mark.slow_except("False-0.3")
@pytest.mark.parametrize("temperature", [None, 0.3])
@pytest.mark.parametrize("first_only", [False, True])
def test_values_and_two_orders_of_derivatives(rng, temperature, first_only):
    P, _ = models.full_rows(rng, 3, 2)
    args = P, rng.random((3, 3, 2)), 0.9, rng.random(3), temperature

    def ours(P, R, discount, final, temperature):
        options = {"terminal_values": final, "time_varying": True, "first_stage_only": first_only}
        solution = jm.solve(jm.MDP(P, R, discount), horizon=3, temperature=temperature, **options)
        return solution.values, solution.log_policy

    def plain(*args):
        return jax.tree.map(lambda x: x[0] if first_only else x, unrolled(*args))

    def derivatives(function):
        def loss(args):
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(function(*args)))

        return jax.jit(lambda args: jax.jvp(jax.value_and_grad(loss), (args,), (args,)))(args)

    assert_trees_close(derivatives(ours), derivatives(plain))


def test_failure_stays_with_its_member(rng):
    P, R = models.full_rows(rng, 3, 2, (2,))
    P[1, 0, 0] = 0.6

    def loss(R, used):
        return jm.solve(jm.MDP(P, R, 1), horizon=3).values[used].sum()

    gradient = jax.jit(jax.value_and_grad(loss))
    assert_allclose(gradient(R[0], 0)[1].sum(), 3 * (3 + 2 + 1))
    assert all(np.isnan(x).all() for x in gradient(R[0], 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jm.solve(m, horizon=-1), "horizon must be an integer"),
        (lambda m: jm.solve(m, horizon=2.5), "horizon must be an integer"),
        (lambda m: jm.solve(m, horizon=10**9), "first_stage_only=True"),
        (lambda m: jm.solve(m, jm.PolicyIteration(), horizon=2), "takes no solver"),
        (lambda m: jm.solve(m, terminal_values=[0, 0]), "need a horizon"),
        (lambda m: jm.solve(m, horizon=2, time_varying=True), r"its 2 stages, but .* \[3\]"),
        (lambda m: jm.solve(m, horizon=2, terminal_values=[0, np.inf]), "terminal values finite"),
        (lambda m: jm.evaluate(m, np.zeros((3, 2), int), horizon=2), "2 stages, but it has 3"),
        (lambda m: jm.evaluate(m, np.zeros((3, 2), int), horizon=3), "3 stages or the 3 members"),
        (lambda m: jm.evaluate(m, [[0, 0], [0, 2]], horizon=2), "member 0, stage 1, state 1: "),
    ],
)
def test_bad_input(rng, call, message):
    with pytest.raises(ValueError, match=message):
        call(jm.MDP(*models.full_rows(rng, 2, 2, (3,)), 1))


@pytest.mark.core
@pytest.mark.slow
def test_long_horizon_over_which_the_policy_settles(dtype, rng):
    P, R = models.assorted(rng)
    terminal = np.arange(16) == np.array([3, -1, -1, 7, -1, -1])[:, None]
    solution = jm.solve(jm.MDP(P, R, 1, terminal=terminal), horizon=300)
    stage = np.where(terminal[..., None, None], 0, P), np.where(terminal[..., None], 0, R)
    exact = reference.backward_induction([stage] * 300, 1, np.zeros(16))
    assert_stages_certified(solution, exact)
