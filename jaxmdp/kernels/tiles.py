"""Device functions on an [S, S] matrix held in registers, padded to `BLOCK_SIZE` states.

A tile splits the columns into chunks, along a third axis. Triton then assigns only four threads to
a row, so a row sum takes two shuffles and per-row arithmetic is repeated only four times.
"""

import triton
import triton.language as tl

# Rows must be on the axis that Triton spreads over threads first, after the contiguous one.
_ROW_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)
_CHUNK_AXIS = tl.constexpr(1 - _ROW_AXIS.value)
# The series ends when its last block of terms is below this fraction of the partial sum.
_SERIES_TOLERANCE = tl.constexpr(0.02)
# A smaller power of the discount is below the accuracy of a float16 product.
_MIN_DISCOUNT_POWER = tl.constexpr(2.0**-12)
_MAX_SQUARINGS = tl.constexpr(32)


@triton.jit
def load_tile(
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    STATE_COUNT: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Load the rows that start at `row_pointers`, with zeros for masked rows and for padding."""
    chunks = tl.arange(0, row_mask.shape[0] // CHUNK_SIZE)
    columns = tl.expand_dims(chunks[:, None] * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE), _ROW_AXIS)
    mask = to_tile_column(row_mask) & (columns < STATE_COUNT)
    return tl.load(to_tile_column(row_pointers) + columns, mask, 0.0)


@triton.jit
def to_tile_column(vector: tl.tensor) -> tl.tensor:
    """Reshape a vector over states so that it broadcasts over the columns of a tile."""
    return tl.expand_dims(vector[:, None], _CHUNK_AXIS)


@triton.jit
def to_tile_row(vector: tl.tensor, CHUNK_SIZE: tl.constexpr) -> tl.tensor:
    """Reshape a vector over next states so that it broadcasts over the rows of a tile."""
    return tl.expand_dims(
        tl.reshape(vector, [vector.shape[0] // CHUNK_SIZE, CHUNK_SIZE]), _ROW_AXIS
    )


@triton.jit
def sum_tile_rows(tile: tl.tensor) -> tl.tensor:
    """Sum each row of a tile."""
    return tl.sum(tl.sum(tile, _CHUNK_AXIS), 1)


@triton.jit
def to_matrix(tile: tl.tensor) -> tl.tensor:
    """Reshape a tile to [rows, columns]."""
    tile = tl.permute(tile, _ROW_AXIS, _CHUNK_AXIS, 2)
    return tl.reshape(tile, [tile.shape[0], tile.shape[0]])


@triton.jit
def multiply_vector(matrix: tl.tensor, vector: tl.tensor, TRANSPOSE: tl.constexpr) -> tl.tensor:
    """Compute `matrix @ vector`, or `matrix.T @ vector`."""
    if TRANSPOSE:
        product = tl.sum(matrix * vector[:, None], 0)
    else:
        product = tl.sum(matrix * vector[None, :], 1)
    return product


@triton.jit
def _combine_maxima(
    a0: tl.tensor,
    a1: tl.tensor,
    a2: tl.tensor,
    a3: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    b3: tl.tensor,
) -> tuple[tl.tensor, ...]:
    return tl.maximum(a0, b0), tl.maximum(a1, b1), tl.maximum(a2, b2), tl.maximum(a3, b3)


@triton.jit
def compute_ranges(
    first: tl.tensor, second: tl.tensor, state_mask: tl.tensor, include_zero: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the minimum and maximum of each of two vectors, from one reduction."""
    operands = (
        tl.where(state_mask, -first, -float("inf")),
        tl.where(state_mask, first, -float("inf")),
        tl.where(state_mask, -second, -float("inf")),
        tl.where(state_mask, second, -float("inf")),
    )
    floor = tl.where(include_zero, 0.0, -float("inf"))
    a, b, c, d = tl.reduce(operands, 0, _combine_maxima)
    return -tl.maximum(a, floor), tl.maximum(b, floor), -tl.maximum(c, floor), tl.maximum(d, floor)


@triton.jit
def apply_resolvent(
    matrix: tl.tensor,
    vector: tl.tensor,
    discount: tl.tensor,
    state_mask: tl.tensor,
    needs_constant: tl.tensor,
    IS_SUBSTOCHASTIC: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> tl.tensor:
    """Approximate (I - M)⁻¹ vector = Π (I + M^(2^k)) vector, where M = discount × matrix.

    The squarings run in float16 on tensor cores, and each is followed by restoring the row sums.
    Unless `needs_constant`, the result is correct only up to an additive constant.
    """
    row_sums = tl.sum(matrix, 1)
    squaring_count = 0
    is_running = True
    while is_running:
        term = discount.to(tl.float32) * multiply_vector(matrix, vector, TRANSPOSE)
        vector += term
        discount *= discount
        term_low, term_high, low, high = compute_ranges(term, vector, state_mask, needs_constant)
        # The test is relative, because both ranges are small in a periodic chain.
        is_running = term_high - term_low > _SERIES_TOLERANCE * (high - low)
        is_running &= (discount > _MIN_DISCOUNT_POWER) & (squaring_count < _MAX_SQUARINGS)
        squaring_count += 1
        if is_running:
            if IS_SUBSTOCHASTIC:
                row_sums = multiply_vector(matrix, row_sums, False)
            factor = matrix.to(tl.float16)
            product = tl.dot(factor, factor)
            scale = tl.fdiv(1.0, tl.maximum(tl.sum(product, 1), 1e-30))
            if IS_SUBSTOCHASTIC:
                scale *= row_sums
            matrix = product * scale[:, None]
    return vector


@triton.jit
def update_soft_maximum(
    best: tl.tensor, normalizer: tl.tensor, q_values: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Add one action to Σ exp((q - best) / temperature).

    Returns the new sum, the factor applied to its previous terms, and the new term.
    """
    ratio = tl.where(q_values > -float("inf"), tl.exp(-tl.abs(q_values - best) / temperature), 0.0)
    previous_weight = tl.where(q_values > best, ratio, 1.0)
    weight = tl.where(q_values > best, 1.0, ratio)
    return normalizer * previous_weight + weight, previous_weight, weight
