"""Repeated backups."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class ValueIteration(Solver):
    """V ← max over a of (R + γ P V). The cheapest step, and the most of them."""

    steps_per_check = 8

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Take the backed-up values."""
        return backup.improved, state


@dataclass(frozen=True)
class Iterative(ValueIteration):
    """Evaluate a policy by V ← R + γ P V, one sweep a step."""
