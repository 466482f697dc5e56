"""Partial evaluation of each greedy policy."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.core.inputs import check_count
from jaxmdp.linear.series import partial_sums
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class ModifiedPolicyIteration(Solver):
    """After each backup, sweep the greedy policy's chain a fixed number of times.

    Args:
        sweeps: The number of sweeps a step. Each reads one action's share of the transitions.
            With 0, this is value iteration.
    """

    sweeps: int = 20

    def __post_init__(self) -> None:
        check_count("sweeps", self.sweeps, least=0)

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Add the next terms of the series for the greedy policy's values."""
        residual, chain = backup.residual, problem.chain(backup.policy)
        start = residual + chain.apply(residual) if self.sweeps % 2 else residual
        return backup.values + partial_sums(chain, residual, start, self.sweeps // 2)[1], state


@dataclass(frozen=True)
class Neumann(ModifiedPolicyIteration):
    """Evaluate a policy by the series R + γ P R + (γ P)² R + ...

    Args:
        sweeps: The number of terms to add between checks of the bound.
    """
