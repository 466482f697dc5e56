"""For each kind of task, how an accelerator proposes and certifies the results of a batch."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

from jax import Array
from jaxtyping import Bool

from jaxmdp.core.pytrees import batch_shape
from jaxmdp.criteria.horizon_certificate import certify_stages
from jaxmdp.criteria.refinement import refine_proposals
from jaxmdp.criteria.solution import Answer, Status, blank_answer
from jaxmdp.engine.derivatives import LinearTask, Task
from jaxmdp.engine.target import Target
from jaxmdp.engine.tasks import HorizonTask, ValueTask
from jaxmdp.kernels.launcher import Launcher, get_block_size
from jaxmdp.proposers.base import Proposer, estimate_table_scratch
from jaxmdp.proposers.fused import FusedProposer, propose_linear_solutions, propose_stage_values
from jaxmdp.proposers.selection import select_proposer, suits_kernels
from jaxmdp.solvers.auto import Auto

# With more right-hand sides, one factorization is cheaper than a program for each.
_MAX_KERNEL_RIGHT_SIDES = 4
# The horizon kernel rereads a member's padded transitions at every stage, so they must stay in
# cache, and it unrolls its loop over actions. The certificate holds every stage's action values.
_MAX_STAGE_ENTRIES, _MAX_STAGE_ACTIONS, _MAX_STORED_Q_VALUES = 2**15, 32, 2**22
# Its values keep their constant, so over more stages their rounding can exceed the tolerance.
_MAX_STAGES = 2**13


class Strategy[T](Protocol):
    """A fast attempt at a task, and the general method for the members that it leaves."""

    @property
    def uses_kernel(self) -> bool:
        """Whether `attempt` launches a fused kernel."""
        ...

    def estimate_scratch(self, task: T) -> int:
        """Estimate the float64 numbers that `attempt` holds for one member."""
        ...

    def attempt(self, task: T) -> tuple[Any, Bool[Array, ""]]:
        """Return one member's result, and whether it is certified. Runs under `vmap`."""
        ...

    def finish(self, task: T, result: Any) -> Any:
        """Solve one member whose attempt gave this uncertified result."""
        ...


@dataclass(frozen=True)
class ValueStrategy:
    """Refines a proposer's values. The solver's loop continues from the best of them."""

    proposer: Proposer

    @property
    def uses_kernel(self) -> bool:
        """Whether the proposer is the fused one."""
        return isinstance(self.proposer, FusedProposer)

    def estimate_scratch(self, task: ValueTask) -> int:
        """Count the proposer's numbers, and the transitions under a given policy."""
        model = task.model
        chain_size = 0 if task.policy is None else model.transitions.size
        return self.proposer.estimate_scratch(model) + chain_size

    def attempt(self, task: ValueTask) -> tuple[Answer, Bool[Array, ""]]:
        """Propose and certify."""
        answer = refine_proposals(task.model, task.policy, task.options, self.proposer)
        answer = answer._replace(resting=blank_answer(task.result_shapes()).resting)
        return answer, answer.status == Status.CONVERGED.value

    def finish(self, task: ValueTask, result: Answer) -> Answer:
        """Run the solver from the attempt's values, which count as zero where they are NaN."""
        answer = replace(task, options=replace(task.options, init=result.values)).run()
        return answer._replace(steps=answer.steps + result.steps)


@dataclass(frozen=True)
class _KernelStrategy:
    launcher: Launcher

    uses_kernel = True

    def finish(self, task: Task, result: Any) -> Any:
        return task.run()


class _HorizonStrategy(_KernelStrategy):
    def estimate_scratch(self, task: HorizonTask) -> int:
        model = task.model
        stage_scratch = task.stages.count * estimate_table_scratch(model) // 2
        return stage_scratch + 2 * model.num_states**2 * model.num_actions

    def attempt(self, task: HorizonTask) -> tuple[Answer, Bool[Array, ""]]:
        propose = functools.partial(propose_stage_values, self.launcher)
        answer = certify_stages(task.stages, task.first_only, task.options, propose)
        return answer, answer.status == Status.CONVERGED.value


class _LinearStrategy(_KernelStrategy):
    def estimate_scratch(self, task: LinearTask) -> int:
        return 2 * task.model.num_states**2 + estimate_table_scratch(task.model)

    def attempt(self, task: LinearTask) -> tuple[Array, Bool[Array, ""]]:
        return task.certify(functools.partial(propose_linear_solutions, self.launcher))


def select_strategy(task: Task, target: Target) -> Strategy[Any] | None:
    """Choose the strategy of a batch, or None if every member runs the general method."""
    member_count, launcher = math.prod(batch_shape(task)), target.launcher
    if target.is_cpu or member_count == 0:
        return None
    if isinstance(task, ValueTask) and _allows_proposer(task):
        has_policy = task.policy is not None
        proposer = target.proposer or select_proposer(
            task.model, member_count, has_policy, launcher
        )
        return None if proposer is None else ValueStrategy(proposer)
    if launcher is None or not suits_kernels(task.model, member_count):
        return None
    if isinstance(task, HorizonTask) and _allows_horizon_kernel(task):
        return _HorizonStrategy(launcher)
    if isinstance(task, LinearTask) and not task.operator.relative:
        return (
            _LinearStrategy(launcher) if 0 < task.rhs.shape[-2] <= _MAX_KERNEL_RIGHT_SIDES else None
        )
    return None


def _allows_proposer(task: ValueTask) -> bool:
    """Return whether no option refers to the steps of the solver."""
    options = task.options
    observes_steps = options.history or options.progress or options.max_steps is not None
    return type(options.solver) is Auto and task.discounts.below_one and not observes_steps


def _allows_horizon_kernel(task: HorizonTask) -> bool:
    stages, state_count = task.stages, task.model.num_states
    action_count = task.model.num_actions if stages.policy.whole is None else 1
    return (
        not (task.options.progress or stages.model.varies() or stages.policy.varies())
        and stages.count <= _MAX_STAGES
        and action_count <= _MAX_STAGE_ACTIONS
        and get_block_size(state_count) ** 2 * action_count <= _MAX_STAGE_ENTRIES
        and 0 < stages.count * state_count * action_count <= _MAX_STORED_Q_VALUES
    )
