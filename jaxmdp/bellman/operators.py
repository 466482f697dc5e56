"""The Bellman operators. Each is written for one member, then jitted and mapped over the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.core import inputs
from jaxmdp.core.numerics import finite, roundoff
from jaxmdp.core.pytrees import PerAction, PerState, batch_shape, vectorize
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy, as_policy
from jaxmdp.models.processes import MDP, MRP, Data, unwrap, wrap
from jaxmdp.models.validation import check_model, is_valid, raise_if_invalid


def q_values(mdp: MDP, v: Data) -> Float[Array, "*batch S A"]:
    """Q(s, a) = R(s, a) + γ Σ P(s, a, s') v(s').

    A forbidden action gets `-inf` (`+inf` as a cost). Terminal states count as 0, whatever `v` is.
    """
    return _apply(_q_values, mdp, v=v)


def greedy(mdp: MDP, v: Data) -> Int[Array, "*batch S"]:
    """The best action of each state under `q_values(mdp, v)`; the lowest-numbered at a tie."""
    return _apply(_greedy, mdp, v=v)


def bellman_optimality(mdp: MDP, v: Data) -> Float[Array, "*batch S"]:
    """(T v)(s) = the best Q(s, a), where Q is `q_values(mdp, v)`."""
    return _apply(_backup_values, mdp, v=v)


def bellman_expectation(mdp: MDP, policy: Data, v: Data) -> Float[Array, "*batch S"]:
    """(T v)(s) = Σ π(s, a) Q(s, a), where Q is `q_values(mdp, v)`."""
    return _apply(_backup_values, mdp, _policy(mdp, policy), v=v)


def bellman_optimality_q(mdp: MDP, q: Data) -> Float[Array, "*batch S A"]:
    """(T q)(s, a) = R(s, a) + γ Σ P(s, a, s') v(s'), where v is the best allowed `q`."""
    return _apply(_backup_q, mdp, q=q)


def bellman_expectation_q(mdp: MDP, policy: Data, q: Data) -> Float[Array, "*batch S A"]:
    """(T q)(s, a) = R(s, a) + γ Σ P(s, a, s') v(s'), where v is the policy's mean of `q`."""
    return _apply(_backup_q, mdp, _policy(mdp, policy), q=q)


def induced_mrp(mdp: MDP, policy: Data) -> MRP:
    """The reward process of following a policy. Terminal states loop to themselves and pay 0."""
    return wrap(MRP, _apply(_induce, mdp, _policy(mdp, policy)))


def _policy(mdp: MDP, policy: Data) -> Policy:
    model = unwrap(mdp, MDP, verify_traced=False)
    return as_policy(policy, model.num_states, model.num_actions, model.dtype)


def _apply(
    operator: Callable[..., Any], mdp: MDP, policy: Policy | None = None, **tables: Data
) -> Any:
    """Check the arguments, and run an operator over their batch."""
    model = unwrap(mdp, MDP, verify_traced=operator is _induce)
    read = {name: _read_table(name, table, model) for name, table in tables.items()}
    named = {"model": model, "policy": policy, **read}
    inputs.broadcast_batches(**{name: batch_shape(tree) for name, tree in named.items()})
    result, valid = _map_operator(operator, model, policy, *read.values())
    if policy is not None:
        raise_if_invalid(valid, model, policy)
    return result


def _read_table(name: str, table: Data, model: Model) -> PerState | PerAction:
    given = inputs.as_array(table, name)
    data = inputs.on_device(given, inputs.float_dtype(given, model.rewards))
    if name == "v":
        inputs.check_axes(data, name, "S", (model.num_states,))
        return PerState(data)
    inputs.check_axes(data, name, "S, A", (model.num_states, model.num_actions))
    return PerAction(data)


@functools.partial(jax.jit, static_argnums=0)
def _map_operator(operator: Callable[..., Any], *args: Any) -> tuple[Any, Array]:
    def on_member(model: Model, policy: Policy | None, *tables: Any) -> tuple[Any, Array]:
        valid = is_valid(model, policy)
        return operator(model, policy, valid, *(table.data for table in tables)), valid

    return vectorize(on_member, *args)


def _spoil(valid: Array, x: Array) -> Array:
    """NaN, with NaN derivatives, for an invalid member."""
    return x * jnp.where(valid, 1.0, jnp.nan)


def _q_values(model: Model, policy: Policy | None, valid: Array, v: Array) -> Array:
    expected = model.transitions.expect(jnp.where(model.live, v, 0))
    # Unused rows may hold NaN, which must reach neither the result nor its derivatives.
    future = model.discount * jnp.where(model.active, expected, 0)
    return jnp.where(
        model.allowed | ~valid, _spoil(valid, model.payoffs() + future), -model.sign * jnp.inf
    )


def _best(model: Model, q: Array) -> tuple[Array, Array]:
    signed = jnp.where(model.allowed, model.sign * q, -jnp.inf)
    return best_actions(jax.lax.stop_gradient(signed))[:2]


def _state_values(model: Model, policy: Policy | None, q: Array) -> Array:
    """The best entry of each state, or the policy's mean. NaN among the entries used spreads."""
    if policy is None:
        best, actions = _best(model, q)
        return jnp.where(jnp.isnan(best), jnp.nan, Deterministic(actions).average(q))
    weights = policy.weights(model.num_actions, q.dtype)
    unused = ~model.allowed | ((weights == 0) & ~jnp.isfinite(q))
    return (weights * jnp.where(unused, 0, q)).sum(-1)


def _greedy(model: Model, policy: None, valid: Array, v: Array) -> Array:
    best, actions = _best(model, _q_values(model, policy, valid, v))
    return jnp.where(valid & ~jnp.isnan(best), actions, -1)


def _backup_values(model: Model, policy: Policy | None, valid: Array, v: Array) -> Array:
    return _spoil(valid, _state_values(model, policy, _q_values(model, policy, valid, v)))


def _backup_q(model: Model, policy: Policy | None, valid: Array, q: Array) -> Array:
    return _q_values(model, policy, valid, _state_values(model, policy, q))


def _induce(model: Model, policy: Policy, valid: Array) -> Model:
    def mean(table: Array | None) -> Array | None:
        if table is None:
            return None
        return policy.average(jnp.where(model.active, finite(table), 0))[:, None]

    transitions = model.transitions.follow(policy)
    if model.terminal is not None:
        transitions = transitions.absorb(model.terminal)
    is_mixture = not isinstance(policy, Deterministic)
    induced = dataclasses.replace(
        model,
        transitions=transitions,
        rewards=_spoil(valid, policy.average(model.payoffs())[:, None]),
        reward_remainder=mean(model.reward_remainder),
        reward_error=None,
        mask=None,
        minimize=False,
        given_roundoff=max(model.given_roundoff, roundoff(model.dtype) * is_mixture),
    )
    return dataclasses.replace(induced, leak_range=check_model(induced))
