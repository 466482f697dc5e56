"""What a solver is."""

import abc
from typing import Any, ClassVar

from jax import Array
from jaxtyping import Float

from jaxmdp.bellman.problem import Backup, Problem


class Solver(abc.ABC):
    """An algorithm that proposes values for one MDP.

    The engine backs each proposal up, bounds its error, decides when to stop, and supplies batching
    and derivatives. A solver is part of the compiled program, so it must be hashable: write it as
    a frozen dataclass of its options.
    """

    steps_per_check: ClassVar[int] = 1
    """On an accelerator, how many steps may run before the host asks whether to stop."""

    def init(self, problem: Problem, backup: Backup) -> Any:
        """The pytree that `step` carries. Called again whenever the problem is restated."""
        return None

    @abc.abstractmethod
    def step(self, problem: Problem, backup: Backup, state: Any) -> tuple[Float[Array, " S"], Any]:
        """The next values and state, given the backup of the previous values."""
