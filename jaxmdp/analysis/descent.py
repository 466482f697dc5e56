"""The compiled loop of `design`, for one start."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core import inputs
from jaxmdp.core.callbacks import is_immutable
from jaxmdp.core.numerics import lenient_promotion
from jaxmdp.core.programs import Program, digest_arrays
from jaxmdp.criteria.loop import RUNNING, status_of
from jaxmdp.criteria.solution import Solution, Status

# A line search that fails to lower the loss this many times in a row has reached its rounding.
_IDLE_SEARCHES = 3
# A gain below this share of the loss is within the error of the solves.
_NOISE = 1e-11


class DesignStatus(enum.IntEnum):
    """Why a start ended."""

    FINISHED = 0
    """It took all its steps, or its line search could lower the loss no further."""
    INVALID_MODEL = 1
    """A step led to parameters whose model is invalid."""
    SOLVE_FAILED = 2
    """A solve missed its tolerance, or had no answer."""
    LOSS_NOT_FINITE = 3
    """The loss, or a parameter, became NaN or infinite."""
    GRADIENT_NOT_FINITE = 4
    """The gradient became NaN or infinite."""


class Point(NamedTuple):
    """Some parameters, with what they give."""

    params: Any
    loss: Float[Array, ""]
    solution: Solution


class State(NamedTuple):
    """Where a start has got to."""

    good: Point
    proposal: Any
    optimizer_state: Any
    status: Int[Array, ""]
    visited: Int[Array, ""]
    """The number of good points so far, the first included."""
    idle: Int[Array, ""]
    least: Float[Array, ""]
    losses: Float[Array, " steps"]
    history: Any


@dataclasses.dataclass(frozen=True)
class Descent:
    """An Optax loop. `closure` holds what the loss and the projection close over."""

    loss: Program
    """From parameters and the last solution's values, to the loss and the new solution."""
    project: Program | None
    optimizer: Any
    optimizer_key: Any
    """The result of `make_optimizer_key`."""
    steps: int
    history: bool

    def start(self, closure: Any, params: Any, values: Array) -> State:
        """The state before any step. `values` start the first solve."""
        params = self._project(closure, params)
        loss, solution = jax.eval_shape(self.loss, closure[0], params, values)
        solution = dataclasses.replace(jax.tree.map(_blank, solution), values=values)
        good = Point(params, _blank(loss), solution)
        losses, history = jax.tree.map(
            lambda x: _blank(x, self.steps), (loss, params if self.history else None)
        )
        counts = jnp.int32(RUNNING), jnp.int32(0), jnp.int32(0)
        # Weak types would change at the first step, and the loop would compile again.
        moments = jax.tree.map(
            lambda x: jnp.asarray(x, x.dtype), _init_optimizer(self.optimizer, params)
        )
        return State(good, params, moments, *counts, good.loss, losses, history)

    def advance(self, closure: Any, state: State, until: Int[Array, ""]) -> State:
        """Go on until the start ends, or has visited so many points."""
        return lax.while_loop(
            lambda state: (state.status == RUNNING) & (state.visited < until),
            lambda state: self._step(closure, state),
            state,
        )

    def finish(self, closure: Any, state: State) -> State:
        """The state with its last point repeated for the steps that a line search did not need."""

        def fill(record: Array, last: Array) -> Array:
            spare = (jnp.arange(self.steps, dtype=jnp.int32) >= state.visited) & (state.status == 0)
            return jax.vmap(lambda spare, kept: jnp.where(spare, last, kept))(spare, record)

        return self._record(state, fill, state.good)

    def _step(self, closure: Any, state: State) -> State:
        import optax

        # Under `vmap`, a start that has ended goes on stepping. It should cost the others little.
        running = state.status == RUNNING
        params = _pick(running, state.proposal, state.good.params)
        (loss, solution), gradient = self._differentiate(
            closure, params, state.good.solution.values
        )
        last = state.visited == self.steps
        fault = status_of(
            [
                (~_all_finite(params), DesignStatus.LOSS_NOT_FINITE),
                ((solution.status == Status.INVALID_INPUT.value).any(), DesignStatus.INVALID_MODEL),
                (~solution.converged.all(), DesignStatus.SOLVE_FAILED),
                (~jnp.isfinite(loss), DesignStatus.LOSS_NOT_FINITE),
            ]
        )
        good = fault == RUNNING
        searches = []

        def compute_loss(params: Any) -> Array:
            return self.loss(closure[0], self._project(closure, params), solution.values)[0]

        def trial(params: Any) -> Array:
            searches.append(True)
            return compute_loss(params)

        usable = running & good & ~last & _all_finite(gradient)
        slope = self._feasible(closure, params, gradient)
        slope = _pick(usable, slope, jax.tree.map(jnp.zeros_like, slope))
        extra_arguments = _make_extra_arguments(loss, slope, compute_loss) | {"value_fn": trial}
        proposal, optimizer_state = _apply_optimizer(
            self.optimizer, slope, state.optimizer_state, params, extra_arguments
        )
        proposal = self._project(closure, proposal)

        noise = max(4 * jnp.finfo(loss.dtype).eps, _NOISE) * jnp.abs(loss)
        # Before the first gain, a schedule may still be warming up.
        no_gain = (loss >= state.least - noise) & (state.least < state.losses[:1].sum())
        idle = jnp.where(no_gain & bool(searches), state.idle + 1, 0)
        endings = [
            (~good, fault),
            (last | (idle >= _IDLE_SEARCHES), DesignStatus.FINISHED),
            (~usable, DesignStatus.GRADIENT_NOT_FINITE),
        ]
        point = Point(params, loss, solution)
        place = jnp.where(good, state.visited, self.steps)
        state = self._record(state, lambda record, x: record.at[place].set(x, mode="drop"), point)
        return state._replace(
            good=_pick(good | (state.visited == 0), point, state.good),
            proposal=proposal,
            optimizer_state=optax.tree.cast_like(optimizer_state, state.optimizer_state),
            status=status_of(endings),
            visited=state.visited + good.astype(jnp.int32),
            idle=idle,
            least=jnp.fmin(state.least, loss),
        )

    def _differentiate(self, closure: Any, params: Any, values: Array) -> Any:
        """Return `((loss, solution), gradient)`, or raise if the gradient is identically zero."""
        has_tangent = False

        def record_tangent(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
            nonlocal has_tangent
            has_tangent |= not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero)
            return primals[0], tangents[0]

        identity = jax.custom_jvp(lambda loss: loss)
        identity.defjvp(record_tangent, symbolic_zeros=True)

        def compute_loss(params: Any) -> tuple[Array, Solution]:
            loss, solution = self.loss(closure[0], params, values)
            return identity(loss), solution

        result = jax.value_and_grad(compute_loss, has_aux=True)(params)
        if self.steps and not has_tangent:
            raise ValueError(
                "the gradient of objective with respect to params is identically zero, so no "
                "step can lower the loss. If objective uses solution.policy, pass temperature= "
                "to make the policy differentiable"
            )
        return result

    def _record(self, state: State, put: Callable[[Array, Array], Array], point: Point) -> State:
        history = jax.tree.map(put, state.history, point.params if self.history else None)
        return state._replace(losses=put(state.losses, point.loss), history=history)

    def _project(self, closure: Any, params: Any) -> Any:
        return params if self.project is None else self.project(closure[1], params)

    def _feasible(self, closure: Any, params: Any, gradient: Any) -> Any:
        """The part of the gradient that the projection lets a small step follow.

        Adam scales each entry alike, so with the whole gradient it would raise all the
        probabilities of a row, and the projection would only take that back.
        """
        if self.project is None:
            return gradient

        def nudge(x: Array, slope: Array) -> Array:
            reach = jnp.finfo(x.dtype).eps ** 0.5 * (1 + jnp.abs(x).max(initial=0))
            return x - reach * (slope / (jnp.abs(slope).max(initial=0) + jnp.finfo(x.dtype).tiny))

        nudged = jax.tree.map(nudge, params, gradient)
        return jax.jvp(lambda x: self._project(closure, x), (nudged,), (gradient,))[1]


def make_optimizer_key(optimizer: Any, params: Any) -> Any:
    """Describe what an optimizer's identity does not: the current state of a user's schedule."""
    if is_immutable(optimizer, "optax"):
        return None

    def compute_loss(params: Any) -> Array:
        return jnp.stack([jnp.sum(x * x) for x in jax.tree.leaves(params)]).sum()

    def run_step(params: Any) -> Any:
        extra_arguments = _make_extra_arguments(compute_loss(params), params, compute_loss)
        state = _init_optimizer(optimizer, params)
        return jax.tree.leaves(_apply_optimizer(optimizer, params, state, params, extra_arguments))

    with lenient_promotion():
        program, closure, _ = Program.trace(run_step, params, origin=None)
    return object() if inputs.is_traced(closure) else (program, digest_arrays(closure))


def _make_extra_arguments(
    loss: Float[Array, ""], gradient: Any, compute_loss: Callable[[Any], Array]
) -> dict[str, Any]:
    return {
        "value": loss,
        "grad": gradient,
        "value_fn": compute_loss,
        "obj_fn": compute_loss,
        "grad_fn": lambda params, _: jax.grad(compute_loss)(params),
    }


def _init_optimizer(optimizer: Any, params: Any) -> tuple[Any, Any]:
    """Return the optimizer's state, and the slow parameters of `optax.lookahead` or None."""
    import optax

    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    # Other optimizers may reject the pair, as one with a mask for `params` does.
    with contextlib.suppress(Exception):
        state = optimizer.init(optax.LookaheadParams.init_synced(params))
        if any(map(is_lookahead, jax.tree.leaves(state, is_lookahead))):
            return state, params
    return optimizer.init(params), None


def _apply_optimizer(
    optimizer: Any,
    gradient: Any,
    state: tuple[Any, Any],
    params: Any,
    extra_arguments: dict[str, Any],
) -> tuple[Any, tuple[Any, Any]]:
    """Return the next parameters and state, passing the `extra_arguments` that it accepts."""
    import optax

    inner_state, slow_params = state
    current = params if slow_params is None else optax.LookaheadParams(params, slow_params)
    update, accepted = optax.with_extra_args_support(optimizer).update, dict(extra_arguments)
    while True:
        try:
            updates, inner_state = update(gradient, inner_state, current, **accepted)
            break
        except TypeError as error:
            # A chain forwards every keyword, so its signature does not show which are accepted.
            rejected = [name for name in accepted if repr(name) in str(error)]
            if not rejected or "unexpected keyword" not in str(error).lower():
                raise
            accepted = {name: x for name, x in accepted.items() if name not in rejected}
    updated = optax.apply_updates(current, updates)
    if slow_params is None:
        return updated, (inner_state, None)
    return updated.fast, (inner_state, updated.slow)


def _blank(like: Any, *leading: int) -> Array:
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return jnp.full((*leading, *like.shape), jnp.nan if is_float else -1, like.dtype)


def _pick(condition: Bool[Array, ""], chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, other)


def _all_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
