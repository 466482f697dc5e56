"""The kernel for x = b + M x and its transpose: iterative refinement on one member."""

import triton
import triton.language as tl

from jaxmdp.kernels.tiles import (
    apply_resolvent,
    compute_ranges,
    load_tile,
    multiply_vector,
    to_matrix,
)

_MAX_STEPS = tl.constexpr(16)
# The residual that rounding leaves, per unit of the largest entry of the solution.
_RELATIVE_ROUNDING = tl.constexpr(2.0**-50)


@triton.jit
def solve_linear(
    matrix_index_pointer: tl.tensor,
    matrix_pointer: tl.tensor,
    right_side_pointer: tl.tensor,
    target_pointer: tl.tensor,
    solution_pointer: tl.tensor,
    STATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    """Refine a float64 solution until the max-norm of its residual meets the target."""
    member = tl.program_id(0).to(tl.int64)
    states = tl.arange(0, BLOCK_SIZE)
    state_mask = states < STATE_COUNT
    matrix_index = tl.load(matrix_index_pointer + member).to(tl.int64)
    row_pointers = matrix_pointer + (matrix_index * STATE_COUNT + states) * STATE_COUNT
    right_side = tl.load(right_side_pointer + member * STATE_COUNT + states, state_mask, 0.0)
    target = tl.load(target_pointer + member)
    one = tl.full([], 1.0, tl.float64)

    solution = tl.zeros([BLOCK_SIZE], tl.float64)
    step_count = 0
    is_running = True
    while is_running:
        matrix = to_matrix(load_tile(row_pointers, state_mask, STATE_COUNT, CHUNK_SIZE))
        residual = right_side + multiply_vector(matrix, solution, TRANSPOSE) - solution
        low, high, min_value, max_value = compute_ranges(residual, solution, state_mask, True)
        norm = tl.maximum(-low, high)
        rounding = _RELATIVE_ROUNDING * tl.maximum(-min_value, max_value)
        is_running = (norm > tl.maximum(target, rounding)) & (step_count < _MAX_STEPS)
        if is_running:
            scaled = (residual * (1 / norm)).to(tl.float32)
            correction = apply_resolvent(
                matrix.to(tl.float32), scaled, one, state_mask, True, True, TRANSPOSE
            )
            solution += norm * correction.to(tl.float64)
            step_count += 1
    tl.store(solution_pointer + member * STATE_COUNT + states, solution, state_mask)
