"""What the linear solvers need from a Markov chain."""

from collections.abc import Callable
from typing import Protocol, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

# A matrix times a vector or, if the flag is set, its transpose times the vector.
Product = Callable[[Float[Array, " S"], bool], Float[Array, " S"]]
# The product with (I - M)⁻¹, in float64.
Inverse = Product


class Chain(Protocol):
    """A non-negative matrix M: the transitions of one policy, times the discount."""

    def apply(self, x: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """M x."""
        ...

    def solve(self, b: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """The x with (I - M) x = b, by a direct method if there is one."""
        ...

    def transpose(self) -> Self:
        """The chain with M transposed."""
        ...

    @property
    def row_length(self) -> int:
        """The entries that `apply` reads for each state."""
        ...

    @property
    def margin(self) -> int:
        """The zeros that `apply` puts on each side of x, unless x comes with them."""
        ...

    @property
    def misfit(self) -> Bool[Array, ""] | None:
        """If only the numbers can tell: whether the direct method is of no use after all."""
        ...

    @property
    def solve_cost(self) -> int | None:
        """About how many calls of `apply` take as long as a direct `solve`, if there is one."""
        ...


def with_margin(x: Float[Array, "*K S"], margin: int) -> Float[Array, "*K S+2*margin"]:
    """x with so many zeros on each side."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(margin, margin)])
