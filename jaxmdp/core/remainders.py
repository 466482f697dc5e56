"""Remainders of float32 arrays that pass through user code, where JAX has no float64.

A model's attribute is a plain array, and a registry keyed by its identity holds its remainder. A
sweep's parameter is a variable in a jaxpr, and the interpreter of `core/failures.py` tracks it.
"""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core.primitives import name_p
from jaxtyping import Float

from jaxmdp.core.numerics import drop_stale_remainder
from jaxmdp.core.programs import bind_equation
from jaxmdp.core.pytrees import pytree, static

_REQUEST_NAME = "jaxmdp_remainder"
# Primitives that only move or select the entries of their floating-point operands.
_DATA_MOVEMENT_PRIMITIVES = frozenset(
    [
        *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "device_put"),
        *("dynamic_slice", "gather", "name", "reshape", "rev", "select_n", "slice", "split"),
        *("squeeze", "stack", "stop_gradient", "tile", "transpose", "unstack"),
    ]
)


class _Precision(NamedTuple):
    remainder: Array | None
    input_roundoff: float | None


_registry: dict[int, _Precision] = {}


def register_remainder(
    value: Any, remainder: Array | None, input_roundoff: float | None = None
) -> Any:
    """Return `value`, and record its remainder and input rounding for as long as it lives."""
    if not isinstance(value, Array) or (remainder is None and input_roundoff is None):
        return value
    # A concrete value outlives the trace of a traced remainder.
    if isinstance(remainder, jax.core.Tracer) and not isinstance(value, jax.core.Tracer):
        return value
    if id(value) not in _registry:
        weakref.finalize(value, _registry.pop, id(value))
    _registry[id(value)] = _Precision(remainder, input_roundoff)
    return value


def get_remainder(value: Any) -> Array | None:
    """Return the registered remainder of `value`, if there is one."""
    remainder = _registry.get(id(value), _Precision(None, None)).remainder
    if remainder is None or remainder.size != value.size:
        return None
    return drop_stale_remainder(value, remainder.reshape(value.shape))


def get_input_roundoff(value: Any) -> float | None:
    """Return the registered rounding that `value` had as an input, if there is one."""
    return _registry.get(id(value), _Precision(None, None)).input_roundoff


def insert_axis(value: Any, axis: int) -> Any:
    """Insert an axis of length 1 at a negative index, and keep what is registered for `value`."""
    expanded = value[(..., None, *[slice(None)] * (-axis - 1))]
    return register_remainder(expanded, *_registry.get(id(value), (None, None)))


def request_remainder(value: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the remainder of a sweep's parameter inside `sweep`, and zeros anywhere else."""
    value = lax.stop_gradient(value)
    response = name_p.bind(value, name=_REQUEST_NAME)
    return jnp.where(response == value, 0, response)


@pytree
class Tracked:
    """An operand of the interpreter that has a remainder."""

    value: Any
    remainder: Any
    sources: tuple[int, ...] = static()
    """The indices of the parameters that it comes from."""


def get_value(operand: Any) -> Any:
    """Return an operand without its remainder."""
    return operand.value if isinstance(operand, Tracked) else operand


def is_request(equation: core.JaxprEqn) -> bool:
    """Whether an equation comes from `request_remainder`."""
    return equation.primitive is name_p and equation.params["name"] == _REQUEST_NAME


def bind_tracked_equation(equation: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Apply an equation. If it only moves entries, move their remainders too."""
    outputs = bind_equation(equation, map(get_value, inputs))
    sources = tuple(sorted({i for x in inputs if isinstance(x, Tracked) for i in x.sources}))
    if not sources or equation.primitive.name not in _DATA_MOVEMENT_PRIMITIVES:
        return outputs
    if any(output.dtype != jnp.float32 for output in outputs):
        return outputs

    def select_remainder(operand: Any) -> Any:
        if isinstance(operand, Tracked):
            return operand.remainder
        return jnp.zeros_like(operand) if jax.typeof(operand).dtype == jnp.float32 else operand

    remainders = bind_equation(equation, map(select_remainder, inputs))
    return [Tracked(*pair, sources) for pair in zip(outputs, remainders, strict=True)]
