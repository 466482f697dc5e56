"""The one loop of every learner, as a task that the engine maps over a batch."""

import abc
import dataclasses
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from jaxmdp.core.fusion import as_one_kernel_on_cpu
from jaxmdp.core.pytrees import Shape, array, pytree, static
from jaxmdp.core.tables import entry
from jaxmdp.criteria.watch import Watch, run_watched
from jaxmdp.engine.derivatives import Solve, Tangents
from jaxmdp.learn.rates import Rate
from jaxmdp.learn.sampler import Sampler, Uniform
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy

# Random numbers are drawn for this many steps at once.
_BLOCK = 512

Results = dict[str, Array]
# The shape of each result, and whether it is real or whole.
Layout = dict[str, tuple[Shape, type]]


class Draw(NamedTuple):
    """What one step is given. A rate is None if the user left it to the method."""

    step: Int[Array, ""]
    step_size: Float[Array, ""] | None
    epsilon: Float[Array, ""] | None
    action: Uniform
    outcome: Uniform
    restart: Uniform
    next_action: Uniform


class Learner(abc.ABC):
    """A method on one member. It computes in float64, and on rewards that are to be maximised."""

    def __init__(self, task: "LearningTask") -> None:
        self.task, self.model, self.world = task, task.model, Sampler(task.model, task.initial)

    @staticmethod
    def layout(task: "LearningTask") -> Layout:
        """What `results` holds."""
        states = (task.model.num_states,)
        return {"values": (states, float), "visits": (states, int)}

    @staticmethod
    def guesses(results: Results) -> Float[Array, "*batch S"]:
        """The values that errors and divergence are judged by."""
        return results["values"]

    @abc.abstractmethod
    def start(self, state: Int[Array, ""]) -> Any:
        """What `step` carries, given the first state."""

    @abc.abstractmethod
    def step(self, carry: Any, draw: Draw) -> Any:
        """Take one transition."""

    @abc.abstractmethod
    def results(self, carry: Any) -> Results:
        """The estimates so far, in the model's own sign."""


@pytree
class LearningTask:
    """A learner, and everything that it is given."""

    learner: type[Learner] = static()
    model: Model
    key: UInt32[Array, "*batch n"] = array(rank=1)
    key_kind: Any = static()
    steps: Int[Array, "*batch"] = array(rank=0)
    initial: Float[Array, "*batch S"] = array(rank=1)
    episode_length: Int[Array, "*batch"] = array(rank=0)
    settings: Any = static(default=None)
    """The learner's own options."""
    policy: Policy | None = None
    behavior: Policy | None = None
    step_size: Rate | None = None
    epsilon: Rate | None = None
    init: Float[Array, "*batch n"] | None = array(rank=1, default=None)
    features: Float[Array, "*batch S F"] | None = array(rank=2, default=None)
    exact: Float[Array, "*batch S"] | None = array(rank=1, default=None)
    points: int = static(default=0)
    """The length of the learning curve."""
    watch: Watch | None = None

    is_long = True
    is_sequential = True

    def supervise(self, run: Solve) -> Results:
        """Run so that Ctrl-C ends the loop."""
        return run_watched(lambda watch: run(dataclasses.replace(self, watch=watch)), False, True)

    def result_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of one member's results."""
        curve: Layout = {"errors": ((self.points,), float)} if self.points else {}
        return {
            name: jax.ShapeDtypeStruct(shape, self.model.dtype if kind is float else jnp.int32)
            for name, (shape, kind) in (self.learner.layout(self) | curve).items()
        }

    def differentiate(self, solve: Solve, tangents: Tangents) -> NoReturn:
        """Refuse, since the draws change by jumps."""
        raise TypeError(
            "a method that samples has no derivative. Put jax.lax.stop_gradient on its arguments"
        )

    def run(self) -> Results:
        """Learn on one member."""
        first, key = jax.random.split(jax.random.wrap_key_data(self.key, impl=self.key_kind))
        learner = self.learner(self)
        carry = learner.start(learner.world.start(jax.random.uniform(first, (), float)))

        def segment(now: tuple[Array, Any], until: Array) -> tuple[tuple[Array, Any], Array | None]:
            now = lax.while_loop(
                lambda now: now[0] < until, lambda now: self._block(learner, key, *now, until), now
            )
            return now, self._error(
                learner.guesses(learner.results(now[1]))
            ) if self.points else None

        count = max(self.points, 1)
        ends = (self.steps.astype(int) * jnp.arange(1, count + 1) // count).astype(jnp.int32)
        (_, carry), errors = lax.scan(segment, (jnp.int32(0), carry), ends)
        found: dict[str, Any] = learner.results(carry) | {"errors": errors}
        return {name: found[name].astype(x.dtype) for name, x in self.result_shapes().items()}

    def _block(
        self, learner: Learner, key: Array, done: Array, carry: Any, until: Array
    ) -> tuple[Array, Any]:
        """Go on to the end of a block. Blocks are fixed, so a learning curve changes no draw."""
        block, offset = divmod(done, _BLOCK)
        steps, count = block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32), until - done
        count = jnp.minimum(count, _BLOCK - offset)
        rates = (
            None if rate is None else rate.at(steps) for rate in (self.step_size, self.epsilon)
        )
        uniforms = jax.random.uniform(jax.random.fold_in(key, block), (4, _BLOCK), float)
        draws = Draw._make((steps, *rates, *uniforms))

        def step(i: Array, carry: Any) -> Any:
            return learner.step(carry, jax.tree.map(lambda x: entry(x, i), draws))

        carry = as_one_kernel_on_cpu(
            lambda x: lax.fori_loop(offset, offset + count, step, x), carry
        )
        stop = False if self.watch is None else self.watch.is_set(block)
        return jnp.where(stop, until, done + count), carry

    def _error(self, values: Float[Array, " S"]) -> Float[Array, ""]:
        """The root mean square error over the start distribution."""
        squares = jnp.where(self.initial > 0, (values - jnp.asarray(self.exact)) ** 2, 0)
        return jnp.sqrt((self.initial * squares).sum() / self.initial.sum())
