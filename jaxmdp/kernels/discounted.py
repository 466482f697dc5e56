"""The kernel for a discounted Bellman equation: inexact Newton iteration on one member."""

import triton
import triton.language as tl

from jaxmdp.kernels.tiles import (
    apply_resolvent,
    compute_ranges,
    load_tile,
    sum_tile_rows,
    to_matrix,
    to_tile_column,
    to_tile_row,
    update_soft_maximum,
)

# Policy iteration can take one step per state, as along a corridor.
_EXTRA_STEPS = tl.constexpr(32)


@triton.jit
def solve_discounted(
    matrix_index_pointer: tl.tensor,
    probs_pointer: tl.tensor,
    leak_pointer: tl.tensor,
    reward_pointer: tl.tensor,
    terminal_pointer: tl.tensor | None,
    parameter_pointer: tl.tensor,
    value_pointer: tl.tensor,
    step_count_pointer: tl.tensor,
    converged_pointer: tl.tensor,
    STATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    ACTION_COUNT: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_SOFT: tl.constexpr,
    IS_SUBSTOCHASTIC: tl.constexpr,
) -> None:
    """Iterate from zero until the span of the residual meets its target or stops shrinking.

    The values are float64, the residual has the dtype of the rewards, and the Newton direction is
    computed in float16, whose error only costs steps.
    """
    member = tl.program_id(0).to(tl.int64)
    probs_dtype: tl.constexpr = probs_pointer.dtype.element_ty
    dtype: tl.constexpr = reward_pointer.dtype.element_ty
    states = tl.arange(0, BLOCK_SIZE)
    state_mask = states < STATE_COUNT
    probs_pointer += tl.load(matrix_index_pointer + member).to(tl.int64) * (
        STATE_COUNT * ACTION_COUNT * STATE_COUNT
    )
    row_pointers = probs_pointer + states * (ACTION_COUNT * STATE_COUNT)
    rows = member * (STATE_COUNT * ACTION_COUNT) + states * ACTION_COUNT
    is_nonterminal = state_mask
    if terminal_pointer is not None:
        is_terminal = tl.load(terminal_pointer + member * STATE_COUNT + states, state_mask, 0)
        is_nonterminal &= is_terminal == 0
    parameter_pointer += member * 5
    gap = tl.load(parameter_pointer)
    needs_constant = tl.load(parameter_pointer + 1) == 0
    target_span = tl.load(parameter_pointer + 2)
    relative_target_span = tl.load(parameter_pointer + 3)
    temperature = tl.load(parameter_pointer + 4).to(dtype)
    discount = 1 - gap
    # Below this span, relative to the values, a step without progress is attributed to rounding.
    noise: tl.constexpr = 2.0**-46 if probs_dtype == tl.float64 else 2.0**-17

    values = tl.zeros([BLOCK_SIZE], tl.float64)
    previous_span = tl.full([], float("inf"), dtype)
    step_count = 0
    has_converged = False
    is_running = True
    while is_running:
        next_values = to_tile_row(values, CHUNK_SIZE)
        if probs_dtype == tl.float32:
            # The rounding of Σ p (v' - v) is relative to the differences, not to the values.
            next_values = (next_values - to_tile_column(values)).to(tl.float32)
        own_values = values.to(dtype)
        residual = tl.full([BLOCK_SIZE], -float("inf"), dtype)
        policy = tl.zeros([BLOCK_SIZE], tl.int32)
        normalizer = tl.zeros([BLOCK_SIZE], dtype)
        mixture = tl.zeros((next_values + to_tile_column(values)).shape, tl.float32)
        # The first values are zero, so the hard maximum needs no transitions.
        load_mask = is_nonterminal & (IS_SOFT | (step_count > 0))
        for action in tl.range(0, ACTION_COUNT, loop_unroll_factor=UNROLL):
            tile = load_tile(
                row_pointers + action * STATE_COUNT, load_mask, STATE_COUNT, CHUNK_SIZE
            )
            rewards = tl.load(reward_pointer + rows + action, state_mask, 0.0)
            change = discount.to(dtype) * sum_tile_rows(tile * next_values).to(dtype)
            if probs_dtype == tl.float32:
                leak = tl.load(leak_pointer + rows + action, is_nonterminal, 1.0).to(dtype)
                change -= (gap.to(dtype) + discount.to(dtype) * leak) * own_values
            else:
                change -= own_values
            # A forbidden action's row may contain NaN.
            is_allowed = rewards > -float("inf")
            advantages = tl.where(is_allowed, rewards + change, rewards)
            if IS_SOFT:
                normalizer, previous_weight, weight = update_soft_maximum(
                    residual, normalizer, advantages, temperature
                )
                tile = tl.where(to_tile_column(is_allowed), tile, 0.0).to(tl.float32)
                mixture *= to_tile_column(previous_weight.to(tl.float32))
                mixture += tile * to_tile_column(weight.to(tl.float32))
            policy = tl.where(advantages > residual, action, policy)
            residual = tl.maximum(residual, advantages)
        if IS_SOFT:
            residual += tl.where(is_nonterminal, temperature * tl.log(normalizer), 0.0)

        low, high, min_value, max_value = compute_ranges(
            residual, own_values, state_mask, needs_constant
        )
        span = high - low
        center = tl.where(needs_constant, 0.0, (low + high) / 2)
        shift = center.to(tl.float64) * (1 / gap - 1)
        largest = tl.maximum(tl.abs(min_value + shift), tl.abs(max_value + shift))
        rounding_scale = tl.maximum(-min_value, max_value) + tl.abs(center)
        has_converged = ~(span > tl.maximum(target_span, relative_target_span * largest))
        has_converged |= (span <= noise * rounding_scale) & (span > previous_span / 2)
        is_running = ~has_converged & (step_count < STATE_COUNT + _EXTRA_STEPS)
        if is_running:
            if IS_SOFT:
                mixture *= to_tile_column(1 / normalizer.to(tl.float32))
            else:
                chosen_rows = row_pointers + policy * STATE_COUNT
                mixture = load_tile(chosen_rows, is_nonterminal, STATE_COUNT, CHUNK_SIZE).to(
                    tl.float32
                )
            scaled = tl.where(state_mask, (residual - center) * (1 / span), 0.0).to(tl.float32)
            direction = apply_resolvent(
                to_matrix(mixture),
                scaled,
                discount,
                state_mask,
                needs_constant,
                IS_SUBSTOCHASTIC,
                False,
            )
            values += span.to(tl.float64) * direction.to(tl.float64)
            previous_span = span
            step_count += 1
        else:
            values += residual.to(tl.float64) + shift
    tl.store(value_pointer + member * STATE_COUNT + states, values, state_mask)
    tl.store(step_count_pointer + member, step_count)
    tl.store(converged_pointer + member, tl.cast(has_converged, tl.int32))
