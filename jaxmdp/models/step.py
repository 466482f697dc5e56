"""A user's function of one transition, run over blocks of states."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.core import inputs
from jaxmdp.core.blocks import map_blocks
from jaxmdp.core.programs import Program
from jaxmdp.core.pytrees import Shape


class Outcomes(NamedTuple):
    """What the function returns, for some states, actions and every event."""

    probs: Float[Array, "n A E"]
    next_states: Int[Array, "n A E"]
    rewards: Float[Array, "n A E"]


@dataclasses.dataclass(frozen=True)
class Step:
    """The function, traced once under the user's own settings, and so safe to run under others.

    Its operands are the parameters and whatever it closed over, each flattened to one axis.
    """

    program: Program
    operand_shapes: tuple[Shape, ...]
    num_states: int
    num_actions: int
    num_events: int
    dtype: np.dtype
    prob_dtype: np.dtype
    """The probabilities' own dtype, whose rounding is forgiven."""

    def __call__(
        self, operands: tuple[Array, ...], states: Int[Array, " n"], actions: Int[Array, "#n A"]
    ) -> Outcomes:
        """The outcomes of these actions in these states."""
        shaped = list(map(jnp.reshape, operands, self.operand_shapes))
        count = len(self.program.jaxpr.constvars)

        def one(*indices: Array) -> Any:
            return self.program(shaped[:count], shaped[count:], indices)

        mapped = jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None))
        shared = len(actions) == 1
        probs, next_states, rewards = jax.vmap(mapped, (0, None if shared else 0, None))(
            states, actions[0] if shared else actions, jnp.arange(self.num_events, dtype=jnp.int32)
        )
        next_states = inputs.indices_on_device(next_states)
        return Outcomes(probs.astype(self.dtype), next_states, rewards.astype(self.dtype))

    @property
    def every_action(self) -> Int[Array, "1 A"]:
        """The actions, shared by all states."""
        return jnp.arange(self.num_actions, dtype=jnp.int32)[None]

    @property
    def reward_depends_on_event(self) -> bool:
        """Whether the jaxpr has a path from the event to the reward."""
        jaxpr = self.program.jaxpr
        dependents = {id(jaxpr.invars[-1])}
        for equation in jaxpr.eqns:
            if not dependents.isdisjoint(map(id, equation.invars)):
                dependents.update(map(id, equation.outvars))
        return id(jaxpr.outvars[-1]) in dependents

    def map_states[T](self, function: Callable[[Int[Array, " n"]], T], actions: int) -> T:
        """A function's results for all states, where it reads so many actions of each."""
        return map_blocks(function, self.num_states, actions * self.num_events)


def trace_step(
    function: Callable[..., Any], params: Any, **counts: Any
) -> tuple[Step, tuple[Array, ...]]:
    """Check a user's function and its sizes. Returns the step and its operands."""
    for name, count in counts.items():
        inputs.check_count(name, count)
    states, actions, events = map(operator.index, counts.values())
    inputs.check_index_range(states * actions, "states × actions")
    inputs.check_index_range(actions * events, "actions × events")
    params = jax.tree.map(inputs.to_native_byte_order, params)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    program, closure, results = Program.trace(function, params, *[index] * 3, origin=function)
    shapes = jax.tree.map(lambda result: list(result.shape), results)
    if not isinstance(results, tuple | list) or list(shapes) != [[], [], []]:
        raise ValueError(
            f"step must return three scalars, (prob, next_state, reward), not {shapes}"
        )
    prob, next_state, reward = results
    if next_state.dtype.kind not in "iu":
        raise ValueError(f"step's next_state must be an integer, not {next_state.dtype}")
    given = [inputs.as_array(np.zeros((), x.dtype), "step's result") for x in (prob, reward)]
    operands = [jnp.array(leaf) for leaf in (*closure, *jax.tree.leaves(params))]
    step = Step(
        program,
        tuple(operand.shape for operand in operands),
        states,
        actions,
        events,
        inputs.float_dtype(*given),
        prob.dtype,
    )
    return step, tuple(operand.ravel() for operand in operands)
