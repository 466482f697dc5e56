"""Exact evaluation of each greedy policy."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class PolicyIteration(Solver):
    """Howard's method: one linear solve a step, and few steps at any discount.

    It stops on the error bound, not on an unchanged policy, so ties cannot make it cycle.
    """

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Solve for the change in the values, which also corrects the last step's rounding."""
        return backup.values + problem.chain(backup.policy).solve(backup.residual), state


@dataclass(frozen=True)
class Direct(PolicyIteration):
    """Evaluate a policy by solving (I - γ P) V = R. Further steps only refine the rounding."""
