"""Restating a problem relative to values already found, to get beneath their rounding.

For any vector u, the optimal values are u plus those of the model whose rewards are
r + γ P u - u. Those rewards are computed accurately once, and what is left to find is small, so its
rounding is small too.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.core.numerics import (
    ROUNDOFF_64,
    extremes,
    finite,
    join,
    magnitude,
    pair_error,
    roundoff,
)
from jaxmdp.core.pytrees import pytree
from jaxmdp.models.drift import Drift
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy


@pytree
class Frame:
    """The rewards of a problem whose values are measured from `level + anchor`.

    Each reward is within `error + relative_error(dtype) * |reward|` of its exact value.
    """

    anchor: Float[Array, " S"]
    level: Float[Array, ""]
    """A constant kept apart, so that it does not round away the differences between states."""
    rewards: Float[Array, "S A"]
    error: Float[Array, ""]
    row_errors: Float[Array, "S A"] | None
    """If asked for, the `error` of each reward by itself."""


def relative_error(dtype: jnp.dtype) -> float:
    """The error of a frame's rewards that is in proportion to each of them."""
    return roundoff(dtype) + _accuracy(dtype)


def first_frame(model: Model, policy: Policy | None, by_row: bool) -> Frame:
    """The model's own rewards. This reads no transitions."""
    zero = jnp.zeros((), jnp.float64)
    anchor = jnp.zeros(model.num_states, model.dtype)
    frame = _frame(model, policy, anchor, zero, Drift(zero, zero, zero), by_row)
    as_given = policy is None and model.reward_error is None and model.temperature is None
    if not as_given:
        return frame
    row_errors = jax.tree.map(jnp.zeros_like, frame.row_errors)
    return dataclasses.replace(frame, error=zero, row_errors=row_errors)


def add_to_origin(frame: Frame, values: Float[Array, " S"], shift: Array | float) -> Frame:
    """Add `values + shift` to a float64 origin, without updating the rewards.

    The level stays separate unless it cancels in some state, whose value it would round away.
    """
    anchor, level = frame.anchor + values.astype(jnp.float64), frame.level + shift
    cancels = extremes(jnp.abs(anchor + level))[0] < jnp.abs(level) / 2
    merged = jnp.where(cancels, level, 0)
    return dataclasses.replace(frame, anchor=anchor + merged, level=level - merged)


def move_frame(
    model: Model, policy: Policy | None, frame: Frame, values: Float[Array, " S"], shift: Array
) -> Frame:
    """The frame whose origin is about `values + shift` in the present one."""
    anchor = frame.anchor + values
    common = jnp.clip(0, anchor.min(), anchor.max())
    anchor -= common
    drift = model.transitions.drift(anchor.astype(jnp.float64))
    by_row = frame.row_errors is not None
    return _frame(model, policy, anchor, frame.level + common + shift, drift, by_row)


def move_frame_in_one_pass(
    model: Model,
    policy: Policy | None,
    frame: Frame,
    values: Float[Array, " S"],
    shift_invariant: Bool[Array, ""],
) -> Frame:
    """Like `move_frame`, from one plain float64 product, whose error grows with the row length."""
    frame = add_to_origin(frame, values, 0.0)
    anchor = frame.anchor
    # With a level of 0, the rewards do not depend on the missing mass of a row.
    common = jnp.where(shift_invariant, jnp.clip(0, *extremes(anchor)), 0)
    anchor -= common
    expected, slack = model.expect_in_float64(anchor)
    mean = expected - anchor[:, None]
    drift = Drift(mean, jnp.abs(mean), jnp.zeros((), jnp.float64))
    moved = _frame(model, policy, anchor, frame.level + common, drift, by_row=True)
    assert moved.row_errors is not None
    # Reducing over actions first lets XLA fuse that with the maximum of the rewards.
    _, error, low, high = extremes(moved.row_errors.max(-1), anchor)
    # The factor covers policies whose rows sum to slightly more than 1.
    error += 1.01 * slack * jnp.maximum(-low, high)
    return dataclasses.replace(moved, error=error, row_errors=None)


def _accuracy(dtype: jnp.dtype) -> float:
    """The relative error of the float64 formula in `_frame`, stored inputs included."""
    return 16 * ROUNDOFF_64 + 2 * pair_error(dtype)


def _frame(
    model: Model,
    policy: Policy | None,
    anchor: Float[Array, " S"],
    level: Array,
    drift: Drift,
    by_row: bool,
) -> Frame:
    accuracy, active = _accuracy(model.dtype), model.active
    discount = join(model.discount, model.discount_remainder)
    origin = (anchor + level)[:, None]
    own = model.sign * join(model.rewards, model.reward_remainder)
    lost = (1 - discount + discount * drift.leak) * origin
    rewards = jnp.where(active, own + discount * drift.mean - lost, -origin)

    size = jnp.abs(own) + drift.spread + (1 - discount + jnp.abs(drift.leak)) * jnp.abs(origin)
    error = accuracy * size + 2 * pair_error(model.dtype) * jnp.abs(origin)
    if model.reward_error is not None:
        error += model.reward_error
    if model.blur is not None:
        error += model.blur * (drift.spread + jnp.where(drift.leak == 0, 0, jnp.abs(origin)))
    error = jnp.where(active, error, accuracy * jnp.abs(origin))

    if policy is None:
        rewards = jnp.where(model.allowed, rewards, -jnp.inf)
    else:
        mean, mean_error = _under_policy(policy, rewards, error, origin[:, 0], accuracy)
        if model.temperature is not None:
            mean += model.exact_temperature * policy.exact().entropy()
        live = model.live[:, None]
        rewards = jnp.where(live, mean[:, None], -origin)
        error = jnp.where(live, mean_error[:, None], error[:, :1])
    # An action far from the best may have a large error, but only in proportion to its reward.
    error = jnp.maximum(error - accuracy * jnp.abs(rewards), 0)
    if model.temperature is None:
        rewards = rewards.astype(model.dtype)
    else:
        # A soft maximum is taken in float64, since its rounding does not shrink with the values.
        terms = 4 * (1 + math.log(model.num_actions)) * (1 + model.num_actions / 16)
        error += terms * accuracy * model.exact_temperature
    return Frame(anchor, level, rewards, magnitude(error, axes=2), error if by_row else None)


def _under_policy(
    policy: Policy,
    rewards: Float[Array, "S A"],
    error: Float[Array, "S A"],
    origin: Float[Array, " S"],
    accuracy: float,
) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """A policy's mean reward, and its error."""
    if isinstance(policy, Deterministic):
        return policy.average(rewards), policy.average(error)
    exact = policy.exact()
    summing = accuracy + 2 * rewards.shape[1] * ROUNDOFF_64
    leak = finite(exact.leak)
    leak_error = jnp.where(leak == 0, 0, summing * jnp.abs(origin))
    mean_error = exact.average(error + summing * jnp.abs(rewards)) + leak_error
    return exact.average(rewards) - leak * origin, mean_error
