"""Projections that keep a designed model valid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxmdp.core import inputs
from jaxmdp.core.numerics import lenient_promotion
from jaxmdp.models.processes import Data


def project_rows(
    probs: Data, support: Data | None = None, least: float = 0.0
) -> Float[Array, "*rows n"]:
    """The nearest probability law to each row, along the last axis.

    Args:
        probs: Any real numbers.
        support: Where a row may have mass; it broadcasts against `probs`. A row with no such
            place becomes all zeros.
        least: The least probability of each entry in the support.
    """
    given = inputs.as_array(probs, "probs")
    allowed = inputs.as_array(True if support is None else support, "support")
    inputs.broadcast_batches(probs=given.shape, support=allowed.shape)
    shape = np.broadcast_shapes(given.shape, allowed.shape)
    if not shape:
        raise ValueError("probs must have an axis to sum over")
    widest = (
        1 if inputs.is_traced(allowed) else np.broadcast_to(allowed, shape).astype(bool).sum(-1)
    )
    if not inputs.is_traced(least) and (least < 0 or least * np.max(widest) >= 1):
        raise ValueError(f"least must be at least 0 and leave a row some mass to move, not {least}")
    rows = inputs.on_device(given, inputs.float_dtype(given))
    return _project_rows(*jnp.broadcast_arrays(rows, inputs.on_device(allowed, bool)), least)


@jax.jit
def _project_rows(rows: Array, allowed: Array, least: float) -> Array:
    import optax

    def project(row: Array, allowed: Array) -> Array:
        free = 1 - least * allowed.sum(dtype=row.dtype)
        top = jax.lax.stop_gradient(jnp.where(allowed, row, -jnp.inf).max())
        # An entry this far below the largest gets no mass, and its size would only cost digits.
        shifted = jnp.where(allowed, jnp.maximum(row - top, -2), -2)
        return jnp.where(allowed, least + optax.projections.projection_simplex(shifted, free), 0)

    with lenient_promotion():
        return jnp.vectorize(project, signature="(n),(n)->(n)")(rows, allowed)


def project_discount(discount: Data, low: float = 0.0, high: float = 0.9999) -> Float[Array, "..."]:
    """The nearest discount from `low` to `high`. By default it stays clear of 1."""
    if not 0 <= low <= high <= 1:
        raise ValueError(f"low and high must satisfy 0 <= low <= high <= 1, not {low} and {high}")
    return jnp.clip(inputs.as_array(discount, "discount"), low, high)
