"""(I - M) x = b by BiCGStab on blocks of the Neumann series, checked by its true residual."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import ROUNDOFF_64, finite, magnitude, row_sums, scrambled, when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.gmres import BASIS_SIZE, run_gmres_cycle
from jaxmdp.linear.series import block_length, series_block

# The sweeps of a first attempt, and of all attempts together.
_FIRST_BUDGET, _UNLIMITED = 2**11, 2**29
# BiCGStab needs about four products per unit of rank, unless rounding makes it stall.
_FIRST_LOW_RANK_BUDGET = 4 * BASIS_SIZE
# The series is abandoned if so many terms, plus 16 per state, shrink the residual by less than this
# fraction. At that rate it would need more than `_UNLIMITED` terms.
_STAGNATION_BUDGET, _MIN_PROGRESS = 2**16, 2.0**-10
# Past this growth of the residual, rounding has taken the digits that the answer needs.
_BREAKDOWN = 2.0**30

Rows = Float[Array, "*K S"]


class _Attempt(NamedTuple):
    x: Rows
    residual: Rows
    spent: Int[Array, ""]
    budget: Int[Array, ""]
    plain: Bool[Array, ""]
    uses_gmres: Bool[Array, ""]
    done: Bool[Array, "*K 1"]


def converge(
    chain: Chain,
    b: Rows,
    accuracy: Float[Array, ""] | float = 0.0,
    start: Rows | None = None,
    limit: int = _UNLIMITED,
    block: int | None = None,
    is_low_rank: Bool[Array, ""] | None = None,
) -> Rows:
    """Solve in float64 until the residual is small or lost in rounding. Failure gives NaN.

    Whenever an attempt does not halve the residual, the next is twice as long and by the other
    method: BiCGStab, or the plain series. The solve fails if the series stagnates too.

    Args:
        chain: M.
        b: The right-hand sides.
        accuracy: The residual to aim for, relative to each right-hand side.
        start: A first guess.
        limit: About the most sweeps to spend.
        block: The sweeps between two steps of BiCGStab, if not the usual number.
        is_low_rank: If given, whether M has low rank. GMRES then follows an unfinished attempt.
    """
    scale = _largest(b).astype(jnp.float64)
    scale = jnp.where(scale > 0, scale, 1)
    right, wanted = b / scale, jnp.maximum(accuracy, jnp.finfo(b.dtype).eps).astype(jnp.float64)

    def small(x: Rows, residual: Rows) -> Array:
        return _largest(residual) <= jnp.maximum(wanted, 4 * ROUNDOFF_64 * _largest(x))

    def unfinished(attempt: _Attempt) -> Array:
        hopeful = ~attempt.done & jnp.isfinite(_largest(attempt.residual))
        return hopeful.any() & (attempt.spent < limit)

    def retry(last: _Attempt) -> _Attempt:
        size, budget = _largest(last.residual), jnp.minimum(last.budget, limit - last.spent)
        goal = jnp.where(
            last.done, jnp.inf, jnp.clip(wanted / 2, 8 * ROUNDOFF_64 * size, size / 32)
        )
        found = _bicgstab(
            chain,
            last.residual,
            goal,
            jnp.where(last.uses_gmres, 0, budget),
            last.plain,
            block or block_length(chain, b.shape[-1]),
        )
        if is_low_rank is not None:
            found = when(last.uses_gmres, lambda start: _run_gmres(chain, start, goal), found)
        is_series = last.plain & ~last.uses_gmres
        x = last.x + found.best
        residual = right + (chain.apply(x) - x)
        halved = _largest(residual) < size / 2
        keep = ~last.done & (is_series | (_largest(residual) < size))
        # If the method's own residual fell and the true one did not, what is left is rounding.
        done = last.done | (keep & small(x, residual)) | (~halved & (found.least < size / 16))
        stalled = (~done & ~halved).any()
        uses_gmres = last.uses_gmres & ~stalled
        if is_low_rank is not None:
            uses_gmres |= is_low_rank & ~last.uses_gmres & (found.least > goal).any()
        stalled &= ~last.uses_gmres
        is_stagnant = is_series & (budget >= min(_STAGNATION_BUDGET + 16 * b.shape[-1], _UNLIMITED))
        is_stagnant &= (~done & (jnp.abs(_largest(residual) - size) < _MIN_PROGRESS * size)).any()
        spent = last.spent + jnp.where(stalled, budget, found.sweeps + 1)
        return _Attempt(
            jnp.where(keep, x, last.x),
            jnp.where(keep, residual, last.residual),
            jnp.where(is_stagnant, limit, spent),
            jnp.where(stalled, 2 * last.budget, last.budget),
            jnp.where(last.uses_gmres, last.plain & ~uses_gmres, stalled & ~last.plain),
            uses_gmres,
            done,
        )

    x = jnp.zeros_like(right) if start is None else start / scale
    residual = right if start is None else right + (chain.apply(x) - x)
    budget, no = jnp.int32(_FIRST_BUDGET), jnp.array(False)
    if is_low_rank is not None:
        budget = jnp.where(is_low_rank, _FIRST_LOW_RANK_BUDGET, budget)
    first = _Attempt(x, residual, jnp.int32(0), budget, no, no, _largest(residual) <= wanted)
    last = lax.while_loop(unfinished, retry, first)
    return jnp.where(last.done, last.x * scale, jnp.nan).astype(b.dtype)


class _Iterate(NamedTuple):
    x: Rows
    residual: Rows
    direction: Rows
    rho: Float[Array, "*K 1"]
    size: Float[Array, "*K 1"]
    best: Rows
    least: Float[Array, "*K 1"]
    sweeps: Int[Array, ""]


def _bicgstab(
    chain: Chain, b: Rows, goal: Float[Array, "*K 1"], budget: Array, plain: Array, block: int
) -> _Iterate:
    """Iterate, keeping the x with the least residual as `best`. `plain` just sums the series."""
    # The usual shadow vector, b, breaks down at once for the gradient of one state's value.
    shadow = jnp.broadcast_to(scrambled(b.shape[-1]) - 0.25, b.shape)

    def unfinished(now: _Iterate) -> Array:
        alive = now.size < _BREAKDOWN * now.least
        return ((now.least > goal) & alive).any() & (now.sweeps < budget)

    def advance(now: _Iterate) -> _Iterate:
        first, first_effect = series_block(chain, now.direction, block, 1 / 2)
        alpha = jnp.where(plain, 1, finite(now.rho / _dots(shadow, first_effect)[0]))
        halfway = now.residual - alpha * first_effect
        second, second_effect = series_block(chain, halfway, block, 1 / 2)
        omega = jnp.where(
            plain, 1, finite(jnp.divide(*_dots(second_effect, halfway, second_effect)))
        )
        x, residual = now.x + alpha * first + omega * second, halfway - omega * second_effect
        (rho,), size = _dots(shadow, residual), _largest(residual)
        beta = jnp.where(plain, 0, finite(rho / now.rho * alpha / omega))
        direction = residual + beta * (now.direction - omega * first_effect)
        intact = now.size < _BREAKDOWN * now.least
        better = plain | (intact & (size < now.least))
        size = jnp.where(intact, size, jnp.inf)
        best, least = jnp.where(better, x, now.best), jnp.where(better, size, now.least)
        return _Iterate(x, residual, direction, rho, size, best, least, now.sweeps + 2 * block)

    zeros, size = jnp.zeros_like(b), _largest(b)
    start = _Iterate(zeros, b, b, _dots(shadow, b)[0], size, zeros, size, jnp.int32(0))
    return lax.while_loop(unfinished, advance, start)


def _run_gmres(chain: Chain, start: _Iterate, goal: Float[Array, "*K 1"]) -> _Iterate:
    """Run a cycle from zero for one row at a time, so that memory holds a single basis."""
    rows = start.residual.reshape(-1, start.residual.shape[-1]), goal.ravel()
    x, size = lax.map(lambda row: run_gmres_cycle(chain, *row), rows)
    return start._replace(
        best=x.reshape(start.x.shape), least=size.reshape(goal.shape), sweeps=jnp.int32(BASIS_SIZE)
    )


def _dots(vector: Rows, *others: Rows) -> list[Float[Array, "*K 1"]]:
    return [total[..., None] for total in row_sums(*(vector * other for other in others))]


def _largest(vector: Rows) -> Float[Array, "*K 1"]:
    return magnitude(vector)[..., None]
