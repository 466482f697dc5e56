"""Sweeps that use each new value at once."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.in_place import sweep_in_place
from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.core.tables import entry
from jaxmdp.solvers.base import Solver


@dataclass(frozen=True)
class GaussSeidel(Solver):
    """Back up the states one by one, in place. A step is one sweep.

    Args:
        order: The states, each at least once; by default 0 to S - 1. It is best to put a state
            after those that it leads to.
    """

    order: Any = None

    def __post_init__(self) -> None:
        if self.order is not None:
            given = np.asarray(self.order)
            if given.ndim != 1 or given.dtype.kind not in "iu":
                raise ValueError(f"order must be a list of state numbers, not {self.order!r}")
            object.__setattr__(self, "order", tuple(given.tolist()))

    def step(
        self, problem: Problem, backup: Backup, state: None
    ) -> tuple[Float[Array, " S"], None]:
        """Sweep once."""
        size = len(backup.values)
        if self.order is None:
            return sweep_in_place(problem, backup.values, lambda turn: turn, size), state
        if (strays := np.setxor1d(self.order, np.arange(size))).size:
            fault = "lacks" if 0 <= strays[0] < size else "has"
            raise ValueError(f"order must list the states 0 to {size - 1}, but {fault} {strays[0]}")
        order = jnp.array(np.array(self.order, np.int32))
        return sweep_in_place(problem, backup.values, lambda i: entry(order, i), len(order)), state
