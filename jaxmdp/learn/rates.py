"""Step sizes and rates of exploration: numbers, or schedules over the steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.core import inputs
from jaxmdp.core.numerics import any_of, lenient_promotion
from jaxmdp.core.programs import Program
from jaxmdp.core.pytrees import Shape, array, pytree, static
from jaxmdp.models.model import Model

# Where episodes can end, they are taken to last at most about this long.
_EPISODE = 50


@pytree
class Rate:
    """A batch of constants, or one schedule with the arrays that it closes over."""

    constant: Float[Array, "*batch"] | None = array(rank=0)
    closure: tuple[Array, ...] = array(rank=1, default=())
    shapes: tuple[Shape, ...] = static(default=())
    schedule: Program | None = static(default=None)

    @classmethod
    def of(cls, given: Any, name: str, most: float) -> "Rate | None":
        """Check a number, an array or a function of the step."""
        if given is None:
            return None
        if callable(given):
            step = jax.ShapeDtypeStruct((), jnp.int32)
            with lenient_promotion():
                schedule, closure, result = Program.trace(given, step, origin=None)
            if getattr(result, "shape", None) != ():
                raise ValueError(f"the schedule for {name} must return one number, not {result}")
            flat = tuple(jnp.array(leaf).ravel() for leaf in closure)
            return cls(None, flat, tuple(map(np.shape, closure)), schedule)
        rates = inputs.as_array(given, name)
        if not inputs.is_traced(rates) and not ((rates >= 0) & (rates <= most)).all():
            raise ValueError(f"{name} must be from 0 to {most:g}, not {given}")
        return cls(inputs.on_device(rates, inputs.float_dtype(rates)))

    def at(self, steps: Int[Array, " n"]) -> Float[Array, " n"]:
        """The rate at some steps of one member."""
        if self.schedule is None:
            return jnp.zeros(steps.shape) + jnp.asarray(self.constant, float)
        closure = list(map(jnp.reshape, self.closure, self.shapes))
        return jax.vmap(self.schedule, (None, 0))(closure, steps).astype(float)


def forgetting(model: Model) -> Float[Array, ""]:
    """The c of the default step size, 1 / (1 + c n) at the n-th visit.

    With c = 1, the first guess would fade only as n to the power γ - 1. This makes it n⁻².
    """
    ends = model.substochastic | any_of(~model.live) | (model.gap == 0)
    return jnp.maximum(model.gap.astype(float), jnp.where(ends, 1 / _EPISODE, 0)) / 2
