"""The kernel for a finite horizon: every stage of one member's backward induction."""

import triton
import triton.language as tl

from jaxmdp.kernels.tiles import load_tile, sum_tile_rows, to_tile_row, update_soft_maximum


@triton.jit
def solve_stages(
    matrix_index_pointer: tl.tensor,
    probs_pointer: tl.tensor,
    reward_pointer: tl.tensor,
    discount_pointer: tl.tensor,
    final_value_pointer: tl.tensor,
    temperature_pointer: tl.tensor | None,
    value_pointer: tl.tensor,
    STATE_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    ACTION_COUNT: tl.constexpr,
    STAGE_COUNT: tl.constexpr,
    FITS_IN_REGISTERS: tl.constexpr,
) -> None:
    """Write the float64 values `[STAGE_COUNT + 1, S]`. Discounts are per state."""
    member = tl.program_id(0).to(tl.int64)
    states = tl.arange(0, BLOCK_SIZE)
    state_mask = states < STATE_COUNT
    member_states = member * STATE_COUNT + states
    matrix_index = tl.load(matrix_index_pointer + member).to(tl.int64)
    row_pointers = probs_pointer + (matrix_index * STATE_COUNT + states) * (
        ACTION_COUNT * STATE_COUNT
    )
    discounts = tl.load(discount_pointer + member_states, state_mask, 0.0)
    if temperature_pointer is not None:
        temperature = tl.load(temperature_pointer + member)
    # Triton cannot parse annotations on local variables.
    rewards = ()  # type: tuple[tl.tensor, ...]
    tiles = ()  # type: tuple[tl.tensor, ...]
    for action in tl.static_range(ACTION_COUNT):
        reward_pointers = reward_pointer + member_states * ACTION_COUNT + action
        rewards += (tl.load(reward_pointers, state_mask, 0.0),)
        if FITS_IN_REGISTERS:
            tiles += (
                load_tile(row_pointers + action * STATE_COUNT, state_mask, STATE_COUNT, CHUNK_SIZE),
            )

    values = tl.load(final_value_pointer + member_states, state_mask, 0.0)
    value_pointer += member * ((STAGE_COUNT + 1) * STATE_COUNT)
    tl.store(value_pointer + STAGE_COUNT * STATE_COUNT + states, values, state_mask)
    for step in range(STAGE_COUNT):
        next_values = to_tile_row(values, CHUNK_SIZE)
        values = tl.full([BLOCK_SIZE], -float("inf"), tl.float64)
        normalizer = tl.zeros([BLOCK_SIZE], tl.float64)
        for action in tl.static_range(ACTION_COUNT):
            if FITS_IN_REGISTERS:
                tile = tiles[action]
            else:
                tile = load_tile(
                    row_pointers + action * STATE_COUNT, state_mask, STATE_COUNT, CHUNK_SIZE
                )
            # The rows of terminal states and forbidden actions may contain NaN.
            is_used = (discounts != 0) & (rewards[action] > -float("inf"))
            expected = tl.where(is_used, sum_tile_rows(tile * next_values), 0.0)
            q_values = rewards[action] + discounts * expected
            if temperature_pointer is not None:
                normalizer, _, _ = update_soft_maximum(values, normalizer, q_values, temperature)
            values = tl.maximum(values, q_values)
        if temperature_pointer is not None:
            values += tl.where(discounts != 0, temperature * tl.log(normalizer), 0.0)
        offset = (STAGE_COUNT - 1 - step) * STATE_COUNT
        tl.store(value_pointer + offset + states, values, state_mask)
