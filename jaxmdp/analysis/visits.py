"""Where a policy spends its time: `occupancy` and `stationary_distribution`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.bellman.components import end_components, reachable
from jaxmdp.core import inputs
from jaxmdp.core.numerics import any_of, finite
from jaxmdp.core.pytrees import PerAction, PerState, Shape, batch_shape, map_members
from jaxmdp.criteria.horizon import Stages
from jaxmdp.engine.arguments import read_stages
from jaxmdp.engine.derivatives import LinearTask, Operator, spoil_tangent
from jaxmdp.engine.primitive import fixed_point
from jaxmdp.models.endless import endless
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy, as_policy
from jaxmdp.models.processes import MDP, MRP, Data, discounts_of, unwrap
from jaxmdp.models.validation import (
    check_policy,
    first_index,
    is_valid,
    name_member,
    raise_if_invalid,
)


def occupancy(
    mdp: MDP | MRP,
    policy: Data | None = None,
    initial: Data | None = None,
    *,
    horizon: int | None = None,
    time_varying: bool = False,
) -> Float[Array, "*batch S A"]:
    """The expected discounted number of times that each action is taken in each state.

    Its product with the rewards sums to `initial @ V`. Terminal states get no visits. It is
    differentiable with respect to the model, a policy's probabilities and `initial`.

    Args:
        mdp: The model, or a batch of them. For an `MRP`, the result has no axis of actions.
        policy: As in `evaluate`.
        initial: The index of the start state; or `[..., S]`, the weight of each, such as a
            probability.
        horizon: H. The result is then `[..., H, S, A]`: the visits at each stage, discounted.
        time_varying: As in `solve`.

    Raises:
        ValueError: If the discount is 1 and the policy may never end the episode, or if the visits
            cannot be computed accurately. Under a JAX transform, that member is NaN instead.
    """
    model, followed = read_followed(mdp, policy, "occupancy")
    if initial is None:
        raise TypeError("occupancy needs initial: a start state, or the weight of each")
    start = PerState(read_initial(initial, model))
    if horizon is not None:
        stages = read_stages(model, followed, horizon, None, time_varying)
        inputs.broadcast_batches(stages=batch_shape(stages), initial=batch_shape(start))
        visits, valid = map_members(_stage_visits, stages, start)
        if not inputs.is_traced(valid) and not valid.all():
            raise_if_invalid(valid, stages.model.as_batch(), stages.policy.as_batch(), True)
    elif time_varying:
        raise ValueError("time_varying needs a horizon")
    else:
        starts = PerAction(start.data[..., None, :])
        visits = total_visits(model, followed, starts, discounts_of(mdp).one)[..., 0, :, :]
    return visits if isinstance(mdp, MDP) else visits[..., 0]


def stationary_distribution(mdp: MDP | MRP, policy: Data | None = None) -> Float[Array, "*batch S"]:
    """The long-run share of time that a policy, or an `MRP`, spends in each state.

    It ignores the discount, and a terminal state keeps the process for ever. It is differentiable
    with respect to the transitions and a policy's probabilities.

    Raises:
        ValueError: If the answer depends on the start, because the chain has several closed
            classes, or if it cannot be computed accurately. Under a JAX transform, that member is
            NaN instead.
    """
    given, followed = read_followed(mdp, policy, "stationary_distribution")
    valid = _validity(given, followed)
    if given.terminal is not None:
        followed = map_members(_rest_at_the_end, given, followed)
    operator = Operator(endless(given), followed, ~valid, transposed=True, relative=True)
    first = jnp.eye(1, given.num_states, dtype=given.dtype)
    law = _at_least_zero(fixed_point(LinearTask(operator, first))[..., 0, :])
    if not inputs.is_traced(law) and (several := np.isnan(law).any(-1)).any():
        raise ValueError(
            f"{_prefix(first_index(several))}the chain has more than one closed class of states, "
            "or mixes too slowly for an accurate solve, so its long-run distribution depends on "
            "the initial state. Use occupancy with a discount near 1"
        )
    return law


def read_weights(weights: Data, name: str, model: Model) -> Float[Array, "*batch S"]:
    """A finite weight for each state."""
    given = inputs.as_array(weights, name)
    hint = "For state s alone, pass jax.nn.one_hot(s, S)."
    inputs.check_axes(given, name, "S", (model.num_states,), hint)
    if not inputs.is_traced(given) and not np.isfinite(given).all():
        raise ValueError(f"{name} must be finite")
    return inputs.on_device(given, model.dtype)


def read_initial(initial: Data, model: Model) -> Float[Array, "*batch S"]:
    """Convert a state index or weights to weights. A traced index out of range gives NaN."""
    index = inputs.as_array(initial, "initial")
    if index.ndim or index.dtype.kind not in "iu":
        return read_weights(index, "initial", model)
    if not inputs.is_traced(index) and not 0 <= int(index) < model.num_states:
        raise ValueError(
            f"initial is state {index}, but states run from 0 to {model.num_states - 1}"
        )
    weights = jax.nn.one_hot(inputs.indices_on_device(index), model.num_states, dtype=model.dtype)
    return jnp.where(weights.any(), weights, jnp.nan)


def _validity(model: Model, policy: Policy, **batches: Shape) -> Bool[Array, "*batch"]:
    inputs.broadcast_batches(model=batch_shape(model), policy=batch_shape(policy), **batches)
    return check_policy(model, policy)


def read_followed(mdp: MDP | MRP, policy: Data | None, name: str) -> tuple[Model, Policy]:
    """The model, and the policy that an `MDP` needs and an `MRP` lacks."""
    model = unwrap(mdp)
    if isinstance(mdp, MRP) != (policy is None):
        raise TypeError(f"{name} takes a policy for an MDP, and none for an MRP")
    policy = np.zeros(model.num_states, np.int32) if policy is None else policy
    return model, as_policy(policy, model.num_states, model.num_actions, model.dtype)


def total_visits(
    model: Model, policy: Policy, start: PerAction, undiscounted: bool
) -> Float[Array, "*batch K S A"]:
    """`occupancy` for K weightings of the start states, which share one linear solve."""
    valid = _validity(model, policy, weights=batch_shape(start))
    if undiscounted:
        recurrent, trapped = map_members(_recurrence, *lax.stop_gradient((model, policy, start)))
        if not inputs.is_traced(trapped) and trapped.any():
            *index, state = first_index(trapped)
            raise ValueError(
                f"{_prefix(tuple(index))}the policy can reach state {state} and then returns to it "
                "for ever, so with a discount of 1 its visits are infinite. Mark the state as "
                "terminal, or use a discount below 1 or a horizon"
            )
        valid = jnp.logical_and(*jnp.broadcast_arrays(valid, ~trapped.any(-1)))
        model = model.ending_in(recurrent)
    operator = Operator(model, policy, ~valid, transposed=True)
    visits = fixed_point(LinearTask(operator, start.data))
    if not inputs.is_traced(visits) and (lost := ~np.isfinite(visits).all((-2, -1))).any():
        raise ValueError(
            f"{_prefix(first_index(lost))}the episode ends too rarely for its visits to be "
            f"computed accurately in {model.dtype}. Use a smaller discount or a horizon"
        )
    return map_members(_by_action, model, policy, PerAction(visits), start)


def _by_action(model: Model, policy: Policy, visits: PerAction, start: PerAction) -> Array:
    counts = jnp.where(any_of(start.data < 0), visits.data, _at_least_zero(visits.data))
    weights = jnp.where(model.active, policy.weights(model.num_actions, model.dtype), 0)
    return finite(counts)[..., None] * weights[None] + jnp.where(
        any_of(jnp.isnan(counts)), jnp.nan, 0.0
    )


def _recurrence(
    model: Model, policy: Policy, start: PerAction
) -> tuple[Bool[Array, " S"], Bool[Array, " S"]]:
    """The states that the policy returns to for ever, and those of them that trap it."""
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        chain = model.transitions.follow(policy)
        going = (model.live & (model.gap == 0))[:, None]
        recurrent = end_components(chain, going & (chain.leak <= 0)).members
        traps = recurrent & ~model.idle
        return recurrent, traps & reachable(chain, going, (start.data != 0).any(0) & any_of(traps))


def _stage_visits(stages: Stages, start: PerState) -> tuple[Float[Array, "H S A"], Array]:
    @jax.checkpoint
    def advance(law: Array, stage: Array) -> tuple[Array, tuple[Array, Array]]:
        model, policy = stages.model.at(stage), stages.policy.at(stage)
        assert policy is not None
        weights = policy.weights(model.num_actions, model.dtype)
        visits = jnp.where(model.active, law[:, None] * weights, 0)
        (arriving,) = jax.vjp(model.lookahead, jnp.zeros_like(law))[1](visits)
        return arriving, (visits, is_valid(model, policy))

    if not stages.count:
        return jnp.zeros((0, *stages.model.whole.rewards.shape), start.data.dtype), jnp.array(True)
    visits, valid = lax.scan(advance, start.data, jnp.arange(stages.count, dtype=jnp.int32))[1]
    failed = ~valid.all()
    return spoil_tangent(failed, visits) + jnp.where(failed, jnp.nan, 0.0), ~failed


def _rest_at_the_end(model: Model, policy: Policy) -> Policy:
    """The policy with a law in each terminal state, where it may have held anything."""
    if isinstance(policy, Deterministic):
        return Deterministic(jnp.where(model.live, policy.actions, model.allowed.argmax(-1)))
    first = jax.nn.one_hot(model.allowed.argmax(-1), model.num_actions, dtype=model.dtype)
    return dataclasses.replace(
        policy,
        probs=jnp.where(model.live[:, None], policy.probs, first),
        remainder=jax.tree.map(lambda x: jnp.where(model.live[:, None], x, 0), policy.remainder),
        leak=jnp.where(model.live, policy.leak, 0),
    )


def _at_least_zero(x: Array) -> Array:
    """x without the negative entries that rounding leaves, and with its own derivative."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def _prefix(index: tuple[int, ...]) -> str:
    return f"{name_member(index)}: " if index else ""
