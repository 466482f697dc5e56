"""Second copies of successor lists, which solvers read faster. They carry no derivatives.

Each adds up the entries that lead to one state, in float64, and so rounds once more.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxmdp.core.numerics import lone_row_sums, take
from jaxmdp.core.pytrees import array, pytree, static
from jaxmdp.linear.stencil import Stencil, stencil_of, stencil_product
from jaxmdp.models.pattern import Pattern

# Diagonals are kept for members with so many probabilities. Fewer gain nothing; more cost memory.
_FEWEST, _MOST = 2**14, 2**22


@pytree
class Merged:
    """Lists in which one entry stands for the whole tail."""

    next_states: Int[Array, "*batch S+T A tail+1"] = array(rank=3)
    probs: Float[Array, "*batch S+T A tail+1"] = array(rank=3)

    @classmethod
    def of(cls, next_states: Array, probs: Array, tail: int) -> "Merged":
        """Add up each list from entry `tail` on."""
        in_tail = lax.broadcasted_iota(jnp.int32, probs.shape, probs.ndim - 1) >= tail
        mass = lone_row_sums(jnp.where(in_tail, probs.astype(jnp.float64), 0)).astype(probs.dtype)
        merged = jnp.concatenate([probs[..., :tail], mass[..., None]], -1)
        return cls(next_states[..., : tail + 1], merged)


@pytree
class Diagonals:
    """The few diagonals that hold all transitions. With states last, backups need no gather."""

    table: Float[Array, "*batch D A S"] = array(rank=3)
    offsets: tuple[int, ...] = static()

    @classmethod
    def of(cls, next_states: Array, probs: Array, offsets: tuple[int, ...]) -> "Diagonals":
        """Pick out the diagonals at these offsets."""
        weights, columns = jnp.broadcast_arrays(probs.astype(jnp.float64), next_states)
        stencil = stencil_of(weights.swapaxes(-3, -2), columns.swapaxes(-3, -2), offsets)
        return cls(jnp.stack(list(stencil.values()), -3).astype(probs.dtype), offsets)

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ p v', in the dtype of the values."""
        product, _ = stencil_product(dict(zip(self.offsets, self.table, strict=True)))
        return product(values[None], False).T

    def chosen(
        self, actions: Int[Array, " S"], scale: Float[Array, " S"], dtype: DTypeLike
    ) -> Stencil:
        """The diagonals of a policy's chain, with each row times its scale."""
        places = jnp.arange(len(actions), dtype=jnp.int32) + len(actions) * actions

        def diagonal(number: int) -> Array:
            entries = take(self.table.ravel(), places + number * self.table[0].size)
            return jnp.where(scale == 0, 0, scale * entries).astype(dtype)

        return {offset: diagonal(number) for number, offset in enumerate(self.offsets)}


def lay_out(pattern: Pattern, probs: Float[Array, "*batch S+T A K"]) -> Merged | Diagonals | None:
    """The layout that suits a pattern, if any does."""
    probs, offsets = lax.stop_gradient(probs), pattern.offsets
    states, actions, length = probs.shape[-3:]
    is_medium = _FEWEST <= states * actions * length <= _MOST
    with jax.enable_x64(True):
        if pattern.tail is not None:
            return Merged.of(pattern.next_states, probs, pattern.tail)
        if offsets is not None and len(offsets) <= 2 * length <= 32 and is_medium:
            return Diagonals.of(pattern.next_states, probs, offsets)
    return None
