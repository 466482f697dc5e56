"""Choosing a model's parameters by gradient descent."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.analysis.descent import Descent, DesignStatus, State, make_optimizer_key
from jaxmdp.core import inputs
from jaxmdp.core.failures import ignore_statuses, report_status
from jaxmdp.core.numerics import lenient_promotion
from jaxmdp.core.programs import Program
from jaxmdp.core.progress import logger, progress_bar
from jaxmdp.core.pytrees import pytree
from jaxmdp.core.sharding import with_automatic_axes
from jaxmdp.criteria.loop import RUNNING
from jaxmdp.criteria.solution import Solution, Status
from jaxmdp.engine.api import evaluate, solve
from jaxmdp.models.processes import MDP, MRP
from jaxmdp.models.sparse import Sparse

# An eager run returns to Python about this often, to draw its bar and to hear Ctrl-C.
_SECONDS = 0.2


@pytree
class Design:
    """The end of a descent. With `starts=True`, everything has a leading axis of starts."""

    params: Any
    """The last parameters whose solve and loss were good; if none were, the first."""
    loss: Float[Array, "*starts"]
    """The loss at `params`."""
    solution: Solution
    """The solution at `params`."""
    losses: Float[Array, "*starts steps"]
    """The loss before each step, and NaN from a failure on."""
    status: Int[Array, "*starts"]
    """A `DesignStatus`."""
    steps: Int[Array, "*starts"]
    """The steps that led to `params`."""
    history: Any
    """If asked for, the parameters before each step."""


def design(
    build: Callable[[Any], MDP | MRP],
    objective: Callable[[Any, Solution], Any],
    params: Any,
    optimizer: Any,
    steps: int,
    *,
    project: Callable[[Any], Any] | None = None,
    starts: bool = False,
    history: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Design:
    """Minimise `objective(params, solve(build(params)))` in one compiled loop.

    Each solve starts from the last one's values. A failed solve, or a loss or gradient that is not
    finite, ends that start with its reason in `status`. An optimiser with a line search stops
    early once the loss no longer falls.

    Args:
        build: From parameters to a model, or a batch of them.
        objective: From the parameters and their `Solution` to one number.
        params: Any pytree of real arrays.
        optimizer: Any Optax optimiser, `optax.lbfgs()` included. A new object compiles anew.
        steps: The most steps to take.
        project: From parameters to the nearest allowed ones; see `project_rows`. It is applied to
            the first parameters and after each step, and must be differentiable.
        starts: Read the first axis of every array in `params` as separate starts.
        history: Keep the parameters before each step.
        progress: Show a bar. By default, only on a terminal or in a notebook.
        **options: Passed to `solve`, such as `temperature`, `horizon`, `solver` and `tol`.

    Raises:
        ValueError: If the first parameters of every start give an invalid model, or if the
            gradient of the objective is identically zero, as that of a greedy policy is.
    """
    inputs.check_count("steps", steps, least=0)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must come from Optax, as optax.adam(0.1) does, not {optimizer!r}"
        )
    params, one = _read_params(params, starts)
    init = options.pop("init", None)

    def solve_from(params: Any, values: Any) -> Solution:
        model = build(params)
        run: Any = evaluate if isinstance(model, MRP) else solve
        return run(model, **options, init=values if options.get("horizon") is None else init)

    def loss(params: Any, values: Any) -> tuple[Array, Solution]:
        solution = solve_from(params, values)
        value = objective(params, solution)
        if not isinstance(value, Array | float) or jnp.ndim(value):
            found = jax.tree.map(lambda x: list(np.shape(x)), value)
            raise ValueError(f"objective must return one number, not {found}")
        return jnp.asarray(value, inputs.float_dtype(value)), solution

    values = jax.eval_shape(lambda params: solve_from(params, init).values, one)
    program, closure, _ = Program.trace(loss, one, values, origin=(build, objective))
    projection, limits = (None, []) if project is None else _trace_projection(project, one)
    optimizer_key = make_optimizer_key(optimizer, one)
    descent = Descent(program, projection, optimizer, optimizer_key, int(steps), bool(history))
    run = functools.partial(_call, descent, bool(starts), jax.device_put((closure, limits)))
    first = jnp.zeros(values.shape, values.dtype)
    if init is not None:
        first = jnp.broadcast_to(
            inputs.on_device(inputs.as_array(init, "init"), first.dtype), first.shape
        )
    state = run(Descent.start, params, first)
    if inputs.is_traced((state, closure, limits)):
        state = run(Descent.advance, state, np.int32(steps + 1))
    else:
        state = _follow(functools.partial(run, Descent.advance), state, steps, progress)
        _report(state, lambda params: solve_from(params, init), starts)
    state = run(Descent.finish, state)
    status = report_status(state.status)
    taken = jnp.maximum(state.visited - 1, 0)
    params, least, solution = state.good
    return Design(params, least, solution, state.losses, status, taken, state.history)


def _read_params(params: Any, starts: bool) -> tuple[Any, Any]:
    """The parameters as real arrays, and the shapes of one start."""

    def read(leaf: Any) -> Array:
        if isinstance(leaf, Sparse | MDP | MRP):
            raise TypeError("params holds only numbers to tune. Make the model from them in build")
        given = inputs.as_array(leaf, "params")
        return inputs.on_device(given, inputs.float_dtype(leaf if type(leaf) is float else given))

    params = jax.tree.map(read, params, is_leaf=lambda x: isinstance(x, Sparse | MDP | MRP))
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(params)}
    if not sizes:
        raise ValueError("params holds no arrays")
    if starts and (len(sizes) > 1 or sizes == {()}):
        shapes = jax.tree.map(lambda x: list(x.shape), params)
        raise ValueError(f"with starts=True, all params need the same first axis, not {shapes}")
    return params, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[starts:], x.dtype), params)


def _trace_projection(project: Callable[[Any], Any], one: Any) -> tuple[Program, list[Any]]:
    def cast(params: Any) -> Any:
        found = project(params)
        if (shapes := jax.tree.map(jnp.shape, found)) != jax.tree.map(jnp.shape, params):
            raise ValueError(f"project must return parameters of the same shapes, not {shapes}")
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), found, params)

    return Program.trace(cast, one, origin=project)[:2]


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _call(
    descent: Descent, starts: bool, closure: Any, method: Any, each: Any, *shared: Any
) -> State:
    """A method of `Descent`, for one start or for each."""

    def one(each: Any) -> State:
        return method(descent, closure, each, *shared)

    # Optax mixes dtypes and ranks. A line search recovers from a failed trial solve.
    with lenient_promotion(), ignore_statuses():
        return with_automatic_axes(jax.vmap(one), each) if starts else one(each)


def _follow(
    advance: Callable[[State, Any], State], state: State, steps: int, progress: bool | None
) -> State:
    done, stride = 0, 1
    with progress_bar(steps, "step", progress) as bar:
        while (np.asarray(state.status) == RUNNING).any():
            began, done = time.perf_counter(), min(done + stride, steps + 1)
            state = jax.block_until_ready(advance(state, np.int32(done)))
            stride = 1 + int(stride * min(_SECONDS / (time.perf_counter() - began), 32))
            bar.set_postfix_str(f"loss={np.fmin.reduce(np.ravel(state.good.loss)):.6g}", False)
            bar.update(min(done, steps) - bar.n)
    return state


def _report(state: State, solve_eagerly: Callable[[Any], Solution], starts: bool) -> None:
    status, visited = np.ravel(state.status), np.ravel(state.visited)
    if not status.any():
        return
    invalid = np.asarray(state.good.solution.status) == Status.INVALID_INPUT
    if invalid.reshape(len(status), -1).any(-1).all():
        # On concrete arrays, the model says what is wrong with it.
        solve_eagerly(jax.tree.map(lambda x: x[0] if starts else x, state.good.params))
    first = np.flatnonzero(status)[0]
    who = f"{np.count_nonzero(status)} of {len(status)} starts; start {first}" if starts else "it"
    reason = DesignStatus(status[first]).name
    logger.warning(f"design failed: {who} ended with {reason} at step {visited[first]}")
