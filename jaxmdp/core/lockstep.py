"""Control flow that all members of a `vmap` take together.

A loop whose predicate differs between members selects over its whole carry at every iteration.
With one predicate for the batch, it is an ordinary loop over batched arrays.
"""

from typing import Any

import jax
from jax import Array
from jaxtyping import Bool


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return whether `flag` is true for any member of every enclosing `vmap`."""
    return flag


@any_in_batch.def_vmap
def _reduce_batch_axis(_: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False
