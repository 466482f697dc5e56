"""`design` beside other ways to differentiate a solve, and beside SciPy on Rust's model."""

import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from scipy import linalg, optimize

import jaxmdp as jm
from benchmarks.report import print_table
from benchmarks.timing import median_seconds, timed
from tests import models, sparse_models
from tests.sparse_models import Lists

DISCOUNT, TOLERANCE, STEPS = 0.99, 1e-6, 10
OPTIMIZER = optax.adam(0.01)

Backup = Callable[[Array, Array], Array]


def loss_of(values: Array) -> Array:
    """The objective, which pulls every value toward one level."""
    return ((values - 70) ** 2).mean()


def unrolled(backup: Backup, rewards: Array, values: Array) -> Array:
    """Value iteration. Its gradient is a series in γ, so any start needs all these sweeps."""
    sweeps = math.ceil(math.log(TOLERANCE) / math.log(DISCOUNT))
    sweep = jax.checkpoint(lambda v, _: (backup(v, rewards), None))
    return lax.scan(sweep, values, length=sweeps)[0]


def with_optimistix(backup: Backup, rewards: Array, values: Array, direct: bool) -> Array:
    """A fixed point with the implicit adjoint, by LU or by BiCGStab."""
    import lineax
    import optimistix

    linear = lineax.LU() if direct else lineax.BiCGStab(rtol=1e-7, atol=0, max_steps=1000)
    solver = optimistix.FixedPointIteration(rtol=1e-14, atol=TOLERANCE * (1 - DISCOUNT) / DISCOUNT)
    adjoint = optimistix.ImplicitAdjoint(linear)
    found = optimistix.fixed_point(backup, solver, values, rewards, max_steps=None, adjoint=adjoint)
    return found.value


def time_steps(name: str) -> list[dict[str, Any]]:
    """The time of one Adam step on the rewards, each warm-started, with the gradient's error."""
    rng = np.random.default_rng(0)
    if name == "batch":
        P, R = jax.device_put(models.garnet(rng, 32, 4, 3, (256,)))
        transitions, tables = P, (P,)
    else:
        lists = sparse_models.garnet(rng, 100_000, 4, 3)
        tables, R = jax.device_put((lists[:2], lists.rewards))
        transitions = jm.Sparse(*tables)

    def build(R: Array) -> jm.MDP:
        return jm.MDP(transitions, R, DISCOUNT)

    def objective(R: Array, solution: jm.Solution) -> Array:
        return loss_of(solution.values)

    def backup(tables: Any, values: Array, rewards: Array) -> Array:
        if name == "batch":
            return (rewards + DISCOUNT * tables[0] @ values).max(-1)
        expected = sum(tables[1][..., k] * values[tables[0][..., k]] for k in range(3))
        return (rewards + DISCOUNT * expected).max(-1)

    def rival(method: Any, R: Array, values: Array, tables: Any) -> Array:
        def one(R: Array, values: Array, tables: Any) -> Array:
            return method(partial(backup, tables), R, values)

        return loss_of((jax.vmap(one) if name == "batch" else one)(R, values, tables))

    def ours(R: Array, tol: float) -> Array:
        return loss_of(jm.solve(build(R), tol=tol).values)

    def error(gradient: Array) -> str:
        return f"{jnp.abs(gradient - exact).max() / jnp.abs(exact).max():.0e}"

    run = partial(jm.design, build, objective, R, OPTIMIZER, STEPS, tol=TOLERANCE)
    own, before = median_seconds(run) / STEPS, run()
    after = before.params - 0.01 * jnp.sign(jax.grad(ours)(before.params, TOLERANCE))
    exact = jax.grad(ours)(after, 1e-10)
    rows = [{"Method": "jaxmdp", "ms": 1e3 * own, "Error": error(jax.grad(ours)(after, TOLERANCE))}]
    methods: dict[str, Any] = {"Unrolled": unrolled}
    if importlib.util.find_spec("optimistix"):
        methods["Optimistix"] = partial(with_optimistix, direct=name == "batch")
    for label, method in methods.items():
        args = after, before.solution.values, tables
        step = jax.jit(jax.grad(partial(rival, method))).lower(*args).compile()
        gradient, seconds = timed(step, *args)
        row = {"Method": label, "ms": 1e3 * seconds, "Error": error(gradient)}
        rows.append(row | {"Ratio": f"{seconds / own:.0f}×"})
    return [{"Workload": name} | row for row in rows]


def nested_fixed_point(P: np.ndarray, counts: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Rust's method in SciPy: warm-started Newton steps inside BFGS, with an adjoint gradient."""
    states, discount = len(P), 0.9999
    features = np.zeros((states, 2, 2))
    features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * np.arange(states)
    rows, values = discount * P.reshape(-1, states), np.zeros(states)

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal values
        while True:
            q = features @ theta + (rows @ values).reshape(-1, 2)
            soft = np.logaddexp(*q.T)
            policy = np.exp(q - soft[:, None])
            chain = discount * np.einsum("sa,sat->st", policy, P)
            factors = linalg.lu_factor(np.eye(states) - chain, check_finite=False)
            if np.ptp(soft - values) < 2 * TOLERANCE * (1 - discount):
                break
            values = values + linalg.lu_solve(factors, soft - values, check_finite=False)
        pull = counts - counts.sum(-1, keepdims=True) * policy
        visits = linalg.lu_solve(factors, pull.ravel() @ rows, 1, check_finite=False)
        gradient = np.tensordot(pull + visits[:, None] * policy, features)
        return -(counts * (q - soft[:, None])).sum(), -gradient

    return optimize.minimize(loss, start, jac=True).x


def time_rust() -> list[dict[str, Any]]:
    """A whole fit to about 4,000 choices, simulated at the published estimates."""
    truth = jm.problems.bus_engine()
    policy = jm.solve(truth, temperature=1).policy
    shares = np.ravel(jm.stationary_distribution(truth, policy)[:, None] * policy)
    counts = np.random.default_rng(0).multinomial(4292, shares / shares.sum()).reshape(-1, 2)
    optimizer, start = optax.lbfgs(), np.array([5.0, 5.0])

    def build(theta: Array) -> jm.MDP:
        return jm.problems.bus_engine(replacement_cost=theta[0], maintenance_cost=theta[1])

    def objective(theta: Array, solution: jm.Solution) -> Array:
        return -(counts * solution.log_policy).sum()

    def fit(start: Array) -> Array:
        return jm.design(
            build, objective, start, optimizer, 100, temperature=1, tol=TOLERANCE
        ).params

    P = Lists.of_problem(jm.problems.bus_engine).dense()
    fits = {
        "jaxmdp": fit,
        "jaxmdp under jit": jax.jit(fit),
        "SciPy": partial(nested_fixed_point, P, counts),
    }
    rows = []
    for name, run in fits.items():
        np.testing.assert_allclose(run(start), fits["SciPy"](start), rtol=1e-4)
        rows.append({"Workload": "rust", "Method": name, "ms": 1e3 * median_seconds(run, start)})
    return rows


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    names = sys.argv[1:] or ["batch", "sparse", "rust"]
    print_table([row for n in names for row in (time_rust() if n == "rust" else time_steps(n))])
