"""A model as a process that runs for ever, for long-run averages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmdp.core.pytrees import call_without_copies, vectorize
from jaxmdp.models.model import Model


def endless(model: Model) -> Model:
    """The batch with a discount of 1 and no end to an episode.

    A terminal state leads back to itself and pays nothing.
    """
    if model.substochastic:
        raise ValueError(
            "a substochastic model comes to an end, so it has no long run. Send the missing mass "
            "to a start state instead"
        )
    return call_without_copies(_endless, model)


def _endless(model: Model) -> Model:
    if model.terminal is not None:
        model = vectorize(_absorb, model)
    transitions: Any = model.transitions
    # Only unused rows still have a leak.
    transitions = dataclasses.replace(transitions, leak=jnp.zeros_like(transitions.leak))
    return dataclasses.replace(model.without_discount(), transitions=transitions)


def _absorb(model: Model) -> Model:
    ended = ~model.live[:, None]
    rewards, remainder, error = jax.tree.map(
        lambda table: jnp.where(ended, 0, table),
        (model.rewards, model.reward_remainder, model.reward_error),
    )
    return dataclasses.replace(
        model,
        transitions=model.transitions.absorb(ended[:, 0]),
        rewards=rewards,
        reward_remainder=remainder,
        reward_error=error,
        mask=model.allowed,
        terminal=None,
    )
