"""Products with a matrix that has few diagonals, as on a grid. They need no gather or scatter."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.numerics import add_up
from jaxmdp.linear.chain import Product, with_margin

# For each offset, the entry of each row that lies so far right of the main diagonal.
Stencil = dict[int, Float[Array, "*K S"]]


def stencil_of(
    weights: Float[Array, "*K S n"], columns: Int[Array, "*K S n"], offsets: Iterable[int]
) -> Stencil:
    """Some diagonals of a matrix that is held as lists."""
    distances = columns - lax.broadcasted_iota(columns.dtype, columns.shape, columns.ndim - 2)
    entries = [(weights[..., k], distances[..., k]) for k in range(weights.shape[-1])]
    return {
        offset: add_up([jnp.where(d == offset, w, 0) for w, d in entries]) for offset in offsets
    }


def stencil_product(stencil: Stencil) -> tuple[Product, int]:
    """The product with the matrix that has these diagonals, and the margin that x may come with."""
    size, margin = stencil[0].shape[-1], max(map(abs, stencil))

    def product(x: Float[Array, "*K S"], transposed: bool) -> Float[Array, "*K S"]:
        padded = with_margin(x, margin) if x.shape[-1] == size else x
        pairs = (_transpose(stencil) if transposed else stencil).items()
        return add_up([w.astype(x.dtype) * padded[..., margin + o :][..., :size] for o, w in pairs])

    return product, margin


def _transpose(stencil: Stencil) -> Stencil:
    return {-o: lax.pad(w, w.dtype.type(0), [(o, -o, 0)]) for o, w in stencil.items()}
