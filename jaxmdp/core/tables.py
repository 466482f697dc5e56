"""Reading and changing one row of a large array at each turn of a loop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jaxmdp.core.fusion import touch


class Table(NamedTuple):
    """An array, and a row that is still to be written to it.

    If a turn reads an array and then writes to it, XLA may copy all of it. A turn that begins
    with the last turn's write, and reads only afterwards, works in place.
    """

    data: Array
    place: Int[Array, ""]
    row: Array

    @classmethod
    def of(cls, data: Array) -> "Table":
        """The array, with nothing to change."""
        return cls(data, jnp.int32(0), data[0])

    def settled(self) -> Array:
        """The array with the row written."""
        return put(self.data, self.place, self.row)


def entry(table: Array, *index: Int[Array, ""]) -> Array:
    """`table[index]` for one position known to be in range."""

    def read(table: Array, *index: Array) -> Array:
        rest = table.shape[len(index) :]
        start = *index, *[jnp.zeros_like(index[0])] * len(rest)
        sizes = (1,) * len(index) + rest
        return lax.dynamic_slice(table, start, sizes, allow_negative_indices=False).reshape(rest)

    return touch(read, table, *index)


def put(table: Array, place: Int[Array, ""], row: Array) -> Array:
    """The array with one row replaced, at a place known to be in range."""

    def write(table: Array, place: Array, row: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, row, place, 0, allow_negative_indices=False)

    return touch(write, table, place, row.astype(table.dtype))
