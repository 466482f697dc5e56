"""The return from each of the first steps of an episode, once it is over."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.tables import Table, entry, put
from jaxmdp.learn.sampler import Move
from jaxmdp.models.rows import Index


class Trace(NamedTuple):
    """The steps that are kept, and the discounted sum of the rewards after them."""

    labels: Int[Array, "L+1 n"]
    rewards: Float[Array, " L+1"]
    length: Index
    tail: Float[Array, ""]
    weight: Float[Array, ""]
    """What a reward would now count for in the tail."""

    @classmethod
    def empty(cls, capacity: int, labels: int) -> "Trace":
        """Room for so many steps, each with so many integers."""
        room = jnp.zeros((capacity + 1, labels), jnp.int32), jnp.zeros(capacity + 1)
        return cls(*room, jnp.int32(0), jnp.zeros(()), jnp.ones(()))

    def extended(self, keep: Bool[Array, ""], labels: list[Index], move: Move) -> "Trace":
        """With one more step. Once one is not kept, no later one may be."""
        return Trace(
            put(self.labels, self.length, jnp.stack(labels)),
            put(self.rewards, self.length, move.reward),
            self.length + keep,
            jnp.where(keep, 0, self.tail + self.weight * move.reward),
            jnp.where(keep, 1, self.weight * move.discount),
        )

    def unwound(
        self,
        over: Bool[Array, ""],
        discount: Float[Array, ""],
        table: Table,
        credit: Callable[[Array, Array, Array], Array],
    ) -> tuple["Trace", Table]:
        """If the episode is over, go back through it and begin a new trace.

        A step's first label is a row of the table, which `credit(row, labels, return)` replaces.
        """

        def back(i: Index, carry: tuple[Table, Array]) -> tuple[Table, Array]:
            data, step = carry[0].settled(), self.length - 1 - i
            labels, total = (
                entry(self.labels, step),
                entry(self.rewards, step) + discount * carry[1],
            )
            return Table(data, labels[0], credit(entry(data, labels[0]), labels, total)), total

        count = jnp.where(over, self.length, 0)
        table = lax.fori_loop(jnp.int32(0), count, back, (table, self.tail))[0]
        return self._replace(length=self.length - count), table
