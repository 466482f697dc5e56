"""Random models."""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, PRNGKeyArray

from jaxmdp.core.inputs import check_count
from jaxmdp.models.processes import Data
from jaxmdp.problems.tables import Tables, library, problem, stack


@problem
def garnet(
    key: PRNGKeyArray, num_states: int, num_actions: int, branching: int, discount: Data = 0.99
) -> Tables:
    """A sparse random MDP, after Archibald, McKinnon and Thomas (1995).

    Each action leads to `branching` different states, chosen uniformly. Their probabilities are
    uniform on the simplex, and rewards are uniform on [0, 1).
    """
    for name, count in {"num_states": num_states, "num_actions": num_actions}.items():
        check_count(name, count)
    check_count("branching", branching)
    if branching > num_states:
        raise ValueError(f"branching is {branching}, but there are only {num_states} states")
    shape, (first, second) = (num_states, num_actions), jax.random.split(key)
    picks = jax.random.randint(first, (*shape, branching), 0, pick_limits(num_states, branching))
    return garnet_tables(picks, jax.random.uniform(second, (*shape, branching + 1)), discount)


def pick_limits(num_states: int, branching: int) -> Int[np.ndarray, " K"]:
    """The exclusive upper limit of each pick in Floyd's way of sampling without replacement."""
    return np.arange(num_states - branching, num_states, dtype=np.int32) + 1


def garnet_tables(
    picks: Int[Array, "*batch S A K"], uniform: Float[Array, "*batch S A K+1"], discount: Data
) -> Tables:
    """The Garnet model behind some random draws."""
    xp, chosen = library(picks), [picks[..., 0]]
    for k, limit in enumerate(pick_limits(picks.shape[-3], picks.shape[-1])[1:], 1):
        taken = (stack(*chosen) == picks[..., k, None]).any(-1)
        chosen.append(xp.where(taken, limit - 1, picks[..., k]))
    weights = xp.finfo(uniform.dtype).eps - xp.log1p(-uniform[..., 1:])
    return Tables(
        stack(*chosen), weights / weights.sum(-1, keepdims=True), uniform[..., 0], discount
    )


@problem
def dirichlet(
    key: PRNGKeyArray,
    num_states: int,
    num_actions: int,
    discount: Data = 0.99,
    *,
    concentration: ArrayLike = 1.0,
) -> Tables:
    """A dense random MDP, as under the prior of Strens (2000), with rewards uniform on [0, 1).

    Each row follows a symmetric Dirichlet law. A small `concentration` puts its mass on few states.
    """
    for name, count in {"num_states": num_states, "num_actions": num_actions}.items():
        check_count(name, count)
    shape, (first, second) = (num_states, num_actions), jax.random.split(key)
    probs = jax.random.dirichlet(first, jax.numpy.full(num_states, concentration, float), shape)
    return Tables(None, probs, jax.random.uniform(second, shape), discount)
