"""What a solve returns, or raises."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.core.inputs import is_traced
from jaxmdp.core.pytrees import pytree
from jaxmdp.core.text import describe_range
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.models.validation import name_member


class Status(enum.IntEnum):
    """Why a member's solve ended."""

    CONVERGED = 0
    """The error bound is within the tolerance."""
    MAX_STEPS = 1
    """`max_steps` ran out first."""
    PRECISION_LIMIT = 2
    """Rounding alone exceeds the tolerance."""
    STALLED = 3
    """The solver stopped making progress."""
    NOT_FINITE = 4
    """The values overflowed, or the solver proposed NaN."""
    INVALID_INPUT = 5
    """The model, the policy or the tolerance is invalid."""
    UNBOUNDED = 6
    """Without a discount, the total reward from some state is infinite."""
    UNDEFINED = 7
    """Without a discount, a cycle whose rewards cancel is as good as anything else."""
    GAIN_VARIES = 8
    """The best long-run average is not the same from every state."""
    ILL_CONDITIONED = 9
    """The gain is within the tolerance, but rounding leaves the bias inaccurate."""


class Answer(NamedTuple):
    """What a criterion finds for one member."""

    values: Float[Array, "*stages S"]
    decision: Int[Array, "*stages S"] | Float[Array, "*stages S A"] | None
    """Actions or log-probabilities, unless a policy was given."""
    error_bound: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    history: Float[Array, " steps"] | None
    resting: Bool[Array, " S"] | None = None
    """Without a discount: the states from which the policy goes on for ever, earning nothing."""
    gain: Float[Array, ""] | None = None

    def improve(self, better: Array, values: Array, decision: Array, bound: Array) -> "Answer":
        """The answer with these in place of its own, if they are better."""

        def pick(old: Array, new: Array) -> Array:
            return jnp.where(better, new.astype(old.dtype), old)

        return self._replace(
            values=pick(self.values, values),
            decision=None if self.decision is None else pick(self.decision, decision),
            error_bound=pick(self.error_bound, bound),
        )

    def note(self, due: Array, bound: Array) -> "Answer":
        """The answer with a bound in its history, at the present step."""
        if self.history is None:
            return self
        now = due & (jnp.arange(len(self.history)) == self.steps)
        return self._replace(history=jnp.where(now, bound.astype(self.history.dtype), self.history))


def answer_shapes(model: Model, policy: Policy | None, history: int = 0) -> Answer:
    """The shapes and dtypes of one member's answer."""
    shaped: Any = jax.ShapeDtypeStruct
    size, dtype, soft = model.num_states, model.dtype, model.temperature is not None
    decision = shaped((size, model.num_actions), dtype) if soft else shaped((size,), jnp.int32)
    return Answer(
        values=shaped((size,), dtype),
        decision=decision if policy is None else None,
        error_bound=shaped((), dtype),
        status=shaped((), jnp.int32),
        steps=shaped((), jnp.int32),
        history=shaped((history,), dtype) if history else None,
    )


def blank_answer(shapes: Answer) -> Answer:
    """No values, no policy and no bound."""
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return zeros._replace(
        decision=jax.tree.map(lambda x: x - 1, zeros.decision),
        error_bound=zeros.error_bound + jnp.inf,
        history=jax.tree.map(lambda x: x + jnp.nan, zeros.history),
    )


@pytree
class Solution:
    """The answer for each member of a batch.

    With a horizon, the values and the policy have an axis of stages before that of states.
    """

    values: Float[Array, "*batch S"]
    policy: Int[Array, "*batch S"] | Float[Array, "*batch S A"] | None
    """From `solve`, actions worth within `2 * error_bound` of the optimum in every state; with a
    temperature, probabilities. From `evaluate`, the policy given."""
    error_bound: Float[Array, "*batch"]
    """A proved bound on max |values - exact|, rounding included."""
    status: Int[Array, "*batch"]
    """A `Status`."""
    steps: Int[Array, "*batch"]
    history: Float[Array, "*batch steps"] | None
    """If asked for, the bound after 0, 1, 2, ... steps, and NaN past the last."""
    log_policy: Float[Array, "*batch S A"] | None = None
    """From `solve` with a temperature, the logarithm of the policy, free of underflow."""

    def __repr__(self) -> str:
        return _summary(self, "values", self.values)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the error bound is within the tolerance."""
        return self.status == Status.CONVERGED.value


@pytree
class AverageSolution:
    """The best long-run average reward of each member of a batch."""

    gain: Float[Array, "*batch"]
    """The reward, or cost, per step."""
    bias: Float[Array, "*batch S"]
    """How much more is earned in all by starting in each state than in state 0."""
    policy: Int[Array, "*batch S"] | None
    """Actions whose gain is within `2 * error_bound` of the best. An `MRP` has none."""
    error_bound: Float[Array, "*batch"]
    """A proved bound on |gain - exact|, from every state."""
    status: Int[Array, "*batch"]
    """A `Status`."""
    steps: Int[Array, "*batch"]

    def __repr__(self) -> str:
        return _summary(self, "gain", self.gain)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the error bound is within the tolerance."""
        return self.status == Status.CONVERGED.value


def _summary(solution: Solution | AverageSolution, name: str, answer: Array) -> str:
    kind = type(solution).__name__
    if not isinstance(solution.status, Array | np.ndarray) or is_traced(solution):
        return f"{kind}({name}={answer})"
    codes, counts = np.unique(solution.status, return_counts=True)
    words = [Status(code).name.lower().replace("_", " ") for code in codes]
    if solution.status.ndim:
        words = [f"{count:,} {word}" for count, word in zip(counts, words, strict=True)]
    shape = list(answer.shape) if answer.ndim else ""
    parts = [
        f"{name}{shape}={describe_range(answer, '.6g')}",
        f"error_bound={np.max(np.asarray(solution.error_bound), initial=0):.2g}",
        f"steps={describe_range(solution.steps)}",
    ]
    return f"{kind}({', '.join(words + parts)})"


class SolveError(RuntimeError):
    """A solve missed its tolerance. `solution` has every member's best values and true bound."""

    def __init__(self, message: str, solution: Solution | AverageSolution) -> None:
        super().__init__(message, solution)
        self.solution = solution

    def __str__(self) -> str:
        return str(self.args[0])


_ADVICE = {
    Status.MAX_STEPS: "max_steps ran out. Raise it or leave it unset",
    Status.PRECISION_LIMIT: "rounding in {dtype} allows no smaller bound. Raise tol{wider}",
    Status.STALLED: ("the solver stopped making progress. Use Auto() or a lower discount{wider}"),
    Status.NOT_FINITE: (
        "the values overflowed {dtype} or the solver proposed NaN. Rescale the rewards{wider}"
    ),
}


_NO_ANSWER = {
    Status.UNBOUNDED: (
        "is unbounded: with a discount of 1, some state earns or loses without end. Mark the "
        "states that end an episode as terminal, or use a discount below 1{rounded}, "
        "a horizon or solve_average"
    ),
    Status.UNDEFINED: (
        "has an undefined total reward: with a discount of 1, a cycle whose rewards cancel, but "
        "are not all zero, is as good as any way to end. Use a discount below 1 or a horizon"
    ),
    Status.GAIN_VARIES: (
        "has no single gain: the best long-run average differs between states, from about "
        "{low:.4g} to {high:.4g}. Solve each closed set of states apart, or use a discount below 1"
    ),
    Status.ILL_CONDITIONED: (
        "has an ill-conditioned bias: the policy's chain mixes so slowly that rounding changes it. "
        "To accept the gain and the policy, which are within the tolerance, pass strict=False"
    ),
}


def raise_if_failed(solution: Solution | AverageSolution) -> None:
    """Raise `SolveError` if any member of a concrete solution missed its tolerance."""
    status = np.asarray(solution.status)
    if not status.any():
        return
    failed = np.argwhere(status != Status.CONVERGED)
    index = tuple(map(int, failed[0]))
    bound, steps = jax.device_get((solution.error_bound, solution.steps))
    wider = ", or use float64 (jax_enable_x64)" if bound.dtype == np.float32 else ""
    if (reason := _NO_ANSWER.get(Status(status[index]))) is not None:
        gain = np.asarray(solution.gain)[index] if isinstance(solution, AverageSolution) else 0
        rounded = " (float32 rounds 1 - 1e-8 to 1; a Python float does not)" if wider else ""
        reason = reason.format(low=gain - bound[index], high=gain + bound[index], rounded=rounded)
        others = f" {len(failed)} of {status.size} members failed." if len(failed) > 1 else ""
        who = name_member(index) if index else "the problem"
        raise SolveError(f"{who} {reason}.{others}", solution)
    advice = _ADVICE[Status(status[index])].format(dtype=bound.dtype, wider=wider)
    who = "the solve missed its tolerance"
    if index:
        who = f"{len(failed)} of {status.size} members missed the tolerance; {name_member(index)}"
    raise SolveError(
        f"{who} {'has' if index else 'with'} an error bound of {bound[index]:.3g} after "
        f"{steps[index]} steps: {advice}. To accept the best values reached, pass strict=False.",
        solution,
    )
