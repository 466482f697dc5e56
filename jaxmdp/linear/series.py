"""The Neumann series b + M b + M² b + ..."""

from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.linear.chain import Chain, with_margin

Rows = Float[Array, "*K S"]


def block_length(chain: Chain, size: int) -> int:
    """The terms to add between two steps of a Krylov method, which cost more than a short sweep."""
    return 8 if size < 200 or chain.row_length <= 4 else 4 if chain.row_length <= 16 else 2


def partial_sums(
    chain: Chain, b: Rows, start: Rows, pairs: Int[Array, ""] | int
) -> tuple[Rows, Rows]:
    """The last two results of x ← b + M x, repeated `2 * pairs` times from `start`.

    Two buffers take turns, so that no sweep is followed by a copy.
    """
    margin, size = chain.margin, b.shape[-1]

    def sweep(x: Rows, into: Rows) -> Rows:
        found = b + chain.apply(x)
        return lax.optimization_barrier(lax.dynamic_update_slice_in_dim(into, found, margin, -1))

    def twice(_: Array, buffers: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        earlier = sweep(buffers[1], buffers[0])
        return earlier, sweep(earlier, buffers[1])

    padded = with_margin(start, margin)
    buffers = lax.fori_loop(0, pairs, twice, (padded, padded))
    return buffers[0][..., margin : margin + size], buffers[1][..., margin : margin + size]


def series_block(chain: Chain, b: Rows, count: int, last_share: float = 1) -> tuple[Rows, Rows]:
    """The sum x of `count` terms, which must be even, and (I - M) x.

    With only a share of the last term, the residual shrinks in a periodic chain too.
    """
    x, following = partial_sums(chain, b, last_share * b, count // 2)
    return x, b - (following - x)
