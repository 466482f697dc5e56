"""The rewards of individual transitions, for samples and sensitivities. Solvers use their mean."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.core import inputs
from jaxmdp.core.numerics import finite, join, magnitude
from jaxmdp.core.pytrees import PerTransition, batch_shape
from jaxmdp.core.tables import entry
from jaxmdp.models.computed import Computed
from jaxmdp.models.dense import Dense
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Model
from jaxmdp.models.rewards import TransitionRewards

type RewardReader = Callable[[Int[Array, ""], Int[Array, ""]], Float[Array, " #K"]]


def attach_transition_rewards(
    model: Model,
    rewards: Float[np.ndarray, "*batch S+T A #K"],
    exit_probs: Float[np.ndarray, "*batch S A E"] | None = None,
    exit_rewards: Float[np.ndarray, "*batch S A E"] | None = None,
    is_present: np.ndarray | None = None,
) -> Model:
    """Add transition rewards to a stored model that already has their mean."""
    assert isinstance(model.transitions, Dense | Listed)
    *lists, length = model.transitions.probs.shape[-3:]
    length = 1 if rewards.shape[-1:] == (1,) else length
    inputs.check_axes(rewards, "transition_rewards", "S, A, K", (*lists, length))
    if exit_probs is not None or exit_rewards is not None:
        shape = getattr(exit_probs, "shape", ())
        if shape != getattr(exit_rewards, "shape", ()) or shape[-3:-1] != model.rewards.shape[-2:]:
            raise ValueError("exit_probs and exit_rewards must both have shape [..., S, A, E]")
    table, probs, payments = jax.tree.map(
        lambda table: PerTransition(*inputs.split(table, model.dtype)),
        (rewards, exit_probs, exit_rewards),
    )
    flags = None if is_present is None else inputs.on_device(is_present, bool)
    attached = TransitionRewards(table, probs, payments, flags)
    inputs.broadcast_batches(model=batch_shape(model), transition_rewards=batch_shape(attached))
    return dataclasses.replace(model, transition_rewards=attached)


def _get_function(model: Model) -> Computed | None:
    """Return the transitions if they compute rewards. An induced MRP has only their mean."""
    stored = model.transitions
    return stored if isinstance(stored, Computed) and stored.policy is None else None


def read_joined_row(table: PerTransition, *index: Int[Array, ""]) -> Float[Array, " K"]:
    """Read one list of a table, in float64."""
    return join(*jax.tree.map(lambda x: entry(x, *index), (table.value, table.remainder)))


def make_reward_reader(model: Model) -> RewardReader | None:
    """Return a function that reads one list's rewards, or None if the model has only means."""
    if (computed := _get_function(model)) is not None:
        step, operands = computed.step, computed.operands
        return lambda state, action: step(operands, state[None], action[None, None]).rewards[0, 0]
    if (kept := model.transition_rewards) is None:
        return None
    return lambda state, action: read_joined_row(kept.rewards, state, action)


def tabulate_function_rewards(computed: Computed) -> Float[Array, "S A #K"] | None:
    """Compute the reward of every event, unless a policy has averaged them."""
    if computed.policy is not None:
        return None
    step = computed.step
    event_count = step.num_events if step.reward_depends_on_event else 1

    def compute_block(states: Int[Array, " n"]) -> Float[Array, "n A #K"]:
        return step(computed.operands, states, step.every_action).rewards[..., :event_count]

    return step.map_states(compute_block, step.num_actions)


def tabulate_transition_rewards(model: Model) -> Float[Array, "S+T A #K"] | None:
    """Return the rewards of every list of one member, or None if the model has only means."""
    if (computed := _get_function(model)) is not None:
        return tabulate_function_rewards(computed)
    if (kept := model.transition_rewards) is None:
        return None
    rewards = kept.rewards.value
    return rewards if kept.is_present is None else jnp.where(kept.is_present, rewards, 0)


def compute_max_reward(model: Model) -> Float[Array, ""]:
    """Compute the largest |reward| that one step of one member can pay."""

    def reduce_rows(probs: Float[Array, "n A K"], rewards: Float[Array, "n A #K"]) -> Array:
        return magnitude(jnp.where(probs > 0, finite(rewards), 0))

    row_maxima, stored, kept = [model.payoffs()], model.transitions, model.transition_rewards
    if (computed := _get_function(model)) is not None:
        step = computed.step

        def reduce_block(states: Int[Array, " n"]) -> Float[Array, "n A"]:
            probs, _, rewards = step(computed.operands, states, step.every_action)
            return reduce_rows(probs, rewards)

        row_maxima.append(step.map_states(reduce_block, step.num_actions))
    elif kept is not None:
        assert isinstance(stored, Dense | Listed)
        maxima = reduce_rows(stored.probs, kept.rewards.value)
        row_maxima.append(
            stored.pattern.fold(maxima, "max") if isinstance(stored, Listed) else maxima
        )
        if kept.exit_probs is not None and kept.exit_rewards is not None:
            row_maxima.append(reduce_rows(kept.exit_probs.value, kept.exit_rewards.value))
    return magnitude(jnp.where(model.active[None], jnp.stack(row_maxima), 0), axes=3)
