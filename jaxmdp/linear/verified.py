"""(I - M) x = b with an error estimate, for results that have no bound of their own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import ROUNDOFF_64, extremes, magnitude, row_sums, when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.gth import Rows, invert_by_gth, is_gth_cheap, supports_gth
from jaxmdp.linear.resolvent import resolve

_TARGET_ERRORS = {"float64": 1e-6, "float32": 1e-4}
# Where no method reaches the float64 target, an estimated relative error up to this is accepted.
_MAX_ERROR_64 = 1e-5


def get_target_error(dtype: jnp.dtype) -> float:
    """Return the estimated error, relative to the largest entry, that needs no further work."""
    return _TARGET_ERRORS[dtype.name]


def get_max_error(dtype: jnp.dtype) -> float:
    """Return the estimated error, relative to the largest entry, above which a result fails."""
    return max(get_target_error(dtype), _MAX_ERROR_64)


def estimate_gth_roundoff(state_count: int) -> float:
    """Estimate the error of a GTH solve per unit of (I - M)⁻¹ |b|."""
    return 4 * state_count**0.5 * ROUNDOFF_64


def solve_verified(
    chain: Chain,
    deficits: Float[Array, " S"],
    b: Rows,
    transposed: bool,
    *,
    accuracy: Float[Array, ""],
    start: Rows | None,
    is_well_conditioned: Bool[Array, ""],
    dtype: jnp.dtype,
) -> Rows:
    """Solve the system or its transpose. A row whose error exceeds `get_max_error` is NaN.

    Args:
        chain: M, in float64.
        deficits: 1 - Σ M for each row of M, with a small relative error.
        b: The right-hand sides.
        transposed: Whether to solve with the transpose of M.
        accuracy: The first residual to aim for, relative to each right-hand side.
        start: A first guess.
        is_well_conditioned: Whether that residual is known to imply a small error.
        dtype: The dtype in which the caller returns the result.
    """
    state_count, oriented = b.shape[-1], chain.transpose() if transposed else chain

    def solve_by_gth(_: Rows) -> Rows:
        inverse = invert_by_gth(chain, deficits)
        x, amplified = jnp.split(inverse(jnp.concatenate([b, jnp.abs(b)]), transposed), 2)
        error = estimate_gth_roundoff(state_count) * magnitude(amplified)
        return mask_inaccurate_rows(x, b, error, get_max_error(dtype))

    if is_gth_cheap(chain, state_count):
        x = when(is_well_conditioned, lambda _: resolve(oriented, b, accuracy, start), b)
        return when(~is_well_conditioned, solve_by_gth, x)
    target = get_target_error(dtype)
    x, error = solve_with_error_bound(oriented, b, accuracy, target, start, is_well_conditioned)
    if not supports_gth(chain, state_count):
        return mask_inaccurate_rows(x, b, error, get_max_error(dtype))
    is_accurate = is_well_conditioned | (error <= target * magnitude(x)).all()
    return when(~is_accurate, solve_by_gth, x)


def mask_inaccurate_rows(x: Rows, b: Rows, error: Float[Array, " K"], tolerance: float) -> Rows:
    """Replace a row by NaN if `error` exceeds `tolerance` times its largest entry in x and b."""
    scale = jnp.maximum(magnitude(x), magnitude(b))
    return jnp.where((error <= tolerance * scale)[:, None], x, jnp.nan)


def bound_solution(w: Rows, image: Rows, b: Rows) -> Float[Array, " K"]:
    """Bound max (I - M)⁻¹ b for b ≥ 0, given a rough solution w and its image (I - M) w."""
    holds = (image - 2 * ROUNDOFF_64 * w >= 0.75 * b) & (w >= 0)
    return magnitude(jnp.where(holds, w / 0.75, jnp.inf))


class _State(NamedTuple):
    stage: Int[Array, ""]
    """Even stages solve for x, and odd stages for its error."""
    right_side: Rows
    accuracy: Float[Array, ""]
    x: Rows
    error: Float[Array, " K"]
    is_done: Bool[Array, ""]


def solve_with_error_bound(
    chain: Chain,
    b: Rows,
    accuracy: Float[Array, ""],
    target_error: float,
    start: Rows | None = None,
    skips_bound: Bool[Array, ""] | bool = False,
) -> tuple[Rows, Float[Array, " K"]]:
    """Return x, and a bound on the error of each row, which is 0 with `skips_bound`.

    Any w ≥ 0 with (I - M) w ≥ |residual| bounds the error, since (I - M)⁻¹ is non-negative. If the
    relative error exceeds `target_error`, the solve is repeated down to rounding.
    """

    def verify(state: _State, solution: Rows) -> _State:
        is_error_stage, image = state.stage % 2 == 1, solution - chain.apply(solution)
        rounding = 2 * ROUNDOFF_64 * jnp.abs(solution)
        error = bound_solution(solution, image, state.right_side)
        is_accurate = (error <= target_error * magnitude(state.x)).all()

        residual = jnp.abs(b - image) + rounding
        # A positive floor lets a rough solve find w, and covers states that x has not reached.
        residual += row_sums(residual)[0][:, None] / (4 * b.shape[-1])
        lowest, highest = extremes(residual)
        rough_accuracy = jnp.where(highest > 0, lowest / highest, 1).min() / 8
        return _State(
            state.stage + 1,
            jnp.where(is_error_stage, b, residual),
            jnp.where(is_error_stage, 0, rough_accuracy),
            state.x,
            jnp.where(is_error_stage, error, jnp.inf),
            is_error_stage & (is_accurate | (state.stage == 3) | ~jnp.isfinite(error).all()),
        )

    # One loop for all stages, so that the program contains the solver once.
    def run_stage(state: _State) -> _State:
        solution = resolve(chain, state.right_side, state.accuracy, start)
        x = jnp.where(state.stage % 2 == 0, solution, state.x)
        state = state._replace(x=x, is_done=jnp.array(True))
        return when(jnp.logical_not(skips_bound), lambda state: verify(state, solution), state)

    first = _State(jnp.int32(0), b, accuracy, b, jnp.zeros(len(b)), jnp.array(False))
    last = lax.while_loop(lambda state: ~state.is_done, run_stage, first)
    return last.x, last.error
