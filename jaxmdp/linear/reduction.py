"""(I - B) x = b for a band B, by parallel cyclic reduction.

It does more arithmetic than elimination, but in log S wide turns rather than S narrow ones.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.numerics import matmul
from jaxmdp.linear.chain import Inverse

_Blocks = Float[Array, "n m m"]
# The block rows of `before @ x[i - stride] + x[i] + after @ x[i + stride] = right`.
_System = tuple[_Blocks, _Blocks, Float[Array, "n m 1"]]


def invert_by_reduction(
    entries: Float[Array, "S K"], columns: Int[Array, "S K"], reach: int
) -> Inverse:
    """(I - B)⁻¹, where B has these entries, and those not within `reach` are zero."""
    size = len(entries)
    firsts = (jnp.arange(size, dtype=columns.dtype) // reach - 1) * reach

    # Row by row, so that states split between devices stay where they are.
    def lay_out(places: Int[Array, " K"], row: Float[Array, " K"]) -> Array:
        return jnp.zeros(3 * reach).at[places].add(-row, mode="drop", wrap_negative_indices=False)

    table = jax.vmap(lay_out)(columns - firsts[:, None], entries)
    table = jnp.pad(table, ((0, -size % reach), (0, 0))).reshape(-1, reach, 3 * reach)
    before, own, after = jnp.split(table, 3, -1)

    def inverse(b: Float[Array, " S"], transposed: bool) -> Float[Array, " S"]:
        if transposed:
            return _reduce(jnp.roll(after, 1, 0).mT, own.mT, jnp.roll(before, -1, 0).mT, b)
        return _reduce(before, own, after, b)

    return inverse


def _reduce(before: _Blocks, own: _Blocks, after: _Blocks, b: Array) -> Float[Array, " S"]:
    count, reach, _ = own.shape
    identity = jnp.eye(reach)[None]

    def scaled(own: Array, system: _System) -> _System:
        inverse = jnp.linalg.inv(identity + own)
        return matmul(inverse, system[0]), matmul(inverse, system[1]), matmul(inverse, system[2])

    def double_stride(turn: Array, system: _System) -> _System:
        # Where a roll wraps around, it meets a block of zeros.
        earlier = [-matmul(system[0], jnp.roll(part, 1 << turn, 0)) for part in system]
        later = [-matmul(system[1], jnp.roll(part, -(1 << turn), 0)) for part in system]
        right = system[2] + earlier[2] + later[2]
        return scaled(earlier[1] + later[0], (earlier[0], later[1], right))

    right = jnp.pad(b, (0, count * reach - len(b))).reshape(count, reach, 1)
    start = scaled(own, (before, after, right))
    return lax.fori_loop(0, (count - 1).bit_length(), double_stride, start)[2].ravel()[: len(b)]
