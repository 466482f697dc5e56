"""Elimination within a band around the diagonal, in time and memory linear in the states."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.fusion import as_one_kernel_on_cpu
from jaxmdp.core.numerics import take
from jaxmdp.core.pytrees import array, pytree, static
from jaxmdp.linear.chain import Inverse
from jaxmdp.linear.reduction import invert_by_reduction
from jaxmdp.linear.stencil import Stencil, stencil_of

# Up to this many comparisons a row, picking out each diagonal beats a scatter.
_COMPARISONS = 128
_LOW_RANK = 32
# The largest block of an elimination that stays in a core's cache.
_CACHED = 2**15
# From this many states on, going through them one by one is too slow for an accelerator.
_LONG = 256


@pytree
class Band:
    """The entries from `lower` places left of the diagonal to `upper` places right of it.

    Each is at least 1, which spares the loops a special case.
    """

    position: Int[Array, "*batch S"] | None = array(rank=1)
    """Where each state stands, if their own order is not the one used."""
    lower: int = static()
    upper: int = static()
    complete: bool = static()
    """Whether every transition is known to lie inside."""
    offsets: tuple[int, ...] | None = static()
    """If a few diagonals hold every transition, in the states' own order: which those are."""
    guessed: bool = static(default=False)
    """Whether it was chosen without seeing the pattern."""

    @property
    def work(self) -> int:
        """The time that a solve takes for each state, in entries of a sweep."""
        block = self.lower * self.upper
        return 40 + 12 * (self.lower + self.upper) + block * (3 if block > _CACHED else 1) // 2

    def misfits(
        self, weights: Float[Array, "S K"], columns: Int[Array, "S K"]
    ) -> Bool[Array, ""] | None:
        """For a guess: whether what lies outside is more than a few entries, or a few columns."""
        if not self.guessed:
            return None
        offsets = columns - jnp.arange(len(columns), dtype=columns.dtype)[:, None]
        outside = (weights != 0) & ((offsets < -self.lower) | (offsets > self.upper))
        first, last = (
            jnp.where(outside, columns, len(columns)).min(),
            jnp.where(outside, columns, 0).max(),
        )
        return (outside.sum() > _LOW_RANK) & (last - first > _LOW_RANK)

    def invert(
        self,
        weights: Float[Array, "S K"],
        columns: Int[Array, "S K"],
        stencil: Stencil | None = None,
        deficits: Float[Array, " S"] | None = None,
    ) -> Inverse:
        """(I - B)⁻¹, where B is the part in the band of a matrix, whose stencil may be known.

        Given `deficits`, the row sums of I - B, it uses GTH elimination.
        """
        states = jnp.arange(len(weights), dtype=jnp.int32)
        position, order = self.position, None
        if position is not None:
            order = jnp.zeros_like(states).at[position].set(states)
            weights, columns = take(weights, order), take(position, take(columns, order))
            deficits = None if deficits is None else take(deficits, order)
        if on_one_cpu() or len(states) < _LONG or deficits is not None:
            solve = _eliminated(*self._entries(weights, columns, stencil), deficits)
        else:
            solve = self._reduced(weights, columns)

        def inverse(b: Float[Array, " S"], transposed: bool) -> Float[Array, " S"]:
            x = solve(b if order is None else take(b, order), transposed)
            return x if position is None else take(x, position)

        return inverse

    def _reduced(self, weights: Array, columns: Array) -> Inverse:
        rows = lax.broadcasted_iota(jnp.int32, columns.shape, 0)
        inside = (rows - columns <= self.lower) & (columns - rows <= self.upper)
        entries = jnp.where(inside, weights.astype(jnp.float64), 0)
        return invert_by_reduction(entries, columns, max(self.lower, self.upper))

    def _entries(
        self, weights: Array, columns: Array, known: Stencil | None
    ) -> tuple[Array, Array]:
        """Of I - B: each row from the diagonal on, and each column beneath the diagonal."""
        lower, upper = self.lower, self.upper
        size, weights = len(weights), weights.astype(jnp.float64)
        if (lower + 1 + upper) * weights.shape[1] <= _COMPARISONS:
            offsets, zeros = range(-lower, upper + 1), jnp.zeros(size)
            known = known or stencil_of(weights, columns, offsets)
            diagonals = {d: -known.get(d, zeros).astype(jnp.float64) for d in offsets}
            beneath = [jnp.pad(diagonals[-d][d:], (0, min(d, size))) for d in range(1, lower + 1)]
            right = [1 + diagonals[0], *(diagonals[d] for d in range(1, upper + 1))]
            return jnp.stack(right, -1), jnp.stack(beneath, -1)
        rows = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], columns.shape)

        def collect(width: int, first: Array, second: Array) -> Array:
            cells = jnp.zeros((size, width)).at[first, second]
            return cells.add(-weights, mode="drop", wrap_negative_indices=False)

        right_side = collect(upper + 1, rows, columns - rows).at[:, 0].add(1)
        return right_side, collect(lower, columns, rows - columns - 1)


def _eliminated(rows: Array, columns: Array, deficits: Array | None) -> Inverse:
    if deficits is None:
        scale, below, right = as_one_kernel_on_cpu(_factor, rows, columns)
    else:
        scale, below, right = as_one_kernel_on_cpu(_factor_by_gth, rows[:, 1:], columns, deficits)

    def inverse(b: Float[Array, " S"], transposed: bool) -> Float[Array, " S"]:
        first, second = (right, below) if transposed else (below, right)
        return as_one_kernel_on_cpu(_substitute, first, scale, second, b)

    return inverse


def _factor(
    rows: Float[Array, "S upper+1"], columns: Float[Array, "S lower"]
) -> tuple[Float[Array, " S"], Float[Array, "S lower"], Float[Array, "S upper"]]:
    """L D U, as 1 / D and the bands of L and U. Diagonal dominance makes pivoting needless."""

    def eliminate(owed: Array, entries: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
        """`owed` is what earlier pivots subtract from the block whose corner is this pivot."""
        owed = jnp.pad(owed, ((0, 1), (0, 1)))
        row, column = entries[0] - owed[0], entries[1] - owed[1:, 0]
        scale = 1 / row[0]
        right = row[1:] * scale
        return owed[1:, 1:] + column[:, None] * right[None], (scale, column * scale, right)

    start = jnp.zeros((columns.shape[1], rows.shape[1] - 1))
    scale, below, right = lax.scan(eliminate, start, (rows, columns))[1]
    return scale, below, right


def _factor_by_gth(
    rows: Float[Array, "S upper"], columns: Float[Array, "S lower"], deficits: Float[Array, " S"]
) -> tuple[Float[Array, " S"], Float[Array, "S lower"], Float[Array, "S upper"]]:
    """Compute `_factor` from the off-diagonal entries and the row sums, without cancellation."""

    def eliminate(
        pending: tuple[Array, Array], entries: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        block, inherited = jnp.pad(pending[0], ((0, 1), (0, 1))), jnp.pad(pending[1], (0, 1))
        row, column = entries[0] - block[0, 1:], entries[1] - block[1:, 0]
        deficit = entries[2] + inherited[0]
        scale = 1 / (deficit - row.sum())
        right = row * scale
        block = block[1:, 1:] + column[:, None] * right[None]
        return (block, inherited[1:] - column * (deficit * scale)), (scale, column * scale, right)

    start = jnp.zeros((columns.shape[1], rows.shape[1])), jnp.zeros(columns.shape[1])
    scale, below, right = lax.scan(eliminate, start, (rows, columns, deficits))[1]
    return scale, below, right


def _substitute(
    below: Float[Array, "S m"], scale: Float[Array, " S"], right: Float[Array, "S n"], b: Array
) -> Float[Array, " S"]:
    def forward(owed: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        y = entries[0] - owed[0]
        return jnp.pad(owed[1:], (0, 1)) + entries[1] * y, y

    def backward(later: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        x = entries[0] - (entries[1] * later).sum()
        return jnp.concatenate([x[None], later[:-1]]), x

    y = lax.scan(forward, jnp.zeros(below.shape[1]), (b, below))[1]
    return lax.scan(backward, jnp.zeros(right.shape[1]), (y * scale, right), reverse=True)[1]
