"""Comparing Python callables by their code and closures, for use in cache keys."""

import dataclasses
import functools
import types
from typing import Any

import jax
import numpy as np

# Closures can be cyclic. Beyond this depth, objects are equivalent only if they are identical.
_MAX_DEPTH = 12


class CallbackKey:
    """A cache key that is equal for callables that currently have the same code and state.

    A lambda is a new object in each trace, so comparing by identity would always recompile.
    """

    def __init__(self, callback: Any) -> None:
        self.callback = callback

    def __hash__(self) -> int:
        return hash(type(self.callback))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallbackKey) and _is_equivalent(self.callback, other.callback, 0)


def is_immutable(value: Any, package: str, depth: int = 0) -> bool:
    """Whether `value` consists only of constants and of functions from JAX or `package`."""
    if value is None or isinstance(value, int | float | str | type | np.generic | jax.Array):
        return True
    if isinstance(value, types.FunctionType) and (
        str(value.__module__).partition(".")[0] not in ("jax", package)
    ):
        return False
    state = _get_state(value) if depth < _MAX_DEPTH else None
    return state is not None and all(is_immutable(x, package, depth + 1) for x in state)


def _is_equivalent(first: Any, second: Any, depth: int) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or depth > _MAX_DEPTH:
        return False
    if isinstance(first, types.FunctionType) and (
        first.__code__ is not second.__code__ or first.__globals__ is not second.__globals__
    ):
        return False
    if isinstance(first, jax.core.Tracer):
        return False
    if isinstance(first, np.ndarray):
        is_same_type = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_same_type and first.tobytes() == second.tobytes()
    first_state, second_state = _get_state(first), _get_state(second)
    if first_state is not None and second_state is not None:
        return len(first_state) == len(second_state) and all(
            _is_equivalent(*pair, depth + 1) for pair in zip(first_state, second_state, strict=True)
        )
    try:
        # A callback may write to a mutable container, so an equal one is no substitute.
        return hash(first) == hash(second) and bool(first == second)
    except TypeError:
        return False


def _get_state(value: Any) -> tuple[Any, ...] | None:
    """Return the objects that determine the behavior of `value`, or None if they are unknown."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, *value.keywords.items()
    if isinstance(value, types.FunctionType):
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:
            return None
        if str(value.__module__).startswith("jax."):
            # JAX's wrappers keep static arguments in a dictionary that they never modify.
            cells = [tuple(cell.items()) if isinstance(cell, dict) else cell for cell in cells]
        return value.__defaults__, *(value.__kwdefaults__ or {}).items(), *cells
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return None
