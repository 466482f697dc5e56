"""Backing up first the states that need it most."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.bellman.in_place import back_up_state
from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.core.fusion import as_one_kernel_on_cpu
from jaxmdp.core.numerics import finite
from jaxmdp.core.tables import Table, entry, put
from jaxmdp.models.rows import Index
from jaxmdp.solvers.base import Solver

_MOST_TRANSITIONS = 2**27


class _Predecessors(NamedTuple):
    """The transitions into state s are those from `firsts[s]` to `firsts[s + 1]`."""

    firsts: Int[Array, " S+1"]
    origins: Int[Array, " N"]
    weights: Float[Array, " N"]


class _Queue(NamedTuple):
    """Priorities in √S blocks, with the largest of each, so that raising one takes no search."""

    priorities: Float[Array, " S"]
    tops: Float[Array, " blocks"]

    def raised(self, state: Index, amount: Float[Array, ""]) -> "_Queue":
        priorities = put(self.priorities, state, entry(self.priorities, state) + amount)
        block = lax.div(state, jnp.int32(len(self.tops)))
        top = jnp.maximum(entry(self.tops, block), entry(priorities, state))
        return _Queue(priorities, put(self.tops, block, top))

    def cleared(self, state: Index) -> "_Queue":
        priorities = put(self.priorities, state, jnp.zeros(()))
        block = lax.div(state, jnp.int32(len(self.tops)))
        top = _Queue(priorities, self.tops).largest_in(block)[0]
        return _Queue(priorities, put(self.tops, block, top))

    def first(self) -> tuple[Float[Array, ""], Index]:
        return self.largest_in(best_actions(self.tops[None]).policy[0])

    def largest_in(self, block: Index) -> tuple[Float[Array, ""], Index]:
        size = len(self.tops)
        best = best_actions(entry(self.priorities.reshape(size, size), block)[None])
        return best.values[0], block * size + best.policy[0]


# The values, the queue, its first priority and state, and the number of backups.
_Progress = tuple[Table, _Queue, Array, Index, Array]


@dataclass(frozen=True)
class PrioritizedSweeping(Solver):
    """Back up the state with the largest bound on its residual, then raise its predecessors'.

    A step is up to S such backups. It pays when few states change at a time, as after a small edit
    to a solved model. It lists every predecessor, so it takes models of up to 2²⁷ transitions.
    """

    def init(self, problem: Problem, backup: Backup) -> _Predecessors:
        """Sort the transitions by where they lead."""
        if (count := problem.transitions.size) > _MOST_TRANSITIONS:
            raise ValueError(
                f"PrioritizedSweeping takes {_MOST_TRANSITIONS:,} transitions, not {count:,}. "
                "Use GaussSeidel or Auto"
            )
        size, (pattern, probs) = len(backup.values), problem.transitions.rows().whole()
        used = jnp.where(problem.rewards == -jnp.inf, 0, problem.discounts[:, None])
        weights = finite(probs) * pattern.spread(used)[..., None]
        origins = pattern.spread(lax.broadcasted_iota(jnp.int32, used.shape, 0))[..., None]
        tables = jnp.where(weights > 0, pattern.next_states, size), origins, weights
        targets, origins, weights = lax.sort([x.ravel() for x in jnp.broadcast_arrays(*tables)])
        firsts = jnp.searchsorted(targets, jnp.arange(size + 1, dtype=jnp.int32))
        return _Predecessors(firsts, origins, weights)

    def step(
        self, problem: Problem, backup: Backup, state: _Predecessors
    ) -> tuple[Float[Array, " S"], _Predecessors]:
        """Work through the queue, which starts from the true residuals."""
        size, rows = len(backup.values), problem.transitions.rows().indexed()
        side = math.isqrt(size - 1) + 1
        priorities = jnp.pad(jnp.abs(backup.residual).astype(jnp.float64), (0, side**2 - size))

        def update(carry: _Progress) -> _Progress:
            table, queue, _, chosen, count = carry
            values = table.settled()
            value = back_up_state(problem, rows, values, chosen).values
            change = jnp.abs(value - entry(values, chosen))

            def pass_on(i: Index, queue: _Queue) -> _Queue:
                return queue.raised(entry(state.origins, i), change * entry(state.weights, i))

            ends = entry(state.firsts, chosen), entry(state.firsts, chosen + 1)
            queue = lax.fori_loop(*ends, pass_on, queue.cleared(chosen))
            priority, following = queue.first()
            return Table(values, chosen, value), queue, priority, following, count + 1

        def work(values: Array, queue: _Queue) -> Array:
            start = Table.of(values), queue, *queue.first(), jnp.int32(0)
            return lax.while_loop(lambda c: (c[2] > 0) & (c[4] < size), update, start)[0].settled()

        queue = _Queue(priorities, priorities.reshape(side, side).max(-1))
        return as_one_kernel_on_cpu(work, backup.values.astype(jnp.float64), queue), state
