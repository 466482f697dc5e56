"""Normalization of accepted rows by one factor per row, so that P is never copied."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmdp.core.inputs import is_traced
from jaxmdp.core.numerics import magnitude, roundoff
from jaxmdp.core.pytrees import call_without_copies
from jaxmdp.models.distributions import compute_row_scale, is_accepted
from jaxmdp.models.model import Model
from jaxmdp.models.transitions import Transitions


def normalize_rows(model: Model) -> Model:
    """Return the batch to solve: every accepted row sums to 1, unless `substochastic` is set."""
    if model.substochastic or model.transitions.row_scale is not None:
        return model
    if not is_traced(model.leak_range) and not np.asarray(model.leak_range).any():
        return model
    return call_without_copies(_normalize_model, model)


def _normalize_model(model: Model) -> Model:
    # The product keeps the NaN that marks an invalid member.
    return dataclasses.replace(
        model, transitions=add_row_scale(model.transitions), leak_range=0 * model.leak_range
    )


def add_row_scale(transitions: Any) -> Any:
    """Move the deficit of each accepted row from `leak` to `row_scale`, and bound the rounding."""
    leak, slack = transitions.leak, transitions.slack
    deficit = magnitude(jnp.where(is_accepted(leak), leak, 0), axes=2).astype(slack.dtype)
    # The factor has the error of a measured sum, of the float32 leak, and of its own arithmetic.
    error = 2 * slack + 2 * roundoff(leak.dtype) * deficit + 5 * roundoff(slack.dtype)
    return dataclasses.replace(
        transitions,
        leak=jnp.where(is_accepted(leak), 0, leak),
        slack=slack + jnp.where(deficit == 0, 0, error),
        row_scale=compute_row_scale(leak, slack.dtype),
    )


def remove_row_scale(model: Model) -> Model:
    """Return the model without `row_scale`, whose presence must not change a pytree structure."""
    transitions: Any = model.transitions
    if transitions.row_scale is None:
        return model
    unscaled: Transitions = dataclasses.replace(transitions, row_scale=None)
    return dataclasses.replace(model, transitions=unscaled)
