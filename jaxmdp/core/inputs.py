"""Turning what users pass into arrays."""

import concurrent.futures
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmdp.core.machine import usable_cores
from jaxmdp.core.numerics import roundoff
from jaxmdp.core.pytrees import FEW, Shape
from jaxmdp.core.remainders import get_remainder

Given = jax.Array | np.ndarray
# A value, and what rounding to its dtype left out.
Pair = tuple[jax.Array, jax.Array | None]

_XLA_ALIGNMENT = 64
_BYTES_A_THREAD = 2**23
_LARGEST_INDEX = np.iinfo(np.int32).max


def is_traced(tree: Any) -> bool:
    """Whether some numbers cannot be read: under a JAX transform, or partly on other hosts."""
    return any(
        isinstance(leaf, jax.core.Tracer)
        or not (getattr(leaf, "is_fully_addressable", True) or leaf.is_fully_replicated)
        for leaf in jax.tree.leaves(tree)
    )


def as_array(value: Any, name: str) -> Given:
    """An array of real numbers. Host data stays on the host, at its own precision."""
    if any(hasattr(x, "todense") for x in (value[:1] if isinstance(value, list) else [value])):
        raise ValueError(
            f"{name} cannot be given in this sparse form. Transitions may be a jaxmdp.Sparse, or "
            "one SciPy matrix of shape [S * A, S]; rewards are a dense array"
        )
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if value.dtype.kind not in "biuf" and not is_float(value):
        raise ValueError(f"{name} must be an array of real numbers, not of {value.dtype}")
    return to_native_byte_order(value)


def to_native_byte_order(value: Any) -> Any:
    """Convert a NumPy array to the native byte order, which JAX and SciPy require."""
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def is_float(array: Given) -> bool:
    """Whether the dtype is a real floating-point one, bfloat16 included."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def float_dtype(*values: Given | float) -> np.dtype:
    """The dtype that JAX's promotion gives these values, and at least float32."""
    floats = [value for value in values if not isinstance(value, Given) or is_float(value)]
    dtype = jnp.result_type(float, *floats)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def given_roundoff(dtype: DTypeLike) -> float:
    """The rounding that numbers of this dtype had when the user handed them over."""
    return roundoff(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float64)


def check_count(name: str, count: Any, least: int = 1) -> None:
    """Require an integer that is positive or, if `least` is 0, not negative."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        kind = "a positive integer" if least else "an integer, at least 0"
        raise ValueError(f"{name} must be {kind}, not {count!r}")


def check_index_range(count: int, name: str) -> None:
    """Require that 32-bit integers can number this many things."""
    if count > _LARGEST_INDEX:
        raise ValueError(f"{name} is {count:,}, above the limit of {_LARGEST_INDEX:,}")


def check_axes(array: Given, name: str, labels: str, sizes: Shape, hint: str = "") -> None:
    """Require that the array ends in axes of these sizes."""
    if array.shape[-len(sizes) :] != sizes:
        expected = ", ".join(map(str, sizes))
        raise ValueError(
            f"{name} must have shape [..., {labels}] = [..., {expected}], "
            f"not {list(array.shape)}. {hint}".rstrip()
        )


def broadcast_batches(**batches: Shape) -> Shape:
    """The batch shape of several named arguments together."""
    try:
        return np.broadcast_shapes(*set(batches.values()))
    except ValueError:
        found = ", ".join(f"{name} {list(shape)}" for name, shape in batches.items() if shape)
        raise ValueError(f"the batch axes do not broadcast: {found}") from None


def on_device(array: Given, dtype: DTypeLike) -> jax.Array:
    """A JAX array that later changes to a NumPy original cannot reach."""
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    copy = aligned_empty(array.shape, dtype)
    _fill(copy, lambda into, part: np.copyto(into, part, casting="unsafe"), array)
    return jax.device_put(copy)


def _fill(result: np.ndarray, write: Callable[..., Any], *arrays: np.ndarray) -> None:
    """`write(result, *arrays)`, on every core, since new memory is slow to touch."""

    def write_quietly(*parts: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            write(*parts)

    count = min(usable_cores(), result.nbytes // _BYTES_A_THREAD)
    if count < 2:
        write_quietly(result, *arrays)
        return
    axis = next((axis for axis, size in enumerate(result.shape) if size >= count), 0)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        list(pool.map(write_quietly, *(np.array_split(x, count, axis) for x in (result, *arrays))))


def indices_on_device(indices: Given) -> jax.Array:
    """A JAX array of 32-bit integers."""
    if not np.can_cast(indices.dtype, np.int32):
        # A plain cast would wrap a huge number into range.
        indices = indices.clip(-_LARGEST_INDEX if indices.dtype.kind == "i" else 0, _LARGEST_INDEX)
    return on_device(indices, np.int32)


def as_argument(array: Given, dtype: DTypeLike) -> Any:
    """`on_device`, for `call_without_copies` alone, which moves a small array much faster."""
    if isinstance(array, jax.Array) or array.size > FEW:
        return on_device(array, dtype)
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def split(array: Given, dtype: np.dtype, place: Callable[..., jax.Array] = on_device) -> Pair:
    """The array in `dtype`, and what that rounding left out if the array is more precise."""
    value = place(array, dtype)
    if array.dtype == dtype and (registered := get_remainder(array)) is not None:
        return value, registered
    if (
        dtype == np.float64
        or array.dtype == bool
        or (is_float(array) and array.dtype.itemsize <= dtype.itemsize)
    ):
        return value, None
    if isinstance(array, jax.Array):
        wide = jax.lax.stop_gradient(array)
        # Unlike a cast there and back, this rounding is never optimised away.
        rounded = jax.lax.reduce_precision(wide, 8, 23) if is_float(wide) else value
        return value, (wide - rounded.astype(wide.dtype)).astype(dtype)
    remainder = aligned_empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        kept = array.astype(dtype) if is_traced(value) else np.asarray(value)
    _fill(remainder, _write_remainder, array, kept)
    return value, place(remainder, dtype) if array.size <= FEW else jax.device_put(remainder)


def join_on_host(value: Given, remainder: Given | None) -> np.ndarray:
    """Invert `split` in NumPy, which has float64 in any mode."""
    if remainder is None:
        return np.asarray(value)
    return np.asarray(value, np.float64) + np.nan_to_num(remainder, posinf=0, neginf=0)


def _write_remainder(remainder: np.ndarray, array: np.ndarray, rounded: np.ndarray) -> None:
    """Write `array - rounded`. A positive entry that underflows to 0 gets a subnormal remainder."""
    underflows = []
    with np.errstate(under="call", call=lambda *error: underflows.append(error)):
        np.subtract(array, rounded, out=remainder, dtype=np.float64, casting="unsafe")
    if underflows:
        is_lost = (array > 0) & (rounded == 0)
        np.copyto(remainder, np.finfo(remainder.dtype).smallest_subnormal, where=is_lost)


def aligned_empty(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Memory that JAX adopts on a CPU without a second, much slower copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _XLA_ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _XLA_ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
