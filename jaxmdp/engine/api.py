"""`solve`, `evaluate` and `solve_average`."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmdp.core import inputs
from jaxmdp.core.failures import mark_failures
from jaxmdp.core.pytrees import Shape, batch_shape
from jaxmdp.criteria.horizon import Stages
from jaxmdp.criteria.loop import Options
from jaxmdp.criteria.solution import Answer, AverageSolution, Solution, Status, raise_if_failed
from jaxmdp.engine.arguments import read_options, read_stages, with_temperature
from jaxmdp.engine.mapping import describe_method
from jaxmdp.engine.primitive import fixed_point
from jaxmdp.engine.tasks import GainTask, HorizonTask, ValueTask
from jaxmdp.models.endless import endless
from jaxmdp.models.policy import Deterministic, Policy, as_policy
from jaxmdp.models.processes import MDP, MRP, Data, Process, discounts_of, unwrap
from jaxmdp.models.validation import raise_if_invalid
from jaxmdp.solvers.base import Solver

# The most numbers in the values and the policy of all stages.
_MOST_KEPT = 2**32


class _Horizon(NamedTuple):
    horizon: int | None
    terminal_values: Data | None
    time_varying: bool
    first_stage_only: bool


def solve(
    mdp: MDP,
    solver: Solver | None = None,
    *,
    tol: Data | None = None,
    max_steps: Data | None = None,
    init: Data | None = None,
    temperature: Data | None = None,
    horizon: int | None = None,
    terminal_values: Data | None = None,
    time_varying: bool = False,
    first_stage_only: bool = False,
    history: bool | int = False,
    progress: bool = False,
    strict: bool = True,
) -> Solution:
    """The optimal values and an optimal policy of each member, with a proved error bound.

    The values are differentiable, to any order, with respect to the transitions, the rewards and
    the discount. At a tie, the derivatives are those of the returned policy.

    Args:
        mdp: The model, or a batch of them. A discount of 1 means the total reward.
        solver: The algorithm; `Auto()` by default.
        tol: `[...]`, the largest error bound to accept. By default it is 1e-9 of the largest
            |value| in float64, and 1e-5 of it in float32; a huge value that a state avoids then
            does not reduce that state's accuracy.
        max_steps: `[...]`, a limit on the solver's steps. By default it runs while it progresses.
        init: `[..., S]`, values to start from.
        temperature: `[...]`, τ in the soft equation V = τ log Σ exp(Q / τ). The policy is then
            probabilities, and differentiable too.
        horizon: H, the number of decisions. The values are then `[..., H + 1, S]` and the policy
            `[..., H, S]`, found by backward induction.
        terminal_values: `[..., S]`, what each state is worth after the last decision; 0 by default.
        time_varying: Read the model's last batch axis as its H stages.
        first_stage_only: Keep only the first stage's values and policy, with no axis of stages.
        history: How many entries of `Solution.history` to keep; `True` means 1,000.
        progress: Show a bar with the current bound. It has no effect under `jit`.
        strict: If false, a member that misses `tol` returns the best values that it reached.

    Raises:
        SolveError: If `strict` and a member misses `tol`. Under a JAX transform, that member has
            NaN values and gradients and actions of -1 instead, and its `status` says why.
    """
    unwrap(mdp, MDP)
    given = {"tol": tol, "max_steps": max_steps, "init": init, "history": history}
    stages = _Horizon(horizon, terminal_values, time_varying, first_stage_only)
    return _run(mdp, None, solver, temperature, stages, strict, progress=progress, **given)


def evaluate(
    mdp: MDP | MRP,
    policy: Data | None = None,
    solver: Solver | None = None,
    *,
    tol: Data | None = None,
    max_steps: Data | None = None,
    init: Data | None = None,
    temperature: Data | None = None,
    horizon: int | None = None,
    terminal_values: Data | None = None,
    time_varying: bool = False,
    first_stage_only: bool = False,
    history: bool | int = False,
    progress: bool = False,
    strict: bool = True,
) -> Solution:
    """The values of a policy, or of an `MRP`, with a proved error bound.

    The options, errors and derivatives are those of `solve`. The values are also differentiable
    with respect to a policy's probabilities. With a temperature, each step also earns that many
    times the policy's entropy.

    Args:
        mdp: The model, or a batch of them.
        policy: Integer actions `[..., S]`, or probabilities `[..., S, A]`. An `MRP` takes none.
            With a horizon, any axis before S is the H stages, or has length 1.
        solver: The algorithm; `Auto()` by default.
        tol: As in `solve`.
        max_steps: As in `solve`.
        init: As in `solve`.
        temperature: As in `solve`.
        horizon: As in `solve`.
        terminal_values: As in `solve`.
        time_varying: As in `solve`.
        first_stage_only: As in `solve`.
        history: As in `solve`.
        progress: As in `solve`.
        strict: As in `solve`.
    """
    model = unwrap(mdp)
    if isinstance(policy, Solver) or isinstance(mdp, MRP) != (policy is None):
        raise TypeError(
            "use evaluate(mdp, policy, solver) for an MDP, evaluate(mrp, solver=...) for an MRP"
        )
    checked = None
    if policy is not None:
        checked = as_policy(policy, model.num_states, model.num_actions, model.dtype)
    given = {"tol": tol, "max_steps": max_steps, "init": init, "history": history}
    stages = _Horizon(horizon, terminal_values, time_varying, first_stage_only)
    return _run(mdp, checked, solver, temperature, stages, strict, progress=progress, **given)


def solve_average(
    mdp: MDP | MRP,
    *,
    tol: Data | None = None,
    max_steps: Data | None = None,
    init: Data | None = None,
    progress: bool = False,
    strict: bool = True,
) -> AverageSolution:
    """The best long-run average reward of each member, with a proved bound on it.

    It solves gain + bias = max over a of (R + P bias), and ignores the model's discount. The gain
    and the bias are differentiable where the policy's chain has one closed class.

    Args:
        mdp: The model, or a batch of them.
        tol: `[...]`, the largest error bound to accept. By default it is 1e-9 of |gain| in
            float64, and 1e-5 of it in float32.
        max_steps: As in `solve`.
        init: `[..., S]`, a bias to start from.
        progress: As in `solve`.
        strict: As in `solve`.

    Raises:
        SolveError: As in `solve`, and if the best gain differs between states.
    """
    model = endless(unwrap(mdp))
    given = {"tol": tol, "max_steps": max_steps, "init": init}
    options = read_options(model, None, history=False, progress=progress, **given)
    _batch_of(options, model=batch_shape(model))
    answer = fixed_point(GainTask(model, options, bool(strict)))
    traced = inputs.is_traced(answer)
    found = answer.gain, answer.values, answer.decision if isinstance(mdp, MDP) else None
    gain, bias, policy = mark_failures(answer.status, found) if traced and strict else found
    solution = AverageSolution(gain, bias, policy, answer.error_bound, answer.status, answer.steps)
    if not traced:
        raise_if_invalid(_valid(answer), model, None)
        if strict:
            raise_if_failed(solution)
    return solution


def describe_default_method(mdp: MDP) -> str:
    """Name the method with which an eager `solve(mdp)` starts, on the device that holds `mdp`."""
    model = unwrap(mdp, MDP)
    defaults = {"tol": None, "max_steps": None, "init": None}
    options = read_options(model, None, history=False, progress=False, **defaults)
    task = ValueTask(model, None, options, True, discounts_of(mdp))
    return describe_method(task, next(iter(model.rewards.devices())))


def _run(
    process: Process,
    policy: Policy | None,
    solver: Solver | None,
    temperature: Data | None,
    horizon: _Horizon,
    strict: bool,
    **given: Any,
) -> Solution:
    model = with_temperature(unwrap(process), temperature, horizon.time_varying)
    options, stages = read_options(model, solver, **given), None
    if horizon.horizon is None:
        if horizon.terminal_values is not None or horizon.time_varying or horizon.first_stage_only:
            raise ValueError("terminal_values, time_varying and first_stage_only need a horizon")
        shape = _batch_of(options, model=batch_shape(model), policy=batch_shape(policy))
        answer = fixed_point(ValueTask(model, policy, options, bool(strict), discounts_of(process)))
    else:
        if any(x is not None for x in (solver, options.max_steps, options.init)) or options.history:
            raise ValueError(
                "a horizon is solved by backward induction, which takes no solver, max_steps, init "
                "or history. For the values after the last stage, use terminal_values"
            )
        stages = read_stages(model, policy, *horizon[:3])
        shape = _batch_of(options, stages=batch_shape(stages))
        _check_kept(stages, shape, horizon.first_stage_only)
        task = HorizonTask(stages, options, bool(strict), bool(horizon.first_stage_only))
        answer = fixed_point(task)
        shape += () if horizon.first_stage_only else (stages.count,)

    traced = inputs.is_traced(answer)
    shown, logs = answer.decision if isinstance(process, MDP) else None, None
    if shown is not None and temperature is not None:
        shown, logs = jnp.exp(shown), shown
    found = answer.values, shown, logs
    values, shown, logs = mark_failures(answer.status, found) if traced and strict else found
    if policy is not None:
        shown = _as_given(policy, shape, horizon.first_stage_only)
    solution = Solution(
        values, shown, answer.error_bound, answer.status, answer.steps, answer.history, logs
    )
    if traced:
        return solution
    if not (valid := _valid(answer)).all():
        staged = () if stages is None else (stages.model.as_batch(), stages.policy.as_batch(), True)
        raise_if_invalid(valid, *(staged or (model, policy)))
    if strict:
        raise_if_failed(solution)
    return solution


def _batch_of(options: Options, **batches: Shape) -> Shape:
    return inputs.broadcast_batches(
        **batches,
        tol=batch_shape(options.tol),
        max_steps=batch_shape(options.max_steps),
        init=() if options.init is None else options.init.shape[:-1],
    )


def _check_kept(stages: Stages, batch: Shape, first_only: bool) -> None:
    model = stages.model.whole
    if first_only and not stages.count:
        raise ValueError("first_stage_only needs a horizon of at least 1")
    each = 1 + (1 if model.temperature is None else 2 * model.num_actions)
    kept = math.prod(batch) * stages.count * model.num_states * each
    if kept > _MOST_KEPT and not first_only:
        raise ValueError(
            f"all stages would hold {kept:,} numbers, above the limit of {_MOST_KEPT:,}. "
            "Pass first_stage_only=True"
        )


def _as_given(policy: Policy, shape: Shape, first_only: bool) -> Array:
    given, rank = (policy.actions, 1) if isinstance(policy, Deterministic) else (policy.probs, 2)
    if first_only and given.ndim > rank:
        given = jnp.take(given, 0, -rank - 1)
    return jnp.broadcast_to(given, shape + given.shape[-rank:])


def _valid(answer: Answer) -> np.ndarray:
    return np.asarray(answer.status) != Status.INVALID_INPUT
