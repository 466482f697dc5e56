"""Backing up one state at a time, each from the latest values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.bellman.choice import Choice
from jaxmdp.bellman.problem import Problem
from jaxmdp.core.fusion import as_one_kernel_on_cpu, touch
from jaxmdp.core.tables import Table, entry
from jaxmdp.linear.sparse import gather_sums
from jaxmdp.models.rows import Index, Rows, Successors


def back_up_state(problem: Problem, rows: Rows, values: Float[Array, " S"], state: Index) -> Choice:
    """The best value and action of one state, at the cost of its own transitions."""
    actions = jnp.arange(rows.num_actions, dtype=jnp.int32)

    def expect(successors: Successors) -> Array:
        return touch(lambda values, to, probs: gather_sums(probs, to, values), values, *successors)

    def add(total: Array, action: Index, successors: Successors) -> Array:
        return total + jnp.where(actions == action, expect(successors), 0)

    expected = rows.fold_extra(state * len(actions), len(actions), add, expect(rows.read(state)))
    own = problem.restricted(lambda table: entry(table, state)[None])
    return jax.tree.map(lambda x: x[0], own.choose(own.add_rewards(expected[None])))


def sweep_in_place(
    problem: Problem, values: Float[Array, " S"], order: Callable[[Index], Index], count: int
) -> Float[Array, " S"]:
    """Back up the states `order(0)` to `order(count - 1)` in turn, in float64."""
    rows = problem.transitions.rows().indexed()

    def sweep(values: Array) -> Array:
        def update(turn: Int[Array, ""], table: Table) -> Table:
            values, state = table.settled(), order(turn)
            return Table(values, state, back_up_state(problem, rows, values, state).values)

        return lax.fori_loop(jnp.int32(0), jnp.int32(count), update, Table.of(values)).settled()

    return as_one_kernel_on_cpu(sweep, values.astype(jnp.float64)).astype(values.dtype)
