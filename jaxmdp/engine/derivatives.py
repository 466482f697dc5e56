"""The one derivative rule: for x = image(x, θ), dx = ∂image/∂θ dθ + M dx."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.core.numerics import ROUNDOFF_64, finite, join, magnitude, roundoff, when
from jaxmdp.core.pytrees import PerAction, array, pytree, static, vectorize
from jaxmdp.criteria.loop import get_relative_tolerance
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.componentwise import find_excess_residuals, solve_componentwise
from jaxmdp.linear.relative import solve_relative
from jaxmdp.linear.verified import bound_solution, get_target_error, solve_verified
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy, Stochastic

# The tangents of some of a task's leaves, by their position.
Tangents = dict[int, Array]
Solve = Callable[["Task"], Any]

# Nearer to 1 than this, the discount says little about how long a chain runs.
_TELLING_GAP = 2.0**-20


class Task(Protocol):
    """A batched pytree that stands for a fixed point of each member."""

    @property
    def model(self) -> Model:
        """The model that the fixed point belongs to."""
        ...

    def supervise(self, run: Solve) -> Any:
        """Run the task eagerly, in a way that Python can follow and stop."""
        ...

    def run(self) -> Any:
        """The result for one member."""
        ...

    def result_shapes(self) -> Any:
        """The shapes and dtypes of what `run` returns."""
        ...

    def differentiate(self, solve: Solve, tangents: Tangents) -> tuple[Any, Any]:
        """The whole batch's result, and the same with tangents in place of what has one."""
        ...


@pytree
class Operator:
    """The discounted transitions M under a policy, or their transpose."""

    model: Model
    policy: Policy
    failed: Bool[Array, "*batch"] = array(rank=0)
    transposed: bool = static(default=False)
    relative: bool = static(default=False)
    """Whether M acts on x - x[0], as for a process that never ends."""

    def average(self, table: Float[Array, "S A"]) -> Float[Array, " S"]:
        """The policy's mean. A failed member weighs every action, so that its NaN reaches all."""
        weights = self.policy.weights(self.model.num_actions, table.dtype)
        return ((weights + jnp.where(self.failed, 1.0, 0.0)) * table).sum(-1)

    def apply(self, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """M x, as a differentiable function of the model and the policy."""

        def forward(values: Array) -> Array:
            values = values - values[0] if self.relative else jnp.where(self.model.live, values, 0)
            return self.average(self.model.lookahead(values))

        if not self.transposed:
            return forward(x)
        return jax.vjp(forward, jnp.zeros_like(x))[1](x)[0]

    def apply_chosen(self, x: Float[Array, " S"]) -> Float[Array, " S"]:
        """M x, from the rows of a deterministic policy alone."""
        model = self.model
        expected = model.transitions.follow(self.policy).expect(x)[:, 0]
        return jnp.where(model.live, finite(model.discount) * finite(expected), 0)

    def back_up(self, later: Float[Array, " S"], fixed: "Operator") -> tuple[Array, Array | None]:
        """The policy's values one step earlier, and a soft policy's scores.

        The scores have the derivative of the log-probabilities, while `fixed` has no tangent.
        """
        model = self.model
        q = model.payoffs() + model.lookahead(finite(later))
        values = self.average(q)
        if model.temperature is None:
            return values, None
        temperature = model.sign * finite(model.temperature)
        values += jnp.where(model.live, temperature * self.policy.entropy(), 0)
        if not isinstance(self.policy, Stochastic) or self.policy.logs is None:
            return values, None
        scores = q - values[:, None] - temperature * finite(self.policy.logs)
        unit = jnp.where(self.failed, 1, model.sign * jnp.asarray(fixed.model.temperature))
        return values, jnp.where(model.active, scores / unit, 0)


def spoil_tangent(failed: Bool[Array, ""], x: Array) -> Array:
    """x, with NaN derivatives for a failed member unless they are zero, as when it is not used."""
    huge = jnp.where(failed, jnp.finfo(x.dtype).max, 0).astype(x.dtype)

    def overflow(x: Array) -> Array:
        return x * huge * huge * huge

    return x + overflow(x) + overflow(-x)


def policy_of(decision: Array) -> Policy:
    """The policy behind an answer's actions or log-probabilities."""
    return (
        Deterministic(decision) if decision.dtype == jnp.int32 else Stochastic.from_logs(decision)
    )


@functools.partial(jax.jit, static_argnums=0)
def push_forward(function: Callable[..., Any], tangents: Tangents, *args: Any) -> Any:
    """The derivative of a function of one member, along tangents of the arguments' leaves."""
    leaves, structure = jax.tree.flatten(args)

    def moved(moving: Tangents) -> Any:
        changed = [moving.get(i, leaf) for i, leaf in enumerate(leaves)]
        return vectorize(function, *jax.tree.unflatten(structure, changed))

    return jax.jvp(moved, ({i: leaves[i] for i in tangents},), (tangents,))[1]


@pytree
class LinearTask:
    """The solutions of x = b + M x for several right-hand sides b."""

    operator: Operator
    rhs: Float[Array, "*batch K S"] = array(rank=2)

    @property
    def model(self) -> Model:
        """The model that M comes from."""
        return self.operator.model

    def supervise(self, run: Solve) -> Any:
        """Just run: there are no steps to follow."""
        return run(self)

    def run(self) -> Float[Array, "K S"]:
        """Solve one member, in float64 whatever its dtype. An inaccurate solution is NaN."""
        operator, rhs, dtype = self.operator, self.rhs.astype(jnp.float64), self.model.dtype
        if operator.relative:
            x = solve_relative(self._build_chain, rhs, operator.transposed, dtype)
            return self._mask_failures(x)
        chain, (duration, accuracy) = self._build_chain(), self._estimate_accuracy()
        solve = functools.partial(
            solve_verified,
            chain,
            self._compute_row_deficits(),
            transposed=operator.transposed,
            accuracy=accuracy,
            # Starting here removes the slow part of the series, whose ratio is the discount.
            start=rhs * duration if operator.transposed else None,
            is_well_conditioned=(duration > 0) | operator.failed,
            dtype=dtype,
        )
        if operator.transposed:
            return self._mask_failures(solve(rhs))
        # The tangent of a huge value must not spoil the states that avoid it.
        return self._mask_failures(solve_componentwise(solve, chain, rhs, *self._get_tolerance()))

    def certify(
        self, propose: Callable[[Chain, Array, Array, bool], Array]
    ) -> tuple[Float[Array, "K S"], Bool[Array, ""]]:
        """Return one member's proposed solutions, and whether they are known to be accurate.

        `propose(chain, right_sides, target_residuals, transposed)` returns float64 solutions.
        """
        operator, rhs, chain = self.operator, self.rhs.astype(jnp.float64), self._build_chain()
        # The barrier keeps XLA from reducing a constant cotangent in its slow interpreter.
        rhs = jax.lax.optimization_barrier(rhs)
        duration, accuracy = self._estimate_accuracy()
        targets = accuracy * magnitude(rhs)
        x = propose(chain, rhs, targets / 2, operator.transposed)
        oriented = chain.transpose() if operator.transposed else chain
        residuals = magnitude(rhs + (oriented.apply(x) - x))
        # A backward-stable direct solve leaves a residual of about this size too.
        targets = jnp.maximum(targets, 16 * ROUNDOFF_64 * magnitude(x))
        is_accurate = (residuals <= targets).all() & jnp.isfinite(x).all()
        if not operator.transposed:
            is_accurate &= ~find_excess_residuals(chain, rhs, x, *self._get_tolerance()).any()

        def check_error(_: Array) -> Bool[Array, ""]:
            ones = jnp.ones_like(rhs[:1])
            w = propose(chain, ones, jnp.full(1, 1 / 8), operator.transposed)
            inverse_norm = bound_solution(w, w - oriented.apply(w), ones)
            errors = inverse_norm * (residuals + 2 * ROUNDOFF_64 * magnitude(x))
            return (errors <= get_target_error(self.model.dtype) * magnitude(x)).all()

        # Without a discount that bounds the condition number, a small residual proves nothing.
        is_accurate = when(is_accurate & (duration == 0), check_error, is_accurate)
        return self._mask_failures(x), is_accurate | operator.failed

    def _get_tolerance(self) -> tuple[Float[Array, ""], float]:
        """Return 1 - γ, and the default relative accuracy."""
        return self.model.gap.astype(jnp.float64), get_relative_tolerance(self.model.dtype)

    def _build_chain(self, discount: float | None = None) -> Chain:
        model, operator = self.model, self.operator
        scale = join(model.discount, model.discount_remainder) if discount is None else discount
        scale = jnp.where(model.live & ~operator.failed, scale, jnp.float64(0))
        return model.transitions.exact_chain(operator.policy, scale)

    def _compute_row_deficits(self) -> Float[Array, " S"]:
        """Compute 1 - Σ M for each row, without cancellation."""
        model, policy = self.model, self.operator.policy.exact()
        transitions, gap = model.transitions, 1 - model.discount.astype(jnp.float64)
        if model.discount_remainder is not None:
            gap -= model.discount_remainder.astype(jnp.float64)
        deficits = transitions.leak.astype(jnp.float64)
        if model.substochastic:
            # The stored deficits have only float32 precision.
            is_needed = gap < _TELLING_GAP
            zeros = jnp.zeros(model.num_states)
            deficits = when(is_needed, lambda _: transitions.drift(zeros).leak, deficits)
        mixed = policy.average(deficits) + (policy.leak if isinstance(policy, Stochastic) else 0)
        return jnp.where(model.live, gap + (1 - gap) * mixed, 1)

    def _estimate_accuracy(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Return 1 / (1 - γ), or 0 if that is uninformative, and the relative residual to reach."""
        gap = 1 - join(self.model.discount, self.model.discount_remainder)
        duration = jnp.where(gap < _TELLING_GAP, 0, 1 / gap)
        return duration, jnp.maximum(roundoff(self.model.dtype), 16 * ROUNDOFF_64 * duration)

    def _mask_failures(self, x: Float[Array, "K S"]) -> Float[Array, "K S"]:
        fits = magnitude(x) <= float(jnp.finfo(self.model.dtype).max)
        x = jnp.where((fits & ~self.operator.failed)[:, None], x, jnp.nan)
        if self.operator.transposed:
            # A failed member that a loss does not use must not spoil a gradient that others share.
            x = jnp.where((self.rhs == 0).all(-1, keepdims=True), 0, x)
        return x.astype(self.model.dtype)

    def result_shapes(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one member's solutions."""
        return jax.ShapeDtypeStruct(self.rhs.shape[-2:], self.model.dtype)

    def differentiate(self, solve: Solve, tangents: Tangents) -> tuple[Array, Array]:
        """The rule, with b + M x as the image."""
        x = solve(self)
        rhs = push_forward(LinearTask._image, tangents, self, PerAction(x))
        return x, solve(dataclasses.replace(self, rhs=rhs))

    def _image(self, x: PerAction) -> Float[Array, "K S"]:
        return self.rhs + jax.vmap(self.operator.apply)(finite(x.data))
