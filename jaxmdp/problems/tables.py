"""What the ready models have in common."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmdp.core.inputs import to_native_byte_order
from jaxmdp.core.numerics import lenient_promotion
from jaxmdp.models.processes import MDP, Data
from jaxmdp.models.sparse import Sparse


class Tables(NamedTuple):
    """A model's arrays. The first three broadcast to `[S, A, K]` and `[S, A]`."""

    next_states: Any
    """None for dense probabilities."""
    probs: Any
    rewards: Any
    discount: Data
    mask: Any = None
    terminal: Any = None
    minimize: bool = False


def problem[**P](tabulate: Callable[P, Tables]) -> Callable[P, MDP]:
    """Make a function of tables return their `MDP`."""

    signature = inspect.signature(tabulate)

    @functools.wraps(tabulate)
    def build(*args: P.args, **kwargs: P.kwargs) -> MDP:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if signature.parameters[name].annotation is ArrayLike and np.ndim(value):
                raise ValueError(f"{name} must be one number. For a batch, use jax.vmap")
        args, kwargs = jax.tree.map(to_native_byte_order, (args, kwargs))
        with lenient_promotion():
            next_states, probs, rewards, discount, mask, terminal, minimize = tabulate(
                *args, **kwargs
            )
        shape = np.broadcast_shapes(np.shape(next_states), probs.shape)
        probs, rewards = (
            library(x).broadcast_to(x, s) for x, s in [(probs, shape), (rewards, shape[:2])]
        )
        if next_states is not None:
            probs = Sparse(library(next_states).broadcast_to(next_states, shape), probs)
        return MDP(probs, rewards, discount, mask=mask, terminal=terminal, minimize=minimize)

    setattr(build, "__signature__", signature.replace(return_annotation=MDP))  # noqa: B010
    return build


def library(*values: Any) -> Any:
    """`jax.numpy` if any value is a JAX array; else NumPy, which keeps float64 in any mode."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def stack(*entries: Any) -> Any:
    """The entries, broadcast together, along a new last axis."""
    xp = library(entries)
    return xp.stack(xp.broadcast_arrays(*entries), -1)


def rest_of(chance: Any) -> Any:
    """One minus a chance, which is not let fall below zero by mere rounding."""
    rest = 1 - chance
    fixed = jax.lax.stop_gradient(rest) if isinstance(rest, jax.Array) else rest
    return rest - library(rest).clip(fixed, -1e-6, 0)
