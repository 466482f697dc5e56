"""Each criterion beside its fastest rival, on a batch of small models and on a large one."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp as jm
from benchmarks import baselines
from benchmarks.contenders import as_mdpsolver, as_quantecon
from benchmarks.report import print_table
from benchmarks.timing import timed
from benchmarks.workloads import WORKLOADS, as_matrix
from jaxmdp import problems
from tests import reference
from tests.sparse_models import Lists

TOLERANCE = 1e-6
HORIZON = 100
TEMPERATURE = 0.1

Run = Callable[[], Any]


class Entry(NamedTuple):
    """A way to the answer. `prepare` is not timed, and returns what is."""

    name: str
    prepare: Callable[[], Run]


def _ready(name: str, run: Run) -> Entry:
    return Entry(name, lambda: run)


def _data(name: str, discount: float) -> tuple[Any, Any, jm.MDP]:
    P, R = WORKLOADS[name].data(0)
    return P, R, jm.MDP(P[0] if isinstance(P, list) else P, R, discount)


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def total(name: str) -> Iterator[Any]:
    """The exact answer, then our entry, then its rivals."""
    P, R, mdp = _data(name, 1)
    if isinstance(P, list):
        rival = partial(baselines.sparse_shortest_paths, as_matrix(P[0]), R[0])
        yield rival(1e-9)
        rivals = [_ready(f"SciPy MPI, {n} sweeps", partial(rival, TOLERANCE, n)) for n in (10, 30)]
    else:
        yield reference.optimal_values(P, R, 1 - 2.0**-45, (R == 0).all(-1))
        rivals = [_ready("NumPy PI", partial(baselines.in_groups, baselines.shortest_paths, P, R))]
    yield _ready("jaxmdp", lambda: jm.solve(mdp, tol=TOLERANCE).values)
    yield from rivals


def horizon(name: str) -> Iterator[Any]:
    """The same for 100 stages, all of which are kept and the first of which is checked."""
    P, R, mdp = _data(name, 0.99)
    matrices = [as_matrix(p) if isinstance(p, jm.Sparse) else p.reshape(-1, len(p)) for p in P]
    exact = np.zeros(R.shape[:-1])
    for values, matrix, rewards in zip(exact, matrices, R, strict=True):
        for _ in range(HORIZON):
            values[:] = (rewards + 0.99 * (matrix @ values).reshape(rewards.shape)).max(-1)
    yield exact
    yield _ready("jaxmdp", lambda: jm.solve(mdp, horizon=HORIZON, tol=TOLERANCE).values[:, 0])
    if _installed("quantecon"):
        from quantecon.markov import backward_induction

        for dense in {not isinstance(P, list), False}:
            members = [as_quantecon(p, r, 0.99, dense) for p, r in zip(P, R, strict=True)]
            yield _ready(
                f"QuantEcon, {'dense' if dense else 'sparse'}",
                lambda members=members: [backward_induction(m, HORIZON)[0][0] for m in members],
            )


def soft(name: str) -> Iterator[Any]:
    """The same for a large model, or for values and gradients of 1,000 of Rust's."""
    if name != "rust":
        P, R, mdp = _data(name, 0.99)
        rival = partial(baselines.sparse_soft, as_matrix(P[0]), R[0], 0.99, TEMPERATURE)
        yield rival(1e-9)
        yield _ready("jaxmdp", lambda: jm.solve(mdp, temperature=TEMPERATURE, tol=TOLERANCE).values)
        yield _ready("SciPy VI", partial(rival, TOLERANCE))
        return
    costs = np.random.default_rng(0).uniform([7, 1], [13, 4], (1000, 2))
    members = [
        Lists.of_problem(problems.bus_engine, replacement_cost=a, maintenance_cost=b)
        for a, b in costs
    ]
    P, R = members[0].dense(), np.stack([member.rewards for member in members])
    transitions, rewards = jm.Sparse(*members[0][:2]), jnp.asarray(R)

    def first_value(R: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = jm.solve(jm.MDP(transitions, R, 0.9999), temperature=1, tol=TOLERANCE).values
        return values[:, 0].sum(), values

    def ours() -> jax.Array:
        gradient, values = jax.grad(first_value, has_aux=True)(rewards)
        return jnp.concatenate([values[..., None], (1 - 0.9999) * gradient], -1)

    def newton(tolerance: float) -> np.ndarray:
        solve = partial(baselines.soft_newton, P, discount=0.9999, tolerance=tolerance)
        return baselines.in_groups(solve, R)

    yield newton(1e-7)
    yield _ready("jaxmdp", ours)
    yield _ready("NumPy Newton", partial(newton, TOLERANCE))


def average(name: str) -> Iterator[Any]:
    """The same for the gain."""
    P, R, mdp = _data(name, 1)
    exact = np.empty(len(R))
    for i, (p, rewards) in enumerate(zip(P, R, strict=True)):
        matrix = as_matrix(p) if isinstance(p, jm.Sparse) else p.reshape(-1, len(p))
        bias, rise = np.zeros(len(rewards)), np.arange(2)
        while np.ptp(rise) > 1e-11:
            rise = (rewards + (matrix @ bias).reshape(rewards.shape)).max(-1) - bias
            bias += 0.9 * (rise - rise[0])
        exact[i] = rise[0]
    yield exact
    yield _ready("jaxmdp", lambda: jm.solve_average(mdp, tol=TOLERANCE).gain)
    if _installed("mdpsolver"):
        for method in "vi", "mpi":
            for parallel in {False, isinstance(P, list)}:
                name = f"mdpsolver {method.upper()}{', parallel' * parallel}"
                yield Entry(name, partial(_mdpsolver_gains, P, R, method, parallel))
    if _installed("mdpax") and isinstance(P, list):
        yield _ready("mdpax RVI", _mdpax_gain(P[0], R[0]))


def _mdpsolver_gains(P: Any, R: Any, method: str, parallel: bool) -> Run:
    members = [as_mdpsolver(p, r, 0.99) for p, r in zip(P, R, strict=True)]
    first_rows = [(as_matrix(p)[: R.shape[-1]] if isinstance(p, jm.Sparse) else p[0]) for p in P]

    def run() -> list[float]:
        gains = []
        for model, rows, rewards in zip(members, first_rows, R, strict=True):
            options = {"tolerance": TOLERANCE, "parallel": parallel, "makeFinalCheck": False}
            model.solve(method, criterion="average", **options)
            # It returns no gain, but one state's backup shows it.
            values = np.array(model.getValueVector())
            gains.append((rewards[0] + rows @ values).max() - values[0])
        return gains

    return run


def _mdpax_gain(lists: jm.Sparse, R: np.ndarray) -> Run:
    from mdpax.core.problem import Problem
    from mdpax.solvers import RelativeValueIteration

    next_states, probs, rewards = map(jnp.asarray, (lists.next_states, lists.probs, R))
    states, actions, events = (jnp.arange(size)[:, None] for size in probs.shape)

    class Tabled(Problem):
        name = "tabled"

        def _construct_state_space(self) -> jax.Array:
            return states

        def _construct_action_space(self) -> jax.Array:
            return actions

        def _construct_random_event_space(self) -> jax.Array:
            return events

        def state_to_index(self, state: jax.Array) -> jax.Array:
            return state[0]

        def random_event_probability(self, s: jax.Array, a: jax.Array, e: jax.Array) -> jax.Array:
            return probs[s[0], a[0], e[0]]

        def transition(self, s: jax.Array, a: jax.Array, e: jax.Array) -> tuple[jax.Array, ...]:
            return next_states[s[0], a[0], e[0], None], rewards[s[0], a[0]]

    solver = RelativeValueIteration(Tabled(), epsilon=TOLERANCE, verbose=0)

    def run() -> jax.Array:
        solver.values, solver.iteration, solver.gain = jnp.zeros_like(solver.values), 0, 0.0
        solver.solve()
        return jnp.asarray(solver.gain)

    return run


CASES = [
    (total, "lakes"),
    (total, "grid"),
    (horizon, "small"),
    (horizon, "garnet"),
    (soft, "rust"),
    (soft, "garnet"),
    (average, "small"),
    (average, "garnet"),
]


def compare(criterion: Callable[[str], Iterator[Any]], name: str) -> dict[str, Any]:
    """One row of the table: medians of three turns after a first, with every answer checked."""
    exact, *entries = criterion(name)
    seconds: dict[str, list[float]] = {entry.name: [] for entry in entries}
    errors = dict.fromkeys(seconds, 0.0)
    for _ in range(4):
        for entry in entries:
            run = entry.prepare()
            # The idle threads of a rival's BLAS spin for a while.
            time.sleep(0.3)
            found, spent = timed(run)
            seconds[entry.name].append(spent)
            errors[entry.name] = max(errors[entry.name], np.abs(np.asarray(found) - exact).max())
    medians = {who: 1e3 * statistics.median(times[1:]) for who, times in seconds.items()}
    for who, error in errors.items():
        print(
            f"{criterion.__name__}, {name}: {who} {medians[who]:.0f} ms, error {error:.0e}",
            file=sys.stderr,
        )
    if not errors["jaxmdp"] <= TOLERANCE:
        sys.exit(f"jaxmdp is off by {errors['jaxmdp']}")
    ours = medians.pop("jaxmdp")
    row = {"Criterion": criterion.__name__, "Workload": name, "jaxmdp, ms": ours}
    if accurate := [who for who in medians if errors[who] <= TOLERANCE]:
        best = min(accurate, key=lambda who: medians[who])
        row |= {
            "Fastest rival": best,
            "Its ms": medians[best],
            "Speed-up": f"{medians[best] / ours:.1f}×",
        }
    return row


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    wanted = sys.argv[1:]
    print_table([compare(*case) for case in CASES if not wanted or case[0].__name__ in wanted])
