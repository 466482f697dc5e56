"""`Auto` beside our named solvers and QuantEcon, over structures and discounts."""

import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxmdp as jm
from benchmarks.report import print_table
from benchmarks.timing import timed
from tests import sparse_models as families
from tests.sparse_models import Lists

TOLERANCE = 1e-6
DISCOUNTS = 0.9, 0.99, 0.9999
NAMED = (
    jm.ValueIteration(),
    jm.GaussSeidel(),
    jm.ModifiedPolicyIteration(),
    jm.PolicyIteration(),
    jm.Krylov(),
)
FAMILIES: dict[str, Callable[[np.random.Generator], Lists]] = {
    "garnet": partial(families.garnet, states=20_000, actions=4, successors=2),
    "deterministic": partial(families.garnet, states=50_000, actions=4, successors=1),
    "ring": partial(families.ring, states=20_000),
    "corridor": partial(families.corridor, states=2000),
    "shuffled queue": lambda rng: families.queue(rng, 10_000, 6).shuffled(rng),
    "wear": partial(families.wear, states=10_000),
    "two queues": partial(families.two_queues, side=100),
    "grid": partial(families.grid, side=120, slip=2 / 3),
    "savings": partial(families.savings, levels=300, incomes=5),
}

# Given a limit on the steps, this returns the values, or None if the limit was too low.
Attempt = Callable[[int], Any]


def race(attempt: Attempt, deadline: float) -> tuple[float, Any]:
    """The least of five times and the values, unless a solve takes longer than the deadline."""
    attempt(1)
    steps = 4
    while (run := timed(attempt, steps))[0] is None:
        if run[1] > deadline:
            return math.inf, None
        steps *= 4
    repeats = 4 if run[1] < deadline else 0
    return min([run[1], *(timed(attempt, steps)[1] for _ in range(repeats))]), run[0]


def _our_attempt(mdp: jm.MDP, solver: jm.Solver, steps: int) -> Any:
    solution = jm.solve(mdp, solver, tol=TOLERANCE, max_steps=steps, strict=False)
    return solution.values if np.asarray(solution.status) == jm.Status.CONVERGED else None


def _peer_attempts(name: str, lists: Lists, discount: float) -> dict[str, Attempt]:
    if not importlib.util.find_spec("quantecon"):
        return {}
    from quantecon.markov import DiscreteDP

    pairs = np.flatnonzero(np.isfinite(lists.rewards))
    indices = np.divmod(pairs, lists.rewards.shape[1])
    model = DiscreteDP(lists.rewards.ravel()[pairs], lists.matrix()[pairs], discount, *indices)

    def attempt(method: str, steps: int) -> Any:
        result = model.solve(method, epsilon=2 * TOLERANCE, max_iter=steps)
        return result.v if result.num_iter < steps else None

    # Factorising a random graph takes minutes.
    methods = ["mpi"] if name == "garnet" else ["mpi", "pi"]
    return {method.upper(): partial(attempt, method) for method in methods}


def compare(name: str, discount: float) -> dict[str, Any]:
    """One row of the table. A rival ten times slower than `Auto` is not waited for."""
    print(f"Timing {name} at {discount}", file=sys.stderr)
    lists = FAMILIES[name](np.random.default_rng(0))
    mdp = lists.mdp(discount)
    auto, values = race(partial(_our_attempt, mdp, jm.Auto()), math.inf)
    row = {"Model": name, "Discount": str(discount), "Auto, ms": 1e3 * auto}
    named = {type(solver).__name__: partial(_our_attempt, mdp, solver) for solver in NAMED}
    for group, attempts in (
        ("Best named", named),
        ("QuantEcon", _peer_attempts(name, lists, discount)),
    ):
        best, row[group] = 10 * auto, "over 10× as long" if attempts else None
        for method, attempt in attempts.items():
            seconds, found = race(attempt, best)
            if seconds < best and np.abs(found - values).max() <= 2 * TOLERANCE:
                best, row[group] = seconds, f"{method}, {seconds / auto:.2f}×"
    return row


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print_table([compare(name, g) for name in sys.argv[1:] or FAMILIES for g in DISCOUNTS])
