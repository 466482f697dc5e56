"""Measuring a model again after it is rebuilt from its leaves, any of which may have changed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.core.inputs import Pair, is_traced, split
from jaxmdp.core.numerics import (
    ROUNDOFF_64,
    drop_stale_remainder,
    finite,
    join,
    pair_error,
    roundoff,
    row_sums,
    sum_dense_rows,
)
from jaxmdp.core.pytrees import PerTransition, array, call_without_copies, pytree, vectorize
from jaxmdp.models.computed import Computed
from jaxmdp.models.dense import Dense
from jaxmdp.models.distributions import measure_rows
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Model
from jaxmdp.models.normalization import add_row_scale, normalize_rows
from jaxmdp.models.policy import Stochastic
from jaxmdp.models.rewards import TransitionRewards, average_rewards
from jaxmdp.models.sparse import build_pattern
from jaxmdp.models.validation import check_model, first_index, name_member

# A smaller disagreement between expected rewards, relative to Σ p |r|, only widens the bound.
_REWARD_TOLERANCE = 1e-5


@pytree
class _MeanRewards:
    """The expected rewards that the transitions imply, and their rounding error."""

    value: Float[Array, "*batch S A"] = array(rank=2)
    remainder: Float[Array, "*batch S A"] | None = array(rank=2)
    error: Float[Array, "*batch S A"] = array(rank=2)
    is_present: Bool[Array, "*batch"] | None = array(rank=0, default=None)


def verify_model(model: Model) -> Model:
    """Recompute every derived leaf, in one pass over the transitions, and normalize the rows.

    A member whose leaves contradict each other is marked invalid. The result has no
    `transition_rewards`.

    Raises:
        ValueError: If concrete expected rewards are not the mean of the transition rewards.
    """
    if is_traced(model):
        return normalize_rows(call_without_copies(_remeasure_model, model)[0])
    # Concrete results can be cached, even if the caller is being traced.
    with jax.core.eval_context():
        model = jax.tree.map(lambda x: x if isinstance(x, Array) else jnp.asarray(x), model)
        measured, is_mismatched = call_without_copies(_remeasure_model, model)
        if np.isnan(np.asarray(measured.leak_range)).any():
            model = dataclasses.replace(model, transitions=_repair_storage(model.transitions))
            measured, is_mismatched = call_without_copies(_remeasure_model, model)
        if is_mismatched is not None and np.asarray(is_mismatched).any():
            *member, state, action = first_index(is_mismatched)
            prefix = f"{name_member(tuple(member))}, " if member else ""
            raise ValueError(
                f"{prefix}state {state}, action {action}: the expected reward is not the mean of "
                "the transition rewards, because a leaf of the model was changed. Build a new MDP "
                "from the changed arrays"
            )
        return normalize_rows(measured)


def _repair_storage(transitions: Any) -> Any:
    """Recompute on the host what a compiled measurement can only reject."""
    if isinstance(transitions, Computed):
        return transitions
    remainder = drop_stale_remainder(transitions.probs, transitions.remainder)
    if isinstance(transitions, Dense):
        return dataclasses.replace(transitions, remainder=remainder)
    old = transitions.pattern
    pattern = build_pattern(old.next_states, transitions.probs, old.owners, old.num_states)
    return dataclasses.replace(transitions, pattern=pattern, remainder=remainder)


def _remeasure_model(model: Model) -> tuple[Model, Bool[Array, "*batch S A"] | None]:
    """Return the measured model, and the rows whose expected reward contradicts the others."""
    stored: Any = model.transitions
    mean, is_mismatched = None, None
    if isinstance(stored, Computed):
        leak, slack, row_scale, mean = vectorize(
            functools.partial(_remeasure_function, model.substochastic, model.given_roundoff),
            stored,
        )
        stored = dataclasses.replace(stored, leak=leak, slack=slack, row_scale=row_scale)
    else:
        tables: Pair = stored.probs, stored.remainder
        if isinstance(stored, Dense):
            stored = Dense.measured(*tables, model.given_roundoff, verify=True)
        else:
            stored = Listed.measured(stored.pattern, *tables, model.given_roundoff, verify=True)
        if model.transition_rewards is not None:
            average = functools.partial(_average_stored_rewards, model.substochastic)
            mean = vectorize(average, stored, model.transition_rewards)
    model = dataclasses.replace(
        model,
        transition_rewards=None,
        transitions=stored,
        reward_remainder=drop_stale_remainder(model.rewards, model.reward_remainder),
        reward_error=jax.tree.map(jnp.abs, lax.stop_gradient(model.reward_error)),
        discount_remainder=drop_stale_remainder(model.discount, model.discount_remainder),
    )
    leak_range = vectorize(check_model, model)
    if mean is not None:
        error, is_mismatched = vectorize(_compare_rewards, *lax.stop_gradient((model, mean)))
        model = dataclasses.replace(model, reward_error=error)
        leak_range = jnp.where(is_mismatched.any((-2, -1))[..., None], jnp.nan, leak_range)
    return dataclasses.replace(model, leak_range=leak_range), is_mismatched


def _average_stored_rewards(
    substochastic: bool, stored: Dense | Listed, kept: TransitionRewards
) -> _MeanRewards:
    def get_pair(table: PerTransition) -> Pair:
        return table.value, table.remainder

    sums = stored.pattern.row_sums if isinstance(stored, Listed) else row_sums
    probs, rewards = (stored.probs, stored.remainder), get_pair(kept.rewards)
    mean, error = average_rewards(probs, rewards, stored.leak, substochastic, sums, False)
    if kept.exit_probs is not None and kept.exit_rewards is not None:
        probs, rewards = get_pair(kept.exit_probs), get_pair(kept.exit_rewards)
        leak = jnp.ones_like(stored.leak)
        exit_mean, exit_error = average_rewards(probs, rewards, leak, True, row_sums, False)
        with jax.enable_x64(True):
            mean = split(join(*mean) + join(*exit_mean), error.dtype)
        error = 2 * (error + exit_error)
    return _MeanRewards(*mean, error, kept.is_present)


def _remeasure_function(
    substochastic: bool, input_roundoff: float, stored: Computed
) -> tuple[Float[Array, "S A"], Float[Array, ""], Float[Array, "S A"] | None, _MeanRewards]:
    """Compute one member's leak, slack, row scale and expected rewards."""
    stored = lax.stop_gradient(stored)
    measured, rewards, error = Computed.measured(stored.step, stored.operands, substochastic)
    if (policy := stored.policy) is not None:
        # These are the transitions of `induced_mrp`, which normalizes before it mixes actions.
        if isinstance(policy, Stochastic):
            unit = max(input_roundoff, roundoff(policy.probs.dtype))
            leak, slack = measure_rows(policy.probs, None, unit, 1, sums=sum_dense_rows)
            policy = dataclasses.replace(policy, leak=leak, slack=slack)
        measured = (measured if substochastic else add_row_scale(measured)).follow(policy)
        if isinstance(policy, Stochastic):
            leak = jnp.where(policy.leak[:, None] == 0, measured.leak, jnp.nan)
            measured = dataclasses.replace(measured, leak=leak)
        rewards = jax.tree.map(lambda table: policy.average(table)[:, None], rewards)
        error = policy.average(error)[:, None]
    if stored.absorbing is not None:
        measured = measured.absorb(stored.absorbing)
    return measured.leak, measured.slack, measured.row_scale, _MeanRewards(*rewards, error)


def _compare_rewards(
    model: Model, mean: _MeanRewards
) -> tuple[Float[Array, "S A"], Bool[Array, "S A"]]:
    """Return a reward error that covers both versions, and where rounding cannot explain it."""
    with jax.enable_x64(True):
        stored = join(model.rewards, model.reward_remainder)
        difference = jnp.abs(stored - join(mean.value, mean.remainder)).astype(model.dtype)
    is_compared = model.active & jnp.isfinite(model.rewards)
    if mean.is_present is not None:
        is_compared &= mean.is_present
    difference = jnp.where(is_compared, difference, 0)
    # The error of `average_rewards` is at least this fraction of Σ p |r|.
    relative_error = 4 * ROUNDOFF_64 + 3 * pair_error(model.dtype)
    tolerance = _REWARD_TOLERANCE / relative_error * mean.error
    is_valid_row = ~jnp.isnan(model.transitions.leak)
    error = mean.error + difference
    if model.reward_error is not None:
        error = jnp.maximum(error, model.reward_error)
    return error, is_valid_row & ~(difference <= finite(tolerance))
