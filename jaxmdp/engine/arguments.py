"""Reading the keyword arguments of a solve."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmdp.core import inputs
from jaxmdp.core.pytrees import Shape, Staged, batch_shape
from jaxmdp.criteria.horizon import Stages
from jaxmdp.criteria.loop import Options
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.solvers.auto import Auto
from jaxmdp.solvers.base import Solver

_DEFAULT_HISTORY = 1000


def read_options(
    model: Model,
    solver: Solver | None,
    *,
    tol: Any,
    max_steps: Any,
    init: Any,
    history: bool | int,
    progress: bool,
) -> Options:
    """Check the options of a solve."""
    solver = Auto() if solver is None else solver
    if not isinstance(solver, Solver):
        raise TypeError(
            f"solver must be a Solver object, such as PolicyIteration(), not {solver!r}"
        )
    if type(solver).__hash__ is None:
        raise TypeError(f"{type(solver).__name__} must be hashable: make it a frozen dataclass")
    if not isinstance(history, int | np.integer) or history < 0:
        raise ValueError(f"history must be True, False or a number of entries, not {history!r}")
    return Options(
        tol=None if tol is None else _read_tol(tol, model.dtype),
        max_steps=None if max_steps is None else _read_max_steps(max_steps),
        init=None if init is None else _read_init(init, model),
        solver=solver,
        history=_DEFAULT_HISTORY if history is True else int(history),
        progress=bool(progress),
    )


def _read_tol(tol: Any, dtype: np.dtype) -> Any:
    given = inputs.as_array(tol, "tol")
    if inputs.is_traced(given):
        return jax.lax.stop_gradient(given).astype(dtype)
    given = np.asarray(given, np.float64)
    if not (given > 0).all():
        raise ValueError(f"tol must be positive, not {given.min()}")
    # Rounded down, so that a bound within it is within the tolerance given.
    limits = np.finfo(dtype)
    return np.asarray(np.clip(given * (1 - float(limits.eps)), limits.tiny, limits.max), dtype)


def _read_max_steps(max_steps: Any) -> Any:
    given = inputs.as_array(max_steps, "max_steps")
    if not inputs.is_traced(given):
        given = np.asarray(given, np.float64)
        if not ((given >= 0) & (given == np.floor(given))).all():
            raise ValueError(f"max_steps must be a whole number, at least 0, not {max_steps}")
        return np.asarray(given.clip(0, np.iinfo(np.int32).max), np.int32)
    return given.astype(np.int32)


def _read_init(init: Any, model: Model) -> Array:
    given = inputs.as_array(init, "init")
    inputs.check_axes(given, "init", "S", (model.num_states,))
    return jax.lax.stop_gradient(inputs.on_device(given, model.dtype))


def with_temperature(model: Model, temperature: Any, time_varying: bool) -> Model:
    """The model with a temperature, if one is given."""
    if temperature is None:
        return model
    given = inputs.as_array(temperature, "temperature")
    if given.dtype == bool:
        raise ValueError(f"temperature must be a positive number, not {temperature}")
    given = given[..., None] if time_varying else given
    inputs.broadcast_batches(model=batch_shape(model), temperature=given.shape)
    value, remainder = inputs.split(given, model.dtype)
    return dataclasses.replace(model, temperature=value, temperature_remainder=remainder)


def read_stages(
    model: Model, policy: Policy | None, horizon: Any, terminal_values: Any, time_varying: bool
) -> Stages:
    """Check a horizon, and everything that has an axis of stages."""
    if inputs.is_traced(horizon):
        raise TypeError("horizon sets the shape of the result, so it cannot be a traced value")
    inputs.check_count("horizon", horizon, least=0)
    count, batch, policies = int(horizon), batch_shape(model), batch_shape(policy)
    inputs.check_index_range(count + 1, "horizon + 1")
    if time_varying and (not batch or not count or batch[-1] not in (1, count)):
        raise ValueError(
            f"with time_varying=True, the model's last batch axis is its {count} stages, "
            f"but its batch axes are {list(batch)}"
        )
    _check_policy_stages(policies, count, batch[:-1] if time_varying else batch)
    final: tuple[Array | None, Array | None] = None, None
    if terminal_values is not None:
        given = inputs.as_array(terminal_values, "terminal_values")
        inputs.check_axes(given, "terminal_values", "S", (model.num_states,))
        final = inputs.split(given, model.dtype)
    stages = Stages(Staged.of(model, time_varying), Staged.of(policy, True), *final, count)
    inputs.broadcast_batches(
        model=batch_shape(stages.model),
        policy=policies[:-1],
        terminal_values=() if final[0] is None else final[0].shape[:-1],
    )
    return stages


def _check_policy_stages(policies: Shape, count: int, members: Shape) -> None:
    hint = "Policies that do not change with time need an axis of 1 there, as in [B, 1, S]"
    if policies and policies[-1] not in (1, count):
        raise ValueError(
            f"with a horizon, a policy's axis before its states is its {count} stages, "
            f"but it has {policies[-1]}. {hint}"
        )
    if count > 1 and policies == members[-1:] == (count,):
        raise ValueError(
            f"the policy's first axis could be the {count} stages or the {count} members. "
            f"{hint}; one that all members share needs [1, H, S]"
        )
