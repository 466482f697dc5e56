"""x = b + P (x - x[0]) and its transpose, for a chain P that never ends.

These are the equations of a gain with its bias, and of a stationary law. They have one solution
exactly when P has one closed class. GTH elimination solves them however slowly P mixes. Where that
is expensive, the chain's own solvers go first, with a slight discount that refinement removes.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.core.numerics import ROUNDOFF_64, extremes, magnitude, row_sums, scrambled, when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.gth import invert_by_gth, is_gth_cheap, supports_gth
from jaxmdp.linear.resolvent import resolve
from jaxmdp.linear.verified import estimate_gth_roundoff, get_max_error, mask_inaccurate_rows

DISCOUNT = 1 - 2.0**-36
# A known solution must be found again to this accuracy.
_RECOVERY = 1e-6
# A row deficit that keeps GTH elimination finite, and changes only chains slower than its inverse.
_TINY_DEFICIT = 2.0**-900

Rows = Float[Array, "K S"]


@dataclasses.dataclass(frozen=True)
class _Relative:
    """The `Chain` M (I - 1 e₀ᵀ), which lacks M's eigenvalue near 1."""

    chain: Chain
    transposed: bool

    margin = 0

    def apply(self, x: Rows) -> Rows:
        if self.transposed:
            return _less_total(self.chain.transpose().apply(x), 1)
        return self.chain.apply(x - x[:, :1])

    def solve(self, b: Rows) -> Rows:
        if self.transposed:
            return self.chain.transpose().solve(_less_total(b, DISCOUNT))
        x = self.chain.solve(b)
        return (x - x[:, :1]) + (1 - DISCOUNT) * x[:, :1]

    def transpose(self) -> "_Relative":
        return _Relative(self.chain, not self.transposed)

    @property
    def row_length(self) -> int:
        return self.chain.row_length

    @property
    def misfit(self) -> Bool[Array, ""] | None:
        return self.chain.misfit

    @property
    def solve_cost(self) -> int | None:
        return self.chain.solve_cost


def solve_relative(
    build_chain: Callable[[float], Chain], b: Rows, transposed: bool, dtype: jnp.dtype
) -> Rows:
    """Solve for each row of b. The result is NaN if it is not unique, or inaccurate for `dtype`.

    `build_chain(discount)` returns the float64 chain `discount` × P.
    """
    chain, state_count = build_chain(DISCOUNT), b.shape[-1]

    def solve_by_gth(_: Rows) -> Rows:
        return _solve_by_gth(build_chain(1.0), b, transposed, get_max_error(dtype))

    if is_gth_cheap(chain, state_count):
        return solve_by_gth(b)
    x = _solve_by_refinement(chain, b, transposed)
    return when(jnp.isnan(x).any(), solve_by_gth, x) if supports_gth(chain, state_count) else x


def find_most_visited_state(
    chain: Chain, state_count: int
) -> tuple[Float[Array, " S"], Bool[Array, " S"], Bool[Array, ""]]:
    """Use GTH elimination to find a reference state, whose hitting times are short.

    Returns:
        Long-run visits from a uniform start, a mask of the state with the most, and whether every
        state reaches that one.
    """
    inverse = invert_by_gth(chain, jnp.full(state_count, _TINY_DEFICIT))
    visits = inverse(jnp.full((1, state_count), 1 / state_count), True)[0]
    states = jnp.arange(state_count, dtype=jnp.int32)
    is_reference = states == extremes(jnp.where(visits == extremes(visits)[1], states, -1))[1]
    lowest, highest = extremes(inverse(is_reference.astype(visits.dtype)[None], False)[0])
    return visits, is_reference, lowest > highest / 2


def _solve_by_gth(chain: Chain, b: Rows, transposed: bool, tolerance: float) -> Rows:
    """Solve with I - P + e eᵀ, where e marks the reference state. Its inverse maps e to ones."""
    state_count = b.shape[-1]
    _, is_reference, is_unique = find_most_visited_state(chain, state_count)
    deficits = is_reference.astype(b.dtype)
    inverse = invert_by_gth(chain, deficits)

    def sum_rows(x: Rows) -> Float[Array, "K 1"]:
        return row_sums(x)[0][:, None]

    if transposed:
        centered = _less_total(b, 1)
        solutions = inverse(jnp.concatenate([centered, jnp.abs(centered), deficits[None]]), True)
        y, amplified, visits = jnp.split(solutions, [len(b), 2 * len(b)])
        x = y + (sum_rows(b) - sum_rows(y)) * (visits / sum_rows(visits))
    else:
        visits = inverse(deficits[None], True)
        distribution = visits / sum_rows(visits)
        gain = sum_rows(distribution * b)
        # Centering twice removes the rounding of the gain, which hitting times would amplify.
        centered = (b - gain) - sum_rows(distribution * (b - gain))
        sizes = jnp.abs(centered) + sum_rows(distribution * jnp.abs(centered))
        bias, amplified = jnp.split(inverse(jnp.concatenate([centered, sizes]), False), 2)
        x = gain + (bias - bias[:, :1])
    error = jnp.where(is_unique, estimate_gth_roundoff(state_count) * magnitude(amplified), jnp.nan)
    return mask_inaccurate_rows(x, b, error, tolerance)


def _solve_by_refinement(chain: Chain, b: Rows, transposed: bool) -> Rows:
    """Solve with the chain `DISCOUNT` × P. Return NaN unless a known solution is recovered."""
    relative = _Relative(chain, transposed)
    known = scrambled(b.shape[-1])[None]
    found = _refine(relative, known - relative.apply(known) / DISCOUNT)
    unique = magnitude(found - known, axes=2) <= _RECOVERY
    # An iterative method would never finish equations that have no solution.
    return jnp.where(unique, _refine(relative, jnp.where(unique, b, 0)), jnp.nan)


def _refine(relative: _Relative, b: Rows) -> Rows:
    def improve(carry: tuple[Rows, Rows, Array]) -> tuple[Rows, Rows, Array]:
        x, last, _ = carry
        x = x + resolve(relative, last, jnp.array(2.0**-28))
        residual = b + (relative.apply(x) / DISCOUNT - x)
        size = magnitude(residual)
        helping = (size < magnitude(last) / 2) & (size > 4 * ROUNDOFF_64 * magnitude(x))
        return x, residual, helping.any()

    return lax.while_loop(lambda carry: carry[2], improve, (0 * b, b, jnp.array(True)))[0]


def _less_total(x: Rows, share: float) -> Rows:
    """x with a share of its sum taken from its first entry."""
    first = (jnp.arange(x.shape[-1]) == 0)[None]
    return jnp.where(first, x - share * x.sum(-1, keepdims=True), x)
