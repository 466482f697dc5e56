"""Checking what a learner is given, and running it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from jaxmdp.analysis.visits import read_initial
from jaxmdp.core import inputs
from jaxmdp.core.failures import mark_failures
from jaxmdp.core.programs import is_key
from jaxmdp.core.pytrees import PerState, batch_shape, map_members
from jaxmdp.engine.primitive import fixed_point
from jaxmdp.learn.loop import Learner, LearningTask, Results
from jaxmdp.learn.rates import Rate
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.models.processes import Data
from jaxmdp.models.validation import check_policy, first_index, is_valid

# From uniform starts, short episodes reach every state. From given ones, they must get somewhere.
_SHORT_EPISODE, LONG_EPISODE = 8, 1000


def episode_limit(episode_length: int | None, initial: Data | None) -> int:
    """The steps after which an episode starts again."""
    if episode_length is None:
        return _SHORT_EPISODE if initial is None else LONG_EPISODE
    if inputs.is_traced(episode_length):
        raise TypeError("episode_length must be a Python integer, not a traced value")
    inputs.check_count("episode_length", episode_length)
    inputs.check_index_range(episode_length, "episode_length")
    return int(episode_length)


def run_learner(
    learner: type[Learner],
    model: Model,
    key: Array,
    steps: int,
    *,
    initial: Data | None,
    episode_length: int | None = None,
    step_size: Any = None,
    epsilon: Any = None,
    ends_when_idle: bool = True,
    policy_validity: Bool[Array, "*batch"] | None = None,
    **given: Any,
) -> Results:
    """A learner's results for the whole batch. Those of an invalid member are NaN and -1.

    `policy_validity` replaces the check of the policy, for a caller that has made its own.
    """
    policies = [given[name] for name in ("policy", "behavior") if given.get(name) is not None]
    keys = _read_key(key)
    inputs.broadcast_batches(
        model=batch_shape(model), key=keys.shape, policy=batch_shape(tuple(policies))
    )
    if ends_when_idle:
        model = model.ending_in(map_members(_idle, jax.lax.stop_gradient(model)))
    task = LearningTask(
        learner,
        model,
        jax.random.key_data(keys),
        jax.random.key_impl(keys),
        _read_steps(steps),
        _read_initial(initial, model),
        np.array(episode_limit(episode_length, initial), np.int32),  # type: ignore[arg-type]
        step_size=Rate.of(step_size, "step_size", 1e6),
        epsilon=Rate.of(epsilon, "epsilon", 1),
        **given,
    )
    inputs.broadcast_batches(
        model=batch_shape((model, *policies)),
        key=keys.shape,
        step_size=batch_shape(task.step_size),
        epsilon=batch_shape(task.epsilon),
        initial=task.initial.shape[:-1],
        init=() if task.init is None else task.init.shape[:-1],
        features=() if task.features is None else task.features.shape[:-2],
    )
    if policy_validity is None:
        checks = [check_policy(model, policy) for policy in policies]
    else:
        checks = [policy_validity]
    if task.behavior is not None:
        checks.append(_check_coverage(model, task.policy, task.behavior))
    checks.append(usable := map_members(_is_usable, model, PerState(task.initial)))
    if not inputs.is_traced(usable) and not usable.all():
        raise ValueError("initial must have no negative weight, and some that is positive")
    results = fixed_point(task)
    if not inputs.is_traced(checks):
        return results
    valid = jnp.stack([jnp.broadcast_to(check, batch_shape(task)) for check in checks]).all(0)
    return mark_failures((~valid).astype(jnp.int32), results)


def _read_steps(steps: Any) -> Any:
    if inputs.is_traced(steps):
        return steps.astype(jnp.int32)
    inputs.check_count("steps", steps, least=0)
    inputs.check_index_range(steps, "steps")
    return np.array(steps, np.int32)


def _read_key(key: Any) -> Array:
    if is_key(key):
        return key
    if getattr(key, "dtype", None) != np.uint32 or not key.ndim:
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}")
    return jax.random.wrap_key_data(key)


def _read_initial(initial: Data | None, model: Model) -> Array:
    """The weight of each start state. By default, all but the terminal ones weigh alike."""
    if initial is None:
        if model.terminal is None:
            return jnp.ones(model.num_states, model.dtype)
        return (~model.terminal | model.terminal.all(-1, keepdims=True)).astype(model.dtype)
    return read_initial(initial, model)


def _idle(model: Model) -> Bool[Array, " S"]:
    return model.idle


def _is_usable(model: Model, initial: PerState) -> Bool[Array, ""]:
    return is_valid(model, None) & (initial.data >= 0).all() & (initial.data.sum() > 0)


def _check_coverage(model: Model, policy: Any, behavior: Policy) -> Bool[Array, "*batch"]:
    """Whether the behavior tries every action that the policy takes, as importance ratios need."""
    unseen = map_members(_unseen, model, policy, behavior)
    if not inputs.is_traced(unseen) and unseen.any():
        state, action = first_index(unseen)[-2:]
        raise ValueError(
            f"state {state}: the policy takes action {action}, but behavior never does"
        )
    return ~unseen.any((-2, -1))


def _unseen(model: Model, policy: Policy, behavior: Policy) -> Bool[Array, "S A"]:
    taken, tried = (x.weights(model.num_actions, model.dtype) > 0 for x in (policy, behavior))
    return taken & ~tried & model.live[:, None]
