"""One member's transitions, read a state or a row at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.tables import entry
from jaxmdp.models.pattern import Pattern

Index = Int[Array, ""]
Successors = tuple[Int[Array, "*A K"], Float[Array, "*A K"]]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Lists of next states and probabilities, numbered as in a `Pattern`."""

    read: Callable[..., Successors]
    """`read(state)` gives the first list of each action, and `read(state, action)` of one."""
    num_states: int
    num_actions: int
    owners: Int[Array, " T*A"] | None = None
    index: tuple[Array, ...] = ()

    def whole(self) -> tuple[Pattern, Float[Array, "S+T A K"]]:
        """Every list."""
        extra = 0 if self.owners is None else len(self.owners) // self.num_actions
        states = jnp.arange(self.num_states + extra, dtype=jnp.int32)
        next_states, probs = jax.vmap(self.read)(states)
        return Pattern(next_states, self.owners, None, self.num_states), probs

    def one(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        """The next states and probabilities of one concrete row."""
        extra = np.flatnonzero(np.asarray(self.owners) == state * self.num_actions + action)
        more, places = np.divmod(extra, self.num_actions)
        index = np.r_[state, self.num_states + more], np.r_[action, places]
        next_states, probs = jax.vmap(self.read)(*(jnp.asarray(x, jnp.int32) for x in index))
        return np.ravel(next_states), np.ravel(probs)

    def indexed(self) -> "Rows":
        """The rows, ready for `fold_extra`. This sorts, so call it outside a loop."""
        if self.owners is None:
            return self
        owners, order = lax.sort_key_val(self.owners, jnp.arange(len(self.owners), dtype=jnp.int32))
        rows = jnp.arange(self.num_states * self.num_actions + 1, dtype=jnp.int32)
        return dataclasses.replace(self, index=(owners, order, jnp.searchsorted(owners, rows)))

    def fold_extra[T](
        self, row: Index, count: int, add: Callable[[T, Index, Successors], T], total: T
    ) -> T:
        """`add(total, action, list)` for each extra list of `count` rows, from `s * A + a` on."""
        if self.owners is None:
            return total
        owners, order, firsts = self.index

        def add_list(i: Index, total: T) -> T:
            state, action = divmod(entry(order, i), self.num_actions)
            successors = self.read(self.num_states + state, action)
            return add(total, entry(owners, i) % self.num_actions, successors)

        return lax.fori_loop(entry(firsts, row), entry(firsts, row + count), add_list, total)
