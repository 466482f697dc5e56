"""Each public function through each way of calling it, on models that nothing was tuned to."""

import importlib.util
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp as jm
from benchmarks.report import print_table
from benchmarks.timing import timed
from jaxmdp import learn
from tests import models, sparse_models

RNG = np.random.default_rng(7)
# The members, a family that draws one batch, and the discount.
MODELS = {
    "1,000,000 × (4, 2)": (10**6, partial(models.full_rows, states=4, actions=2), 0.5),
    "3,000 × (30, 5) queues": (3000, partial(models.queue, states=30, actions=5), 0.9999),
    "40 × (150, 3) cycles": (40, partial(models.cycle, states=150, actions=3), 0.95),
    "1 × (1,000,000, 2) sparse": (
        1,
        partial(sparse_models.garnet, states=10**6, actions=2, successors=2),
        0.9,
    ),
}


def _first(mdp: jm.MDP) -> Any:
    return np.zeros(mdp.num_states, int)


def _evenly(mdp: jm.MDP) -> Any:
    return np.full(mdp.num_states, 1 / mdp.num_states)


def _features(mdp: jm.MDP) -> Any:
    return np.vander(np.linspace(-1, 1, mdp.num_states), 3)


def _key() -> Any:
    return jax.random.key(0)


def _ending(mdp: jm.MDP) -> jm.MDP:
    return jm.MDP(mdp.transitions, mdp.rewards, 1.0, terminal=np.arange(mdp.num_states) == 0)


FUNCTIONS: dict[str, Callable[[jm.MDP], Any]] = {
    "solve": lambda m: jm.solve(m).values,
    "evaluate": lambda m: jm.evaluate(m, _first(m)).values,
    "solve, soft": lambda m: jm.solve(m, temperature=0.1).values,
    "solve, 20 stages": lambda m: jm.solve(m, horizon=20).values[..., 0, :],
    "solve_average": lambda m: jm.solve_average(m).bias,
    "occupancy": lambda m: jm.occupancy(m, _first(m), _evenly(m))[..., 0],
    "sensitivity": lambda m: jm.sensitivity(m, weights=_evenly(m)).rewards[..., 0],
    "stationary_distribution": lambda m: jm.stationary_distribution(m, _first(m)),
    "solve, total reward": lambda m: jm.solve(_ending(m)).values,
    "q_values": lambda m: jm.q_values(m, _evenly(m))[..., 0],
    "bellman_optimality": lambda m: jm.bellman_optimality(m, _evenly(m)),
    "bellman_expectation": lambda m: jm.bellman_expectation(m, _first(m), _evenly(m)),
    "bellman_optimality_q": lambda m: jm.bellman_optimality_q(m, m.rewards)[..., 0],
    "bellman_expectation_q": lambda m: jm.bellman_expectation_q(m, _first(m), m.rewards)[..., 0],
    "induced_mrp": lambda m: jm.induced_mrp(m, _first(m)).rewards,
    "project_rows": lambda m: jm.project_rows(m.transitions + 0.01)[..., 0, 0],
    "minimize_bellman_error": lambda m: (
        learn.minimize_bellman_error(m, _first(m), _features(m)).values
    ),
}
# These have no reverse derivative. The learners take 1,000 steps.
FORWARD_ONLY: dict[str, Callable[[jm.MDP], Any]] = {
    "greedy": lambda m: jm.greedy(m, _evenly(m)),
    "rollout": lambda m: learn.rollout(m, _first(m), _key(), 1000).states,
    "td0": lambda m: learn.td0(m, _first(m), _key(), 1000).values,
    "linear_td": lambda m: learn.linear_td(m, _first(m), _features(m), _key(), 1000).values,
    "monte_carlo": lambda m: learn.monte_carlo(m, _first(m), _key(), 1000).visits,
    "q_learning": lambda m: learn.q_learning(m, _key(), 1000).values,
    "sarsa": lambda m: learn.sarsa(m, _key(), 1000).values,
    "rtdp": lambda m: learn.rtdp(m, _key(), 1000, initial=0).values,
    "mcts": lambda m: learn.mcts(m, 0, _key(), 1000).q,
}


def milliseconds(function: Callable[..., Any], *args: Any) -> float:
    """The better of two calls after a first."""
    return 1e3 * min([timed(function, *args)[1] for _ in range(3)][1:])


def ways(function: str, name: str) -> dict[str, Any]:
    """The time to build a model and apply the function, by each way. All must agree."""
    members, family, discount = MODELS[name]
    *P, R = family(RNG, batch=(members,))

    def run(arrays: Any) -> Any:
        *P, R = arrays
        return (FUNCTIONS | FORWARD_ONLY)[function](
            jm.MDP(jm.Sparse(*P) if P[1:] else P[0], R, discount)
        )

    held, row = jax.device_put((*P, R)), {}
    calls = {
        "NumPy": partial(run, (*P, R)),
        "eager": partial(run, held),
        "jit": partial(jax.jit(run), held),
        "jit(vmap)": partial(jax.jit(jax.vmap(run)), held),
        "sweep": lambda: jm.sweep(run, held).outputs,
    }
    expected = run(held)
    for way, call in calls.items():
        np.testing.assert_allclose(call(), expected, atol=1e-8 * jnp.abs(expected).max())
        row[way] = milliseconds(call)
    if function in FUNCTIONS:
        row["grad"] = milliseconds(jax.grad(lambda R: run((*held[:-1], R))[:, 0].sum()), held[-1])
    with jax.enable_x64(False):
        row["float32"] = milliseconds(run, jax.device_put((*P, R)))
    return row


def small_and_shared() -> list[dict[str, Any]]:
    """One small model, many rewards over one P, and the command line."""
    P, R = models.full_rows(RNG, 10, 3)
    calls = {"jaxmdp": lambda: np.asarray(jm.solve(jm.MDP(P, R, 0.95)).values)}
    if importlib.util.find_spec("quantecon"):
        from quantecon.markov import DiscreteDP

        calls["QuantEcon"] = lambda: DiscreteDP(R, P, 0.95).solve().v
    times = {
        f"One model of 10 states, built and solved: {name}": 10
        * min(timeit.repeat(call, number=100))
        for name, call in calls.items()
    }
    P, R = models.full_rows(RNG, 500, 4, (100,))
    batches = {
        "1,000 models of 500 states, from 100": (10, jm.MDP(P, R, 0.99)),
        "1,000 rewards over one P": (1, jm.MDP(P[0], RNG.random((1000, 500, 4)), 0.99)),
        "1,000 discounts over one P": (1, jm.MDP(P[0], R[0], np.linspace(0.5, 0.999, 1000))),
    }
    times |= {name: scale * milliseconds(jm.solve, mdp) for name, (scale, mdp) in batches.items()}
    with tempfile.TemporaryDirectory() as folder:
        jm.save(path := f"{folder}/model.npz", jm.MDP(P[0], R[0], 0.99))
        command = [sys.executable, "-c", "from jaxmdp.cli import main; main()", "solve", path]
        times["`jaxmdp solve` on one of them"] = 1e3 * timed(subprocess.check_output, command)[1]
    return [{"Call": name, "ms": f"{ms:,.2f}" if ms < 10 else ms} for name, ms in times.items()]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table(small_and_shared())
    print_table([{"Model": name} | ways("solve", name) for name in MODELS])
    others = [*FUNCTIONS, *FORWARD_ONLY][1:]
    print_table([{"Function": name} | ways(name, [*MODELS][1]) for name in others])
