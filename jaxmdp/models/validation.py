"""What makes a model or a policy invalid, and the words to say so."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.core.inputs import is_traced
from jaxmdp.core.numerics import any_of, extremes
from jaxmdp.core.pytrees import map_members, member, vectorize
from jaxmdp.models.distributions import ROW_TOLERANCE
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy, Stochastic

# For each kind of fault, where it is: by state and action, by state, or in the member as a whole.
Faults = dict[str, Array]


def check_model(model: Model) -> Float[Array, " 2"]:
    """One member's `leak_range`, which records whether it is valid."""
    leaks = jnp.where(model.active, model.transitions.leak, 0)
    found = jnp.stack(extremes(jax.lax.stop_gradient(leaks), axes=2)).astype(model.dtype)
    return jnp.where(_any(_model_faults(model)), jnp.nan, found)


def is_valid(model: Model, policy: Policy | None) -> Bool[Array, ""]:
    """Whether one member, and its policy if there is one, has no fault."""
    valid = ~jnp.isnan(model.leak_range[0])
    if model.temperature is not None:
        valid &= (model.temperature > 0) & (model.temperature < jnp.inf)
    return valid if policy is None else valid & ~_any(_policy_faults(model, policy))


def _model_faults(model: Model) -> Faults:
    active, leak = model.active, model.transitions.leak.astype(model.dtype)
    miss = -leak if model.substochastic else jnp.abs(leak)
    is_growing = active & (model.gap > 0) & (model.gap + model.discount * leak <= 0)
    return {
        "discount": ~((model.discount >= 0) & (model.gap >= 0)),
        "row": active & ~(miss <= ROW_TOLERANCE),
        "reward": active & ~jnp.isfinite(model.rewards),
        "no action": ~model.allowed.any(-1),
        "growth": is_growing & model.substochastic,
    }


def _policy_faults(model: Model, policy: Policy) -> Faults:
    malformed = policy.malformed(model.num_actions)
    chosen = policy.weights(model.num_actions, model.dtype) != 0
    return {
        "policy": malformed & model.live if isinstance(policy, Stochastic) else malformed,
        "forbidden": chosen & ~model.allowed & model.live[:, None],
    }


def _any(faults: Faults) -> Bool[Array, ""]:
    tables = [where.reshape(where.shape + (1,) * (2 - where.ndim)) for where in faults.values()]
    return any_of(functools.reduce(jnp.logical_or, tables))


def check_policy(model: Model, policy: Policy) -> Bool[Array, "*batch"]:
    """Which members are valid with their policy. If that can be read, all are, or it raises."""
    valid = map_members(is_valid, model, policy)
    raise_if_invalid(valid, model, policy)
    return valid


def raise_if_invalid(
    valid: Bool[Array | np.ndarray, "*batch"],
    model: Model,
    policy: Policy | None,
    staged: bool = False,
) -> None:
    """Raise for the first invalid member. Under a transform nothing can be read, so pass.

    With `staged`, the last batch axis of the model and the policy is time.
    """
    if is_traced((valid, model, policy)) or np.asarray(valid).all():
        return
    invalid = ~np.asarray(vectorize(is_valid, model, policy))
    if not invalid.any():
        raise ValueError("an option is invalid: tol must be positive, and terminal values finite")
    index, count = first_index(invalid), (invalid.any(-1) if staged else invalid).sum()
    batch = index[:-1] if staged else index
    place = [name_member(batch)] if batch else []
    place += [f"stage {index[-1]}"] if staged and invalid.shape[-1] > 1 else []
    others = f" {count} members are invalid in all." if count > 1 else ""
    _raise_first_fault(*member((model, policy), index), place, others)


def first_index(flags: Any) -> tuple[int, ...]:
    """Where the first true entry is."""
    return tuple(map(int, np.argwhere(jax.device_get(flags))[0]))


def name_member(index: tuple[int, ...]) -> str:
    """A batch position, in words."""
    return f"member {index[0] if len(index) == 1 else index}"


def _raise_first_fault(
    model: Model, policy: Policy | None, place: list[str], others: str
) -> NoReturn:
    faults = _model_faults(model) | ({} if policy is None else _policy_faults(model, policy))
    found = (item for item in faults.items() if item[1].any())
    kind, where = next(found, ("temperature", np.True_))
    position = first_index(where)
    place += [f"{axis} {i}" for axis, i in zip(("state", "action"), position, strict=False)]
    prefix = f"{', '.join(place)}: " if place else ""
    raise ValueError(f"{prefix}{_describe(kind, model, policy, position)}.{others}")


def _describe(kind: str, model: Model, policy: Policy | None, position: tuple[int, ...]) -> str:
    payoff, forbids = ("cost", "+inf") if model.minimize else ("reward", "-inf")
    match kind, policy:
        case "discount", _:
            return f"the discount is {1 - float(model.gap):.9g}, but must be in [0, 1]"
        case "temperature", _:
            return f"the temperature is {model.temperature:.9g}, but must be positive and finite"
        case "row", _:
            next_states, probs = model.transitions.rows().one(*position)
            if (strays := next_states[(next_states < 0) | (next_states >= model.num_states)]).size:
                last = model.num_states - 1
                return f"a next state is {strays[0]}, but states run from 0 to {last}"
            return _describe_law("transition", "next state", next_states, probs)
        case "reward", _:
            return (
                f"the {payoff} is {model.rewards[position]} in {model.dtype}. It must be finite, "
                f"or {forbids} to forbid the action"
            )
        case "no action", _:
            return (
                f"no action is available, since each is masked or has a {payoff} of {forbids}. "
                "Allow one, or mark the state as terminal"
            )
        case "growth", _:
            return (
                f"the transition probabilities sum to {1 - float(model.transitions.leak[position])}"
                ", which times the discount is not below 1. Normalise the row"
            )
        case "policy", Deterministic(actions):
            last = model.num_actions - 1
            return f"the policy's action is {actions[position]}, but actions run from 0 to {last}"
        case "policy", Stochastic(probs):
            row = np.asarray(probs[position])
            return _describe_law("policy's", "action", np.arange(len(row)), row)
        case _:
            return "the policy chooses this action, which is not available"


def _describe_law(owner: str, outcome: str, outcomes: np.ndarray, probs: np.ndarray) -> str:
    with np.errstate(invalid="ignore"):
        total = f"the {owner} probabilities sum to {probs.sum(dtype=np.float64):.7g}"
    bad = np.flatnonzero(~(np.isfinite(probs) & (probs >= 0)))
    if bad.size:
        entry = probs[bad[0]]
        kind = "negative" if entry < 0 else "not finite"
        return f"{total}, and that of {outcome} {outcomes[bad[0]]} is {kind} ({entry:.7g})"
    if owner == "transition" and not probs.any():
        return f"{total}, not 1. If the row is unused, say so with mask= or terminal="
    short = owner == "transition" and probs.sum() < 1
    return f"{total}, not 1" + ". If the rest ends the episode, pass substochastic=True" * int(
        short
    )
