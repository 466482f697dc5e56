"""One step of each tabular method. These take one table, so use `jax.vmap` for a batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxmdp.core.inputs import as_array, float_dtype, is_traced, on_device
from jaxmdp.core.numerics import extremes, row_sums


def td_error(value: Any, reward: Any, discount: Any, next_value: Any) -> Array:
    """r + γ v' - v. Where the episode ends, pass a discount of 0."""
    return reward + discount * jnp.where(discount == 0, 0, next_value) - value


def epsilon_greedy(q: Float[Array, "*rows A"], epsilon: Any) -> Float[Array, "*rows A"]:
    """The probability of each action. Ties share equally, and an action at `-inf` gets none."""
    q = _table(q)
    allowed, best = (q > -jnp.inf).astype(q.dtype), (q == extremes(q)[1][..., None]).astype(q.dtype)
    choices, ties = row_sums(allowed, best)
    return epsilon * allowed / choices[..., None] + (1 - epsilon) * best / ties[..., None]


def td0_update(
    values: Float[Array, " S"],
    state: Any,
    reward: Any,
    next_state: Any,
    *,
    discount: Any,
    step_size: Any,
) -> Float[Array, " S"]:
    """The values, with that of `state` moved toward r + γ V(s')."""
    values = _table(values)
    return _move(values, (state,), reward, discount, _at(values, next_state), step_size)


def sarsa_update(
    q: Float[Array, "S A"],
    state: Any,
    action: Any,
    reward: Any,
    next_state: Any,
    next_action: Any,
    *,
    discount: Any,
    step_size: Any,
) -> Float[Array, "S A"]:
    """The table, with Q(s, a) moved toward r + γ Q(s', a')."""
    q = _table(q)
    return _move(q, (state, action), reward, discount, _at(q, next_state, next_action), step_size)


def q_learning_update(
    q: Float[Array, "S A"],
    state: Any,
    action: Any,
    reward: Any,
    next_state: Any,
    *,
    discount: Any,
    step_size: Any,
) -> Float[Array, "S A"]:
    """The table, with Q(s, a) moved toward r + γ max Q(s'). For costs, negate them."""
    q = _table(q)
    return _move(q, (state, action), reward, discount, _at(q, next_state).max(), step_size)


def _table(table: Any) -> Array:
    given = as_array(table, "the table")
    return on_device(given, float_dtype(given))


def _at(table: Array, *index: Any) -> Array:
    """An entry. A position that is out of range raises, or under a transform gives NaN."""
    for position, size, name in zip(index, table.shape, ("state", "action"), strict=False):
        if np.ndim(position) or not (is_traced(position) or 0 <= position < size):
            raise ValueError(f"a {name} must be one number from 0 to {size - 1}, not {position}")
    return table.at[index].get(mode="fill", wrap_negative_indices=False)


def _move(
    table: Array, index: tuple[Any, ...], reward: Any, discount: Any, later: Array, step_size: Any
) -> Array:
    if table.ndim != len(index):
        raise ValueError(f"the table must have {len(index)} axes, not shape {list(table.shape)}")
    change = step_size * td_error(_at(table, *index), reward, discount, later)
    return jnp.where(jnp.isnan(change), jnp.nan, table.at[index].add(change))
