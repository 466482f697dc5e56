"""The GPU workloads: jaxmdp beside plain JAX, with a float64 reference for every member."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxmdp as jm
from benchmarks import plain_jax as plain
from tests import reference, sparse_models

DISCOUNT = 0.99
# The references are computed for this many bytes of transitions at a time.
_REFERENCE_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Case:
    """Calls that return the same values, and a function that computes them in float64."""

    solve: Callable[[], Any]
    baselines: dict[str, Callable[[], Any]]
    compute_expected: Callable[[], Any]
    tolerance: float = 1e-6
    """Absolute, in float64. Float32 values must be within 1e-5 of each member's largest."""
    to_values: Callable[[Any], Any] = lambda result: getattr(result, "values", result)

    def measure_error(self, result: Any, expected: np.ndarray) -> float:
        """Return the largest error of any member, as a fraction of its tolerance."""
        values = np.asarray(self.to_values(result)).reshape(len(expected), -1)
        expected = expected.reshape(values.shape)
        is_float64 = values.dtype == np.float64
        tolerance = self.tolerance if is_float64 else 1e-5 * np.abs(expected).max(-1)
        return float(np.max(np.abs(values - expected).max(-1) / tolerance))


def _get_options() -> dict[str, float]:
    return {"tol": 1e-6} if jax.config.jax_enable_x64 else {}


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def make_dense_batch(family: str, members: int, states: int, actions: int) -> tuple[Array, Array]:
    """Draw P and R on the device: "full" rows, "garnet" with 3 successors, or a slippery "grid"."""
    keys = jax.random.split(jax.random.key(0), 3)
    rewards = jax.random.uniform(keys[0], (members, states, actions))
    if family == "full":
        weights = jax.random.uniform(keys[1], (members, states, actions, states)) ** 4
        return weights / weights.sum(-1, keepdims=True), rewards
    if family == "garnet":
        next_states = jax.random.randint(keys[1], (members, states, actions, 3), 0, states)
        weights = jax.random.exponential(keys[2], next_states.shape) + 1e-6
        probs = weights / weights.sum(-1, keepdims=True)
    else:
        next_states = _make_grid_successors(math.isqrt(states), math.isqrt(states))
        slip = jax.random.uniform(keys[1], (members, 1, 1, 1), minval=0.05, maxval=0.2)
        probs = jnp.concatenate([slip, 1 - 2 * slip, slip], -1)
        is_goal = (jnp.arange(states) == states // 3)[:, None]
        rewards = jnp.where(is_goal, 0, -0.5 - rewards[..., :1]).repeat(actions, -1)
    columns = jnp.arange(states)
    return sum(
        probs[..., k, None] * (next_states[..., k, None] == columns) for k in range(3)
    ), rewards


def _make_grid_successors(height: int, width: int) -> np.ndarray:
    """List the left slip, the move and the right slip of each action. State S // 3 is absorbing."""
    row, column = np.divmod(np.arange(height * width), width)
    moves = [
        (row + i).clip(0, height - 1) * width + (column + j).clip(0, width - 1)
        for i, j in [(-1, 0), (0, 1), (1, 0), (0, -1)]
    ]
    next_states = np.stack(moves, 1)[:, (np.arange(4)[:, None] + [-1, 0, 1]) % 4]
    next_states[len(row) // 3] = len(row) // 3
    return next_states.astype(np.int32)


def _widen(probs: Array) -> Array:
    probs = probs.astype(jnp.float64)
    return probs / probs.sum(-1, keepdims=True)


def _map_reference(function: Callable[..., Array], P: Array, *arrays: Array) -> Array:
    """Apply a function to each member in float64, with normalized rows."""

    def apply(member: tuple[Array, ...]) -> Array:
        return function(_widen(member[0]), *(x.astype(jnp.float64) for x in member[1:]))

    group_size = min(max(_REFERENCE_BYTES // P[0].nbytes, 1), len(P))
    return lax.map(apply, (P, *arrays), batch_size=group_size)


def _bind(function: Callable[..., Any], *arrays: Array, **options: Any) -> Callable[[], Any]:
    return partial(jax.jit(jax.vmap(partial(function, **options))), *arrays)


def make_dense_case(family: str, members: int, states: int, actions: int, scale: float) -> Case:
    """Solve a dense batch."""
    states = states if members > 1 else max(int(states * scale**0.5), 200)
    P, R = make_dense_batch(family, math.ceil(members * scale), states, actions)
    mdp, bind = jm.MDP(P, R, DISCOUNT), partial(_bind, discount=DISCOUNT)
    if family == "full":
        baselines = {"value iteration": bind(plain.run_value_iteration, P, R)}
        solve_exactly = partial(plain.run_value_iteration, discount=DISCOUNT, accuracy=1e-3)
    else:
        baselines = {
            "policy iteration": bind(plain.run_policy_iteration, P, R),
            "modified policy iteration": bind(plain.run_value_iteration, P, R, sweep_count=15),
        }
        solve_exactly = partial(plain.run_policy_iteration, discount=DISCOUNT)
    solve = partial(jm.solve, mdp, **_get_options())
    return Case(solve, baselines, partial(_map_reference, solve_exactly, P, R))


def make_gradient_case(members: int, scale: float) -> Case:
    """Build, solve and differentiate under `jit`.

    The gradient g in R is checked by Σ g × R = V(0), which a change of policy at a tie preserves.
    """
    P, R = make_dense_batch("garnet", math.ceil(members * scale), 16, 4)

    def sum_first_values(R: Array, P: Array) -> Array:
        return jm.solve(jm.MDP(P, R, DISCOUNT)).values[:, 0].sum()

    return Case(
        partial(jax.jit(jax.grad(sum_first_values)), R, P),
        {"policy iteration": _bind(plain.compute_gradient, P, R, discount=DISCOUNT)},
        lambda: _map_reference(partial(plain.run_policy_iteration, discount=DISCOUNT), P, R)[:, 0],
        to_values=lambda gradient: (gradient * R).sum((1, 2)),
    )


def make_evaluation_case(members: int, scale: float) -> Case:
    """Evaluate the uniform policy."""
    P, R = make_dense_batch("garnet", math.ceil(members * scale), 16, 4)
    policy, evaluate = jnp.full_like(R, 1 / 4), partial(plain.evaluate_policy, discount=DISCOUNT)
    return Case(
        partial(jm.evaluate, jm.MDP(P, R, DISCOUNT), policy),
        {"linear solve": _bind(evaluate, P, R, policy)},
        partial(_map_reference, evaluate, P, R, policy),
    )


def make_horizon_case(members: int, scale: float) -> Case:
    """Solve 100 undiscounted stages."""
    P, R = make_dense_batch("garnet", math.ceil(members * scale), 64, 4)
    induct = partial(plain.run_backward_induction, horizon=100)
    return Case(
        partial(jm.solve, jm.MDP(P, R, 1.0), horizon=100),
        {"scan": _bind(induct, P, R)},
        partial(_map_reference, lambda P, R: induct(P, R)[0], P, R),
        to_values=lambda result: result[0] if isinstance(result, tuple) else result.values[:, :-1],
    )


def make_soft_case(members: int, scale: float) -> Case:
    """Build and solve Rust's bus engine under `jit` and `vmap`, for many replacement costs."""
    costs = jnp.linspace(5, 15, math.ceil(members * scale))
    P, R = map(jnp.asarray, sparse_models.Lists.of_problem(jm.problems.bus_engine).arrays())

    def solve(cost: Array) -> Array:
        mdp = jm.problems.bus_engine(replacement_cost=cost)
        return jm.solve(mdp, temperature=1.0, tol=1e-6).values

    def run_newton(cost: Array, threshold: float = 1e-7) -> Array:
        return plain.run_soft_newton(P, R.at[:, 1].set(-cost), 0.9999, threshold)

    baselines = {"Newton's method": _bind(run_newton, costs)}
    return Case(_bind(solve, costs), baselines, _bind(run_newton, costs, threshold=1e-10))


def make_shared_case(members: int, scale: float) -> Case:
    """Solve many reward tables over one P."""
    P = make_dense_batch("garnet", 1, 500, 8)[0][0]
    R = jax.random.uniform(jax.random.key(1), (max(int(members * scale), 16), 500, 8))
    iterate = jax.jit(jax.vmap(plain.run_value_iteration, (None, 0, None)))
    iterate_exactly = partial(plain.run_value_iteration, discount=DISCOUNT, accuracy=1e-3)
    return Case(
        partial(jm.solve, jm.MDP(P, R, DISCOUNT), **_get_options()),
        {"value iteration": partial(iterate, P, R, DISCOUNT)},
        lambda: jax.vmap(iterate_exactly, (None, 0))(_widen(P), R.astype(jnp.float64)),
    )


def _make_lists(family: str, state_count: int) -> sparse_models.Lists:
    rng = np.random.default_rng(0)
    if family == "garnet":
        next_states = rng.integers(0, state_count, (state_count, 8, 8), np.int32)
        weights = rng.exponential(size=next_states.shape)
        probs, rewards = weights / weights.sum(-1, keepdims=True), rng.random((state_count, 8))
    elif family == "grid":
        side = math.isqrt(state_count)
        next_states, probs = _make_grid_successors(side, side + 2), [0.15, 0.7, 0.15]
        rewards = -rng.uniform(0.5, 1.5, (len(next_states), 1))
        rewards[len(rewards) // 3] = 0
    else:
        states, service = np.arange(state_count)[:, None], np.linspace(0.1, 0.6, 5)
        next_states = (states + np.array([-1, 0, 1, 2])).clip(0, state_count - 1)[:, None]
        probs = np.stack(np.broadcast_arrays(service, 0.8 - service, 0.1, 0.1), -1)
        rewards = -(states / state_count + 2 * service**2)
    return sparse_models.Lists.of(next_states, probs, rewards)


def make_sparse_case(
    family: str, state_count: int, discount: float, sweep_count: int, scale: float
) -> Case:
    """Solve one large model of successor lists."""
    lists = _make_lists(family, max(int(state_count * scale), 400))
    next_states, probs, R = (jnp.asarray(np.ascontiguousarray(x)) for x in lists)
    iterate = partial(plain.run_sparse_iteration, discount=discount, sweep_count=sweep_count)

    def compute_expected() -> Any:
        if family == "queue":
            return reference.sparse_optimal_values(lists.matrix(), lists.rewards, discount)[None]
        return iterate(next_states, _widen(probs), R.astype(jnp.float64), accuracy=1e-2)[None]

    mdp = jm.MDP(jm.Sparse(next_states, probs), R, discount)
    baselines = {"modified policy iteration": partial(jax.jit(iterate), next_states, probs, R)}
    return Case(partial(jm.solve, mdp, **_get_options()), baselines, compute_expected)


def make_inventory_case(life: int, scale: float) -> Case:
    """Solve De Moor's model, which is given as a function."""
    life = life if scale == 1 else 2
    mdp, law = jm.problems.inventory(life), jm.problems.operations.demand_law(100, 4.0, 0.5)
    step = partial(
        jm.problems.operations.inventory_step(life, "lifo", 11),
        (jnp.asarray(law), jnp.array([3.0, 5.0, 7.0, 1.0])),
    )

    def iterate(accuracy: float) -> Array:
        indices = jnp.ix_(*(jnp.arange(size, dtype=jnp.int32) for size in (11**life, 11, 101)))
        return plain.run_function_iteration(partial(step, *indices), DISCOUNT, accuracy)

    iterate = jax.jit(iterate)
    return Case(
        partial(jm.solve, mdp, tol=1e-4),
        {"value iteration": partial(iterate, 100.0)},
        lambda: iterate(1.0)[None],
        tolerance=1e-4,
    )


_BOTH_DTYPES = {
    "tiny": partial(make_dense_case, "garnet", 2**18, 16, 4),
    "small": partial(make_dense_case, "garnet", 2**13, 64, 8),
    "lakes": partial(make_dense_case, "grid", 2**14, 64, 4),
    "few": partial(make_dense_case, "garnet", 2**10, 16, 4),
    "medium": partial(make_dense_case, "full", 2**9, 256, 8),
    "garnet": partial(make_sparse_case, "garnet", 10**6, DISCOUNT, 10),
}
# Each name ends in the number of bits of its dtype.
CASES: dict[str, Callable[[float], Case]] = {
    **{f"{name}-{bits}": make for name, make in _BOTH_DTYPES.items() for bits in (32, 64)},
    "million-32": partial(make_dense_case, "garnet", 10**6, 16, 4),
    "gradient-32": partial(make_gradient_case, 2**17),
    "evaluate-32": partial(make_evaluation_case, 2**17),
    "horizon-32": partial(make_horizon_case, 2**13),
    "soft-64": partial(make_soft_case, 2**13),
    "shared-32": partial(make_shared_case, 2**11),
    "big-32": partial(make_dense_case, "full", 1, 6000, 8),
    "grid-64": partial(make_sparse_case, "grid", 500**2, 0.999, 20),
    "queue-64": partial(make_sparse_case, "queue", 10**5, 0.9999, 50),
    "inventory4-64": partial(make_inventory_case, 4),
    "inventory5-64": partial(make_inventory_case, 5),
}
