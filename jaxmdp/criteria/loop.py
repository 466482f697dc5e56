"""The one loop, in which a solver proposes values and a criterion judges them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.bellman.screening import Screened, back_up_first, back_up_next
from jaxmdp.core.lanes import while_each
from jaxmdp.core.pytrees import array, pytree, static
from jaxmdp.criteria.solution import Status
from jaxmdp.criteria.watch import Watch
from jaxmdp.solvers.base import Solver

RUNNING = -1
_RELATIVE_TOLERANCE = {"float64": 1e-9, "float32": 1e-5}


def get_relative_tolerance(dtype: jnp.dtype) -> float:
    """Return the default tolerance per unit of the largest absolute value."""
    return _RELATIVE_TOLERANCE[dtype.name] * (1 - 2**-12)


@pytree
class Options:
    """How to run a solve."""

    tol: Float[Array, "*batch"] | None = array(rank=0)
    max_steps: Int[Array, "*batch"] | None = array(rank=0)
    init: Float[Array, "*batch S"] | None = array(rank=1)
    solver: Solver = static()
    history: int = static()
    progress: bool = static()
    watch: Watch | None = None

    @property
    def step_limit(self) -> Int[Array, ""]:
        """`max_steps`, or the most that can be counted."""
        return jnp.int32(2**31 - 1) if self.max_steps is None else self.max_steps

    def tolerance(self, dtype: jnp.dtype, size: Array, least: Array | float) -> Float[Array, ""]:
        """The user's tolerance, or the default for an answer of this size but at least `least`."""
        if self.tol is not None:
            return self.tol
        return jnp.maximum(get_relative_tolerance(dtype) * size, least)

    def first_status(self, valid: Bool[Array, ""]) -> Int[Array, ""]:
        """`RUNNING`, unless the model or the tolerance is invalid."""
        valid = valid if self.tol is None else valid & (self.tol > 0)
        return status_of([(~valid, Status.INVALID_INPUT)])


def status_of(endings: Sequence[tuple[Bool[Array, ""], Any]]) -> Int[Array, ""]:
    """The reason beside the first condition that holds, or `RUNNING`."""
    status = jnp.int32(RUNNING)
    for ended, reason in reversed(endings):
        status = jnp.where(ended, jnp.int32(reason), status)
    return status


def iterate[T](
    solver: Solver,
    problem: Problem,
    start: Float[Array, " S"] | None,
    judge: Callable[[Array, Screened, T, int], tuple[Backup, T, Bool[Array, ""]]],
    record: T,
    relative: bool = False,
) -> tuple[Backup, T]:
    """Step a solver from `start`, or from zero, until the judge says to stop.

    `judge(values, backed_up, record, new_steps)` returns a `Backup`, a record, and whether to stop.
    With `relative`, each proposal is shifted to be 0 in the first state.
    """
    dtype, shape = problem.discount.dtype, problem.rewards.shape[:1]

    def step(carry: tuple[Backup, T, Array, Any, Any]) -> tuple[Backup, T, Array, Any, Any]:
        backup, record, _, leads, state = carry
        values, state = solver.step(problem, backup, state)
        if jnp.shape(values) != shape:
            raise TypeError(f"a solver must propose one value a state, not {jnp.shape(values)}")
        values = (values - values[0] if relative else values).astype(dtype)
        found = back_up_next(problem, backup, leads, values)
        return *judge(values, found, record, 1), found.leads, state

    found = back_up_first(problem, start)
    first = judge(jnp.zeros(shape, dtype) if start is None else start, found, record, 0)
    carry = *first, found.leads, solver.init(problem, first[0])
    return while_each(lambda carry: ~carry[2], step, carry, solver.steps_per_check)[:2]
