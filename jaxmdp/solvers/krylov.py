"""Evaluation of each greedy policy without a factorisation."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.linear.krylov import converge
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class Krylov(Solver):
    """Solve (I - γ P) V = R by a restarted Krylov method, with plain sweeps if that stalls."""

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Solve for the change in the values."""
        residual, shift = problem.remove_constant(backup)
        change = converge(problem.chain(backup.policy), residual, backup.accuracy(residual))
        return backup.values + shift + change, state
