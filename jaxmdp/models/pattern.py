"""Where the transitions of a sparse model lead."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import take
from jaxmdp.core.pytrees import array, pytree, static
from jaxmdp.linear.band_search import FEW_STATES
from jaxmdp.linear.banded import Band
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.dense import DenseChain
from jaxmdp.linear.doubling import DOUBLING_COST, invert_by_doubling
from jaxmdp.linear.implicit import BandedGTH, ImplicitChain
from jaxmdp.linear.sparse import gather_sums, list_sums, scatter_add
from jaxmdp.linear.stencil import Stencil, stencil_of, stencil_product


@pytree
class Pattern:
    """K successors for each state and action.

    A longer row goes on in extra lists, stored after the last state as if T more states followed.
    """

    next_states: Int[Array, "*batch S+T A K"] = array(rank=3)
    owners: Int[Array, "*batch T*A"] | None = array(rank=1)
    """The row that each extra list belongs to, numbered as in a flattened [S, A] table."""
    band: Band | None
    num_states: int = static()
    tail: int | None = static(default=None)
    """The entry from which each list leads to one state, as all demands above a stock do."""

    @property
    def offsets(self) -> tuple[int, ...] | None:
        """If a few diagonals hold every transition: which those are."""
        return None if self.band is None or self.owners is not None else self.band.offsets

    def fits_structure(self) -> Bool[Array, "S+T A K"]:
        """Whether each successor is where `tail` and a complete `band` say that it is."""
        targets = self.next_states
        fits = jnp.ones(targets.shape, bool)
        if self.tail is not None:
            is_before_tail = (jnp.arange(targets.shape[-1]) < self.tail)[None, None]
            fits &= is_before_tail | (targets == targets[..., self.tail, None])
        if self.band is None or not self.band.complete or self.owners is not None:
            return fits
        origins = jnp.arange(self.num_states, dtype=targets.dtype)
        if self.band.position is not None:
            origins, targets = self.band.position, take(self.band.position, targets)
        distances = targets - origins[:, None, None]
        if self.offsets is None:
            return fits & (distances >= -self.band.lower) & (distances <= self.band.upper)
        return fits & functools.reduce(jnp.logical_or, [distances == x for x in self.offsets])

    def fold(self, sums: Float[Array, "S+T A"], how: str = "add") -> Float[Array, "S A"]:
        """Each row's total over its lists, or their "min" or "max"."""
        if self.owners is None:
            return sums
        own, extra = jnp.split(sums, [self.num_states])
        combine = getattr(own.ravel().at[self.owners], how)
        return combine(extra.ravel(), mode="clip").reshape(own.shape)

    def row_sums(self, *terms: Float[Array, "S+T A K"]) -> tuple[Float[Array, "S A"], ...]:
        """The sum of each term over each row."""
        return tuple(map(self.fold, list_sums(*terms)))

    def spread(self, table: Array) -> Array:
        """For each list, its row's entry of an [S, A] table."""
        if self.owners is None:
            return table
        return jnp.concatenate(
            [table, take(table.ravel(), self.owners).reshape(-1, table.shape[1])]
        )

    def chain(self, weights: Float[Array, "S+T 1 K"], stencil: Stencil | None = None) -> Chain:
        """The chain with these entries, for a pattern with one action. A stencil may be known."""
        size, length = self.num_states, weights.shape[-1]
        entries, columns = weights[:, 0], self.next_states[:, 0]
        if size <= FEW_STATES:
            return DenseChain(self._as_matrix(entries), None, False)

        def listed_product(x: Array, transposed: bool) -> Array:
            if transposed:
                return scatter_add(
                    jnp.zeros_like(x), entries, columns, self.spread(x[:, None])[:, 0]
                )
            return self.fold(gather_sums(entries, columns, x)[:, None])[:, 0]

        if self.offsets is not None and len(self.offsets) <= 3 * length <= 48:
            product, margin = stencil_product(stencil or stencil_of(entries, columns, self.offsets))
        else:
            product, margin = listed_product, 0
        chain = functools.partial(ImplicitChain, product, length, margin=margin)

        if length == 1 and self.owners is None:
            invert = functools.partial(invert_by_doubling, entries[:, 0], columns[:, 0])
            return chain(invert, True, DOUBLING_COST)
        if self.band is None:
            return chain()
        exact = self.band.complete and self.owners is None
        cost = self.band.work * size // (weights.size + 2 * size) * (1 if exact else 8)
        invert = functools.partial(self.band.invert, entries[:size], columns[:size], stencil)
        misfit = self.band.misfits(entries[:size], columns[:size])
        gth = BandedGTH(invert, (self.band.lower, self.band.upper)) if exact else None
        return chain(invert, exact, max(cost, 1), misfit, gth=gth)

    def _as_matrix(self, entries: Float[Array, "S+T K"]) -> Float[Array, "S S"]:
        size = self.num_states
        hits = self.next_states == jnp.arange(size, dtype=jnp.int32)[None, :, None]
        (rows,) = list_sums(jnp.where(hits, entries[:, None], 0))
        return rows if self.owners is None else rows[:size].at[self.owners].add(rows[size:])

    def with_lists(self, next_states: Array, owners: Array | None) -> "Pattern":
        """A pattern of some of these transitions, which the same band therefore holds."""
        return dataclasses.replace(self, next_states=next_states, owners=owners, tail=None)
