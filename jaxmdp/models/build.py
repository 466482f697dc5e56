"""From a user's arrays, or function, to a checked `Model`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax import Array

from jaxmdp.core import inputs
from jaxmdp.core.inputs import Given
from jaxmdp.core.pytrees import Shape, batch_shape, call_without_copies
from jaxmdp.core.remainders import get_input_roundoff
from jaxmdp.models.assembly import Assembly, FromArrays, FromStep, store_outcomes
from jaxmdp.models.model import Model
from jaxmdp.models.sparse import Continued, PackedMatrix, Sparse, read_lists
from jaxmdp.models.step import trace_step
from jaxmdp.models.validation import raise_if_invalid

_REWARD_HINT = "R(s, a, s') goes in transition_rewards=, R(s) in state_rewards=."
# A function's transitions are stored up to this many. Under `vmap`, each member would store them.
_STORED, _STORED_IF_TRACED = 2**25, 2**20


class Declared(NamedTuple):
    """What a user may say of a model, however it is stored."""

    mask: Any
    terminal: Any
    minimize: bool
    substochastic: bool
    roundoff: float | None = None
    """The probabilities' rounding, if it is not that of their dtype."""


def build_model(
    transitions: Any, reward_forms: dict[str, Any], discount: Any, options: Declared
) -> Model:
    """Check shapes, copy the arrays to the device, and raise if a concrete model is invalid."""
    given = [form for form, value in reward_forms.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(reward_forms)}; got {given or 'none'}")
    form, rewards, pattern = given[0], reward_forms[given[0]], None
    if scipy.sparse.issparse(transitions):
        packed = PackedMatrix.of(transitions)
        pattern, probs = packed.lists().read()
        if form == "transition_rewards":
            rewards = packed.lookup(rewards, form)
    elif isinstance(transitions, Continued):
        pattern, probs = transitions.read()
    elif isinstance(transitions, Sparse):
        pattern, probs = read_lists(transitions)
    else:
        probs = inputs.as_array(transitions, "transitions")
        _check_dense_shape(probs.shape)
    sizes = probs.shape[-3] if pattern is None else pattern.num_states, probs.shape[-2]
    inputs.check_index_range(probs.shape[-3] * probs.shape[-2], "states × actions")

    axes, shape, hint = {
        "rewards": ("S, A", sizes, _REWARD_HINT),
        "transition_rewards": ("S, A, S" if pattern is None else "S, A, K", probs.shape[-3:], ""),
        "state_rewards": ("S", sizes[:1], ""),
    }[form]
    rewards = _read(rewards, form, axes, shape, hint)
    dtype = inputs.float_dtype(probs, rewards, _read_discount(discount)[1])
    batches = {
        "transitions": np.broadcast_shapes(probs.shape[:-3], batch_shape(pattern)),
        form: rewards.shape[: -len(shape)],
    }
    arrays = (
        pattern,
        inputs.split(probs, dtype, inputs.as_argument),
        inputs.split(_keep_from_underflow(rewards, dtype), dtype, inputs.as_argument),
    )
    rounding = options.roundoff or get_input_roundoff(probs) or inputs.given_roundoff(probs.dtype)
    source = FromArrays(form, rounding, inputs.is_traced((probs, rewards)))
    return _assemble(source, arrays, sizes, batches, dtype, discount, options)


def build_from_function(
    function: Callable[..., Any],
    params: Any,
    counts: dict[str, Any],
    discount: Any,
    options: Declared,
) -> Model:
    """The model of a function of one transition: stored if it is small enough, else computed."""
    step, operands = trace_step(function, params, **counts)
    sizes = step.num_states, step.num_actions
    limit = _STORED_IF_TRACED if inputs.is_traced(operands) else _STORED
    if step.num_states * step.num_actions * step.num_events <= limit:
        probs, next_states, rewards = store_outcomes(step, operands)
        forms = {"transition_rewards": rewards}
        lists = Sparse(next_states, probs.astype(step.prob_dtype))
        model = build_model(lists, forms, discount, options)
        if step.reward_depends_on_event:
            return model
        shared = jax.tree.map(lambda table: table[..., :1], model.transition_rewards)
        return dataclasses.replace(model, transition_rewards=shared)
    dtype = inputs.float_dtype(np.zeros((), step.dtype), _read_discount(discount)[1])
    source = FromStep(dataclasses.replace(step, dtype=dtype))
    return _assemble(source, (operands,), sizes, {}, dtype, discount, options)


def _assemble(
    source: FromArrays | FromStep,
    arrays: tuple[Any, ...],
    sizes: Shape,
    batches: dict[str, Shape],
    dtype: np.dtype,
    discount: Any,
    options: Declared,
) -> Model:
    gamma = _read_discount(discount)[0]
    mask = _read_flags(options.mask, "mask", "S, A", sizes)
    terminal = _read_flags(options.terminal, "terminal", "S", sizes[:1])
    batch = inputs.broadcast_batches(
        **batches,
        discount=gamma.shape,
        mask=() if mask is None else mask.shape[:-2],
        terminal=() if terminal is None else terminal.shape[:-1],
    )
    assembly = Assembly(source, batch, bool(options.minimize), bool(options.substochastic))
    discounts = inputs.split(gamma, dtype, inputs.as_argument)
    model, valid = call_without_copies(assembly, arrays, discounts, mask, terminal)
    raise_if_invalid(valid, model, None)
    return model


def _read_discount(discount: Any) -> tuple[Given, Given | float]:
    """The discount, and what it brings to the choice of a dtype."""
    if discount is None:
        raise TypeError("a model needs a discount")
    gamma = inputs.as_array(discount, "discount")
    return gamma, discount if type(discount) is float else gamma


def _check_dense_shape(shape: Shape) -> None:
    if len(shape) < 3 or shape[-3] != shape[-1]:
        hint = ""
        if len(shape) >= 2 and shape[-2] == shape[-1]:
            hint = (
                " If these are [A, S, S], pass np.swapaxes(P, -3, -2)."
                if len(shape) > 2
                else " For a process without actions, use MRP."
            )
        raise ValueError(
            "transitions must have shape [..., S, A, S] (state, action, next state), "
            f"not {list(shape)}.{hint}"
        )
    if 0 in shape[-3:]:
        raise ValueError(f"a model needs a state and an action, but transitions are {list(shape)}")


def _read(value: Any, name: str, axes: str, sizes: Shape, hint: str) -> Given:
    given = inputs.as_array(value, name)
    inputs.check_axes(given, name, axes, sizes, hint)
    return given


def _read_flags(value: Any, name: str, axes: str, sizes: Shape) -> Array | None:
    if value is None:
        return None
    hint = "It holds one true or false per entry, not a list of numbers."
    flags = _read(value, name, axes, sizes, hint)
    if flags.dtype != bool and not inputs.is_traced(flags) and not np.isin(flags, (0, 1)).all():
        raise ValueError(f"{name} must hold only true and false, or 1 and 0")
    return inputs.as_argument(flags, bool)


def _keep_from_underflow(rewards: Given, dtype: np.dtype) -> Given:
    """Round tiny rewards away from zero, so that the bound allows for their loss."""
    if isinstance(rewards, jax.Array) or not inputs.is_float(rewards):
        return rewards
    tiny = np.finfo(dtype).tiny
    underflows = (np.abs(rewards) < tiny) & (rewards != 0)
    return np.where(underflows, np.sign(rewards) * tiny, rewards) if underflows.any() else rewards
