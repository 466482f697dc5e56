"""Repeated backups of action values."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class QIteration(Solver):
    """Q ← R + γ P max Q. Its greedy values are the iterates of `ValueIteration`."""

    steps_per_check = 8

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Propose max Q, whose backup is the next Q."""
        return problem.choose(backup.q).values, state
