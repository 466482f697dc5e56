"""What a JAX user would write for one member, with no validation and no error bound."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_matmul = functools.partial(jnp.matmul, precision="highest")


def get_tolerance(values: Array) -> Array | float:
    """Return the error that every contender must reach: absolute in float64, else relative."""
    return 1e-6 if values.dtype == jnp.float64 else 1e-5 * jnp.abs(values).max()


def solve_policy(P: Array, R: Array, discount: float, actions: Array) -> Array:
    """Compute the values of a deterministic policy."""
    rows = jnp.arange(len(R)), actions
    return jnp.linalg.solve(jnp.eye(len(R), dtype=R.dtype) - discount * P[rows], R[rows])


def run_policy_iteration(P: Array, R: Array, discount: float) -> Array:
    """Run Howard's method on dense transitions."""

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values = solve_policy(P, R, discount, carry[1].argmax(-1))
        return values, R + discount * _matmul(P, values), carry[2] + 1

    def should_continue(carry: tuple[Array, ...]) -> Array:
        values, q_values, step_count = carry
        threshold = 1e-9 if R.dtype == jnp.float64 else 2e-6 * jnp.abs(values).max()
        return (jnp.abs(q_values.max(-1) - values).max() > threshold) & (step_count < 30)

    return lax.while_loop(should_continue, step, (jnp.zeros(len(R), R.dtype), R, 0))[0]


def _iterate_to_span(
    expect: Callable[[Array], Array],
    R: Array,
    discount: float,
    sweep: Callable[[Array, Array], Array] | None,
    accuracy: float,
) -> Array:
    """Run value iteration, or modified policy iteration with `sweep`, until the span is small."""
    horizon = discount / (1 - discount)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        values = carry[0] if sweep is None else sweep(carry[0], carry[1])
        values -= values[0]
        q_values = R + discount * expect(values)
        residual = q_values.max(-1) - values
        low, high = horizon * residual.min(), horizon * residual.max()
        policy = q_values.argmax(-1).astype(jnp.int32)
        return q_values.max(-1), policy, (high + low) / 2, (high - low) / 2, carry[4] + 1

    def should_continue(carry: tuple[Any, ...]) -> Array:
        values, _, shift, error, step_count = carry
        return (error > accuracy * get_tolerance(values + shift)) & (step_count < 3000)

    zero = jnp.zeros((), R.dtype)
    start = jnp.zeros(len(R), R.dtype), jnp.zeros(len(R), jnp.int32), zero, zero + jnp.inf, 0
    values, _, shift, _, _ = lax.while_loop(should_continue, step, start)
    return values + shift


def run_value_iteration(
    P: Array, R: Array, discount: float, sweep_count: int = 0, accuracy: float = 1.0
) -> Array:
    """Iterate on dense transitions to `accuracy` times the tolerance."""

    def sweep(values: Array, actions: Array) -> Array:
        rows = jnp.arange(len(R)), actions
        chain, rewards = P[rows], R[rows]
        return lax.fori_loop(
            0, sweep_count, lambda _, v: rewards + discount * _matmul(chain, v), values
        )

    expect = functools.partial(_matmul, P)
    return _iterate_to_span(expect, R, discount, sweep if sweep_count else None, accuracy)


def run_sparse_iteration(
    next_states: Array,
    probs: Array,
    R: Array,
    discount: float,
    sweep_count: int,
    accuracy: float = 1.0,
) -> Array:
    """Run modified policy iteration on successor lists to `accuracy` times the tolerance."""

    def sweep(values: Array, actions: Array) -> Array:
        rows = jnp.arange(len(R)), actions
        columns, weights, rewards = next_states[rows], probs[rows], R[rows]

        def apply_chain(_: Array, v: Array) -> Array:
            return rewards + discount * (weights * v[columns]).sum(-1)

        return lax.fori_loop(0, sweep_count, apply_chain, values, unroll=5)

    return _iterate_to_span(
        lambda v: (probs * v[next_states]).sum(-1), R, discount, sweep, accuracy
    )


def run_function_iteration(
    compute_outcomes: Callable[[], tuple[Array, Array, Array]], discount: float, accuracy: float
) -> Array:
    """Run value iteration on `[S, A, K]` probabilities, next states and rewards that XLA fuses."""

    def expect(values: Array) -> Array:
        probs, next_states, _ = compute_outcomes()
        return (probs * values[next_states]).sum(-1)

    probs, _, rewards = compute_outcomes()
    return _iterate_to_span(expect, (probs * rewards).sum(-1), discount, None, accuracy)


def compute_gradient(P: Array, R: Array, discount: float) -> Array:
    """Differentiate the first state's optimal value with respect to R."""
    actions = (R + discount * _matmul(P, run_policy_iteration(P, R, discount))).argmax(-1)
    return jax.grad(lambda R: solve_policy(P, R, discount, actions)[0])(R)


def evaluate_policy(P: Array, R: Array, policy: Array, discount: float) -> Array:
    """Compute the values of a stochastic policy."""
    system = jnp.eye(len(R), dtype=R.dtype) - discount * (policy[..., None] * P).sum(1)
    return jnp.linalg.solve(system, (policy * R).sum(1))


def run_backward_induction(P: Array, R: Array, horizon: int) -> tuple[Array, Array]:
    """Compute the undiscounted values and the policy of each stage."""

    def step(values: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        q_values = R + _matmul(P, values)
        return q_values.max(-1), (q_values.max(-1), q_values.argmax(-1).astype(jnp.int32))

    return lax.scan(step, jnp.zeros(len(R), R.dtype), length=horizon, reverse=True)[1]


def run_soft_newton(P: Array, R: Array, discount: float, threshold: float = 1e-7) -> Array:
    """Run Newton's method at temperature 1. Its last step squares the residual `threshold`."""

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        q_values = R + discount * (P @ carry[0])
        residual = jax.nn.logsumexp(q_values, -1) - carry[0]
        chain = (jax.nn.softmax(q_values)[..., None] * P).sum(1)
        direction = jnp.linalg.solve(jnp.eye(len(R)) - discount * chain, residual)
        return carry[0] + direction, jnp.abs(residual).max()

    return lax.while_loop(lambda c: c[1] > threshold, step, (jnp.zeros(len(R)), jnp.inf))[0]
