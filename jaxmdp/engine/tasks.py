"""Each criterion as a `Task`: how it runs, and what its derivative is."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import finite, when
from jaxmdp.core.pytrees import PerState, Staged, array, pytree, static
from jaxmdp.criteria.average import needs_fallback, run_fallback, solve_gain
from jaxmdp.criteria.discounted import solve_discounted
from jaxmdp.criteria.horizon import Stages, solve_stages, stage_shapes
from jaxmdp.criteria.loop import Options
from jaxmdp.criteria.solution import Answer, Status, answer_shapes, blank_answer
from jaxmdp.criteria.total import solve_total
from jaxmdp.criteria.watch import run_watched
from jaxmdp.engine.derivatives import (
    LinearTask,
    Operator,
    Solve,
    Tangents,
    policy_of,
    push_forward,
    spoil_tangent,
)
from jaxmdp.models.model import Discounts, Model
from jaxmdp.models.policy import Deterministic, Policy
from jaxmdp.solvers.auto import Auto
from jaxmdp.solvers.gauss_seidel import GaussSeidel
from jaxmdp.solvers.prioritized_sweeping import PrioritizedSweeping


@pytree
class ValueTask:
    """The optimal values of a model, or the values of a policy, over an infinite horizon."""

    model: Model
    policy: Policy | None
    options: Options
    strict: bool = static()
    discounts: Discounts = static()

    @property
    def is_sequential(self) -> bool:
        """Whether the solver backs up one state at a time."""
        return isinstance(self.options.solver, GaussSeidel | PrioritizedSweeping)

    def supervise(self, run: Solve) -> Answer:
        """Run with a watch on the loop, and only the loops that these discounts need."""
        known = self.discounts
        if all(known):
            known = Discounts.of(self.model.discount, self.model.discount_remainder)
        # On a tiny discounted model, `Auto` ends in less time than it takes to start a thread.
        may_be_long = known.one or not isinstance(self.options.solver, Auto)
        answer = _watched(run, replace(self, discounts=known), may_be_long)
        if self.discounts.one and not known.one:
            return answer._replace(resting=jnp.asarray(np.zeros(answer.values.shape, bool)))
        return answer

    def run(self) -> Answer:
        """Solve one member."""
        problem = self.model, self.policy, self.options
        if not all(self.discounts):
            return solve_total(*problem) if self.discounts.one else solve_discounted(*problem)

        def discounted(blank: Answer) -> Answer:
            return solve_discounted(*problem)._replace(resting=blank.resting)

        answer = when(self.model.gap != 0, discounted, blank_answer(self.result_shapes()))
        return when(self.model.gap == 0, lambda _: solve_total(*problem), answer)

    def result_shapes(self) -> Answer:
        """The shapes and dtypes of one member's answer."""
        shapes = answer_shapes(self.model, self.policy, self.options.history)
        resting: Any = jax.ShapeDtypeStruct((self.model.num_states,), bool)
        return shapes._replace(resting=resting) if self.discounts.one else shapes

    def differentiate(self, solve: Solve, tangents: Tangents) -> tuple[Answer, Answer]:
        """The rule, with the backup under the policy given or found as the image."""
        answer = solve(self)
        model = self.model if answer.resting is None else self.model.ending_in(answer.resting)
        policy = policy_of(answer.decision) if self.policy is None else self.policy
        operator, values = Operator(model, policy, _failed(answer, self.strict)), answer.values
        rhs = push_forward(ValueTask._image, tangents, self, PerState(values), operator)
        change = solve(LinearTask(operator, rhs[..., None, :]))[..., 0, :]
        moved = answer._replace(values=change)
        if model.temperature is None or self.policy is not None:
            return answer, moved
        tangents = tangents | {len(jax.tree.leaves(self)): change}
        logs = push_forward(ValueTask._scores, tangents, self, PerState(values), operator)
        return answer, moved._replace(decision=logs)

    def _back_up(self, values: PerState, fixed: Operator) -> tuple[Array, Array | None]:
        model = replace(self.model, terminal=fixed.model.terminal)
        policy = fixed.policy if self.policy is None else self.policy
        return Operator(model, policy, fixed.failed).back_up(values.data, fixed)

    def _image(self, values: PerState, fixed: Operator) -> Float[Array, " S"]:
        return self._back_up(values, fixed)[0]

    def _scores(self, values: PerState, fixed: Operator) -> Array | None:
        return self._back_up(values, fixed)[1]


@pytree
class _GainAnswer:
    """The fields of an `Answer`, with the ranks that a task needs to select a member."""

    values: Float[Array, "*batch S"] = array(rank=1)
    decision: Int[Array, "*batch S"] = array(rank=1)
    error_bound: Float[Array, "*batch"] = array(rank=0)
    status: Int[Array, "*batch"] = array(rank=0)
    steps: Int[Array, "*batch"] = array(rank=0)
    gain: Float[Array, "*batch"] = array(rank=0)


@pytree
class GainTask:
    """The best long-run average of a model that has a discount of 1 and never ends."""

    model: Model
    options: Options
    strict: bool = static()
    has_fallback: bool = static(default=True)
    previous: _GainAnswer | None = None
    """The result without the fallback, if it is known."""

    def supervise(self, run: Solve) -> Answer:
        """Run with a watch on the loop. The fallback is compiled only if a member needs it."""
        answer = _watched(run, replace(self, has_fallback=False), may_be_long=True)
        if not needs_fallback(np.asarray(answer.status)).any():
            return answer
        return run(replace(self, previous=_GainAnswer(*jax.tree.leaves(answer))))

    def run(self) -> Answer:
        """Solve one member."""
        if self.previous is None:
            answer = solve_gain(self.model, self.options)
        else:
            structure = jax.tree.structure(self.result_shapes())
            answer = jax.tree.unflatten(structure, jax.tree.leaves(self.previous))
        return run_fallback(self.model, self.options, answer) if self.has_fallback else answer

    def result_shapes(self) -> Answer:
        """The shapes and dtypes of one member's answer."""
        shapes = answer_shapes(self.model, None)
        return shapes._replace(gain=shapes.error_bound)

    def differentiate(self, solve: Solve, tangents: Tangents) -> tuple[Answer, Answer]:
        """The rule, for x = gain + bias."""
        answer = solve(self)
        failed = _failed(answer, self.strict)
        operator = Operator(self.model, policy_of(answer.decision), failed, relative=True)
        rhs = push_forward(GainTask._image, tangents, self, PerState(answer.values), operator)
        change = solve(LinearTask(operator, rhs[..., None, :]))[..., 0, :]
        return answer, answer._replace(values=change - change[..., :1], gain=change[..., 0])

    def _image(self, bias: PerState, fixed: Operator) -> Float[Array, " S"]:
        return replace(fixed, model=self.model).back_up(bias.data, fixed)[0]


@pytree
class _Followed:
    policy: Staged[Policy | None]
    values: Float[Array, "*batch H+1 S"] = array(rank=2)
    failed: Bool[Array, "*batch"] = array(rank=0)


@pytree
class HorizonTask:
    """The optimal values, or the values of a policy, at each of a number of stages."""

    stages: Stages
    options: Options
    strict: bool = static()
    first_only: bool = static()

    @property
    def model(self) -> Model:
        """The model, with any stages among its batch axes."""
        return self.stages.model.whole

    def supervise(self, run: Solve) -> Answer:
        """Run with a watch on the loop."""
        return _watched(run, self, may_be_long=self.stages.count > 10_000)

    def run(self) -> Answer:
        """Solve one member."""
        return solve_stages(self.stages, self.first_only, self.options)

    def result_shapes(self) -> Answer:
        """The shapes and dtypes of one member's answer."""
        return stage_shapes(self.stages, self.first_only)

    def differentiate(self, solve: Solve, tangents: Tangents) -> tuple[Answer, Answer]:
        """The rule, whose equations here are triangular: one pass back through the stages."""
        answer = solve(replace(self, first_only=False))
        policy = None if answer.decision is None else policy_of(answer.decision)
        followed = _Followed(Staged.of(policy, True), answer.values, _failed(answer, self.strict))
        values, logs = push_forward(HorizonTask._replay, tangents, self, self.stages, followed)
        moved = answer._replace(values=values, decision=answer.decision if logs is None else logs)
        if not self.first_only:
            return answer, moved
        axis = values.ndim - 2
        first, decision, change, logs = jax.tree.map(
            lambda x: lax.index_in_dim(x, 0, axis, keepdims=False), (*answer[:2], values, logs)
        )
        answer = answer._replace(values=first, decision=decision)
        return answer, answer._replace(values=change, decision=decision if logs is None else logs)

    def _replay(self, fixed: Stages, followed: _Followed) -> tuple[Array, Array | None]:
        stages, failed = self.stages, followed.failed
        policies = stages.policy if followed.policy.whole is None else followed.policy

        @jax.checkpoint
        def back_up(later: Array, stage: Array) -> tuple[Array, tuple[Array, Array | None]]:
            policy: Any = policies.at(stage)
            unmoved = Operator(fixed.model.at(stage), policy, failed)
            moving = Operator(stages.model.at(stage), policy, failed)
            if isinstance(policy, Deterministic):
                # The later values' own change reaches this stage through one row in each state.
                known = finite(followed.values[stage + 1])
                values, scores = moving.back_up(known, unmoved)
                values += unmoved.apply_chosen(later - known)
            else:
                values, scores = moving.back_up(later, unmoved)
            return values, (values, scores)

        last = stages.last_values()
        if not stages.count:
            return last[None], None
        order = jnp.arange(stages.count, dtype=jnp.int32)
        values, scores = lax.scan(back_up, last, order, reverse=True)[1]
        found = jnp.concatenate([values, last[None]]), scores
        return jax.tree.map(lambda x: spoil_tangent(failed, x), found)


def _failed(answer: Answer, strict: bool) -> Bool[Array, "*batch"]:
    return answer.status != Status.CONVERGED.value if strict else ~jnp.isfinite(answer.error_bound)


def _watched(run: Solve, task: Any, may_be_long: bool) -> Answer:
    return run_watched(
        lambda watch: run(replace(task, options=replace(task.options, watch=watch))),
        task.options.progress,
        may_be_long,
    )
