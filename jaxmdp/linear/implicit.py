"""A chain known only by its products with vectors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.core.numerics import when
from jaxmdp.linear.chain import Inverse, Product
from jaxmdp.linear.krylov import converge

# About what elimination itself reaches.
_ACCURACY = 2.0**-44


class BandedGTH(NamedTuple):
    """GTH elimination within a band that holds all of M."""

    invert: Callable[[Float[Array, " S"]], Inverse]
    """Takes the row deficits, as in `invert_by_gth`."""
    bandwidths: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class ImplicitChain:
    """A `Chain` that is solved by a direct method, an iterative one, or one helped by the other."""

    product: Product
    row_length: int
    invert: Callable[[], Inverse] | None = None
    """A direct method for M, or for a part of it."""
    exact: bool = False
    """Whether that method covers all of M."""
    solve_cost: int | None = None
    misfit: Bool[Array, ""] | None = None
    margin: int = 0
    transposed: bool = False
    gth: BandedGTH | None = None

    def apply(self, x: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """M x, where x may come with its margin."""
        return self._on_rows(self.product, x)

    def solve(self, b: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """The x with (I - M) x = b."""
        if self.invert is None:
            return converge(self, b)
        inverse: Callable[[Array], Array] = functools.partial(self._on_rows, self.invert())
        if self.misfit is not None:
            inverse = functools.partial(when, ~self.misfit, inverse)
        start = inverse(b.astype(jnp.float64))
        if self.exact:
            return start.astype(b.dtype)
        # What is left, such as a few resets, has low rank and takes a Krylov method few steps.
        rest = ImplicitChain(lambda x, _: x - inverse(x - self.apply(x)), self.row_length)
        is_low_rank = jnp.array(True) if self.misfit is None else ~self.misfit
        return converge(rest, start, _ACCURACY, block=2, is_low_rank=is_low_rank).astype(b.dtype)

    def transpose(self) -> "ImplicitChain":
        """The chain with M transposed."""
        return dataclasses.replace(self, transposed=not self.transposed)

    def _on_rows(self, function: Product, x: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        if x.size == x.shape[-1]:
            return function(x.ravel(), self.transposed).reshape(*x.shape[:-1], -1)
        return jnp.vectorize(lambda row: function(row, self.transposed), signature="(n)->(m)")(x)
