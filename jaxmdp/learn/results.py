"""What a learner finds, beside the exact answer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.core import inputs
from jaxmdp.core.failures import report_status
from jaxmdp.core.numerics import lenient_promotion, magnitude
from jaxmdp.core.progress import logger
from jaxmdp.core.pytrees import map_members, pytree
from jaxmdp.engine.api import evaluate, solve
from jaxmdp.learn.arguments import run_learner
from jaxmdp.learn.loop import Learner
from jaxmdp.models.model import Model
from jaxmdp.models.outcomes import compute_max_reward
from jaxmdp.models.processes import MDP, MRP, Data, unwrap_with_rewards

_POINTS = 100
# An estimate has diverged once it is this many times as large as any true value could be.
_DIVERGED = 10


@pytree
class Learned:
    """An estimate for each member. Unlike a `Solution`, it has no error bound."""

    values: Float[Array, "*batch S"]
    diverged: Bool[Array, "*batch"]
    """Whether the values are not finite, or ten times as large as any true value could be."""
    visits: Int[Array, "*batch S"] | Int[Array, "*batch S A"] | None = None
    """The samples behind each entry of a table. With none, it is still the first guess, or NaN
    for Monte Carlo, which has no such guess."""
    q: Float[Array, "*batch S A"] | None = None
    policy: Int[Array, "*batch S"] | None = None
    """The greedy actions."""
    weights: Float[Array, "*batch F"] | None = None
    errors: Float[Array, "*batch points"] | None = None
    """With `curve`, the root mean square error of the values over the start distribution, after
    each equal share of the steps."""


def learn(
    learner: type[Learner],
    mdp: MDP | MRP,
    followed: Data | None,
    key: Array,
    steps: int,
    curve: bool | int,
    first_size: Any = 0.0,
    /,
    **given: Any,
) -> Learned:
    """Run a learner of a policy's values or, given no policy, of the optimal ones.

    `first_size` is the largest |value| of its first guess.
    """
    model, points = unwrap_with_rewards(mdp), _POINTS if curve is True else curve or 0
    inputs.check_count("curve", points, least=0)
    if points:
        exact = solve(mdp) if isinstance(mdp, MDP) and followed is None else evaluate(mdp, followed)
        given["exact"] = exact.values
    found = run_learner(learner, model, key, steps, points=int(points), **given)
    diverged = _diverged(model, learner.guesses(found), first_size, steps)
    if inputs.is_traced(diverged):
        report_status(diverged.astype(jnp.int32))
    elif count := np.count_nonzero(diverged):
        logger.warning(f"{count:,} of {diverged.size:,} runs diverged; see .diverged")
    return Learned(diverged=diverged, **found)


@jax.jit
def _diverged(model: Model, values: Array, first_size: Any, steps: Any) -> Bool[Array, "*batch"]:
    with lenient_promotion():
        reach = map_members(compute_max_reward, model) / jnp.maximum(model.gap, 1 / (steps + 1.0))
        size = magnitude(values)
        return ~jnp.isfinite(size) | (size > _DIVERGED * (reach + first_size))
